"""Reads a captured stream in the order of its elements, and checks it on the way."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from prism.capture.findings import UNCHECKED, Finding, Findings
from prism.capture.loader import Loader
from prism.capture.names import bits_texts
from prism.capture.operations import Answers, Stream
from prism.capture.runs import Assumptions, Run
from prism.capture.spool import Spool
from prism.capture.topology import Flow
from prism.exact.compact import concatenate
from prism.exact.formats import Array
from prism.exact.kulisch import Kulisch, Values

END = 2**33  # beyond any element
_AFTER_MACS = slice(12, None)  # a cooked copy of a frame has no destination


class Block(NamedTuple):
    """A stream's values from element `start`. Those that are not `present` are zero."""

    start: int
    values: Values
    present: Array | None  # None if all are
    runs: list[Run]

    def run_of(self, element: int) -> Run:
        return self.runs[bisect_right(self.runs, element, key=attrgetter("end"))]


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
        self.position = max(position, self._run.first) if self._run else END

    def take(self, start: int, stop: int) -> Block | None:
        """The elements from `start`, which is not beyond `position`. None if there are none."""
        parts, runs, holes, at = [], [], [], start
        while self._run and self.position < stop:
            run, first, end = self._run, self.position, min(stop, self._run.end)
            if first > at:
                holes.append((at, first))
                parts.append(_zeros(run.values, first - at))
            whole = first == run.first and end == run.end
            parts.append(run.values if whole else run.values[first - run.first : end - run.first])
            runs.append(run)
            at = self.position = end
            if end == run.end:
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
            first, end, packet_id, _, marks = run[:5]
            known = 0
            if holder and first < self.reach:
                known = self._repeated_frames(holder, run)
                self.repeats += known
            elif first > self.reach:
                self.gap = self.gap or (self.reach, first)
            if self.watch is not None:
                copied = np.array(marks)  # a view would keep the values alive
                self.watch += [(copied[:known], True), (copied[known:], False)]
            if end <= self.reach:
                continue
            self._note_ids(packet_id + known, packet_id + len(marks), marks[known])
            fresh = end - max(first, self.reach)
            self.covered += fresh
            self.value_bytes += run.value_bytes * fresh // (end - first)
            self.last_time = max(self.last_time, int(marks[-1][1]))
            holder, self.reach = run, end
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
        index = holder.index_of(run.first)
        count = min(len(holder.marks) - index, len(run.marks))
        pairs = zip(holder.frames(index, index + count), run.frames(0, count), strict=True)
        for at, (before, after) in enumerate(pairs):
            if before[_AFTER_MACS] == after[_AFTER_MACS]:
                continue
            first, second = sorted(map(int, (holder.marks[index + at][0], run.marks[at][0])))
            if holder.packet_id + index != run.packet_id:
                self._findings.add(second, "STREAM", f"the elements overlap those of frame {first}")
                self._loader.spoilt = True
                return 0
            finding = Finding(second, "STREAM", f"the retransmission differs from frame {first}")
            in_order = (holder, run) if first == holder.marks[index + at][0] else (run, holder)
            elements = range(
                max(holder.start_of(index + at), run.start_of(at)),
                min(holder.start_of(index + at + 1), run.start_of(at + 1)),
            )
            self._findings.append(_with_difference(finding, elements, *in_order))
        return count if run.end <= self.reach else min(count, run.index_of(self.reach))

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


def _with_difference(finding: Finding, elements: range, old: Run, new: Run) -> Finding:
    for element in elements:
        expected, seen = (
            bits_texts(f, 1, v)[0] for f, v in (old.element(element), new.element(element))
        )
        if expected != seen:
            message = f"{finding.message}: element {element} was {expected}, and is now {seen}"
            return Finding(finding.frame, finding.rule, message, None, element, expected, seen)
    return finding


def _zeros(like: Values, lanes: int) -> Values:
    return Kulisch.zeros(lanes) if isinstance(like, Kulisch) else np.zeros(lanes, like.dtype)
