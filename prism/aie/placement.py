"""Puts kernels on tiles and PLIOs on interface columns, within the array's limits."""

import graphlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence

from prism.aie import device
from prism.aie.device import Tile
from prism.aie.errors import GraphError, GraphWarning
from prism.aie.graph import Graph, Kernel, Net, Node, Plio, Router
from prism.aie.ports import Direction

_CENTRE = Tile(device.COLUMNS // 2 - 1, 0)
_DIRECTIONS: tuple[Direction, Direction] = ("input", "output")


class Placement:
    """Where every node is. A router sits in the switch of its lowest kernel."""

    def __init__(self, graph: Graph) -> None:
        self.tiles: dict[Node, Tile] = {}
        self.kernels: dict[Tile, list[Kernel]] = {}  # In the order in which they run.
        self._column_plios: dict[tuple[int, Direction], set[Node]] = defaultdict(set)
        kernels = _in_data_order(graph)
        for kernel in sorted(kernels, key=lambda kernel: kernel.tile is None):
            self._put(kernel, kernel.tile or self._choose(kernel))
        for tile, sharing in self.kernels.items():
            if len(sharing) > 1:
                sharing.sort(key=kernels.index)
                _check_ratios(tile, sharing)
        self._check_columns()
        for router in graph.all(Router):
            near = [node for way in _DIRECTIONS for node in _beyond_routers(router, way)]
            tiles = [self.tiles[node] for node in near if isinstance(node, Kernel)]
            self.tiles[router] = min(tiles, key=lambda tile: tile[::-1], default=_CENTRE)
        self._place_plios(graph.all(Plio))

    def depth(self, net: Net) -> int:
        """The words that a net holds, on the way to its nearest sink."""
        ends = [net.source.node, *(sink.node for sink in net.sinks)]
        hops = min(self.tiles[ends[0]].distance(self.tiles[end]) for end in ends[1:])
        # A router's own switch is counted once, on its trunk.
        on_branch = any(port.branch is not None for port in (net.source, *net.sinks))
        words = device.SWITCH_WORDS * max(1, hops + (not on_branch))
        from_pl = isinstance(ends[0], Plio)
        return words + from_pl * device.PL_FIFO_WORDS + net.fifo_depth

    def _put(self, kernel: Kernel, tile: Tile) -> None:
        if not tile.exists:
            raise GraphError(
                f"kernel {kernel} is placed at {tile}, outside the array; choose a column from 0 "
                f"to {device.COLUMNS - 1} and a row from 0 to {device.ROWS - 1}, offsets included"
            )
        self.tiles[kernel] = tile
        self.kernels.setdefault(tile, []).append(kernel)
        for way in _DIRECTIONS:
            self._column_plios[tile.column, way] |= _plios(kernel, way)

    def _choose(self, kernel: Kernel) -> Tile:
        """The nearest free tile in a column with streams to spare; failing that, a shared one."""
        origin = kernel.origin or _CENTRE
        plios = {way: _plios(kernel, way) for way in _DIRECTIONS}
        columns = [
            column
            for column in sorted(range(device.COLUMNS), key=lambda c: abs(c - origin.column - 0.1))
            if all(
                len(self._column_plios[column, way] | plios[way]) <= device.COLUMN_STREAMS[way]
                for way in _DIRECTIONS
            )
        ]
        rows = [(origin.row + step) % device.ROWS for step in range(device.ROWS)]
        for share in (False, True):
            for tile in (Tile(column, row) for column in columns for row in rows):
                present = self.kernels.get(tile)
                if not present or (share and _total_ratio([*present, kernel]) < 1):
                    return tile
        raise GraphError(
            f"no tile is left for kernel {kernel}; use fewer kernels, lower their runtime ratios "
            "so that they share tiles, or share PLIOs with pktsplit and pktmerge"
        )

    def _check_columns(self) -> None:
        for (column, way), plios in self._column_plios.items():
            if len(plios) > device.COLUMN_STREAMS[way]:
                raise GraphError(
                    f"column {column} needs {len(plios)} {way} streams "
                    f"({', '.join(sorted(plio.name for plio in plios))}) and has "
                    f"{device.COLUMN_STREAMS[way]}; share a stream with "
                    f"{'pktsplit' if way == 'input' else 'pktmerge'}, "
                    "or move kernels to another column"
                )

    def _place_plios(self, plios: Sequence[Plio]) -> None:
        used: Counter[tuple[int, Direction]] = Counter()
        for plio in plios:
            way, streams = plio.direction, 2 if plio.bits == 128 else 1
            near = [self.tiles.get(port.node, _CENTRE).column for port in plio.ports[0].peers]
            middle = sorted(near)[len(near) // 2]
            free = [
                c for c in device.PL_COLUMNS if used[c, way] + streams <= device.PL_STREAMS[way]
            ]
            if not free:
                raise GraphError(
                    f"the PL interface has no {way} stream left for {plio}; "
                    "use fewer PLIOs, or narrower ones (128 bits take two streams)"
                )
            column = min((abs(column - middle), column) for column in free)[1]
            used[column, way] += streams
            self.tiles[plio] = Tile(column, device.INTERFACE_ROW)


def _in_data_order(graph: Graph) -> list[Kernel]:
    """Producers before their consumers; in a graph with a cycle, the order of declaration."""
    sources = {node: node.neighbours("input") for node in graph.nodes.values()}
    try:
        order = list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError:
        order = list(sources)
    return [node for node in order if isinstance(node, Kernel)]


def _beyond_routers(node: Node, way: Direction) -> set[Node]:
    found: set[Node] = set()
    pending = [node]
    while pending:
        for neighbour in set(pending.pop().neighbours(way)) - found:
            found.add(neighbour)
            if isinstance(neighbour, Router):
                pending.append(neighbour)
    return found


def _plios(kernel: Kernel, way: Direction) -> set[Node]:
    return {node for node in _beyond_routers(kernel, way) if isinstance(node, Plio)}


def _total_ratio(kernels: Sequence[Kernel]) -> float:
    # Rounded, so that 0.7 + 0.2 + 0.1 is the 1 that its author meant.
    return round(sum(kernel.ratio for kernel in kernels), 9)


def _check_ratios(tile: Tile, kernels: Sequence[Kernel]) -> None:
    total = _total_ratio(kernels)
    terms = ", ".join(f"{kernel} {kernel.ratio:g}" for kernel in kernels)
    message = (
        f"the runtime ratios on tile {tile} total {total:g} ({terms}), and kernels share a tile "
        "only below 1; move one to another tile or lower its ratio"
    )
    if total > 1:
        raise GraphError(message)
    if total == 1:
        warnings.warn(message, GraphWarning, stacklevel=4)
