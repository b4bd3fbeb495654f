"""Regions: sets of PEs with their rules, programs and labels. They are values and never change.

A region is always built as the original tool would build it. Where that is not what its author
can have meant, the region also carries a fault, whose PE moves with the region.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prism.errors import InputError
from prism.fabric.diagnostics import Diagnostic, Span
from prism.fabric.machine import MAX_PES, PE
from prism.fabric.paint.colors import Color, Pair
from prism.fabric.paint.layers import Box, Layer, bounding, overlay
from prism.fabric.paint.rules import EDGES, Rule, Stroke, WrittenRule, written_rule


class Code(NamedTuple):
    """A core program's name, with its sockets' colors and its parameters."""

    program: str
    bindings: tuple[tuple[str, Color | int], ...]


class Label(NamedTuple):
    name: str


# The layer under None marks the PEs that belong to the region.
Key = Color | Code | Label | None

# Each fault under its identity.
Faults = dict[object, Diagnostic]
Shift = tuple[int, int]

# Every color, program and label takes a byte or two for each PE of the rectangle around it.
MAX_LAYER_PES = 1 << 30

_NO_MEMBERS = np.zeros((0, 4), np.int64)


@dataclass(frozen=True, eq=False)
class Region:
    layers: Mapping[Key, Layer] = field(default_factory=dict)
    # The rectangles whose edges the original tool uses for masks: a `Box` in each row.
    members: NDArray[np.int64] = field(default_factory=lambda: _NO_MEMBERS)
    pairs: tuple[Pair, ...] = ()
    faults: Faults = field(default_factory=dict)

    @property
    def box(self) -> Box:
        return self.layers[None].box if self.layers else Box(0, 0, 0, 0)

    @property
    def rectangles(self) -> int:
        return len(self.members)

    def paint(self, color: Color, rule: str | WrittenRule) -> Region:
        """Gives every PE the rule for the color."""
        written = written_rule(rule) if isinstance(rule, str) else rule
        faults = list(written.faults)
        layers = dict(self.layers)
        if self.layers:
            faults = [replace(f, pe=self.box.first(self.layers[None].ids[0] != 0)) for f in faults]
            if written.rule.masked and len(self.members) > 1:
                faults += self._mask_faults(written)
            new = self._painted(written.rule, written.span)
            layers[color], overlaps = overlay([new, layers[color]] if color in layers else [new])
            faults += [
                Diagnostic(
                    "error",
                    "Q1",
                    "the PE already has a rule for this color; the original keeps that rule "
                    "and drops this one",
                    "make them positions of one rule, or lay this one over the other with union",
                    written.span,
                    pe=overlap.pe,
                    other=overlap.over.span,
                )
                for overlap in overlaps
            ]
        named = [replace(fault, color=str(color)) for fault in faults]
        return Region(layers, self.members, self.pairs, _merged([self.faults, by_identity(named)]))

    def _painted(self, rule: Rule, span: Span) -> Layer:
        present = self.layers[None]
        variants, chosen = rule.edge_variants
        palette = tuple(Stroke(variant, span) for variant in variants)
        if not rule.masked:
            return Layer(self.box, present.ids, palette)
        # One bit for each edge that a PE is on. After the first member, every PE is on all four.
        table = np.array(chosen, np.uint8) + 1
        ids = np.full(present.ids.shape, table[0])
        first, *others = (Box(*member).within(self.box) for member in self.members.tolist())
        block = ids[first]
        across, up = _edge_bits(block.shape[1]), _edge_bits(block.shape[0]) << 2
        block[:] = table[across]
        block[0], block[-1] = table[across | up[0]], table[across | up[-1]]
        for member in others:
            ids[member] = table[15]
        ids *= present.ids
        return Layer(self.box, ids, palette)

    def _mask_faults(self, written: WrittenRule) -> list[Diagnostic]:
        corners = self.members[:2, :2].tolist()
        cure = "paint the mask on one rect or rep block that covers the grid, then union it in"
        messages = {
            "Q3": f"the region has {len(self.members):,} rectangles; the original masks the "
            "edges of each, not the outline",
            "Q4": "in each rectangle after the first, the original masks every PE and leaves "
            f"it {written.rule.on_edges(EDGES)}",
        }
        return [
            Diagnostic("error", code, message, cure, written.span, pe=(x, y))
            for (code, message), (x, y) in zip(messages.items(), corners, strict=True)
        ]

    def colorpair(self, first: Color, second: Color, span: Span | None = None) -> Region:
        """Makes two colors partners, so that rules can swap them."""
        return replace(self, pairs=(*self.pairs, Pair(first, second, span)))

    def code(self, program: str, /, **bindings: Color | int) -> Region:
        """Names the program of these PEs' cores, and binds its sockets and parameters."""
        return self._marked(Code(program, tuple(bindings.items())))

    def name(self, label: str) -> Region:
        return self._marked(Label(label))

    def _marked(self, key: Key) -> Region:
        return (
            replace(self, layers={**self.layers, key: self.layers[None]}) if self.layers else self
        )

    def place(self, dx: int, dy: int) -> Region:
        if dx == dy == 0:
            return self
        self.box.moved(dx, dy).checked()
        return Region(
            {key: layer.moved(dx, dy) for key, layer in self.layers.items()},
            np.add(self.members, (dx, dy, 0, 0)),
            self.pairs,
            self._faults_at(lambda pe: (pe[0] + dx, pe[1] + dy)),
        )

    def hflip(self) -> Region:
        """The mirror image in x, in the same place, with L and R exchanged."""
        axis = 2 * self.box.x + self.box.width

        def mirror(box: Box) -> Box:
            return box._replace(x=axis - box.x - box.width)

        members = self.members.copy()
        members[:, 0] = axis - members[:, 0] - members[:, 2]
        return Region(
            {key: layer.mirrored(mirror) for key, layer in self.layers.items()},
            members,
            self.pairs,
            self._faults_at(lambda pe: (axis - pe[0] - 1, pe[1])),
        )

    def _faults_at(self, move: Callable[[PE], PE]) -> Faults:
        return {key: replace(f, pe=f.pe and move(f.pe)) for key, f in self.faults.items()}

    def rep(self, columns: int, rows: int) -> Region:
        return self._repeated(columns, rows, 0)

    def hstackrep(self, count: int, gap: int = 0) -> Region:
        return self._repeated(count, 1, gap)

    def vstackrep(self, count: int, gap: int = 0) -> Region:
        return self._repeated(1, count, gap)

    def _repeated(self, columns: int, rows: int, gap: int) -> Region:
        if min(columns, rows, gap) < 0:
            raise InputError(f"a count or a gap cannot be negative: {min(columns, rows, gap)}")
        if not (columns and rows and self.layers):
            return Region(pairs=self.pairs)
        x, y, width, height = self.box
        pitch_x, pitch_y = width + gap * (columns > 1), height + gap * (rows > 1)
        box = Box(x, y, (columns - 1) * pitch_x + width, (rows - 1) * pitch_y + height).checked()
        _check_size(
            ((columns - 1) * pitch_x + layer.box.width) * ((rows - 1) * pitch_y + layer.box.height)
            for layer in self.layers.values()
        )
        layers = {k: v.repeated(columns, rows, pitch_x, pitch_y) for k, v in self.layers.items()}
        return replace(self, layers=layers, members=np.array([box]))


def _edge_bits(length: int) -> NDArray[np.uint8]:
    """Along one side of a rectangle, 1 at the high end and 2 at the low."""
    bits = np.zeros(length, np.uint8)
    bits[-1] = 1
    bits[0] |= 2
    return bits


def by_identity(faults: Iterable[Diagnostic]) -> Faults:
    first: dict[object, Diagnostic] = {}
    for fault in faults:
        first.setdefault(fault.identity, fault)
    return first


def _merged(parts: Iterable[Faults]) -> Faults:
    """A fault that several parts have keeps the PE of the first."""
    first, *others = [part for part in parts if part] or [{}]
    if not others:
        return first
    merged = dict(first)
    for part in others:
        merged |= {key: fault for key, fault in part.items() if key not in merged}
    return merged


def _check_size(layer_sizes: Iterable[int]) -> None:
    if sum(layer_sizes) > MAX_LAYER_PES:
        raise InputError(
            "the rectangles around the region's colors, names and distinct code bindings "
            f"cover more than the limit of {MAX_LAYER_PES:,} PEs in all"
        )


def check_rectangles(count: int) -> None:
    if count > MAX_PES:
        raise InputError(f"a region may be made of at most {MAX_PES:,} rectangles")


def rect(x: int, y: int, width: int, height: int) -> Region:
    if min(width, height) < 0:
        raise InputError(f"a rectangle cannot be {width} by {height}")
    if not (width and height):
        return Region()
    box = Box(x, y, width, height).checked()
    return Region({None: Layer(box, np.ones((height, width), np.uint8))}, np.array([box]))


def tile() -> Region:
    return rect(0, 0, 1, 1)


def union(*regions: Region) -> Region:
    """Overlays regions in place. Where two have a rule for one color, the later wins."""
    check_rectangles(sum(region.rectangles for region in regions))
    # A region often grows by one small operand at a time, so the first is not gone through.
    layers = dict(regions[0].layers) if regions else {}
    stacks: dict[Key, list[Layer]] = {}
    for region in regions[1:]:
        for key, layer in region.layers.items():
            if key in layers:
                stacks.setdefault(key, [layers[key]]).append(layer)
            else:
                layers[key] = layer
    boxes = (bounding(layer.box for layer in stack) for stack in stacks.values())
    _check_size(box.width * box.height for box in boxes)
    faults = []
    for key, stack in stacks.items():
        layers[key], overlaps = overlay(stack)
        faults += [
            Diagnostic(
                "note",
                "Q7",
                f"in a union, {over.rule} replaces the earlier operand's {under.rule}",
                "if the other rule should win, put its region last",
                over.span,
                str(key),
                pe,
                other=under.span,
            )
            for under, over, pe in overlaps
            if under.rule != over.rule
        ]
    return Region(
        layers,
        np.concatenate([_NO_MEMBERS, *(region.members for region in regions)]),
        tuple(dict.fromkeys(pair for region in regions for pair in region.pairs)),
        _merged([*(region.faults for region in regions), by_identity(faults)]),
    )


def hstack(*regions: Region) -> Region:
    return _stacked(regions, horizontal=True)


def vstack(*regions: Region) -> Region:
    return _stacked(regions, horizontal=False)


def _stacked(regions: Sequence[Region], horizontal: bool) -> Region:
    shifts = stacking([region.box for region in regions], horizontal)
    return union(*(region.place(*shift) for region, shift in zip(regions, shifts, strict=True)))


def stacking(boxes: Iterable[Box], horizontal: bool) -> list[Shift]:
    """How far to move each box, so that it starts after the one before."""
    shifts, end = [], None
    for box in boxes:
        start, size = (box.x, box.width) if horizontal else (box.y, box.height)
        shift = end - start if size and end is not None else 0
        if size:
            end = start + shift + size
        shifts.append((shift, 0) if horizontal else (0, shift))
    return shifts
