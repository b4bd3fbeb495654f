"""What stands between a switch and its link: counters, capture and faults.

Every frame has a switch at one end, so ranks and the manager need no tap. A frame between two
switches is captured and disturbed once, by its sender. Captures show frames as they were sent.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import count

from prism.links.faults import MOST_PEERS, NO_FAULTS, Faults, Injector
from prism.protocol.machine import NEVER, Hop, Outbox
from prism.wire.train import Parcel, macs_of

Recorder = Callable[[Sequence[Parcel]], None]
_MOST_DELAYED = 1 << 16


class Tap:
    def __init__(
        self, macs: Mapping[str, bytes], tapped: frozenset[bytes], seed: tuple[int, ...]
    ) -> None:
        """`macs` names the members, for partitions; `tapped` are the switches with a tap."""
        self.recorders: list[Recorder] = []
        self.injector: Injector | None = None
        # Frames and bytes, by the destination and source MAC as a frame has them.
        self.traffic: defaultdict[bytes, list[int]] = defaultdict(lambda: [0, 0])
        # What faults have done, by kind and by link. The totals outlast a change of faults.
        self.disturbed: Counter[str] = Counter()
        self.lost: Counter[tuple[bytes, bytes]] = Counter()
        self._macs, self._tapped, self._seed = macs, tapped, seed
        self._delayed: list[tuple[float, int, bool, Parcel, Hop]] = []
        self._order = count()

    @property
    def deadline(self) -> float:
        return self._delayed[0][0] if self._delayed else NEVER

    def set_faults(self, faults: Faults) -> None:
        self.injector = None if faults == NO_FAULTS else Injector(faults, self._macs, self._seed)
        if self.injector:
            self.injector.counts, self.injector.lost = self.disturbed, self.lost

    def carry(self, parcels: Outbox, inbound: bool, now: float) -> Outbox:
        """Those of the parcels, coming in or going out, that go on at once."""
        traffic = self.traffic
        for parcel, _ in parcels:
            if isinstance(parcel, bytes):
                macs, frames, size = parcel[:12], 1, len(parcel)
            else:
                macs, frames, size = (
                    b"".join(macs_of(parcel)),
                    parcel.cargo.frames,
                    parcel.wire_bytes,
                )
            if macs in traffic or len(traffic) < MOST_PEERS:
                totals = traffic[macs]
                totals[0] += frames
                totals[1] += size
        if not (self.injector or self.recorders):
            return parcels
        ours = [not inbound or macs_of(parcel)[1] not in self._tapped for parcel, _ in parcels]
        if captured := [parcel for (parcel, _), mine in zip(parcels, ours, strict=True) if mine]:
            for record in self.recorders:
                record(captured)
        passed: Outbox = []
        for (parcel, hop), mine in zip(parcels, ours, strict=True):
            parts = self.injector.apply(parcel, now) if self.injector and mine else [(0.0, parcel)]
            for delay, part in parts:
                if not delay:
                    passed.append((part, hop))
                elif len(self._delayed) < _MOST_DELAYED:
                    heapq.heappush(
                        self._delayed, (now + delay, next(self._order), inbound, part, hop)
                    )
        return passed

    def due(self, now: float) -> tuple[Outbox, Outbox]:
        """The delayed parcels whose time has come: those coming in, and those going out."""
        arrivals: Outbox = []
        departures: Outbox = []
        while self._delayed and self._delayed[0][0] <= now:
            _, _, inbound, parcel, hop = heapq.heappop(self._delayed)
            (arrivals if inbound else departures).append((parcel, hop))
        return arrivals, departures
