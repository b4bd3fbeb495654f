"""The description of a graph: its nodes, and the nets between their ports. Nothing here runs."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from prism.aie import device
from prism.aie.device import Tile
from prism.aie.errors import GraphError
from prism.aie.ports import Declaration, Direction, input_stream, output_stream
from prism.aie.samples import sample_type


@dataclass(eq=False, repr=False)
class Port:
    node: Node
    label: str
    declared: Declaration
    branch: int | None = None
    net: Net | None = None

    def __repr__(self) -> str:
        if self.branch is not None:
            return f"{self.node.name}[{self.branch}]"
        return f"{self.node.name}.{self.label}" if self.label else self.node.name

    @property
    def peers(self) -> list[Port]:
        """The ports at the other end of its net."""
        if self.net is None:
            return []
        return self.net.sinks if self is self.net.source else [self.net.source]


@dataclass(eq=False)
class Net:
    source: Port
    sinks: list[Port] = field(default_factory=list)
    fifo_depth: int = 0


class Node:
    def __init__(self, name: str) -> None:
        self.name = name
        self.ports: list[Port] = []

    def __repr__(self) -> str:
        return self.name

    def facing(self, direction: Direction) -> list[Port]:
        return [port for port in self.ports if port.declared.direction == direction]

    def neighbours(self, direction: Direction) -> list[Node]:
        return [peer.node for port in self.facing(direction) for peer in port.peers]


@dataclass(eq=False, repr=False)
class Kernel(Node):
    name: str
    function: Callable[..., Any]
    tile: Tile | None
    origin: Tile | None
    ratio: float
    vectorized: bool
    stack: int
    heap: int
    ports: list[Port] = field(default_factory=list)

    def __getitem__(self, label: str) -> Port:
        for port in self.ports:
            if port.label == label:
                return port
        labels = ", ".join(port.label for port in self.ports)
        raise GraphError(f"kernel {self.name} has no port {label!r}; it has {labels}")


class Plio(Node):
    def __init__(
        self, name: str, direction: Direction, bits: int, dtype: DTypeLike | None, mhz: float
    ) -> None:
        super().__init__(name)
        if bits not in (32, 64, 128):
            raise GraphError(f"PLIO {name} is {bits} bits wide; choose 32, 64 or 128")
        if not 0 < mhz <= device.ARRAY_MHZ / 2:
            raise GraphError(f"PLIO {name} runs at {mhz} MHz; choose at most half the array's 1000")
        self.direction = direction
        self.bits = bits
        self.mhz = mhz
        self._dtype = None if dtype is None else sample_type(dtype)
        self.ports = [Port(self, "", output_stream() if direction == "input" else input_stream())]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The samples in its file: as given, or those of the port it meets. Packets are int32."""
        return self.ports[0].peers[0].declared.dtype if self._dtype is None else self._dtype

    @property
    def carries_packets(self) -> bool:
        return any(isinstance(peer.node, Router) for peer in self.ports[0].peers)


class Router(Node):
    """A split or a merge: one trunk, and branches that each own a packet ID."""

    def __init__(
        self, name: str, splits: bool, width: int, ids: Sequence[int] | None, counts: Sequence[int]
    ) -> None:
        super().__init__(name)
        if not 1 <= width <= device.MAX_BRANCHES:
            raise GraphError(f"{name} has {width} branches; choose 1 to {device.MAX_BRANCHES}")
        if ids is not None and len(ids) != width:
            raise GraphError(f"{name} has {width} branches but {len(ids)} IDs; give one for each")
        self.splits = splits
        self.ids = None if ids is None else tuple(ids)
        self.counts = tuple(counts)  # Packets a turn for each branch of an ordered merge.
        trunk, branch = (input_stream, output_stream) if splits else (output_stream, input_stream)
        self.trunk = Port(self, "", trunk())
        self.branches = [Port(self, "", branch(), index) for index in range(width)]
        self.ports = [self.trunk, *self.branches]

    def __getitem__(self, index: int) -> Port:
        if index not in range(len(self.branches)):
            raise GraphError(f"{self.name} has branches 0 to {len(self.branches) - 1}, not {index}")
        return self.branches[index]


class Graph:
    """A graph under construction. Hand it to `Emulator` to run it."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.nets: list[Net] = []
        self._prefix = ""
        self._origin: Tile | None = None

    def subgraph(self, name: str, *, column: int = 0, row: int = 0) -> Graph:
        """A part of this graph whose names start with `name` and whose tiles are offset."""
        part = Graph()
        part.nodes, part.nets = self.nodes, self.nets
        part._prefix = f"{self._name(name)}."
        part._origin = self._tile((column, row)) if column or row else self._origin
        return part

    def kernel(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *,
        tile: tuple[int, int] | None = None,
        ratio: float = 0.9,
        vectorized: bool = False,
        stack: int = 1024,
        heap: int = 1024,
        **ports: Declaration,
    ) -> Kernel:
        """A kernel. Every other keyword declares the function's argument of that name.

        A `vectorized` function serves all its kernels that are ready in one call: synchronous
        buffers and parameters gain a first axis with a row for each.
        """
        name = self._name(name)
        if not 0 < ratio <= 1:
            raise GraphError(f"kernel {name} has a runtime ratio of {ratio}; choose 0 < ratio <= 1")
        if min(stack, heap) < 0:
            raise GraphError(f"kernel {name} has a negative stack or heap; give sizes in bytes")
        _check_function(name, function, ports)
        place = None if tile is None else self._tile(tile)
        kernel = Kernel(name, function, place, self._origin, ratio, vectorized, stack, heap)
        for label, declared in ports.items():
            if declared.memory is not None:
                declared = replace(declared, memory=self._tile(declared.memory))
            kernel.ports.append(Port(kernel, label, declared))
        return self._add(kernel)

    def input_plio(
        self, name: str, *, bits: int = 32, dtype: DTypeLike | None = None, mhz: float = 250
    ) -> Plio:
        return self._add(Plio(_checked(name), "input", bits, dtype, mhz))

    def output_plio(
        self, name: str, *, bits: int = 32, dtype: DTypeLike | None = None, mhz: float = 250
    ) -> Plio:
        return self._add(Plio(_checked(name), "output", bits, dtype, mhz))

    def pktsplit(self, name: str, width: int, *, ids: Sequence[int] | None = None) -> Router:
        """Sends each packet to the branch that owns its ID."""
        return self._add(Router(self._name(name), True, width, ids, ()))

    def pktmerge(self, name: str, width: int, *, ids: Sequence[int] | None = None) -> Router:
        """Interleaves whole packets, as they become ready."""
        return self._add(Router(self._name(name), False, width, ids, ()))

    def pktorderedmerge(
        self,
        name: str,
        width: int,
        *,
        ids: Sequence[int] | None = None,
        counts: Sequence[int] | None = None,
    ) -> Router:
        """Takes its branches in rotation, `counts[k]` packets (by default one) from branch k."""
        if counts is not None and (len(counts) != width or min(counts, default=0) < 1):
            raise GraphError(f"{name} needs {width} packet counts of at least 1, not {counts}")
        turns = counts or [1] * min(width, device.MAX_BRANCHES)
        return self._add(Router(self._name(name), False, width, ids, turns))

    def connect(self, source: Port | Node, *sinks: Port | Node, fifo_depth: int = 0) -> None:
        """Joins an output to inputs; to several, it broadcasts. A node stands for its one port."""
        start = self._port(source, "output")
        ends = [self._port(sink, "input") for sink in sinks]
        if not ends or fifo_depth < 0:
            raise GraphError(f"connect {start} to at least one input, with no negative fifo_depth")
        for end in ends:
            if end.net is not None:
                raise GraphError(
                    f"{end} is already fed by {end.net.source}; join sources with a pktmerge"
                )
            if start.net is None:
                start.net = Net(start)
                self.nets.append(start.net)
            end.net = start.net
            end.net.sinks.append(end)
            end.net.fifo_depth = max(end.net.fifo_depth, fifo_depth)

    def all[N: Node](self, kind: type[N]) -> list[N]:
        return [node for node in self.nodes.values() if isinstance(node, kind)]

    def check_connections(self) -> None:
        if not self.nodes:
            raise GraphError("the graph is empty; add kernels and PLIOs to it")
        for node in self.nodes.values():
            for port in node.ports:
                if port.net is None and port.declared.direction:
                    raise GraphError(f"{port} is not connected; connect it or remove it")
        for net in self.nets:
            _check_packet_net(net)

    def _name(self, name: str) -> str:
        return self._prefix + _checked(name)

    def _tile(self, place: tuple[int, int]) -> Tile:
        if np.shape(place) != (2,) or np.asarray(place).dtype.kind != "i":
            raise GraphError(f"a tile is (column, row) in whole numbers, not {place!r}")
        column, row = self._origin or (0, 0)
        return Tile(column + int(place[0]), row + int(place[1]))

    def _add[N: Node](self, node: N) -> N:
        if self.nodes.setdefault(node.name, node) is not node:
            raise GraphError(f"the graph already has a node called {node.name}; rename one")
        return node

    def _port(self, end: Port | Node, direction: Direction) -> Port:
        node = end.node if isinstance(end, Port) else end
        if not isinstance(node, Node) or self.nodes.get(node.name) is not node:
            raise GraphError(f"cannot connect {end!r}: it is no port or node of this graph")
        ports = [port for port in node.facing(direction) if end in (port, node)]
        if not ports:
            raise GraphError(
                f"{end} is no {direction}; connect(source, sink) takes the source first"
            )
        if len(ports) > 1:
            raise GraphError(f"{end} has {len(ports)} {direction}s; name one, such as {ports[0]}")
        return ports[0]


def _checked(name: str) -> str:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise GraphError(f"{name!r} is no name; use letters, digits and _, as in C")
    return name


def _check_function(name: str, function: Callable[..., Any], ports: dict[str, Declaration]) -> None:
    for label, declared in ports.items():
        if not isinstance(declared, Declaration):
            raise GraphError(
                f"{name}.{label} is {declared!r}; declare it with input_buffer, output_buffer, "
                "input_stream, output_stream or parameter"
            )
        if declared.awaited and not inspect.iscoroutinefunction(function):
            raise GraphError(f"kernel {name} must wait on {label}, so define it with `async def`")
    try:
        inspect.signature(function).bind(**ports)
    except TypeError as error:
        raise GraphError(f"the ports of {name} do not match its function: {error}") from None


def _check_packet_net(net: Net) -> None:
    source = net.source
    for sink in net.sinks:
        router = sink.node
        if not isinstance(router, Router):
            continue
        if router.splits and source.declared.kind == "buffer":
            raise GraphError(
                f"{source} is a buffer, which cannot choose a branch of {router}; "
                "make it an output_stream and write packets"
            )
        if len(net.sinks) > 1:
            raise GraphError(f"{source} feeds {sink} and is also broadcast; give each its own port")
        upstream = source.node
        if isinstance(upstream, Router) and router.splits:
            if upstream.splits:
                raise GraphError(f"{source} feeds another split, {router}; use one wider split")
            if len(upstream.branches) != len(router.branches):
                raise GraphError(f"{upstream} feeds {router}; give both the same width")


def downstream(starts: Sequence[Node]) -> set[Node]:
    """The nodes that data from `starts` can reach, `starts` included."""
    found, pending = set(starts), list(starts)
    while pending:
        fresh = set(pending.pop().neighbours("output")) - found
        found |= fresh
        pending += fresh
    return found
