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

    def refuse(self, arbiters: Column, turns: Column, ports: Column) -> Ints:
        """The indices of the requests that must wait for another cycle."""
        pointers = self._pointer.take(arbiters)
        ranks = turns - pointers  # wraps around, which puts the turns before the pointer last
        self._ports[arbiters] = 0
        np.add.at(self._ports, arbiters, ports)
        demand = self._ports.take(arbiters)
        if (demand == ports).all() and ports.all():
            self._pointer[arbiters] = turns + 1
            return arbiters[:0]
        self._pointer[arbiters] = pointers + self._least_of(arbiters, ranks) + 1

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
