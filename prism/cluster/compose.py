"""A Docker Compose file for a cluster: a container for each member, on one bridge."""

import os
from pathlib import Path
from typing import Any

import yaml

from prism.cluster.access import USUAL_PORT
from prism.cluster.cluster_file import portable_form
from prism.cluster.spec import ClusterSpec
from prism.errors import InputError

_SOURCES = Path(__file__).resolve().parents[2]
_DOCKERFILE = "services/Dockerfile"
_MOST_CONTAINERS = 250
_TOKEN_FOLDER = "/run/prism"
_HEADER = """\
# Written by `prism up --compose`. Start it with `docker compose up --build`. The manager's log
# gives the dashboard's address, with a token that is made at the first start.
"""


class _Dumper(yaml.SafeDumper):
    """Writes lines of text as a block, and what containers share under a readable anchor."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "|" if "\n" in data else '"' if ":" in data else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def generate_anchor(self, node: yaml.Node) -> str:
        return "member"


_Dumper.add_representer(str, _Dumper.represent_str)


def _container(command: list[str], health: str) -> dict[str, Any]:
    check = ["CMD", "python", "-IS", "/opt/prism/healthcheck.py", health]
    return {"command": command, "healthcheck": {"test": check, "interval": "3s", "retries": 10}}


def compose_file(spec: ClusterSpec, folder: Path) -> str:
    """`folder` is where the file will be, since the way to the sources is relative to it."""
    if spec.cards:
        raise InputError(f"{spec.cards[0]} is a card, which no container can stand for")
    ranks = sorted(spec.tree.ranks)
    if (count := 1 + len(spec.switches) + len(ranks)) > _MOST_CONTAINERS:
        raise InputError(f"that needs {count:,} containers, past the limit of {_MOST_CONTAINERS}")
    if len({name.lower() for name in spec.macs}) < count:
        raise InputError("containers need names that differ in more than case")
    common = {
        "image": "prism-collective",
        "pull_policy": "never",
        "restart": "unless-stopped",
        "stop_grace_period": "2s",
        "read_only": True,
        "cap_drop": ["ALL"],
        "cap_add": ["NET_RAW"] * (spec.link == "ethernet"),
        "security_opt": ["no-new-privileges:true"],
        "volumes": [f"token:{_TOKEN_FOLDER}:ro"],
        "environment": {
            "PRISM_MANAGER": f"http://manager:{USUAL_PORT}",
            "PRISM_TOKEN_FILE": f"{_TOKEN_FOLDER}/token",
            "PRISM_CLUSTER": yaml.safe_dump(
                portable_form(spec), sort_keys=False, default_flow_style=None
            ),
        },
    }
    manager = _container(["prism", "manager", "--listen", f"0.0.0.0:{USUAL_PORT}"], "/health")
    manager["ports"] = [f"127.0.0.1:{spec.listen[1] or ''}:{USUAL_PORT}"]
    manager["volumes"] = [f"token:{_TOKEN_FOLDER}"]
    if (_SOURCES / _DOCKERFILE).exists():  # otherwise the image has to be there already
        manager["build"] = {
            "context": os.path.relpath(_SOURCES, folder.resolve()).replace("$", "$$"),
            "dockerfile": _DOCKERFILE,
            "args": {"BASE_IMAGE": "${PRISM_BASE_IMAGE:-python:3.15-slim}"},
        }
    services = {"manager": manager}
    for name in spec.switches:
        services[name.lower()] = _container(["prism", "switch", name], f"/health/{name}")
    for rank in ranks:
        command = ["python", "/opt/prism/workload.py", str(rank)]
        services[f"rank{rank}"] = _container(command, f"/health/rank{rank}")
    document = {
        "x-member": common,
        "services": {name: {"<<": common, **each} for name, each in services.items()},
        "networks": {"default": {"driver_opts": {"com.docker.network.driver.mtu": "9000"}}},
        "volumes": {"token": {}},
    }
    text = yaml.dump(document, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=100)
    return _HEADER + text.replace("'<<':", "<<:")
