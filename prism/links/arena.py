"""A process's own shared memory, handed out as arrays that return to it when they die."""

import ctypes
import fcntl
import mmap
import os
import weakref
from collections import defaultdict

import numpy as np

from prism.exact import Array

ARENA_BYTES = 1 << 30  # address space only: pages exist once they are written
_SMALLEST_BLOCK = 1 << 14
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
