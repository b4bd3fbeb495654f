"""Errors that both `except prism.PrismError` and torch programs' `except RuntimeError` catch."""

from collections.abc import Sequence
from functools import cache

import torch.distributed as dist

from prism.errors import PrismError

_MOST_NAMED = 8


@cache
def _torch_kind(kind: type[PrismError]) -> type[PrismError]:
    members = {"__module__": kind.__module__, "__reduce__": lambda self: (for_torch, self.origin)}
    return type(kind.__name__, (kind, dist.DistBackendError), members)


def for_torch(kind: type[PrismError], text: str) -> PrismError:
    """An error of this kind that is also a `torch.distributed.DistBackendError`."""
    error = _torch_kind(kind)(text)  # type: ignore[arg-type]
    error.origin = kind, text  # type: ignore[attr-defined]
    return error


def have_not(ranks: Sequence[int], deed: str) -> str:
    """Such as "rank 1 and rank 3 have not joined"."""
    names = [f"rank {rank}" for rank in ranks[:_MOST_NAMED]]
    if len(ranks) > _MOST_NAMED:
        names.append(f"{len(ranks) - _MOST_NAMED} more")
    if len(names) == 1:
        return f"{names[0]} has not {deed}"
    return f"{', '.join(names[:-1])} and {names[-1]} have not {deed}"
