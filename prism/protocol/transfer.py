"""One call at a rank, and its DATA and RESULT under one key."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from prism.errors import FrameError, OperationError, PrismError
from prism.exact import Array, Format, Kulisch, Sum, Values
from prism.exact.arrays import narrowed_elements
from prism.exact.formats import DTYPES, value_bytes
from prism.protocol.bindings import answered_route, check_route
from prism.protocol.machine import NEVER, Hop, Outbox
from prism.protocol.messages import Signature, Ticket
from prism.protocol.planner import UPWARD_ENDPOINT
from prism.protocol.prediction import ANY_KEY, Prediction, is_brief, outline
from prism.protocol.receiver import Receiver, Window
from prism.protocol.sender import RoundTrip, Sender
from prism.wire.codes import FORMAT_MASKS, Opcode
from prism.wire.frames import read_progress
from prism.wire.packing import Packer
from prism.wire.train import Parcel, Route

_DATA, _RESULT = int(Opcode.DATA), int(Opcode.RESULT)
_WORTH_WRITING = 16384  # Kulisch elements; shorter pieces are cheaper to join than to write apart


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
    transfer: Transfer | None = None
    asked: bool = False
    explanation: str | None = None
    _made_for: tuple[int, int, int] | None = None  # if `out` is not the caller's

    def prepare_output(self, length: int, output: int, kulisch_bits: int) -> Array:
        # A key that was only a guess may have been for another length, type or width.
        wanted = length, output, kulisch_bits
        if self.out is None or self._made_for not in (None, wanted):
            self._made_for = wanted
            size = value_bytes(Format.KULISCH, kulisch_bits)
            is_native = output in DTYPES
            self.out = (
                np.empty(length, DTYPES[output]) if is_native else np.empty((length, size), "u1")
            )
        return self.out

    def shape_result(self, shape: tuple[int, ...], output: int, kulisch_bits: int) -> None:
        out = self.prepare_output(math.prod(shape), output, kulisch_bits)
        if output == Format.AUTO:
            out = narrowed_elements(out, kulisch_bits)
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


class Itinerary:
    """What follows from a ticket alone, so that repeated calls share it."""

    def __init__(self, ticket: Ticket, port: Port) -> None:
        switch, endpoint = bytes.fromhex(ticket.switch_mac), ticket.switch_endpoint
        length, mtu, bits, format = (
            ticket.length,
            ticket.mtu,
            ticket.kulisch_bits,
            ticket.signature.format,
        )
        self.ticket, self.hop = ticket, Hop(0, ticket.switch_address)
        self.total_length = math.prod(ticket.shape)
        self.up = Route(switch, port.mac, _DATA, ANY_KEY, UPWARD_ENDPOINT, endpoint, endpoint)
        self.down = Route(
            port.mac, switch, _RESULT, ANY_KEY, endpoint, UPWARD_ENDPOINT, UPWARD_ENDPOINT
        )
        frames = ticket.window if ticket.reliable else length
        self.window = Window(length, mtu, bits, frames, frames * mtu, ticket.reliable)
        self.packer = Packer(format, length, mtu, bits, port.allocate)
        self.predictions = None
        if (
            not ticket.confirmed
            and is_brief(format, self.window)
            and is_brief(ticket.output, self.window)
        ):
            self.predictions = (
                Prediction(self.up, format, self.window),
                Prediction(self.down, ticket.output, self.window),
            )


class Transfer:
    """A brief one has no sender and receiver for as long as it goes as predicted."""

    __slots__ = (
        "_answered",
        "_call",
        "_itinerary",
        "_port",
        "_receiver",
        "_sender",
        "_sent_at",
        "deadline",
        "has_result",
        "key",
        "ticket",
    )

    def __init__(self, call: Call, key: bytes, itinerary: Itinerary, port: Port) -> None:
        self.key, self.deadline = key, NEVER
        self.ticket = ticket = itinerary.ticket
        self.has_result = False
        self._call: Call | None = call
        self._itinerary, self._port = itinerary, port
        self._sender: Sender | None = None
        self._receiver: Receiver | None = None
        self._sent_at: float | None = None
        self._answered = itinerary.hop
        if ticket.gets_result:
            call.prepare_output(itinerary.total_length, ticket.output, ticket.kulisch_bits)
        if call.in_place and not ticket.reliable:  # a part may have to be sent again
            call.terms, call.in_place = [np.array(term) for term in call.terms], False

    @property
    def has_sent_all(self) -> bool:
        sender = self._sender
        return not sender or (
            sender.log.end == self.ticket.length and sender.sent == sender.log.total
        )

    @property
    def frames_in_flight(self) -> int:
        return self._sender.backlog if self._sender else self.ticket.window

    def retire(self) -> None:
        """From here on it only answers repeats of its result."""
        self._call = None

    def receive_result(self, parcel: Parcel, hop: Hop, now: float) -> bool:
        """Tells whether the parcel brought anything new."""
        if self._sender is None and self._take_whole_result(parcel, hop, now):
            return True
        sender, receiver, outbox = self._streams(), self._receiver, self._port.outbox
        if receiver is None:
            raise FrameError("V23", "this rank gets no result")
        before = receiver.watermark
        cargo = receiver.receive(parcel, hop, now, outbox)
        if self.has_result:
            receiver.poll(now, outbox)
            return False
        if not cargo.count:
            raise OperationError("the switch reported ACCUMULATION_INEXACT")
        # From here on the covered DATA is never resent, so the result may overwrite it.
        sender.acknowledge(cargo.end, now)
        self.has_result = receiver.complete
        if self.has_result or self.ticket.output in DTYPES:  # others wait for the end of the turn
            self._store_ready(receiver)
        return receiver.watermark > before

    def receive_progress(self, frame: bytes, now: float) -> bool:
        """Tells whether it acknowledged anything new."""
        if not self.ticket.reliable:
            raise FrameError("unsupported", "hardware sends no PROGRESS")
        progress, sender = read_progress(frame, self.ticket.mtu), self._streams()
        check_route(answered_route(progress.header, _DATA), sender.route)
        before = sender.acked
        sender.receive(progress, now, self._port.outbox)
        return sender.acked != before

    def poll(self, now: float) -> None:
        predictions, port, ticket = self._itinerary.predictions, self._port, self.ticket
        if predictions and self._sender is None:
            if self._sent_at is None:
                parcel = predictions[0].parcel(self.key, self._whole_term())
                port.outbox.append((parcel, self._itinerary.hop))
                self._sent_at, self.deadline = now, now + port.round_trip.timeout
            if now < self.deadline:
                return
        sender = self._streams()
        while sender.log.end < ticket.length and sender.backlog < ticket.window:
            # Shorter pieces would have to be joined again at the switch.
            self._pack_terms(
                sender, max(1, ticket.window // 2) if sender.log.end else ticket.window
            )
        sender.poll(now, port.outbox)
        self.deadline = sender.deadline
        if self._receiver:
            self._store_ready(self._receiver)
            self._receiver.poll(now, port.outbox)
            self.deadline = min(self.deadline, self._receiver.deadline)

    def _take_whole_result(self, parcel: Parcel, hop: Hop, now: float) -> bool:
        predictions = self._itinerary.predictions
        if not predictions or self._sent_at is None or self.has_result or hop.port:
            return False
        prediction = predictions[1]
        values = prediction.values(parcel) if outline(parcel) == prediction.values_outline else None
        if values is None:
            return False
        self._store(0, values)
        self._port.round_trip.sample(now - self._sent_at)
        self._port.outbox.append((prediction.answer(self.key), hop))
        self.has_result, self._answered, self.deadline = True, hop, NEVER
        return True

    def _streams(self) -> Sender:
        """Makes the sender and the receiver if need be, in the state that they would have had."""
        if self._sender:
            return self._sender
        itinerary, ticket, port = self._itinerary, self.ticket, self._port
        up, down = (route._replace(key=self.key) for route in (itinerary.up, itinerary.down))
        round_trip = port.round_trip if ticket.reliable else None
        sender = Sender(up, itinerary.hop, ticket.window, ticket.mtu, round_trip, port.counts)
        self._sender = sender
        if ticket.gets_result:
            formats = FORMAT_MASKS[ticket.output]
            self._receiver = Receiver(down, itinerary.hop, itinerary.window, formats, port.drops)
        if self.has_result and self._receiver and itinerary.predictions:
            self._receiver.assume_complete(self._answered, itinerary.predictions[1].frames)
        elif ticket.signature.format in DTYPES:
            sender.log.append(itinerary.packer.wrap(self._whole_term(), 0, ticket.signature.format))
            if self._sent_at is not None:
                sender.poll(self._sent_at, [])
        return sender

    def _whole_term(self) -> Array:
        assert self._call is not None
        ticket = self.ticket
        return np.asarray(self._call.terms[0])[ticket.first : ticket.first + ticket.length]

    def _store_ready(self, receiver: Receiver) -> None:
        ready, watermark = receiver.ready, receiver.watermark
        if not ready:
            return
        start, fewest = ready[0].first, 0 if self.ticket.output in DTYPES else _WORTH_WRITING
        while ready:
            end = max(ready[0].end, min(watermark, start + fewest))
            self._store(start, receiver.take(start, end))
            start = end
        receiver.release(watermark)

    def _store(self, first: int, values: Values) -> None:
        call, ticket = self._call, self.ticket
        assert call is not None and call.out is not None
        call.progress = ticket.first + first + len(values)
        place = call.out[ticket.first + first : call.progress]
        if call.store:
            call.store(place, values)
        elif ticket.output in DTYPES:
            place[...] = values
        else:
            Sum([values]).to_elements(ticket.kulisch_bits, place)

    def _pack_terms(self, sender: Sender, frames: int) -> None:
        """Sums the rank's own terms a little at a time, so that memory stays within the window."""
        assert self._call is not None
        start, first, packer = sender.log.end, self.ticket.first, self._itinerary.packer
        end = min(self.ticket.length, start + frames * packer.tile)
        terms = [term[first + start : first + end] for term in self._call.terms]
        for cargo in packer.pack(Sum(terms or [Kulisch.zeros(end - start)]), start):
            sender.log.append(cargo)
