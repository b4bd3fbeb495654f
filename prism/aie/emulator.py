"""A graph's life: compile, init, run, wait, end."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from prism.aie import deadlock
from prism.aie.channels import Stream, Usage
from prism.aie.cores import Instance
from prism.aie.errors import DeadlockError, GraphError
from prism.aie.graph import Graph, Plio, Port, downstream
from prism.aie.ids import Tables, assign_ids, check_table, table_name
from prism.aie.memory import MemoryMap
from prism.aie.placement import Placement
from prism.aie.ports import Direction
from prism.aie.routing import HeaderCheck
from prism.aie.samples import MAX_TRAFFIC_WORDS, Array, Traffic, Words, as_words
from prism.aie.scheduler import Process, Work
from prism.aie.wiring import Wiring
from prism.exact.environment import DefaultEnvironment

PL_LINK_WORDS = 2


class Emulator:
    """Places and checks a graph, then runs it on finite buffers.

    `packet_ids` gives IDs to the routers that have none of their own, and must agree with the rest.
    `id_seed` permutes the IDs as another build might, and `merge_seed` shuffles every merge.
    As a context manager it calls `init` and `end`.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        packet_ids: Tables | None = None,
        id_seed: int | None = None,
        merge_seed: int | None = None,
        allow_bad_parity: bool = False,
    ) -> None:
        graph.check_connections()
        self.graph = graph
        self.placement = Placement(graph)
        self.memory = MemoryMap(self.placement)
        self._ids = assign_ids(graph, packet_ids or {}, id_seed)
        self.packet_ids = {table_name(router): ids for router, ids in self._ids.items()}
        if packet_ids:
            at_plios = [name for name in self.packet_ids if isinstance(graph.nodes.get(name), Plio)]
            for name in (*packet_ids, *at_plios):
                check_table(name, packet_ids, self.packet_ids)
        self._merge_seed = merge_seed
        self._check = HeaderCheck(allow_bad_parity)
        self._fed = downstream([plio for plio in graph.all(Plio) if plio.direction == "input"])
        self._outputs = [plio for plio in graph.all(Plio) if plio.direction == "output"]
        self._wiring: Wiring | None = None
        self.live = False
        self._jobs: list[Process] = []
        self._links: list[Stream] = []
        self._feeds: dict[str, Stream] = {}
        self._collected: dict[str, list[tuple[Words, bool]]] = {}

    def __enter__(self) -> Self:
        self.init()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self.live:
            self.end()
        self.close()

    def init(self) -> None:
        """Starts afresh, with empty buffers and every parameter at its initial value."""
        self.close()
        self._check.parity_errors = 0
        self._jobs, self._links, self._feeds, self._collected = [], [], {}, {}
        self._wiring = Wiring(
            self.graph, self.placement, self.memory, self._ids, self._check, self._merge_seed
        )
        self.live = True
        self._wiring.scheduler.run()

    def run(self, iterations: int | None = None) -> None:
        """Grants that many more iterations; none, or -1, means for ever. `wait` does the work."""
        if iterations is None:
            iterations = -1
        if not isinstance(iterations, int | np.integer) or iterations < -1:
            raise GraphError(f"cannot run {iterations!r} iterations; give a count, or -1 for ever")
        self._running().cores.grant(math.inf if iterations == -1 else int(iterations))

    def wait(self) -> None:
        """Runs until nothing can move, and raises `DeadlockError` unless the work is done.

        Output PLIOs that no PL kernel has ever read are collected for `output`.
        """
        wiring = self._running()
        try:
            self._collect_free_outputs(wiring)
            if wiring.cores.iterations == math.inf:
                self._check_that_it_ends()
            with DefaultEnvironment():  # Kernels get IEEE defaults, whatever the caller has set.
                wiring.scheduler.run()
            self._jobs = [job for job in self._jobs if not job.done]
            if stuck := self._unfinished(wiring):
                raise DeadlockError(deadlock.report(stuck, self.usage()))
        except BaseException:
            self.close()
            raise

    def end(self) -> None:
        """Waits, then stops the graph. Outputs, parameters and usage can still be read."""
        self.wait()
        self.close()

    def close(self) -> None:
        """Stops the graph where it is."""
        if self._wiring and self.live:
            self._wiring.scheduler.close()
        self.live = False

    def feed(self, plio: str, data: Traffic | ArrayLike) -> None:
        """Queues data at an input PLIO: samples of its type, or `Traffic` with its TLASTs."""
        stream = self.stream(plio, "input")
        if isinstance(data, Traffic):
            runs = Traffic(data.words.copy(), data.ends).runs()
        else:
            node = self._plio(plio, "input")
            runs = [(as_words(_as_type(data, node.dtype.base, node)), False)]
        if plio not in self._feeds:
            self._claim(stream, "writer", process := Process(f"the data for {plio}"))
            process.done = True  # All of it is on offer at once; the FIFO takes what it can.
            self._feeds[plio] = stream
        for words, last in runs:
            if len(words):
                stream.push(words, last)

    def output(self, plio: str) -> Traffic:
        """Takes what has left an output PLIO since the last call."""
        self._plio(plio, "output")
        runs = self._collected.get(plio, [])
        traffic = Traffic.of_runs(runs)
        runs.clear()
        return traffic

    def update(self, parameter: Port, value: ArrayLike) -> None:
        """Sets a parameter for the runs to come."""
        stored = self._parameters(parameter)[parameter.label]
        samples = _as_type(value, stored.dtype, parameter)
        try:
            stored[...] = samples
        except ValueError:
            raise GraphError(f"{parameter} has shape {stored.shape}, not {samples.shape}") from None

    def read(self, parameter: Port) -> Array:
        return self._parameters(parameter)[parameter.label].copy()

    def stream(self, plio: str, direction: Direction) -> Stream:
        """The PL's end of a PLIO."""
        return self._running().streams[self._plio(plio, direction).ports[0]]

    def link(self, name: str, depth: int = PL_LINK_WORDS) -> Stream:
        """A new stream between two PL kernels."""
        if depth < 1:
            raise GraphError(f"link {name} has a depth of {depth}; it needs at least 1 word")
        self._links.append(Stream(self._running().scheduler, name, depth))
        return self._links[-1]

    def start(
        self,
        name: str,
        function: Callable[[], Work],
        reads: Sequence[Stream] = (),
        writes: Sequence[Stream] = (),
    ) -> None:
        """Starts a PL kernel, a coroutine function that must have returned when `wait` does."""
        scheduler, process = self._running().scheduler, Process(name)
        for role, streams in (("reader", reads), ("writer", writes)):
            for stream in streams:
                self._claim(stream, role, process)
        self._jobs.append(process)
        scheduler.start(process, function())

    def usage(self) -> list[Usage]:
        """The level, high-water mark and stalls of every buffer and stream."""
        channels = [channel for _, channel in self._wired().channels]
        return [channel.usage() for channel in (*channels, *self._links)]

    def runs(self) -> dict[str, int]:
        """How often each kernel has run."""
        return {node.name: instance.runs for node, instance in self._wired().instances.items()}

    def unread(self) -> dict[str, int]:
        """The words still waiting at each input that `feed` has supplied."""
        return {name: stream.level for name, stream in self._feeds.items() if stream.level}

    @property
    def parity_errors(self) -> int:
        return self._check.parity_errors

    def _wired(self) -> Wiring:
        if self._wiring is None:
            raise GraphError("the graph is not initialised; call init() first")
        return self._wiring

    def _running(self) -> Wiring:
        wiring = self._wired()
        if not self.live:
            raise GraphError("the graph has ended or failed; call init() to start it again")
        return wiring

    def _plio(self, name: str, direction: Direction) -> Plio:
        plio = self.graph.nodes.get(name)
        if not isinstance(plio, Plio) or plio.direction != direction:
            names = [plio.name for plio in self.graph.all(Plio) if plio.direction == direction]
            raise GraphError(
                f"the graph has no {direction} PLIO {name!r}; it has {', '.join(names) or 'none'}"
            )
        return plio

    def _parameters(self, port: Port) -> dict[str, Array]:
        instance: Instance | None = self._wired().instances.get(port.node)
        if instance is None or port.label not in instance.parameters:
            raise GraphError(f"{port} is not a parameter of a kernel in this graph")
        return instance.parameters

    def _claim(self, stream: Stream, role: str, process: Process) -> None:
        owner: Process | None = getattr(stream, role)
        if owner and not owner.done:
            raise GraphError(
                f"{owner.name} is still the {role} of {stream.name}; "
                f"wait for it before starting {process.name}"
            )
        setattr(stream, role, process)

    def _collect_free_outputs(self, wiring: Wiring) -> None:
        for plio in self._outputs:
            stream = wiring.streams[plio.ports[0]]
            if stream.reader is None:
                stream.reader = Process(f"the host at {plio}")
                runs = self._collected[plio.name] = []
                wiring.scheduler.start(stream.reader, _collect(stream, runs, plio.name))

    def _check_that_it_ends(self) -> None:
        """Without a count, only input that runs out or a PL kernel that stops ends a kernel."""
        if free := [node for node in self.graph.nodes.values() if node not in self._fed]:
            brakes = self._fed | {
                plio for plio in self._outputs if plio.name not in self._collected
            }
            for node in free:
                if not downstream([node]) & brakes:
                    raise GraphError(
                        f"{node} depends on no input, so it would never end; "
                        "give a number of iterations"
                    )

    def _unfinished(self, wiring: Wiring) -> list[Process]:
        """Who still has work: PL kernels, kernels, and the readers of data that is stranded."""
        granted = wiring.cores.iterations
        instances = wiring.instances.values()
        if granted < math.inf:
            stuck = [instance.process for instance in instances if instance.runs < granted]
            # Kernels may leave input for later runs, but their output must get out of the array.
            channels = wiring.outbound
        else:
            stuck = [instance.process for instance in instances if instance.midway]
            channels = [
                channel
                for source, channel in wiring.channels
                if channel.pending and source.node in self._fed and not _feeds_back(source)
            ]
        for channel in channels:
            if channel.pending and channel.reader:
                stuck.append(channel.reader)
        return self._jobs + stuck


def _feeds_back(source: Port) -> bool:
    """Whether a net closes a loop, where a token rightly stays behind."""
    return source.node in downstream([sink.node for sink in source.peers])


def _as_type(data: ArrayLike, dtype: np.dtype[Any], owner: Plio | Port) -> Array:
    """Floats are rounded. Nothing else may change."""
    given = np.asarray(data)
    if np.can_cast(given.dtype, complex if dtype.kind == "c" else float, "same_kind"):
        with DefaultEnvironment():
            samples = given.astype(dtype)
            if dtype.kind in "fc" or np.array_equal(samples, given):
                return samples
    advice = ", or pass their bits as Traffic" if isinstance(owner, Plio) else ""
    raise GraphError(
        f"{owner} carries {dtype}, which cannot hold these {given.dtype} values; "
        f"convert them{advice}"
    )


async def _collect(stream: Stream, runs: list[tuple[Words, bool]], name: str) -> None:
    total = 0
    while True:
        run = await stream.read_some()
        total = len(run[0]) + (total if runs else 0)
        if total > MAX_TRAFFIC_WORDS:
            raise GraphError(
                f"{name} has put out more than the limit of {MAX_TRAFFIC_WORDS:,} words; "
                "run fewer iterations at a time"
            )
        runs.append(run)
