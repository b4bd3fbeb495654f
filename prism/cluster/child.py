"""The program of each process that the launcher starts.

It reads its job from standard input, and exits when that closes: so it cannot outlive a launcher
that is killed. What it has to say of a failure goes to standard output, for the launcher.
"""

import asyncio
import gc
import os
import pickle
import socket
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from prism.cluster.channel import Address
from prism.cluster.spec import ClusterSpec
from prism.errors import PrismError


class Job(NamedTuple):
    spec: ClusterSpec
    name: str
    manager: Address
    descriptor: int | None  # the manager's socket, or a switch's capture


def _service(job: Job) -> Coroutine[Any, Any, None]:
    if job.name == "manager":
        from prism.cluster.api import serve_manager

        return serve_manager(job.spec, socket.socket(fileno=job.descriptor), job.manager.token)
    from prism.cluster.switch_service import SwitchService

    capture = Path(f"/dev/fd/{job.descriptor}") if job.descriptor else None
    return SwitchService(job.spec, job.name, job.manager, capture).serve()


def _die(error: BaseException | str) -> NoReturn:
    text = str(error) if isinstance(error, PrismError | OSError | str) else repr(error)
    os.write(1, text[:2000].encode())
    os._exit(1)


async def _run(job: Job) -> None:
    loop = asyncio.get_running_loop()
    loop.add_reader(0, os._exit, 0)
    # A member in an unknown state must be lost, so that ranks hear of it, and not limp on.
    loop.set_exception_handler(
        lambda _, context: _die(context.get("exception") or context["message"])
    )
    service = _service(job)
    gc.freeze()
    await service


def main() -> None:
    try:
        asyncio.run(_run(pickle.load(sys.stdin.buffer)))
    except (PrismError, OSError, EOFError) as error:
        _die(error)
