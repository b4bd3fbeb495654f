"""Adds a switch's numbers on the emulated wafer mesh.

Each child gets a PE. A lane's value travels as one long two's complement integer, in 32-bit
wavelets from the lowest up, and the cores on the way to the root add them with carry. Two wavelets
of counts go first, for the values that no integer holds.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from prism.exact import Accumulator, Array, Kulisch, Sum, Values
from prism.fabric import Collective, Layout, Schedule

_ROW = 16  # more children than this fill further rows
_COUNT_WORDS = 2
_COUNT_BITS = 16  # a switch has at most 255 children, so no count carries into the next
_MOST_LANES = 8192
_WORDS_A_STEP = 3 << 18  # about 10 ms


class FabricBackend:
    accumulators: tuple[Accumulator, ...] = (Accumulator.KULISCH_FIXED,)
    lanes_per_step = _MOST_LANES

    def __init__(self, routes: Callable[[Layout], Layout] = lambda layout: layout) -> None:
        """`routes` may replace each generated layout, to try other routes."""
        self._routes = routes
        self._schedule = lru_cache(maxsize=256)(self._emulate)
        self._counters = dict.fromkeys(("cycles", "busy_link_cycles", "link_cycles"), 0)

    def _emulate(self, children: int, words: int) -> Schedule:
        width = children if children <= _ROW else math.isqrt(children - 1) + 1
        collective = Collective(width, -(-children // width), words)
        return Schedule(collective, self._routes(collective.layout))

    def add(self, children: Sequence[Values]) -> Sum:
        terms = [Kulisch.total([child]).normalized() for child in children]
        used = [term for term in terms if term.limbs.any()] or terms[:1]
        low = min(term.low for term in used)
        # The top limb is signed, and must have room for the sum of the children's.
        high = max(
            term.high + (int(np.abs(term.limbs[-1]).max()) * len(terms) >= 1 << 31) for term in used
        )
        schedule = self._schedule(len(terms), _COUNT_WORDS + high - low)
        lanes, (pes, words) = len(terms[0]), schedule.shape
        root = np.empty((words, lanes), np.uint32)
        # Many children or wide values mean shorter steps, so that the switch's timers still run.
        step = self.lanes_per_step = min(_WORDS_A_STEP // (pes * words) + 1, _MOST_LANES)
        for start in range(0, lanes, step):
            block = slice(start, min(start + step, lanes))
            memories = np.zeros((pes, words, block.stop - start), np.uint32)
            for memory, term in zip(memories, terms, strict=False):
                _load(memory, term[block], low)
            root[:, block] = schedule.run(memories)
        self._count(schedule, lanes)
        return Sum([_unload(root, low)])

    def _count(self, schedule: Schedule, lanes: int) -> None:
        cycles, run = schedule.outcome.cycles, schedule.outcome.run
        self._counters["cycles"] += lanes * cycles
        self._counters["busy_link_cycles"] += lanes * run.hops
        self._counters["link_cycles"] += lanes * cycles * run.links_used

    def counters(self) -> Mapping[str, int]:
        """Lanes take the mesh one after another. Only links on some route are counted."""
        return dict(self._counters)


def _load(memory: Array, term: Kulisch, low: int) -> None:
    """Writes a child's words into its PE. A PE with no child holds zeros, which stand for -0."""
    special = term.special
    memory[0] = special.view(np.uint32) != 0x8000_0000
    if not np.isfinite(special).all():
        memory[0] |= np.isnan(special).astype(np.uint32) << _COUNT_BITS
        memory[1] = (special == np.inf) | (special == -np.inf).astype(np.uint32) << _COUNT_BITS
    if term.limbs.any():
        first = _COUNT_WORDS + term.low - low
        end = first + len(term.limbs)
        memory[first:end] = term.limbs
        memory[end:] = term.limbs[-1] >> 63


def _unload(root: Array, low: int) -> Kulisch:
    limbs = root[_COUNT_WORDS:].astype(np.int64)
    limbs[-1] = root[-1].view(np.int32)
    nans, not_minus_zero = np.divmod(root[0], 1 << _COUNT_BITS)
    special = np.where(not_minus_zero, np.float32(0.0), np.float32(-0.0))
    minus, plus = np.divmod(root[1], 1 << _COUNT_BITS)
    special[plus != 0], special[minus != 0] = np.inf, -np.inf
    special[(nans != 0) | ((plus != 0) & (minus != 0))] = np.nan
    return Kulisch(limbs, low, special)


def create() -> FabricBackend:
    return FabricBackend()
