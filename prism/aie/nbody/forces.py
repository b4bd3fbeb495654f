"""The arithmetic of the N-body kernel: binary32 throughout, in the order of AMD's source.

Arrays run over axis, source and target, with the targets of all tiles innermost. Every view is made
once and every result written in place, since NumPy's overhead would otherwise rival the work.
"""

import contextvars
import functools
import itertools
import math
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

    def sums(self) -> Iterator[tuple[slice, Array]]:
        """Each block of targets and its acceleration, which the next block overwrites."""
        for targets, block in self._blocks:
            self._context.run(block.compute_terms)
            for left, right, result in block.steps:
                np.add(left, right, result)
            yield targets, result


class _Block:
    def __init__(self, targets: Array, sources: Array, memory: Array) -> None:
        count = targets.shape[1]
        shape = (sources.shape[1], count)
        self._targets = _aligned(targets.size).reshape(3, 1, count)
        self._targets[:, 0] = targets
        self._sources, self._masses = sources[:3], sources[3]
        planes = memory[: 6 * math.prod(shape)].reshape(6, *shape)
        self.terms = planes[:3]
        self._planes = (*planes[:5], planes[4:].reshape(-1).view(np.float64).reshape(shape))
        # Lane n adds sources n, n + 8, ... Then h[n] = lane[n] + lane[n + 4], and the total is
        # (h0 + h2) + (h1 + h3). Each step is (left, right, result).
        first, *others = self.terms.reshape(3, -1, LANES * count).swapaxes(0, 1)
        lanes, spare = first, planes[3:].reshape(-1)
        if others:
            lanes, spare = spare[: first.size].reshape(first.shape), spare[first.size :]
        self.steps = list(zip([first, *[lanes] * len(others)], others, itertools.repeat(lanes)))
        while (half := lanes.shape[1] // 2) >= count:
            result, spare = spare[: 3 * half].reshape(3, half), spare[3 * half :]
            self.steps.append((lanes[:, :half], lanes[:, half:], result))
            lanes = result

    def compute_terms(self) -> None:
        dx, dy, dz, q, square, wide = self._planes
        np.subtract(self._sources, self._targets, self.terms)
        np.add(np.square(dx, q), SOFTENING_SQUARED, q)
        np.add(q, np.square(dy, square), q)
        np.add(q, np.square(dz, square), q)
        np.multiply(q, np.square(q, square), q)
        wide[...] = q  # The inverse square root is rounded once, from binary64.
        q[...] = np.divide(_ONE, np.sqrt(wide, wide), wide)
        np.multiply(q, self._masses, q)
        np.multiply(self.terms, q, self.terms)


@functools.lru_cache(maxsize=4)
def _scratch(count: int, thread: int) -> Array:
    """Kept from step to step, to spare the page faults. Nothing in it outlives a block."""
    return _aligned(count)


def _aligned(count: int) -> Array:
    """Float32 storage on a cache line: vector loads that straddle two cost double."""
    memory: Array = np.empty(count + 16, np.float32)
    start: int = -memory.ctypes.data % 64 // 4
    return memory[start : start + count]
