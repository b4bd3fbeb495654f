"""Exact, reproducible allreduce over the PRISM v2.0 protocol.

Names load on first use, so that the command line and the services start quickly.
"""

# Not the `lazy` keyword, so that the fuzzer can read this file: see docs/development.md.
__lazy_modules__ = [
    "prism.cluster.async_communicator",
    "prism.cluster.communicator",
    "prism.cluster.local",
    "prism.exact.arrays",
    "prism.exact.partial",
    "prism.links.faults",
]

from prism.cluster.async_communicator import AsyncCommunicator, connect_async
from prism.cluster.communicator import Communicator, connect
from prism.cluster.local import Cluster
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
from prism.exact.arrays import exact_sum
from prism.exact.partial import PartialSum
from prism.links.faults import Faults, Partition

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
