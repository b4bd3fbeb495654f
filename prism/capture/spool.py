"""Where frames wait until their operation is over: in memory at first, then in a temporary file.

One rank may send its whole vector before the next starts, and a retransmission may come at any
time, so nothing can be let go earlier.
"""

import io
import tempfile
from array import array
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from prism.errors import InputError
from prism.exact.formats import Array

_IN_MEMORY_BYTES = 32 << 20
_SEGMENT_BYTES = 256 << 20
_TABLE_CELLS = 1 << 14


class Spool:
    """An append-only log. It is kept in segments, so that its old end can be given back."""

    def __init__(self) -> None:
        self.end = 0
        self._segments: dict[int, Any] = {}
        self._start_segment(0)

    def _start_segment(self, index: int) -> None:
        self._tail = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._segments[index] = self._tail
        self._index, self.end, self._at_end = index, index * _SEGMENT_BYTES, True

    def append(self, data: Any) -> int:
        """Stores contiguous bytes, and returns their position."""
        try:
            if self.end // _SEGMENT_BYTES > self._index:
                self._start_segment(self.end // _SEGMENT_BYTES + 1)
                self._tail.rollover()
            elif not self._at_end:
                self._tail.seek(0, io.SEEK_END)
                self._at_end = True
            position = self.end
            self.end += self._tail.write(data)
        except OSError as error:
            raise InputError(
                f"cannot keep an operation's frames in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a place with room for the largest operation"
            ) from None
        return position

    def read(self, position: int, size: int) -> bytes:
        index, offset = divmod(position, _SEGMENT_BYTES)
        segment, self._at_end = self._segments[index], False
        segment.seek(offset)
        return segment.read(size)  # type: ignore[no-any-return]

    def forget_before(self, position: int) -> None:
        for index in [each for each in self._segments if each < position // _SEGMENT_BYTES]:
            if index != self._index:
                self._segments.pop(index).close()

    def close(self) -> None:
        for segment in self._segments.values():
            segment.close()


class Table:
    """Rows of integers, of which only the latest stay in memory."""

    __slots__ = ("_cells", "_spool", "_spooled", "_width")

    def __init__(self, spool: Spool, width: int) -> None:
        self._spool, self._width = spool, width
        self._cells = array("q")
        self._spooled: list[tuple[int, int]] = []

    def add(self, row: tuple[int, ...]) -> None:
        self._cells.extend(row)
        if len(self._cells) > _TABLE_CELLS:
            self._spill()

    def add_rows(self, rows: Array) -> None:
        self._cells.frombytes(rows.astype(np.int64, copy=False).tobytes())
        if len(self._cells) > _TABLE_CELLS:
            self._spill()

    def _spill(self) -> None:
        self._spooled.append((self._spool.append(self._cells), 8 * len(self._cells)))
        self._cells = array("q")

    def rows(self) -> Iterator[tuple[int, ...]]:
        spooled = (memoryview(self._spool.read(*place)).cast("q") for place in self._spooled)
        cells = chain(chain.from_iterable(spooled), self._cells) if self._spooled else self._cells
        return zip(*[iter(cells)] * self._width, strict=True)

    def chunks(self) -> Iterator[Array]:
        for position, size in self._spooled:
            yield np.frombuffer(self._spool.read(position, size), np.int64).reshape(-1, self._width)
        if self._cells:
            yield np.frombuffer(self._cells, np.int64).reshape(-1, self._width)
