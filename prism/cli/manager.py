import os
from pathlib import Path
from typing import Annotated
lazy from dataclasses import replace

import typer
from typer import Argument, Option

from prism.cli import _service
lazy from prism.cluster.access import open_listener, own_address
lazy from prism.cluster.api import serve_manager
lazy from prism.cluster.channel import token_from_environment
lazy from prism.files import replacing

app = typer.Typer()


@app.command()
def manager(
    cluster: Annotated[
        Path | None, Argument(help="A cluster file.  [default: the text in PRISM_CLUSTER]")
    ] = None,
    listen: _service.Listen = None,
    interface: Annotated[
        str | None, Option(envvar="PRISM_INTERFACE", help="On ethernet, its name or MAC.")
    ] = None,
) -> None:
    """Run a cluster's manager, with its HTTP API and dashboard, and print its address.

    The token is PRISM_TOKEN, or is kept in the file that PRISM_TOKEN_FILE names, or is new.
    """
    spec = _service.listening(_service.load_cluster(cluster), listen)
    if interface and spec.link == "ethernet":
        spec = replace(spec, manager_interface=interface)
    listener = open_listener(*spec.listen)
    address = own_address(spec.listen)._replace(port=listener.getsockname()[1])
    file = os.environ.get("PRISM_TOKEN_FILE")
    if file and address.token and not token_from_environment():
        os.umask(0o077)
        with replacing(Path(file)) as scratch:
            scratch.write_text(f"{address.token}\n")
    _service.run_until_stopped(
        serve_manager(
            spec, listener, address.token, alone=True, on_ready=lambda: _service.announce(address)
        )
    )
