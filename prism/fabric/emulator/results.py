"""What a run gives back, whether it finished or stalled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from prism.fabric.diagnostics import Diagnostic, RunError
from prism.fabric.emulator.grid import Grid
from prism.fabric.emulator.queues import Queues
from prism.fabric.emulator.stalls import Blocked, explain
from prism.fabric.machine import PE
from prism.fabric.wavelets import Ints, Word, unpack


class Reads(NamedTuple):
    cycle: int
    inboxes: Ints
    words: Ints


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
            found.setdefault(pe, {})[color] = unpack(words)
        return found

    @cached_property
    def arrivals(self) -> dict[PE, dict[str, list[int]]]:
        """The cycle of each read in `received`."""
        found: dict[PE, dict[str, list[int]]] = {}
        cycles = [np.full(len(reads.words), reads.cycle) for reads in self._reads]
        for pe, color, when in self._by_inbox(cycles):
            found.setdefault(pe, {})[color] = when.tolist()
        return found

    @property
    def last_read(self) -> int | None:
        """The last cycle in which any core read a wavelet."""
        return self._reads[-1].cycle if self._reads else None

    def _by_inbox(self, values: list[Ints]) -> Iterator[tuple[PE, str, Ints]]:
        if not values:
            return
        inboxes = np.concatenate([reads.inboxes for reads in self._reads])
        counts = np.bincount(inboxes)
        ends = counts.cumsum()
        # Narrow keys let the stable sort be a radix sort.
        order = inboxes.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")
        ordered, used = np.concatenate(values)[order], counts.nonzero()[0]
        places, colors = self._queues.place, self._queues.color
        for inbox in used[np.lexsort((colors[used], places[used]))].tolist():
            name = self._grid.layout.name(int(colors[inbox]))
            yield (
                self._grid.pe(places[inbox]),
                name,
                ordered[ends[inbox] - counts[inbox] : ends[inbox]],
            )


class StallError(RunError):
    """Work remains and nothing can move. `run` holds what happened until then."""

    def __init__(self, blocked: list[Blocked], run: Run) -> None:
        super().__init__()
        self.blocked = blocked
        self.run = run

    def __str__(self) -> str:
        return f"the fabric stalls in cycle {self.run.cycles}\n\n{explain(self.blocked)}"
