"""Takes a stream's frames back from the spool, and holds them to the rules of their context."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from prism.capture.findings import UNCHECKED, Finding, Findings
from prism.capture.names import bits_texts, groups_of
from prism.capture.operations import Row, Stream, keyless
from prism.capture.spool import Spool
from prism.capture.topology import Flow
from prism.errors import FrameError
from prism.exact.formats import DTYPES, Array, Format, minimum_bits
from prism.exact.kulisch import Kulisch, Values
from prism.exact.rounding import CANONICAL_NAN, bits_of
from prism.protocol.bindings import check_range
from prism.wire.codes import ANY_FORMAT, Opcode
from prism.wire.frames import LARGEST_MTU, check_mtu, join_train, read_train, read_values
from prism.wire.layout import GROUP, STREAM
from prism.wire.train import MIXED, VALUES_OFFSET, Cargo, Train, frames_of

_MARK_BYTES = 16
_JOINED_FRAMES = 64
_WIDTHS: tuple[int, ...] = (*range(280, 4097, 8), *range(8, 280, 8))  # the widest of each size
Marks = Sequence[Sequence[int]]  # each frame's number and time


class Assumptions(NamedTuple):
    """What stands in for a missing STAGE."""

    kulisch_bits: int | None = None
    mtu: int | None = None


class Run(NamedTuple):
    """Valid consecutive frames, with their values."""

    train: Train
    values: Values
    marks: Marks
    kulisch_bits: int

    def frame_of(self, element: int) -> tuple[int, int]:
        """The number of the frame that holds an element, and where that frame ends."""
        cargo = self.train.cargo
        index = (element - cargo.first) // cargo.per_frame
        end = min(cargo.end, cargo.first + (index + 1) * cargo.per_frame)
        return int(self.marks[index][0]), end

    def element(self, element: int) -> tuple[int, Array]:
        """An element's format and bytes."""
        index = element - self.train.cargo.first
        for format, count, payload in groups_of(self.train.cargo, self.kulisch_bits):
            if index < count:
                return format, payload.reshape(count, -1)[index]
            index -= count
        raise IndexError(element)


class Loader:
    def __init__(self, spool: Spool, flow: Flow, assumed: Assumptions, findings: Findings) -> None:
        self.void = False  # whether it has met ACCUMULATION_INEXACT
        self.spoilt = False  # by an invalid frame, which explains any gap
        self._spool, self._findings = spool, findings
        self._record, self._formats = flow
        self._bits = flow.record.kulisch_bits if flow.record else assumed.kulisch_bits
        self._mtu = flow.record.mtu if flow.record else assumed.mtu or LARGEST_MTU

    def runs(self, streams: list[Stream]) -> Iterator[Run]:
        """The valid frames, by their first element."""
        waiting: list[tuple[Row, bytes, Train]] = []
        for row in _by_element(streams):
            data = self._spool.read(row.position, row.size)
            bits = self._bits or (not row.frames and likely_width(data)) or minimum_bits(2)
            try:
                train = None if row.frames else self._in_range(_read_frame(data, self._mtu, bits))
            except FrameError as error:
                self._refuse(row.number, data, error)
                continue
            can_join = train and train.cargo.format not in DTYPES and self._bits
            if train and not train.cargo.count:
                self.void = True
                continue
            if waiting and (not can_join or len(waiting) == _JOINED_FRAMES):
                yield from self._together(waiting)
                waiting = []
            if train and can_join:
                waiting.append((row, data, train))
            elif run := self._single(row, data, train, bits) if train else self._train(row, data):
                yield run
        if waiting:
            yield from self._together(waiting)

    def _together(self, frames: list[tuple[Row, bytes, Train]]) -> Iterator[Run]:
        """Kulisch values are dear to read, so the bodies of many frames are read as one."""
        bits = self._bits or 0
        body = np.frombuffer(b"".join([data[STREAM.size :] for _, data, _ in frames]), np.uint8)
        count = sum([train.cargo.count for _, _, train in frames])
        groups = sum([train.cargo.groups for _, _, train in frames])
        try:
            joined = Cargo(0, count, count, False, MIXED, body, groups)
            values = read_values(joined, bits, self._formats)
        except FrameError:
            yield from filter(None, (self._single(*frame, bits) for frame in frames))
            return
        start, has_nan = 0, self._has_free_nan(frames[0][2], values)
        for row, _, train in frames:
            run = Run(train, values[start : start + train.cargo.count], [row[1:3]], bits)
            start += train.cargo.count
            if has_nan:
                self._check_nans(run)
            yield run

    def _single(self, row: Row, data: bytes, train: Train, bits: int) -> Run | None:
        try:
            return self._run(train, [row[1:3]], bits)
        except FrameError as error:
            self._refuse(row.number, data, error)
            return None

    def _train(self, row: Row, data: bytes) -> Run | None:
        train, marks = _stored_train(data, row.frames)
        bits = self._bits or max(8, 8 * (len(train.cargo.payload) // train.cargo.count - 1))
        with suppress(FrameError):
            check_mtu(train.stride, self._mtu)
            return self._run(self._in_range(train), marks, bits)
        for frame, mark in zip(frames_of(train), marks, strict=True):
            try:
                self._run(self._in_range(read_train(frame, self._mtu, bits)), [mark], bits)
            except FrameError as error:
                self._refuse(int(mark[0]), frame, error)
        if not self.spoilt:
            self._findings.add(row.number, UNCHECKED, "the values cannot be read at this width")
        return None

    def _refuse(self, number: int, frame: bytes, error: FrameError) -> None:
        self._findings.refuse(number, frame, error)
        self.spoilt = True

    def _in_range(self, train: Train) -> Train:
        if self._record:
            check_range(train.cargo, self._record.element_count)
        return train

    def _run(self, train: Train, marks: Marks, bits: int) -> Run:
        run = Run(train, read_values(train.cargo, bits, self._formats), marks, bits)
        if self._has_free_nan(train, run.values):
            self._check_nans(run)
        return run

    def _has_free_nan(self, train: Train, values: Values) -> bool:
        """Sums in formats of the sender's choice are compared by value, which hides NaNs' bits."""
        if self._formats != ANY_FORMAT or train.route.opcode != Opcode.RESULT or not self._record:
            return False
        with np.errstate(invalid="ignore"):
            return bool(np.isnan(values.special if isinstance(values, Kulisch) else values).any())

    def _check_nans(self, run: Run) -> None:
        first = run.train.cargo.first
        for format, count, payload in groups_of(run.train.cargo, run.kulisch_bits):
            if format in DTYPES and (canonical := CANONICAL_NAN.get(DTYPES[format])):
                values = payload.view(DTYPES[format])
                with np.errstate(invalid="ignore"):
                    odd = np.flatnonzero(np.isnan(values) & (bits_of(values) != canonical))
                for at in odd[:1].tolist():
                    element, expected = first + at, f"{canonical:x}"
                    seen = bits_texts(format, count, payload)[at]
                    message = f"element {element} is the NaN {seen}, not {expected}"
                    number = run.frame_of(element)[0]
                    finding = Finding(number, "SUM", message, None, element, expected, seen)
                    self._findings.append(finding)
            first += count


def _read_frame(frame: bytes, mtu: int, bits: int) -> Train:
    plain = _plain_frame(keyless(frame[:VALUES_OFFSET]), len(frame), mtu, bits)
    if plain is None:
        return read_train(keyless(frame), mtu, bits)
    route, packet_id, shape = plain
    payload = np.frombuffer(frame, np.uint8, -1, VALUES_OFFSET)
    cargo = Cargo(shape.first, shape.count, shape.per_frame, shape.last, shape.format, payload)
    return Train(route, packet_id, cargo)


@lru_cache(1024)
def _plain_frame(head: bytes, length: int, mtu: int, bits: int) -> Train | None:
    """What any frame with this head reads as, if nothing but values follows the head."""
    with suppress(FrameError):
        train = read_train(head.ljust(length, b"\0"), mtu, bits)
        if train.cargo.groups == 1 and VALUES_OFFSET + len(train.cargo.payload) == length:
            return train
    return None


def likely_width(frame: bytes) -> int | None:
    """A Kulisch width under which DATA or RESULT is valid or, failing that, fills its body."""
    fitting = None
    for bits in _WIDTHS if Format.KULISCH in frame[STREAM.size :: 4] else _WIDTHS[:1]:
        with suppress(FrameError):
            cargo = read_train(frame, LARGEST_MTU, bits).cargo
            fitting = fitting or bits
            if cargo.format not in DTYPES:
                read_values(cargo, bits)
            return bits
    return fitting


def frames_in(stream: Stream, spool: Spool) -> Iterator[tuple[int, bytes]]:
    """Each frame as it was captured, after its number."""
    for row in _by_element([stream]):
        data = spool.read(row.position, row.size)
        parcel, marks = _stored_train(data, row.frames) if row.frames else (data, [[row.number]])
        yield from zip([int(mark[0]) for mark in marks], frames_of(parcel), strict=True)


def _stored_train(data: bytes, frames: int) -> tuple[Train, Any]:
    end = len(data) - _MARK_BYTES * frames
    payload = np.frombuffer(data, np.uint8, end - VALUES_OFFSET, VALUES_OFFSET)
    count = frames * GROUP.unpack_from(data, STREAM.size)[2]
    marks = np.frombuffer(data, np.int64, offset=end).reshape(-1, 2)
    return join_train(data[:VALUES_OFFSET], count, False, payload), marks


def _by_element(streams: list[Stream]) -> Iterator[Row]:
    width = len(Row._fields)
    if len(streams) == 1 and len(streams[0].rows) == width:
        yield Row._make(streams[0].rows)
    elif streams:
        tables = [np.frombuffer(stream.rows, np.int64).reshape(-1, width) for stream in streams]
        rows = tables[0] if len(tables) == 1 else np.concatenate(tables)
        order = np.lexsort((rows[:, 1], rows[:, 0]))
        for start in range(0, len(order), 256):
            yield from map(Row._make, rows[order[start : start + 256]].tolist())
