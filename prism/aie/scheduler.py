"""Runs coroutines until none can move.

There is no clock. Every part of a graph is a process that blocks on finite channels, so apart from
the order at a merge, neither the data nor a deadlock depends on which process runs first.
"""

from collections import deque
from collections.abc import Coroutine, Generator, Sequence
from typing import Any, Protocol

from prism.aie.errors import KernelError

Work = Coroutine[Any, None, None]


class Channel(Protocol):
    """One side of a stream or a buffer, as a deadlock report sees it."""

    def holders(self, writing: bool) -> Sequence[tuple[Process | None, str]]:
        """Who must act before a writer, or a reader, can go on, each with the fill level."""


class Wait:
    """Something to `await`. Processes queue here until they are woken."""

    __slots__ = ("_once", "channels", "count", "queue", "writing")

    def __init__(self, *channels: Channel, writing: bool = False) -> None:
        self.channels = channels
        self.writing = writing
        self.queue: list[Process] = []
        self.count = 0
        self._once: Any = (self,)

    def __await__(self) -> Generator[Wait]:
        return iter(self._once)  # type: ignore[no-any-return]  # Cheaper than a generator.


class Process:
    __slots__ = ("done", "name", "wait", "work")

    def __init__(self, name: str) -> None:
        self.name = name
        self.work: Work
        self.wait: Wait | None = None
        self.done = False


class Scheduler:
    def __init__(self) -> None:
        self.processes: dict[Process, None] = {}
        self._ready: deque[Process] = deque()
        # Three ways to let others go first, from the shortest pause to the longest.
        self.downstream_settled = Wait()
        self.data_settled = Wait()
        self.kernels_settled = Wait()

    def start(self, process: Process, work: Work) -> None:
        process.work = work
        self.processes[process] = None
        self._ready.append(process)

    def wake(self, queue: list[Process]) -> None:
        self._ready += queue
        queue.clear()

    def run(self) -> None:
        ready = self._ready
        downstream = self.downstream_settled.queue
        data, kernels = self.data_settled.queue, self.kernels_settled.queue
        while True:
            if ready:
                process = ready.popleft()
            elif downstream:
                process = downstream.pop()
            elif data or kernels:
                process = (data or kernels).pop(0)
            else:
                return
            try:
                wait = process.wait = process.work.send(None)
            except StopIteration:
                process.done = True
                del self.processes[process]
                continue
            if type(wait) is not Wait:
                raise KernelError(f"{process.name} awaits something other than a port; remove that")
            wait.count += 1
            wait.queue.append(process)

    def close(self) -> None:
        for process in self.processes:
            process.work.close()
