"""A running exact sum, for terms that come one at a time.

The sum is kept as float64 planes that add up to it. A term is added to the first plane, and the
rare rounding errors of that addition, which float64 holds exactly, to the next. Each plane is about
50 bits below the one before and all are multiples of 2**-149, so there are never more than a few.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from prism.errors import InputError
from prism.exact.accumulator import BLOCK_LANES, as_floats, two_sum, widen
from prism.exact.arrays import flat_term, is_tall, require_list
from prism.exact.environment import DefaultEnvironment
from prism.exact.formats import Array, Format, format_of
from prism.exact.kulisch import Kulisch

_MOST_BORROWED = 16  # a borrowed term may be a contiguous copy, and those must not pile up


class PartialSum:
    """The exact sum of any number of terms of one shape, in memory that does not grow with them."""

    def __init__(self) -> None:
        self.shape: tuple[int, ...] | None = None
        self.count = 0
        self.formats: set[Format] = set()
        self._loose: list[Array] = []
        self._planes: list[Array] = []

    @staticmethod
    def of(terms: Iterable[Any]) -> PartialSum:
        """The sum of terms that will not change while it is in use."""
        require_list(terms)
        total = PartialSum()
        if is_tall(terms):
            total.formats.add(format_of(terms.dtype, "term 0"))
            total.count, total.shape = len(terms), terms.shape[1:]
            addends = as_floats(Kulisch.of_rows(terms.reshape(total.count, -1)).normalized())
            assert addends is not None  # no sum of native terms is beyond float64
            total._loose = addends
            return total
        # A generator may hand over the same buffer again.
        may_borrow = isinstance(terms, Sequence | np.ndarray)
        for term in terms:
            total.add(term, keep=_MOST_BORROWED * may_borrow)
        return total

    @property
    def terms(self) -> list[Array]:
        """Flat arrays with this sum. A single term is still in its own format."""
        return [*self._planes, *self._loose]

    def add(self, array: Any, *, keep: int = 0) -> None:
        """Takes the array's values as they are now.

        If the caller will not change its arrays, up to `keep` may be kept as they are, which is
        faster.
        """
        term, shape = flat_term(array, f"term {self.count}")
        if self.shape not in (None, shape):
            raise InputError(f"term {self.count} has shape {shape}, but term 0 has {self.shape}")
        self.shape, self.count = shape, self.count + 1
        self.formats.add(format_of(term.dtype))
        self._loose.append(term if keep or self.count > 1 else term.copy())
        if self.count > 1 and len(self._loose) > keep:
            with DefaultEnvironment():
                self._fold()

    def _fold(self) -> None:
        loose, self._loose = self._loose, []
        lanes, is_first = len(loose[0]), not self._planes
        if is_first:
            self._planes.append(np.empty(lanes))
        scratch = np.empty((3, min(lanes, BLOCK_LANES)))
        words = np.empty(scratch.shape[1], np.int32)
        for start in range(0, lanes, BLOCK_LANES):
            block = slice(start, start + BLOCK_LANES)
            top = self._planes[0][block]
            wide, total, back = scratch[:, : len(top)]
            if is_first:
                widen(loose[0][block], top, words[: len(top)])
            for term in loose[is_first:]:
                widen(term[block], wide, words[: len(top)])
                np.add(top, wide, total)
                # Taking the larger operand back is exact, so it gives the other only if all was.
                rounded = np.subtract(total, top, back) != wide
                rounded |= np.subtract(total, wide, back) != top
                if len(some := rounded.nonzero()[0]):
                    self._carry(some + start, two_sum(top[some], wide[some])[1])
                top[...] = total

    def _carry(self, lanes: Array, errors: Array, level: int = 1) -> None:
        real = np.abs(errors) > 0  # beside an infinity the error is NaN, and means nothing
        if not real.any():
            return
        if level == len(self._planes):
            self._planes.append(np.full(len(self._planes[0]), -0.0))
        plane, lanes = self._planes[level], lanes[real]
        plane[lanes], errors = two_sum(plane[lanes], errors[real])
        self._carry(lanes, errors, level + 1)
