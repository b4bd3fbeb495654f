"""What the three state machines have in common, and all that a driver needs to know of them."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from typing import NamedTuple

from prism.errors import FrameError
from prism.wire.codes import Opcode
from prism.wire.convoy import is_mixed, read_together
from prism.wire.frames import read_prefix
from prism.wire.layout import KEY, PREFIX
from prism.wire.train import Parcel, Train, frame_count

NEVER = math.inf
_KEY_PLACE = slice(PREFIX.size - KEY.size, PREFIX.size)


class Hop(NamedTuple):
    """Where a frame came from or goes to: a port and, if the link needs one, a peer's address."""

    port: int = 0
    address: str | None = None


type Outbox = list[tuple[Parcel, Hop]]


class Machine(ABC):
    """A driver hands over what arrived, calls `poll`, sends what is in `outbox`, and comes back
    by `deadline` at the latest."""

    def __init__(self) -> None:
        self.outbox: Outbox = []
        self.deadline = NEVER
        self.drops: Counter[str] = Counter()  # frames that changed nothing, by rule or reason

    def read_ahead(self, arrivals: Outbox) -> None:
        """Reads the frames with several groups together, which only makes `receive` faster."""
        by_key: dict[bytes, dict[int, bytes]] = {}
        for index, (parcel, _) in enumerate(arrivals):
            if isinstance(parcel, bytes) and is_mixed(parcel):
                by_key.setdefault(parcel[_KEY_PLACE], {})[index] = parcel
        for key, frames in by_key.items():
            if bits := self._kulisch_bits(key):
                parcels = read_together(list(frames.values()), bits)
                for index, parcel in zip(frames, parcels, strict=True):
                    arrivals[index] = parcel, arrivals[index][1]

    def receive(self, parcel: Parcel, hop: Hop, now: float) -> None:
        try:
            if isinstance(parcel, Train):
                self._receive_stream(parcel.route.key, parcel, hop, now)
                return
            opcode, key = read_prefix(parcel)
            if opcode == Opcode.PROGRESS:
                self._receive_progress(key, parcel, hop, now)
            elif opcode == Opcode.CONTROL:
                self._receive_control(parcel, hop, now)
            else:
                self._receive_stream(key, parcel, hop, now)
        except FrameError as error:
            frames = frame_count(parcel)
            if isinstance(parcel, Train) and frames > 1 and error.rule in ("V20", "V25"):
                # These can be the fault of one frame, which must not cost its neighbours.
                self.receive(parcel.cut(0, frames // 2), hop, now)
                self.receive(parcel.cut(frames // 2, frames), hop, now)
            else:
                self.drops[error.rule] += frames

    @abstractmethod
    def poll(self, now: float) -> None:
        """Does the work that is due, and sets `deadline`."""

    def _kulisch_bits(self, key: bytes) -> int | None:
        return None

    def _receive_control(self, frame: bytes, hop: Hop, now: float) -> None:
        raise FrameError("V8", "CONTROL is not for this member")

    def _receive_progress(self, key: bytes, frame: bytes, hop: Hop, now: float) -> None:
        raise FrameError("V21", "this member has no streams")

    def _receive_stream(self, key: bytes, parcel: Parcel, hop: Hop, now: float) -> None:
        raise FrameError("V21", "this member has no streams")
