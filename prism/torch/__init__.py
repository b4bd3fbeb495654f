"""The torch.distributed back end: `import prism.torch`, then `init_process_group("prism")`."""

try:
    import torch.distributed as _dist
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'prism.torch needs torch: pip install "prism-collective[torch]"', name="torch"
    ) from error

from prism.torch.group import NAME, PrismGroup, counters
from prism.torch.training import GradientAccumulator, allreduce_hook

__all__ = ["GradientAccumulator", "PrismGroup", "allreduce_hook", "counters", "register"]


def register() -> None:
    """Makes the name known to torch. Importing this package does so, as does its entry point."""
    devices = ["cpu", "cuda", "xpu", "mps"]
    _dist.Backend.register_backend(NAME, PrismGroup, extended_api=True, devices=devices)


register()
