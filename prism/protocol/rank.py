"""A rank: numbers its calls, matches them to the manager's grants, and ends each one.

Calls start sending in order, and may then overlap. See `schedule` for why a grant may be used
without asking, and `group` for what happens when a member is lost.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import dropwhile

from prism.errors import (
    FrameError,
    MemberLostError,
    OperationError,
    OperationTimeoutError,
    PrismError,
)
from prism.exact import Array
from prism.protocol import messages
from prism.protocol.machine import NEVER, Hop, Machine
from prism.protocol.messages import Fail, Message
from prism.protocol.sender import RoundTrip
from prism.protocol.transfer import Call, Itinerary, Port, Transfer
from prism.wire.packing import new_bytes
from prism.wire.train import Parcel

STALL_TIMEOUT = 60.0  # a call with no timeout fails after this long without any progress
_LONGEST_LEAD = 1.0  # how long before a timeout the manager is asked who is missing
_REPORT_DELAY = 0.02
_REMEMBERED_RESULTS = 256
_FRAMES_IN_FLIGHT = 32  # with more than this unacknowledged, the next call waits


class Rank(Machine):
    def __init__(
        self,
        number: int,
        mac: bytes,
        allocate: Callable[[int], Array] = new_bytes,
        manager_name: str = "the manager",
    ) -> None:
        super().__init__()
        self.number = number
        self.messages: list[Message] = []
        self.counts: Counter[str] = Counter()
        self.calls: dict[int, Call] = {}  # from the first open call on, in order
        self.next_call = 0
        self.has_history = False  # before the first Resume, call numbers are provisional
        self.is_sealed = False  # no member comes back, so no call waits for one that is gone
        self.loss: messages.Left | None = None  # if so, the first call that cannot succeed, and why
        self.on_end: Callable[[Call], None] | None = None  # set only while someone watches
        self._manager_name = manager_name
        self._port = Port(mac, allocate, self.outbox, self.drops, self.counts, RoundTrip())
        self._itinerary = lru_cache(512)(partial(Itinerary, port=self._port))
        self._resumed = False
        self.is_numbered = False  # for good: the whole group has met, or a call has ended
        self._connected = True
        self._grants: dict[int, tuple[str, Itinerary]] = {}
        self._doomed: dict[int, Fail] = {}  # calls that failed before this rank made them
        self._withdrawn: list[Call] = []  # before the first Resume; they still take a number
        self._skipped = (0, "")  # the same for all the calls below a number
        self._transfers: dict[bytes, Call] = {}
        self._finished: OrderedDict[bytes, Transfer] = OrderedDict()
        self._reported = 0
        self._report_at = NEVER
        self._progress_at = 0.0

    @property
    def first_open(self) -> int:
        return next(iter(self.calls), self.next_call)

    def start(self, call: Call, now: float) -> Call:
        """A call that already has an `error` still takes its number, and fails on every rank."""
        call.number = number = self.next_call
        call.started = now
        self.next_call += 1
        self.calls[number] = call
        if call.error:
            self.cancel(call, call.error)
        elif self.loss and number >= self.loss.call and number not in self._doomed:
            self._end(call, MemberLostError(self.loss.cause))
        elif number < self._skipped[0]:
            self._end(call, MemberLostError(self._skipped[1]))
        elif number in self._doomed:
            self._end(call, self._doomed[number].error())
        elif not self._grant_for(call):
            self._announce(call)
        self._doomed.pop(number, None)
        return call

    def cancel(self, call: Call, error: PrismError) -> None:
        """Fails a call here, and through the manager everywhere."""
        if not call.ended:
            call.error = error
            if not (self.has_history or isinstance(error, MemberLostError | OperationTimeoutError)):
                self._withdrawn.append(call)
            self._announce(call)
            self._end(call, error)

    def cancel_all(self) -> None:
        for call in list(self.calls.values()):
            self.cancel(call, MemberLostError(f"rank {self.number} closed its communicator"))

    def leave(self) -> None:
        self.cancel_all()
        self.messages.append(messages.Leave(self.first_open))

    def disconnect(self) -> None:
        """The channel to the manager has closed."""
        self._reset(f"{self._manager_name} was lost")
        self._connected = False
        self.messages.clear()

    def handle(self, message: Message, now: float) -> None:
        self._connected = True
        match message:
            case messages.Grant(first, keys, ticket):
                itinerary = self._itinerary(ticket)
                for number, key in enumerate(keys, first):
                    if number >= self.first_open:
                        self._grants[number] = key, itinerary
                if (call := self.calls.get(first)) and call.transfer:
                    self._stop(call)  # the next part, or the same one under a new key
            case messages.Left(first, cause):
                self._give_up(first, cause)
            case messages.Revoke(first):
                self._revoke(first)
            case messages.Complete(number, shape, output, bits):
                if (call := self.calls.get(number)) and not call.ended:
                    if call.signature.root in (None, self.number):
                        call.shape_result(shape, output, bits)
                    self._end(call, None)
            case Fail(number):
                if number >= self.next_call:
                    self._doomed[number] = message
                elif number in self.calls:
                    self._end(self.calls[number], message.error())
            case messages.Reset(epoch, cause):
                self._reset(cause)
                self.messages.append(messages.Synced(epoch, self.first_open * self.has_history))
            case messages.Resume(first, cause):
                self._resume(first, cause)
            case messages.Gathered():
                self.is_numbered = True
            case messages.Inquire(number):
                made = self.next_call if self._resumed or not self.calls else 1 << 62
                self.messages.append(messages.Testify(number, (), made))
            case messages.Explain(number, text):
                if number in self.calls:
                    self.calls[number].explanation = text

    def poll(self, now: float) -> None:
        deadline, may_start, in_flight = NEVER, True, 0
        for call in list(self.calls.values()):
            if call.ended:
                continue
            if call.transfer is None and may_start and in_flight <= _FRAMES_IN_FLIGHT:
                self._begin(call)
            if transfer := call.transfer:
                try:
                    transfer.poll(now)
                except OperationError as error:
                    self.cancel(call, error)
                    continue
                may_start = may_start and transfer.has_sent_all
                in_flight += transfer.frames_in_flight
                if transfer.has_result and not transfer.ticket.confirmed:
                    ticket = transfer.ticket
                    call.shape_result(ticket.shape, ticket.output, ticket.kulisch_bits)
                    self._end(call, None)
                    continue
                deadline = min(deadline, transfer.deadline)
            else:
                may_start = False
            deadline = min(deadline, self._watch_time(call, now))
        self.deadline = min(deadline, self._report(now))

    def _kulisch_bits(self, key: bytes) -> int | None:
        call = self._transfers.get(key)
        return call.transfer.ticket.kulisch_bits if call and call.transfer else None

    def _receive_stream(self, key: bytes, parcel: Parcel, hop: Hop, now: float) -> None:
        call = self._transfers.get(key)
        if call is None or call.transfer is None:
            if key not in self._finished:
                raise FrameError("V21", "the key names no operation of this rank")
            self._finished[key].receive_result(parcel, hop, now)
            return
        transfer = call.transfer
        try:
            is_new = transfer.receive_result(parcel, hop, now)
        except OperationError as error:
            # The switch tells the manager the cause too, but that may come later or never.
            self.cancel(call, error)
            return
        if is_new:
            self._progress_at = now
            if transfer.ticket.confirmed and transfer.has_result:
                self.messages.append(messages.Received(call.number, key.hex()))

    def _receive_progress(self, key: bytes, frame: bytes, hop: Hop, now: float) -> None:
        call = self._transfers.get(key)
        if call is None or call.transfer is None:
            raise FrameError("stale" if key in self._finished else "V21", "no stream has this key")
        if call.transfer.receive_progress(frame, now):
            self._progress_at = now

    def _grant_for(self, call: Call) -> tuple[str, Itinerary] | None:
        grant = self._grants.get(call.number)
        return grant if grant and grant[1].ticket.signature == call.signature else None

    def _announce(self, call: Call) -> None:
        if not self._resumed:
            return
        if call.error:
            text = f"{call.error} (at rank {self.number})"
            self.messages.append(Fail(call.number, type(call.error).__name__, text))
        elif not call.ended:
            self.messages.append(messages.Announce(call.number, call.signature))

    def _begin(self, call: Call) -> None:
        if grant := self._grant_for(call):
            del self._grants[call.number]
            key = bytes.fromhex(grant[0])
            call.transfer = Transfer(call, key, grant[1], self._port)
            self._transfers[key] = call

    def _stop(self, call: Call) -> None:
        if transfer := call.transfer:
            call.transfer = None
            del self._transfers[transfer.key]
            transfer.retire()
            if transfer.has_result:
                # Its last PROGRESS may be lost, so the switch's repeats must still be answered.
                self._finished[transfer.key] = transfer
                if len(self._finished) > _REMEMBERED_RESULTS:
                    self._finished.popitem(last=False)

    def _end(self, call: Call, error: PrismError | None) -> None:
        if call.ended:
            return
        self._stop(call)
        call.ended, call.error, call.terms = True, error, ()
        if self.on_end:
            self.on_end(call)
        self.is_numbered |= self.has_history
        self._grants.pop(call.number, None)
        self._report_at = NEVER  # the delay counts from the latest end
        while self.calls and self.calls[first := next(iter(self.calls))].ended:
            del self.calls[first]

    def _revoke(self, first: int) -> None:
        self._grants = {number: each for number, each in self._grants.items() if number < first}
        for call in [call for call in self.calls.values() if call.number >= first]:
            if call.in_place and call.progress:
                self.cancel(
                    call, OperationError("the key was lost after the input was overwritten")
                )
            elif not call.ended:
                self._stop(call)
                self._announce(call)

    def _give_up(self, first: int, cause: str) -> None:
        """The first cause stands, since later departures are often its effects."""
        if self.is_sealed:
            earlier = self.loss or messages.Left(first, cause)
            self.loss = messages.Left(min(first, earlier.call), earlier.cause)
            for call in [call for call in self.calls.values() if call.number >= first]:
                self._end(call, MemberLostError(earlier.cause))

    def _reset(self, cause: str | None) -> None:
        if cause:
            self._give_up(0, cause)
        self._resumed = False
        self._grants.clear()
        self._doomed.clear()
        for call in list(self.calls.values()):
            if call.transfer or (cause and self.has_history):
                self._end(call, MemberLostError(cause or "a rank reconnected"))

    def _resume(self, first: int, cause: str | None) -> None:
        self._resumed, self._reported = True, first
        # A newcomer takes up the others' numbering, even if it got to a new manager before them.
        if not self.has_history or (not cause and not self.is_numbered):
            waiting = [call for call in self.calls.values() if not call.ended]
            waiting = sorted(waiting + self._withdrawn, key=lambda call: call.number)
            self.is_numbered |= bool(self._withdrawn)
            self._withdrawn = []
            self.calls = dict(enumerate(waiting, first))
            self.next_call = first + len(waiting)
            for number, call in self.calls.items():
                call.number = number
        self.has_history = True
        self._skipped = first, cause or "the call failed while a member was reconnecting"
        for call in list(self.calls.values()):
            if call.number < first:
                self._end(call, MemberLostError(self._skipped[1]))
        for number in range(first, self.first_open):  # those that ended during the pause
            self.messages.append(Fail.of(number, MemberLostError(self._skipped[1])))
        for call in self.calls.values():
            self._announce(call)
        self.calls = dict(dropwhile(lambda item: item[1].ended, self.calls.items()))

    def _watch_time(self, call: Call, now: float) -> float:
        """Fails a call that is late, having asked shortly before why it is."""
        timeout = STALL_TIMEOUT if call.timeout is None else call.timeout
        since = max(call.started, self._progress_at) if call.timeout is None else call.started
        lead = min(_LONGEST_LEAD, timeout / 2)
        if now < since + timeout - lead:
            call.asked, call.explanation = False, None
            return since + timeout - lead
        if now < since + timeout:
            if not call.asked and self._connected:
                call.asked = True
                self.messages.append(messages.Ask(call.number, lead / 2))
            return since + timeout
        why = call.explanation or f"{self._manager_name} does not answer"
        wait = (
            f"made no progress for {timeout:g} s"
            if call.timeout is None
            else f"timed out after {timeout:g} s"
        )
        self.cancel(call, OperationTimeoutError(f"call {call.number} {wait}: {why}"))
        return now

    def _report(self, now: float) -> float:
        """Tells the manager what has ended: rarely while plenty of grants are in hand."""
        ended = self.first_open - self._reported
        if ended <= 0 or not self._resumed:
            return NEVER
        self._report_at = min(self._report_at, now + _REPORT_DELAY)
        if 2 * ended >= len(self._grants) or now >= self._report_at:
            self._reported, self._report_at = self.first_open, NEVER
            self.messages.append(messages.Done(self._reported))
        return self._report_at
