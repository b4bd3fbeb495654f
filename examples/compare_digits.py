"""Runs train_digits.py in many ways, and fails unless PRISM ends with one set of weights.

python examples/compare_digits.py
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
import torch.multiprocessing as multiprocessing
from train_digits import train


class Run(NamedTuple):
    processes: int
    bucket_mb: float = 25
    tree: str = ""
    loss: float = 0


RUNS = [
    *map(Run, (1, 2, 3, 4, 8)),
    Run(4, bucket_mb=0.01),
    Run(4, tree="2x2"),
    Run(4, loss=0.05),
]


def work(rank, backend, run, steps, folder):
    os.environ.update(PRISM_TREE=run.tree, PRISM_LOSS=str(run.loss))
    store = dist.FileStore(str(folder / "store"), run.processes)
    dist.init_process_group(backend, store=store, rank=rank, world_size=run.processes)
    digest, _ = train(steps, run.bucket_mb)
    (folder / f"{rank}.hash").write_text(digest)
    dist.barrier()
    dist.destroy_process_group()


def hashes_of(backend, run, steps):
    with tempfile.TemporaryDirectory() as name:
        arguments = backend, run, steps, Path(name)
        multiprocessing.start_processes(work, arguments, run.processes, start_method="forkserver")
        return {path.read_text() for path in Path(name).glob("*.hash")}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    # Each of these takes seconds to import, so that is done once and not in every process.
    multiprocessing.set_forkserver_preload(["prism.torch", "sklearn.datasets", "torch._dynamo"])
    row = "{:>9}  {:>9}  {:>4}  {:>4}  {:16}  {}".format
    print(row("processes", "bucket MB", "tree", "loss", "prism", "gloo"))
    all_ours, all_gloos = set(), set()
    for run in RUNS:
        ours = hashes_of("prism", run, steps)
        gloos = set() if run.tree or run.loss else hashes_of("gloo", run, steps)
        all_ours |= ours
        all_gloos |= gloos
        setting = run.processes, run.bucket_mb, run.tree or run.processes, f"{run.loss:.0%}"
        print(row(*setting, " ".join(ours), " ".join(gloos) or "-"), flush=True)
    print(f"distinct hashes: prism {len(all_ours)}, gloo {len(all_gloos)}")
    return len(all_ours) != 1


if __name__ == "__main__":
    sys.exit(main())
