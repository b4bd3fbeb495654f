"""Prints a layout as a Paint program that builds the same layout."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prism.errors import InputError
from prism.fabric.paint.colors import Color
from prism.fabric.paint.layers import Box
from prism.fabric.paint.layout import Layout
from prism.fabric.paint.regions import Code


def dumps(layout: Layout) -> str:
    """Plain Paint: fixed color numbers, and rectangles of equal rules with masks applied."""
    names = _identifiers(layout)
    lines = [f"let {name} = color({number})" for number, name in names.items()]
    lines += ["", "let layout = union(", f"  rect({' '.join(map(str, layout.box))})"]
    rules, by_rule = layout.rules
    for color in layout.painted:
        for region, value in _regions(by_rule[layout.grid[color]], layout.box):
            lines.append(f"  paint({region} {names[color]} {rules[value]})")
    for mark, layer in layout.marks.items():
        if isinstance(mark, Code):
            bindings = " ".join(
                f"{key}:{names[layout.numbers[value]] if isinstance(value, Color) else value}"
                for key, value in mark.bindings
            )
            function, rest = "code", f"{_quoted(mark.program)} [{bindings}]"
        else:
            function, rest = "name", _quoted(mark.name)
        lines += [f"  {function}({region} {rest})" for region, _ in _regions(layer.ids, layer.box)]
    lines.append(")")
    lines += [f"layout : colorpair({names[a]} {names[b]})" for a, b in layout.pairs]
    return "\n".join(lines).lstrip() + "\n"


def _identifiers(layout: Layout) -> dict[int, str]:
    names: dict[int, str] = {}
    for number in sorted(layout.numbers.values()):
        name = re.sub(r"\W|^(?=\d)", "_", layout.name(number))
        while name in ("include", "let", "define", "layout", *names.values()):
            name += "_"
        names[number] = name
    return names


def _quoted(text: str) -> str:
    if re.fullmatch(r"[\w.-]+", text):
        return f"'{text}"
    if '"' in text or not text.isprintable():
        raise InputError(f"Paint has no way to write the name {text!r}")
    return f'"{text}"'


def _regions(ids: NDArray[np.integer[Any]], box: Box) -> Iterator[tuple[str, int]]:
    """Paint expressions that cover each nonzero value, with regular repeats folded."""
    columns = [
        (x, y, width, height, value, count, gap)
        for (y, width, height, value), xs in _grouped(
            ((b.y, b.width, b.height, value), b.x) for b, value in _rectangles(ids)
        ).items()
        for x, count, gap in _progressions(xs, width)
    ]
    for (x, width, height, value, count, gap), ys in _grouped(
        ((x, *rest), y) for x, y, *rest in columns
    ).items():
        for y, rows, row_gap in _progressions(ys, height):
            region = f"rect({x + box.x} {y + box.y} {width} {height})"
            region = f"hstackrep({region} {count} {gap})" if count > 1 else region
            yield (f"vstackrep({region} {rows} {row_gap})" if rows > 1 else region), value


def _grouped(items: Iterator[tuple[tuple[int, ...], int]]) -> dict[tuple[int, ...], list[int]]:
    groups: dict[tuple[int, ...], list[int]] = {}
    for key, place in sorted(items, key=lambda item: item[1]):
        groups.setdefault(key, []).append(place)
    return groups


def _progressions(starts: list[int], size: int) -> Iterator[tuple[int, int, int]]:
    """Splits rising starts into evenly spaced runs: first start, count, gap."""
    first = 0
    while first < len(starts):
        last = min(first + 1, len(starts) - 1)
        pitch = starts[last] - starts[first]
        while last + 1 < len(starts) and starts[last + 1] - starts[last] == pitch:
            last += 1
        yield starts[first], last - first + 1, max(pitch - size, 0)
        first = last + 1


def _rectangles(ids: NDArray[np.integer[Any]]) -> Iterator[tuple[Box, int]]:
    """Runs of one value along each row, joined with the same runs in the rows above."""
    since: dict[tuple[int, int, int], int] = {}
    for y, row in enumerate([*ids, np.zeros_like(ids[0])]):
        cuts = [0, *(np.flatnonzero(row[1:] != row[:-1]) + 1).tolist(), len(row)]
        runs = zip(cuts, cuts[1:], row[cuts[:-1]].tolist(), strict=False)
        current = {run: since.pop(run, y) for run in runs if run[2]}
        for (start, end, value), low in since.items():
            yield Box(start, low, end - start, y - low), value
        since = current
