"""One call at a rank, and its DATA and RESULT under one key."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from prism.errors import FrameError, OperationError, PrismError
from prism.exact import Array, Format, Kulisch, Sum, Values
from prism.exact.arrays import to_array
from prism.exact.formats import DTYPES, value_bytes
from prism.protocol.bindings import answered_route, check_route
from prism.protocol.machine import NEVER, Hop, Outbox
from prism.protocol.messages import Signature, Ticket
from prism.protocol.planner import UPWARD_ENDPOINT
from prism.protocol.receiver import Receiver, Window
from prism.protocol.sender import RoundTrip, Sender
from prism.wire.codes import FORMAT_MASKS, Opcode
from prism.wire.frames import read_progress
from prism.wire.packing import Packer
from prism.wire.train import Parcel, Route

_DATA, _RESULT = int(Opcode.DATA), int(Opcode.RESULT)


@dataclass(slots=True, eq=False)
class Call:
    """A collective call. When it has `ended`, it has an `error` or, at a recipient, a `result`."""

    signature: Signature
    terms: Sequence[Values]  # flat; exactly one native array unless the format is KULISCH
    out: Array | None = None  # flat, for a native result
    timeout: float | None = None
    in_place: bool = False  # `out` is the term itself
    store: Callable[[Array, Values], None] | None = None  # in place of copying a piece to `out`
    number: int = 0
    started: float = 0.0
    ended: bool = False
    error: PrismError | None = None
    result: Array | None = None
    progress: int = 0  # result elements so far
    transfer: "Transfer | None" = None
    asked: bool = False
    explanation: str | None = None

    def prepare_output(self, length: int, output: int, kulisch_bits: int) -> Array:
        if self.out is None:
            size = value_bytes(Format.KULISCH, kulisch_bits)
            is_native = output in DTYPES
            self.out = (
                np.empty(length, DTYPES[output]) if is_native else np.empty((length, size), "u1")
            )
        return self.out

    def shape_result(self, shape: tuple[int, ...], output: int, kulisch_bits: int) -> None:
        out = self.prepare_output(math.prod(shape), output, kulisch_bits)
        if output == Format.AUTO:
            total = Sum([Kulisch.from_elements(out, kulisch_bits)])
            self.result = to_array(total, output, kulisch_bits, shape)
        else:
            self.result = out.reshape(shape + out.shape[1:])


@dataclass(slots=True)
class Port:
    """What a rank lends to its transfers."""

    mac: bytes
    allocate: Callable[[int], Array]
    outbox: Outbox
    drops: Counter[str]
    counts: Counter[str]
    round_trip: RoundTrip


class Transfer:
    __slots__ = ("_call", "_packer", "_port", "deadline", "key", "receiver", "sender", "ticket")

    def __init__(self, call: Call, key: bytes, ticket: Ticket, port: Port) -> None:
        self.key, self.ticket, self.deadline = key, ticket, NEVER
        self._call, self._port = call, port
        switch, endpoint = bytes.fromhex(ticket.switch_mac), ticket.switch_endpoint
        hop = Hop(0, ticket.switch_address)
        count, mtu, bits = ticket.length, ticket.mtu, ticket.kulisch_bits
        up = Route(switch, port.mac, _DATA, key, UPWARD_ENDPOINT, endpoint, endpoint)
        round_trip = port.round_trip if ticket.reliable else None
        self.sender = Sender(up, hop, ticket.window, mtu, round_trip, port.counts)
        self.receiver = None
        if ticket.gets_result:
            down = Route(port.mac, switch, _RESULT, key, endpoint, UPWARD_ENDPOINT, UPWARD_ENDPOINT)
            frames = ticket.window if ticket.reliable else count
            window = Window(count, mtu, bits, frames, frames * mtu, ticket.reliable)
            self.receiver = Receiver(down, hop, window, FORMAT_MASKS[ticket.output], port.drops)
            call.prepare_output(math.prod(ticket.shape), ticket.output, bits)
        if call.in_place and not ticket.reliable:  # a part may have to be sent again
            call.terms, call.in_place = [np.array(term) for term in call.terms], False
        format = call.signature.format
        self._packer = Packer(format, count, mtu, bits, port.allocate)
        if format in DTYPES:
            values = np.asarray(call.terms[0])[ticket.first : ticket.first + count]
            self.sender.log.append(self._packer.wrap(values, 0, format))

    @property
    def has_sent_all(self) -> bool:
        log = self.sender.log
        return log.end == self.ticket.length and self.sender.sent == log.total

    def receive_result(self, parcel: Parcel, hop: Hop, now: float) -> None:
        if self.receiver is None:
            raise FrameError("V23", "this rank gets no result")
        cargo = self.receiver.receive(parcel, hop, now, self._port.outbox)
        if not cargo.count:
            raise OperationError("the switch reported ACCUMULATION_INEXACT")
        # From here on the covered DATA is never resent, so the result may overwrite it.
        self.sender.acknowledge(cargo.end, now)
        call, ticket, ready = self._call, self.ticket, self.receiver.ready
        assert call.out is not None
        while ready:
            first, end, _, _, values, _ = ready.popleft()
            place = call.out[ticket.first + first : ticket.first + end]
            if call.store:
                call.store(place, values)
            elif ticket.output in DTYPES:
                place[...] = values
            else:
                Sum([values]).to_elements(ticket.kulisch_bits, place)
            call.progress = ticket.first + end
        self.receiver.release(self.receiver.watermark, now)

    def receive_progress(self, frame: bytes, hop: Hop, now: float) -> None:
        if not self.ticket.reliable:
            raise FrameError("unsupported", "hardware sends no PROGRESS")
        progress = read_progress(frame, self.ticket.mtu)
        check_route(answered_route(progress.header, _DATA), self.sender.route)
        self.sender.receive(progress, now, self._port.outbox)

    def poll(self, now: float) -> None:
        sender, ticket = self.sender, self.ticket
        while sender.log.end < ticket.length and sender.backlog < ticket.window:
            # Shorter pieces would have to be joined again at the switch.
            self._pack_terms(max(1, ticket.window // 2) if sender.log.end else ticket.window)
        sender.poll(now, self._port.outbox)
        self.deadline = sender.deadline
        if self.receiver:
            self.receiver.poll(now, self._port.outbox)
            self.deadline = min(self.deadline, self.receiver.deadline)

    def _pack_terms(self, frames: int) -> None:
        """Sums the rank's own terms a little at a time, so that memory stays within the window."""
        start, first = self.sender.log.end, self.ticket.first
        end = min(self.ticket.length, start + frames * self._packer.tile)
        terms = [term[first + start : first + end] for term in self._call.terms]
        for cargo in self._packer.pack(Sum(terms or [Kulisch.zeros(end - start)]), start):
            self.sender.log.append(cargo)
