"""Colors, and the choice of their numbers."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from prism.errors import InputError
from prism.fabric.diagnostics import Diagnostic, Span
from prism.fabric.machine import COLORS, PE, Profile

_serials = itertools.count()


class Color:
    """A virtual channel. Colors that fix the same number are one color."""

    def __init__(self, name: str = "", number: int | None = None, span: Span | None = None) -> None:
        if number is not None and not 0 <= number < COLORS:
            raise InputError(f"colors are numbered 0 to {COLORS - 1}, not {number}")
        self.name = name
        self.number = number
        self.span = span
        self.serial = next(_serials)

    def __hash__(self) -> int:
        return COLORS + self.serial if self.number is None else self.number

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Color) and hash(self) == hash(other)

    def __str__(self) -> str:
        return self.name or ("color()" if self.number is None else f"color({self.number})")


@dataclass(frozen=True)
class Pair:
    first: Color
    second: Color
    span: Span | None = None


Place = tuple[Span | None, PE]


class Allocation:
    """Numbers for colors: fixed ones first, then pairs, then switching colors, then the rest.

    `painted`, `switching` and `swapping` give, for each such color, one rule that shows it.
    """

    def __init__(
        self,
        colors: Iterable[Color],
        pairs: Iterable[Pair],
        painted: Mapping[Color, Place],
        switching: Mapping[Color, Place],
        swapping: Mapping[Color, Place],
        profile: Profile,
    ) -> None:
        self.faults: list[Diagnostic] = []
        self._colors = sorted(dict.fromkeys(colors), key=lambda color: color.serial)
        self.numbers = {c: c.number for c in self._colors if c.number is not None}
        self.partners: dict[Color, Color] = {}
        self._places = {**painted, **switching}
        self._switching = switching
        self._can_switch = profile.switching_colors
        self._profile = profile
        self._pairs = [pair for pair in pairs if self._join(pair)]
        if len(self._colors) > COLORS:
            extra = self._colors[COLORS]
            message = f"the program has {len(self._colors)} colors, and the fabric has {COLORS}"
            self._fault("colors", extra, message, "let routes that never meet share a color")
            return
        self._number_pairs()
        self._number_singles()
        self._check_switching()
        self._check_swaps(swapping)

    def _fault(
        self, code: str, color: Color, message: str, cure: str, span: Span | None = None
    ) -> None:
        rule, pe = self._places.get(color, (None, None))
        where = span or color.span or rule
        self.faults.append(Diagnostic("error", code, message, cure, where, str(color), pe))

    def _join(self, pair: Pair) -> bool:
        a, b = pair.first, pair.second
        if self.partners.get(a) == b:
            return False
        taken = next((color for color in (a, b) if color in self.partners), None)
        if a == b or taken:
            message = (
                f"{taken} already has the partner {self.partners[taken]}"
                if taken
                else f"{a} cannot be its own partner"
            )
            self._fault("pair", taken or a, message, "put a color in one pair only", pair.span)
            return False
        self.partners |= {a: b, b: a}
        return True

    def _free(self) -> list[int]:
        return sorted(set(range(COLORS)) - set(self.numbers.values()))

    def _switches(self, color: Color) -> bool:
        return color in self._switching or self.partners.get(color) in self._switching

    def _number_pairs(self) -> None:
        fixed = [p for p in self._pairs if p.first in self.numbers or p.second in self.numbers]
        floating = [pair for pair in self._pairs if pair not in fixed]
        for pair in fixed:
            a, b = sorted((pair.first, pair.second), key=lambda color: color.number is None)
            wanted = self.numbers[a] ^ 1
            if b.number is None and wanted in self._free():
                self.numbers[b] = wanted
            elif b.number != wanted:
                cause = f"{b} is fixed at {b.number}" if b.number is not None else "that is taken"
                message = f"{a} is number {a.number}, so its partner must be {wanted}, but {cause}"
                cure = "partners' numbers differ only in bit 0: change a number, or write color()"
                self._fault("pair", b, message, cure, pair.span)
        for index, pair in enumerate(floating):
            free = self._free()
            evens = [number for number in free if number % 2 == 0 and number + 1 in free]
            fast = [number for number in evens if number in self._can_switch]
            if self._switches(pair.first):
                evens = fast or evens
            elif self._switching_is_scarce(floating[index:], len(fast)):
                evens.sort(key=lambda number: number in self._can_switch)
            if evens:
                self.numbers |= {pair.first: evens[0], pair.second: evens[0] + 1}
            else:
                message = "the fixed numbers leave no two free that differ only in bit 0"
                self._fault("pair", pair.first, message, "fix fewer numbers", pair.span)

    def _switching_is_scarce(self, pairs: list[Pair], free_pairs: int) -> bool:
        """Whether a pair that does not switch must leave the switching numbers to others."""
        needed = sum(self._switches(c) for c in self._colors if c not in self.numbers)
        pairs_needed = sum(self._switches(pair.first) for pair in pairs)
        free = len(self._can_switch.intersection(self._free()))
        return needed > free - 2 or pairs_needed >= free_pairs

    def _number_singles(self) -> None:
        waiting = [color for color in self._colors if color not in self.numbers]
        for color in sorted(waiting, key=lambda color: color not in self._switching):
            switches = color in self._switching
            self.numbers[color] = min(
                self._free(), key=lambda number: (number in self._can_switch) != switches
            )

    def _check_switching(self) -> None:
        numbers = ", ".join(map(str, sorted(self._can_switch)))
        for color, number in self.numbers.items():
            if color not in self._switching or number in self._can_switch:
                continue
            if color.number is None and self.partners.get(color, color).number is None:
                message = (
                    f"no switching number is left for {color}: {len(self._switching)} colors "
                    f"switch, and fixed numbers and pairs also draw on the {len(self._can_switch)}"
                )
                cure = "let switched routes that never meet share a color"
                self._fault("colors", color, message, cure, self._switching[color][0])
            else:
                message = (
                    f"{color} has a switch, but {number} cannot switch on {self._profile.name}"
                )
                cure = f"write color(), or fix one of {numbers}"
                self._fault("switch", color, message, cure, self._switching[color][0])

    def _check_swaps(self, swapping: Mapping[Color, Place]) -> None:
        fixed = {color.number: color for color in self._colors}
        for color, (span, pe) in swapping.items():
            if color in self.partners:
                continue
            if color.number is not None and color.number ^ 1 in fixed:
                self.partners[color] = fixed[color.number ^ 1]
                continue
            message = f"the rule swaps {color} with its partner, but it has none"
            cure = f"add colorpair(REGION {color} OTHER), or write > as the operator"
            self.faults.append(Diagnostic("error", "partner", message, cure, span, str(color), pe))
