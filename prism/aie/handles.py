"""What a running kernel holds for an asynchronous buffer or a stream."""

import numpy as np
from numpy.typing import ArrayLike

from prism.aie.channels import Buffer, BufferReader, Stream
from prism.aie.device import Tile
from prism.aie.errors import KernelError
from prism.aie.graph import Port
from prism.aie.header import Header
from prism.aie.samples import MAX_TRAFFIC_WORDS, WORD, Array, as_samples, as_words


class Handle:
    def __init__(self, port: Port) -> None:
        self.port = port
        self.dtype = port.declared.dtype
        self.used = False  # Whether the present run has moved data through it.


class Lock(Handle):
    """An asynchronous buffer: `await acquire()`, use `data`, then `release()`."""

    _data: Array | None = None

    @property
    def held(self) -> bool:
        return self._data is not None

    @property
    def data(self) -> Array:
        if self._data is None:
            raise KernelError(f"{self.port} is touched without its lock; {self._advice}")
        return self._data

    @property
    def _advice(self) -> str:
        return f"`await {self.port.label}.acquire()` first"

    def _check_free(self) -> None:
        if self._data is not None:
            raise KernelError(f"{self.port} is acquired twice; release it in between")

    def _give_up(self) -> Array:
        data, self._data = self._data, None
        if data is None:
            raise KernelError(f"{self.port} is released without its lock; {self._advice}")
        return data


class InputLock(Lock):
    def __init__(self, port: Port, reader: BufferReader) -> None:
        super().__init__(port)
        self.reader = reader

    async def acquire(self) -> None:
        self._check_free()
        while not self.reader.level:
            await self.reader.data
        self._data = as_samples(self.reader.block(), self.dtype).copy()
        self.used = True

    def release(self) -> None:
        self._give_up()
        self.reader.release()


class OutputLock(Lock):
    def __init__(self, port: Port, buffer: Buffer) -> None:
        super().__init__(port)
        self.buffer = buffer

    async def acquire(self) -> None:
        self._check_free()
        while self.buffer.blocked():
            await self.buffer.space
        self._data = np.zeros(self.port.declared.size, self.dtype)

    def release(self) -> None:
        self.buffer.commit(self._give_up().flatten().view(WORD))


class InputStream(Handle):
    def __init__(self, port: Port, stream: Stream) -> None:
        super().__init__(port)
        self.stream = stream
        self.last = False  # Whether the latest word read had TLAST.

    async def read(self, count: int = 1) -> Array:
        size = count * self.dtype.itemsize
        if size < 0 or size % 4:
            raise KernelError(f"{self.port}: {count} samples are not a whole number of words")
        words, self.last = await self.stream.read(size // 4)
        self.used = True
        return as_samples(words.copy(), self.dtype)

    async def read_packet(self) -> tuple[Header, Array]:
        """A header, and the samples up to TLAST."""
        words, self.last = await self.stream.read(MAX_TRAFFIC_WORDS, until_last=True)
        self.used = True
        return Header.parse(words.item(0)), as_samples(words[1:].copy(), self.dtype)


class OutputStream(Handle):
    def __init__(self, port: Port, stream: Stream, tile: Tile, ids: tuple[int, ...]) -> None:
        super().__init__(port)
        self.stream = stream
        self.tile = tile
        self.ids = ids  # Of the merge branch that it feeds, or of every branch of the split.

    async def write(self, samples: ArrayLike, last: bool = False) -> None:
        await self.stream.write(as_words(np.asarray(samples, self.dtype.base)), last)

    async def write_header(self, id: int | None = None, type: int = 0) -> None:
        """Starts a packet. The ID may be left out where the port owns exactly one."""
        if id is None and len(self.ids) != 1:
            raise KernelError(f"{self.port} owns the IDs {list(self.ids)}; say which one to send")
        header = Header(self.ids[0] if id is None else id, type, self.tile.row, self.tile.column)
        await self.stream.write(as_words(header.word))

    async def write_packet(self, samples: ArrayLike, id: int | None = None, type: int = 0) -> None:
        if not np.size(samples):
            raise KernelError(f"{self.port}: a packet needs a data word to carry its TLAST")
        await self.write_header(id, type)
        await self.write(samples, last=True)
