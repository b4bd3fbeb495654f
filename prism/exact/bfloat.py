"""A short cut for bfloat16 terms with a bfloat16 result: two lanes a word, summed in float32."""

from collections.abc import Sequence

import numpy as np

from prism.exact import environment
from prism.exact.formats import Array
from prism.exact.rounding import round_to_upper_half

_HALF, _UPPER_HALF = np.array(16, np.uint32), np.array(0xFFFF_0000, np.uint32)


def sum_pairs(terms: Sequence[Array], out: Array, planes: Sequence[Array]) -> Array:
    """Sums an even number of lanes into `out`, and gives those that float32 did not settle.

    `planes` are three float32 arrays of that length, which hold even lanes and then odd ones.
    """
    upper, minus_lower, wide = planes
    pairs = len(out) // 2
    even, odd = upper.view(np.uint32).reshape(2, pairs)
    targets: Sequence[Array] = even, odd
    environment.start_rounding_up()
    for index, term in enumerate(terms):
        words = term.view(np.uint32)
        np.left_shift(words, _HALF, targets[0])
        np.bitwise_and(words, _UPPER_HALF, targets[1])
        if index:
            np.add(upper, wide, upper)
            np.subtract(minus_lower, wide, minus_lower)
        else:
            np.negative(upper, minus_lower)
            targets = tuple(wide.view(np.uint32).reshape(2, pairs))
    environment.stop_rounding_up()
    # The gap between the bounds is NaN for infinities and NaNs, so they are left over too.
    [unsettled] = (np.add(upper, minus_lower, wide) != 0).nonzero()
    round_to_upper_half(upper.view(np.uint32), wide.view(np.uint32))
    np.right_shift(even, _HALF, even)
    np.bitwise_and(odd, _UPPER_HALF, odd)
    np.bitwise_or(even, odd, out.view(np.uint32))
    is_odd, pair = np.divmod(unsettled, pairs)
    return np.asarray(2 * pair + is_odd)
