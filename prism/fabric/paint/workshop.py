"""Makes the regions of a Paint program, within its budget, and collects their faults.

To join anything to a region copies the region, so one that grows a part at a time would take
quadratic time. Joining and moving a region of many rectangles therefore only makes a `Draft`, and
a chain of drafts becomes one union when something needs its PEs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from prism.errors import InputError
from prism.fabric.diagnostics import Diagnostic, Span, paint_error
from prism.fabric.paint import regions
from prism.fabric.paint.budget import STEP, Budget, overlaying, rebuilding
from prism.fabric.paint.layers import Box, bounding
from prism.fabric.paint.regions import Region, Shift

NOTHING = Region()

_FEWEST_RECTANGLES = 16
# A draft keeps its parts alive, so it is finished once memory has grown by this much.
_MOST_BYTES = 64 << 20


@dataclass(eq=False, slots=True)
class Draft:
    """The union of `parts`, each moved. Only the one at `base` may be a draft."""

    parts: list[tuple[Region | Draft, Shift]]
    base: int
    box: Box
    rectangles: int
    span: Span
    # The work spent in advance on this draft, and the bytes held when its chain began.
    paid: int
    bytes_before: int
    extended: bool = False
    finished: Region | None = None


class Workshop:
    def __init__(self) -> None:
        self.budget = Budget()
        self.faults: dict[object, Diagnostic] = {}

    def apply(self, function: Callable[..., Region], values: list[Any], span: Span) -> Region:
        """Calls a function of at most one region, which comes first."""
        old = NOTHING
        if values and isinstance(values[0], Region | Draft):
            old = values[0] = self.finish(values[0])
        work = 0
        if function is Region.hflip:
            work += 2 * rebuilding(old) + STEP * sum(len(x.palette) for x in old.layers.values())
        elif function is Region.paint:
            work += STEP * max(old.rectangles - 1, 0) * values[2].rule.masked
            work += old.box.width * old.box.height * (values[1] in old.layers)
        self.budget.spend(work, span)
        new = function(*values)
        if function is Region.paint:
            layers = [new.layers[values[1]]] if new.layers else []
        else:
            # A name, a program or a pair leaves the PEs as they were, and makes no layer.
            layers = [] if new.members is old.members else list(new.layers.values())
        self.budget.pay_for(new, layers, span)
        self._keep_faults(new, len(old.faults))
        return new

    def join(
        self, operands: Sequence[Region | Draft], shifts: Sequence[Shift], span: Span
    ) -> Region | Draft:
        """The union of the operands, each moved."""
        counts = [operand.rectangles for operand in operands]
        regions.check_rectangles(sum(counts))
        most = max(counts, default=0)
        base = counts.index(most) if counts else 0
        parts = list(zip(operands, shifts, strict=True))
        paid = sum(overlaying(self.finish(x)) for index, x in enumerate(operands) if index != base)
        self.budget.spend(paid, span)
        if most < _FEWEST_RECTANGLES:
            return self._unite(parts, paid, span)
        before, last = self.budget.bytes_held, operands[base]
        if isinstance(last, Draft) and not last.finished:
            # Chains do not fork, or each branch would go through the same parts again.
            if last.extended or before > last.bytes_before + _MOST_BYTES:
                self.finish(last)
                before = self.budget.bytes_held
            else:
                last.extended, before = True, last.bytes_before
        box = bounding(x.box.moved(*shift).checked() for x, shift in parts if x.rectangles)
        return Draft(parts, base, box, sum(counts), span, paid, before)

    def finish(self, value: Region | Draft) -> Region:
        if isinstance(value, Region):
            return value
        if not value.finished:
            try:
                value.finished = self._unite(*_flattened(value), value.span)
            except InputError as error:
                raise paint_error("value", str(error), value.span) from None
            value.parts = []
        return value.finished

    def _unite(self, parts: list[tuple[Region | Draft, Shift]], paid: int, span: Span) -> Region:
        placed = []
        for part, shift in parts:
            region = self.finish(part)
            # A small region's layers are covered by the steps that made it.
            moving = rebuilding(region) + max(len(region.layers) - 4, 0) * STEP // 2
            self.budget.spend(moving * any(shift) + len(region.pairs) * STEP // 4, span)
            placed.append(region.place(*shift))
        new = placed[0] if len(placed) == 1 else regions.union(*placed)
        made = set(new.layers.values()).difference(*(region.layers.values() for region in placed))
        self.budget.pay_for(new, made, span, paid)
        self._keep_faults(new, max((len(region.faults) for region in placed), default=0))
        return new

    def _keep_faults(self, region: Region, known: int) -> None:
        """A region's faults begin with those of its operands, which are here already."""
        if len(region.faults) > known:
            newest = list(islice(reversed(region.faults.items()), len(region.faults) - known))
            for identity, fault in reversed(newest):
                self.faults.setdefault(identity, fault)


def _flattened(draft: Draft) -> tuple[list[tuple[Region | Draft, Shift]], int]:
    """The parts of a whole chain in order, and the work that was spent on them in advance."""
    first: list[tuple[Region | Draft, Shift]] = []
    last: list[tuple[Region | Draft, Shift]] = []
    link: Region | Draft = draft
    x = y = paid = 0
    while isinstance(link, Draft) and not link.finished:
        parts = [(part, (x + dx, y + dy)) for part, (dx, dy) in link.parts]
        first += parts[: link.base]
        last += parts[: link.base : -1]
        paid, link.paid = paid + link.paid, 0
        link, (x, y) = parts[link.base]
    return [*first, (link, (x, y)), *reversed(last)], paid
