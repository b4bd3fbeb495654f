"""Recomputes what each node sent from what it received, a block of elements at a time.

Each node is judged on its own inputs, so a wrong value is reported where it arose.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from prism.capture import arrival
from prism.capture.comparison import Expected, changed
from prism.capture.findings import UNCHECKED, Finding, Findings
from prism.capture.names import value_text
from prism.capture.streams import END, Block, StreamReader
from prism.capture.topology import Junction
from prism.exact import Accumulator, arrival_sum
from prism.exact.formats import Array, Format, format_of
from prism.exact.kulisch import Kulisch
from prism.wire.train import Route

_BLOCK_VALUES = 1 << 19  # of all the streams together
Blocks = Mapping[Route | None, Block | None]


def blocks_of(readers: Mapping[Route, StreamReader], end: int) -> Iterator[Blocks]:
    """The same elements of every stream, up to `end`. Those that no stream holds are skipped."""
    lanes = max(1024, min(1 << 16, _BLOCK_VALUES // (len(readers) or 1)))
    for reader in readers.values():
        reader.start()
    while (start := min([reader.position for reader in readers.values()], default=END)) < END:
        stop = min(start + lanes, max(end, start + 1))
        yield {route: reader.take(start, stop) for route, reader in readers.items()}


class Arithmetic:
    """The sums of one operation. Use it inside `DefaultEnvironment`."""

    def __init__(self, findings: Findings) -> None:
        self.checked = 0  # values that were found right or wrong
        self.without_inputs: tuple[int, int] | None = None  # the first such frame and element
        self.doubted = False  # whether a node with no STAGE sent something else than expected
        self._findings = findings

    def check(self, junction: Junction, blocks: Blocks) -> None:
        record = junction.record
        results = [block for route in junction.results if (block := blocks.get(route))]
        if junction.partial or junction.from_parent:
            policy = record.partial_policy if record else Format.AUTO
            if partial := blocks.get(junction.partial):
                self._check_sums(junction, blocks, [partial], policy)
            for result in results:
                self._check_copy(blocks.get(junction.from_parent), result, "the parent's RESULT")
        elif results:
            values = results[0].values
            guess = Format.AUTO if isinstance(values, Kulisch) else format_of(values.dtype)
            self._check_sums(junction, blocks, results, record.output_policy if record else guess)

    def _check_sums(
        self, junction: Junction, blocks: Blocks, sent: list[Block], policy: int
    ) -> None:
        inputs = [blocks.get(route) for route in junction.inputs]
        known = [block for block in inputs if block]
        lanes = [self._checkable(block, inputs) for block in sent]
        if len(known) < len(inputs):
            return
        record = junction.record
        if record and record.accumulator == Accumulator.FP32_ARRIVAL:
            self._check_arrival(known, sent, lanes, policy)
            return
        expected = Expected([block.values for block in known], policy)
        for block, checkable in zip(sent, lanes, strict=True):
            wrong = _lanes(expected.differs(block.values), checkable)
            if record:
                self._report(block, wrong, expected, "the sum of the DATA")
            elif len(wrong) and not self.doubted:
                self.doubted = True
                source = "the sum of the captured DATA, which may not be all,"
                self._report(block, wrong[:1], expected, source, UNCHECKED)

    def _check_arrival(
        self, inputs: list[Block], sent: list[Block], lanes: list[Array | None], policy: int
    ) -> None:
        terms = np.array([arrival_sum([block.values]) for block in inputs])
        arrivals = np.array([_frame_numbers(block) for block in inputs])
        judged = np.zeros(terms.shape[1], bool)  # lanes in which an earlier recipient was right
        holders: list[tuple[Block, Array]] = []
        for block, checkable in zip(sent, lanes, strict=True):
            fresh = ~judged if checkable is None else checkable & ~judged
            for holder, held in holders:
                wrong = _lanes(changed(holder.values, block.values) & held, checkable)
                expected = Expected([holder.values], Format.AUTO)
                self._report(block, wrong, expected, "another recipient's RESULT")
            at = np.flatnonzero(fresh)
            if not len(at):
                continue
            wrong, unsure = arrival.judge(terms[:, at], arrivals[:, at], block.values[at], policy)
            if len(wrong):
                ordered = np.take_along_axis(terms, arrivals.argsort(axis=0, kind="stable"), 0)
                source = "no order of the DATA gives that, and the order of the capture"
                self._report(
                    block, at[wrong], Expected([arrival_sum(list(ordered))], policy), source
                )
            elif len(unsure):
                element = block.start + int(at[unsure[0]])
                message = f"element {element} is plausible, but {len(terms)} terms have too many "
                number = block.run_of(element).frame_of(element)[0]
                self._findings.add(number, UNCHECKED, message + "orders to find the one that fits")
            fresh[at[wrong]] = False
            holders.append((block, fresh))
            judged |= fresh

    def _check_copy(self, before: Block | None, after: Block, source: str) -> None:
        checkable = self._checkable(after, [before])
        if before:
            wrong = _lanes(changed(before.values, after.values), checkable)
            if len(wrong):
                self._report(after, wrong, Expected([before.values], Format.AUTO), source)

    def _checkable(self, block: Block, inputs: list[Block | None]) -> Array | None:
        """The lanes that the block and all its inputs hold; None if that is every lane."""
        lanes = len(block.values)
        if block.present is None and all(each and each.present is None for each in inputs):
            self.checked += lanes
            return None
        sent = np.ones(lanes, bool) if block.present is None else block.present
        checkable = sent.copy()
        for each in inputs:
            checkable &= bool(each) if each is None or each.present is None else each.present
        self.checked += int(checkable.sum())
        if not self.without_inputs and (sent != checkable).any():
            element = block.start + int((sent != checkable).argmax())
            self.without_inputs = block.run_of(element).frame_of(element)[0], element
        return checkable

    def _report(
        self, block: Block, wrong: Array, expected: Expected, source: str, rule: str = "SUM"
    ) -> None:
        """One finding for each frame with wrong lanes."""
        while len(wrong):
            element = block.start + int(wrong[0])
            run = block.run_of(element)
            number, end = run.frame_of(element)
            others = int(np.searchsorted(wrong, end - block.start)) - 1
            if self._findings.has_room(rule):
                format, seen = run.element(element)
                right = expected.element(int(wrong[0]), format, run.kulisch_bits)
                bits, texts = zip(value_text(*right), value_text(format, seen), strict=True)
                message = f"element {element} is {texts[1]}, but {source} gives {texts[0]}"
                message += f"; {others:,} more in this frame are wrong" if others else ""
                self._findings.append(Finding(number, rule, message, None, element, *bits))
            else:
                self._findings.count(rule)
            wrong = wrong[others + 1 :]


def _lanes(wrong: Array, checkable: Array | None) -> Array:
    return (wrong if checkable is None else wrong & checkable).nonzero()[0]


def _frame_numbers(block: Block) -> Array:
    """For each lane, the number of the frame that brought it."""
    numbers = np.zeros(len(block.values), np.int64)
    for run in block.runs:
        first, end = max(run.first, block.start), min(run.end, block.start + len(numbers))
        frames = np.searchsorted(run.starts, np.arange(first, end), "right") - 1
        numbers[first - block.start : end - block.start] = np.asarray(run.marks)[frames, 0]
    return numbers
