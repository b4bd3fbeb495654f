"""One fact about each PE of a rectangle, such as its rule for one color, held as an array."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from prism.errors import InputError
from prism.fabric.machine import MAX_PES, PE
from prism.fabric.paint.rules import Stroke

Mask = NDArray[np.bool_]
Item = TypeVar("Item")


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int

    def moved(self, dx: int, dy: int) -> "Box":
        return Box(self.x + dx, self.y + dy, self.width, self.height)

    def within(self, outer: "Box") -> tuple[slice, slice]:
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

    def checked(self) -> "Box":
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

    def moved(self, dx: int, dy: int) -> "Layer":
        return Layer(self.box.moved(dx, dy), self.ids, self.palette)

    def mirrored(self, mirror: Callable[[Box], Box]) -> "Layer":
        palette = tuple(Stroke(stroke.rule.mirrored, stroke.span) for stroke in self.palette)
        return Layer(mirror(self.box), self.ids[:, ::-1], palette)

    def repeated(self, columns: int, rows: int, pitch_x: int, pitch_y: int) -> "Layer":
        x, y, width, height = self.box
        cell = np.zeros((pitch_y, pitch_x), self.ids.dtype)
        cell[:height, :width] = self.ids
        box = Box(x, y, (columns - 1) * pitch_x + width, (rows - 1) * pitch_y + height)
        return Layer(box, np.tile(cell, (rows, columns))[: box.height, : box.width], self.palette)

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


def joined(parts: Sequence[tuple[Item, ...]]) -> tuple[Item, ...]:
    """Extending a list copies a long part several times as fast as chaining does."""
    items: list[Item] = []
    for part in parts:
        items += part
    return tuple(items)


def overlay(layers: Sequence[Layer]) -> tuple[Layer, list[Overlap]]:
    """The layers in one, the later on top, and a PE for each stroke that covers another."""
    if len(layers) == 1:
        return layers[0], []
    box = bounding(layer.box for layer in layers)
    # Copies of one region share their palette.
    palettes = {id(layer.palette): layer.palette for layer in layers}
    offsets = dict(zip(palettes, accumulate(map(len, palettes.values()), initial=0), strict=False))
    palette = joined(list(palettes.values()))
    ids = np.zeros((box.height, box.width), np.min_scalar_type(len(palette)))
    ids[layers[0].box.within(box)] = layers[0].ids
    overlaps = []
    for layer in layers[1:]:
        under, over = ids[layer.box.within(box)], layer.ids
        if palette:
            over = (over.astype(ids.dtype) + offsets[id(layer.palette)]) * (over != 0)
            overlaps += [
                Overlap(palette[below - 1], palette[above - 1], layer.box.pe(index))
                for below, above, index in _meetings(under, over)
            ]
        np.copyto(under, over, where=over != 0)
    return Layer(box, ids, palette), overlaps


def _meetings(under: NDArray[Any], over: NDArray[Any]) -> list[tuple[int, int, int]]:
    """Each pair of ids that share a PE, and the flat index of the first such PE."""
    both = np.logical_and(under, over)
    if not both.any():
        return []
    # Most PEs are like the one below or to the left, and need not be sorted.
    both[1:] &= (under[1:] != under[:-1]) | (over[1:] != over[:-1])
    both[:, 1:] &= (under[:, 1:] != under[:, :-1]) | (over[:, 1:] != over[:, :-1])
    places = np.flatnonzero(both)
    keys = under.flat[places].astype(np.int64) << 32 | over.flat[places]
    firsts = places[np.unique(keys, return_index=True)[1]].tolist()
    return [(int(under.flat[first]), int(over.flat[first]), first) for first in firsts]
