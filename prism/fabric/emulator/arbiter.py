"""Round-robin grants, for many routers, ramps or cores at once."""

import numpy as np

from prism.fabric.emulator.queues import Column
from prism.fabric.wavelets import Ints

# A request's ports are one bit each, this far apart, so that adding requests counts them by port.
PORT_SPACING = 5
MAX_REQUESTS = 2**PORT_SPACING - 1


class Arbiters:
    """Each arbiter scans its requests by turn from a rotating pointer. It grants one if all of its
    ports are still unused, and then moves the pointer just past the first that it granted."""

    def __init__(self, count: int) -> None:
        self._pointer = np.zeros(count, np.uint8)
        self._least = np.zeros(count, np.uint8)
        self._ports = np.zeros(count, np.int32)
        self._last: tuple[Column, Column] | None = None
        self._repeats = 0

    def repeat(self, times: int) -> None:
        """The last requests, which were all granted, are made again."""
        self._repeats += times

    def _rotate(self, arbiters: Column, turns: Column) -> Column:
        """Moves the pointers, and returns each request's rank in the scan."""
        pointers = self._pointer.take(arbiters)
        ranks: Column = turns - pointers  # wraps, which puts the turns before the pointer last
        self._pointer[arbiters] = pointers + self._least_of(arbiters, ranks) + 1
        return ranks

    def _catch_up(self, arbiters: Column, turns: Column) -> None:
        """In each repeat a pointer passed one request, so it went round them."""
        self._ports[arbiters] = 0
        np.add.at(self._ports, arbiters, np.int32(1))
        left = self._repeats % self._ports.take(arbiters).astype(np.int64)
        for done in range(int(left.max(initial=0))):
            self._rotate(arbiters[left > done], turns[left > done])

    def refuse(self, arbiters: Column, turns: Column, ports: Column) -> Ints:
        """The indices of the requests that must wait for another cycle."""
        if self._last and self._repeats:
            self._catch_up(*self._last)
        self._last, self._repeats = (arbiters, turns), 0
        self._ports[arbiters] = 0
        np.add.at(self._ports, arbiters, ports)
        demand = self._ports.take(arbiters)
        if (demand == ports).all() and ports.all():
            self._pointer[arbiters] = turns + 1
            self._last = None
            return arbiters[:0]
        ranks = self._rotate(arbiters, turns)

        demand &= ports * (MAX_REQUESTS - 1)
        rivals = (demand != 0).nonzero()[0]
        refused = [rivals[:0]]
        self._ports[arbiters[rivals]] = 0
        while rivals.size:
            among, rank = arbiters[rivals], ranks[rivals]
            first = rank == self._least_of(among, rank)
            self._ports[among[first]] |= ports[rivals[first]]
            clear = self._ports[among] & ports[rivals] == 0
            refused.append(rivals[~(first | clear)])
            rivals = rivals[clear]
        return np.concatenate(refused)

    def _least_of(self, arbiters: Column, ranks: Column) -> Column:
        self._least[arbiters] = 255
        np.minimum.at(self._least, arbiters, ranks)
        return self._least.take(arbiters)
