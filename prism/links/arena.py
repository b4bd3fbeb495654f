"""A process's own shared memory, handed out as arrays that return to it when they die."""

import fcntl
import mmap
import os
import weakref
from collections import defaultdict

import numpy as np

from prism.exact import Array

ARENA_BYTES = 1 << 30  # address space only: pages exist once they are written
_SMALLEST_BLOCK = 1 << 14


class Arena:
    def __init__(self) -> None:
        self.descriptor = os.memfd_create("prism", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.fchmod(self.descriptor, 0o600)
        os.ftruncate(self.descriptor, ARENA_BYTES)
        # A reader would get SIGBUS if the file could shrink under its mapping.
        fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
        self._memory = mmap.mmap(self.descriptor, ARENA_BYTES)
        self._address = np.frombuffer(self._memory, np.uint8).ctypes.data
        self._used = 0
        # The block freed last goes out first, while it is still in cache.
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._watches: dict[int, weakref.ref[Array]] = {}

    def allocate(self, size: int) -> Array | None:
        block = max(_SMALLEST_BLOCK, 1 << (size - 1).bit_length())
        free = self._free[block]
        if free:
            offset = free.pop()
        elif self._used + block <= ARENA_BYTES:
            offset, self._used = self._used, self._used + block
        else:
            return None
        array = np.frombuffer(self._memory, np.uint8, size, offset)
        # Every view of the array keeps it alive, so this fires after the last of them.
        self._watches[offset] = weakref.ref(array, lambda _: free.append(offset))
        return array

    def offset_of(self, array: Array) -> int | None:
        offset = int(array.ctypes.data - self._address)
        return offset if 0 <= offset < ARENA_BYTES else None

    def close(self) -> None:
        os.close(self.descriptor)
