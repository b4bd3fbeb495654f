"""Processes that stand for the ranks of a torch job, and run whatever a test sends them.

They are forked from a server that has imported torch once, which saves seconds each.
"""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import ml_dtypes  # noqa: E402
import numpy as np  # noqa: E402
import torch.distributed as dist  # noqa: E402

import prism.torch  # noqa: E402, F401
from tests.oracle import assert_same_bits, expected_sum, random_values  # noqa: E402

TYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16}
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.fsdp"])


def _serve(rank, pipe, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    while request := pipe.recv():
        function, arguments = request
        try:
            pipe.send((function(rank, *arguments), None))
        except Exception, pytest.fail.Exception:
            pipe.send((None, f"rank {rank}: {traceback.format_exc(-4)}"))


def join(rank, size, path, timeout):
    store = dist.FileStore(path, -1)
    timeout = timedelta(seconds=timeout)
    dist.init_process_group("prism", store=store, rank=rank, world_size=size, timeout=timeout)


class Job:
    def __init__(self, size, **environment):
        self._folder = tempfile.TemporaryDirectory()
        self.size, self.store = size, f"{self._folder.name}/store"
        self.processes, self._pipes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            self._pipes.append(ours)
            self.processes.append(_CONTEXT.Process(target=_serve, args=(rank, theirs, environment)))
            self.processes[-1].start()
            theirs.close()

    def join(self, timeout=60):
        self.run(join, self.size, self.store, timeout)
        return self

    def run(self, function, *arguments, ranks=None):
        """What `function(rank, *arguments)` returns at each rank."""
        pipes = self._pipes if ranks is None else [self._pipes[rank] for rank in ranks]
        for pipe in pipes:
            pipe.send((function, arguments))
        answers = [pipe.recv() for pipe in pipes]
        if failures := [failure for _, failure in answers if failure]:
            pytest.fail("\n".join(failures), pytrace=False)
        return [result for result, _ in answers]

    def end(self, rank):
        """The process returns from its program, without destroying its groups."""
        self._pipes[rank].send(None)
        self.processes[rank].join()
        assert self.processes[rank].exitcode == 0

    def kill(self, rank):
        self.processes[rank].kill()
        self.processes[rank].join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for rank in range(self.size):
            self.kill(rank)
        self._folder.cleanup()


def descendants(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return children + [each for child in children for each in descendants(child)]


def to_tensor(array):
    dtype = next(kind for kind, ours in TYPES.items() if ours == array.dtype)
    return torch.from_numpy(array.copy().view(f"i{array.itemsize}")).view(dtype)


def to_array(tensor):
    bits = tensor.detach().contiguous().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits.numpy().view(TYPES[tensor.dtype])


def terms_of(dtype, size, length, seed=0):
    """Every rank's values: ordinary ones, then any bit patterns."""
    rng, ours, wild = np.random.default_rng(seed), TYPES[dtype], length // 3
    kinds = ("normal", length - wild), ("bits", wild)
    return [
        np.concatenate([random_values(rng, ours, count, kind) for kind, count in kinds])
        for _ in range(size)
    ]


def expected(terms, divisor=1):
    """The exact sum, rounded, then divided. A float64 quotient is wide enough to round again."""
    total = expected_sum(terms)
    with np.errstate(invalid="ignore"):
        return (total.astype(np.float64) / divisor).astype(total.dtype)


def assert_bits(tensor, array):
    assert_same_bits(to_array(tensor), array)
