"""Judges FP32_ARRIVAL sums: each element must be what some order of its terms gives.

The order of the capture and some others explain nearly every right value. What is left goes
through all the orders at once, as the set of sums that each subset of the terms can reach.
"""

import numpy as np

from prism.capture.comparison import Expected
from prism.exact import arrival_sum
from prism.exact.formats import DTYPES, Array, Format
from prism.exact.kulisch import Kulisch, Values

MOST_SEARCHED_TERMS = 12
_FEW_TERMS = 4  # their orders are all searched sooner than sampled
_ROUNDS, _TRIES_IN_A_ROUND = 32, 16384
_SEARCH_CELLS = 1 << 16  # lanes times subsets, at a time
_ENOUGH_WRONG = 100


def judge(terms: Array, arrivals: Array, seen: Values, policy: int) -> tuple[Array, Array]:
    """The lanes that no order explains, and those that have too many orders to tell.

    `terms` is float32 and `arrivals` says when each came, both with one row a child.
    """
    count, lanes = len(terms), np.arange(terms.shape[1])
    lanes = lanes[_differs(terms, seen, policy)]
    if len(lanes):
        ordered = np.take_along_axis(terms[:, lanes], arrivals[:, lanes].argsort(axis=0), 0)
        lanes = lanes[_differs(ordered, seen[lanes], policy)]
    far = _out_of_reach(terms[:, lanes], seen[lanes], policy)
    found, lanes = lanes[far], lanes[~far]
    if count > _FEW_TERMS:
        lanes = _after_random_orders(terms, seen, policy, lanes)
    if count > MOST_SEARCHED_TERMS:
        return found, lanes
    step = _SEARCH_CELLS >> len(terms)
    for start in range(0, len(lanes), step):
        some = lanes[start : start + step]
        owners, sums = _reachable(terms[:, some])
        explained = owners[~Expected([sums], policy).differs(seen[some[owners]])]
        found = np.union1d(found, np.delete(some, explained))
        if len(found) >= _ENOUGH_WRONG:
            return found, lanes[start + step :]
    return found, lanes[:0]


def _differs(ordered: Array, seen: Values, policy: int) -> Array:
    return Expected([arrival_sum(list(ordered))], policy).differs(seen)


def _after_random_orders(terms: Array, seen: Values, policy: int, lanes: Array) -> Array:
    """The lanes that are still unexplained. The fewer are left, the more orders each gets."""
    generator, count = np.random.default_rng(0), len(terms)
    for _ in range(_ROUNDS if count <= MOST_SEARCHED_TERMS else 8 * _ROUNDS):
        if not len(lanes):
            break
        tries = max(1, min(_TRIES_IN_A_ROUND // len(lanes), 1024))
        orders = generator.permuted(np.tile(np.arange(count)[:, None], tries), axis=0)
        ordered = terms[:, lanes][orders].reshape(count, -1)
        wrong = _differs(ordered, seen[np.tile(lanes, tries)], policy)
        lanes = lanes[wrong.reshape(tries, -1).all(axis=0)]
    return lanes


def _reachable(terms: Array) -> tuple[Array, Array]:
    """Every sum that some order gives, each with its lane."""
    count, lanes = terms.shape
    reached = {1 << child: (np.arange(lanes), terms[child]) for child in range(count)}
    for subset in range(3, 1 << count):
        if subset in reached:
            continue
        steps = [(reached[subset ^ 1 << last], last) for last in range(count) if subset >> last & 1]
        owners = np.concatenate([owners for (owners, _), _ in steps])
        sums = np.concatenate([sums + terms[last, owners] for (owners, sums), last in steps])
        pairs = np.unique(owners << 32 | sums.view(np.uint32))
        reached[subset] = pairs >> 32, pairs.astype(np.uint32).view(np.float32)
    return reached[(1 << count) - 1]


def _out_of_reach(terms: Array, seen: Values, policy: int) -> Array:
    """Whether a value is further from the true sum than the roundings of any order can take it."""
    values = seen.to_odd_floats() if isinstance(seen, Kulisch) else seen.astype(np.float64)
    wide = terms.astype(np.float64)
    magnitude = np.abs(wide).sum(axis=0)
    slack = len(terms) * 2.0**-23 * magnitude
    bounds = [wide.sum(axis=0) - slack, wide.sum(axis=0) + slack]
    if policy in (Format.FP16, Format.BF16):
        bounds = [b.astype(np.float32).astype(DTYPES[policy]).astype(np.float64) for b in bounds]
    inside = (bounds[0] <= values) & (values <= bounds[1])
    return ~inside & (magnitude < 2.0**127)
