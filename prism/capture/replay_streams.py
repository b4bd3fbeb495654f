"""The ranks' side of one replayed operation: recorded DATA goes out, and RESULT is compared.

DATA keeps its frames and its pace, but obeys the live switch's credit and is resent when lost.
"""

import time
from collections import Counter
from collections.abc import Callable

import numpy as np

from prism.capture.comparison import changed
from prism.capture.examination import Examination
from prism.capture.findings import UNCHECKED, Finding, Findings
from prism.capture.names import counted, value_text
from prism.capture.operations import EITHER
from prism.capture.replay_link import Bench
from prism.capture.replay_rewrite import Rewriter
from prism.capture.runs import Run, element_in
from prism.capture.streams import StreamReader
from prism.errors import FrameError
from prism.exact import Accumulator
from prism.exact.environment import DefaultEnvironment
from prism.protocol.bindings import answered_route
from prism.protocol.machine import NEVER, Hop, Outbox
from prism.protocol.receiver import Piece, Receiver, Window
from prism.protocol.sender import RoundTrip, Sender
from prism.wire.codes import ETHERNET_HEADER_BYTES, Opcode
from prism.wire.frames import read_prefix, read_progress, read_stream_header
from prism.wire.layout import ContextRecord
from prism.wire.train import Parcel, Route, Train

_MOST_BACKLOG = 4096  # frames read ahead for one stream
_MOST_CREDIT = 4096


class _Source:
    """One recorded DATA stream, up to its first gap."""

    def __init__(self, reader: StreamReader, sender: Sender) -> None:
        self.sender, self._runs = sender, reader.runs
        self.run = self._next_run()
        if self.run:
            sender.first_id = self.run.packet_id

    def _next_run(self) -> Run | None:
        run = next(self._runs, None)
        end = self.sender.log.end
        return run if run and run.first <= end == run.start_of(run.index_of(end)) else None

    def feed(self, due: Callable[[int], float], now: float) -> float:
        """Hands the sender the frames that are due, and tells when the next will be."""
        while (run := self.run) and self.sender.backlog < _MOST_BACKLOG:
            start = stop = run.index_of(self.sender.log.end)
            frames = len(run.marks)
            if due(run.marks[-1][1]) <= now:
                stop = frames
            while stop < frames and due(run.marks[stop][1]) <= now:
                stop += 1
            for train in run.trains(start, stop) if stop > start else ():
                self.sender.log.append(train.cargo)
            if stop < frames:
                return due(run.marks[stop][1])
            self.run = self._next_run()
        return NEVER


class _Sink:
    """One live RESULT stream, beside the recorded one."""

    def __init__(self, reader: StreamReader, receiver: Receiver, name: str) -> None:
        self.receiver, self.name, self._reader = receiver, name, reader
        self.compared = self.different = 0
        self.first_difference: Finding | None = None
        reader.start()

    def compare(self, piece: Piece, kulisch_bits: int) -> None:
        block = self._reader.take(piece.first, piece.end)
        if block is None:
            return
        with DefaultEnvironment():
            differs = changed(block.values, piece.values)
        wrong = np.flatnonzero(differs if block.present is None else differs & block.present)
        self.compared += len(differs) if block.present is None else int(block.present.sum())
        self.different += len(wrong)
        if len(wrong) and not self.first_difference:
            element = piece.first + int(wrong[0])
            run = block.run_of(element)
            live = element_in(piece.cargo, element, kulisch_bits)
            bits, texts = zip(value_text(*run.element(element)), value_text(*live), strict=True)
            message = f"element {element} for {self.name} was {texts[0]}, and is now {texts[1]}"
            number = run.frame_of(element)[0]
            self.first_difference = Finding(number, "RESULT", message, None, element, *bits)


class Streams:
    def __init__(
        self,
        recorded: Examination,
        key: bytes,
        bench: Bench,
        rewriter: Rewriter,
        round_trip: RoundTrip | None,  # None for hardware, which has no PROGRESS
    ) -> None:
        topology = recorded.topology
        self.void = False
        self.faults: Counter[str] = Counter()  # the switch's invalid frames
        self._bench = bench
        self._outbox: Outbox = []
        self._sources: dict[Route, _Source] = {}
        self._sinks: dict[Route, _Sink] = {}
        self._feeder: dict[Route, Sender] = {}  # for each RESULT stream, the DATA on its link
        assert topology.record is not None
        self._record: ContextRecord = topology.record
        for (mac, context), junction in zip(
            topology.contexts.items(), topology.junctions, strict=True
        ):
            record = context.record
            frame_bytes = record.mtu + ETHERNET_HEADER_BYTES
            share = max(1, context.window_frames)
            credit = min(
                _MOST_CREDIT, bench.link.buffer_bytes // frame_bytes // len(topology.flows)
            )
            frames = max(2, credit) if round_trip else record.element_count
            sizes = record.element_count, record.mtu, record.kulisch_bits
            window = Window(*sizes, frames, frames * record.mtu, bool(round_trip))
            results = {route.source_endpoint: route for route in junction.results}
            for child, route in zip(context.children, junction.inputs, strict=True):
                if child.peer_mac in topology.contexts:
                    continue
                hop = bench.hop(rewriter.mac(mac), rewriter.port(child.local_port))
                live = rewriter.route(route, key)
                sender = Sender(live, hop, share, record.mtu, round_trip, Counter())
                self._sources[live._replace(opcode=EITHER)] = _Source(
                    recorded.readers[route], sender
                )
                if down := results.get(child.local_endpoint):
                    live, formats = rewriter.route(down, key), topology.flows[down].formats
                    receiver = Receiver(live, hop, window, formats, Counter())
                    name = topology.link_name(down)[1]
                    self._sinks[live] = _Sink(recorded.readers[down], receiver, name)
                    self._feeder[live] = sender

    @property
    def has_all_results(self) -> bool:
        return all(sink.receiver.complete for sink in self._sinks.values())

    @property
    def next_number(self) -> float:
        """That of the earliest recorded frame that is still to be fed."""
        return min([s.run.marks[0][0] for s in self._sources.values() if s.run], default=NEVER)

    @property
    def progress(self) -> int:
        sent = [each.sender.acked + each.sender.log.total for each in self._sources.values()]
        return sum(sent) + sum([sink.receiver.watermark for sink in self._sinks.values()])

    def poll(self, due: Callable[[int], float], now: float) -> tuple[float, float]:
        """When the next timer runs out, and when the next recorded frame is due."""
        next_due = min([source.feed(due, now) for source in self._sources.values()], default=NEVER)
        ends: list[Sender | Receiver] = [source.sender for source in self._sources.values()]
        ends += [sink.receiver for sink in self._sinks.values()]
        for end in ends:
            end.poll(now, self._outbox)
        self._bench.send(self._outbox)
        return min([end.deadline for end in ends], default=NEVER), next_due

    def receive(self, parcel: Parcel, hop: Hop) -> None:
        now = time.monotonic()
        try:
            if isinstance(parcel, Train):
                self._receive_result(parcel.route, parcel, now)
            elif (opcode := read_prefix(parcel)[0]) == Opcode.RESULT:
                self._receive_result(read_stream_header(parcel)[0], parcel, now)
            elif opcode == Opcode.PROGRESS:
                progress = read_progress(parcel, self._record.mtu)
                if source := self._sources.get(answered_route(progress.header, EITHER)):
                    source.sender.receive(progress, now, self._outbox)
        except FrameError as error:
            self.faults[str(error)] += 1

    def _receive_result(self, route: Route, parcel: Parcel, now: float) -> None:
        sink = self._sinks.get(route)
        if sink is None:
            return
        receiver = sink.receiver
        cargo = receiver.receive(parcel, receiver.hop, now, self._outbox)
        self.void |= not cargo.count
        self._feeder[route].acknowledge(cargo.end, now)
        while receiver.ready:
            sink.compare(receiver.ready.popleft(), self._record.kulisch_bits)
        receiver.release(receiver.watermark)

    def shortfall(self) -> str:
        """What is missing, for when the switch has gone quiet."""
        sink = min(self._sinks.values(), key=lambda each: each.receiver.watermark)
        have, length = sink.receiver.watermark, self._record.element_count
        return f"{sink.name} has {have:,} of {length:,} RESULT elements"

    def report(self, findings: Findings) -> int:
        """Adds the differences, and returns how many values were compared."""
        for fault in list(self.faults)[:10]:
            findings.add(None, "SWITCH", f"it sent an invalid frame ({fault})")
        for sink in self._sinks.values():
            if finding := sink.first_difference:
                message = f"{finding.message}; {counted(sink.different, 'value')} in all"
                if self._record.accumulator == Accumulator.FP32_ARRIVAL:
                    message += (
                        "; FP32_ARRIVAL depends on the order, so verify a --pcap of the replay"
                    )
                    finding = finding._replace(rule=UNCHECKED)
                findings.append(finding._replace(message=message))
        return sum(sink.compared for sink in self._sinks.values())
