"""Turns a placed graph into channels and the processes between them."""

import random
from collections import defaultdict

from prism.aie import routing
from prism.aie.channels import Buffer, BufferReader, Stream
from prism.aie.cores import Cores, Instance
from prism.aie.graph import Graph, Kernel, Net, Node, Plio, Port, Router
from prism.aie.handles import InputLock, InputStream, OutputLock, OutputStream
from prism.aie.header import Header
from prism.aie.ids import table_name
from prism.aie.memory import MemoryMap
from prism.aie.placement import Placement
from prism.aie.scheduler import Process, Scheduler


class Wiring:
    """Everything that runs inside the array. `streams` has the stream at each stream port."""

    def __init__(
        self,
        graph: Graph,
        placement: Placement,
        memory: MemoryMap,
        ids: dict[Router, tuple[int, ...]],
        check: routing.HeaderCheck,
        merge_seed: int | None,
    ) -> None:
        self.scheduler = Scheduler()
        self.cores = Cores(self.scheduler)
        self.instances: dict[Node, Instance] = {}
        self.streams: dict[Port, Stream] = {}
        self.channels: list[tuple[Port, Stream | BufferReader]] = []  # Each with its source.
        self._placement, self._ids, self._check = placement, ids, check
        for kernels in placement.kernels.values():
            process = Process(kernels[0].name)
            instances = [Instance(kernel, process) for kernel in kernels]
            self.instances.update(zip(kernels, instances, strict=True))
            self.scheduler.start(process, self.cores.run_tile(instances))
        for net in graph.nets:
            if net in memory.shared:
                buffer = self._buffer([net.source, *net.sinks])
                self._write_from(net.source, buffer)
                self._read_into(net.source, net.sinks[0], buffer)
            else:
                self._wire_stream(net)
        shuffle = None if merge_seed is None else random.Random(merge_seed)
        for router in graph.all(Router):
            self._start_router(router, shuffle)
        self.outbound: list[Stream | BufferReader] = [  # The streams that lead out of the array.
            stream
            for port, stream in self.streams.items()
            if port.declared.direction == "input" and _leads_out(port.node)
        ]

    def _buffer(self, ports: list[Port]) -> Buffer:
        return Buffer(self.scheduler, min(port.declared.copies for port in ports))

    def _stream(self, net: Net, sinks: list[Port], depth: int) -> Stream:
        stream = Stream(self.scheduler, f"{net.source} -> {_listed(sinks)}", depth)
        self.channels.append((net.source, stream))
        return stream

    def _write_from(self, port: Port, buffer: Buffer) -> None:
        instance = self.instances[port.node]
        buffer.writer = instance.process
        if port.declared.asynchronous:
            instance.handles[port.label] = OutputLock(port, buffer)
        else:
            instance.outputs[port.label] = buffer

    def _read_into(self, source: Port, port: Port, buffer: Buffer) -> None:
        instance = self.instances[port.node]
        reader = BufferReader(buffer, repr(port), instance.process)
        self.channels.append((source, reader))
        if port.declared.asynchronous:
            instance.handles[port.label] = instance.locks[port.label] = InputLock(port, reader)
        else:
            instance.inputs[port.label] = reader

    def _wire_stream(self, net: Net) -> None:
        # Buffers of one shape fill together, so one DMA serves them all.
        groups: dict[object, list[Port]] = defaultdict(list)
        for sink in net.sinks:
            shape = (sink.declared.bytes, sink.declared.copies)
            groups[shape if sink.declared.kind == "buffer" else sink].append(sink)
        depth = self._placement.depth(net)
        if len(groups) == 1:
            stream = self._stream(net, net.sinks, depth)
            branches = [stream]
        else:
            # Slack lets one receiver run ahead of another only if it lies after the fork.
            stream = self._stream(net, net.sinks, 1)
            branches = [self._stream(net, sinks, depth - 1) for sinks in groups.values()]
            process = stream.reader = Process(f"the broadcast from {net.source}")
            for branch in branches:
                branch.writer = process
            self.scheduler.start(process, routing.broadcast(stream, branches))
        self._attach_source(net.source, stream)
        for sinks, branch in zip(groups.values(), branches, strict=True):
            self._attach_sinks(net.source, sinks, branch)

    def _attach_source(self, port: Port, stream: Stream) -> None:
        self.streams[port] = stream
        if not isinstance(port.node, Kernel):
            return
        tile, sink = self._placement.tiles[port.node], port.peers[0]
        ids = self._ids[sink.node] if isinstance(sink.node, Router) else ()
        ids = ids if sink.branch is None else (ids[sink.branch],)
        if port.declared.kind == "stream":
            instance = self.instances[port.node]
            stream.writer = instance.process
            instance.handles[port.label] = OutputStream(port, stream, tile, ids)
            return
        buffer = self._buffer([port])
        self._write_from(port, buffer)
        process = stream.writer = Process(f"the DMA out of {port}")
        reader = BufferReader(buffer, repr(port), process)
        self.channels.insert(-1, (port, reader))
        header = Header(ids[0], 0, tile.row, tile.column) if ids else None
        self.scheduler.start(process, routing.drain_buffer(reader, stream, header))

    def _attach_sinks(self, source: Port, ports: list[Port], stream: Stream) -> None:
        first = ports[0]
        self.streams[first] = stream
        if not isinstance(first.node, Kernel):
            return
        if first.declared.kind == "stream":
            instance = self.instances[first.node]
            stream.reader = instance.process
            instance.handles[first.label] = InputStream(first, stream)
            return
        buffer, size, name = self._buffer(ports), first.declared.words, _listed(ports)
        for port in ports:
            self._read_into(source, port, buffer)
        if isinstance(source.node, Router):
            check = None if source.node.splits else self._check  # A split has checked already.
            work = routing.fill_buffer_from_packets(stream, buffer, size, name, check)
        else:
            work = routing.fill_buffer(stream, buffer, size)
        stream.reader = buffer.writer = Process(f"the DMA into {name}")
        self.scheduler.start(stream.reader, work)

    def _start_router(self, router: Router, shuffle: random.Random | None) -> None:
        process = Process(router.name)
        for port in router.facing("input"):
            self.streams[port].reader = process
        for port in router.facing("output"):
            self.streams[port].writer = process
        trunk = self.streams[router.trunk]
        branches = [self.streams[port] for port in router.branches]
        if router.splits:
            routes = dict(zip(self._ids[router], branches, strict=True))
            work = routing.split(trunk, routes, table_name(router), self._check)
        elif router.counts:
            work = routing.ordered_merge(branches, router.counts, trunk)
        else:
            work = routing.merge(self.scheduler, branches, trunk, shuffle)
        self.scheduler.start(process, work)


def _leads_out(node: Node) -> bool:
    if isinstance(node, Router) and not node.splits:
        node = node.trunk.peers[0].node
    return isinstance(node, Plio)


def _listed(ports: list[Port]) -> str:
    if len(ports) > 2:
        return f"{ports[0]} and {len(ports) - 1} more"
    return " and ".join(map(repr, ports))
