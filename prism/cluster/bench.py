"""Times allreduce from rank processes. Peers are timed with the same loop, in `benchmarks/`.

A round is a barrier and then back-to-back calls, each in place on fresh normal data. Its time runs
from the first rank's start to the last rank's end. The figure is the median round, for one call.
"""

import hashlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import numpy as np

from prism.cluster.communicator import connect
from prism.cluster.local import Cluster
from prism.errors import MemberLostError, PrismError
from prism.exact import Array, Format, exact_sum
from prism.exact.formats import DTYPES

Barrier = Callable[[], object]
_ROUND_BYTES = 64 << 20
_MOST_CALLS = 300
_WARM_ROUNDS = 1


class Case(NamedTuple):
    size: int  # bytes at each rank
    format: Format = Format.FP32

    @property
    def elements(self) -> int:
        return max(1, self.size // DTYPES[self.format].itemsize)

    def values(self, rank: int) -> Array:
        rng = np.random.default_rng(rank)
        if self.format == Format.INT8:  # so that any number of ranks cannot overflow
            most = int(rank < 127)
            return rng.integers(-most, most + 1, self.elements, np.int8)
        return rng.standard_normal(self.elements, np.float32).astype(DTYPES[self.format])


class Sample(NamedTuple):
    """One rank's view of one case."""

    rounds: list[tuple[float, float]]
    calls: int
    digest: str


@dataclass(frozen=True)
class Row:
    case: Case
    seconds: float
    is_exact: bool

    @property
    def bandwidth(self) -> float:
        """Algorithm bandwidth: one rank's bytes a second."""
        return self.case.elements * DTYPES[self.case.format].itemsize / self.seconds


def sample(
    case: Case,
    rank: int,
    barrier: Barrier,
    allreduce: Callable[[Any], object],
    rounds: int,
    wrap: Callable[[Array], Any] = lambda array: array,
    most_calls: int = _MOST_CALLS,
) -> Sample:
    """`allreduce` sums in place whatever `wrap` makes of an array."""
    values = case.values(rank)
    calls = min(most_calls, max(2, _ROUND_BYTES // values.nbytes))
    buffers = np.empty((calls, len(values)), values.dtype)
    arguments = list(map(wrap, buffers))
    times = []
    for _ in range(_WARM_ROUNDS + rounds):
        barrier()
        buffers[...] = values
        barrier()
        start = time.monotonic()
        for argument in arguments:
            allreduce(argument)
        times.append((start, time.monotonic()))
    barrier()
    return Sample(times[_WARM_ROUNDS:], calls, _digest(buffers[-1]))


def summarize(case: Case, samples: Sequence[Sample]) -> Row:
    spans = [
        max(end for _, end in times) - min(start for start, _ in times)
        for times in zip(*(each.rounds for each in samples), strict=True)
    ]
    expected = _digest(exact_sum(case.values(rank) for rank in range(len(samples))))
    is_exact = all(each.digest == expected for each in samples)
    return Row(case, statistics.median(spans) / samples[0].calls, is_exact)


def _digest(array: Array) -> str:
    return hashlib.sha256(array.view(np.uint8).data).hexdigest()


def in_ranks(count: int, work: Callable[[int, Barrier], Iterator[Any]]) -> Iterator[list[Any]]:
    """Forks ranks, and gives what they yield in step. They pause while the caller works."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(count)
    pipes: list[Connection] = []
    processes = []

    def serve(rank: int, pipe: Connection) -> None:
        for other in pipes:
            other.close()
        with suppress(KeyboardInterrupt, EOFError, OSError):
            try:
                for item in work(rank, lambda: barrier.wait(600)):
                    pipe.send(item)
                    pipe.recv()
                pipe.send(StopIteration())
            except PrismError as error:
                pipe.send(error)

    try:
        for rank in range(count):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            processes.append(context.Process(target=serve, args=(rank, theirs)))
            processes[-1].start()
            theirs.close()
        while not isinstance((items := _gather(pipes))[0], StopIteration):
            yield items
            for pipe in pipes:
                pipe.send(None)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _gather(pipes: Sequence[Connection]) -> list[Any]:
    items: dict[Any, Any] = {}
    while len(items) < len(pipes):
        pipe: Any
        for pipe in wait([pipe for pipe in pipes if pipe not in items]):
            try:
                items[pipe] = pipe.recv()
            except EOFError:
                raise MemberLostError(f"rank {pipes.index(pipe)} stopped") from None
            if isinstance(items[pipe], PrismError):
                raise items[pipe]
    return [items[pipe] for pipe in pipes]


def measure(
    cluster: Cluster, cases: Sequence[Case], rounds: int, most_calls: int = _MOST_CALLS
) -> Iterator[Row]:
    address, token = cluster.address, cluster.launcher.address.token

    def work(rank: int, barrier: Barrier) -> Iterator[Sample]:
        with connect(address, rank, token=token) as comm:

            def in_place(x: Array) -> None:
                comm.allreduce(x, out=x)

            for case in cases:
                yield sample(case, rank, barrier, in_place, rounds, most_calls=most_calls)

    for index, samples in enumerate(in_ranks(cluster.size, work)):
        yield summarize(cases[index], samples)
