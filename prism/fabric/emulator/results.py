"""What a run gives back, whether it finished or stalled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from prism.fabric.diagnostics import Diagnostic, RunError
from prism.fabric.emulator.grid import Grid
from prism.fabric.emulator.queues import Column, Queues
from prism.fabric.emulator.stalls import Blocked, explain
from prism.fabric.machine import PE
from prism.fabric.wavelets import Ints, Word, unpack


class Reads(NamedTuple):
    """What was read from these inboxes in some cycles on end, one inbox after another."""

    first_cycle: int
    inboxes: Ints
    words: Column
    cycles: int = 1

    def when(self) -> Ints:
        return np.arange(len(self.words)) % self.cycles + self.first_cycle


@dataclass(frozen=True, eq=False)
class Run:
    # From cycle 0 through the last in which anything moved.
    cycles: int
    # What each PE's program returned, if not None.
    results: Mapping[PE, Any]
    diagnostics: Sequence[Diagnostic]
    # link_load[row, column, port] counts the wavelets that a router sent through R, L, U and D.
    link_load: Ints = field(repr=False)
    _reads: Sequence[Reads] = field(repr=False)
    _grid: Grid = field(repr=False)
    _queues: Queues = field(repr=False)

    @property
    def hops(self) -> int:
        return int(self.link_load.sum())

    @property
    def links_used(self) -> int:
        return int(np.count_nonzero(self.link_load))

    @cached_property
    def received(self) -> dict[PE, dict[str, list[Word]]]:
        """Everything that each core or I/O port read, by color."""
        found: dict[PE, dict[str, list[Word]]] = {}
        for pe, color, words in self._by_inbox([reads.words for reads in self._reads]):
            found.setdefault(pe, {})[color] = unpack(words.astype(np.int64))
        return found

    @cached_property
    def arrivals(self) -> dict[PE, dict[str, list[int]]]:
        """The cycle of each read in `received`."""
        found: dict[PE, dict[str, list[int]]] = {}
        for pe, color, when in self._by_inbox([reads.when() for reads in self._reads]):
            found.setdefault(pe, {})[color] = when.tolist()
        return found

    @property
    def last_read(self) -> int | None:
        """The last cycle in which any core read a wavelet."""
        return self._reads[-1].first_cycle + self._reads[-1].cycles - 1 if self._reads else None

    def _by_inbox(self, values: list[Ints]) -> Iterator[tuple[PE, str, Ints]]:
        if not values:
            return
        # Narrow keys let the stable sort be a radix sort.
        narrow = np.min_scalar_type(self._queues.count)
        inboxes = np.concatenate([r.inboxes.astype(narrow).repeat(r.cycles) for r in self._reads])
        counts = np.bincount(inboxes)
        ordered, used = np.concatenate(values)[inboxes.argsort(kind="stable")], counts.nonzero()[0]
        places, colors, ends = self._queues.place[used], self._queues.color[used], counts.cumsum()
        table = np.stack([places, colors, (ends - counts)[used], ends[used]], axis=1)
        for place, color, start, end in table[np.lexsort((colors, places))].tolist():
            yield self._grid.pe(place), self._grid.layout.name(color), ordered[start:end]


class StallError(RunError):
    """Work remains and nothing can move. `run` holds what happened until then."""

    def __init__(self, blocked: list[Blocked], run: Run) -> None:
        super().__init__()
        self.blocked = blocked
        self.run = run

    def __str__(self) -> str:
        return f"the fabric stalls in cycle {self.run.cycles}\n\n{explain(self.blocked)}"
