"""The frames that one switch keeps for a live capture, until the manager fetches them."""

import base64
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from prism.errors import FrameError
from prism.links.tap import Tap
from prism.protocol.switch import Switch
from prism.wire import pcap
from prism.wire.codes import Opcode
from prism.wire.frames import read_prefix
from prism.wire.train import Parcel, Train

_MOST_BYTES = 64 << 20
_REPLY_BYTES = 1 << 20
_ENTRY_BYTES = 200  # what Python needs for an entry, besides its frames
_ABANDONED_SECONDS = 10.0


class Recording:
    """It has no gaps: when it is full, or nobody fetches it, it ends."""

    def __init__(self, switch: Switch, tap: Tap, raw: bool) -> None:
        """Unless `raw`, it passes over the operations that are under way."""
        self._tap = tap
        self._entries: deque[tuple[float, str, bool, bytes]] = deque()
        self._size = 0
        self._started = self._fetched = time.time()
        self._ended: float | None = None
        self._under_way = [
            key.hex() for key, each in switch.contexts.items() if each.reduction or each.express
        ]
        self._passed_over = set() if raw else set(self._under_way)
        self._only: set[str] | None = None
        tap.recorders.append(self._record)

    def fetch(self) -> dict[str, Any]:
        """Entries are a time, a key, whether it is not CONTROL, and pcap records. All those before
        `until` have now been fetched."""
        self._fetched, entries, goal = time.time(), [], self._size - _REPLY_BYTES
        while self._entries and self._size > goal:
            *facts, records = self._entries.popleft()
            self._size -= len(records) + _ENTRY_BYTES
            entries.append([*facts, base64.b64encode(records).decode()])
        return {
            "started": self._started,
            "under_way": self._under_way,
            "entries": entries,
            "until": self._entries[0][0] if self._entries else self._ended or self._fetched,
            "more": bool(self._entries),
            "is_behind": self._size > _MOST_BYTES // 4,
            "ended": bool(self._ended and not self._entries),
        }

    def keep_only(self, keys: Iterable[str]) -> None:
        self._only = only = set(keys)
        self._entries = deque(entry for entry in self._entries if entry[1] in only)
        self._size = sum(len(entry[3]) + _ENTRY_BYTES for entry in self._entries)

    def end(self) -> None:
        if not self._ended:
            self._ended = time.time()
            # A new list, since the tap may be walking the old one.
            self._tap.recorders = [each for each in self._tap.recorders if each != self._record]

    def _record(self, parcels: Sequence[Parcel]) -> None:
        now = time.time()
        if self._size > _MOST_BYTES or now > self._fetched + _ABANDONED_SECONDS:
            self.end()
            return
        for parcel in parcels:
            try:
                opcode, key = (
                    parcel.route[2:4] if isinstance(parcel, Train) else read_prefix(parcel)
                )
            except FrameError:
                opcode, key = Opcode.CONTROL, b""
            if key.hex() in self._passed_over or (self._only and key.hex() not in self._only):
                continue
            records = pcap.records([parcel], now)
            self._entries.append((now, key.hex(), opcode != Opcode.CONTROL, records))
            self._size += len(records) + _ENTRY_BYTES
