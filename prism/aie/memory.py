"""Gives every buffer and parameter an address, and counts each tile's locks, DMA and streams."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from prism.aie import device
from prism.aie.device import Tile
from prism.aie.errors import GraphError
from prism.aie.graph import Kernel, Net, Port
from prism.aie.placement import Placement


class Block(NamedTuple):
    """An allocated range of one tile's memory."""

    address: int
    size: int
    name: str


@dataclass
class _Request:
    name: str
    size: int
    bank: int | None = None
    address: int | None = None


class MemoryMap:
    """`blocks` lists each tile's memory; `shared` holds the nets that need no DMA."""

    def __init__(self, placement: Placement) -> None:
        self.shared: dict[Net, Tile] = {}
        self._tiles = placement.tiles
        self._requests: dict[Tile, list[_Request]] = defaultdict(list)
        self._used: Counter[tuple[Tile, str]] = Counter()
        homeless: list[Port] = []
        for tile, kernels in placement.kernels.items():
            _check_core_streams(tile, kernels)
            # Kernels on a tile run in turn, on one stack.
            self._requests[tile] += [
                _Request("stack", max(kernel.stack for kernel in kernels)),
                _Request("heap", sum(kernel.heap for kernel in kernels)),
            ]
            for port in (port for kernel in kernels for port in kernel.ports):
                if port.declared.kind != "stream" and not self._house(port, spill=False):
                    homeless.append(port)
        for port in homeless:
            if not self._house(port, spill=True):
                raise GraphError(
                    f"no memory that {port} can reach has a DMA channel and locks left (a tile has "
                    f"{device.DMA_CHANNELS} channels each way and {device.LOCKS} locks); "
                    "use fewer buffer ports, or move the kernel away from its neighbours"
                )
        self.blocks = {tile: _allocate(tile, asked) for tile, asked in self._requests.items()}

    def used_bytes(self, tile: Tile) -> int:
        return sum(block.size for block in self.blocks.get(tile, ()))

    def _homes(self, port: Port) -> list[Tile]:
        reach = self._tiles[port.node].reach()
        if port.declared.memory is None:
            return reach
        if (pinned := Tile(*port.declared.memory)) not in reach:
            raise GraphError(
                f"{port} is pinned to the memory of tile {pinned}, which the core at {reach[0]} "
                f"cannot address; choose one of {', '.join(map(str, reach))}"
            )
        return [pinned]

    def _house(self, port: Port, spill: bool) -> bool:
        """Books storage in the port's nearest memory or, with `spill`, in any it reaches."""
        ports, homes, net = [port], self._homes(port), port.net
        if net and len(net.sinks) == 1 and not net.fifo_depth:
            ends = [net.source, net.sinks[0]]
            shapes = {(end.declared.kind, end.declared.bytes) for end in ends}
            if len(shapes) == 1 and (common := self._common_homes(*ends)):
                if port is net.source:
                    return True  # Booked with its reader.
                ports, homes = ends, common
        copies = min(end.declared.copies for end in ports)
        needs = {"locks": (copies, device.LOCKS)} if net else {}
        if net and len(ports) == 1:
            needs[f"{port.declared.direction} DMA"] = (1, device.DMA_CHANNELS)
        for home in homes if spill else homes[:1]:
            if all(self._used[home, kind] + n <= most for kind, (n, most) in needs.items()):
                self._used.update({(home, kind): n for kind, (n, _) in needs.items()})
                self._requests[home] += _requests(ports, copies)
                if net and len(ports) == 2:
                    self.shared[net] = home
                return True
        return False

    def _common_homes(self, source: Port, sink: Port) -> list[Tile]:
        reachable = self._homes(source)
        common = [tile for tile in self._homes(sink) if tile in reachable]
        own = (self._tiles[source.node], self._tiles[sink.node])
        return sorted(common, key=lambda tile: tile not in own)


def _check_core_streams(tile: Tile, kernels: list[Kernel]) -> None:
    ports = [port.declared for kernel in kernels for port in kernel.ports]
    for way, count in Counter(p.direction for p in ports if p.kind == "stream").items():
        if count > device.CORE_STREAMS:
            raise GraphError(
                f"the kernels on tile {tile} have {count} {way} streams, and a core has "
                f"{device.CORE_STREAMS}; turn some into buffers"
            )


def _requests(ports: list[Port], copies: int) -> list[_Request]:
    """One request for each copy of a buffer, which either of its ports may have pinned."""
    name = repr(ports[0])
    requests = [_Request(name, ports[0].declared.bytes) for _ in range(copies)]
    for port in ports:
        for kind, pins in (("bank", port.declared.banks), ("address", port.declared.addresses)):
            if pins and len(pins) != copies:
                raise GraphError(f"{port} has {copies} copies; pin one {kind} for each")
            for request, pin in zip(requests, pins, strict=False):
                if getattr(request, kind) not in (None, pin):
                    raise GraphError(f"{name} and {port} are one buffer; pin only one of them")
                setattr(request, kind, pin)
    return requests


def _allocate(tile: Tile, requests: list[_Request]) -> list[Block]:
    """First fit: pinned addresses, then pinned banks, then the rest from the largest down."""
    blocks: list[Block] = []
    order = sorted(requests, key=lambda r: (r.address is None, r.bank is None, -r.size))
    for request in (request for request in order if request.size):
        start, end = _window(request)
        address = start
        for block in blocks:
            if block.address < address + request.size and address < block.address + block.size:
                if request.address is not None:
                    raise GraphError(
                        f"{request.name} at {address:#x} overlaps {block.name} at "
                        f"{block.address:#x} on tile {tile}; move one of them"
                    )
                address = block.address + block.size
                address += -address % device.ALLOCATION_ALIGNMENT
        if address + request.size > end:
            raise GraphError(_out_of_memory(tile, request, requests))
        blocks = sorted([*blocks, Block(address, request.size, request.name)])
    return blocks


def _window(request: _Request) -> tuple[int, int]:
    """The range of addresses that a request may use."""
    start, end = 0, device.MEMORY_BYTES
    if request.bank is not None:
        if request.bank not in range(device.MEMORY_BYTES // device.BANK_BYTES):
            raise GraphError(f"{request.name} is pinned to bank {request.bank}; choose 0 to 3")
        start, end = request.bank * device.BANK_BYTES, (request.bank + 1) * device.BANK_BYTES
    if request.address is None:
        return start, end
    if excess := request.address % device.VECTOR_ALIGNMENT:
        below = request.address - excess
        raise GraphError(
            f"{request.name} is pinned to {request.address:#x}, off the 16-byte boundary that "
            f"vector loads need; use {below:#x} or {below + device.VECTOR_ALIGNMENT:#x}"
        )
    if not start <= request.address <= end - request.size:
        raise GraphError(
            f"{request.name} ({request.size:,} bytes) is pinned to {request.address:#x}; "
            f"choose an address that keeps it between {start:#x} and {end:#x}"
        )
    return request.address, end


def _out_of_memory(tile: Tile, failed: _Request, requests: list[_Request]) -> str:
    sizes: Counter[str] = Counter()
    for request in requests:
        sizes[request.name] += request.size
    fits = sizes.total() <= device.MEMORY_BYTES
    if fits and failed.bank is not None:
        problem = f"a bank has {device.BANK_BYTES:,} bytes; pin less to bank {failed.bank}"
    elif fits and any(request.bank or request.address for request in requests):
        problem = "its pins leave no gap that is large enough; change or remove them"
    else:
        problem = (
            "shrink a buffer, declare it single=True, or pin it to a neighbour with "
            f"memory=(column, row): {', '.join(map(str, tile.reach()[1:]))}"
        )
    largest = ", ".join(f"{name} {size:,}" for name, size in sizes.most_common(6) if size)
    return (
        f"{failed.name} does not fit the memory of tile {tile}, which needs {sizes.total():,} "
        f"bytes of its {device.MEMORY_BYTES:,} before alignment ({largest}): {problem}"
    )
