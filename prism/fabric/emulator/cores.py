"""Runs the cores' programs.

A program's Python code runs only between operations. While a Send or a Receive lasts, it is a row
of a table, and all rows advance together. Each reads from an inbox, writes to an outbox or both,
and works through its words in `memory`, where it leaves its results.
"""

import heapq
import operator
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from prism.errors import InputError
from prism.fabric.diagnostics import PaintError, RunError
from prism.fabric.emulator.arbiter import MAX_REQUESTS, PORT_SPACING, Arbiters
from prism.fabric.emulator.events import Tracer
from prism.fabric.emulator.grid import Grid
from prism.fabric.emulator.operations import Operation, Program, Receive, Resume, Send, Wait
from prism.fabric.emulator.queues import EMPTY, ENDLESS, INBOX, OUTBOX, Column, Table, column
from prism.fabric.emulator.routers import Routers
from prism.fabric.emulator.switches import CLOSED, Key, Switches
from prism.fabric.paint.rules import Rule, written_rule
from prism.fabric.wavelets import BITS, CONTROL, FLIP, PAYLOAD, READY_SHIFT, Ints, pack, unpack

MAX_COUNT = 1 << 27
_READ, _WRITE = 1, 1 << PORT_SPACING

# Takes two operands and a carry, and gives the sums and their carries.
Adder = Callable[[Ints, Ints, Ints], tuple[Ints, Ints]]


def add_words(first: Ints, second: Ints, carry: Ints) -> tuple[Ints, Ints]:
    total = first + second + carry
    return total & BITS, total >> 32


@dataclass(slots=True)
class Thread:
    place: int
    program: Program
    daemon: bool
    operation: Operation | None = None
    words: int = 0
    result: Any = None


class Steps(NamedTuple):
    """The threads that move a word in this cycle, and the words that they read."""

    threads: Ints
    words: Ints


class _Start(NamedTuple):
    thread: int
    reads: int
    writes: int
    adds: bool
    chains: bool
    first: int
    end: int


class _Memory(Table):
    def __init__(self) -> None:
        self.words = column(np.int64)

    def store(self, words: Ints) -> int:
        first = self.extend(len(words))
        self.words[first : self.count] = words
        return first


class Cores(Table):
    def __init__(
        self, grid: Grid, switches: Switches, routers: Routers, trace: Tracer | None, adder: Adder
    ) -> None:
        self._grid = grid
        self._switches = switches
        self._routers = routers
        self._trace = trace
        self._adder = adder
        self._arbiters = Arbiters(grid.size)
        self._memory = _Memory()
        self._starts: list[_Start] = []
        self._finished: list[int] = []
        self._contended = False
        self._threads_at: Counter[int] = Counter()
        self.threads: list[Thread] = []
        self.sleepers: list[tuple[int, int]] = []
        self._resuming: dict[Key, list[int]] = defaultdict(list)

        self.place = column(np.int64)
        self.turn = column(np.uint8)
        self.ports = column(np.int32)
        # An idle thread reads EMPTY, and one that only writes reads ENDLESS.
        self.inbox = column(np.int64)
        self.outbox = column(np.int64)
        self.address = column(np.int64)
        self.end = column(np.int64)
        self.adds = column(np.bool_)
        self.chains = column(np.bool_)
        self.carry = column(np.int64)

    def spawn(self, place: int, program: Program, daemon: bool) -> Thread:
        if self._threads_at[place] == MAX_REQUESTS:
            raise InputError(f"the core of PE {self._grid.pe(place)} has {MAX_REQUESTS} programs")
        row = self.extend(1)
        self.place[row], self.turn[row] = place, self._threads_at[place]
        self._threads_at[place] += 1
        self.threads.append(Thread(place, program, daemon))
        self.sleepers.append((0, row))
        return self.threads[-1]

    def wake(self, cycle: int) -> None:
        """Runs the programs that have something to do before this cycle."""
        torn_down = self._switches.torn_down
        while torn_down:
            for row in self._resuming.pop(torn_down.pop(), []):
                operation = self.threads[row].operation
                assert isinstance(operation, Resume)
                if not self._resume(row, operation, cycle):
                    self._continue(row, None, cycle)
        finished, self._finished = self._finished, []
        for row in finished:
            self._finish(row, cycle)
        while self.sleepers and self.sleepers[0][0] <= cycle:
            self._continue(heapq.heappop(self.sleepers)[1], None, cycle)
        if self._starts:
            self._launch()

    def _continue(self, row: int, value: object, cycle: int) -> None:
        thread = self.threads[row]
        while True:
            try:
                thread.operation = operation = thread.program.send(value)
                if self._begin(row, operation, cycle):
                    return
            except StopIteration as stop:
                thread.operation, thread.result = None, stop.value
                return
            except InputError as error:
                pe = self._grid.pe(thread.place)
                raise InputError(f"the program of PE {pe}, in cycle {cycle}: {error}") from error
            value = [] if isinstance(operation, Receive) else None

    def _begin(self, row: int, operation: Operation, cycle: int) -> bool:
        """Starts an operation, and returns whether the program must wait for it."""
        number = self._grid.layout.number
        if isinstance(operation, Send):
            reads, writes, words = -1, number(operation.color), pack(operation.words)
            adds = chains = False
        elif isinstance(operation, Receive):
            reads, words = number(operation.color), _operands(operation)
            writes = -1 if operation.forward is None else number(operation.forward)
            adds, chains = operation.add is not None, operation.carry
        elif isinstance(operation, Wait):
            until = max(cycle + operator.index(operation.cycles), operator.index(operation.until))
            if until > cycle:
                heapq.heappush(self.sleepers, (until, row))
            return until > cycle
        elif isinstance(operation, Resume):
            return self._resume(row, operation, cycle)
        else:
            raise InputError(f"a program yields Send, Receive, Wait or Resume, not {operation!r}")
        if operation.flip:
            if writes < 0 or not words.size:
                raise InputError("a flip needs a word to be written")
            words[-1] |= FLIP
        if words.size:
            self.threads[row].words = len(words)
            first = self._memory.store(words)
            self._starts.append(_Start(row, reads, writes, adds, chains, first, first + len(words)))
        return bool(words.size)

    def _resume(self, row: int, operation: Resume, cycle: int) -> bool:
        layout = self._grid.layout
        key = layout.number(operation.color), self.threads[row].place
        rule = None if operation.rule is None else run_time_rule(operation.rule)
        if self._grid.outside[key[1]]:
            raise InputError("an I/O port has no router, and so no color to resume")
        if rule and rule.switches and key[0] not in layout.profile.switching_colors:
            raise InputError(f"color {layout.name(key[0])} is number {key[0]}, which cannot switch")
        if self._switches.state[key] != CLOSED:
            self._resuming[key].append(row)
            return True
        self._switches.resume(key, rule, cycle)
        return False

    def _launch(self) -> None:
        rows, reads, writes, *settings = np.array(self._starts).T
        self._starts.clear()
        self.adds[rows], self.chains[rows], self.address[rows], self.end[rows] = settings
        self.carry[rows] = 0
        self.ports[rows] = (reads >= 0) * _READ + (writes >= 0) * _WRITE
        colors = np.stack([reads, writes])
        writing, which = (colors >= 0).nonzero()
        boxes = np.full(colors.shape, ENDLESS)
        boxes[writing, which] = self._routers.find(
            np.where(writing, OUTBOX, INBOX), colors[writing, which], self.place[rows[which]]
        )
        self.inbox[rows], self.outbox[rows] = boxes

    def decide(self, cycle: int) -> Steps:
        queues = self._routers.queues
        rows = (queues.size.take(self.inbox[: self.count]) != 0).nonzero()[0]
        if not rows.size:
            return Steps(rows, rows)
        words, outboxes = queues.heads(self.inbox.take(rows)), self.outbox.take(rows)
        able = words < (cycle + 1) << READY_SHIFT
        able &= queues.size.take(outboxes) < queues.depth.take(outboxes)
        rows, words = rows[able], words[able]
        if len(self._threads_at) < self.count:
            refused = self._arbiters.refuse(self.place[rows], self.turn[rows], self.ports[rows])
            self._contended = bool(refused.size)
            if self._contended:
                rows, words = np.delete(rows, refused), np.delete(words, refused)
        return Steps(rows, words)

    def steady_cycles(self, rows: Ints, cycle: int) -> int:
        """For how long these threads, and no others, can go on adding word by word."""
        if self._contended or self._adder is not add_words or self.chains[rows].any():
            return 0
        before_last = int((self.end[rows] - self.address[rows]).min()) - 1
        return min([before_last, *(until - cycle for until, _ in self.sleepers[:1])])

    def plain_words(self, rows: Ints, most: int) -> Column:
        """A row of each thread's next words, up to the first control wavelet of any."""
        words: Column = self._memory.words[self.address[rows, None] + np.arange(most)]
        special = (words > BITS).any(axis=0)
        return words[:, : special.argmax() if special.any() else most].astype(np.uint32)

    def stream(self, rows: Ints, results: Column) -> None:
        """Takes a step for each column of results."""
        cycles = results.shape[1]
        self._memory.words[self.address[rows, None] + np.arange(cycles)] = results
        self.address[rows] += cycles
        self._arbiters.repeat(cycles - 1)

    def act(self, steps: Steps, cycle: int) -> tuple[Ints, Ints]:
        """Takes the steps. Returns the inboxes that were read, and the words."""
        queues, memory, rows = self._routers.queues, self._memory.words, steps.threads
        addresses = self.address.take(rows)
        inboxes, outboxes = self.inbox.take(rows), self.outbox.take(rows)
        operands = memory.take(addresses)
        results = steps.words & PAYLOAD | operands
        adding = self.adds.take(rows).nonzero()[0]
        if adding.size:
            results[adding] = self._add(rows[adding], steps.words[adding], operands[adding], cycle)
        memory[addresses] = results

        reading, writing = inboxes != ENDLESS, outboxes != ENDLESS
        inboxes, words = inboxes[reading], steps.words[reading]
        outboxes, results = outboxes[writing], results[writing]
        if inboxes.size:
            queues.pop(inboxes)
        if outboxes.size:
            queues.push(outboxes, results, cycle)
        if self._trace:
            for action, boxes, moved in (("read", inboxes, words), ("write", outboxes, results)):
                for box, word in zip(boxes, moved, strict=True):
                    flip = "with a flip" if word & FLIP else ""
                    self._trace(cycle, queues.place[box], queues.color[box], action, word, flip)

        addresses += 1
        self.address[rows] = addresses
        self._finished = rows[addresses == self.end.take(rows)].tolist()
        return inboxes, words

    def _add(self, rows: Ints, words: Ints, operands: Ints, cycle: int) -> Ints:
        for row in rows[(words | operands) & CONTROL != 0]:
            key = self._routers.queues.color[self.inbox[row]], self.place[row]
            message = "the core is adding, and an operand is a control wavelet"
            cure = "keep the wavelet from the core with no_ce, or receive it without add"
            raise RunError(self._switches.diagnostic("error", "add", message, cure, key, cycle))
        sums, carries = self._adder(words & BITS, operands & BITS, self.carry[rows])
        self.carry[rows] = carries * self.chains[rows]
        return sums | operands & FLIP

    def _finish(self, row: int, cycle: int) -> None:
        thread, end = self.threads[row], self.end[row]
        self.inbox[row] = EMPTY
        received = isinstance(thread.operation, Receive)
        value = unpack(self._memory.words[end - thread.words : end]) if received else None
        self._continue(row, value, cycle)


def _operands(receive: Receive) -> Ints:
    if receive.add is not None:
        words = pack(receive.add)
        if receive.count not in (None, len(words)):
            raise InputError(f"Receive has a count of {receive.count}, but adds {len(words)} words")
        return words
    count = 1 if receive.count is None else receive.count
    if not 0 <= count <= MAX_COUNT:
        raise InputError(f"Receive takes a count from 0 to {MAX_COUNT:,}, not {count}")
    return np.zeros(count, np.int64)


@lru_cache(maxsize=1024)
def run_time_rule(text: str) -> Rule:
    written = written_rule(text)
    if any(fault.severity == "error" for fault in written.faults):
        raise PaintError(*written.faults)
    if written.rule.masked or written.rule.tip:
        raise InputError(f"a core sets its own router's rule, so {text} can have no mask or tip")
    return written.rule.on_edges("")
