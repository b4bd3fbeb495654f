"""Takes a stream's frames back from the spool, and holds them to the rules of their context."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from prism.capture.findings import Finding, Findings
from prism.capture.names import bits_texts, groups_of, keyless
from prism.capture.operations import MARK_COLUMNS, Row, Stream
from prism.capture.runs import Assumptions, Frames, Marks, Run
from prism.capture.spool import Spool
from prism.capture.topology import Flow
from prism.errors import FrameError
from prism.exact.formats import DTYPES, Array
from prism.exact.kulisch import Kulisch, Values
from prism.exact.rounding import CANONICAL_NAN, bits_of
from prism.protocol.bindings import check_range
from prism.wire.codes import ANY_FORMAT, Opcode
from prism.wire.convoy import CONVOY_BYTES, Convoy
from prism.wire.frames import LARGEST_MTU, check_mtu, join_train, read_train, read_values
from prism.wire.layout import GROUP, STREAM
from prism.wire.train import MIXED, VALUES_OFFSET, Cargo, Train, frames_of
from prism.wire.widths import likely_width

_FEW_FRAMES = 6  # fewer than this are cheaper one by one than in a convoy
_FIRST = attrgetter("first")
_FEW_ROWS, _ROW_WIDTH = 64, len(Row._fields)


class Loader:
    """Reads frames together where it can. What then fails is read again frame by frame."""

    def __init__(self, spool: Spool, flow: Flow, assumed: Assumptions, findings: Findings) -> None:
        self.void = False  # whether it has met ACCUMULATION_INEXACT
        self.spoilt = False  # by an invalid frame, which explains any gap
        self._spool, self._findings = spool, findings
        self._record, self._formats = record, _ = flow
        self._bits = record.kulisch_bits if record else assumed.kulisch_bits
        self._mtu = record.mtu if record else assumed.mtu or LARGEST_MTU

    def runs(self, streams: list[Stream]) -> Iterator[Run]:
        """The valid frames, by their first element. None is read until the first is asked for."""
        if len(streams) == 1 and streams[0].frames == 1:  # as in every small operation
            _, number, time, position, size, _, _ = streams[0].rows
            frame = self._spool.read(position, size)
            yield from self._one_by_one([([frame], [(number, time)])], self._bits)
            return
        waiting: list[Row] = []
        ready: list[Run] = []
        size = 0
        for row in _by_element(streams):
            if waiting and (row.is_train or waiting[0].is_train or size > CONVOY_BYTES):
                # Frames that are read one by one may lie beyond the start of later rows.
                ready = sorted(ready + self._read(waiting), key=_FIRST)
                due = bisect_right(ready, row.first, key=_FIRST)
                yield from ready[:due]
                waiting, ready, size = [], ready[due:], 0
            waiting.append(row)
            size += row.size
        if waiting:
            yield from sorted(ready + self._read(waiting), key=_FIRST)

    def _read(self, rows: list[Row]) -> list[Run]:
        if rows[0].is_train:
            return self._read_train(*_fetch_train(rows[0], self._spool))
        fetched = [_fetch_frames(row, self._spool) for row in rows]
        if sum([row.frames for row in rows]) >= _FEW_FRAMES:
            with suppress(FrameError):
                return self._together(fetched, self._bits or likely_width(fetched[0][0][0]))
        return self._one_by_one(fetched, self._bits)

    def _read_train(self, train: Train, marks: Marks) -> list[Run]:
        cargo = train.cargo
        bits = self._bits or max(8, 8 * (len(cargo.payload) // cargo.count - 1))
        with suppress(FrameError):
            check_mtu(train.stride, self._mtu)
            return [self._run(train.packet_id, cargo, marks, train, bits)]
        return self._one_by_one([(list(frames_of(train)), marks)], bits)

    def _together(self, rows: list[tuple[list[bytes], Marks]], bits: int) -> list[Run]:
        convoy = Convoy([frame for frames, _ in rows for frame in frames], self._mtu, bits)
        values = convoy.values(self._formats)
        names = "packet_id", "first_element", "element_count", "flags"
        ids, starts, counts, flags = (convoy.headers[name].tolist() for name in names)
        sizes = np.add.reduceat(convoy.value_bytes, convoy.first_groups).tolist()
        runs, start, lane = [], 0, 0
        for frames, marks in rows:
            stop = start + len(frames)
            first, count = starts[start], sum(counts[start:stop])
            self._check_range(Cargo(first, count, count, flags[stop - 1], MIXED, convoy.counts))
            place = first, first + count, ids[start], starts[start:stop], marks, frames
            runs.append(Run(*place, values[lane : lane + count], sum(sizes[start:stop]), bits))
            start, lane = stop, lane + count
        if self._has_free_nans(values):
            for run in runs:
                self._check_nans(run)
        return runs

    def _one_by_one(self, rows: list[tuple[list[bytes], Marks]], known: int | None) -> list[Run]:
        runs = []
        for frames, marks in rows:
            for frame, mark in zip(frames, marks, strict=True):
                bits = known or likely_width(frame)
                try:
                    packet_id, cargo = _read_frame(frame, self._mtu, bits)
                    if cargo.count:
                        runs.append(self._run(packet_id, cargo, [mark], [frame], bits))
                    else:
                        self.void = True
                except FrameError as error:
                    self._findings.refuse(int(mark[0]), frame, error)
                    self.spoilt = True
        return runs

    def _run(self, packet_id: int, cargo: Cargo, marks: Marks, stored: Frames, bits: int) -> Run:
        self._check_range(cargo)
        values, first = read_values(cargo, bits, self._formats), cargo.first
        end, size = first + cargo.count, len(cargo.payload)
        if cargo.format == MIXED:
            size = sum([len(payload) for _, _, payload in groups_of(cargo, bits)])
        starts = range(first, end, cargo.per_frame)
        run = Run(first, end, packet_id, starts, marks, stored, values, size, bits)
        if self._has_free_nans(values):
            self._check_nans(run)
        return run

    def _check_range(self, cargo: Cargo) -> None:
        if self._record:
            check_range(cargo, self._record.element_count)

    def _has_free_nans(self, values: Values) -> bool:
        """Sums in formats of the sender's choice are compared by value, which hides NaNs' bits."""
        return self._formats == ANY_FORMAT and bool(self._record and _nans(values).any())

    def _check_nans(self, run: Run) -> None:
        elements = run.first + np.flatnonzero(_nans(run.values))
        for index in np.unique(np.searchsorted(run.starts, elements, "right") - 1).tolist():
            route, _, cargo = run.trains(index, index + 1)[0]
            if route.opcode == Opcode.RESULT and (odd := _odd_nan(cargo, run.kulisch_bits)):
                message = "element {0} is the NaN {2}, not {1}".format(*odd)
                self._findings.append(Finding(int(run.marks[index][0]), "SUM", message, None, *odd))


def _nans(values: Values) -> Array:
    with np.errstate(invalid="ignore"):
        nans: Array = np.isnan(values.special if isinstance(values, Kulisch) else values)
    return nans


def _odd_nan(cargo: Cargo, kulisch_bits: int) -> tuple[int, str, str] | None:
    """The first element that is a NaN but not the canonical one, with the right and seen bits."""
    first = cargo.first
    for format, count, payload in groups_of(cargo, kulisch_bits):
        if format in DTYPES and (canonical := CANONICAL_NAN.get(DTYPES[format])):
            values = payload.view(DTYPES[format])
            for at in np.flatnonzero(_nans(values) & (bits_of(values) != canonical)).tolist():
                return first + at, f"{canonical:x}", bits_texts(format, count, payload)[at]
        first += count
    return None


def _read_frame(frame: bytes, mtu: int, bits: int) -> tuple[int, Cargo]:
    plain = _plain_frame(keyless(frame[:VALUES_OFFSET]), len(frame), mtu, bits)
    if plain is None:
        return read_train(frame, mtu, bits)[1:]
    _, packet_id, shape = plain
    payload = np.frombuffer(frame, np.uint8, -1, VALUES_OFFSET)
    cargo = Cargo(shape.first, shape.count, shape.per_frame, shape.last, shape.format, payload)
    return packet_id, cargo


@lru_cache(1024)
def _plain_frame(head: bytes, length: int, mtu: int, bits: int) -> Train | None:
    """What any frame with this head reads as, if nothing but values follows the head."""
    with suppress(FrameError):
        train = read_train(head.ljust(length, b"\0"), mtu, bits)
        if train.cargo.groups == 1 and VALUES_OFFSET + len(train.cargo.payload) == length:
            return train
    return None


def frames_in(stream: Stream, spool: Spool) -> Iterator[tuple[int, bytes]]:
    """Each frame as it was captured, after its number."""
    for row in _by_element([stream]):
        stored, marks = _fetch_train(row, spool) if row.is_train else _fetch_frames(row, spool)
        frames = stored if isinstance(stored, list) else frames_of(stored)
        yield from zip([int(mark[0]) for mark in marks], frames, strict=True)


def _fetch_frames(row: Row, spool: Spool) -> tuple[list[bytes], Marks]:
    data = spool.read(row.position, row.size)
    if row.frames == 1:
        return [data], [(row.number, row.time)]
    marks = _marks_in(data, row.frames)
    return [data[a:b] for a, b in pairwise([0, *marks[:, 2].cumsum().tolist()])], marks


def _fetch_train(row: Row, spool: Spool) -> tuple[Train, Marks]:
    data = spool.read(row.position, row.size)
    marks = _marks_in(data, row.frames)
    payload = np.frombuffer(data, np.uint8)[VALUES_OFFSET : -marks.nbytes]
    count = row.frames * GROUP.unpack_from(data, STREAM.size)[2]
    return join_train(data[:VALUES_OFFSET], count, False, payload), marks


def _marks_in(data: bytes, frames: int) -> Any:
    start = len(data) - 8 * MARK_COLUMNS * frames
    return np.frombuffer(data, np.int64, offset=start).reshape(-1, MARK_COLUMNS)


def _by_element(streams: list[Stream]) -> Iterator[Row]:
    tables = [stream.rows for stream in streams]
    if sum(map(len, tables)) <= _FEW_ROWS * _ROW_WIDTH:
        cells = chain.from_iterable(tables)
        return iter(sorted(map(Row._make, zip(*[cells] * _ROW_WIDTH, strict=True))))
    joined = np.concatenate([np.frombuffer(table, np.int64) for table in tables])
    rows = joined.reshape(-1, _ROW_WIDTH)
    order = np.lexsort((rows[:, 1], rows[:, 0]))
    return (Row._make(rows[at].tolist()) for at in order)
