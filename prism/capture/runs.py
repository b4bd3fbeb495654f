"""Runs: valid consecutive frames of one stream, with their values."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from prism.capture.names import groups_of
from prism.exact.formats import Array
from prism.exact.kulisch import Values
from prism.wire.frames import LARGEST_MTU, read_train
from prism.wire.train import Cargo, Train, frames_of

Marks = Sequence[Sequence[int]]  # each starts with a frame's number and time
Frames = Train | list[bytes]


class Assumptions(NamedTuple):
    """What stands in for a missing STAGE."""

    kulisch_bits: int | None = None
    mtu: int | None = None


class Run(NamedTuple):
    first: int
    end: int
    packet_id: int
    starts: Sequence[int]  # each frame's first element
    marks: Marks
    stored: Frames
    values: Values
    value_bytes: int
    kulisch_bits: int

    def index_of(self, element: int) -> int:
        return bisect_right(self.starts, element) - 1

    def frame_of(self, element: int) -> tuple[int, int]:
        """The number of the frame that holds an element, and where that frame ends."""
        index = self.index_of(element)
        return int(self.marks[index][0]), self.start_of(index + 1)

    def start_of(self, index: int) -> int:
        return self.starts[index] if index < len(self.starts) else self.end

    def frames(self, start: int, stop: int) -> Iterable[bytes]:
        stored = self.stored
        return (
            stored[start:stop] if isinstance(stored, list) else frames_of(stored.cut(start, stop))
        )

    def trains(self, start: int, stop: int) -> list[Train]:
        if isinstance(self.stored, list):
            bits = self.kulisch_bits
            return [read_train(frame, LARGEST_MTU, bits) for frame in self.stored[start:stop]]
        return [self.stored.cut(start, stop)]

    def element(self, element: int) -> tuple[int, Array]:
        """An element's format and bytes."""
        index = self.index_of(element)
        return element_in(self.trains(index, index + 1)[0].cargo, element, self.kulisch_bits)


def element_in(cargo: Cargo, element: int, kulisch_bits: int) -> tuple[int, Array]:
    index = element - cargo.first
    for format, count, payload in groups_of(cargo, kulisch_bits):
        if index < count:
            return format, payload.reshape(count, -1)[index]
        index -= count
    raise IndexError(element)
