"""Which of the values in a stream are not those that a sum calls for."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from prism.errors import NotRepresentableError
from prism.exact import Sum
from prism.exact.formats import DTYPES, Array, Format
from prism.exact.kulisch import LIMB_BITS, Kulisch, Values
from prism.exact.rounding import bits_of, holders

ROUNDED = (Format.FP16, Format.BF16, Format.FP32)


class Expected:
    """The exact sum of some terms under a policy. Use it inside `DefaultEnvironment`."""

    def __init__(self, terms: Sequence[Values], policy: int) -> None:
        self._sum, self._policy = Sum(terms), policy

    def differs(self, seen: Values) -> Array:
        """For each lane, whether the value is wrong. Unrounded sums may be in any format."""
        if isinstance(seen, Kulisch):
            return _unequal(self._exact, seen)
        if self._policy in ROUNDED and seen.dtype == DTYPES[self._policy]:
            return bits_of(seen) != bits_of(self._rounded)
        # Rounded to odd, a float64 equals a native value only if the exact sum does.
        floats = self._floats + 0.0 if self._policy == Format.INT8 else self._floats
        return _unlike(floats, seen.astype(np.float64))

    def element(self, lane: int, format: int, kulisch_bits: int) -> tuple[int, Array]:
        """One lane's format and bytes: the given format, if that can hold it."""
        one = Sum([term[lane : lane + 1] for term in self._sum.terms])
        if format in DTYPES:
            holds = holders(one.to_odd_floats())[0] >> list(DTYPES).index(format) & 1
            if holds or format == self._policy != Format.INT8:
                return format, one.round(np.empty(1, DTYPES[format])).view(np.uint8)
        exact = Kulisch.total(one.terms)
        try:
            return Format.KULISCH, exact.to_elements(kulisch_bits)[0]
        except NotRepresentableError:
            return Format.KULISCH, exact.to_elements(LIMB_BITS * (exact.high + 2))[0]

    @cached_property
    def _rounded(self) -> Array:
        return self._sum.round(np.empty(self._sum.lanes, DTYPES[self._policy]))

    @cached_property
    def _floats(self) -> Array:
        return self._sum.to_odd_floats()

    @cached_property
    def _exact(self) -> Kulisch:
        return Kulisch.total(self._sum.terms)


def changed(before: Values, after: Values) -> Array:
    """For each lane, whether a value that should have been passed on is another."""
    if isinstance(before, Kulisch) or isinstance(after, Kulisch) or before.dtype != after.dtype:
        return Expected([before], Format.AUTO).differs(after)
    return bits_of(before) != bits_of(after)


def _unlike(ours: Array, theirs: Array) -> Array:
    unlike: Array = (bits_of(ours) != bits_of(theirs)) & ~(np.isnan(ours) & np.isnan(theirs))
    return unlike


def _unequal(ours: Kulisch, theirs: Kulisch) -> Array:
    difference = Kulisch.total([ours, Kulisch(-theirs.limbs, theirs.low, theirs.special)])
    apart = difference.normalized().limbs.any(axis=0) & np.isfinite(ours.special)
    return apart | _unlike(ours.special, theirs.special)
