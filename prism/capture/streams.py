"""Reads a captured stream in the order of its elements, and checks it on the way."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prism.capture.findings import UNCHECKED, Finding, Findings
from prism.capture.names import bits_texts
from prism.capture.operations import Answers, Stream, keyless
from prism.capture.runs import Assumptions, Loader, Run
from prism.capture.spool import Spool
from prism.capture.topology import Flow
from prism.exact.formats import Array
from prism.exact.kulisch import Kulisch, Values, concatenate
from prism.wire.train import Cargo, frames_of

END = 2**33  # beyond any element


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
        self._loader = Loader(spool, flow, assumed, findings)
        self.watch: list[tuple[Array, bool]] | None = None  # marks, and whether they are repeats
        self._id_ranges: list[int] = []  # starts and ends, in turn
        self._findings = findings
        self.runs = self._fresh_runs(streams)
        self._run: Run | None = None
        self.position = 0  # of the next element that the capture holds

    @property
    def void(self) -> bool:
        return self._loader.void

    @property
    def spoilt(self) -> bool:
        """Whether a fault has been reported that would explain a gap."""
        return self._loader.spoilt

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
        for run in self._loader.runs(streams):
            train, cargo = run.train, run.train.cargo
            known = 0
            if holder and cargo.first < self.reach:
                known = self._repeated_frames(holder, run)
                self.repeats += known
            elif cargo.first > self.reach:
                self.gap = self.gap or (self.reach, cargo.first)
            if self.watch is not None:
                marks = np.array(run.marks)  # a view would keep the values alive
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
            self._loader.spoilt = True
        ranges += [first, end]

    def _repeated_frames(self, holder: Run, run: Run) -> int:
        """How many of a run's first frames the holder has too. They must have the same bytes."""
        old, new = holder.train, run.train
        index = (new.cargo.first - old.cargo.first) // old.cargo.per_frame
        count = min(old.cargo.frames - index, new.cargo.frames)
        old, new = old.cut(index, index + count), new.cut(0, count)
        same_head = keyless(old.head()) == keyless(new.head())
        if same_head and old.cargo.payload.tobytes() == new.cargo.payload.tobytes():
            return count
        for at, (before, after) in enumerate(zip(frames_of(old), frames_of(new), strict=True)):
            if keyless(before) == keyless(after):
                continue
            first, second = sorted(map(int, (holder.marks[index + at][0], run.marks[at][0])))
            if old.packet_id != new.packet_id:
                self._findings.add(second, "STREAM", f"the elements overlap those of frame {first}")
                self._loader.spoilt = True
                return 0
            finding = Finding(second, "STREAM", f"the retransmission differs from frame {first}")
            in_order = (holder, run) if first == holder.marks[index + at][0] else (run, holder)
            cargos = old.cargo.cut(at, at + 1), new.cargo.cut(at, at + 1)
            self._findings.append(_with_difference(finding, cargos, *in_order))
        return min(count, (self.reach - new.cargo.first) // new.cargo.per_frame)

    def check_answers(self, answers: Answers, ends_early: bool) -> None:
        """Holds a stream's PROGRESS against the stream, once that has been read."""
        if self.flow.record is None:
            return
        length = self.flow.record.element_count
        unbroken = self.gap[0] if self.gap else self.reach
        is_whole = unbroken == length and not (self.spoilt or self.void)
        may_miss = ends_early and not self.spoilt
        for number, _, packet_id, watermark, complete, reach in answers.table.rows():
            if watermark > length or reach > length:
                self._findings.add(number, "PROGRESS", "it reaches past the last element")
            elif complete and watermark < length:
                self._findings.add(number, "PROGRESS", "it is complete before the last element")
            elif is_whole and bisect_right(self._id_ranges, packet_id) % 2 == 0:
                self._findings.add(number, "PROGRESS", f"the stream has no packet {packet_id}")
            elif may_miss and watermark > unbroken:
                message = f"PROGRESS acknowledges element {unbroken}, which is not in the capture"
                self._findings.add(number, UNCHECKED, message)
                may_miss = False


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
