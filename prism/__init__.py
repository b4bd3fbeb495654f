"""Exact, reproducible allreduce over the PRISM v2.0 protocol.

Names load on first use, so that the command line and the services start quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from prism.errors import (
    FrameError,
    InputError,
    LinkError,
    MemberLostError,
    MismatchError,
    NotRepresentableError,
    OperationError,
    OperationTimeoutError,
    PrismError,
)

if TYPE_CHECKING:
    from prism.cluster.async_communicator import AsyncCommunicator, connect_async
    from prism.cluster.communicator import Communicator, connect
    from prism.cluster.local import Cluster
    from prism.exact.arrays import exact_sum
    from prism.exact.partial import PartialSum
    from prism.links.faults import Faults, Partition

_HOMES = {
    "AsyncCommunicator": "cluster.async_communicator",
    "Cluster": "cluster.local",
    "Communicator": "cluster.communicator",
    "Faults": "links.faults",
    "PartialSum": "exact.partial",
    "Partition": "links.faults",
    "connect": "cluster.communicator",
    "connect_async": "cluster.async_communicator",
    "exact_sum": "exact.arrays",
}

__all__ = [
    "AsyncCommunicator",
    "Cluster",
    "Communicator",
    "Faults",
    "FrameError",
    "InputError",
    "LinkError",
    "MemberLostError",
    "MismatchError",
    "NotRepresentableError",
    "OperationError",
    "OperationTimeoutError",
    "PartialSum",
    "Partition",
    "PrismError",
    "connect",
    "connect_async",
    "exact_sum",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"prism.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
