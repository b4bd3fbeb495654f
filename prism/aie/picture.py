"""A picture of a placed graph."""

from collections import defaultdict
from html import escape

from prism.aie import device
from prism.aie.emulator import Emulator
from prism.aie.graph import Kernel, Net, Node, Plio, Port, Router

_LINE = 16  # The height of a line of text.
_CHARACTER = 6.7
_LANE = 7  # Between the wires in a gutter.
_GUTTER = 7 * _LANE
_GAP = 14
_MARGIN = 34
_COLOURS = {
    "packets from a split": "#0072b2",
    "packets to a merge": "#d55e00",
    "broadcast": "#009e73",
    "stream": "#555555",
    "shared memory": "#cc79a7",
}


def picture(emulator: Emulator) -> str:
    """The part of the array that a graph uses, as SVG."""
    return _Drawing(emulator).svg()


def _label(node: Node) -> str:
    if isinstance(node, Plio):
        return f"{node.name} ({node.direction}, {node.bits} bits)"
    return f"{node.name} {node.ratio:g}" if isinstance(node, Kernel) else node.name


def _text(x: float, y: float, text: str, colour: str = "#111111") -> str:
    return f'<text x="{x:g}" y="{y:g}" fill="{colour}">{escape(text)}</text>'


class _Drawing:
    """Tiles are boxes. Wires come up the gutter left of a column and go down on its right."""

    def __init__(self, emulator: Emulator) -> None:
        self.emulator = emulator
        self.tiles = emulator.placement.tiles
        self.boxes: dict[device.Tile, list[Node]] = defaultdict(list)
        for tile, kernels in emulator.placement.kernels.items():
            self.boxes[tile] += kernels
        for plio in emulator.graph.all(Plio):
            self.boxes[self.tiles[plio]].append(plio)
        used = [*self.tiles.values(), *emulator.memory.blocks]
        self.columns = sorted({tile.column for tile in used})
        labels = [_label(node) for nodes in self.boxes.values() for node in nodes]
        self.width = round(_CHARACTER * max([24, *map(len, labels)])) + 12
        self.rows: dict[int, tuple[int, int]] = {}  # The top and the height of each.
        top = _MARGIN
        for row in range(max(tile.row for tile in used), device.INTERFACE_ROW - 1, -1):
            lines = max([0, *(len(nodes) for at, nodes in self.boxes.items() if at.row == row)])
            top += 2 * _GAP * (row == device.INTERFACE_ROW)
            self.rows[row] = (top, (lines + 1) * _LINE + 8)
            top += self.rows[row][1] + _GAP
        self.bottom = top
        self.lanes: dict[tuple[int, bool], dict[object, int]] = defaultdict(dict)

    def svg(self) -> str:
        parts = [self._box(device.Tile(c, row)) for c in self.columns for row in self.rows]
        kinds = {}
        for net in self.emulator.graph.nets:
            kind = self._kind(net)
            kinds[kind] = _COLOURS[kind]
            wires = " ".join(self._wire(net, sink) for sink in net.sinks)
            title = escape(f"{net.source}: {kind}")
            parts.append(
                f'<path d="{wires}" fill="none" stroke="{kinds[kind]}" stroke-width="1.5">'
                f"<title>{title}</title></path>"
            )
        parts += map(self._router, self.emulator.graph.all(Router))
        x = 10.0
        for kind, colour in kinds.items():
            parts.append(_text(x, 18, f"\N{EM DASH} {kind}", colour))
            x += _CHARACTER * (len(kind) + 5)
        width = max(round(x), len(self.columns) * (self.width + 2 * _GUTTER))
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{self.bottom}" '
            f'viewBox="0 0 {width} {self.bottom}" font-family="monospace" font-size="11">\n'
            '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
        )

    def _left(self, column: int) -> int:
        return _GUTTER + self.columns.index(column) * (self.width + 2 * _GUTTER)

    def _box(self, tile: device.Tile) -> str:
        x, (y, height) = self._left(tile.column), self.rows[tile.row]
        nodes, memory = self.boxes.get(tile, []), self.emulator.memory.used_bytes(tile)
        if tile.row == device.INTERFACE_ROW:
            if tile.column not in device.PL_COLUMNS:
                return ""
            title, fill = f"PL interface {tile.column}", "#fdf3dc"
        else:
            title, fill = f"{tile} {memory:,} bytes", "#e8f0f8" if nodes or memory else "#fafafa"
        return "".join(
            [
                f'<rect x="{x}" y="{y}" width="{self.width}" height="{height}" rx="4" '
                f'fill="{fill}" stroke="#999999"/>',
                _text(x + 6, y + _LINE, title, "#666666"),
                *(_text(x + 6, self._y(node) + 4, _label(node)) for node in nodes),
            ]
        )

    def _y(self, node: Node) -> int:
        tile = self.tiles[node]
        top, height = self.rows[tile.row]
        if isinstance(node, Router):
            return top + height
        return top + (self.boxes[tile].index(node) + 2) * _LINE - 4

    def _side(self, node: Node, on_left: bool, owner: object) -> tuple[int, int]:
        """The x of a box's edge, and of the lane beside it that belongs to `owner`."""
        column = self.tiles[node].column
        lanes = self.lanes[column, on_left]
        offset = _LANE * (1 + lanes.setdefault(owner, len(lanes)) % 6) + 3
        edge = self._left(column) + (0 if on_left else self.width)
        return edge, edge - offset if on_left else edge + offset

    def _end(self, port: Port, owner: object) -> tuple[int, int, int]:
        node = port.node
        if isinstance(node, Router):
            edge = lane = self._side(node, node.splits, node)[1]
        else:
            arriving = port.declared.direction == "input"
            edge, lane = self._side(node, arriving != isinstance(node, Plio), owner)
        if not isinstance(node, Kernel) or port.declared.direction is None:
            return edge, lane, self._y(node)
        side = node.facing(port.declared.direction)
        return (
            edge,
            lane,
            self._y(node) + _LINE * (2 * side.index(port) + 1 - len(side)) // (2 * len(side)),
        )

    def _wire(self, net: Net, sink: Port) -> str:
        source = net.source
        tile = self.tiles[source.node]
        if net in self.emulator.memory.shared and tile == self.tiles[sink.node]:
            x = self._left(tile.column) + self.width - 2
            return f"M{x - 6} {self._y(source.node)}H{x}V{self._y(sink.node)}h-6"
        routers = [port.node for port in (source, sink) if isinstance(port.node, Router)]
        owner = routers[0] if routers else net
        (x0, lane0, y0), (x1, lane1, y1) = self._end(source, owner), self._end(sink, owner)
        row = max(0, min(tile.row, self.tiles[sink.node].row))
        crossing = sum(self.rows.get(row, (_MARGIN, 0))) + 3 + lane0 % 9
        across = "" if lane0 == lane1 else f"V{crossing}H{lane1}"
        back = 4 if lane1 > x1 else -4
        arrow = "" if lane1 == x1 else f"m{back} -3l{-back} 3l{back} 3"
        return f"M{x0} {y0}H{lane0}{across}V{y1}H{x1}{arrow}"

    def _kind(self, net: Net) -> str:
        routers = [p.node for p in (net.source, *net.sinks) if isinstance(p.node, Router)]
        if routers:
            return "packets from a split" if routers[0].splits else "packets to a merge"
        if net in self.emulator.memory.shared:
            return "shared memory"
        return "broadcast" if len(net.sinks) > 1 else "stream"

    def _router(self, router: Router) -> str:
        x, _, y = self._end(router.trunk, router)
        colour = _COLOURS["packets from a split" if router.splits else "packets to a merge"]
        title = escape(f"{router.name}, {len(router.branches)} branches")
        return f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"><title>{title}</title></circle>'
