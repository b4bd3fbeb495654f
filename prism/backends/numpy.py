"""The default back end: the NumPy accumulator, on two cores where there are some to spare."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from prism.exact import Accumulator, Array, Sum, Values

_WORTH_SHARING = 1 << 19  # lanes; below this the threads mostly wait for the GIL
_CORES_TO_SHARE = 4  # with fewer, the ranks need the rest


class _SharedSum(Sum):
    """Has another thread round the second half of the lanes."""

    def __init__(self, terms: Sequence[Values], pool: ThreadPoolExecutor) -> None:
        super().__init__(terms)
        self._pool = pool

    def round(self, out: Array) -> Array:
        middle = self.lanes // 64 * 32
        second = self._pool.submit(Sum([t[middle:] for t in self.terms]).round, out[middle:])
        try:
            Sum([term[:middle] for term in self.terms]).round(out[:middle])
        finally:
            second.result()
        return out


class NumpyBackend:
    accumulators: tuple[Accumulator, ...] = (Accumulator.KULISCH_FIXED, Accumulator.FP32_ARRIVAL)
    lanes_per_step = 1 << 21

    def __init__(self, cores: int = 1) -> None:
        self._pool = ThreadPoolExecutor(1, "prism sum") if cores >= _CORES_TO_SHARE else None

    def add(self, children: Sequence[Values]) -> Sum:
        if self._pool and len(children[0]) >= _WORTH_SHARING:
            return _SharedSum(children, self._pool)
        return Sum(children)

    def counters(self) -> Mapping[str, int]:
        return {}


def create() -> NumpyBackend:
    return NumpyBackend(os.process_cpu_count() or 1)
