"""What a switch needs from whatever adds its numbers."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from prism.exact import Accumulator, Sum, Values


class Backend(Protocol):
    # The accumulators that the switch advertises. Only exact sums reach `add`.
    accumulators: tuple[Accumulator, ...]
    # The switch hands over about this many lanes at a time (never less than one frame's worth),
    # and serves its frames and timers in between. Aim for 20 ms of work or less.
    lanes_per_step: int

    def add(self, children: Sequence[Values]) -> Sum:
        """The exact sum of one run of lanes from each child, all of the same nonzero length.

        A child's values are a read-only array of a native type, or a `Kulisch` partial of any
        width. A `PrismError` fails the operation with that message.
        """

    def counters(self) -> Mapping[str, int]:
        """Totals since the start, for the run's summary and the metrics."""
