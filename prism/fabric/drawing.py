"""Draws a layout's routes as SVG, with R to the right and U upward."""

from collections.abc import Iterator
from html import escape

import numpy as np

from prism.errors import InputError, printable
from prism.fabric.machine import STEP
from prism.fabric.paint.layout import Layout
from prism.fabric.paint.rules import Rule

MAX_DRAWN_PES = 1 << 16
_MARGIN = 36
_LANE = 10
_LEGEND_LINE = 18
_INKS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b"),
    *("#e31a1c", "#17becf", "#7f7f00", "#000000", "#003f5c", "#ff7c43", "#2f6b2f", "#a05195"),
    *("#b8860b", "#4169e1", "#c71585", "#708090", "#800000", "#008080", "#6b8e23", "#9370db"),
)
_KEY = (
    "U is up and R is right. A dot sends; a ring receives; a cross discards.",
    "Dashed: a later switch position. Diamond: a swap. Red frame: a diagnostic.",
)


def check_drawable(layout: Layout) -> None:
    if layout.box.width * layout.box.height > MAX_DRAWN_PES:
        raise InputError(f"a drawing holds at most {MAX_DRAWN_PES:,} PEs; draw a smaller size")


def draw(layout: Layout) -> str:
    check_drawable(layout)
    x0, y0, width, height = layout.box
    colors = layout.painted
    cell = _LANE * len(colors) + 54
    # PEs with the same rules share one picture.
    strokes = layout.grid[list(colors)].reshape(len(colors), width * height).T
    kinds, kind_of = np.unique(strokes, axis=0, return_inverse=True)
    parts = ["<defs>"]
    for kind, row in enumerate(kinds.tolist()):
        parts += [f'<g id="k{kind}">', *_tile(layout, row, cell), "</g>"]
    parts.append("</defs>")

    def centre(column: int, row: int) -> tuple[int, int]:
        return _MARGIN + column * cell + cell // 2, _MARGIN + (height - row) * cell - cell // 2

    for index, kind in enumerate(kind_of.ravel().tolist()):
        x, y = centre(index % width, index // width)
        parts.append(f'<use href="#k{kind}" x="{x}" y="{y}"/>')
    for diagnostic in layout.diagnostics:
        if diagnostic.pe and layout.box.holds(diagnostic.pe):
            x, y = centre(diagnostic.pe[0] - x0, diagnostic.pe[1] - y0)
            frame = _square(cell - 12, 'fill="none" stroke="#d00" stroke-width="2"')
            title = _text(f"{diagnostic.code}: {diagnostic.message}")
            parts.append(f'<g transform="translate({x} {y})"><title>{title}</title>{frame}</g>')
    bottom = _MARGIN + height * cell
    labels = [(centre(column, 0)[0], bottom + 14, column + x0) for column in range(width)]
    labels += [(_MARGIN // 2, centre(0, row)[1] + 4, row + y0) for row in range(height)]
    parts += [f'<text x="{x}" y="{y}" text-anchor="middle">{n}</text>' for x, y, n in labels]
    legend = [(_INKS[i], f"{layout.name(c)} (color {c})") for i, c in enumerate(colors)]
    legend += [("#444", line) for line in _KEY]
    for line, (ink, text) in enumerate(legend):
        y = bottom + _MARGIN + line * _LEGEND_LINE
        parts.append(f'<text x="{_MARGIN}" y="{y}" fill="{ink}">{_text(text)}</text>')
    across = max(2 * _MARGIN + width * cell, 520)
    down = bottom + _MARGIN + len(legend) * _LEGEND_LINE
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{across}" height="{down}" '
            f'viewBox="0 0 {across} {down}" font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _text(text: str) -> str:
    return escape(printable(text))


def _square(side: int, style: str) -> str:
    return (
        f'<rect x="{-side // 2}" y="{-side // 2}" width="{side}" height="{side}" rx="4" {style}/>'
    )


def _tile(layout: Layout, strokes: list[int], cell: int) -> Iterator[str]:
    yield _square(cell - 16, 'fill="#f4f4f4" stroke="#bbb"')
    lanes = {c: _LANE * (2 * i + 1 - len(strokes)) // 2 for i, c in enumerate(layout.painted)}
    for ink, color, stroke in zip(_INKS, layout.painted, strokes, strict=False):
        if stroke:
            rule = layout.strokes[stroke].rule
            yield f'<g stroke="{ink}" fill="{ink}" stroke-width="1.6">'
            yield f"<title>{_text(f'{layout.name(color)} {rule}')}</title>"
            yield from _routes(rule, lanes[color], lanes.get(color ^ 1, lanes[color]), cell // 2)
            yield "</g>"


def _routes(rule: Rule, lane: int, partner_lane: int, half: int) -> Iterator[str]:
    """Each color has its own lane in every link, and its hub where its two lanes cross."""

    def edge(port: str, offset: int, inset: int = 0) -> str:
        dx, dy = STEP[port]
        return f"{dx * (half - inset)} {offset}" if dx else f"{offset} {-dy * (half - inset)}"

    hub = f"{lane} {lane}"
    for index, position in enumerate(rule.positions):
        dashes = "" if index == rule.start else ' stroke-dasharray="3 3"'
        source, lines = position.source, []
        if source not in ("", "C"):
            entry = edge(source, partner_lane if rule.swaps(source) else lane)
            lines.append(f"M{entry}L{edge(source, lane, 14)}L{hub}")
        for port in position.destinations.replace("C", ""):
            lines.append(f"M{hub}L{edge(port, lane, 6)}")
            wings = f"{edge(port, lane - 3, 7)}L{edge(port, lane + 3, 7)}"
            yield f'<path d="M{edge(port, lane)}L{wings}Z" stroke="none"/>'
        if lines:
            yield f'<path d="{"".join(lines)}" fill="none"{dashes}/>'
        if "C" in position.destinations:
            yield f'<circle cx="{lane}" cy="{lane}" r="5" fill="white"/>'
        if source and not position.destinations:
            yield f'<path d="M{hub}m-4 -4l8 8m0 -8l-8 8"/>'
    if "C" in rule.sources:
        yield f'<circle cx="{lane}" cy="{lane}" r="2.4"/>'
    if rule.operator != ">":
        yield f'<path d="M{hub}m0 -9l9 9l-9 9l-9 -9Z" fill="none" stroke-width="0.8"/>'
