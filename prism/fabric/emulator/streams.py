"""Takes many cycles at once while the mesh is in steady flow.

Suppose that in one cycle each queue that gives a wavelet also gets one, nobody loses an
arbitration, and only plain data moves. Then the next cycle finds the same sizes and makes the same
moves, and so on until a program wakes or comes to a special word. Over those cycles a queue gives
what it holds and then what it gets, so whole streams can pass from each queue to the next.
"""

from collections import defaultdict

import numpy as np

from prism.fabric.emulator.cores import Cores
from prism.fabric.emulator.queues import ENDLESS, INBOX
from prism.fabric.emulator.results import Reads
from prism.fabric.emulator.routers import Moves, Routers
from prism.fabric.wavelets import BITS, PAYLOAD, READY_SHIFT, Ints

# A shorter leap costs more than its cycles, and so does looking for one in every cycle.
_FEWEST_CYCLES = 32
_LOOK_EVERY = 8
_MOST_CYCLES = 4096
_MOST_WORDS = 1 << 23
# What a leap costs for each queue, and what any cycle costs, in moves of one wavelet.
_COST_A_QUEUE = 150
_COST_A_CYCLE = 4000
_NO_THREAD = -1


class Streams:
    def __init__(self, routers: Routers, cores: Cores) -> None:
        self._routers = routers
        self._cores = cores
        self._queues = routers.queues
        self._next_look = 0

    def leap(self, moves: Moves, threads: Ints, cycle: int) -> Reads | None:
        """Makes this cycle's moves, and those of the like cycles after it, or does nothing."""
        if cycle < self._next_look or not threads.size:
            return None
        self._next_look = cycle + _LOOK_EVERY
        queues, cores = self._queues, self._cores
        active = len(moves.queues) + len(threads)
        fewest = max(_FEWEST_CYCLES, _COST_A_QUEUE * active // (_COST_A_CYCLE + active))
        cycles = min(cores.steady_cycles(threads, cycle), _MOST_CYCLES, _MOST_WORDS // active)
        if cycles < fewest or not self._routers.all_granted(moves):
            return None
        inboxes, outboxes = cores.inbox[threads], cores.outbox[threads]
        flowing = np.sort(np.concatenate([moves.queues, inboxes[inboxes != ENDLESS]]))
        filling = np.sort(np.concatenate([moves.targets, outboxes[outboxes != ENDLESS]]))
        if not (np.array_equal(flowing, filling) and self._keep_pace(flowing, cycle)):
            return None
        words = cores.plain_words(threads, cycles)
        if (cycles := words.shape[1]) < fewest:
            self._next_look += cycles
            return None
        if (routes := _in_order(moves, inboxes, outboxes)) is None:
            self._next_look = cycle + _MOST_CYCLES
            return None

        # Each row has what a queue holds, ending at `width`, and then all that it gets.
        width = queues.slots.shape[1]
        rows = np.empty((len(flowing), width + cycles), np.uint32)
        rows[:, :width] = queues.latest(flowing) & BITS
        firsts = (width - queues.size[flowing].astype(np.int64)).tolist()
        streams = {
            queue: (row[width:], row[first : first + cycles])
            for queue, row, first in zip(flowing.tolist(), rows, firsts, strict=True)
        }
        for source, thread, target in routes:
            stream = 0 if source == ENDLESS else streams[source][1]
            if thread != _NO_THREAD:
                words[thread] += stream
                stream = words[thread]
            if target != ENDLESS:
                streams[target][0][:] = stream
        queues.stream(flowing, rows[:, cycles:], cycle, cycles)
        self._routers.repeat(cycles - 1)
        cores.stream(threads, words)
        read = flowing[queues.kind[flowing] == INBOX]
        received = np.array([streams[inbox][1] for inbox in read.tolist()], np.uint32)
        return Reads(cycle, read, received.reshape(-1), cycles)

    def _keep_pace(self, flowing: Ints, cycle: int) -> bool:
        """Whether these queues have plain data ready in every cycle, and no other head is late."""
        queues = self._queues
        held, sizes = queues.latest(flowing), queues.size[flowing]
        turns = np.arange(-held.shape[1], 0) + sizes[:, None]
        fit = (held >> READY_SHIFT <= cycle + turns) & (held & PAYLOAD <= BITS)
        return bool(
            (fit | (turns < 0)).all()
            and (sizes >= queues.delay[flowing]).all()
            and (queues.heads(queues.occupied()) >> READY_SHIFT <= cycle).all()
        )


def _in_order(moves: Moves, inboxes: Ints, outboxes: Ints) -> list[tuple[int, int, int]] | None:
    """Each source, thread and target, after the one that fills its source. A ring has no order."""
    sources = [*moves.queues[moves.senders].tolist(), *inboxes.tolist()]
    threads = [_NO_THREAD] * len(moves.targets) + list(range(len(inboxes)))
    targets = [*moves.targets.tolist(), *outboxes.tolist()]
    onward = defaultdict(list)
    for route in zip(sources, threads, targets, strict=True):
        onward[route[0]].append(route)
    routes = onward.pop(ENDLESS, [])
    for _, _, target in routes:
        routes += onward.pop(target, ())
    return None if onward else routes
