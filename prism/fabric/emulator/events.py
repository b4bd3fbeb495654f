"""The lines of a trace."""

from collections.abc import Callable
from typing import NamedTuple

from prism.fabric.emulator.grid import Grid
from prism.fabric.machine import PE
from prism.fabric.wavelets import Word, unpack_one


class Event(NamedTuple):
    cycle: int
    pe: PE
    color: str
    # write, ramp, route or read for a wavelet; input, output, pop, teardown or resume for a switch
    action: str
    word: Word | None
    detail: str

    def __str__(self) -> str:
        word = "" if self.word is None else f"{self.word} "
        place = f"{self.cycle:6} {self.pe!s:10} {self.color:8} {self.action:8}"
        return f"{place} {word}{self.detail}".rstrip()


class Tracer:
    def __init__(self, grid: Grid, listener: Callable[[Event], object]) -> None:
        self._grid = grid
        self._listener = listener

    def __call__(
        self, cycle: int, place: int, color: int, action: str, word: int | None, detail: str = ""
    ) -> None:
        name = self._grid.layout.name(int(color))
        unpacked = None if word is None else unpack_one(int(word))
        self._listener(Event(cycle, self._grid.pe(place), name, action, unpacked, detail))
