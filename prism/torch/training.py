"""Gradients that do not depend on buckets, trees or, with the accumulator, the number of ranks."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from numbers import Real

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from prism.errors import InputError
from prism.exact.partial import PartialSum
from prism.torch.group import prism_group
from prism.torch.host import EXACT_TYPES, array_of, divide

_KEPT_TERMS = 2  # this many take no more memory than their sum does, and save a pass


def allreduce_hook(
    group: dist.ProcessGroup | None, bucket: dist.GradBucket
) -> torch.futures.Future[Tensor]:
    """For `register_comm_hook`: the exact sum, rounded, then divided by the number of ranks.

    DDP itself divides first, which rounds every rank's gradient unless that number is a power of 2.
    """
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp(dist.ReduceOp.AVG)
    # After the last bucket there is nothing left to overlap with.
    options.asyncOp = not bucket.is_last()
    ours, buffer = prism_group(group, "allreduce_hook"), bucket.buffer()
    ours.adopt(buffer)
    return ours.allreduce([buffer], options).get_future().then(_first)


def _first(future: torch.futures.Future[list[Tensor]]) -> Tensor:
    return future.value()[0]


class GradientAccumulator:
    """Sums micro-batches' gradients over all ranks with one rounding, however they are dealt out.

    It takes the place of DDP's reduction, and switches that off in a DDP model.
    """

    def __init__(
        self, model: nn.Module, group: dist.ProcessGroup | None = None, bucket_cap_mb: float = 25
    ) -> None:
        if not bucket_cap_mb > 0:
            raise InputError(f"bucket_cap_mb is {bucket_cap_mb}, but must be positive")
        if isinstance(model, DistributedDataParallel):
            group = model.process_group if group is None else group
        self._group = prism_group(group, "GradientAccumulator")
        parameters = dict(model.named_parameters())
        self._frozen = {name: each for name, each in parameters.items() if not each.requires_grad}
        trained = {name: each for name, each in parameters.items() if each.requires_grad}
        self._buckets = list(_make_buckets(trained, bucket_cap_mb * 2**20))
        # Left in place, a result would join the next step's first term on every rank.
        self._holding_results: list[Tensor] = []
        self._accumulators = [get_gradient_edge(each).node for each in trained.values()]
        for node in self._accumulators:
            node.register_prehook(partial(_clear, self._holding_results))
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                module.require_backward_grad_sync = module.require_forward_param_sync = False

    def add(self) -> None:
        """Takes the gradients of one backward pass as a term, and clears them."""
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise InputError(f"{name} has been unfrozen; make a new GradientAccumulator")
        for bucket in self._buckets:
            bucket.add()

    def allreduce(self, divide_by: float = 1) -> None:
        """Sets each gradient to the sum of all ranks' terms, rounded, then divided; and restarts.

        Every rank calls it, even one with no terms. A gradient that no term had is None. The next
        backward pass clears the gradients first.
        """
        if not (isinstance(divide_by, Real) and 0 < float(divide_by) < math.inf):
            raise InputError(f"divide_by is {divide_by!r}, but must be a positive number")
        sums = [bucket.take() for bucket in self._buckets]
        for bucket, terms in zip(self._buckets, sums, strict=True):
            total = bucket.empty()
            self._group.allreduce_terms(terms, total)
            bucket.hand_out(total, divide_by)
        self._holding_results[:] = [each for bucket in self._buckets for each in bucket.parameters]


def _clear(parameters: list[Tensor], gradients: object) -> None:
    while parameters:
        parameters.pop().grad = None


def _make_buckets(parameters: Mapping[str, Tensor], cap_bytes: float) -> Iterator[_Bucket]:
    waiting: dict[torch.dtype, list[Tensor]] = {}
    sizes: Counter[torch.dtype] = Counter()
    for name, parameter in parameters.items():
        dtype = parameter.dtype
        if dtype not in EXACT_TYPES:
            raise InputError(f"{name} is {dtype}, but must be float32, float16 or bfloat16")
        if hasattr(parameter, "device_mesh"):
            raise InputError(f"{name} is sharded, but every rank must hold the whole model")
        waiting.setdefault(dtype, []).append(parameter)
        sizes[dtype] += parameter.nbytes
        if sizes[dtype] >= cap_bytes:
            del sizes[dtype]
            yield _Bucket(waiting.pop(dtype))
    yield from map(_Bucket, waiting.values())


class _Bucket:
    """Parameters of one type, whose gradients form one vector.

    After them comes one element a parameter, which counts the terms that had its gradient.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self._sizes = [parameter.numel() for parameter in self.parameters]
        self._length = sum(self._sizes)
        self._ones = torch.ones(len(parameters), dtype=parameters[0].dtype, device="cpu")
        self._sum = PartialSum()

    def empty(self) -> Tensor:
        return self._ones.new_empty(self._length + len(self._ones))

    def add(self) -> None:
        pieces, counts = [], self._ones.clone()
        for index, parameter in enumerate(self.parameters):
            if (gradient := parameter.grad) is None:
                # Only -0 leaves every sum as it is.
                pieces.append(counts.new_full((parameter.numel(),), -0.0))
                counts[index] = 0
            else:
                pieces.append(gradient.to_dense().cpu().reshape(-1))
                parameter.grad = None
        with torch.no_grad():
            self._sum.add(array_of(torch.cat([*pieces, counts])), keep=_KEPT_TERMS)

    def take(self) -> PartialSum:
        total, self._sum = self._sum, PartialSum()
        if not total.count:
            total.add(array_of(self.empty().fill_(-0.0)), keep=1)
        return total

    def hand_out(self, total: Tensor, divisor: float) -> None:
        values, counts = total[: self._length], total[self._length :].tolist()
        if divisor != 1:
            divide(values, divisor)
        pieces = values.split(self._sizes)
        for parameter, piece, count in zip(self.parameters, pieces, counts, strict=True):
            gradient = piece.view(parameter.shape)
            if count and not (parameter.is_cpu and parameter.is_contiguous()):
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient if count else None
