"""Sorts a capture's frames into operations, and hands each over once it is over.

Frames are held here to the rules that need no context. All else waits for the whole operation, so
it does not matter if a merged capture shows an effect before its cause.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from prism.capture.findings import UNCHECKED, Findings
from prism.capture.names import counted, key_text
from prism.capture.reader import Batch, Capture
from prism.capture.spool import Spool, Table
from prism.errors import FrameError
from prism.exact.formats import Array
from prism.protocol.bindings import answered_route
from prism.wire.batch import find_trains, rows_at
from prism.wire.codes import ETHERNET_HEADER_BYTES, SHORTEST_FRAME, VERSION, Command, Opcode
from prism.wire.context import read_context
from prism.wire.frames import (
    LARGEST_MTU,
    ControlFrame,
    decode,
    read_prefix,
    read_progress,
    read_stream_header,
)
from prism.wire.layout import KEY, PREFIX, PROGRESS, PROGRESS_DTYPE
from prism.wire.train import Parcel, Route, Train

FOREIGN = "another protocol on PRISM's EtherType, skipped"
EITHER = 0  # the class in the route of what a PROGRESS answers
NO_KEY = bytes(KEY.size)
_KEY = slice(PREFIX.size - KEY.size, PREFIX.size)
_LINGER_RECORDS = 20_000  # how long a released operation waits for stragglers
_MOST_OPEN = 4096
_RUN_BYTES = 1 << 18
_MANY_FRAMES = 8
ENDINGS = (Command.RELEASE, Command.ABORT)

context_in = lru_cache(1024)(read_context)


class Mark(NamedTuple):
    number: int
    time: int
    origin: int

    def precedes(self, other: "Mark") -> bool:
        """Capture tools keep each interface's frames in order, but not those of two interfaces."""
        return self.number < other.number if self.origin == other.origin else self.time < other.time


class Row(NamedTuple):
    """One frame as captured or, if `frames` is not 0, a train followed by its numbers and times."""

    first: int
    number: int
    time: int
    origin: int
    position: int
    size: int
    frames: int


class Stream:
    """The DATA or RESULT frames on one route, in the order of the capture."""

    __slots__ = ("bytes", "end", "frames", "longest", "rows", "start")

    def __init__(self, start: Mark) -> None:
        self.start = start
        self.rows = array("q")
        self.frames = self.bytes = self.end = self.longest = 0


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


class Sighting:
    """A CONTROL frame, when it was first seen, and how often."""

    __slots__ = ("body", "count", "header", "mark", "size")

    def __init__(self, control: ControlFrame, size: int, mark: Mark) -> None:
        self.header, self.body = control
        self.size, self.mark, self.count = size, mark, 1


class Operation:
    """All the frames of one key. Routes and headers here have NO_KEY in its place."""

    def __init__(self, key: bytes, spool: Spool, mark: Mark) -> None:
        self.key, self.spool, self.start = key, spool, mark
        self.controls: dict[bytes, Sighting] = {}
        self.streams: dict[Route, Stream] = {}
        self.answers: dict[Route, Answers] = {}
        self.last_number, self.last_time = mark.number, mark.time
        self.spooled_from: int | None = None
        self.endings: set[int] = set()  # the transaction IDs of RELEASE and ABORT
        self.is_over = False  # whether the latest exchange was an ending, and was answered


class Sorter:
    def __init__(self, findings: Findings, mtu: int | None = None) -> None:
        self.frames = 0
        self._findings, self._mtu = findings, mtu or LARGEST_MTU
        self._spool = Spool()
        self._open: OrderedDict[bytes, Operation] = OrderedDict()  # the least recently seen first
        self._ending: OrderedDict[bytes, Operation] = OrderedDict()
        self._closed: list[Operation] = []
        self._foreign = 0

    def operations(self, capture: Capture) -> Iterator[Operation]:
        """Each operation's frames can be read until the next one is asked for."""
        cut_frames, first_cut = 0, 0
        with closing(self._spool):
            for batch in capture.batches():
                self.frames += len(batch)
                if batch.cut.any():
                    first_cut = first_cut or int(batch.numbers[batch.cut][0])
                    cut_frames += int(batch.cut.sum())
                    batch = batch[~batch.cut]
                yield from self._take(batch)
                held = (each.spooled_from for each in self._open.values())
                self._spool.forget_before(min(filter(None, held), default=self._spool.end) - 1)
            yield from sorted(self._open.values(), key=lambda operation: operation.start)
        if self._foreign:
            capture.notes[FOREIGN] = self._foreign
            self.frames -= self._foreign
        if cut_frames:
            message = f"the capture holds only the start of {counted(cut_frames, 'frame')}"
            self._findings.add(first_cut, UNCHECKED, f"{message}; capture again with tcpdump -s 0")

    def _take(self, batch: Batch) -> Iterator[Operation]:
        columns = batch.numbers.tolist(), batch.times.tolist(), batch.origins.tolist()
        marks = list(zip(*columns, strict=True))
        for members, parcel in _parcels(batch):
            mark = Mark._make(marks[members[0]])
            if isinstance(parcel, Train):
                self._take_train(parcel, batch, members, mark)
            else:
                try:
                    self._take_frame(parcel, batch, members, mark)
                except FrameError as error:
                    self._refuse(parcel, batch.numbers[members].tolist(), error)
            self._close_quiet_operations(mark.number)
            if self._closed:
                yield from self._closed
                self._closed.clear()

    def _close_quiet_operations(self, number: int) -> None:
        if len(self._open) > _MOST_OPEN:
            self._close(next(iter(self._ending or self._open)))
        for key, operation in self._ending.items():
            if operation.last_number + _LINGER_RECORDS < number:
                self._close(key)
            break

    def _close(self, key: bytes) -> None:
        self._ending.pop(key, None)
        self._closed.append(self._open.pop(key))

    def _operation(self, key: bytes, mark: Mark, batch: Batch, members: Array) -> Operation:
        operation = self._open.get(key)
        if operation is None:
            operation = self._open[key] = Operation(key, self._spool, mark)
        self._open.move_to_end(key)
        if operation.endings:
            self._ending.move_to_end(key)
        number, time, _ = mark
        if len(members) > 1:
            number, time = int(batch.numbers[members[-1]]), int(batch.times[members[-1]])
        if number > operation.last_number:
            operation.last_number, operation.last_time = number, time
        return operation

    def _refuse(self, frame: bytes, numbers: list[int], error: FrameError) -> None:
        key = frame[_KEY]
        if key not in self._open and is_foreign(frame):
            self._foreign += len(numbers)
            return
        name = key_text(key) if len(key) == KEY.size else None
        for number in numbers:
            self._findings.refuse(number, frame, error, name)

    def _take_frame(self, frame: bytes, batch: Batch, members: Array, mark: Mark) -> None:
        key = frame[_KEY]
        opcode, route, first, end = _read_head(keyless(frame[:SHORTEST_FRAME]))
        if route:
            stream = self._stream(self._operation(key, mark, batch, members), route, mark)
            size = len(frame)
            stream.rows.extend((first, *mark, self._spool.append(frame), size, 0))
            stream.frames += 1
            stream.bytes += size
            if size > stream.longest:
                stream.longest = size
            if end > stream.end:
                stream.end = end
        elif opcode == Opcode.PROGRESS:
            self._take_progress(frame, batch, members, mark)
        else:
            self._take_control(frame, batch, members, mark)

    def _stream(self, operation: Operation, route: Route, mark: Mark) -> Stream:
        stream = operation.streams.get(route)
        if stream is None:
            stream = operation.streams[route] = Stream(mark)
            operation.spooled_from = operation.spooled_from or self._spool.end + 1
        return stream

    def _take_train(self, train: Train, batch: Batch, members: Array, mark: Mark) -> None:
        operation = self._operation(train.route.key, mark, batch, members)
        stream = self._stream(operation, train.route._replace(key=NO_KEY), mark)
        marks = np.stack([batch.numbers[members], batch.times[members]], axis=1)
        step = max(1, _RUN_BYTES // train.stride)
        for start in range(0, len(members), step):
            run, run_marks = train.cut(start, start + step), marks[start : start + step]
            data = b"".join((run.head(), run.cargo.payload.data, run_marks.data))
            place = self._spool.append(data), len(data), len(run_marks)
            stream.rows.extend((run.cargo.first, *run_marks[0].tolist(), mark.origin, *place))
        stream.frames += len(members)
        stream.bytes += train.wire_bytes
        stream.longest = max(stream.longest, train.stride)
        stream.end = max(stream.end, train.cargo.end)

    def _take_progress(self, frame: bytes, batch: Batch, members: Array, mark: Mark) -> None:
        route, told = _read_answer(keyless(frame), self._mtu)
        operation = self._operation(frame[_KEY], mark, batch, members)
        answers = operation.answers.get(route)
        if answers is None:
            answers = operation.answers[route] = Answers(self._spool, mark.number)
            operation.spooled_from = operation.spooled_from or self._spool.end + 1
        answers.frames += len(members)
        answers.bytes += len(members) * len(frame)
        if len(members) == 1:
            answers.table.add((mark.number, mark.time, *told))
            return
        headers = _progress_headers(batch, members)
        columns = [headers[name] for name in ("packet_id", "cumulative_element", "flags")]
        rows = [batch.numbers[members], batch.times[members], *columns, 0 * members]
        answers.table.add_rows(np.stack(rows, axis=1))

    def _take_control(self, frame: bytes, batch: Batch, members: Array, mark: Mark) -> None:
        control = _read_control(keyless(frame), self._mtu)
        key, command = frame[_KEY], control.header.control_command
        if command == Command.STAGE:
            earlier = self._open.get(key)
            if earlier and earlier.is_over and earlier.streams:
                self._close(key)  # another run with the same key, as in captures joined end to end
        operation = self._operation(key, mark, batch, members)
        if sighting := operation.controls.get(frame):
            sighting.count += 1
        else:
            operation.controls[frame] = Sighting(control, len(frame), mark)
        if command in ENDINGS:
            operation.endings.add(control.header.transaction_id)
            operation.is_over = False
            self._ending[key] = operation
        elif command == Command.ACK:
            operation.is_over = control.header.transaction_id in operation.endings


def keyless(frame: bytes) -> bytes:
    """No rule looks at the key. Without it, operations of one shape share headers and readings."""
    return frame[: _KEY.start] + NO_KEY + frame[_KEY.stop :] if len(frame) >= _KEY.stop else frame


@lru_cache(4096)
def _read_head(head: bytes) -> tuple[int, Route | None, int, int]:
    """The class and, for DATA or RESULT, the route and the range of elements."""
    opcode, _ = read_prefix(head)
    if opcode in (Opcode.CONTROL, Opcode.PROGRESS):
        return opcode, None, 0, 0
    route, header = read_stream_header(head)
    return opcode, route, header.first_element, header.first_element + header.element_count


@lru_cache(4096)
def _read_answer(frame: bytes, mtu: int) -> tuple[Route, tuple[int, ...]]:
    header, holes = read_progress(frame, mtu)
    reach = max([end for _, end in holes], default=0)
    told = header.packet_id, header.cumulative_element, header.flags, reach
    return answered_route(header, EITHER), told


@lru_cache(1024)
def _read_control(frame: bytes, mtu: int) -> ControlFrame:
    return cast(ControlFrame, decode(frame, mtu))


def is_foreign(frame: bytes) -> bool:
    """Whether a frame is some other protocol's: its version is not all that is wrong with it."""
    at = ETHERNET_HEADER_BYTES
    if frame[at : at + 1] == bytes([VERSION]):
        return False
    with suppress(FrameError):
        decode(frame[:at] + bytes([VERSION]) + frame[at + 1 :])
        return False
    return True


def _progress_headers(batch: Batch, members: Array) -> Array:
    return rows_at(batch.buffer, batch.offsets[members], PROGRESS.size).view(PROGRESS_DTYPE)[:, 0]


def _parcels(batch: Batch) -> list[tuple[Array, Parcel]]:
    """Trains, single frames, and runs of PROGRESS with one frame that stands for each run."""
    rest = np.ones(len(batch), bool)
    parcels: list[tuple[Array, Parcel]] = []
    for members in _progress_runs(batch):
        start = batch.offsets[members[0]]
        parcels.append((members, batch.buffer[start : start + PROGRESS.size].tobytes()))
        rest[members] = False
    if not parcels:
        return find_trains(batch.buffer, batch.offsets, batch.lengths, batch.origins)
    others, index = batch[rest], np.flatnonzero(rest)
    trains = find_trains(batch.buffer, others.offsets, others.lengths, others.origins)
    parcels += [(index[members], parcel) for members, parcel in trains]
    return sorted(parcels, key=lambda parcel: parcel[0][0])


def _progress_runs(batch: Batch) -> Iterator[Array]:
    """Indices of PROGRESS frames that differ only in fields that no validity rule looks at."""
    short = np.flatnonzero(batch.lengths == PROGRESS.size)
    headers = _progress_headers(batch, short)
    chosen = headers["opcode"] == Opcode.PROGRESS
    members, headers = short[chosen], headers[chosen]
    if len(members) < _MANY_FRAMES:
        return
    watermarks = headers["cumulative_element"].astype(np.int64)
    for name in ("packet_id", "cumulative_element", "credit_intervals", "credit_bytes"):
        headers[name] = 0
    shapes = headers.view(f"S{PROGRESS.size}")
    order = shapes.argsort(kind="stable")
    shapes, members = shapes[order], members[order]
    # A watermark that falls may be another run of the same key.
    breaks = (shapes[1:] != shapes[:-1]) | (np.diff(watermarks[order]) < 0)
    edges = np.flatnonzero(np.concatenate([[True], breaks, [True]]))
    for at in np.flatnonzero(np.diff(edges) >= _MANY_FRAMES).tolist():
        yield members[edges[at] : edges[at + 1]]
