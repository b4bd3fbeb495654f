"""What can go wrong with a graph. Each message says what to change."""

from prism.errors import InputError, PrismError


class GraphError(InputError):
    """The graph is malformed, or does not fit the array."""


class GraphWarning(UserWarning):
    """The graph runs here, but AMD's compiler may refuse it."""


class PacketError(PrismError):
    """A packet, or a table of packet IDs, does not agree with the graph."""


class KernelError(PrismError):
    """A kernel raised an exception or misused a lock."""


class DeadlockError(PrismError):
    """Nothing can move, and the work is not done. The message is the report."""
