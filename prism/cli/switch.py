import os
from pathlib import Path
from typing import Annotated
lazy from dataclasses import replace

import typer
from typer import Argument, Option

from prism.cli import _service
from prism.errors import InputError
lazy from prism.cluster.access import EVERYWHERE, parse_listen
lazy from prism.cluster.channel import parse_address
lazy from prism.cluster.spec import ClusterSpec
lazy from prism.cluster.switch_service import SwitchService
lazy from prism.wire.codes import MANAGER_MAC, NODE_MAC, mac_bytes
lazy from prism.wire.pcap import FILE_HEADER

app = typer.Typer()


@app.command()
def switch(
    name: Annotated[
        str | None, Argument(help="Which of the cluster's switches. With none, it runs alone.")
    ] = None,
    cluster: Annotated[
        Path | None,
        Option(metavar="FILE", help="A cluster file.  [default: the text in PRISM_CLUSTER]"),
    ] = None,
    manager: Annotated[
        str | None,
        Option(envvar="PRISM_MANAGER", help="The manager's address.  [default: the file's]"),
    ] = None,
    listen: Annotated[
        str | None,
        Option(
            help="HOST:PORT on udp, a name on shm; on ethernet the interfaces, by name or MAC, "
            "with commas.  [default: the file's, or a free address on loopback]"
        ),
    ] = None,
    link: Annotated[str | None, Option(help="udp, shm or ethernet.  [default: udp]")] = None,
    backend: _service.Backend = None,
    profile: _service.Profile = None,
    mac: Annotated[str | None, Option(help="Its own.  [default: 02:50:52:49:53:00]")] = None,
    manager_mac: Annotated[
        str | None, Option(help="The one that it trusts.  [default: 02:50:52:49:53:ff]")
    ] = None,
    pcap: Annotated[Path | None, Option(help="Record its frames in this file.")] = None,
) -> None:
    """Run one switch, and print where it listens.

    With a name it joins its cluster's manager, whenever that is up. Alone, it serves whoever sends
    from the manager's MAC, as a card does.
    """
    address = None
    if name is None and cluster is None:
        spec = ClusterSpec.uniform(1).changed(link or "udp", backend, profile)
        name = spec.tree.name
        own = replace(spec.switches[name], mac=mac_bytes(mac or NODE_MAC))
        spec = replace(spec, manager_mac=mac_bytes(manager_mac or MANAGER_MAC))
    else:
        if link or backend or profile or mac or manager_mac:
            raise InputError("the cluster file sets a member's link, back end, profile and MACs")
        spec = _service.listening(_service.load_cluster(cluster), None)
        if name is None or name not in spec.services:
            raise InputError(f"name the switch to run: {', '.join(spec.services)}")
        host, port = spec.listen
        address = parse_address(manager or f"{'127.0.0.1' if host == EVERYWHERE else host}:{port}")
        own = spec.switches[name]
    _service.require_processes(spec)
    if listen and spec.link == "udp":
        listen = "{}:{}".format(*parse_listen(listen, port=0))
    elif spec.link == "ethernet":
        listen = listen or os.environ.get("PRISM_INTERFACE")
    own = replace(own, listen=listen or own.listen)
    spec = replace(spec, switches={**spec.switches, name: own})

    async def serve() -> None:
        service = await SwitchService.open(spec, name, address, pcap)
        if pcap:
            pcap.write_bytes(FILE_HEADER)
        print(service.link.place, flush=True)
        await service.serve()

    _service.run_until_stopped(serve())
