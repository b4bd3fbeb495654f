"""A mesh with its cores' programs, and the loop that runs it."""

from collections.abc import Callable, Generator

import numpy as np

from prism.errors import InputError
from prism.fabric.diagnostics import Diagnostic, RunError
from prism.fabric.emulator.cores import Adder, Cores, Thread, add_words, run_time_rule
from prism.fabric.emulator.events import Event, Tracer
from prism.fabric.emulator.grid import Grid
from prism.fabric.emulator.operations import Program, Receive, Resume, Send, Wait
from prism.fabric.emulator.queues import FIFO
from prism.fabric.emulator.results import Reads, Run, StallError
from prism.fabric.emulator.routers import Routers
from prism.fabric.emulator.stalls import StallAnalysis
from prism.fabric.emulator.streams import Streams
from prism.fabric.emulator.switches import Switches
from prism.fabric.machine import PE
from prism.fabric.paint.layout import ColorLike, Layout
from prism.fabric.wavelets import READY_SHIFT, Ints, Words

MAX_CYCLES = 1 << 28
_LOOP_CHECK_CYCLES = 256
# With no core at work, only a loop takes all the mesh's wavelets through one router this often.
_LOOP_LAPS = 64


class Mesh:
    """One run of a layout. Give the cores work, then call `run`.

    A core with a program reads only what its programs ask for. Any other reads whatever arrives.
    """

    def __init__(
        self,
        layout: Layout,
        *,
        trace: Callable[[Event], object] | None = None,
        adder: Adder = add_words,
    ) -> None:
        self.layout = layout
        # The cycle that is about to happen, for programs to read.
        self.cycle = 0
        self._grid = grid = Grid(layout)
        tracer = Tracer(grid, trace) if trace else None
        self._switches = Switches(grid, tracer)
        self._routers = Routers(grid, self._switches, tracer)
        self._cores = Cores(grid, self._switches, self._routers, tracer, adder)
        # A trace has a line for each move, in order, so it needs every cycle taken alone.
        self._streams = None if trace else Streams(self._routers, self._cores)
        self._feeds: dict[tuple[int, int], list[Send | Wait | Resume]] = {}
        self._programs: list[Thread] = []
        self._reads: list[Reads] = []
        self._cycles_used = 0
        self._started = False
        self._quiet_since: tuple[Ints, int] | None = None

    def attach(self, place: PE) -> None:
        """Puts an I/O port just outside the mesh. It then sends and receives like a PE's core."""
        self._check_unstarted()
        self._grid.attach(place)

    def send(
        self, pe: PE, color: ColorLike, words: Words, *, flip: bool = False, cycle: int = 0
    ) -> None:
        """Has a core write words, after its earlier sends on that color and not before `cycle`."""
        held = words.copy() if isinstance(words, np.ndarray | list) else words
        self._feed(pe, Send(color, held, flip=flip), cycle)

    def resume(self, pe: PE, color: ColorLike, rule: str | None = None, *, cycle: int = 0) -> None:
        """Has a core end a color's teardown, in turn with its sends on that color."""
        if rule is not None:
            run_time_rule(rule)
        self._feed(pe, Resume(color, rule), cycle)

    def _feed(self, pe: PE, operation: Send | Resume, cycle: int) -> None:
        self._check_unstarted()
        key = self._grid.index(pe), self.layout.number(operation.color)
        if key not in self._feeds:
            feed = self._feeds[key] = []
            self._cores.spawn(key[0], (step for step in feed), daemon=False)
        self._feeds[key] += [Wait(until=cycle), operation] if cycle else [operation]

    def spawn(self, pe: PE, program: Program, *, daemon: bool = False) -> None:
        """Gives a core a program. The run may end while a `daemon` is waiting to receive."""
        self._check_unstarted()
        if not isinstance(program, Generator):
            raise InputError("a program is a generator: call a function that yields operations")
        place = self._grid.index(pe)
        self._routers.programmed[place] = True
        self._programs.append(self._cores.spawn(place, program, daemon))

    def load(self, name: str, function: Callable[..., Program]) -> None:
        """Spawns `function(pe, **bindings)` on each PE to which `code` gave the program `name`."""
        cores = list(self.layout.running(name))
        if not cores:
            raise InputError(f"no PE of the layout has the code {name!r}")
        for pe, bindings in cores:
            self.spawn(pe, function(pe, **bindings))

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The warnings and notes of the run so far: the first of each kind for each rule."""
        return list(self._switches.diagnostics.values())

    def _check_unstarted(self) -> None:
        if self._started:
            raise InputError("this mesh has started its one run; make another from the layout")

    def run(self, max_cycles: int = MAX_CYCLES) -> Run:
        """Runs until all work is done. Raises `StallError` as soon as that is impossible."""
        self._check_unstarted()
        self._started = True
        max_cycles = min(max_cycles, MAX_CYCLES)
        self._cores.wake(0)
        while True:
            if cycles := self._step():
                self._cycles_used = self.cycle = self.cycle + cycles
            elif (upcoming := self._next_change()) is not None:
                self.cycle = upcoming
            else:
                break
            if self.cycle > max_cycles:
                message = f"the run is not over after {max_cycles:,} cycles"
                raise RunError(Diagnostic("error", "limit", message, "raise max-cycles"))
            self._cores.wake(self.cycle)
        if self._work_remains():
            stall = StallAnalysis(
                self._grid, self._switches, self._routers, self._cores, self.cycle
            )
            raise StallError(stall.blocked(), self._result())
        return self._result()

    def _step(self) -> int:
        """Returns the number of cycles taken, which is 0 if nothing can move in this one."""
        cycle = self.cycle
        moves, steps = self._routers.decide(cycle), self._cores.decide(cycle)
        if self._streams and (reads := self._streams.leap(moves, steps.threads, cycle)):
            self._log(reads)
            self._quiet_since = None
            return reads.cycles
        if moves.queues.size:
            self._log(Reads(cycle, *self._routers.act(moves, cycle)))
        if steps.threads.size:
            self._log(Reads(cycle, *self._cores.act(steps, cycle)))
            self._quiet_since = None
        elif cycle % _LOOP_CHECK_CYCLES < self.layout.profile.hop_latency:
            self._check_for_loops()
        return 1 if moves.queues.size or steps.threads.size else 0

    def _log(self, reads: Reads) -> None:
        if reads.inboxes.size:
            self._reads.append(reads)

    def _next_change(self) -> int | None:
        """The next cycle in which a wavelet becomes ready or a program wakes."""
        queues = self._routers.queues
        ready = queues.heads(queues.occupied()) >> READY_SHIFT
        ready = ready[ready > self.cycle]
        times = [int(ready.min())] if ready.size else []
        return min([*times, *(until for until, _ in self._cores.sleepers[:1])], default=None)

    def _check_for_loops(self) -> None:
        queues = self._routers.queues
        passed = queues.popped[: queues.count] * (queues.kind[: queues.count] == FIFO)
        if self._quiet_since is None or self._cores.sleepers:
            self._quiet_since = passed, int(queues.size.sum())
            return
        before, wavelets = self._quiet_since
        passed[: len(before)] -= before
        if passed.max() > _LOOP_LAPS * wavelets:
            fifo = np.argmax(passed)
            key = queues.color[fifo], queues.place[fifo]
            message, cure = "wavelets go round a loop for ever", "give the route an end"
            raise RunError(
                self._switches.diagnostic("error", "loop", message, cure, key, self.cycle)
            )

    def _work_remains(self) -> bool:
        return bool(self._routers.queues.occupied().size) or any(
            thread.operation and not (thread.daemon and isinstance(thread.operation, Receive))
            for thread in self._cores.threads
        )

    def _result(self) -> Run:
        return Run(
            self._cycles_used,
            {self._grid.pe(t.place): t.result for t in self._programs if t.result is not None},
            self.diagnostics,
            self._routers.link_load(),
            self._reads,
            self._grid,
            self._routers.queues,
        )
