"""Every queue of the mesh, as columns of one table. A queue is made when it is first needed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from prism.fabric.machine import COLORS, Profile
from prism.fabric.wavelets import PAYLOAD, READY_SHIFT, Ints

Column = NDArray[Any]

FIFO, OUTBOX, INBOX = range(3)
KINDS = 3
# Two queues that never change spare the hot path its special cases.
EMPTY, ENDLESS = 0, 1


class Table:
    """Rows of NumPy columns that grow by doubling. Only the first `count` rows are in use."""

    count = 0
    _capacity = 0

    def extend(self, rows: int) -> int:
        """Adds rows, and returns the first."""
        first, self.count = self.count, self.count + rows
        if self.count > self._capacity:
            self._capacity = max(64, 2 * self.count)
            for name, old in list(vars(self).items()):
                if isinstance(old, np.ndarray) and not name.startswith("_"):
                    new = np.zeros((self._capacity, *old.shape[1:]), old.dtype)
                    new[:first] = old[:first]
                    setattr(self, name, new)
        return first


def column(dtype: type, *shape: int) -> Column:
    return np.zeros((0, *shape), dtype)


class Queues(Table):
    def __init__(self, profile: Profile, places: int) -> None:
        self._profile = profile
        self._places = places
        # Untouched pages of a zeroed array take no memory.
        self._directory = np.zeros(KINDS * COLORS * places, np.int32)
        self._shift = (max(profile.router_queue, profile.core_queue) - 1).bit_length()
        self._mask = (1 << self._shift) - 1

        self.kind = column(np.uint8)
        self.color = column(np.uint8)
        self.place = column(np.int64)
        self.slots = column(np.int64, 1 << self._shift)
        self.popped = column(np.int64)
        self.size = column(np.uint8)
        self.depth = column(np.uint8)
        # Cycles from a wavelet's entry until it may leave.
        self.delay = column(np.int64)

        # The rest belongs to the routers: see there.
        self.routed = column(np.bool_)
        self.gate = column(np.uint8)
        self.arbiter = column(np.int64)
        self.linked = column(np.bool_)
        self.ports = column(np.int32)
        self.targets = column(np.int32, 1)
        self.counted = column(np.int64)

        self.extend(2)
        self.depth[:2] = 2
        self.size[ENDLESS] = 1

    def existing(self, kind: int, color: int, place: int) -> int:
        """The queue's number, or EMPTY."""
        return int(self._directory[(kind * COLORS + color) * self._places + place])

    def find(self, kinds: Column, colors: Column, places: Column) -> tuple[Column, Ints]:
        """The numbers of these queues, and of those among them that had to be made."""
        keys = (kinds * COLORS + colors) * self._places + places
        found = self._directory[keys]
        if found.all():
            return found, keys[:0]
        missing = np.sort(keys[found == EMPTY])
        missing = missing[np.append(True, missing[1:] != missing[:-1])]
        new = self._directory[missing] = np.arange(self.extend(len(missing)), self.count)
        planes, self.place[new] = np.divmod(missing, self._places)
        self.kind[new], self.color[new] = np.divmod(planes, COLORS)
        profile = self._profile
        self.depth[new] = np.where(planes < COLORS, profile.router_queue, profile.core_queue)
        self.delay[new] = profile.ramp_latency
        self.arbiter[new] = planes // COLORS * self._places + self.place[new]
        return self._directory[keys], new

    def heads(self, queues: Column) -> Ints:
        slots = self.popped.take(queues)
        slots &= self._mask
        slots += queues << self._shift
        return self.slots.take(slots)

    def pop(self, queues: Column) -> None:
        self.popped[queues] = self.popped.take(queues) + 1
        self.size[queues] = self.size.take(queues) - 1

    def push(self, queues: Column, words: Ints, cycle: int) -> None:
        sizes = self.size.take(queues)
        slots = self.popped.take(queues)
        slots += sizes
        slots &= self._mask
        slots += queues << self._shift
        stamped = self.delay.take(queues)
        stamped += cycle
        stamped <<= READY_SHIFT
        stamped |= words & PAYLOAD
        self.slots.reshape(-1)[slots] = stamped
        self.size[queues] = sizes + 1

    def _latest_slots(self, queues: Ints) -> Ints:
        oldest = self.popped[queues] + self.size[queues]
        slots: Ints = oldest[:, None] + np.arange(self._mask + 1) & self._mask
        return slots + (queues[:, None] << self._shift)

    def latest(self, queues: Ints) -> Ints:
        """A row of slots for each queue, which ends with the wavelets that it holds."""
        return self.slots.take(self._latest_slots(queues))

    def stream(self, queues: Ints, latest: Column, cycle: int, cycles: int) -> None:
        """Pops and pushes in each of some cycles, after which the queues hold `latest`."""
        self.popped[queues] += cycles
        ready = np.arange(-latest.shape[1], 0) + (cycle + cycles) + self.delay[queues, None]
        self.slots.reshape(-1)[self._latest_slots(queues)] = ready << READY_SHIFT | latest

    def occupied(self) -> Ints:
        """The queues that hold a wavelet."""
        return self.size[2 : self.count].nonzero()[0] + 2
