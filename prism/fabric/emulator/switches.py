"""Each color's rule, counters and teardown bit in each router, and what commands do to them."""

from typing import Any

import numpy as np

from prism.fabric.diagnostics import Diagnostic, RunError, Severity
from prism.fabric.emulator.events import Tracer
from prism.fabric.emulator.grid import Grid
from prism.fabric.emulator.queues import Column
from prism.fabric.machine import COLORS, MAX_POSITIONS, PORTS, port_bits
from prism.fabric.paint.rules import SWAPPED_PORTS, Rule, Stroke
from prism.fabric.wavelets import BITS, CONTROL, FLIP, Control, Opcode, first_command

# A color in teardown is CLOSING until the command has left the router and the core has been told.
CLOSED, CLOSING, OPEN = range(3)

# A color and a place: two integers, or two arrays.
Key = tuple[Any, Any]

_RESET_UNDER_STAR = "a reset goes to position 0, not to the *"
_PAST_THE_END = "an advance past the last position does nothing"
_NOT_POPPED = "the advance is not popped, so it moves every switch on its path"
_CURES = {
    _RESET_UNDER_STAR: "if it should return to the start, write that position first",
    _PAST_THE_END: "if it should wrap around, add ring",
    _NOT_POPPED: "if it is meant for this switch alone, add pop=adv",
}


class Switches:
    def __init__(self, grid: Grid, trace: Tracer | None) -> None:
        self._grid = grid
        self._trace = trace
        self.diagnostics: dict[object, Diagnostic] = {}
        self._surprises: set[object] = set()
        # What has changed since the routers last looked, and what the cores may now resume.
        self.inputs_moved: list[Key] = []
        self.outputs_moved: list[Key] = []
        self.swaps_changed = False
        self.torn_down: list[Key] = []

        layout = grid.layout
        self._strokes = list(layout.strokes)
        self._tabulate()
        self.stroke = np.zeros((COLORS, grid.size), np.int32)
        self.input, self.output, self.state = np.zeros((3, COLORS, grid.size), np.uint8)
        starts = np.array([stroke.rule.start for stroke in self._strokes], np.uint8)
        states = np.array([CLOSED if s.rule.tip else OPEN for s in self._strokes], np.uint8)
        for color in layout.painted:
            self.stroke[color] = np.pad(layout.grid[color], 1).ravel()
            self.input[color] = self.output[color] = starts.take(self.stroke[color])
            self.state[color] = states.take(self.stroke[color])
        self._rewrites: dict[Rule, int] = {}

    def _tabulate(self) -> None:
        rows = {rule: _row(rule) for rule in {stroke.rule for stroke in self._strokes}}
        table = np.array([rows[stroke.rule] for stroke in self._strokes], np.uint8)
        self._sources, self._destinations = table[:, :MAX_POSITIONS], table[:, MAX_POSITIONS:-1]
        self._swapped = table[:, -1]

    def rule(self, key: Key) -> Rule:
        return self._strokes[self.stroke[key]].rule

    def source(self, key: Key) -> Column:
        """One more than the number of the port that the color accepts from; 0 for none."""
        sources: Column = self._sources[self.stroke[key], self.input[key]] * (
            self.state[key] == OPEN
        )
        return sources

    def destinations(self, key: Key) -> Column:
        bits: Column = self._destinations[self.stroke[key], self.output[key]]
        return bits

    def swaps(self, key: Key, ports: Column) -> Column:
        swapped: Column = (self._swapped[self.stroke[key]] >> ports & 1) == 1
        return swapped

    def enter(self, key: Key, word: int, cycle: int) -> None:
        """A control wavelet or a flipped word joins the color's FIFO."""
        opcode = first_command(word).opcode if word & CONTROL else Opcode.NOP
        if word & FLIP:
            self._check_flip(key, opcode, cycle)
            self._move(key, "input", Opcode.ADVANCE, "flip", cycle)
        elif opcode == Opcode.TEARDOWN:
            self.state[key] = CLOSING
            self.inputs_moved.append(key)
            self._note(cycle, key, "teardown", "closes the input")
        elif opcode != Opcode.NOP:
            self._move(key, "input", opcode, opcode.name.lower(), cycle)

    def leave(self, key: Key, word: int, cycle: int) -> int:
        """A control wavelet leaves the color's FIFO. Returns the word that neighbors get."""
        opcode, rule = first_command(word).opcode, self.rule(key)
        pops = rule.pop == "all" or (
            (opcode == Opcode.ADVANCE or (opcode == Opcode.NOP and rule.pop == "advnop"))
            and bool(rule.pop)
            and (rule.ring or int(self.output[key]) < len(rule.positions) - 1)
        )
        if opcode == Opcode.TEARDOWN:
            self.state[key] = CLOSED
            self.torn_down.append(key)
            self._note(cycle, key, "teardown", "notifies the core")
        elif opcode != Opcode.NOP:
            self._move(key, "output", opcode, opcode.name.lower(), cycle, pops)
        if not pops:
            return word
        popped = Control(word & BITS).popped()
        if self._trace:
            self._note(cycle, key, "pop", f"leaves {popped}")
        return popped.word | CONTROL

    def _move(
        self, key: Key, side: str, opcode: Opcode, cause: str, cycle: int, pops: bool = True
    ) -> None:
        counters = self.input if side == "input" else self.output
        rule, before = self.rule(key), int(counters[key])
        after = counters[key] = rule.after_advance(before) if opcode == Opcode.ADVANCE else 0
        if after != before:
            (self.inputs_moved if side == "input" else self.outputs_moved).append(key)
        if not rule.switches:
            return
        surprise = ""
        if opcode == Opcode.RESET:
            surprise = _RESET_UNDER_STAR if rule.start else ""
        elif after == before and not rule.ring:
            surprise = _PAST_THE_END
        elif not pops and rule.positions[before].destinations.strip("C"):
            surprise = _NOT_POPPED
        if surprise and (case := (key[0], self.stroke[key], surprise)) not in self._surprises:
            self._surprises.add(case)
            self._keep(self.diagnostic("note", "Q13", surprise, _CURES[surprise], key, cycle))
        if self._trace:
            remark = f" (Q13: {surprise})" if surprise else ""
            self._note(cycle, key, side, f"{cause} {before}->{after}{remark}")

    def _check_flip(self, key: Key, opcode: Opcode, cycle: int) -> None:
        rule = self.rule(key)
        if opcode != Opcode.NOP:
            message = f"a flip rides on a control wavelet whose command 0 is {opcode.name.lower()}"
            cure = "flip on a data word or a nop, or let the command alone move the switch"
            raise RunError(self.diagnostic("error", "Q12", message, cure, key, cycle))
        if len({position.destinations for position in rule.positions}) > 1:
            message = (
                f"a flip moves only the input, but the positions of {rule} differ in destinations"
            )
            cure = "send an advance instead, which moves the input and the output"
            raise RunError(self.diagnostic("error", "Q10", message, cure, key, cycle))
        if rule.pop in ("adv", "advnop"):
            message = f"a flip under pop={rule.pop} is not supported: it leaves the counters apart"
            cure = "send an advance instead, or remove the pop mode"
            self._keep(self.diagnostic("warning", "Q11", message, cure, key, cycle))

    def _keep(self, diagnostic: Diagnostic) -> None:
        self.diagnostics.setdefault(diagnostic.identity, diagnostic)

    def resume(self, key: Key, rule: Rule | None, cycle: int) -> None:
        if rule is not None:
            if rule not in self._rewrites:
                self._rewrites[rule] = len(self._strokes)
                self._strokes.append(Stroke(rule))
                self._tabulate()
            self.swaps_changed |= rule.operator != self.rule(key).operator
            self.stroke[key] = self._rewrites[rule]
            self.input[key] = self.output[key] = rule.start
            self.outputs_moved.append(key)
        self.state[key] = OPEN
        self.inputs_moved.append(key)
        self._note(cycle, key, "resume", str(self.rule(key)))

    def diagnostic(
        self, severity: Severity, code: str, message: str, cure: str, key: Key, cycle: int
    ) -> Diagnostic:
        span, name = self._strokes[self.stroke[key]].span, self._grid.layout.name(int(key[0]))
        pe = self._grid.pe(key[1])
        return Diagnostic(severity, code, message, cure, span, name, pe, cycle=cycle)

    def _note(self, cycle: int, key: Key, action: str, detail: str) -> None:
        if self._trace:
            self._trace(cycle, key[1], key[0], action, None, detail)


def _row(rule: Rule) -> list[int]:
    spare = [0] * (MAX_POSITIONS - len(rule.positions))
    sources = [PORTS.index(p.source) + 1 if p.source else 0 for p in rule.positions]
    destinations = [port_bits(position.destinations) for position in rule.positions]
    return [*sources, *spare, *destinations, *spare, port_bits(SWAPPED_PORTS[rule.operator])]
