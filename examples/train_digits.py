"""Trains a small CNN on handwritten digits, and prints a hash of its weights.

    torchrun --nproc-per-node 4 examples/train_digits.py

With PRISM the hash is the same for any number of processes. With `--backend gloo` it is not.

Data: E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten Digits", UCI Machine Learning
Repository, 1998 (CC BY 4.0), as bundled with scikit-learn.
"""

import argparse
import hashlib
from contextlib import nullcontext

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import prism.torch

MICRO_BATCHES = 8
IMAGES = 16  # in a micro-batch


class Training:
    def __init__(self, bucket_mb=25.0, group=None):
        torch.set_num_threads(1)  # local kernels split their sums among threads
        torch.manual_seed(0)
        digits = load_digits()
        self.images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
        self.labels = torch.tensor(digits.target)
        self.model = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            *(nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)),
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)
        self.sampler = torch.Generator().manual_seed(1)
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if dist.get_backend(group) == "prism":
            self.accumulator = prism.torch.GradientAccumulator(self.model, group, bucket_mb)
            self.find_gradients = self.with_accumulator
        else:
            self.ddp = DistributedDataParallel(
                self.model, process_group=group, bucket_cap_mb=bucket_mb
            )
            self.find_gradients = self.with_ddp

    def step(self):
        # Every rank draws the same micro-batches, and works on its share of them.
        batches = torch.randint(len(self.labels), (MICRO_BATCHES, IMAGES), generator=self.sampler)
        self.optimizer.zero_grad()
        self.find_gradients(batches[self.rank :: self.size])
        self.optimizer.step()

    def with_accumulator(self, batches):
        for batch in batches:
            self.loss(self.model, batch).backward()
            self.accumulator.add()
        self.accumulator.allreduce(divide_by=MICRO_BATCHES)

    def with_ddp(self, batches):
        """The usual way: each rank adds up its own gradients, and DDP averages those sums."""
        for number, batch in enumerate(batches, 1):
            with nullcontext() if number == len(batches) else self.ddp.no_sync():
                (self.loss(self.ddp, batch) * (self.size / MICRO_BATCHES)).backward()

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(self.images[batch]), self.labels[batch])

    @torch.no_grad()
    def summary(self):
        weights = nn.utils.parameters_to_vector(self.model.parameters())
        accuracy = (self.model(self.images).argmax(1) == self.labels).float().mean()
        return hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16], float(accuracy)


def train(steps, bucket_mb):
    """The hash of the final weights, and the accuracy on the training images."""
    training = Training(bucket_mb)
    for _ in range(steps):
        training.step()
    return training.summary()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["prism", "gloo"], default="prism")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--bucket-mb", type=float, default=25)
    options = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start it with torchrun, or run compare_digits.py")
    dist.init_process_group(options.backend)
    if options.backend == "gloo" and dist.get_world_size() > MICRO_BATCHES:
        parser.error(f"DDP needs a micro-batch for every process, so at most {MICRO_BATCHES}")
    digest, accuracy = train(options.steps, options.bucket_mb)
    if dist.get_rank() == 0:
        print(f"weights {digest}, training accuracy {accuracy:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
