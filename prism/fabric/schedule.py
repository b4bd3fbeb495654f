"""A reduce that is emulated once and then carries any number of lanes.

No route, switch or core program looks at the value of a data wavelet. So one run, in which every
word is a label and each addition makes a new label, shows which words meet at which core in which
cycle. Repeating those additions on arrays gives what the same run would give for each lane.
"""

import numpy as np
from numpy.typing import NDArray

from prism.errors import InputError
from prism.fabric.collectives import Collective
from prism.fabric.emulator.cores import add_words
from prism.fabric.paint.layout import Layout
from prism.fabric.wavelets import Ints


class Schedule:
    """The additions of a reduce in which each PE holds one long integer, lowest word first."""

    def __init__(self, collective: Collective, layout: Layout | None = None) -> None:
        if collective.operation != "reduce":
            raise InputError("only a reduce has a schedule")
        self.shape = collective.width * collective.height, collective.words
        # Label 0 is the absent carry. A sum's label also stands for the carry out of it.
        self._inputs = self._labels = self.shape[0] * self.shape[1] + 1
        self._cycles: list[tuple[Ints, Ints, Ints, slice]] = []
        labels = np.arange(1, self._inputs).reshape(self.shape)
        self.outcome = collective.run(labels, carry=True, layout=layout, adder=self._record)

    def _record(self, first: Ints, second: Ints, carry: Ints) -> tuple[Ints, Ints]:
        start, self._labels = self._labels, self._labels + len(first)
        self._cycles.append((first, second, carry, slice(start, self._labels)))
        sums = np.arange(start, self._labels)
        return sums, sums

    def run(self, words: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """From `words[pe, word, lane]`, the `[word, lane]` that the root ends with."""
        if words.shape[:-1] != self.shape:
            raise InputError(f"expected words of shape {(*self.shape, 'lanes')}, not {words.shape}")
        lanes = words.shape[-1]
        values = np.empty((self._labels, lanes), np.uint32)
        carries = np.empty((self._labels, lanes), np.uint8)
        values[1 : self._inputs], carries[0] = words.reshape(self._inputs - 1, lanes), 0
        for first, second, carry, sums in self._cycles:
            operands = values[first].astype(np.int64), values[second], carries[carry]
            values[sums], carries[sums] = add_words(*operands)  # type: ignore[arg-type]
        return values[self.outcome.words]
