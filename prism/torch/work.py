"""Runs a group's calls in order: in the caller's thread if it can, otherwise in one worker."""

import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from prism.errors import InputError, OperationTimeoutError
from prism.torch.errors import for_torch

Job = Callable[[], object]


class Finished(dist.Work):
    """A call that succeeded before it returned."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(self._outputs)
        return future


class Queued(dist.Work):
    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self.settled = threading.Event()  # its callbacks have run too
        self._outputs = outputs
        self._is_completed = False
        self._error: Exception | None = None
        self._source: Future[Any] = Future()
        # C++ takes the argument of `set_exception` for a result, but an error in `then` for one.
        self._future = self._source.then(Future.value)

    def run(self, job: Job) -> None:
        try:
            job()
        except Exception as error:
            self._error, self._is_completed = error, True
            self._source.set_exception(error)
        else:
            self._is_completed = True
            self._source.set_result(self._outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        if not (self._is_completed or self.settled.wait(seconds) or self._is_completed):
            raise for_torch(OperationTimeoutError, f"the call is not over after {seconds:g} s")
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._is_completed

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[Any]:
        return self._future


class Worker:
    def __init__(self, name: str) -> None:
        self.unsettled: deque[Queued] = deque()
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def run(self, job: Job, outputs: list[Tensor], is_async: bool) -> dist.Work:
        # A future's callback may make a call and wait for it, which must not queue behind itself.
        if not (is_async or self.unsettled) or threading.current_thread() is self._thread:
            job()
            return Finished(outputs)
        work = Queued(outputs)
        with self._lock:
            if self._is_stopped:
                raise for_torch(InputError, "the process group has been destroyed")
            self.unsettled.append(work)
            self._jobs.put(job)
        if not is_async:
            work.wait()
        return work

    def stop(self, patience: float | None) -> None:
        """Waits for the calls that are queued."""
        with self._lock:
            self._is_stopped = True
            self._jobs.put(None)
        self._thread.join(patience)

    def _serve(self) -> None:
        with torch.no_grad():
            while job := self._jobs.get():
                self.unsettled[0].run(job)
                del job  # or its tensors would live until the next call
                self.unsettled.popleft().settled.set()
