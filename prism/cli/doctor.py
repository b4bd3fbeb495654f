import importlib.util
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated
lazy from importlib.metadata import version

import typer
from typer import Option

from prism.errors import PrismError
lazy from prism.links import open_link
lazy from prism.links.ethernet_interfaces import interfaces

app = typer.Typer()
_AMPLE_BUFFER = 4 << 20


class _MissingError(PrismError):
    """The message says how to get it."""


@app.command()
def doctor(as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    """Say what this machine can run, and how to get the rest."""
    rows = []
    for name, check in _checks():
        try:
            works, detail = True, check()
        except (PrismError, OSError, subprocess.TimeoutExpired) as error:
            works, detail = False, str(error)
        rows.append({"name": name, "works": works, "detail": detail})
        if not as_json:
            print(f"{'yes' if works else 'no':<5}{name:<16}{detail}", flush=True)
    if as_json:
        print(json.dumps(rows))


def _checks() -> Iterator[tuple[str, Callable[[], str]]]:
    yield "udp link", _udp
    yield "shm link", _shm
    yield "ethernet link", _ethernet
    yield "namespaces", _namespaces
    yield "Docker Compose", _docker
    yield "tshark", partial(_version, "apt install tshark", "tshark", "--version")
    yield "dissector", _dissector
    yield "tcpdump", partial(_version, "apt install tcpdump", "tcpdump", "--version")
    yield "torch back end", partial(_module, "torch", "torch")
    yield "plots", partial(_module, "matplotlib", "plot")


def _require_linux() -> None:
    if sys.platform != "linux":
        raise _MissingError("it needs Linux; use the udp link, or Docker")


def _udp() -> str:
    with closing(open_link("udp")) as link:
        size = link.buffer_bytes
    advice = f"; for speed: sysctl -w net.core.rmem_max={_AMPLE_BUFFER}" * (size < _AMPLE_BUFFER)
    return f"{size >> 10:,} KiB of receive buffer{advice if sys.platform == 'linux' else ''}"


def _shm() -> str:
    _require_linux()
    open_link("shm", "").close()
    return "the default, and the fastest on one host"


def _ethernet() -> str:
    _require_linux()
    open_link("ethernet").close()
    return ", ".join(f"{each.name} (MTU {each.mtu})" for each in interfaces() if each.is_up)


def _namespaces() -> str:
    _require_linux()
    _version("apt install iproute2", "ip", "-V")
    _output("run as root, or have user namespaces enabled", "unshare", "-rn", "true")
    return "`unshare -rn` gives a private network, with the right to use the ethernet link"


def _docker() -> str:
    compose = _version("install Docker with its Compose plug-in", "docker", "compose", "version")
    advice = "start the Docker engine, and join the docker group"
    return f"{compose}, engine {_version(advice, 'docker', 'info', '-f', '{{.ServerVersion}}')}"


def _dissector() -> str:
    plugins = _output(
        "install tshark, then run: prism dissector install", "tshark", "-G", "plugins"
    )
    for line in plugins.splitlines():
        if Path(path := line.split("\t")[-1]).name == "prism.lua":
            return path
    raise _MissingError("run: prism dissector install")


def _module(name: str, extra: str) -> str:
    if not importlib.util.find_spec(name):
        raise _MissingError(f"pip install 'prism-collective[{extra}]'")
    return f"{name} {version(name)}"


def _version(advice: str, *command: str) -> str:
    return _output(advice, *command).partition("\n")[0].partition(" (Git")[0].rstrip(".")


def _output(advice: str, *command: str) -> str:
    if not shutil.which(command[0]):
        raise _MissingError(advice)
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20)
    if done.returncode:
        raise _MissingError(advice)
    return done.stdout
