"""A group's seats in a cluster: the one that PRISM_MANAGER names, or one that it starts."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch.distributed as dist

from prism.cluster.access import is_loopback, new_token
from prism.cluster.communicator import Communicator, connect
from prism.cluster.launcher import Launcher
from prism.cluster.spec import DEFAULT_LINK, ClusterSpec
from prism.errors import InputError, MemberLostError, OperationTimeoutError, PrismError
from prism.exact import Array, Sum
from prism.exact.environment import DefaultEnvironment
from prism.exact.partial import PartialSum
from prism.links.arena import ARENA_BYTES
from prism.links.faults import Faults
from prism.protocol.tree import Node, parse_tree
from prism.torch.errors import for_torch
from prism.torch.rendezvous import meet

# One level is by far the fastest, as sums travel between switches at nine times the size. This
# many children still fit one STAGE frame on a 1500-byte path.
_MOST_CHILDREN = 24
# The link rounds each loan up to a power of two, and needs the rest of its memory itself.
_LENDABLE_BYTES = ARENA_BYTES // 4
_LOANS = range(1 << 18, _LENDABLE_BYTES // 4)


class Seat:
    """One rank's way to exact sums. Ranks have their numbers in the whole job."""

    def __init__(self, store: dist.Store, ranks: Sequence[int], index: int, timeout: float) -> None:
        self._ranks = ranks
        self._launcher: Launcher | None = None
        self._communicator: Communicator | None = None
        self._lateness: str | None = None
        self._lent_bytes = 0
        try:
            self.meeting = meeting = meet(store, ranks, index, timeout, self._open_cluster)
            if meeting.manager:
                manager = meeting.manager if meeting.token else _given_manager() or meeting.manager
                name = f"torch-{meeting.name}"
                self._communicator = connect(
                    manager, ranks[index], ranks=ranks, group=name, token=meeting.token
                )
                self._communicator.seal()
        except BaseException as error:
            self.close()
            if isinstance(error, PrismError):
                raise for_torch(type(error), str(error)) from None
            raise

    @property
    def loss(self) -> str | None:
        """Which member has gone, if any."""
        loss = self._communicator.loss if self._communicator else None
        return loss and self._with_owner(loss)

    def sum(
        self, terms: Array | PartialSum, out: Array | None, timeout: float, root: int | None = None
    ) -> None:
        """With a `root`, which counts within the group, only that rank gives an `out`."""
        communicator = self._communicator
        if communicator is None:
            _sum_alone(terms, out)
        elif isinstance(terms, PartialSum):
            self._call(communicator.allreduce_terms, terms, None, out, timeout)
        elif root is None:
            self._call(communicator.allreduce, terms, None, out, timeout)
        else:
            self._call(communicator.reduce, terms, self._ranks[root], None, out, timeout)

    def average_float32(self, values: Array, timeout: float) -> None:
        """In place, and dividing each piece as it comes in, which saves a pass over memory."""
        if self._communicator is None:
            _sum_alone(values, values)
        else:
            self._call(self._communicator.allreduce_through, values, self._divide, timeout)

    def lend(self, size: int) -> Array | None:
        """Memory that the group's own switch reads with no copy, if that is worth having."""
        is_spare = size in _LOANS and self._lent_bytes + size <= _LENDABLE_BYTES
        if not (is_spare and self._communicator and self.meeting.token):
            return None
        self._lent_bytes += size
        return self._communicator.allocate(size)

    def close(self) -> None:
        if self._communicator:
            self._communicator.close()
        if launcher := self._launcher:
            self._launcher = None
            launcher.settle()  # the last result may still be on its way to the others
            launcher.stop()

    def _divide(self, place: Array, sums: Array) -> None:
        with DefaultEnvironment():
            np.divide(sums, np.float32(len(self._ranks)), place)

    def _call(self, method: Callable[..., object], *arguments: object) -> None:
        if self._lateness:  # or each queued call would wait a whole timeout of its own
            raise for_torch(OperationTimeoutError, self._lateness)
        try:
            method(*arguments)
        except PrismError as error:
            if isinstance(error, OperationTimeoutError):
                self._lateness = str(error)
            text = self._with_owner(str(error)) if isinstance(error, MemberLostError) else error
            raise for_torch(type(error), str(text)) from None

    def _with_owner(self, loss: str) -> str:
        if self.meeting.token and not loss.startswith("rank"):
            return f"{loss}; it runs under rank {self._ranks[0]}, and ends with it"
        return loss

    def _open_cluster(self, address: str) -> tuple[str, str | None]:
        """The manager's address, and a token only if the cluster is the group's own."""
        if len(self._ranks) == 1:
            return "", None
        if manager := _given_manager():
            return manager, None
        link = _setting("PRISM_LINK") or (DEFAULT_LINK if is_loopback(address) else "udp")
        if link != "udp" and (link != "shm" or not is_loopback(address)):
            raise InputError(f"PRISM_LINK is {link!r}, but must be udp or, on one host, shm")
        spec = ClusterSpec.uniform(_tree(self._ranks), link, faults=_faults())
        launcher = Launcher(replace(spec, listen=(address, 0)))
        launcher.address = launcher.address._replace(token=new_token())
        launcher.start()
        self._launcher = launcher
        return str(launcher.address), launcher.address.token


def _sum_alone(terms: Array | PartialSum, out: Array | None) -> None:
    assert out is not None
    if len(out):
        Sum(terms.terms if isinstance(terms, PartialSum) else [terms.copy()]).round(out)


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def _given_manager() -> str:
    return _setting("PRISM_MANAGER")


def _faults() -> Faults:
    text = _setting("PRISM_LOSS")
    try:
        return Faults(loss=float(text or 0))
    except ValueError:
        raise InputError(f"PRISM_LOSS is {text!r}, but must be from 0 to 1; 5% is 0.05") from None


def _tree(ranks: Sequence[int]) -> Node:
    text = _setting("PRISM_TREE")
    if not text:
        return default_tree(sorted(ranks))
    try:
        tree = parse_tree(text)
    except InputError as error:
        raise InputError(f"PRISM_TREE: {error}") from None
    job_size = dist.get_world_size() if dist.is_initialized() else len(ranks)
    if len(tree.ranks) != job_size:
        raise InputError(
            f"PRISM_TREE is {text}, which has {len(tree.ranks)} ranks, but the job has {job_size}"
        )
    return tree.spanning(set(ranks))


def default_tree(children: Sequence[Node | int], level: int = 0) -> Node:
    if len(children) <= _MOST_CHILDREN:
        return Node("root", tuple(children))
    prefix = f"middle{level}-" if level else "leaf"
    switches = [
        Node(f"{prefix}{number}", tuple(children[start : start + _MOST_CHILDREN]))
        for number, start in enumerate(range(0, len(children), _MOST_CHILDREN))
    ]
    return default_tree(switches, level + 1)
