"""Turns a region into a layout, or says everything that is wrong with it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from prism.fabric.diagnostics import Diagnostic, PaintError
from prism.fabric.machine import COLORS, DEFAULT_PROFILE, Profile, find_profile
from prism.fabric.paint.colors import Allocation, Color, Place
from prism.fabric.paint.layout import NO_STROKE, Layout
from prism.fabric.paint.lint import lint
from prism.fabric.paint.regions import Code, Label, Region, by_identity

# The errors for which the vendor documents what the original tool builds.
_DOCUMENTED = ("Q1", "Q3", "Q4", "Q5")


def build(
    region: Region,
    *,
    profile: str | Profile = DEFAULT_PROFILE,
    as_original: bool = False,
    colors: Iterable[Color] = (),
    names: Mapping[str, Color] | None = None,
    faults: Iterable[Diagnostic] = (),
) -> Layout:
    """The region's layout. Raises `PaintError` if it has errors.

    `colors` get numbers even if the region does not use them, `names` are further names for
    colors, and `faults` were found in regions that may not be part of this one.
    """
    chip = find_profile(profile)
    found = list(by_identity([*region.faults.values(), *faults]).values())
    if as_original:
        found = [replace(f, severity="warning") if f.code in _DOCUMENTED else f for f in found]
    if not region.layers:
        found.append(Diagnostic("error", "empty", "the layout has no PE", "check the sizes"))
        raise PaintError(*found)
    allocation = _allocate(region, colors, chip)
    found += allocation.faults
    if not allocation.faults:
        layout = _lay_out(region, allocation, names or {}, chip)
        # A rule with an error is not what its author meant, so its routes are not judged.
        broken = {fault.color for fault in found if fault.severity == "error"}
        skipped = {n for color, n in allocation.numbers.items() if str(color) in broken}
        skipped |= {n for pair in layout.pairs if skipped.intersection(pair) for n in pair}
        found += lint(layout, [color for color in layout.painted if color not in skipped])
    found.sort(key=lambda f: (f.span.source.name, f.span.start) if f.span else ("", 0))
    if any(fault.severity == "error" for fault in found):
        raise PaintError(*found)
    return replace(layout, diagnostics=tuple(found))


def _allocate(region: Region, declared: Iterable[Color], profile: Profile) -> Allocation:
    colors = [*declared, *(c for pair in region.pairs for c in (pair.first, pair.second))]
    painted: dict[Color, Place] = {}
    switching: dict[Color, Place] = {}
    swapping: dict[Color, Place] = {}
    for key in region.layers:
        if isinstance(key, Code):
            colors += [value for _, value in key.bindings if isinstance(value, Color)]
    used = [key for key in region.layers if isinstance(key, Color)]
    colors += used
    # One color too many is an error, and the rules of any more need not be read.
    for color in sorted(used, key=lambda color: color.serial)[: COLORS + 1]:
        layer = region.layers[color]
        for index, stroke in layer.strokes():
            for places, needed in (
                (painted, True),
                (switching, stroke.rule.switches),
                (swapping, stroke.rule.operator != ">"),
            ):
                if needed and color not in places:
                    places[color] = stroke.span, layer.box.first(layer.ids == index)
    return Allocation(colors, region.pairs, painted, switching, swapping, profile)


def _lay_out(
    region: Region, allocation: Allocation, aliases: Mapping[str, Color], profile: Profile
) -> Layout:
    box, numbers = region.box, allocation.numbers
    grid = np.zeros((COLORS, box.height, box.width), np.int32)
    strokes = {NO_STROKE: 0}
    for key, layer in region.layers.items():
        if isinstance(key, Color):
            indices = np.zeros(len(layer.palette) + 1, np.int32)
            for index, stroke in layer.strokes():
                indices[index] = strokes.setdefault(stroke, len(strokes))
            grid[numbers[key]][layer.box.within(box)] = indices[layer.ids]
    pairs = {(numbers[color] & ~1, numbers[color] | 1) for color in allocation.partners}
    return Layout(
        profile,
        box,
        numbers,
        _names(numbers, aliases),
        tuple(sorted(pairs)),
        grid,
        tuple(strokes),
        tuple(sorted(numbers[key] for key in region.layers if isinstance(key, Color))),
        {key: layer for key, layer in region.layers.items() if isinstance(key, Code | Label)},
    )


def _names(numbers: Mapping[Color, int], aliases: Mapping[str, Color]) -> dict[str, int]:
    """A distinct name for each color, though one `define` may have declared several."""
    names: dict[str, int] = {}
    for color, number in sorted(numbers.items(), key=lambda item: item[0].serial):
        name = color.name or f"c{number}"
        while name in names or aliases.get(name, color) != color:
            name = f"{name}_{number}"
        names[name] = number
    return names | {name: numbers[color] for name, color in aliases.items()}
