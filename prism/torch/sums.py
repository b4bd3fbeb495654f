"""Every floating-point reduction as one sum of a flat vector, of which a rank keeps a part."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from prism.errors import InputError
from prism.torch.doubles import sum_rows
from prism.torch.errors import for_torch
from prism.torch.gloo import Gloo
from prism.torch.host import EXACT_TYPES, array_of, divide, is_plain, packed, write
from prism.torch.switches import Seat
from prism.torch.work import Job

_OPS = dist.ReduceOp.RedOpType
SUM, AVG = _OPS.SUM, _OPS.AVG
_SUMS = (SUM, AVG, _OPS.PREMUL_SUM)


class Share(NamedTuple):
    """A tensor that gets the elements of the sum from `start` on."""

    tensor: Tensor
    start: int


def is_sum(inputs: Sequence[Tensor], op: Any) -> bool:
    """False if any order gives the same result. Raises if no order is the right one."""
    if not any([tensor.is_floating_point() or tensor.is_complex() for tensor in inputs]):
        return False
    kind, dtype = op.op, _real(inputs[0]).dtype
    if kind == _OPS.PRODUCT:
        problem = f"a product of {dtype} depends on its order; reduce logarithms, or gather"
    elif kind not in _SUMS:
        return False
    elif any([tensor.layout is not torch.strided for tensor in inputs]):
        problem = "a sparse tensor has no reproducible sum; make it dense"
    elif other := next((t.dtype for t in inputs if t.dtype != inputs[0].dtype), None):
        problem = f"one call cannot sum both {inputs[0].dtype} and {other}"
    elif dtype not in EXACT_TYPES and dtype is not torch.float64:
        problem = f"{dtype} has no reproducible sum; convert it to torch.float32"
    else:
        return True
    raise for_torch(InputError, problem)


def is_double(tensor: Tensor) -> bool:
    return tensor.dtype.to_real() is torch.float64


class Reduction:
    """Reads inputs that need staging at once, in the caller's thread and so on its stream."""

    def __init__(self, inputs: Sequence[Tensor], shares: Sequence[Share], op: Any, size: int):
        first = inputs[0]
        width = 2 if first.is_complex() else 1
        self._shares = [Share(_real(tensor), width * start) for tensor, start in shares]
        self._divisor = size if op.op == AVG else 1
        is_scaled = op.op not in (SUM, AVG)
        is_borrowed = len(inputs) == 1 and width == 1 and is_plain(first) and not is_scaled
        flat = first.detach().view(-1) if is_borrowed else packed([_real(t) for t in inputs])
        if is_scaled:
            flat *= op.factor.cpu() if isinstance(op.factor, Tensor) else op.factor
        self._flat = self._total = flat
        if is_borrowed and shares and shares[0].tensor is not first:
            self._total = torch.empty_like(flat)
        self._is_in_place = is_borrowed and self._total is flat

    def exact(self, seat: Seat, timeout: float, root: int | None) -> Job:
        def job() -> None:
            out = array_of(self._total) if root is None or self._shares else None
            seat.sum(array_of(self._flat), out, timeout, root)
            self._deliver()

        return job

    def gathered(self, gloo: Gloo) -> Job:
        rows = self._flat.new_empty(len(gloo.ranks), len(self._flat))
        gather = gloo.start("all_gather_single", rows.view(-1), self._flat)

        def job() -> None:
            gather.wait()
            for tensor, start in self._shares:
                part = slice(start, start + tensor.numel())
                sum_rows(rows.numpy()[:, part], self._total.numpy()[part])
            self._deliver()

        return job

    def _deliver(self) -> None:
        for tensor, start in self._shares:
            values = self._total[start : start + tensor.numel()]
            if self._divisor != 1:
                divide(values, self._divisor)
            if not self._is_in_place:
                write(tensor, values)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
