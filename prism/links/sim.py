"""Frames between members in one process, on a virtual clock."""

import heapq
from collections.abc import Callable
from dataclasses import replace
from itertools import count

from prism.protocol.machine import NEVER, Hop, Outbox
from prism.wire.train import Parcel, Train

LATENCY = 10e-6


class Network:
    """Events at one time run in the order in which they were scheduled, so a run is repeatable."""

    def __init__(self) -> None:
        self.now = 0.0
        self.receivers: dict[str | None, Callable[[Outbox], None]] = {}  # by address
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (max(time, self.now), next(self._order), action))

    def send(self, source: str, outbox: Outbox) -> None:
        batches: dict[str | None, Outbox] = {}
        for parcel, hop in outbox:
            batches.setdefault(hop.address, []).append((_as_sent(parcel), Hop(0, source)))

        def deliver() -> None:
            for address, arrivals in batches.items():
                if address in self.receivers:
                    self.receivers[address](arrivals)

        if batches:
            self.at(self.now + LATENCY, deliver)

    def run(self, until: Callable[[], bool] = lambda: False, latest: float = NEVER) -> bool:
        """Runs until a condition holds, and tells whether it did by the `latest` time."""
        while not until():
            if not self._events or self._events[0][0] > latest:
                self.now = self.now if latest == NEVER else max(self.now, latest)
                return False
            self.now, _, action = heapq.heappop(self._events)
            action()
        return True


def _as_sent(parcel: Parcel) -> Parcel:
    """A copy, as a wire would make: the sender may overwrite the values afterwards."""
    if not isinstance(parcel, Train):
        return parcel
    if parcel.cargo.frames == 1:
        return parcel.frame()
    return parcel._replace(cargo=replace(parcel.cargo, payload=parcel.cargo.payload.copy()))
