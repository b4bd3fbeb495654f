"""Correctly rounded sums of float64, which PRISM does not carry."""

import math
from fractions import Fraction

import numpy as np

from prism.exact import Array
from prism.exact.accumulator import two_sum
from prism.exact.environment import DefaultEnvironment

_BLOCK_LANES = 8192


def sum_rows(rows: Array, out: Array) -> None:
    """The exact sum of each column, rounded once, so the same for any order of the rows."""
    with DefaultEnvironment():
        for start in range(0, len(out), _BLOCK_LANES):
            block = slice(start, start + _BLOCK_LANES)
            out[block] = _sum_block(rows[:, block])


def _sum_block(rows: Array) -> Array:
    high, low = rows[0], np.zeros(rows.shape[1])
    is_unsure = np.isnan(high)
    for row in rows[1:]:
        high, error = two_sum(high, row)
        low, lost = two_sum(low, error)
        is_unsure |= lost != 0
    # Where nothing was lost, high + low is the exact sum, and adding them is the one rounding.
    total: Array = np.where(low == 0, high, high + low)
    if is_unsure.any():
        unsure = rows[:, is_unsure]
        sums = np.where(np.isfinite(unsure), 0, unsure).sum(axis=0)
        sums[np.isnan(sums)] = np.nan
        finite = sums == 0
        sums[finite] = [_sum_lane(terms) for terms in unsure[:, finite].T.tolist()]
        total[is_unsure] = sums
    return total


def _sum_lane(terms: list[float]) -> float:
    try:
        return math.fsum(terms)
    except OverflowError:  # perhaps only on the way, in this order
        exact = sum(map(Fraction, terms))
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
