"""The arithmetic of the N-body kernel: binary32 throughout, in the order of AMD's source.

Arrays run over source, axis and target, with the targets of all tiles innermost. Every view is made
once and every result written in place, since NumPy's overhead would otherwise rival the work.
"""

import contextvars
import functools
import threading
from collections.abc import Iterator

import numpy as np

from prism.aie.samples import Array

LANES = 8
SOFTENING_SQUARED = np.array(1000, np.float32)
_ONE = np.array(1, np.float64)
_BLOCK_PAIRS = 32 * 1280  # Pairs worked on at once, so that their planes stay in cache.
# NumPy copies a broadcast operand whose rows are shorter than its buffer, at three times the cost.
_UFUNC_BUFFER = 256


class Forces:
    """The pull on `positions` of whatever particles `batch` holds at the time of each call."""

    def __init__(self, positions: Array, batch: Array) -> None:
        sources, count = batch.reshape(4, -1, 1), positions.shape[1]
        step = min(count, max(LANES, _BLOCK_PAIRS // sources.shape[1]))
        memory = _scratch(6 * sources.shape[1] * step, threading.get_ident())
        self._context = contextvars.copy_context()  # NumPy keeps its settings there.
        self._context.run(np.setbufsize, _UFUNC_BUFFER)
        self._blocks = [
            (targets, _Block(positions[:, targets], sources, memory))
            for targets in (slice(start, start + step) for start in range(0, count, step))
        ]

    def terms(self) -> Iterator[tuple[slice, Array]]:
        """Each block of targets and its terms, which the next block overwrites."""
        for targets, block in self._blocks:
            self._context.run(block.compute_terms)
            yield targets, block.terms

    def add_to(self, velocity: Array) -> None:
        """Sums the terms as the kernel's lanes do, and adds each total to its velocity."""
        for targets, block in self._blocks:
            self._context.run(block.compute_terms)
            for total, addend in block.additions:
                total += addend
            own = velocity[:, targets]
            own += block.terms[0]


class _Block:
    def __init__(self, targets: Array, batch: Array, memory: Array) -> None:
        sources, count = batch.shape[1], targets.shape[1]
        self._targets = _aligned(targets.size).reshape(3, 1, count)
        self._targets[:, 0] = targets
        self._sources, self._masses = batch[:3], batch[3]
        planes = memory[: 6 * sources * count].reshape(6, sources, count)
        self.terms = planes[:3].reshape(sources, 3, count)
        d = self.terms.swapaxes(0, 1)
        wide = planes[4:].reshape(-1).view(np.float64).reshape(sources, count)
        self._planes = (d, *d, planes[3], planes[4], wide)
        # Lane n adds sources n, n + 8, ... Then h[n] = lane[n] + lane[n + 4], and the total is
        # (h0 + h2) + (h1 + h3). Each sum replaces its left side.
        lanes, *others = self.terms.reshape(-1, LANES, 3 * count)
        self.additions = [(lanes, other) for other in others]
        self.additions += [(lanes[:half], lanes[half : 2 * half]) for half in (4, 2, 1)]

    def compute_terms(self) -> None:
        d, dx, dy, dz, q, square, wide = self._planes
        np.subtract(self._sources, self._targets, d)
        # NumPy has wider vector code for `multiply` than for `square`.
        np.add(np.multiply(dx, dx, q), SOFTENING_SQUARED, q)
        np.add(q, np.multiply(dy, dy, square), q)
        np.add(q, np.multiply(dz, dz, square), q)
        np.multiply(q, np.multiply(q, q, square), q)
        wide[...] = q  # The inverse square root is rounded once, from binary64.
        q[...] = np.divide(_ONE, np.sqrt(wide, wide), wide)
        np.multiply(q, self._masses, q)
        np.multiply(d, q, d)


@functools.lru_cache(maxsize=4)
def _scratch(count: int, thread: int) -> Array:
    """Kept from step to step, to spare the page faults. Nothing in it outlives a block."""
    return _aligned(count)


def _aligned(count: int) -> Array:
    """Float32 storage on a cache line: vector loads that straddle two cost double."""
    memory: Array = np.empty(count + 16, np.float32)
    start: int = -memory.ctypes.data % 64 // 4
    return memory[start : start + count]
