"""Reduction trees on a row of PEs, and the cost model of Luczynski et al. that ranks them.

A tree is the list of each PE's parent; PE 0 is the root, and its entry is unused. All trees here
are pre-order trees: each subtree is a run of PEs with its root first.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from prism.errors import InputError
from prism.fabric.machine import Profile

MAX_ROW = 1024
_NO_TREE = 1 << 29

Energies = NDArray[np.int32]


def _two_phase_parent(pe: int, count: int) -> int:
    group = math.isqrt(count - 1) + 1
    return pe - 1 if pe % group else pe - group


_PARENT: dict[str, Callable[[int, int], int]] = {
    "star": lambda pe, count: 0,
    "chain": lambda pe, count: pe - 1,
    "tree": lambda pe, count: pe & (pe - 1),
    "two-phase": _two_phase_parent,
}
TREES = (*_PARENT, "auto")


class Tree(NamedTuple):
    parents: tuple[int, ...]
    # The cost model's cycles.
    cost: float


def make_tree(algorithm: str, count: int, words: int, profile: Profile) -> Tree:
    if algorithm == "auto":
        return _generate(count, words, profile)
    if algorithm not in _PARENT:
        raise InputError(f"there is no algorithm {algorithm!r}: choose {', '.join(TREES)}")
    parents = (0, *(_PARENT[algorithm](pe, count) for pe in range(1, count)))
    if count == 1:
        return Tree(parents, 0.0)
    energy = sum(pe - parent for pe, parent in enumerate(parents))
    fan_in = max(Counter(parents[1:]).values())
    return Tree(parents, float(_cost(count, words, profile, max(depths(parents)), fan_in, energy)))


def depths(parents: Sequence[int]) -> list[int]:
    found = [0]
    for parent in parents[1:]:
        found.append(found[parent] + 1)
    return found


def _cost(
    count: int, words: int, profile: Profile, depth: object, fan_in: int, energy: object
) -> NDArray[np.float64]:
    """max(C, E/N + h*L) + k*D, for one tree or for arrays of depths and energies a word."""
    links = count - 1
    energies = np.asarray(energy, np.float64)
    travel = words * energies / links + profile.hop_latency * links
    cost = np.maximum(words * fan_in, travel) + profile.stage_latency * np.asarray(depth)
    return np.where(energies < _NO_TREE, cost, np.inf)


def lower_bound(count: int, words: int, profile: Profile) -> float:
    """The least model cost of any pre-order tree, if a PE could receive without limit."""
    if count == 1:
        return 0.0
    return float(_cost(count, words, profile, np.arange(count), 0, _least_energies(count)).min())


@lru_cache(maxsize=8)
def _least_energies(count: int) -> Energies:
    """For each depth, the least energy of a tree of `count` PEs with any number of children."""
    energy = np.full((count + 1, count), _NO_TREE, np.int32)
    energy[1] = 0
    offsets = np.arange(count, dtype=np.int32)[:, None]
    for size in range(2, count + 1):
        # From a depth of size - 1, the chain is possible, and nothing beats it.
        splits = energy[1:size, 1:size] + energy[size - 1 : 0 : -1, : size - 1]
        splits += offsets[1:size]
        energy[size, 1:size] = splits.min(axis=0, initial=_NO_TREE)
        energy[size, size:] = size - 1
    return np.array(energy[count], np.int32)


@lru_cache(maxsize=256)
def _generate(count: int, words: int, profile: Profile) -> Tree:
    """The pre-order tree of least model cost."""
    if count == 1:
        return Tree((0,), 0.0)
    alone = np.full(count + 1, _NO_TREE, np.int32)
    alone[1] = 0
    # energy[d, c][n] is e(n, d, c). It is left out where it is `alone`, or cannot win.
    energy: dict[tuple[int, int], Energies] = {}
    best, best_depth, best_fan_in = math.inf, 0, 0
    for fan_in in range(1, count):
        hopes = _cost(count, words, profile, np.arange(count), fan_in, _least_energies(count))
        hopeful = (hopes < best).nonzero()[0]
        if not hopeful.size:
            break
        for depth in range(1, int(hopeful[-1]) + 1):
            if hopes[depth:].min() >= best:
                break
            rest, last = (energy.get(k, alone) for k in ((depth, fan_in - 1), (depth - 1, fan_in)))
            row = energy[depth, fan_in] = _attach(rest, last)
            cost = float(_cost(count, words, profile, depth, fan_in, row[count]))
            if cost < best:
                best, best_depth, best_fan_in = cost, depth, fan_in

    parents = [0] * count
    pending = [(0, count, best_depth, best_fan_in)]
    while pending:
        root, size, depth, fan_in = pending.pop()
        if size > 1:
            rest, last = (energy.get(k, alone) for k in ((depth, fan_in - 1), (depth - 1, fan_in)))
            split = int((rest[1:size] + last[size - 1 : 0 : -1] + np.arange(1, size)).argmin()) + 1
            parents[root + split] = root
            pending += [
                (root, split, depth, fan_in - 1),
                (root + split, size - split, depth - 1, fan_in),
            ]
    return Tree(tuple(parents), best)


def _attach(rest: Energies, last: Energies) -> Energies:
    """For each size n, the least rest[i] + i + last[n - i]: a last child's subtree, i PEs away."""
    reach = int((rest < _NO_TREE).nonzero()[0][-1])
    padded = np.concatenate([np.full(reach, _NO_TREE, np.int32), last[:-1]])
    # Row j of the windows holds last[n - i] for i = reach - j.
    windows = sliding_window_view(padded, len(last))
    starts = rest[reach:0:-1] + np.arange(reach, 0, -1, dtype=np.int32)
    energy: Energies = (windows + starts[:, None]).min(axis=0, initial=_NO_TREE)
    energy[1] = 0
    return energy
