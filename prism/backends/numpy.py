"""The default back end: the NumPy accumulator, directly."""

from collections.abc import Mapping, Sequence

from prism.exact import Accumulator, Sum, Values


class NumpyBackend:
    accumulators: tuple[Accumulator, ...] = (Accumulator.KULISCH_FIXED, Accumulator.FP32_ARRIVAL)
    lanes_per_step = 1 << 21

    def add(self, children: Sequence[Values]) -> Sum:
        return Sum(children)

    def counters(self) -> Mapping[str, int]:
        return {}


def create() -> NumpyBackend:
    return NumpyBackend()
