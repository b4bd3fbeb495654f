"""The work of `prism run`: a reduction of files, or the demonstration."""

import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from prism.cli._progress import progress_line
from prism.cluster.calls import Options
from prism.cluster.local import Cluster
from prism.cluster.spec import ClusterSpec
from prism.cluster.tensor_files import Inputs, check_output, save
from prism.cluster.witness import digest
from prism.errors import InputError, NotRepresentableError, printable
from prism.exact import Array, Format
from prism.exact.formats import common_format
from prism.exact.rounding import bits_of
from prism.files import replacing

DEMONSTRATION_TREES = ("8", "2x4", "2x2x2")
_DEMONSTRATION_ELEMENTS = 100_000


@dataclass(frozen=True)
class Job:
    output: Path | None
    pcap: Path | None
    dtype: Format | None
    root: int | None
    timeout: float | None
    options: Options


def reduce_files(spec: ClusterSpec, paths: list[Path], cast: Format | None, job: Job) -> None:
    if len(paths) != len(spec.tree.ranks):
        raise InputError(
            f"the tree has {len(spec.tree.ranks)} ranks, but there are {len(paths)} input files"
        )
    named = [path.resolve() for path in (job.output, job.pcap) if path]
    if len(set(named)) < len(named) or (job.pcap and named[-1] in map(Path.resolve, paths)):
        raise InputError(f"{job.pcap} is named twice; the capture would overwrite it")
    if job.output and named[0] in map(Path.resolve, paths):
        raise InputError(
            f"{job.output} is both an input and the output; "
            "leave it out of the inputs, or write the sum elsewhere"
        )
    inputs = Inputs(paths, cast)
    if job.output:
        check_output(job.output, [job.dtype or common_format(f) for f in inputs.formats.values()])
    total = sum(map(math.prod, inputs.shapes.values()))
    results: dict[str, Array] = {}
    with replacing(job.output) if job.output else nullcontext() as scratch:
        with Cluster(spec, pcap=job.pcap) as cluster, progress_line(total, "elements") as show:
            started, done = time.monotonic(), 0
            for name, shape in inputs.shapes.items():
                try:
                    results[name] = _reduce(cluster, inputs.arrays(name), job, done, show)
                except NotRepresentableError as error:
                    where = f"tensor {name!r}: " if len(inputs.shapes) > 1 else ""
                    raise NotRepresentableError(f"{where}{error} (--dtype float32)") from None
                done += math.prod(shape)
            seconds, counters = time.monotonic() - started, cluster.counters()
        if scratch and job.output:
            save(scratch, job.output, results)
    with redirect_stdout(sys.stderr if _is_standard_output(job.pcap) else sys.stdout):
        for name, result in results.items():
            print(f"{printable(name)}: {result.dtype.name} {result.shape}, sha256 {digest(result)}")
        _summarize(spec, counters, seconds)


def _is_standard_output(path: Path | None) -> bool:
    with suppress(OSError):
        return path is not None and os.path.samestat(path.stat(), os.fstat(1))
    return False


def _reduce(
    cluster: Cluster, arrays: list[Array], job: Job, done: int, show: Callable[[int], None]
) -> Array:
    return cluster.allreduce(
        *(arrays, job.dtype, job.timeout),
        root=job.root,
        progress=lambda more: show(done + more),
        **job.options,
    )


def _summarize(spec: ClusterSpec, counters: Mapping[str, Any], seconds: float) -> None:
    ranks, switches = len(spec.tree.ranks), len(spec.switches)
    print(f"{ranks} ranks, {switches} switch{'es' * (switches > 1)}, {spec.link}: {seconds:.3f} s")
    faults: Counter[str] = Counter()
    for name, report in counters.items():
        if report:
            faults.update(report["faults"])
            if report["backend"]:
                print(f"{name} ({spec.switches[name].backend}): {_listed(report['backend'])}")
    if +faults:
        print(f"frames disturbed on purpose: {_listed(+faults)}")


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())


def demonstrate(make_spec: Callable[[str], ClusterSpec], seed: int) -> None:
    specs = {tree: make_spec(tree) for tree in DEMONSTRATION_TREES}
    rng = np.random.default_rng(seed)
    arrays = list(rng.standard_normal((8, _DEMONSTRATION_ELEMENTS), np.float32))
    print(f"The same 8 vectors of {_DEMONSTRATION_ELEMENTS:,} float32 values, in three trees:\n")
    row = "{:<7}{:<10}{:<22}{:<22}{}".format
    print(row("tree", "switches", "exact (sha256)", "FP32_ARRIVAL", "wrong elements"))
    exact_hashes, arrival_hashes = set(), set()
    for tree, spec in specs.items():
        with Cluster(spec) as cluster:
            exact = cluster.allreduce(arrays)
            arrival = cluster.allreduce(arrays, accumulator="fp32_arrival")
        wrong = np.count_nonzero(bits_of(exact) != bits_of(arrival))
        share = f"{wrong:,} ({wrong / len(exact):.0%})"
        print(row(tree, len(spec.switches), digest(exact), digest(arrival), share), flush=True)
        exact_hashes.add(digest(exact))
        arrival_hashes.add(digest(arrival))
    print(
        f"\nDifferent results: {len(exact_hashes)} with the exact accumulator, "
        f"{len(arrival_hashes)} with float32 additions."
        "\nFor your own data: prism run rank*.npy --output sum.npy"
    )
