"""The process group: sends each call to the switches or to Gloo.

Gloo is deliberately not registered as this group's back end. If it were, torch would hand it any
reduction that is not overridden here, silently inexact; as it is, such a call raises.
"""

import atexit
import multiprocessing.util
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from prism.errors import InputError
from prism.exact.partial import PartialSum
from prism.torch.errors import for_torch
from prism.torch.gloo import Delegated, Gloo
from prism.torch.host import EXACT_TYPES, array_of, is_plain
from prism.torch.sums import AVG, SUM, Reduction, Share, is_double, is_sum
from prism.torch.switches import Seat
from prism.torch.work import Worker

NAME = "prism"
_EXIT_PATIENCE = 2.0  # for calls that a program started and never waited for
_OPS = (dist.ReduceOp, dist.ReduceOp.RedOpType)


def _delegated(method: str) -> Callable[..., dist.Work]:
    def call(self: PrismGroup, *arguments: Any, **options: Any) -> dist.Work:
        return self._delegate(method, *arguments, **options)

    return call


def _between_two(method: str) -> Callable[..., dist.Work]:
    """These never enter the worker, since the peer may answer only after a later call."""

    def call(self: PrismGroup, tensors: list[Tensor], *peer_and_tag: int) -> dist.Work:
        self._counts["delegated"] += 1
        peer = peer_and_tag[0] if len(peer_and_tag) == 2 else None
        return Delegated(self._gloo, method, (tensors, *peer_and_tag), {}, peer=peer)

    return call


class PrismGroup(dist.ProcessGroup):
    """What `init_process_group("prism")` and `new_group` make."""

    supports_coalescing = supports_splitting = False

    def __init__(self, options: Any, unused: Any = None) -> None:
        index, size = options.group_rank, options.group_size
        super().__init__(index, size)
        ranks = list(options.global_ranks_in_group or range(size))
        self._index, self._size, self._store = index, size, options.store
        self._name, self._description = options.group_id, ""
        self._timeout: float = options.timeout.total_seconds()
        self._counts = {"exact": 0, "gathered": 0, "delegated": 0}
        self._seat = Seat(dist.PrefixStore(NAME, self._store), ranks, index, self._timeout)
        try:
            self._gloo = Gloo(self._store, self._seat, ranks, index, options.timeout)
        except BaseException:
            self._seat.close()
            raise
        self._worker = Worker(f"prism group {self._name}")
        self._owner = os.getpid()
        atexit.register(self.abort)
        # A forked `multiprocessing` child runs these, but no `atexit` handlers.
        self._finalizer = multiprocessing.util.Finalize(None, self.abort, exitpriority=0)

    def allreduce(self, tensors: Any, opts: Any = None, *rest: Any, **named: Any) -> dist.Work:
        if type(opts) is not dist.AllreduceOptions:
            tensors, opts = _listed(tensors), _options(dist.AllreduceOptions, opts, *rest, **named)
        # The usual calls take a short way, since microseconds count in a small allreduce.
        tensor, op = tensors[0], opts.reduceOp.op
        is_summed = op == SUM and tensor.dtype in EXACT_TYPES
        is_usual = is_summed or (op == AVG and tensor.dtype is torch.float32)
        if not (is_usual and len(tensors) == 1 and is_plain(tensor)):
            return self._reduce("allreduce", [tensors], opts, _only(tensors), [Share(tensor, 0)])
        values, timeout = array_of(tensor), self._timeout_of(opts)
        if is_summed:
            job = partial(self._seat.sum, values, values, timeout)
        else:
            job = partial(self._seat.average_float32, values, timeout)
        self._counts["exact"] += 1
        return self._worker.run(job, tensors, opts.asyncOp)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        opts = _options(dist.AllreduceCoalescedOptions, opts)
        shares = list(map(Share, tensors, _starts(tensors), strict=True))
        return self._reduce("allreduce_coalesced", [tensors], opts, tensors, shares)

    def reduce(self, tensors: Any, opts: Any = None, *rest: Any, **named: Any) -> dist.Work:
        if not isinstance(opts, dist.ReduceOptions):
            root = named.pop("root", opts or 0)
            opts = _options(dist.ReduceOptions, *rest, **named)
            opts.rootRank = root
        tensors, root = _only(_listed(tensors)), opts.rootRank
        if not 0 <= root < self._size:
            raise for_torch(InputError, f"the root is {root}, but the group has no such rank")
        shares = [Share(tensors[0], 0)] if root == self._index else []
        return self._reduce("reduce", [tensors], opts, tensors, shares, root)

    def reduce_scatter(self, outputs: Any, inputs: Any, *rest: Any, **named: Any) -> dist.Work:
        if isinstance(outputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        opts, parts = _options(dist.ReduceScatterOptions, *rest, **named), _only(inputs)[0]
        if len(parts) != self._size:
            problem = f"reduce_scatter needs {self._size} inputs, one a rank, not {len(parts)}"
            raise for_torch(InputError, problem)
        _check_output(_only(outputs)[0], parts[self._index], 1)
        share = Share(outputs[0], _starts(parts)[self._index])
        return self._reduce("reduce_scatter", [outputs, inputs], opts, parts, [share])

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        shares = []
        for output, whole, start in zip(outputs, inputs, _starts(inputs), strict=True):
            _check_output(output, whole, self._size)
            shares.append(Share(output, start + self._index * output.numel()))
        method, opts = "reduce_scatter_single_coalesced", _options(dist.ReduceScatterOptions, opts)
        return self._reduce(method, [outputs, inputs], opts, inputs, shares)

    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def allreduce_terms(self, terms: PartialSum, out: Tensor) -> None:
        """Writes the sum of all ranks' terms, rounded once, to a contiguous CPU tensor."""
        self._counts["exact"] += 1
        self._worker.run(lambda: self._seat.sum(terms, array_of(out), self._timeout), [out], False)

    def adopt(self, buffer: Tensor) -> None:
        """Moves a buffer that will be summed again and again to where the switch can read it."""
        storage = buffer.untyped_storage()
        # NumPy views pin a storage, ours included, so this happens once and leaves none dangling.
        if not (buffer.is_cpu and buffer.dtype in EXACT_TYPES and storage.resizable()):
            return
        if (memory := self._seat.lend(storage.nbytes())) is not None:
            storage._swap_data_ptr_(torch.from_numpy(memory).untyped_storage().copy_(storage))

    all_gather_single = _allgather_base = _delegated("all_gather_single")
    all_gather_single_coalesced = _delegated("all_gather_single_coalesced")
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    all_to_all_single = alltoall_base = _delegated("all_to_all_single")
    allgather = _delegated("allgather")
    allgather_coalesced = _delegated("allgather_coalesced")
    alltoall = _delegated("alltoall")
    barrier = _delegated("barrier")
    broadcast = _delegated("broadcast")
    gather = _delegated("gather")
    gather_single = gather_into_tensor = _delegated("gather_single")
    scatter = _delegated("scatter")
    send = _between_two("send")
    recv = _between_two("recv")
    recv_anysource = _between_two("recv_anysource")

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: Any) -> PrismGroup:
        """Torch asks this object what it supports."""
        return self

    def get_group_store(self) -> Any:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return sum(self._counts.values())

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()
        self._gloo.group.set_timeout(timeout)

    def shutdown(self) -> None:
        self._close(patience=None)

    def abort(self) -> None:
        self._close(_EXIT_PATIENCE)

    def _close(self, patience: float | None) -> None:
        if os.getpid() != self._owner:
            return
        atexit.unregister(self.abort)
        self._finalizer.cancel()
        self._worker.stop(patience)
        self._gloo.stop_reporting()
        self._seat.close()
        self._worker.stop(_EXIT_PATIENCE)  # what was left has just failed
        if not self._worker.unsettled:  # or Gloo would wait for its call to time out
            self._gloo.close()

    def _timeout_of(self, opts: Any) -> float:
        own: float = opts.timeout.total_seconds()
        return own if own > 0 else self._timeout

    def _reduce(
        self,
        method: str,
        arguments: list[Any],
        opts: Any,
        inputs: Sequence[Tensor],
        shares: Sequence[Share],
        root: int | None = None,
    ) -> dist.Work:
        if not is_sum(inputs, opts.reduceOp):
            return self._delegate(method, *arguments, opts)
        reduction = Reduction(inputs, shares, opts.reduceOp, self._size)
        if is_double(inputs[0]):
            kind, job = "gathered", reduction.gathered(self._gloo)
        else:
            kind, job = "exact", reduction.exact(self._seat, self._timeout_of(opts), root)
        self._counts[kind] += 1
        return self._worker.run(job, list(arguments[0]), opts.asyncOp)

    def _delegate(self, method: str, *arguments: Any, **options: Any) -> dist.Work:
        work = self._gloo.start(method, *arguments, **options)
        self._counts["delegated"] += 1
        last = options.get("opts", arguments[-1] if arguments else None)
        return self._worker.run(work.wait, work.outputs, getattr(last, "asyncOp", True))


def prism_group(group: dist.ProcessGroup | None, user: str) -> PrismGroup:
    """The group itself or the default one, which must be ours."""
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, PrismGroup):
        raise InputError(f'{user} needs a group from init_process_group("{NAME}")')
    return group


def counters(group: dist.ProcessGroup | None = None) -> dict[str, int]:
    """This rank's calls so far: `exact` sums, `gathered` float64 sums, and `delegated` to Gloo."""
    return dict(prism_group(group, "counters")._counts)


def _options(kind: Any, opts: Any = None, timeout: timedelta | None = None, op: Any = None) -> Any:
    """A group's methods also take a bare operation, or nothing."""
    if not (opts is None or isinstance(opts, _OPS)):
        return opts
    options = kind()
    if (op := op if opts is None else opts) is not None:
        options.reduceOp = op
    if timeout:
        options.timeout = timeout
    return options


def _listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _only(items: list[Any]) -> list[Any]:
    if len(items) != 1:
        raise for_torch(InputError, f"a rank gives one tensor to this call, not {len(items)}")
    return items


def _starts(tensors: Sequence[Tensor]) -> list[int]:
    return list(accumulate([tensor.numel() for tensor in tensors], initial=0))[:-1]


def _check_output(output: Tensor, input: Tensor, parts: int) -> None:
    if output.dtype != input.dtype or output.numel() * parts != input.numel():
        raise for_torch(
            InputError,
            f"the output is {output.numel():,} of {output.dtype}, so the input must be "
            f"{output.numel() * parts:,} of the same, not {input.numel():,} of {input.dtype}",
        )
