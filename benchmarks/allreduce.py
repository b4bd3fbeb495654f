"""Exact allreduce beside Gloo and Open MPI, both inexact, in one run and with one timing loop.

The peers get loopback and one thread a rank. Both spin where ranks outnumber the cores. So MPI
yields when idle, and Gloo is also run "tuned": under SCHED_BATCH, the better of pinned and not.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

import numpy as np
import torch
import torch.distributed as dist

import prism
import prism.torch
from benchmarks.timing import best_times, report
from prism.cluster.bench import Barrier, Case, Sample, in_ranks, measure, sample, summarize
from prism.exact import Array, Format, Sum

KIB, MIB = 1 << 10, 1 << 20
SIZES = (KIB, 256 * KIB, 4 * MIB, 25 * MIB)
CASES = [Case(size, format) for format in (Format.FP32, Format.BF16) for size in SIZES]
LARGE = Case(25 * MIB)
# By the number of ranks: a link, a tree, and the most that LARGE may take there, in Gloo's times.
OTHER_WAYS = {4: [("udp", "4", 1)], 8: [("shm", "2x4", 3), ("udp", "2x4", 5)]}
# The same for sizes through one switch, in the times of MPI over TCP.
MPI_LIMITS = {4: {KIB: 3, 4 * MIB: 1, 25 * MIB: 1}, 8: {4 * MIB: 1, 25 * MIB: 1}}
PASSES, ROUNDS, MOST_CALLS = 3, 5, 60


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype == np.float32:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def through_torch(
    backend: str, ranks: int, cases: Sequence[Case], batch: bool = False, pin: bool = False
) -> dict[Case, float]:
    def work(rank: int, barrier: Barrier) -> Iterator[Sample]:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        if batch:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        if pin:
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, {cores[rank % len(cores)]})
        dist.init_process_group(backend, f"file://{folder}/store", world_size=ranks, rank=rank)
        for case in cases:
            yield sample(case, rank, barrier, dist.all_reduce, ROUNDS, as_tensor, MOST_CALLS)
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        rows = [summarize(cases[i], samples) for i, samples in enumerate(in_ranks(ranks, work))]
    assert backend == "gloo" or all(row.is_exact for row in rows)
    return {row.case: row.seconds for row in rows}


def through_connect(tree: object, cases: Sequence[Case], **options: object) -> dict[Case, float]:
    with prism.Cluster(str(tree), **options) as cluster:
        rows = list(measure(cluster, cases, ROUNDS, MOST_CALLS))
    assert all(row.is_exact for row in rows)
    return {row.case: row.seconds for row in rows}


def through_mpi(ranks: int, transport: str) -> dict[Case, float]:
    """FP32 only: MPI has no bfloat16."""
    if not (shutil.which("mpirun") and find_spec("mpi4py")):
        return {}
    settings = {"pml": "ob1", "btl": f"self,{transport}", "btl_tcp_if_include": "lo"}
    settings |= {"oob_tcp_if_include": "lo", "mpi_yield_when_idle": "1"}
    command = ["mpirun", "--oversubscribe", "--allow-run-as-root", "-n", str(ranks)]
    command += [word for pair in settings.items() for word in ("--mca", *pair)]
    command += [sys.executable, "-m", "benchmarks.mpi_rank", *map(str, (ROUNDS, *SIZES))]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {Case(size): seconds for size, seconds in map(json.loads, lines.splitlines())}


def bare_work(ranks: int) -> float:
    """The least that `LARGE` can take: two copies a rank and the sum, spread over all cores."""
    vectors = [LARGE.values(rank) for rank in range(ranks)]
    shared, total = [vector.copy() for vector in vectors], np.zeros_like(vectors[0])

    def work() -> None:
        for vector, copy in zip(vectors, shared, strict=True):
            copy[...] = vector
        Sum(shared).round(total)
        for vector in vectors:
            vector[...] = total

    return best_times(work)[0] / len(os.sched_getaffinity(0))


def milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.{2 if seconds < 0.01 else 1}f}"


def one_pass(ranks: int) -> dict[str, dict[Case, float]]:
    times = {
        "connect": through_connect(ranks, CASES),
        "Gloo": through_torch("gloo", ranks, CASES),
        "torch": through_torch("prism", ranks, CASES),
        "batch": through_torch("gloo", ranks, CASES, batch=True),
        "pinned": through_torch("gloo", ranks, CASES, batch=True, pin=True),
        "tcp": through_mpi(ranks, "tcp"),
        "shared": through_mpi(ranks, "vader"),
        "bare": {LARGE: bare_work(ranks)},
    }
    for link, tree, _ in OTHER_WAYS[ranks]:
        times[f"tree {tree}, `{link}`"] = through_connect(tree, [LARGE], link=link)
    return times


def medians(ranks: int) -> dict[str, dict[Case, float]]:
    """Over several passes, so that a busy spell of the host does not fall on one side alone."""
    passes = []
    for index in range(PASSES):
        print(f"{ranks} ranks, pass {index + 1} of {PASSES}", file=sys.stderr)
        passes.append(one_pass(ranks))
    times = {
        name: {case: statistics.median(each[name][case] for each in passes) for case in cases}
        for name, cases in passes[0].items()
    }
    times["tuned Gloo"] = {case: min(times["batch"][case], times["pinned"][case]) for case in CASES}
    return times


def main() -> None:
    peers = "Gloo | Gloo, tuned | MPI, TCP | MPI, shared"
    print(f"| Ranks | Type | Size | `connect` | torch | {peers} | Over Gloo | Over tuned |")
    print("|---:|---|" + "---:|" * 9)
    measured = {ranks: medians(ranks) for ranks in OTHER_WAYS}
    columns = "connect", "torch", "Gloo", "tuned Gloo", "tcp", "shared"
    for ranks, by_name in measured.items():
        for case in CASES:
            times = [by_name[name].get(case) for name in columns]
            speeds = [f"{peer / times[0]:.1f}, {peer / times[1]:.1f}" for peer in times[2:4]]
            cells = [ranks, case.format.name, size_name(case), *map(milliseconds, times), *speeds]
            print("|", " | ".join(map(str, cells)), "|")
    print()
    for ranks, times in measured.items():
        for size, limit in MPI_LIMITS[ranks].items():
            case, work = Case(size), f"{size_name(Case(size))}, {ranks} ranks"
            compare(work, times["connect"][case], "MPI over TCP", times["tcp"].get(case), limit)
        for link, tree, limit in OTHER_WAYS[ranks]:
            way = f"tree {tree}, `{link}`"
            for peer in ("Gloo", "tuned Gloo"):
                compare(f"25 MiB, {way}", times[way][LARGE], peer, times[peer][LARGE], limit)
    print()
    for ranks, times in measured.items():
        bare, share = times["bare"][LARGE], times["bare"][LARGE] / times["Gloo"][LARGE]
        print(f"Bare work, {ranks} ranks: {milliseconds(bare)} ms, {share:.2f} of Gloo's time")


def size_name(case: Case) -> str:
    return f"{case.size // MIB} MiB" if case.size >= MIB else f"{case.size // KIB} KiB"


def compare(work: str, ours: float, peer: str, theirs: float | None, limit: float) -> None:
    if theirs is None:
        print(f"| {work} | not measured: {peer} needs openmpi-bin and mpi4py | | |")
        return
    figure = f"{milliseconds(ours)} ms, {ours / theirs:.2f} times the time of {peer}"
    report(work, figure, f"at most {limit}", ours <= limit * theirs)


if __name__ == "__main__":
    main()
