"""Explains a run in which work remains and nothing can move: who waits for whom."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from prism.errors import printable
from prism.fabric.emulator.arbiter import PORT_SPACING
from prism.fabric.emulator.cores import Cores
from prism.fabric.emulator.grid import CORE, Grid
from prism.fabric.emulator.operations import Resume
from prism.fabric.emulator.queues import FIFO, INBOX, OUTBOX
from prism.fabric.emulator.routers import Routers
from prism.fabric.emulator.switches import OPEN, Switches
from prism.fabric.machine import OPPOSITE, PE, PORTS
from prism.fabric.paint.lint import readers, refusal

_CHAINS_SHOWN = 4
_CHAIN_ENDS_SHOWN = 4


@dataclass(frozen=True)
class Blocked:
    """A queue or a program that cannot go on. `waits_for` is the index of another, if any."""

    pe: PE
    color: str
    part: str
    reason: str
    waits_for: int | None = None
    code: str = ""
    cure: str = ""

    def __str__(self) -> str:
        code = f" [{self.code}]" if self.code else ""
        return printable(f"PE {self.pe}, color {self.color}: {self.part} {self.reason}{code}")


class StallAnalysis:
    """Queues are known by their numbers, and thread i by ~i."""

    def __init__(
        self, grid: Grid, switches: Switches, routers: Routers, cores: Cores, cycle: int
    ) -> None:
        self.grid, self.layout = grid, grid.layout
        self.switches, self.cores, self.queues = switches, cores, routers.queues
        self.threads_at: dict[int, list[int]] = defaultdict(list)
        for row, thread in enumerate(cores.threads):
            if thread.operation is not None:
                self.threads_at[thread.place].append(row)
        requests, _ = routers.requests(cycle)
        self.ports = dict(zip(requests.queues.tolist(), requests.ports.tolist(), strict=True))
        self.origins: dict[tuple[int, int], tuple[str, int | None]] = {}

    def blocked(self) -> list[Blocked]:
        nodes = [~row for rows in self.threads_at.values() for row in rows]
        nodes += self.queues.occupied().tolist()
        index = {node: number for number, node in enumerate(nodes)}
        found = (self.thread(~node) if node < 0 else self.queue(node) for node in nodes)
        return [
            one if one.waits_for is None else replace(one, waits_for=index[one.waits_for])
            for one in found
        ]

    def at(self, color: int, place: int, part: str) -> Blocked:
        return Blocked(self.grid.pe(place), self.layout.name(color), part, "")

    def thread(self, row: int) -> Blocked:
        thread, queues = self.cores.threads[row], self.queues
        if isinstance(thread.operation, Resume):
            color = self.layout.number(thread.operation.color)
            reason, node = self.origin(color, thread.place)
            waiter = self.at(color, thread.place, "the core")
            return replace(waiter, reason=f"waits for a teardown, but {reason}", waits_for=node)
        left = self.cores.end[row] - self.cores.address[row]
        progress = f"word {thread.words - left + 1:,} of {thread.words:,}"
        inbox, outbox = int(self.cores.inbox[row]), int(self.cores.outbox[row])
        if queues.size[inbox]:
            waiter = self.at(int(queues.color[outbox]), thread.place, "the core")
            return replace(waiter, reason=f"waits to write {progress}", waits_for=outbox)
        color = int(queues.color[inbox])
        if self.grid.outside[thread.place]:
            inward = int(self.grid.ramp[thread.place])
            sender = thread.place + int(self.grid.step[inward])
            reason, node = self.supply(color, sender, OPPOSITE[PORTS[inward]])
        else:
            reason, node = self.supply(color, thread.place, "C")
        waiter = self.at(color, thread.place, "the core")
        return replace(waiter, reason=f"waits to read {progress}, but {reason}", waits_for=node)

    def queue(self, queue: int) -> Blocked:
        queues = self.queues
        kind, color, place = (int(c[queue]) for c in (queues.kind, queues.color, queues.place))
        part = {FIFO: "the router", OUTBOX: "the on-ramp", INBOX: "the off-ramp"}[kind]
        waiter = self.at(color, place, part)
        held = f"holds {queues.size[queue]} wavelet{'s' * int(queues.size[queue] > 1)}"
        if kind == INBOX:
            reason, node = self.core(place, "read")
            return replace(waiter, reason=f"{held}, but {reason}", waits_for=node)
        exits = [int(self.grid.ramp[place])]
        if kind == FIFO:
            exits = [
                out for out in range(len(PORTS)) if self.ports[queue] >> PORT_SPACING * out & 1
            ]
        for out in exits:
            there = place + int(self.grid.step[out])
            if self.grid.outside[there] or (out == CORE and kind == FIFO):
                inbox = queues.existing(INBOX, color, there)
                if self.is_full(inbox):
                    reason = f"{held} for {PORTS[out]}, and the off-ramp is full"
                    return replace(waiter, reason=reason, waits_for=inbox)
            elif obstacle := self.obstacle(waiter, color, there, OPPOSITE[PORTS[out]]):
                goal = "its router" if out == CORE else f"PE {self.grid.pe(there)}"
                return replace(obstacle, reason=f"{held} for {goal}, but {obstacle.reason}")
        raise AssertionError(f"nothing blocks {waiter}")

    def is_full(self, queue: int) -> bool:
        return bool(self.queues.size[queue] >= self.queues.depth[queue])

    def obstacle(self, waiter: Blocked, color: int, place: int, port: str) -> Blocked | None:
        """What keeps a wavelet out of the router at `place`."""
        switches = self.switches
        rules = switches.rule((color, place)), switches.rule((color ^ 1, place))
        if why := refusal(self.layout, color, port, *rules):
            return replace(waiter, reason=why.reason, code=why.code, cure=why.cure)
        for reader, rule in readers(color, port, *rules).items():
            name, position = self.layout.name(reader), switches.input[reader, place]
            if switches.state[reader, place] != OPEN:
                cure = "have that core resume the color"
                return replace(waiter, reason=f"{name} is in teardown there", code="Q9", cure=cure)
            if rule.positions[position].source != port:
                cause, node = self.origin(reader, place)
                reason = f"{name} {rule} is at position {position} there, and {cause}"
                cure = f"move that switch to a position with source {port}, by a flip or an advance"
                return replace(waiter, reason=reason, waits_for=node, code="Q8", cure=cure)
            if self.is_full(fifo := self.queues.existing(FIFO, reader, place)):
                return replace(waiter, reason="the queue there is full", waits_for=fifo)
        return None

    def core(self, place: int, verb: str) -> tuple[str, int | None]:
        pe = self.grid.pe(place)
        if rows := self.threads_at.get(place):
            return f"the core of PE {pe} is busy", ~rows[0]
        return f"the core of PE {pe} has nothing more to {verb}", None

    def supply(self, color: int, place: int, port: str) -> tuple[str, int | None]:
        """Why nothing comes out of this router through `port`."""
        step = self.unsent(color, place, port)
        return step or self.origin(color, place)

    def unsent(self, color: int, place: int, port: str) -> tuple[str, int | None] | None:
        name, pe, rule = (
            self.layout.name(color),
            self.grid.pe(place),
            self.switches.rule((color, place)),
        )
        if self.queues.size[fifo := self.queues.existing(FIFO, color, place)]:
            return f"the router of PE {pe} is blocked", fifo
        if not self.switches.stroke[color, place]:
            return f"{name} has no rule at PE {pe}", None
        if not self.switches.destinations((color, place)) >> PORTS.index(port) & 1:
            return f"{name} {rule} at PE {pe} is not sending to {port}", None
        return None

    def origin(self, color: int, place: int) -> tuple[str, int | None]:
        """Why nothing comes into this router: follows its sources back to the first cause."""
        path: dict[tuple[int, int], None] = {}
        found: tuple[str, int | None] | None = None
        while not found:
            if (color, place) in path:
                found = "its sources form an empty loop", None
            elif not (found := self.origins.get((color, place))):
                path[color, place] = None
                found, color, place = self.step_back(color, place)
        self.origins |= dict.fromkeys(path, found)
        return found

    def step_back(self, color: int, place: int) -> tuple[tuple[str, int | None] | None, int, int]:
        key, pe, name = (color, place), self.grid.pe(place), self.layout.name(color)
        source = int(self.switches.source(key)) - 1
        if source < 0:
            state = "has no input" if self.switches.state[key] == OPEN else "is in teardown"
            return (f"{name} {state} at PE {pe}", None), color, place
        color ^= self.switches.rule(key).swaps(PORTS[source])
        place += int(self.grid.step[source])
        if source != CORE and not self.grid.outside[place]:
            return self.unsent(color, place, OPPOSITE[PORTS[source]]), color, place
        outbox = self.queues.existing(OUTBOX, color, place)
        if self.queues.size[outbox]:
            return (f"the on-ramp of PE {self.grid.pe(place)} is blocked", outbox), color, place
        if source != CORE and self.grid.pe(place) not in self.grid.attached:
            return (f"{name} at PE {pe} listens to the edge of the mesh", None), color, place
        return self.core(place, "write"), color, place


def chains(blocked: list[Blocked]) -> Iterator[list[int]]:
    """One chain for each root cause. A deadlock's chain ends with an index that it has already."""
    awaited = {one.waits_for for one in blocked}
    seen: set[int] = set()
    for start in sorted(range(len(blocked)), key=lambda index: index in awaited):
        chain: dict[int, None] = {}
        index: int | None = start
        while index is not None and index not in seen:
            seen.add(index)
            chain[index] = None
            index = blocked[index].waits_for
        if index is None:
            yield list(chain)
        elif index in chain:
            yield [*chain, index]


def explain(blocked: list[Blocked]) -> str:
    found = sorted(chains(blocked), key=lambda chain: not blocked[chain[-1]].code)
    # One mistake in a rule stalls many PEs alike.
    alike: dict[object, list[int]] = {}
    for chain in found:
        last = blocked[chain[-1]]
        alike.setdefault((last.color, last.part, re.sub(r"\(.*?\)|\d+", "", last.reason)), chain)
    shown = list(alike.values())[:_CHAINS_SHOWN]
    paragraphs = []
    for chain in shown:
        lines = [str(blocked[index]) for index in chain]
        last = blocked[chain[-1]]
        if last.waits_for is not None:
            lines[-1] = (
                f"PE {last.pe}, color {printable(last.color)}: {last.part}, as above: a deadlock"
            )
        if len(lines) > 2 * _CHAIN_ENDS_SHOWN + 1:
            hidden = len(lines) - 2 * _CHAIN_ENDS_SHOWN
            lines[_CHAIN_ENDS_SHOWN:-_CHAIN_ENDS_SHOWN] = [f"... {hidden:,} more ..."]
        cure = f"\n  cure: {printable(last.cure)}" if last.cure else ""
        paragraphs.append("  " + "\n  -> ".join(lines) + cure)
    if more := len(found) - len(shown):
        paragraphs.append(f"  ... and {more:,} more chain{'s' * (more > 1)}")
    return "\n\n".join(paragraphs)
