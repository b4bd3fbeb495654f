"""The receiving half of a stream: the window, reordering and PROGRESS.

Values are kept by position and never added on arrival, so a duplicate cannot count twice. A frame
holds one credit from its arrival until `release` passes its end.
"""

from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

from prism.errors import FrameError
from prism.exact.compact import concatenate
from prism.exact.kulisch import Values
from prism.protocol.bindings import check_range, check_route
from prism.protocol.machine import NEVER, Hop, Outbox
from prism.protocol.sender import ANSWER_DELAY, FrameLog
from prism.wire.codes import ETHERNET_HEADER_BYTES, MOST_HOLES, ProgressStatus
from prism.wire.frames import check_mtu, progress_frame, read_train, read_values
from prism.wire.train import Cargo, Parcel, Route, Train

_ACCEPTED, _DUPLICATE, _RETRY, _OUT_OF_WINDOW, _REJECTED = map(int, ProgressStatus)
_CONFLICT = -1  # gets no answer
_REASONS = {status: status.name.lower() for status in ProgressStatus} | {_CONFLICT: "conflict"}


@dataclass(frozen=True, slots=True)
class Window:
    """What all the receive streams of one operation share."""

    length: int
    mtu: int
    kulisch_bits: int
    frames: int
    span: int  # how far past the watermark a frame may end, in elements
    # Hardware's kind sends no PROGRESS, ignores packet IDs, and counts only out-of-order frames.
    reliable: bool = True
    answers_every_frame: bool = False

    def credit(self, free_frames: int) -> tuple[int, int]:
        """The free intervals and bytes that PROGRESS announces."""
        return free_frames, free_frames * (self.mtu + ETHERNET_HEADER_BYTES)


class Piece(NamedTuple):
    first: int
    end: int
    packet_id: int
    cargo: Cargo
    values: Values
    arrival: float


class Receiver:
    __slots__ = (
        *("route", "hop", "watermark", "ready", "deadline", "result_follows"),
        *("_window", "_formats", "_drops", "_pinned", "_log", "_released", "_last_id"),
        *("_pending", "_pending_frames", "_answer", "_announced"),
    )

    def __init__(
        self, route: Route, hop: Hop, window: Window, formats: int, drops: Counter[str]
    ) -> None:
        self.route, self.hop = route, hop
        self.watermark = 0
        self.ready: deque[Piece] = deque()  # below the watermark, and not yet taken
        self.deadline = NEVER
        self.result_follows = False  # if so, the final PROGRESS can wait: RESULT implies it
        self._window, self._formats, self._drops = window, formats, drops
        self._pinned = False
        self._log = FrameLog()
        self._released = 0
        self._last_id = -1
        self._pending: list[Piece] = []
        self._pending_frames = 0
        self._answer = (0, _ACCEPTED)
        self._announced = 0  # `_released` at the last PROGRESS

    @property
    def complete(self) -> bool:
        return self.watermark == self._window.length

    def assume_complete(self, hop: Hop, frames: int) -> None:
        """Catches up with a prediction: the whole stream has come, numbered from 0."""
        self.hop, self._pinned = hop, True
        self.watermark, self._last_id = self._window.length, frames - 1

    def check_hop(self, hop: Hop) -> None:
        if hop != self.hop and (self._pinned or hop.port != self.hop.port):
            raise FrameError("V22", "the frame did not arrive where its binding's frames do")

    def receive(self, parcel: Parcel, hop: Hop, now: float, outbox: Outbox) -> Cargo:
        """Checks DATA or RESULT whole, and then takes what the window allows. Returns its cargo."""
        window = self._window
        if isinstance(parcel, Train):
            train = parcel
            check_mtu(train.stride, window.mtu)
        else:
            train = read_train(parcel, window.mtu, window.kulisch_bits)
        cargo = train.cargo
        check_route(train.route, self.route)
        self.check_hop(hop)
        check_range(cargo, window.length)
        if cargo.count:
            values = read_values(cargo, window.kulisch_bits, self._formats)
            self.hop, self._pinned = hop, True
            self._admit(Piece(cargo.first, cargo.end, train.packet_id, cargo, values, now), outbox)
        return cargo

    def _admit(self, piece: Piece, outbox: Outbox) -> None:
        window, frames = self._window, piece.cargo.frames
        status = self._judge(piece, frames)
        settled = status == _ACCEPTED or piece.end <= self.watermark
        if frames > 1 and (window.answers_every_frame or not settled):
            for start, stop in ((0, frames // 2), (frames // 2, frames)):
                cargo = piece.cargo.cut(start, stop)
                values = piece.values[cargo.first - piece.first : cargo.end - piece.first]
                half = (cargo.first, cargo.end, piece.packet_id + start, cargo, values)
                self._admit(Piece(*half, piece.arrival), outbox)
            return
        urgent = status != _ACCEPTED or piece.first != self.watermark or bool(self._pending)
        if status == _ACCEPTED:
            self._store(piece, frames)
        else:
            self._drops[_REASONS[status]] += frames
        if status == _CONFLICT or not window.reliable:
            return
        # Of several refusals, the sender needs to hear of the first.
        if not (status == self._answer[1] == _RETRY and not self.deadline):
            self._answer = (piece.packet_id + frames - 1, status)
        if window.answers_every_frame:
            self._send_progress(outbox)
        elif urgent or (piece.cargo.last and not self.result_follows):
            self.deadline = 0
        else:
            self.deadline = min(self.deadline, piece.arrival + ANSWER_DELAY)

    def _judge(self, piece: Piece, frames: int) -> int:
        window, pending = self._window, self._pending
        if piece.first < self.watermark or (window.reliable and piece.packet_id <= self._last_id):
            seen = piece.end <= self.watermark and piece.packet_id + frames - 1 <= self._last_id
            return _DUPLICATE if seen else _OUT_OF_WINDOW
        if piece.end > self.watermark + window.span:
            return _OUT_OF_WINDOW
        at = bisect_left(pending, (piece.first + 1,)) if pending else 0
        for other in pending[max(at - 1, 0) : at + 1]:
            if other.first < piece.end and piece.first < other.end:
                return _overlap(other, piece)
            early, late = (other, piece) if other.first < piece.first else (piece, other)
            if window.reliable and early.packet_id + early.cargo.frames > late.packet_id:
                return _CONFLICT
        in_order = piece.first == self.watermark
        if not window.reliable:
            return (
                _ACCEPTED if in_order or self._pending_frames + frames <= window.frames else _RETRY
            )
        # One credit is kept for the frame that fills the first hole.
        return _ACCEPTED if frames + (not in_order) <= self._free_frames() else _RETRY

    def _store(self, piece: Piece, frames: int) -> None:
        pending = self._pending
        if piece.first != self.watermark:
            pending.insert(bisect_left(pending, (piece.first,)), piece)
            self._pending_frames += frames
            return
        while True:
            self.ready.append(piece)
            self._log.append(piece.cargo)
            self.watermark, self._last_id = piece.end, piece.packet_id + frames - 1
            if not pending or pending[0].first != self.watermark:
                return
            piece = pending.pop(0)
            frames = piece.cargo.frames
            self._pending_frames -= frames

    def _free_frames(self) -> int:
        return self._window.frames - (self._log.total - self._released) - self._pending_frames

    def take(self, first: int, end: int) -> Values:
        """The next values below the watermark; `first` is where the last call ended."""
        ready, parts = self.ready, []
        while ready and ready[0].first < end:
            piece = ready[0]
            whole = first <= piece.first and piece.end <= end
            start = max(first - piece.first, 0)
            parts.append(piece.values if whole else piece.values[start : end - piece.first])
            if piece.end > end:
                break
            ready.popleft()
        return concatenate(parts)

    def release(self, position: int) -> None:
        """Returns the credit of the frames that end at or before a position."""
        released = self._log.frames_below(position)
        if released <= self._released:
            return
        self._released = released
        self._log.forget_below(released)
        # Less is not worth a frame: the sender still has credit, or we hold plenty of its values.
        much = 4 * (released - self._announced) >= self._window.frames
        if much and self._window.reliable and not self.complete:
            self.deadline = 0

    def poll(self, now: float, outbox: Outbox) -> None:
        if now >= self.deadline:
            self._send_progress(outbox)

    def _send_progress(self, outbox: Outbox) -> None:
        holes, covered = [], self.watermark
        for piece in self._pending:
            if piece.first > covered:
                holes.append((covered, piece.first))
            covered = piece.end
        credit = self._window.credit(self._free_frames())
        packet_id, status = self._answer
        frame = progress_frame(
            self.route, packet_id, self.watermark, credit, status, self.complete, holes[:MOST_HOLES]
        )
        outbox.append((frame, self.hop))
        self.deadline, self._announced = NEVER, self._released
        if status != _ACCEPTED:  # a later credit update must not repeat a refusal
            self._answer = (max(self._last_id, 0), _DUPLICATE)


def _overlap(held: Piece, new: Piece) -> int:
    """The answer to one frame that shares elements with pending ones."""
    index = new.packet_id - held.packet_id
    if not 0 <= index < held.cargo.frames:
        return _REJECTED
    old = held.cargo.cut(index, index + 1)
    same = (old.first, old.count, old.format) == (new.first, new.cargo.count, new.cargo.format)
    same = same and old.wire_payload().data == new.cargo.wire_payload().data
    return _DUPLICATE if same else _CONFLICT
