"""One fact about each PE of a rectangle, such as its rule for one color, held as an array."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from prism.errors import InputError
from prism.fabric.machine import MAX_PES, PE
from prism.fabric.paint.rules import Stroke

Mask = NDArray[np.bool_]
# Large arrays are worked on in bands of about this many PEs, whose temporaries stay in the cache.
_BAND = 1 << 16


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int

    def moved(self, dx: int, dy: int) -> Box:
        return Box(self.x + dx, self.y + dy, self.width, self.height)

    def within(self, outer: Box) -> tuple[slice, slice]:
        """This box's rows and columns in an array that covers `outer`."""
        x, y = self.x - outer.x, self.y - outer.y
        return slice(y, y + self.height), slice(x, x + self.width)

    def holds(self, pe: PE) -> bool:
        return 0 <= pe[0] - self.x < self.width and 0 <= pe[1] - self.y < self.height

    def first(self, mask: Mask) -> PE:
        return self.pe(int(mask.argmax()))

    def pe(self, index: int) -> PE:
        """The PE at this index of a flattened array."""
        row, column = divmod(index, self.width)
        return self.x + column, self.y + row

    def checked(self) -> Box:
        if self.width * self.height > MAX_PES:
            raise InputError(
                f"{self.width:,} by {self.height:,} PEs is more than the limit of {MAX_PES:,}"
            )
        if max(abs(self.x), abs(self.y)) >> 31:
            raise InputError(f"PE {self.x, self.y} is too far out: coordinates have 32 bits")
        return self


def bounding(boxes: Iterable[Box]) -> Box:
    edges = [(b.x, b.y, b.x + b.width, b.y + b.height) for b in boxes]
    left, low, right, high = zip(*edges, strict=True)
    return Box(min(left), min(low), max(right) - min(left), max(high) - min(low)).checked()


@dataclass(frozen=True, eq=False)
class Layer:
    """`ids[row, column]` is 0 where the layer is absent, and otherwise counts into `palette` from
    1. A layer that only marks PEs has no palette. Layers share arrays, so none is ever changed."""

    box: Box
    ids: NDArray[np.unsignedinteger[Any]]
    palette: tuple[Stroke, ...] = ()

    def moved(self, dx: int, dy: int) -> Layer:
        return Layer(self.box.moved(dx, dy), self.ids, self.palette)

    def mirrored(self, mirror: Callable[[Box], Box]) -> Layer:
        palette = tuple(Stroke(stroke.rule.mirrored, stroke.span) for stroke in self.palette)
        return Layer(mirror(self.box), self.ids[:, ::-1], palette)

    def repeated(self, columns: int, rows: int, pitch_x: int, pitch_y: int) -> Layer:
        x, y, width, height = self.box
        box = Box(x, y, (columns - 1) * pitch_x + width, (rows - 1) * pitch_y + height)
        ids = np.zeros((box.height, box.width), self.ids.dtype)
        band = ids[:height]
        sliding_window_view(band, width, 1, writeable=True)[:, ::pitch_x] = self.ids[:, None]
        sliding_window_view(ids, height, 0, writeable=True)[pitch_y::pitch_y] = band.T
        return Layer(box, ids, self.palette)

    def strokes(self) -> list[tuple[int, Stroke]]:
        """The ids and strokes in use: a later operand of a union may have covered others."""
        used = np.bincount(self.ids.ravel().astype(np.intp)).nonzero()[0].tolist()
        return [(index, self.palette[index - 1]) for index in used if index]

    def pes(self) -> list[PE]:
        rows, columns = self.ids.nonzero()
        return list(zip((columns + self.box.x).tolist(), (rows + self.box.y).tolist(), strict=True))


class Overlap(NamedTuple):
    under: Stroke
    over: Stroke
    pe: PE


def overlay(layers: Sequence[Layer]) -> tuple[Layer, list[Overlap]]:
    """The layers in one, the later on top, and a PE for each stroke that covers another."""
    if len(layers) == 1:
        return layers[0], []
    low, top = layers[0], layers[-1]
    if len(layers) == 2 and low.ids is top.ids and low.box == top.box and len(top.palette) < 2:
        # Both have one rule, or none, on the same PEs.
        pe = top.box.first(top.ids[0] != 0)
        return top, [Overlap(low.palette[0], stroke, pe) for stroke in top.palette]
    box = bounding(layer.box for layer in layers)
    # Copies of one region share their palette.
    palettes = {id(layer.palette): layer.palette for layer in layers}
    offsets = dict(zip(palettes, accumulate(map(len, palettes.values()), initial=0), strict=False))
    strokes: list[Stroke] = []
    for palette in palettes.values():
        strokes += palette
    palette = tuple(strokes)
    ids = np.zeros((box.height, box.width), np.min_scalar_type(len(palette)))
    ids[layers[0].box.within(box)] = layers[0].ids
    overlaps = []
    for layer in layers[1:]:
        covered, offset = ids[layer.box.within(box)], offsets[id(layer.palette)]
        if not palette:
            covered |= layer.ids
            continue
        met: dict[tuple[int, int], int] = {}
        rows = _BAND // layer.box.width + 1
        for row in range(0, layer.box.height, rows):
            under, over = covered[row : row + rows], layer.ids[row : row + rows]
            for below, above, index in _meetings(under, over):
                met.setdefault((below, above + offset), row * layer.box.width + index)
            under *= over == 0
            under += over
            under += (over != 0) * ids.dtype.type(offset)
        overlaps += [
            Overlap(palette[below - 1], palette[above - 1], layer.box.pe(index))
            for (below, above), index in sorted(met.items())
        ]
    return Layer(box, ids, palette), overlaps


def _meetings(under: NDArray[Any], over: NDArray[Any]) -> list[tuple[int, int, int]]:
    """Each pair of ids that share a PE, and the flat index of the first such PE."""
    both = (under != 0) & (over != 0)
    if not both.any():
        return []
    # Most PEs are like the one below or to the left, and need not be sorted.
    both[1:] &= (under[1:] != under[:-1]) | (over[1:] != over[:-1])
    both[:, 1:] &= (under[:, 1:] != under[:, :-1]) | (over[:, 1:] != over[:, :-1])
    places = np.flatnonzero(both)
    if len(places) > 1:
        keys = under.flat[places].astype(np.int64) << 32 | over.flat[places]
        places = places[np.unique(keys, return_index=True)[1]]
    return [(under.item(first), over.item(first), first) for first in places.tolist()]
