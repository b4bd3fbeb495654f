"""The sending half of a stream: credit, selective retransmission and the timer.

A frame's packet ID is `first_id` plus its index in the stream. Four indices tell the state:
`acked <= sent <= log.total`, and `limit`, the highest value yet seen of watermark plus credit.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence

from prism.protocol.machine import NEVER, Hop, Outbox
from prism.wire.codes import ETHERNET_HEADER_BYTES, ProgressStatus
from prism.wire.frames import ProgressFrame
from prism.wire.train import Cargo, Route, Train

ANSWER_DELAY = 0.002  # the longest that a receiver keeps a PROGRESS back
SHORTEST_TIMEOUT = 0.003 + ANSWER_DELAY
FIRST_TIMEOUT = 0.05
LONGEST_BACKOFF = 0.25  # short, since a probe costs two frames and a long wait stalls every rank
_REFUSED = (ProgressStatus.RETRY, ProgressStatus.OUT_OF_WINDOW)


class RoundTrip:
    """The smoothed round trip to one peer, as in RFC 6298. It outlives operations."""

    __slots__ = ("mean", "resent", "timeout", "variation")

    def __init__(self) -> None:
        self.mean = self.variation = 0.0
        self.timeout = FIRST_TIMEOUT
        self.resent = 0  # frames, for the counters of this link

    def sample(self, seconds: float) -> None:
        if self.mean:
            self.variation += (abs(seconds - self.mean) - self.variation) / 4
            self.mean += (seconds - self.mean) / 8
        else:
            self.mean, self.variation = seconds, seconds / 2
        self.timeout = SHORTEST_TIMEOUT + self.mean + 4 * self.variation

    def backed_off(self, timeouts: int) -> float:
        return max(self.timeout, min(self.timeout * 1.5 ** min(timeouts, 12), LONGEST_BACKOFF))


class FrameLog:
    """Consecutive cargo, which maps between element positions and frame indices."""

    __slots__ = ("end", "entries", "start", "total")

    def __init__(self) -> None:
        self.entries: deque[tuple[int, int, Cargo]] = deque()  # first index, end index, cargo
        self.total = 0
        self.start = self.end = 0  # the positions that the entries span

    def append(self, cargo: Cargo) -> None:
        start = self.total
        self.total += cargo.frames
        self.end = cargo.first + cargo.count
        self.entries.append((start, self.total, cargo))

    def frames_below(self, position: int, partly: bool = False) -> int:
        """How many frames end at or before a position; if `partly`, how many start before it."""
        for start, _, cargo in self.entries:
            offset = position - cargo.first
            if offset < cargo.count:
                return start + max(0, offset + partly * (cargo.per_frame - 1)) // cargo.per_frame
        return self.total

    def forget_below(self, index: int) -> None:
        entries = self.entries
        while entries and entries[0][1] <= index:
            self.start = entries.popleft()[2].end

    def between(self, low: int, high: int) -> Iterator[tuple[int, Cargo]]:
        for start, end, cargo in self.entries:
            if start >= high:
                return
            if end > low:
                yield max(low, start), cargo.cut(max(low - start, 0), high - start)


class Sender:
    """With no `round_trip` it is hardware's kind: everything goes out once, whatever the credit."""

    __slots__ = (
        *("route", "hop", "log", "acked", "sent", "limit", "deadline", "counts"),
        *("first_id", "_frame_bytes", "_round_trip", "_guessed", "_timeouts", "_timed", "_resent"),
    )

    def __init__(
        self,
        route: Route,
        hop: Hop,
        window: int,
        mtu: int,
        round_trip: RoundTrip | None,
        counts: Counter[str],
        first_id: int = 0,
    ) -> None:
        self.route, self.hop, self.counts = route, hop, counts
        self.log = FrameLog()
        self.acked = self.sent = 0
        self.limit = window
        self.deadline = NEVER
        self.first_id = first_id
        self._frame_bytes = mtu + ETHERNET_HEADER_BYTES
        self._round_trip = round_trip
        self._guessed = True  # until the first PROGRESS, our own window stands for the receiver's
        self._timeouts = 0
        self._timed: tuple[int, float] | None = None  # the frame whose round trip is being taken
        # For each frame that was resent: `sent` at that moment, and the order of the resending.
        self._resent: dict[int, tuple[int, int]] = {}

    @property
    def backlog(self) -> int:
        return self.log.total - self.acked

    def poll(self, now: float, outbox: Outbox) -> None:
        total = self.log.total
        if self.acked == total:
            return
        if self._round_trip is None:
            self._emit(self.sent, total, outbox)
            self.acked = self.sent = total
            self.log.forget_below(total)
            return
        stop = min(self.limit, total)
        if self.sent < stop:
            self._emit(self.sent, stop, outbox)
            self._timed = self._timed or (self.sent, now)
            self.sent = stop
        if self.deadline == NEVER:
            self.deadline = now + self._round_trip.timeout
        elif now >= self.deadline:
            # The oldest frame fills a hole or asks for credit; the newest uncovers all the holes.
            self._resent.clear()
            for index in sorted({self.acked, max(self.acked, self.sent - 1)}):
                self._resend(index, index + 1, outbox)
            self._timeouts += 1
            self.deadline = now + self._round_trip.backed_off(self._timeouts)

    def receive(self, progress: ProgressFrame, now: float, outbox: Outbox) -> None:
        header = progress.header
        named = header.packet_id - self.first_id
        if not self.log.start <= header.cumulative_element <= self.log.end:
            return  # overtaken by a later answer, or about frames that were never sent
        below = self.log.frames_below(header.cumulative_element)
        limit = below + min(header.credit_intervals, header.credit_bytes // self._frame_bytes)
        refused = header.status in _REFUSED and named >= max(below, self.acked)
        if limit > self.limit or self._guessed or refused:
            if limit > self.limit:
                self._timeouts, self.deadline = 0, NEVER
            self.limit, self._guessed = limit, False
        self._advance(below, now)
        if refused:
            self.sent = min(self.sent, named)
        elif progress.holes:
            self._fill(progress.holes, named, outbox)

    def acknowledge(self, position: int, now: float) -> None:
        """Takes a RESULT that ends at `position` as proof of every frame that fed it."""
        if self.acked < self.log.total:
            self._advance(self.log.frames_below(position, partly=True), now)

    def _advance(self, acked: int, now: float) -> None:
        if acked <= self.acked:
            return
        if self._timed and acked > self._timed[0] and self._round_trip:
            self._round_trip.sample(now - self._timed[1])
            self._timed = None
        self.acked, self.sent = acked, max(self.sent, acked)
        self.log.forget_below(acked)
        self._timeouts, self.deadline = 0, NEVER
        if self._resent:
            self._resent = {index: mark for index, mark in self._resent.items() if index >= acked}

    def _fill(self, holes: Sequence[tuple[int, int]], named: int, outbox: Outbox) -> None:
        """Resends each missing frame, unless its last copy went out after the frame just named."""
        named_order = self._resent.get(named, (0, 0))[1]
        for first, end in holes:
            low = max(self.log.frames_below(first), self.acked)
            high = min(self.log.frames_below(end), self.sent)
            for index in range(low, high):
                sent_then, order = self._resent.get(index, (0, 0))
                if named >= sent_then or named_order > order:
                    self._resend(index, high, outbox)
                    break

    def _resend(self, low: int, high: int, outbox: Outbox) -> None:
        self._emit(low, high, outbox)
        self.counts["retransmissions"] += high - low
        if self._round_trip:
            self._round_trip.resent += high - low
        self._resent |= dict.fromkeys(range(low, high), (self.sent, self.counts["retransmissions"]))
        self._timed = None  # Karn's rule: the answer could be to either copy

    def _emit(self, low: int, high: int, outbox: Outbox) -> None:
        for index, cargo in self.log.between(low, high):
            outbox.append((Train(self.route, self.first_id + index, cargo), self.hop))
