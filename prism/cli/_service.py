"""What the commands that stay up have in common."""

import os
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any
lazy import asyncio
lazy import gc
lazy import logging
lazy import signal
lazy from dataclasses import replace
lazy from urllib.parse import quote

from typer import Option

from prism.errors import InputError
lazy from prism.cluster.access import USUAL_PORT, parse_listen
lazy from prism.cluster.channel import Address
lazy from prism.cluster.cluster_file import parse_cluster, read_cluster
lazy from prism.cluster.spec import ClusterSpec

CLUSTER_VARIABLE = "PRISM_CLUSTER"  # holds a cluster file's text, for a container
Listen = Annotated[
    str | None,
    Option(
        metavar="HOST:PORT",
        help="Where the manager serves HTTP. Beyond loopback it needs a token.  "
        "[default: the file's, or 127.0.0.1:8080]",
    ),
]
Backend = Annotated[str | None, Option(help="What adds the numbers: numpy, fabric or aie.")]
Profile = Annotated[
    str | None, Option(help="software, fpga, u280, or a build such as fpga,MAX_CHILDREN=4.")
]


def load_cluster(file: Path | None) -> ClusterSpec:
    if file:
        return read_cluster(file)
    if text := os.environ.get(CLUSTER_VARIABLE):
        return parse_cluster(text, CLUSTER_VARIABLE)
    raise InputError(f"name a cluster file, or put the text of one in {CLUSTER_VARIABLE}")


def listening(spec: ClusterSpec, listen: str | None) -> ClusterSpec:
    require_processes(spec)
    host, port = spec.listen
    return replace(spec, listen=parse_listen(listen) if listen else (host, port or USUAL_PORT))


def require_processes(spec: ClusterSpec) -> None:
    if spec.link == "sim":
        raise InputError("the sim link stays within one process; choose shm, udp or ethernet")


def announce(address: Address) -> None:
    """The token goes in the fragment, which a browser does not send."""
    print(f"{address}/#token={quote(address.token)}" if address.token else address, flush=True)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run_until_stopped(service: Coroutine[Any, Any, None]) -> None:
    """Ctrl-C and SIGTERM are the ordinary way to end, so they are no failure."""

    def fail(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # A member in an unknown state must be lost, so that ranks hear of it, and not limp on.
        say(f"prism: {context.get('exception') or context['message']!r}")
        os._exit(1)

    async def main() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(service)
        loop.set_exception_handler(fail)
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, task.cancel)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        # A thread may still be trying to reach the manager, and would hold up the exit.
        sys.stdout.flush()
        os._exit(0)

    logging.basicConfig(format="%(message)s")
    logging.getLogger("prism").setLevel(logging.INFO)
    gc.freeze()
    asyncio.run(main())
