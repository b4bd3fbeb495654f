import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from prism.cli import _service
from prism.errors import InputError, MemberLostError
lazy from prism.cluster.compose import compose_file
lazy from prism.cluster.launcher import Launcher
lazy from prism.cluster.spec import ClusterSpec
lazy from prism.files import replacing

app = typer.Typer()
_CHECK_SECONDS = 0.25
_MOST_RESTARTS = 5  # of one member, within a minute


@app.command()
def up(
    cluster: Annotated[
        str, Argument(help="A cluster file, or a tree such as 8, 2x4 or 2x2x2.")
    ] = "2x2",
    link: Annotated[
        str | None, Option(help="shm, udp or ethernet.  [default: shm on Linux, else udp]")
    ] = None,
    backend: _service.Backend = None,
    profile: _service.Profile = None,
    listen: _service.Listen = None,
    compose: Annotated[
        bool, Option("--compose", help="Start nothing, and write a Docker Compose file.")
    ] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="For --compose.  [default: standard output]")
    ] = None,
) -> None:
    """Run a cluster on this host until Ctrl-C, and print its dashboard's address."""
    is_file = Path(cluster).is_file() or not cluster.strip()[:1].isdigit()
    spec = ClusterSpec.of(Path(cluster) if is_file else cluster).changed(link, backend, profile)
    if compose:
        if output and is_file and output.resolve() == Path(cluster).resolve():
            raise InputError(f"{output} is the cluster file; choose another output")
        spec = spec if spec.link == "udp" else spec.changed("ethernet")
        text = compose_file(_service.listening(spec, listen), output.parent if output else Path())
        if output is None:
            print(text, end="")
            return
        with replacing(output) as scratch:
            scratch.write_text(text)
        return
    if output:
        raise InputError("--output goes with --compose")
    launcher = Launcher(_service.listening(spec, listen))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    launcher.start()
    try:
        _service.announce(launcher.address)
        ranks = len(spec.tree.ranks)
        _service.say(f"The cluster is up on {spec.link}, for {ranks} ranks. Ctrl-C stops it.")
        _supervise(launcher)
    finally:
        launcher.stop()


def _supervise(launcher: Launcher) -> None:
    """Starts a member again when it stops, unless it keeps stopping."""
    restarts: list[tuple[float, str]] = []
    while True:
        time.sleep(_CHECK_SECONDS)
        try:
            launcher.check()
        except MemberLostError as error:
            now = time.monotonic()
            name = next(n for n, each in launcher.processes.items() if each.poll() is not None)
            restarts = [each for each in restarts if each[0] > now - 60] + [(now, name)]
            if sum(each[1] == name for each in restarts) > _MOST_RESTARTS:
                raise
            _service.say(f"{error}; starting it again")
            launcher.spawn(name)
