"""A finished program: numbered colors, and one rule for each color on each PE."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from prism.errors import InputError
from prism.fabric.diagnostics import Diagnostic
from prism.fabric.machine import COLORS, PE, Profile
from prism.fabric.paint.colors import Color
from prism.fabric.paint.layers import Box, Layer
from prism.fabric.paint.regions import Code, Label
from prism.fabric.paint.rules import UNPAINTED, Rule, Stroke

ColorLike = Color | str | int


@dataclass(frozen=True, eq=False)
class Layout:
    """The mesh is `box`, the smallest rectangle around the program's PEs."""

    profile: Profile
    box: Box
    numbers: Mapping[Color, int]
    # Every name of each color, its main name first.
    names: Mapping[str, int]
    pairs: tuple[tuple[int, int], ...]
    # grid[color, row, column] is an index into `strokes`, whose first entry is no rule.
    grid: NDArray[np.int32]
    strokes: tuple[Stroke, ...]
    painted: tuple[int, ...]
    marks: Mapping[Code | Label, Layer]
    diagnostics: tuple[Diagnostic, ...] = ()

    def number(self, color: ColorLike) -> int:
        if isinstance(color, Color) and color in self.numbers:
            return self.numbers[color]
        if isinstance(color, str) and color in self.names:
            return self.names[color]
        if isinstance(color, int | np.integer) and 0 <= color < COLORS:
            return int(color)
        known = ", ".join(self.names) or "none"
        raise InputError(f"the layout has no color {str(color)!r}; its colors are: {known}")

    @cached_property
    def _main_names(self) -> dict[int, str]:
        return {number: name for name, number in reversed(list(self.names.items()))}

    @cached_property
    def rules(self) -> tuple[list[Rule], NDArray[np.intp]]:
        """The distinct rules, and each stroke's index among them. Index 0 is for no rule alone."""
        indices: dict[Rule, int] = {}
        found = [indices.setdefault(stroke.rule, len(indices) + 1) for stroke in self.strokes[1:]]
        return [UNPAINTED, *indices], np.array([0, *found])

    def name(self, number: int) -> str:
        return self._main_names.get(number, str(number))

    def rule(self, pe: PE, color: ColorLike) -> Rule | None:
        """The PE's rule for the color, with masks applied."""
        if not self.box.holds(pe):
            raise InputError(f"PE {pe} is outside the mesh, which is {self.extent}")
        index = self.grid[self.number(color), pe[1] - self.box.y, pe[0] - self.box.x]
        return self.strokes[index].rule if index else None

    @property
    def extent(self) -> str:
        x, y, width, height = self.box
        return f"({x}, {y}) to ({x + width - 1}, {y + height - 1})"

    def labelled(self, label: str) -> list[PE]:
        if Label(label) not in self.marks:
            raise InputError(f"no region of the layout has the name {label!r}")
        return self.marks[Label(label)].pes()

    def running(self, program: str) -> Iterable[tuple[PE, dict[str, Color | int]]]:
        """Each PE that `code` gave this program, with its bindings."""
        for mark, layer in self.marks.items():
            if isinstance(mark, Code) and mark.program == program:
                yield from ((pe, dict(mark.bindings)) for pe in layer.pes())


NO_STROKE = Stroke(UNPAINTED)
