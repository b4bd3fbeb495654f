"""Exact, reproducible allreduce over the PRISM v2.0 protocol.

Names load on first use, so that the command line and the services start quickly.
"""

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
lazy from prism.cluster.async_communicator import AsyncCommunicator, connect_async
lazy from prism.cluster.communicator import Communicator, connect
lazy from prism.cluster.local import Cluster
lazy from prism.exact.arrays import exact_sum
lazy from prism.exact.partial import PartialSum
lazy from prism.links.faults import Faults, Partition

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
