"""Allreduce under loss, length, repetition and changing data, and how fast it starts."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import prism
from benchmarks.exact_sum import GRADIENTS
from benchmarks.timing import best_times, report
from prism.cluster.bench import Barrier, Case, in_ranks, measure
from prism.exact import Format

MIB = 1 << 20


def memory(pid: int | str, field: str = "VmHWM") -> float:
    """In MiB. The peak counts the ranks' shared pages that a switch has read."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def timed(case: Case, link: str, rounds: int = 5, **options: object) -> tuple[float, float]:
    with prism.Cluster("4", link, **options) as cluster:
        [row] = measure(cluster, [case], rounds)
        assert row.is_exact
        return row.seconds, memory(cluster.pids["root"])


def loss() -> None:
    for link in ("shm", "udp"):
        clean, lossy, awful = (
            timed(Case(25 * MIB), link, rounds, faults=faults)[0]
            for rounds, faults in (
                (15, prism.Faults()),
                (15, prism.Faults(loss=0.01)),
                (1, prism.Faults(loss=0.2, duplicate=0.05, reorder=0.05)),
            )
        )
        figure = f"{clean / lossy:.2f} of the loss-free speed"
        report(f"25 MiB at 1% loss, `{link}`", figure, "at least 0.5", clean >= lossy / 2)
        work = f"The same at 20% loss, 5% duplication and reordering, `{link}`"
        report(work, f"exact in {awful:.1f} s", "exact", True)


def length() -> None:
    (short, small), (long, large) = (timed(Case(n * MIB), "shm", 2) for n in (100, 1024))
    ratio = long / 1024 / (short / 100)
    report("Time an element, 1 GiB over 100 MiB", f"{ratio:.2f}", "at most 1.2", ratio <= 1.2)
    figure = f"{small:.0f} and {large:.0f} MiB"
    is_flat = large < 150 and large < 1.1 * small
    report("A switch's peak memory, at 100 MiB and 1 GiB", figure, "the same, under 150", is_flat)


def repetition() -> None:
    def work(rank: int, _: Barrier) -> Iterator[float]:
        with prism.connect(cluster.address, rank) as comm:
            for calls in (10_000, 90_000):
                for _ in range(calls):
                    comm.allreduce(np.ones(256, np.float32))
                yield memory("self", "VmRSS")

    with prism.Cluster("2") as cluster:
        early, late = (
            [*ranks, *(memory(pid, "VmRSS") for pid in cluster.pids.values())]
            for ranks in in_ranks(2, work)
        )
    growth = max(after - before for before, after in zip(early, late, strict=True))
    report(
        "Growth of any process from call 10,000 to 100,000", f"{growth:.1f} MiB", "flat", growth < 1
    )


def changing_shapes(cluster: prism.Cluster, lengths: list[int]) -> float:
    def work(rank: int, barrier: Barrier) -> Iterator[float]:
        values = np.random.default_rng(rank).standard_normal(max(lengths), np.float32)
        out = np.empty_like(values)
        with prism.connect(cluster.address, rank) as comm:
            barrier()
            start = time.perf_counter()
            for length in lengths:
                comm.allreduce(values[:length], out=out[:length])
            yield time.perf_counter() - start

    [times] = in_ranks(cluster.size, work)
    return max(times) / sum(lengths)


def neighbours() -> None:
    """Each kind of data beside normal FP32 data with as many elements, through one switch."""
    lanes, rng = 1 << 20, np.random.default_rng(0)

    with prism.Cluster("4") as cluster:
        formats = {"FP16": Format.FP16, "BF16": Format.BF16}
        cases = {"FP32": Case(4 * lanes), "An odd length": Case(4 * lanes - 49380)}
        cases |= {name: Case(2 * lanes, format) for name, format in formats.items()}
        cases["INT8"] = Case(lanes, Format.INT8)
        rows = dict(zip(cases, measure(cluster, list(cases.values()), 5), strict=True))
        ratios = {name: row.seconds / row.case.elements for name, row in rows.items()}
        ratios = {name: ratios[name] / ratios["FP32"] for name in list(ratios)[1:]}
        normal = list(rng.standard_normal((4, lanes), np.float32))
        kinds = {
            "Mixed formats": [x.astype(t) for x, t in zip(normal, "efbf", strict=True)],
            "Sparse data": [x * (rng.random(lanes) < 0.1) for x in normal],
            "Wide-range data": [np.ldexp(x, rng.integers(-140, 120, lanes)) for x in normal],
        }
        for name, arrays in kinds.items():
            ours, peer = best_times(*(partial(cluster.allreduce, a) for a in (arrays, normal)))
            ratios[name] = ours / peer
        for size, base, calls in (("1 KiB", 256, 200), ("4 MiB", lanes, 30)):
            lengths = list(range(base - calls // 2, base + calls // 2))
            ratios[f"A new shape at every call, {size}"] = statistics.median(
                changing_shapes(cluster, lengths) / changing_shapes(cluster, [base] * calls)
                for _ in range(7)
            )
    for name, ratio in ratios.items():
        report(name, f"{ratio:.1f} times FP32's time an element", "at most 3", ratio <= 3)


def start_up() -> None:
    def python(*arguments: object) -> partial[object]:
        command = [sys.executable, *map(str, arguments)]
        return partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)

    ours, bare = best_times(python("-m", "prism", "--help"), python("-c", "pass"))
    figure = f"{ours - bare:.3f} s more than bare Python"
    report("`prism --help`", figure, "at most 0.15", ours - bare <= 0.15)
    if GRADIENTS.exists():
        with tempfile.TemporaryDirectory() as folder:
            options = (
                "--tree",
                "2x4",
                "--output",
                f"{folder}/sum.npy",
                "--pcap",
                f"{folder}/run.pcap",
            )
            run = python("-m", "prism", "run", *sorted(GRADIENTS.glob("*.npy")), *options)
            ours, peer = best_times(run, python("-c", "import numpy, aiohttp"), rounds=3)
        figure = f"{ours:.2f} s, {ours / peer:.1f} times `import numpy, aiohttp`"
        report("`prism run` on real gradients, `2x4`", figure, "under 10", ours < 10 * peer)


if __name__ == "__main__":
    for part in (loss, length, repetition, neighbours, start_up):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
