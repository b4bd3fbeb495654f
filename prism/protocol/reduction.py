"""One committed operation inside a switch.

Children's DATA waits by position. Whatever they all cover is summed and sent on, up as DATA or, at
the top, down as RESULT. RESULT from the parent is passed down unchanged. Each step waits for room
in the streams that it feeds and only then returns its input's credit, so memory stays within the
windows, and a fast child is held back by a slow one.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from prism.errors import FrameError, NotRepresentableError, OperationError, PrismError
from prism.exact import Accumulator, Array, Format, Sum, arrival_sum
from prism.exact.formats import KULISCH_BITS
from prism.protocol.admission import Station
from prism.protocol.backend import Backend
from prism.protocol.bindings import answered_route, check_route, incoming_route, outgoing_route
from prism.protocol.hardware import OUT_OF_ORDER_FRAMES, RESULT_VALUE_BYTES
from prism.protocol.machine import NEVER, Hop, Outbox
from prism.protocol.receiver import Receiver, Window
from prism.protocol.sender import RoundTrip, Sender
from prism.wire.codes import Opcode
from prism.wire.context import Context
from prism.wire.frames import destination_endpoint, read_progress
from prism.wire.layout import BindingRecord
from prism.wire.packing import Packer
from prism.wire.train import Cargo, Parcel, Train, values_per_frame, void_cargo

_MOST_PEERS = 4096
_WIDEST_OUTPUT = 3  # times our own window
_GATHERING = 0.05  # seconds that short pieces of a result may wait for more
# Lanes, more than any tile. Shorter pieces are cheaper to join than to sum one by one.
_WORTH_A_SUM = 16384


@dataclass
class Shared:
    """What a switch lends to its operations."""

    station: Station
    backend: Backend
    allocate: Callable[[int], Array]
    outbox: Outbox
    drops: Counter[str]
    lanes_per_step: int | None = None  # in place of the back end's own
    counts: Counter[str] = field(default_factory=Counter)
    addresses: dict[bytes, str | None] = field(default_factory=dict)  # of parents, by MAC
    round_trips: dict[bytes, RoundTrip] = field(default_factory=dict)

    @property
    def lanes_in_a_step(self) -> int:
        return self.lanes_per_step or self.backend.lanes_per_step

    def round_trip(self, mac: bytes) -> RoundTrip:
        if mac not in self.round_trips:
            if len(self.round_trips) >= _MOST_PEERS:
                self.round_trips.clear()
            self.round_trips[mac] = RoundTrip()
        return self.round_trips[mac]


class Blueprint:
    """What follows from a context alone, so that operations of one shape share it."""

    def __init__(self, context: Context, shared: Shared) -> None:
        record, profile = context.record, shared.station.profile
        self.context = context
        length, mtu, bits = record.element_count, record.mtu, record.kulisch_bits
        native_bytes = None
        if profile.hardware:
            span = 2 * values_per_frame(Format.INT8, mtu, bits)
            self.window = Window(length, mtu, bits, OUT_OF_ORDER_FRAMES, span, reliable=False)
            native_bytes = RESULT_VALUE_BYTES[mtu]
        else:
            frames, every = context.window_frames, profile.answers_every_frame
            self.window = Window(length, mtu, bits, frames, frames * mtu, True, every)
        policy = record.partial_policy if context.parent else record.output_policy
        self.packer = Packer(
            policy, length, mtu, bits, shared.allocate, native_bytes, profile.auto_tile
        )
        # An AUTO tile may take any number of frames, so room counts in tiles of the widest.
        widest = Format.KULISCH if policy == Format.AUTO else policy
        self.lanes_per_frame = values_per_frame(widest, mtu, bits)


class Reduction:
    def __init__(self, key: bytes, blueprint: Blueprint, shared: Shared, manager: Hop) -> None:
        self.key = key
        self.error: PrismError | None = None
        self.deadline = NEVER
        self._blueprint, self._shared, self._manager = blueprint, shared, manager
        self._context = context = blueprint.context
        self._reduced = 0
        self._voided = False
        self._receivers: dict[int, Receiver] = {}
        self._senders: dict[int, Sender] = {}
        self._inputs = [self._receiver(child, Opcode.DATA) for child in context.children]
        self._down: list[tuple[Sender, Receiver]] = []
        for index, child in enumerate(context.children):
            if child.flags:
                first_id = index + 1 if shared.station.profile.hardware else 0
                sender = self._sender(child, Opcode.RESULT, first_id)
                self._inputs[index].result_follows = True
                self._down.append((sender, self._inputs[index]))
        parent = context.parent
        self._up = parent and self._sender(parent, Opcode.DATA, 0)
        self._results = self._receiver(parent, Opcode.RESULT) if parent and parent.flags else None
        self._streams: list[Sender | Receiver] = [
            *self._senders.values(),
            *self._receivers.values(),
        ]
        self._outputs = [self._up] if self._up else [sender for sender, _ in self._down]

    def _hop(self, binding: BindingRecord) -> Hop:
        """Where a peer is until it has sent something: tools play every part from one address."""
        address = self._shared.addresses.get(binding.peer_mac, self._manager.address)
        return Hop(binding.local_port, address)

    def _receiver(self, binding: BindingRecord, opcode: int) -> Receiver:
        shared = self._shared
        route = incoming_route(binding, shared.station.mac, opcode, self.key)
        window = self._blueprint.window
        receiver = Receiver(route, self._hop(binding), window, binding.formats, shared.drops)
        self._receivers[binding.local_endpoint] = receiver
        return receiver

    def _sender(self, binding: BindingRecord, opcode: int, first_id: int) -> Sender:
        shared, window = self._shared, self._blueprint.window
        route = outgoing_route(binding, shared.station.mac, opcode, self.key)
        hop = self._hop(binding)
        round_trip = shared.round_trip(binding.peer_mac) if window.reliable else None
        sender = Sender(route, hop, window.frames, window.mtu, round_trip, shared.counts, first_id)
        self._senders[binding.local_endpoint] = sender
        return sender

    @property
    def finished(self) -> bool:
        """Whether RELEASE is in order."""
        if self.error:
            return self._voided
        return all(receiver.complete for receiver in self._receivers.values())

    @property
    def delivered(self) -> bool:
        """Whether everything has been summed, sent and acknowledged."""
        done = self._reduced == self._blueprint.window.length and not self.error
        return done and not any([sender.backlog for sender in self._senders.values()])

    def streams(self) -> tuple[tuple[int, int, int], ...]:
        """For each binding: its endpoint, the elements received, and those of ours acknowledged."""
        rows = []
        for binding in self._context.bindings:
            receiver = self._receivers.get(binding.local_endpoint)
            sender = self._senders.get(binding.local_endpoint)
            waiting = next(sender.log.between(sender.acked, sender.sent), None) if sender else None
            acknowledged = waiting[1].first if waiting else self._blueprint.window.length
            rows.append(
                (binding.local_endpoint, receiver.watermark if receiver else 0, acknowledged)
            )
        return tuple(rows)

    def assume_summed(
        self, child: int, hop: Hop, frames: int, unanswered: list[Cargo], sent_at: float
    ) -> None:
        """Catches up with `Express`: this child's frames were summed, and the result went out."""
        sender, source = self._down[child]
        source.assume_complete(hop, frames)
        for cargo in unanswered:
            sender.log.append(cargo)
        sender.poll(sent_at, [])
        self._reduced = source.watermark

    def receive_stream(self, parcel: Parcel, hop: Hop, now: float) -> None:
        endpoint = destination_endpoint(parcel)
        receiver = self._receivers.get(endpoint)
        if receiver is None:
            raise FrameError(
                "V23" if endpoint in self._senders else "V22", "there is no such stream"
            )
        if self.error or self._blueprint.window.kulisch_bits < KULISCH_BITS[0]:
            raise FrameError("failed", "the operation takes no more values")
        cargo = receiver.receive(parcel, hop, now, self._shared.outbox)
        if not cargo.count:
            error = OperationError("a member reported ACCUMULATION_INEXACT")
            self._void(error, downward=receiver is self._results)
        elif receiver is self._results and self._up:
            self._up.acknowledge(cargo.end, now)

    def receive_progress(self, frame: bytes, hop: Hop, now: float) -> None:
        progress = read_progress(frame, self._blueprint.window.mtu)
        endpoint = progress.header.destination_endpoint
        sender = self._senders.get(endpoint)
        if sender is None or hop.port != sender.hop.port:
            raise FrameError("V22", "there is no such stream")
        check_route(answered_route(progress.header, sender.route.opcode), sender.route)
        if endpoint in self._receivers:
            self._receivers[endpoint].check_hop(hop)
        sender.receive(progress, now, self._shared.outbox)

    def poll(self, now: float) -> None:
        self.deadline = NEVER
        if self.error:
            return
        try:
            more = self._reduce()
        except NotRepresentableError as error:
            self.error = error
            if self._up or self._context.record.output_policy != Format.INT8:
                self._void(error, downward=False)
            return
        except PrismError as error:
            self.error = error
            return
        held_until = self._pass_results_down(self._results, now) if self._results else NEVER
        if self._up and self._context.parent:
            self._up.hop = self._hop(self._context.parent)
        outbox, deadline = self._shared.outbox, now if more else held_until
        for sender, source in self._down:
            sender.hop = source.hop
        for stream in self._streams:
            stream.poll(now, outbox)
            if stream.deadline < deadline:
                deadline = stream.deadline
        self.deadline = deadline

    def _reduce(self) -> bool:
        """Sums as much as the back end takes at a time, and tells whether more could follow."""
        blueprint, start = self._blueprint, self._reduced
        length, tile = blueprint.window.length, blueprint.packer.tile
        covered = min([receiver.watermark for receiver in self._inputs])
        if covered == start or (covered < length and not blueprint.window.reliable):
            return False
        end = self._reach(covered)
        if end > start:
            for cargo in blueprint.packer.pack_parts(self._sums(start, end), start, end - start):
                for sender in self._outputs:
                    sender.log.append(cargo)
            self._reduced = end
        self._shared.counts["elements"] += end - start
        if end == length and not self._up:
            self._imply_progress()
        # Less than a tile cannot leave yet. It holds no credit, or a small window would stall.
        for receiver in self._inputs:
            receiver.release(covered if covered - end < tile else end)
        return end > start and (covered - end >= tile or end < covered == length)

    def _reach(self, covered: int) -> int:
        """How far the streams that we feed, and the back end, let us go in this turn."""
        blueprint, start = self._blueprint, self._reduced
        window, tile = blueprint.window, blueprint.packer.tile
        if not window.reliable:
            return covered
        most = window.frames
        if self._up:  # partials are wide, so more room at the parent is worth using
            most = min(max(most, self._up.limit - self._up.acked), _WIDEST_OUTPUT * most)
        room = most - max([sender.backlog for sender in self._outputs])
        if room <= 0:
            return start
        # Children refill one half of their window while we sum the other.
        frames = min(room, -(-most // 2))
        lanes = min(frames * blueprint.lanes_per_frame, self._shared.lanes_in_a_step)
        end = min(covered, start + max(lanes, tile))
        return end if end == window.length else end - end % tile

    def _sums(self, start: int, end: int) -> Iterator[Sum]:
        inputs = self._inputs
        while start < end:
            stop = self._next_seam(start, end)
            if self._context.record.accumulator == Accumulator.FP32_ARRIVAL:
                inputs = sorted(inputs, key=lambda receiver: receiver.ready[0].arrival)
                yield Sum([arrival_sum([receiver.take(start, stop) for receiver in inputs])])
            else:
                yield self._shared.backend.add([receiver.take(start, stop) for receiver in inputs])
            start = stop

    def _next_seam(self, start: int, end: int) -> int:
        """Stopping where a piece ends saves the copy that would join it to the next."""
        if end - start <= 2 * _WORTH_A_SUM:
            return end
        seam = min([receiver.ready[0].end for receiver in self._inputs])
        if seam - start < _WORTH_A_SUM:
            # Join short pieces, but copy little of a long one that follows them.
            seam = start + 2 * _WORTH_A_SUM
        return end if seam >= end else seam - seam % self._blueprint.packer.seam

    def _pass_results_down(self, results: Receiver, now: float) -> float:
        """Gives the time until which it holds some back."""
        frames = self._blueprint.window.frames
        if results.ready and not results.complete:
            # Results come in short pieces, as partials are wide, and each would wake every child.
            due = results.ready[0].arrival + _GATHERING
            if now < due and 4 * sum([piece.cargo.frames for piece in results.ready]) < frames:
                return due
        while results.ready and all([sender.backlog < frames for sender, _ in self._down]):
            piece = results.ready.popleft()
            for sender, _ in self._down:
                sender.log.append(piece.cargo)
            results.release(piece.end)
            if piece.cargo.last:
                self._imply_progress()
        return NEVER

    def _imply_progress(self) -> None:
        """The last RESULT tells each child that all its DATA is in."""
        for _, source in self._down:
            if source.deadline:
                source.deadline = NEVER

    def _void(self, error: PrismError, downward: bool) -> None:
        """Sends ACCUMULATION_INEXACT up to the top, from where it goes down every result path."""
        self.error, self._voided = error, True
        for sender, source in self._down:
            sender.hop = source.hop
        for sender in [sender for sender, _ in self._down] if downward else self._outputs:
            void = Train(sender.route, sender.first_id + sender.log.total, void_cargo())
            self._shared.outbox.append((void, sender.hop))
