"""A process's own shared memory, handed out as arrays that return to it when they die."""

import ctypes
import fcntl
import mmap
import os
import weakref
from bisect import bisect_left

import numpy as np

from prism.exact import Array

ARENA_BYTES = 1 << 30  # address space only: pages exist once they are written
_PAGE = 4096
# A Python built for an old C library, as conda's is, lacks these and `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK = 1033, 1, 2


class Arena:
    def __init__(self) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor: int = libc.memfd_create(b"prism", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.fchmod(self.descriptor, 0o600)
        os.ftruncate(self.descriptor, ARENA_BYTES)
        # A reader would get SIGBUS if the file could shrink under its mapping.
        fcntl.fcntl(self.descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_SEAL)
        self._memory = mmap.mmap(self.descriptor, ARENA_BYTES)
        self._address = np.frombuffer(self._memory, np.uint8).ctypes.data
        # Taking the lowest gap that fits touches few pages, and those are still in cache.
        self._gaps = [(0, ARENA_BYTES)]  # starts and ends, in order
        self._freed: list[tuple[int, int]] = []  # an array may die at any moment, in any thread
        self._watches: dict[int, weakref.ref[Array]] = {}

    def allocate(self, size: int) -> Array | None:
        gaps, freed, block = self._gaps, self._freed, -(-max(size, 1) // _PAGE) * _PAGE
        while freed:
            self._reopen(*freed.pop())
        index = next((i for i, (start, end) in enumerate(gaps) if end - start >= block), None)
        if index is None:
            return None
        start, end = gaps[index]
        gaps[index : index + 1] = [(start + block, end)] * (start + block < end)
        array = np.frombuffer(self._memory, np.uint8, size, start)
        # Every view of the array keeps it alive, so this fires after the last of them.
        self._watches[start] = weakref.ref(array, lambda _: freed.append((start, start + block)))
        return array

    def _reopen(self, start: int, end: int) -> None:
        gaps = self._gaps
        del self._watches[start]
        low = high = bisect_left(gaps, (start,))
        if low and gaps[low - 1][1] == start:
            low, start = low - 1, gaps[low - 1][0]
        if high < len(gaps) and gaps[high][0] == end:
            high, end = high + 1, gaps[high][1]
        gaps[low:high] = [(start, end)]

    def hold(self, array: Array) -> tuple[Array, int] | None:
        """The bytes in this arena, copied in if need be, and their offset. None if it is full."""
        offset = int(array.ctypes.data - self._address)
        if 0 <= offset < ARENA_BYTES:
            return array, offset
        if (copy := self.allocate(len(array))) is None:
            return None
        copy[...] = array
        return self.hold(copy)

    def close(self) -> None:
        os.close(self.descriptor)
