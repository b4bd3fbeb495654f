"""What a kernel declares: buffers, streams and parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from prism.aie.errors import GraphError
from prism.aie.samples import Array, sample_type

Direction = Literal["input", "output"]


class Pins(TypedDict, total=False):
    """Where storage must lie. Banks and addresses have one entry for each copy."""

    memory: tuple[int, int]
    banks: Sequence[int]
    addresses: Sequence[int]


class BufferOptions(Pins, total=False):
    asynchronous: bool
    single: bool


@dataclass(frozen=True, eq=False)
class Declaration:
    kind: Literal["buffer", "stream", "parameter"]
    direction: Direction | None
    dtype: np.dtype[Any]
    size: int = 0
    asynchronous: bool = False
    single: bool = False
    initial: Array | None = None
    memory: tuple[int, int] | None = None
    banks: Sequence[int] = ()
    addresses: Sequence[int] = ()

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def words(self) -> int:
        return self.bytes // 4

    @property
    def copies(self) -> int:
        return 1 if self.single else 2

    @property
    def awaited(self) -> bool:
        """Whether the kernel itself waits on this port."""
        return self.asynchronous or self.kind == "stream"


def _buffer(
    direction: Direction, size: int, dtype: DTypeLike, options: BufferOptions
) -> Declaration:
    declared = Declaration("buffer", direction, sample_type(dtype), size, **options)
    if not isinstance(size, int | np.integer) or size < 1 or declared.bytes % 4:
        raise GraphError(
            f"a buffer holds one or more whole 32-bit words, and {size!r} samples "
            f"of {declared.dtype.base} do not; change its size"
        )
    return declared


def input_buffer(
    size: int, dtype: DTypeLike = np.int32, **options: Unpack[BufferOptions]
) -> Declaration:
    """`size` samples in. The kernel gets an array, or a lock if `asynchronous`."""
    return _buffer("input", size, dtype, options)


def output_buffer(
    size: int, dtype: DTypeLike = np.int32, **options: Unpack[BufferOptions]
) -> Declaration:
    """`size` samples out. The kernel gets an array to fill, or a lock if `asynchronous`."""
    return _buffer("output", size, dtype, options)


def input_stream(dtype: DTypeLike = np.int32) -> Declaration:
    """A core stream. Behind a split or a merge it is a packet stream, and sees the headers."""
    return Declaration("stream", "input", sample_type(dtype))


def output_stream(dtype: DTypeLike = np.int32) -> Declaration:
    """A core stream. Before a split or a merge it is a packet stream, and writes the headers."""
    return Declaration("stream", "output", sample_type(dtype))


def parameter(
    initial: ArrayLike, dtype: DTypeLike | None = None, **pins: Unpack[Pins]
) -> Declaration:
    """An array in tile memory that lasts from run to run. The host can update and read it."""
    value = np.array(initial)
    if dtype is None and not isinstance(initial, np.ndarray | np.generic):
        dtype = {"i": np.int32, "f": np.float32, "c": np.complex64}.get(value.dtype.kind)
    value = np.array(initial, sample_type(value.dtype if dtype is None else dtype).base)
    return Declaration(
        "parameter", None, value.dtype, value.size, single=True, initial=value, **pins
    )
