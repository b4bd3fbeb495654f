"""Reads a captured stream in the order of its elements, and checks it on the way."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from prism.capture.findings import UNCHECKED, Finding, Findings
from prism.capture.names import bits_texts, groups_of
from prism.capture.operations import Answers, Row, Stream
from prism.capture.spool import Spool
from prism.capture.topology import Flow
from prism.errors import FrameError
from prism.exact.formats import DTYPES, Array, Format, minimum_bits
from prism.exact.kulisch import Kulisch, Values, concatenate
from prism.exact.rounding import CANONICAL_NAN, bits_of
from prism.protocol.bindings import check_range
from prism.wire.codes import ANY_FORMAT, Opcode
from prism.wire.frames import LARGEST_MTU, check_mtu, join_train, read_train, read_values
from prism.wire.layout import GROUP, STREAM
from prism.wire.train import VALUES_OFFSET, Cargo, Train, frames_of

END = 2**33  # beyond any element
_MARK_BYTES = 16
_WIDTHS: tuple[int, ...] = (
    *range(280, 4097, 8),
    *range(272, 0, -8),
)  # the widest of each element size


class Assumptions(NamedTuple):
    """What stands in for a missing STAGE."""

    kulisch_bits: int | None = None
    mtu: int | None = None


def likely_width(frame: bytes) -> int | None:
    """A Kulisch width under which the groups of DATA or RESULT fill its body."""
    for bits in _WIDTHS if Format.KULISCH in frame[STREAM.size :: 4] else _WIDTHS[:1]:
        with suppress(FrameError):
            read_train(frame, LARGEST_MTU, bits)
            return bits
    return None


class Run(NamedTuple):
    """Valid consecutive frames, with their values and each one's number and time."""

    train: Train
    values: Values
    marks: Sequence[Sequence[int]]
    kulisch_bits: int

    def frame_of(self, element: int) -> tuple[int, int]:
        """The number of the frame that holds an element, and where that frame ends."""
        cargo = self.train.cargo
        index = (element - cargo.first) // cargo.per_frame
        return int(self.marks[index][0]), min(
            cargo.end, cargo.first + (index + 1) * cargo.per_frame
        )

    def element(self, element: int) -> tuple[int, Array]:
        """An element's format and bytes."""
        index = element - self.train.cargo.first
        for format, count, payload in groups_of(self.train.cargo, self.kulisch_bits):
            if index < count:
                return format, payload.reshape(count, -1)[index]
            index -= count
        raise IndexError(element)


class Block(NamedTuple):
    """A stream's values from element `start`. Those that are not `present` are zero."""

    start: int
    values: Values
    present: Array | None  # None if all are
    runs: list[Run]

    def run_of(self, element: int) -> Run:
        return next(run for run in self.runs if element < run.train.cargo.end)


class StreamReader:
    """Gives its `runs` or, after `start`, blocks. The totals and `gap` are final at the end."""

    def __init__(
        self,
        streams: list[Stream],
        spool: Spool,
        flow: Flow,
        assumed: Assumptions,
        findings: Findings,
    ) -> None:
        self.flow = flow
        self.covered = self.repeats = self.value_bytes = 0
        self.gap: tuple[int, int] | None = None  # the first, but for one at the end
        self.reach = self.last_time = 0
        self.void = False
        self.spoilt = False  # by an invalid frame, which explains any gap
        self.watch: list[tuple[Array, bool]] | None = None  # marks, and whether they are repeats
        self._id_ranges: list[int] = []  # starts and ends, in turn
        self._spool, self._findings = spool, findings
        self._bits = flow.record.kulisch_bits if flow.record else assumed.kulisch_bits
        self._mtu = flow.record.mtu if flow.record else assumed.mtu or LARGEST_MTU
        self.runs = self._fresh_runs(streams)
        self._run: Run | None = None
        self.position = 0  # of the next element that the capture holds

    def start(self) -> None:
        self._advance(0)

    def _advance(self, position: int) -> None:
        self._run = next(self.runs, None)
        self.position = max(position, self._run.train.cargo.first) if self._run else END

    def take(self, start: int, stop: int) -> Block | None:
        """The elements from `start`, which is not beyond `position`. None if there are none."""
        parts, runs, holes, at = [], [], [], start
        while self._run and self.position < stop:
            run, cargo = self._run, self._run.train.cargo
            first, end = self.position, min(stop, cargo.end)
            if first > at:
                holes.append((at, first))
                parts.append(_zeros(run.values, first - at))
            whole = end - first == cargo.count
            parts.append(
                run.values if whole else run.values[first - cargo.first : end - cargo.first]
            )
            runs.append(run)
            at = self.position = end
            if end == cargo.end:
                self._advance(end)
        if not runs:
            return None
        if at < stop:
            holes.append((at, stop))
            parts.append(_zeros(parts[0], stop - at))
        present = np.ones(stop - start, bool) if holes else None
        for first, end in holes:
            present[first - start : end - start] = False  # type: ignore[index]
        return Block(start, concatenate(parts), present, runs)

    def _fresh_runs(self, streams: list[Stream]) -> Iterator[Run]:
        """The runs that reach further than all before them."""
        holder: Run | None = None
        for row in _by_element(streams):
            run = self._load(row)
            if run is None:
                continue
            train, cargo = run.train, run.train.cargo
            known = 0
            if holder and cargo.first < self.reach:
                known = self._repeated_frames(holder, run)
                self.repeats += known
            elif cargo.first > self.reach:
                self.gap = self.gap or (self.reach, cargo.first)
            if self.watch is not None:
                marks = np.asarray(run.marks)
                self.watch += [(marks[:known], True), (marks[known:], False)]
            if cargo.end <= self.reach:
                continue
            self._note_ids(
                train.packet_id + known, train.packet_id + cargo.frames, run.marks[known]
            )
            fresh = cargo.end - max(cargo.first, self.reach)
            self.covered += fresh
            self.value_bytes += len(cargo.payload) * fresh // cargo.count
            self.last_time = max(self.last_time, int(run.marks[-1][1]))
            holder, self.reach = run, cargo.end
            yield run

    def _note_ids(self, first: int, end: int, mark: Sequence[int]) -> None:
        ranges = self._id_ranges
        if ranges and first == ranges[-1]:
            ranges[-1] = end
            return
        if ranges and first < ranges[-1]:
            message = f"packet ID {first} is not above {ranges[-1] - 1}, which has earlier elements"
            self._findings.add(int(mark[0]), "STREAM", message)
            self.spoilt = True
        ranges += [first, end]

    def _repeated_frames(self, holder: Run, run: Run) -> int:
        """How many of a run's first frames the holder has too. They must have the same bytes."""
        old, new = holder.train, run.train
        index = (new.cargo.first - old.cargo.first) // old.cargo.per_frame
        count = min(old.cargo.frames - index, new.cargo.frames)
        old, new = old.cut(index, index + count), new.cut(0, count)
        if old.head() == new.head() and old.cargo.payload.tobytes() == new.cargo.payload.tobytes():
            return count
        for at, (before, after) in enumerate(zip(frames_of(old), frames_of(new), strict=True)):
            if before == after:
                continue
            first, second = sorted(map(int, (holder.marks[index + at][0], run.marks[at][0])))
            if old.packet_id != new.packet_id:
                self._findings.add(second, "STREAM", f"the elements overlap those of frame {first}")
                self.spoilt = True
                return 0
            finding = Finding(second, "STREAM", f"the retransmission differs from frame {first}")
            in_order = (holder, run) if first == holder.marks[index + at][0] else (run, holder)
            cargos = old.cargo.cut(at, at + 1), new.cargo.cut(at, at + 1)
            self._findings.append(_with_difference(finding, cargos, *in_order))
        return min(count, (self.reach - new.cargo.first) // new.cargo.per_frame)

    def _load(self, row: Row) -> Run | None:
        data = self._spool.read(row.position, row.size)
        marks: Sequence[Sequence[int]] = [(row.number, row.time)]
        if not row.frames:
            bits = self._bits or likely_width(data) or minimum_bits(2)
            try:
                return self._checked(read_train(data, self._mtu, bits), marks, bits)
            except FrameError as error:
                self._refuse(row.number, data, error)
                return None
        train, marks = _stored_train(data, row.frames)
        bits = self._bits or max(8, 8 * (len(train.cargo.payload) // train.cargo.count - 1))
        try:
            check_mtu(train.stride, self._mtu)
            return self._checked(train, marks, bits)
        except FrameError:
            for frame, mark in zip(frames_of(train), marks, strict=True):
                try:
                    self._checked(read_train(frame, self._mtu, bits), [mark], bits)
                except FrameError as error:
                    self._refuse(int(mark[0]), frame, error)
        if not self.spoilt:
            self._findings.add(row.number, UNCHECKED, "the values cannot be read at this width")
        return None

    def _refuse(self, number: int, frame: bytes, error: FrameError) -> None:
        self._findings.refuse(number, frame, error)
        self.spoilt = True

    def _checked(self, train: Train, marks: Sequence[Sequence[int]], bits: int) -> Run | None:
        record, formats = self.flow
        if not train.cargo.count:
            self.void = True
            return None
        if record:
            check_range(train.cargo, record.element_count)
        run = Run(train, read_values(train.cargo, bits, formats), marks, bits)
        if formats == ANY_FORMAT and train.route.opcode == Opcode.RESULT:
            self._check_nans(run)
        return run

    def _check_nans(self, run: Run) -> None:
        """Sums in formats of the sender's choice are compared by value, which hides NaNs' bits."""
        plane = run.values.special if isinstance(run.values, Kulisch) else run.values
        with np.errstate(invalid="ignore"):
            if not np.isnan(plane).any():
                return
            first = run.train.cargo.first
            for format, count, payload in groups_of(run.train.cargo, run.kulisch_bits):
                if canonical := CANONICAL_NAN.get(DTYPES.get(format)):  # type: ignore[arg-type]
                    values = payload.view(DTYPES[format])
                    for at in np.flatnonzero(np.isnan(values) & (bits_of(values) != canonical))[:1]:
                        element, expected = first + int(at), f"{canonical:x}"
                        seen = bits_texts(format, count, payload)[at]
                        message = f"element {element} is the NaN {seen}, not {expected}"
                        details = None, element, expected, seen
                        number = run.frame_of(element)[0]
                        self._findings.append(Finding(number, "SUM", message, *details))
                first += count

    def check_answers(self, answers: Answers, ends_early: bool) -> None:
        """Holds a stream's PROGRESS against the stream, once that has been read."""
        if self.flow.record is None:
            return
        length = self.flow.record.element_count
        unbroken = self.gap[0] if self.gap else self.reach
        for rows in answers.table.chunks():
            numbers, _, ids, watermarks, complete, reaches = rows.T
            tests = [
                (np.maximum(watermarks, reaches) > length, "it reaches past the last element"),
                (complete > (watermarks == length), "it is complete before the last element"),
            ]
            if unbroken == length and not (self.spoilt or self.void):
                strange = np.searchsorted(self._id_ranges, ids, "right") % 2 == 0
                tests.append((strange, "its packet ID is none of the stream's"))
            for wrong, message in tests:
                if wrong.any():
                    for number in numbers[wrong].tolist():
                        self._findings.add(number, "PROGRESS", message)
            if ends_early and not self.spoilt and watermarks.max() > unbroken:
                message = f"PROGRESS acknowledges element {unbroken}, which is not in the capture"
                self._findings.add(int(numbers[watermarks > unbroken][0]), UNCHECKED, message)
                ends_early = False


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


def _with_difference(finding: Finding, cargos: tuple[Cargo, Cargo], old: Run, new: Run) -> Finding:
    for element in range(max(each.first for each in cargos), min(each.end for each in cargos)):
        expected, seen = (
            bits_texts(f, 1, v)[0] for f, v in (old.element(element), new.element(element))
        )
        if expected != seen:
            message = f"{finding.message}: element {element} was {expected}, and is now {seen}"
            return Finding(finding.frame, finding.rule, message, None, element, expected, seen)
    return finding


def _zeros(like: Values, lanes: int) -> Values:
    return Kulisch.zeros(lanes) if isinstance(like, Kulisch) else np.zeros(lanes, like.dtype)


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
