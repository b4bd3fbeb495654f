"""Moves wavelets from queue to queue: up the on-ramps, through the routers and into the inboxes.

Every `routed` queue with a ready head makes one request to its `arbiter`, for its `ports`. An
outbox asks for its on-ramp, and the inbox of a core that has no program asks for the core's one
read. `targets` lists the queues that get a copy, each with the value that its `gate` must have.
The list is worked out when first needed, and again after the switch moves.
"""

from typing import NamedTuple

import numpy as np

from prism.fabric.diagnostics import RunError
from prism.fabric.emulator.arbiter import PORT_SPACING, Arbiters
from prism.fabric.emulator.events import Tracer
from prism.fabric.emulator.grid import CORE, Grid
from prism.fabric.emulator.queues import EMPTY, FIFO, INBOX, KINDS, OUTBOX, Column, Queues
from prism.fabric.emulator.switches import Key, Switches
from prism.fabric.machine import OPPOSITE, PORTS
from prism.fabric.wavelets import CONTROL, FLIP, READY_SHIFT, Ints, first_command

# A FIFO's gate is 0 when closed, or one more than the number of its source port.
CORE_GATE = 6
GATE_BITS = 3
GATE_MASK = (1 << GATE_BITS) - 1

_PORT_NUMBERS = np.arange(len(PORTS), dtype=np.uint8)
_OPPOSITE = np.array([PORTS.index(OPPOSITE[port]) for port in PORTS])
_SPACED = (1 << PORT_SPACING * _PORT_NUMBERS.astype(np.int32)).astype(np.int32)
_OFF_RAMP = _SPACED[CORE]


class Moves(NamedTuple):
    """Queues whose heads move. Copy i of a head goes from `queues[senders[i]]` to `targets[i]`."""

    queues: Ints
    words: Ints
    ports: Column
    senders: Ints
    targets: Ints

    def without(self, refused: Ints) -> Moves:
        if not refused.size:
            return self
        going = np.ones(len(self.queues), bool)
        going[refused] = False
        kept = going.nonzero()[0]
        copies = going.take(self.senders).nonzero()[0]
        renumbered = np.empty_like(self.queues)
        renumbered[kept] = np.arange(len(kept))
        return Moves(
            self.queues.take(kept),
            self.words.take(kept),
            self.ports.take(kept),
            renumbered.take(self.senders.take(copies)),
            self.targets.take(copies),
        )


class Routers:
    def __init__(self, grid: Grid, switches: Switches, trace: Tracer | None) -> None:
        self._grid = grid
        self._switches = switches
        self._trace = trace
        self._arbiters = Arbiters(KINDS * grid.size)
        self._link_load = np.zeros((grid.size, CORE), np.int64)
        # While streams flow, the same queues make the same requests cycle after cycle.
        self._steady: tuple[Moves, Column] | None = None
        self._all_granted: Ints | None = None
        self.queues = Queues(grid.layout.profile, grid.size)
        # The places whose cores read only what their programs ask for.
        self.programmed = np.zeros(grid.size, bool)

    def find(self, kinds: Column, colors: Column, places: Column) -> Column:
        queues = self.queues
        found, new = queues.find(kinds, colors, places)
        if new.size:
            kind, place = queues.kind[new], queues.place[new]
            queues.routed[new] = (kind != INBOX) | ~self.programmed[place]
            queues.gate[new] = CORE_GATE + self._grid.outside[place]
            self._open(new[kind == FIFO])
        return found

    def _open(self, fifos: Column) -> None:
        queues = self.queues
        gates = self._switches.source((queues.color[fifos], queues.place[fifos]))
        queues.gate[fifos] = gates
        queues.delay[fifos] = np.where(gates == CORE + 1, 1, self._grid.layout.profile.hop_latency)

    def _fifos(self, keys: list[Key]) -> Ints:
        found = [self.queues.existing(FIFO, color, place) for color, place in keys]
        keys.clear()
        return np.array([queue for queue in found if queue != EMPTY], np.int64)

    def _follow_switches(self) -> None:
        switches = self._switches
        if switches.inputs_moved:
            self._open(self._fifos(switches.inputs_moved))
        if switches.outputs_moved:
            self._steady = None
            self.queues.linked[self._fifos(switches.outputs_moved)] = False
        if switches.swaps_changed:
            self.queues.linked[:] = switches.swaps_changed = False

    def _link(self, stale: Ints, cycle: int) -> None:
        queues, grid, switches = self.queues, self._grid, self._switches
        self._count_load(stale)
        kind, place = queues.kind[stale], queues.place[stale]
        color = queues.color[stale].astype(np.int64)
        exits = np.where(kind == FIFO, switches.destinations((color, place)), 0)
        exits = np.where(kind == OUTBOX, 1 << grid.ramp[place], exits)
        leaving = exits[:, None] >> _PORT_NUMBERS & 1
        queues.ports[stale] = np.where(kind == FIFO, leaving @ _SPACED, _OFF_RAMP)

        rows, out = leaving.nonzero()
        color, there, arrival = color[rows], place[rows] + grid.step[out], _OPPOSITE[out]
        outside = grid.outside[there]
        if outside.any():
            for lost in (outside & (grid.ramp[there] == CORE)).nonzero()[0]:
                message = f"a wavelet leaves the mesh through {PORTS[out[lost]]}"
                cure = f"mask that exit, or attach an I/O port at {grid.pe(there[lost])}"
                key = color[lost], place[rows[lost]]
                raise RunError(switches.diagnostic("error", "edge", message, cure, key, cycle))
        to_inbox = outside | ((out == CORE) & (kind[rows] == FIFO))
        by_partner = switches.swaps((color ^ 1, there), arrival) & ~to_inbox
        by_own = ~switches.swaps((color, there), arrival) | to_inbox
        # A wavelet that no color reads waits at the gate of EMPTY, which never opens.
        copies, swapped = np.stack([by_own | ~by_partner, by_partner], axis=1).nonzero()
        targets = self.find(
            np.where(to_inbox, INBOX, FIFO)[copies], color[copies] ^ swapped, there[copies]
        )
        targets[~(by_own | by_partner)[copies]] = EMPTY
        gates = np.where(to_inbox, CORE_GATE + outside, arrival + 1)[copies]

        rows = rows[copies]
        columns = np.arange(len(rows)) - rows.searchsorted(rows)
        spare = int(columns.max(initial=0)) + 1 - queues.targets.shape[1]
        if spare > 0:
            queues.targets = np.pad(queues.targets, ((0, 0), (0, spare)))
        queues.targets[stale] = 0
        queues.targets[stale[rows], columns] = targets << GATE_BITS | gates
        queues.linked[stale] = True

    def _count_load(self, among: Ints) -> None:
        """Credits the links with what these queues have sent since they were last counted."""
        queues = self.queues
        sent = queues.popped[among] - queues.counted[among]
        if sent.any():
            queues.counted[among] = queues.popped[among]
            rows, ports = (queues.ports[among][:, None] & _SPACED[:CORE]).nonzero()
            np.add.at(self._link_load, (queues.place[among[rows]], ports), sent[rows])

    def link_load(self) -> Ints:
        """Wavelets sent so far, by row, column and port."""
        self._count_load(np.arange(2, self.queues.count))
        return self._link_load.reshape(*self._grid.shape, CORE)[1:-1, 1:-1]

    def requests(self, cycle: int) -> tuple[Moves, Column]:
        """What the ready heads ask for, and the gate that each copy needs."""
        self._follow_switches()
        queues = self.queues
        count = queues.count
        asking = ((queues.size[:count] != 0) & queues.routed[:count]).nonzero()[0]
        words = queues.heads(asking)
        ready = words < (cycle + 1) << READY_SHIFT
        if not ready.all():
            kept = ready.nonzero()[0]
            asking, words = asking.take(kept), words.take(kept)
        has_control = bool(np.bitwise_or.reduce(words) & CONTROL)
        if self._steady and not has_control and np.array_equal(asking, self._steady[0].queues):
            return self._steady[0]._replace(words=words), self._steady[1]
        requests = self._expand(asking, words, has_control, cycle)
        self._steady = None if has_control else requests
        return requests

    def _expand(
        self, asking: Ints, words: Ints, has_control: bool, cycle: int
    ) -> tuple[Moves, Column]:
        queues = self.queues
        linked = queues.linked.take(asking)
        if not linked.all():
            self._link(asking[~linked], cycle)
        ports, table = queues.ports.take(asking), queues.targets.take(asking, axis=0)
        if has_control:
            for index in np.logical_and(words & CONTROL, ports & _OFF_RAMP).nonzero()[0].tolist():
                if queues.kind[asking[index]] == FIFO and first_command(int(words[index])).no_ce:
                    ports[index] &= ~_OFF_RAMP
                    table[index, table[index] & GATE_MASK == CORE_GATE] = 0
        copies = (table != 0).reshape(-1).nonzero()[0]
        entries = table.take(copies)
        targets = np.right_shift(entries, GATE_BITS, dtype=np.int64)
        gates = (entries & GATE_MASK).astype(np.uint8)
        return Moves(asking, words, ports, copies // table.shape[1], targets), gates

    def decide(self, cycle: int) -> Moves:
        moves, gates = self.requests(cycle)
        if not moves.queues.size:
            return moves
        queues = self.queues
        count = queues.count
        open_gates = queues.gate[:count] * (queues.size[:count] < queues.depth[:count])
        moves = moves.without(moves.senders[open_gates.take(moves.targets) != gates])
        if self.all_granted(moves):
            self.repeat(1)
            return moves
        arbiters, turns = queues.arbiter.take(moves.queues), queues.color.take(moves.queues)
        refused = self._arbiters.refuse(arbiters, turns, moves.ports)
        self._all_granted = None if refused.size else moves.queues
        return moves.without(refused)

    def all_granted(self, moves: Moves) -> bool:
        """Whether the last arbitration was of these moves, and refused none."""
        return moves.queues is self._all_granted

    def repeat(self, cycles: int) -> None:
        self._arbiters.repeat(cycles)

    def act(self, moves: Moves, cycle: int) -> tuple[Ints, Ints]:
        """Makes the moves. Returns the inboxes that were read, and the words."""
        queues = self.queues
        kinds = queues.kind.take(moves.queues)
        if self._trace:
            self._describe(self._trace, moves, cycle)
        copies = moves.words.take(moves.senders)
        if np.bitwise_or.reduce(moves.words) & (CONTROL | FLIP):
            self._obey_commands(moves, kinds, copies, cycle)
        queues.pop(moves.queues)
        queues.push(moves.targets, copies, cycle)
        read = (kinds == INBOX).nonzero()[0]
        return moves.queues.take(read), moves.words.take(read)

    def _obey_commands(self, moves: Moves, kinds: Column, copies: Ints, cycle: int) -> None:
        queues = self.queues

        def key(queue: int) -> Key:
            return int(queues.color[queue]), int(queues.place[queue])

        onward = {
            index: self._switches.leave(key(moves.queues[index]), int(moves.words[index]), cycle)
            for index in ((moves.words & CONTROL != 0) & (kinds == FIFO)).nonzero()[0].tolist()
        }
        for copy in (copies & (CONTROL | FLIP)).nonzero()[0].tolist():
            target, word = moves.targets[copy], int(copies[copy])
            if queues.gate[target] != CORE_GATE:
                word = onward.get(moves.senders[copy], word)
            if queues.kind[target] == FIFO:
                self._switches.enter(key(target), word, cycle)
            copies[copy] = word & ~FLIP

    def _describe(self, trace: Tracer, moves: Moves, cycle: int) -> None:
        queues = self.queues
        for queue, word, ports in zip(*(part.tolist() for part in moves[:3]), strict=True):
            kind, detail = int(queues.kind[queue]), ""
            if kind == FIFO:
                exits = "".join(p for p, bit in zip(PORTS, _SPACED, strict=True) if ports & bit)
                detail = f"to {exits}" if exits else "discarded"
            action = {FIFO: "route", OUTBOX: "ramp", INBOX: "read"}[kind]
            trace(cycle, queues.place[queue], queues.color[queue], action, word, detail)
