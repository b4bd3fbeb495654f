"""Training steps on 4 processes, beside the same steps with Gloo."""

import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import prism.torch
from benchmarks.timing import report
from examples.train_digits import Training

PROCESSES = 4


def with_hook(ddp, group):
    if dist.get_backend(group) == "prism":
        ddp.register_comm_hook(group, prism.torch.allreduce_hook)
    return ddp


def digits_invariant(group):
    return Training(group=group).step


def digits_ddp(group):
    training = Training(group=group)
    ddp = DistributedDataParallel(training.model, process_group=group)
    training.ddp, training.find_gradients = with_hook(ddp, group), training.with_ddp
    return training.step


class Large:
    """10.5 M parameters, and micro-batches of 16."""

    def __init__(self):
        torch.manual_seed(0)
        layers = [each for _ in range(10) for each in (nn.Linear(1024, 1024), nn.Tanh())]
        self.model = nn.Sequential(*layers)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        torch.manual_seed(1 + dist.get_rank())

    def backward(self, model):
        nn.functional.mse_loss(model(torch.randn(16, 1024)), torch.randn(16, 1024)).backward()


def large_ddp(group, hook=with_hook, micro_batches=1):
    large = Large()
    ddp = hook(DistributedDataParallel(large.model, process_group=group), group)

    def step():
        large.optimizer.zero_grad()
        with ddp.no_sync():
            for _ in range(micro_batches - 1):
                large.backward(ddp)
        large.backward(ddp)
        large.optimizer.step()

    return step


def large_ddp_unhooked(group):
    return large_ddp(group, lambda ddp, group: ddp)


def large_invariant(group):
    if dist.get_backend(group) == "gloo":
        return large_ddp(group, micro_batches=2)
    large = Large()
    accumulator = prism.torch.GradientAccumulator(large.model, group)

    def step():
        for _ in range(2):
            large.backward(large.model)
            accumulator.add()
        accumulator.allreduce(divide_by=2 * PROCESSES)
        large.optimizer.step()

    return step


# The work, how to set it up, the steps in a round, the rounds, and whether it has a target.
CASES = [
    ("digits, DDP with the hook", digits_ddp, 20, 7, True),
    ("digits, `GradientAccumulator`", digits_invariant, 20, 7, True),
    ("10 M parameters, DDP with the hook", large_ddp, 2, 5, True),
    ("10 M parameters, DDP alone", large_ddp_unhooked, 2, 5, True),
    ("10 M parameters, `GradientAccumulator`, 2 terms a rank", large_invariant, 1, 2, False),
]


def step_times(steps, count, rounds):
    """The median time of each, taken in turns after one round to warm up."""
    times = [[] for _ in steps]
    for _ in range(1 + rounds):
        for step, its_times in zip(steps, times, strict=True):
            dist.barrier()
            start = time.perf_counter()
            for _ in range(count):
                step()
            dist.barrier()
            its_times.append((time.perf_counter() - start) / count)
    return [statistics.median(each[1:]) for each in times]


def work(rank, folder, wanted):
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(f"{folder}/store", PROCESSES)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=PROCESSES)
    groups = dist.new_group(backend="prism"), dist.group.WORLD
    for name, set_up, count, rounds, has_target in CASES:
        if wanted not in name:
            continue
        ours, gloos = step_times([set_up(group) for group in groups], count, rounds)
        figure = f"{ours * 1e3:.1f} ms, Gloo {gloos * 1e3:.1f} ms: {ours / gloos:.2f}"
        if rank == 0 and has_target:
            report(name, figure, "at most 1", ours <= gloos)
        elif rank == 0:
            print(f"| {name} | {figure} | none | |", flush=True)
    dist.destroy_process_group()


def main():
    """An argument picks the cases whose names hold it."""
    multiprocessing.set_forkserver_preload(["examples.train_digits", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        arguments = folder, " ".join(sys.argv[1:])
        multiprocessing.start_processes(work, arguments, PROCESSES, start_method="forkserver")


if __name__ == "__main__":
    main()
