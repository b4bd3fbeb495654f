"""A rank's blocking interface.

A call runs in the caller's own thread, since handing it to another would cost more than a small
allreduce does. Between calls, a background thread answers the switch and the manager.
"""

import atexit
import math
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any, Self, Unpack, cast

from prism.cluster.calls import Options, Request
from prism.cluster.channel import Channel
from prism.cluster.member import RECONNECT_PAUSE
from prism.cluster.session import Session
from prism.errors import InputError, PrismError
from prism.exact import Array
from prism.exact.partial import PartialSum
from prism.protocol.transfer import Call

CONNECT_TIMEOUT = 10.0
_IDLE_TICK = 0.025
_LONGEST_WAIT = 0.1  # so that a new channel, `close` and progress displays are noticed


def connect(
    address: str,
    rank: int,
    *,
    ranks: Iterable[int] | None = None,
    group: str | None = None,
    token: str | None = None,
    interface: str | None = None,
    timeout: float = CONNECT_TIMEOUT,
) -> Communicator:
    """Takes a rank's seat in the cluster whose manager is at `address`.

    `ranks` limits the communicator to some of the tree's ranks, and `group` keeps apart several
    with the same ranks. It waits up to `timeout` for the manager, but never for other ranks.
    """
    session = Session(address, rank, ranks, group, token, interface)
    return Communicator(session, session.open(timeout))


class Communicator:
    """All ranks of a group make the same calls in the same order.

    With a `timeout` in seconds, a call ends within it. With none, it fails after 60 s without
    progress. After an error `out` holds nothing of use, but the communicator can go on.
    """

    def __init__(self, session: Session, channel: Channel) -> None:
        self.rank, self.ranks, self.size = session.rank, session.ranks, len(session.ranks)
        self._session, self._member = session, session.member
        self._lock = cast(Any, threading.RLock())  # for `_is_owned`, as in `Condition`
        self._closing = threading.Event()
        self._closed = False
        self._owner = os.getpid()
        self._new_channel: Channel | None = channel
        self._link_descriptor = self._member.link.fileno()
        self._poll = select.poll()
        self._poll.register(self._link_descriptor, select.POLLIN)
        self._member.on_hang_up = self._poll.unregister
        self._serve(0)
        atexit.register(self._at_exit)
        threading.Thread(target=self._idle, name=f"prism rank {self.rank}", daemon=True).start()

    def allreduce(
        self,
        x: Any,
        dtype: Any = None,
        out: Array | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Array:
        """The exact sum of every rank's `x`, rounded once. `out` may be `x`."""
        request = Request(self.ranks).of_array(x, None, dtype, out, timeout, options)
        return cast(Array, self._run(request))

    def reduce(
        self,
        x: Any,
        root: int = 0,
        dtype: Any = None,
        out: Array | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Array | None:
        """The same sum at `root` alone. Other ranks get None, once the root has it."""
        return self._run(Request(self.ranks).of_array(x, root, dtype, out, timeout, options))

    def allreduce_terms(
        self,
        terms: Iterable[Any] | PartialSum,
        dtype: Any = None,
        out: Array | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Array:
        """The exact sum of all the ranks' terms, however they are spread over the ranks."""
        request = Request(self.ranks).of_terms(terms, dtype, out, timeout, options)
        return cast(Array, self._run(request))

    def allreduce_through(
        self, x: Array, store: Callable[[Array, Any], None], timeout: float | None = None
    ) -> None:
        """In place, where `store(place, values)` writes each piece while it is still in cache."""
        request = Request(self.ranks).of_array(x, None, None, x, timeout, {})
        request.call.store = store
        self._run(request)

    def allocate(self, size: int) -> Array:
        """Bytes that the link sends with no copy, if it can. They come out of its own supply."""
        with self._lock:
            return self._member.link.allocate(size)

    def seal(self) -> None:
        """Declares that no member will come back: once one is gone, later calls fail at once."""
        self._member.machine.is_sealed = True

    @property
    def loss(self) -> str | None:
        """Which member a sealed communicator has lost first, if any."""
        loss = self._member.machine.loss
        return loss.cause if loss else None

    def close(self, *, orderly: bool = True) -> None:
        """Unless `orderly`, the other ranks' open calls fail at once, as after a crash."""
        self._closing.set()
        if os.getpid() != self._owner:
            return
        if self._lock._is_owned():  # in a signal handler: the interrupted call must end first
            threading.Thread(target=self.close, kwargs={"orderly": orderly}, daemon=True).start()
            return
        with self._lock:
            self._shut(orderly)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(orderly=is_orderly(error))

    def _run(self, request: Request) -> Array | None:
        call = request.call
        self._check_caller()
        with self._lock:
            self._check_open()
            try:
                self._begin(call)
                while not call.ended:
                    self._serve(_LONGEST_WAIT)
            except BaseException:
                self._shut(orderly=False)  # interrupted at some unknown point
                raise
        return request.result()

    def _check_open(self) -> None:
        if self._closed:
            raise InputError(f"the communicator of rank {self.rank} is closed")

    def _check_caller(self) -> None:
        if os.getpid() != self._owner:
            raise InputError("a communicator cannot be used after a fork; connect again")
        if self._lock._is_owned():
            raise InputError("a call cannot start inside another, as from a signal handler")

    def _begin(self, call: Call) -> None:
        if self._new_channel or self._poll.poll(0):
            self._serve(0)  # old news, such as a loss that has since been made good, comes first
        self._member.machine.start(call, time.monotonic())
        self._member.turn()

    def _serve(self, longest: float) -> None:
        """Waits for something to do, and does it."""
        member = self._member
        read_link = read_channel = False
        if self._new_channel:
            member.channel, self._new_channel = self._new_channel, None
            self._poll.register(member.channel.fileno(), select.POLLIN)
            read_channel, longest = True, 0
        wait = min(longest, max(0, member.deadline - time.monotonic()))
        for descriptor, _ in self._poll.poll(math.ceil(wait * 1000)):
            if descriptor == self._link_descriptor:
                read_link = True
            else:
                read_channel = True
        if longest and self._closing.is_set():
            member.machine.cancel_all()
        member.turn(read_link, read_channel)

    def _idle(self) -> None:
        while not self._closing.wait(_IDLE_TICK):
            if not (self._member.channel or self._new_channel):
                self._closing.wait(RECONNECT_PAUSE)
                with suppress(PrismError):
                    self._new_channel = self._session.join()
            if self._lock.acquire(blocking=False):
                try:
                    if not self._closed:
                        self._serve(0)
                finally:
                    self._lock.release()
        if channel := self._new_channel:
            channel.close()

    def _at_exit(self) -> None:
        self.close(orderly=is_orderly(getattr(sys, "last_value", None)))

    def _shut(self, orderly: bool) -> None:
        if self._closed:
            return
        self._closed = True
        self._closing.set()
        atexit.unregister(self._at_exit)
        if orderly:
            self._member.machine.leave()
            self._member.turn()
        self._member.close()


def is_orderly(error: BaseException | None) -> bool:
    """The other ranks know of a PRISM error already, and should hear its cause and not our exit."""
    return error is None or isinstance(error, PrismError)


def run_together(
    communicators: Sequence[Communicator], calls: Sequence[Call], on_turn: Callable[[], None]
) -> None:
    """Makes one call at each of several ranks of this process, from one thread."""
    with ExitStack() as locks:
        for communicator in communicators:
            communicator._check_caller()
            locks.enter_context(communicator._lock)
            communicator._check_open()
        for communicator, call in zip(communicators, calls, strict=True):
            communicator._begin(call)
        while not all(call.ended for call in calls):
            poll, owners = select.poll(), {}
            for communicator in communicators:
                for source in (communicator._member.link, communicator._member.channel):
                    if source:
                        owners[descriptor := source.fileno()] = communicator
                        poll.register(descriptor, select.POLLIN)
            wait = min([each._member.deadline for each in communicators]) - time.monotonic()
            events = poll.poll(math.ceil(min(_LONGEST_WAIT, max(0, wait)) * 1000))
            ready, now = {owners[descriptor] for descriptor, _ in events}, time.monotonic()
            for each in communicators:
                if each in ready or each._new_channel or now >= each._member.deadline:
                    each._serve(0)
            on_turn()
