"""A rank's asyncio interface. Calls are numbered in the order in which they start, and overlap."""

import asyncio
import inspect
import time
from collections.abc import Callable, Coroutine, Generator, Iterable
from functools import partial
from types import TracebackType
from typing import Any, Self, Unpack

from prism.cluster.calls import Options, Request
from prism.cluster.communicator import CONNECT_TIMEOUT, is_orderly
from prism.cluster.pump import Pump
from prism.cluster.session import Session
from prism.errors import InputError, OperationError
from prism.exact import Array
from prism.exact.partial import PartialSum
from prism.protocol.transfer import Call

_MOST_OPEN_CALLS = 128  # later ones wait their turn, so that a turn's work stays bounded


def connect_async(
    address: str,
    rank: int,
    *,
    ranks: Iterable[int] | None = None,
    group: str | None = None,
    token: str | None = None,
    interface: str | None = None,
    timeout: float = CONNECT_TIMEOUT,
) -> AsyncCommunicator:
    """`connect` for asyncio. Use the result with `async with`, or await it."""
    return AsyncCommunicator(Session(address, rank, ranks, group, token, interface), timeout)


class _Collective(Coroutine[Any, Any, Any]):
    """A call's coroutine, which takes its number even if its task is cancelled before it starts.

    A plain one would never run, and the rank's next call would pair with the others' cancelled one.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, Any], call: Call) -> None:
        self._coroutine, self._call = coroutine, call

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        if inspect.getcoroutinestate(self._coroutine) == inspect.CORO_CREATED:
            self._call.error = OperationError("the call was cancelled")
            try:
                self._coroutine.send(None)
            except Exception:
                raise error[0] from None
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()


class AsyncCommunicator:
    """The methods are those of `Communicator`. Cancelling a call fails it on every rank."""

    def __init__(self, session: Session, timeout: float) -> None:
        self.rank = session.rank
        self.ranks: tuple[int, ...] = ()
        self.size = 0
        self._session, self._timeout = session, timeout
        self._pump: Pump | None = None
        self._waiting: dict[Call, asyncio.Future[None]] = {}
        self._turnstile = asyncio.Lock()  # fair, unlike a semaphore with free places
        self._room = asyncio.Semaphore(_MOST_OPEN_CALLS)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._pump is None:
            session = self._session
            channel = await asyncio.to_thread(session.open, self._timeout)
            self.ranks, self.size = session.ranks, len(session.ranks)
            self._pump = Pump(session.member, self._wake)
            self._pump.adopt(channel)
            self._rejoining = asyncio.create_task(self._pump.stay_joined(session.join))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self.close(orderly=is_orderly(error))

    def allreduce(
        self,
        x: Any,
        dtype: Any = None,
        out: Array | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Coroutine[Any, Any, Array]:
        return self._collective(Request.of_array, x, None, dtype, out, timeout, options)

    def reduce(
        self,
        x: Any,
        root: int = 0,
        dtype: Any = None,
        out: Array | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Coroutine[Any, Any, Array | None]:
        return self._collective(Request.of_array, x, root, dtype, out, timeout, options)

    def allreduce_terms(
        self,
        terms: Iterable[Any] | PartialSum,
        dtype: Any = None,
        out: Array | None = None,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Coroutine[Any, Any, Array]:
        return self._collective(Request.of_terms, terms, dtype, out, timeout, options)

    async def close(self, *, orderly: bool = True) -> None:
        pump, self._pump = self._pump, None
        if pump:
            self._rejoining.cancel()
            rank = self._session.member.machine
            rank.leave() if orderly else rank.cancel_all()
            pump.turn()
            pump.close()

    def _collective(self, fill: Callable[..., Request], *arguments: Any) -> _Collective:
        request = Request(self.ranks)
        return _Collective(self._run(request, partial(fill, request, *arguments)), request.call)

    async def _run(self, request: Request, fill: Callable[[], Request]) -> Array | None:
        if not request.call.error:
            fill()
        call, started = request.call, time.monotonic()
        try:
            async with self._turnstile:
                await self._room.acquire()
        except asyncio.CancelledError:
            # The call has no number yet, so going on would pair the wrong calls.
            await self.close(orderly=False)
            raise
        try:
            await self._see_through(call, started)
        finally:
            self._room.release()
        return request.result()

    async def _see_through(self, call: Call, started: float) -> None:
        if self._pump is None:
            raise InputError(f"the communicator of rank {self.rank} is not open")
        rank = self._session.member.machine
        ended = self._waiting[call] = asyncio.get_running_loop().create_future()
        rank.start(call, started)
        self._pump.turn()
        try:
            await ended
        except asyncio.CancelledError:
            rank.cancel(call, OperationError(f"call {call.number} was cancelled"))
            if self._pump:
                self._pump.turn()
            raise

    def _wake(self) -> None:
        for call in [call for call in self._waiting if call.ended]:
            if not (future := self._waiting.pop(call)).done():
                future.set_result(None)
