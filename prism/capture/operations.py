"""What is kept of an operation's frames until it is examined.

Routes and headers here have `NO_KEY` in place of the key.
"""

from array import array
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from prism.capture.reader import Batch
from prism.capture.sequences import progress_headers
from prism.capture.spool import Spool, Table
from prism.wire.codes import Command
from prism.wire.context import read_context
from prism.wire.convoy import CONVOY_BYTES, stream_headers
from prism.wire.frames import (
    ControlFrame,
)
from prism.wire.layout import PROGRESS
from prism.wire.train import Route, Train

EITHER = 0  # the class in the route of what a PROGRESS answers
MARK_COLUMNS = 3
ENDINGS = (Command.RELEASE, Command.ABORT)

context_in = lru_cache(1024)(read_context)


class Mark(NamedTuple):
    number: int
    time: int
    origin: int

    def precedes(self, other: Mark) -> bool:
        """Capture tools keep each interface's frames in order, but not those of two interfaces."""
        return self.number < other.number if self.origin == other.origin else self.time < other.time


class Row(NamedTuple):
    """Frames in the spool: as they were captured, or the head and the values of their train.

    If there are several, each one's number, time and length follow, as `MARK_COLUMNS` integers.
    """

    first: int
    number: int
    time: int
    position: int
    size: int
    frames: int
    is_train: int


class Stream:
    """The DATA or RESULT frames on one route, in the order of the capture."""

    __slots__ = ("bytes", "end", "frames", "longest", "rows", "start")

    def __init__(self, start: Mark) -> None:
        self.start = start
        self.rows = array("q")
        self.frames = self.bytes = self.end = self.longest = 0

    def count(self, frames: int, size: int, longest: int, end: int) -> None:
        self.frames += frames
        self.bytes += size
        if longest > self.longest:
            self.longest = longest
        if end > self.end:
            self.end = end

    def add_sequence(self, frames: Batch, train: Train | None, spool: Spool) -> None:
        headers = stream_headers(frames.buffer, frames.offsets)
        marks = np.stack([frames.numbers, frames.times, frames.lengths], axis=1)
        longest = int(frames.lengths.max())
        step = max(1, CONVOY_BYTES // longest)
        for start in range(0, len(frames), step):
            some = marks[start : start + step]
            is_train = train is not None and len(some) > 1
            pieces: list[Any]
            if train and is_train:
                part = train.cut(start, start + step)
                pieces = [part.head(), part.cargo.payload.data]
            else:
                pieces = [*frames[start : start + step].frames()]
            data = b"".join([*pieces, some.data] if len(some) > 1 else pieces)
            place = spool.append(data), len(data), len(some), is_train
            self.rows.extend((int(headers[start]["first_element"]), *some[0, :2].tolist(), *place))
        end = int(headers[-1]["first_element"]) + int(headers[-1]["element_count"])
        self.count(len(frames), int(frames.lengths.sum()), longest, end)


class Answers:
    """The PROGRESS frames about one route.

    A row is the frame's number and time, its packet ID, watermark and complete flag, and the end
    of its furthest hole.
    """

    __slots__ = ("bytes", "frames", "number", "table")

    def __init__(self, spool: Spool, number: int) -> None:
        self.number = number
        self.table = Table(spool, 6)
        self.frames = self.bytes = 0

    def add_sequence(self, frames: Batch) -> None:
        headers = progress_headers(frames.buffer, frames.offsets)
        told = [headers[name] for name in ("packet_id", "cumulative_element", "flags")]
        self.table.add_rows(np.stack([frames.numbers, frames.times, *told, 0 * frames.times], 1))
        self.frames += len(frames)
        self.bytes += len(frames) * PROGRESS.size


class Sighting:
    """A CONTROL frame, when it was first seen, and how often."""

    __slots__ = ("body", "count", "header", "mark", "size")

    def __init__(self, control: ControlFrame, size: int, mark: Mark) -> None:
        self.header, self.body = control
        self.size, self.mark, self.count = size, mark, 1


class Operation:
    """All the frames of one key."""

    def __init__(self, key: bytes, spool: Spool, mark: Mark) -> None:
        self.key, self.spool, self.start = key, spool, mark
        self.controls: dict[bytes, Sighting] = {}
        self.streams: dict[Route, Stream] = {}
        self.answers: dict[Route, Answers] = {}
        self.last_number = mark.number
        self.spooled_from: int | None = None
        self.endings: set[int] = set()  # the transaction IDs of RELEASE and ABORT
        self.is_over = False  # whether the latest exchange was an ending, and was answered

    def stream_on(self, route: Route, mark: Mark) -> Stream:
        stream = self.streams.get(route)
        if stream is None:
            stream = self.streams[route] = Stream(mark)
            self.spooled_from = self.spooled_from or self.spool.end + 1
        return stream

    def answers_on(self, route: Route, number: int) -> Answers:
        answers = self.answers.get(route)
        if answers is None:
            answers = self.answers[route] = Answers(self.spool, number)
            self.spooled_from = self.spooled_from or self.spool.end + 1
        return answers
