"""Counts the work that a Paint program does and the memory that it holds, and limits both."""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from numpy.typing import NDArray

from prism.fabric.diagnostics import PaintError, Span, paint_error
from prism.fabric.paint.layers import Layer
from prism.fabric.paint.regions import Region

# Work is counted in PEs written. A step of the program counts as many PEs as take as long.
STEP = 1000
MAX_STEPS = 2_000_000
MAX_BYTES = 1 << 30
# To copy an entry of a region's tables, and a reference to a rule.
_ENTRY = 20
_REFERENCE = 2
_ENTRY_BYTES = 50
_LAYER_BYTES = 300
# An array or a region smaller than this is not worth following.
_FEWEST_BYTES = 1024


class Budget:
    def __init__(self) -> None:
        self.work_left = MAX_STEPS * STEP
        self.bytes_held = 0
        # The arrays and regions that are alive, by id.
        self._held: dict[int, weakref.ref[object]] = {}

    def spend(self, work: int, span: Span) -> None:
        self.work_left -= work
        if self.work_left < 0:
            raise exhausted(span)

    def pay_for(self, region: Region, layers: Iterable[Layer], span: Span, paid: int = 0) -> None:
        """Counts a region just made, its new layers, and those arrays that it does not share."""
        entries, references = len(region.layers) + len(region.faults), len(region.pairs)
        arrays: list[NDArray[Any]] = [region.members]
        work = size = 0
        for layer in layers:
            work += STEP
            size += _LAYER_BYTES
            references += len(layer.palette)
            arrays.append(layer.ids)
        for array in arrays:
            if array.nbytes < _FEWEST_BYTES:
                size += array.nbytes
            elif array.base is None and id(array) not in self._held:
                self._hold(array, array.nbytes)
                work += array.size
        if (size := size + _ENTRY_BYTES * entries + 8 * references) >= _FEWEST_BYTES:
            self._hold(region, size)
        self.spend(max(work + _ENTRY * entries + _REFERENCE * references - paid, 0), span)
        if self.bytes_held > MAX_BYTES:
            message = f"the program's regions take more than {MAX_BYTES >> 20:,} MiB at once"
            cure = "rebind one name, as in r : paint(...), so that older regions can go"
            raise paint_error("limit", message, span, cure)

    def _hold(self, thing: object, size: int) -> None:
        if id(thing) not in self._held:
            self._held[id(thing)] = weakref.ref(thing, partial(self._release, id(thing), size))
            self.bytes_held += size

    def _release(self, key: int, size: int, _: object) -> None:
        del self._held[key]
        self.bytes_held -= size


def rebuilding(region: Region) -> int:
    """The work of making each of a region's faults anew, as moving it does."""
    return len(region.faults) * STEP // 2


def overlaying(region: Region) -> int:
    """The most work that a region adds to a union."""
    return sum(layer.ids.size + _ENTRY for layer in region.layers.values())


def exhausted(span: Span) -> PaintError:
    message = f"the program takes more than {MAX_STEPS:,} steps, where writing 1,000 PEs is a step"
    cure = "repeat regions with rep, and paint the parts before joining them"
    return paint_error("limit", message, span, cure)
