"""The inner Gloo group, with tensors staged through host memory and errors that name a rank.

Gloo's own errors name a port at most. So each rank keeps its count of calls in the store, a moment
late, and a rank whose call fails looks there for those that are behind.
"""

import os
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from prism.cluster.access import is_loopback
from prism.errors import InputError, MemberLostError, OperationTimeoutError, PrismError
from prism.torch.errors import for_torch, have_not
from prism.torch.host import is_plain, packed, write
from prism.torch.switches import Seat

_LATE = re.compile("timed out|application timeout", re.IGNORECASE)
_REPORT_PAUSE = 0.2
_NEWS_DELAY = 0.5  # the manager may tell of a death a little later than Gloo's socket does


class Gloo:
    def __init__(
        self, store: dist.Store, seat: Seat, ranks: Sequence[int], index: int, timeout: timedelta
    ) -> None:
        self.ranks, self._index, self._seat = ranks, index, seat
        self._store = dist.PrefixStore(f"{seat.meeting.name}/gloo", store)
        self._calls = 0
        self._closing = threading.Event()
        backend = _backend(self._store, seat.meeting.address, index, len(ranks), timeout)
        group = dist.ProcessGroup(self._store, index, len(ranks))
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        self._group: dist.ProcessGroup | None = group
        self._reporter = threading.Thread(target=self._report, name="prism roll call", daemon=True)
        self._reporter.start()

    @property
    def group(self) -> dist.ProcessGroup:
        if self._group is None:
            raise for_torch(InputError, "the process group has been destroyed")
        return self._group

    def start(self, method: str, *arguments: Any, **options: Any) -> Delegated:
        """Starts a collective call, whose outputs are in its first argument."""
        work = Delegated(self, method, arguments, options, call=self._calls + 1)
        self._calls += 1
        return work

    def blame(self, method: str, error: RuntimeError, call: int, peer: int | None) -> PrismError:
        is_late = bool(_LATE.search(str(error)))
        deadline = time.monotonic() + (0 if is_late else _NEWS_DELAY)
        while not self._seat.loss and time.monotonic() < deadline:
            time.sleep(0.01)
        behind = self._behind(call) if call else [] if peer is None else [self.ranks[peer]]
        absence = have_not(behind, "made this call") if behind else None
        cause = (absence or self._seat.loss) if is_late else (self._seat.loss or absence)
        if is_late:
            return for_torch(OperationTimeoutError, f"{method} timed out: {cause or error}")
        if absence and cause != absence:
            cause = f"{cause}; {absence}"
        return for_torch(MemberLostError, f"{method} failed: {cause or error}")

    def stop_reporting(self) -> None:
        self._closing.set()
        self._reporter.join(1)

    def close(self) -> None:
        self._group = None

    def _behind(self, call: int) -> list[int]:
        try:
            counts = [self._store.add(f"calls/{index}", 0) for index in range(len(self.ranks))]
        except RuntimeError:  # the store has gone with its host
            return []
        counts[self._index] = call
        return [rank for rank, count in zip(self.ranks, counts, strict=True) if count < call]

    def _report(self) -> None:
        reported, is_last = 0, False
        with suppress(RuntimeError):
            while not is_last:
                is_last = self._closing.wait(_REPORT_PAUSE)
                if (calls := self._calls) > reported and not self._seat.loss:
                    reported = self._store.add(f"calls/{self._index}", calls - reported)


class Delegated(dist.Work):
    """A call in Gloo's hands. Its outputs reach another device when it is waited for."""

    def __init__(
        self,
        gloo: Gloo,
        method: str,
        arguments: Sequence[Any],
        options: dict[str, Any],
        call: int = 0,
        peer: int | None = None,
    ) -> None:
        super().__init__()
        self._gloo, self._origin = gloo, (method, call, peer)
        self.outputs = _tensors(arguments[0]) if arguments else []
        staged = [_on_host(argument) for argument in arguments]
        hosted = _tensors(staged[0]) if self.outputs and method != "send" else []
        self._returns = [(a, b) for a, b in zip(self.outputs, hosted, strict=False) if a is not b]
        self._is_over = False
        self._work = self._explaining(getattr(gloo.group, method), *staged, **options)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._is_over:  # Gloo would wait for a second message
            self._explaining(self._work.wait, timeout or timedelta(0))
            for tensor, values in self._returns:
                write(tensor, values)
            self._is_over = True
        return True

    def is_completed(self) -> bool:
        return self._is_over

    def result(self) -> list[Tensor]:
        return self.outputs

    def _source_rank(self) -> int:
        return int(self._work._source_rank())

    source_rank = _source_rank

    def _explaining(self, action: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return action(*arguments, **options)
        except RuntimeError as error:
            if not (_LATE.search(str(error)) or "gloo/transport" in str(error)):
                raise  # it is about the arguments, and clear as it is
            method, call, peer = self._origin
            raise self._gloo.blame(method, error, call, peer) from error


def _backend(store: dist.Store, address: str, index: int, size: int, timeout: timedelta) -> Any:
    kind: Any = dist.ProcessGroupGloo
    if not is_loopback(address) and os.environ.get("GLOO_SOCKET_IFNAME"):
        return kind(store, index, size, timeout)
    # Left alone, Gloo listens wherever the host's name leads, even for ranks on one host.
    options = kind._Options()
    options._devices, options._timeout = [kind.create_device(hostname=address)], timeout
    return kind(store, index, size, options)


def _tensors(nest: Any) -> list[Tensor]:
    if isinstance(nest, list | tuple):
        return [tensor for item in nest for tensor in _tensors(item)]
    return [nest] if isinstance(nest, Tensor) else []


def _on_host(nest: Any) -> Any:
    if isinstance(nest, list | tuple):
        return [_on_host(item) for item in nest]
    # Gloo takes a strided tensor's memory for its elements.
    if isinstance(nest, Tensor) and nest.layout is torch.strided and not is_plain(nest):
        return packed([nest]).view(nest.shape)
    return nest
