"""The description of a cluster, from which every member is set up."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from prism.backends import check_backend, create_backend
from prism.errors import InputError, LinkError
from prism.exact.formats import integer
from prism.links import REAL_LINKS, Link, open_link
from prism.links.faults import NO_FAULTS, Faults
from prism.links.tap import Tap
from prism.protocol.admission import Station
from prism.protocol.hardware import parse_profile
from prism.protocol.machine import Hop
from prism.protocol.planner import Settings, Site
from prism.protocol.profile import SOFTWARE
from prism.protocol.switch import Switch
from prism.protocol.tree import Node, parse_tree
from prism.wire.codes import MANAGER_MAC, MTUS, NODE_MAC, mac_bytes
from prism.wire.packing import new_bytes

DEFAULT_LINK = "shm" if sys.platform == "linux" else "udp"


def rank_mac(rank: int) -> bytes:
    """A rank's address on links that have none of their own: 02:00:00:00:00:0a for rank 0."""
    return (0x02_00_00_00_00_0A + rank).to_bytes(6)


def switch_mac(index: int) -> bytes:
    """The default address of a switch, by its place in `Node.walk`."""
    return (int.from_bytes(mac_bytes(NODE_MAC)) + (index and 0x100 + index)).to_bytes(6)


def _given(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class SwitchSpec:
    mac: bytes
    backend: str = "numpy"
    profile: str = "software"
    listen: str = ""  # in the link's notation; by default any free address
    ports: Mapping[str, int] = field(default_factory=dict)  # as in `Site`
    faults: Faults = NO_FAULTS
    is_card: bool = False  # it runs no service of ours, and only answers frames

    def __post_init__(self) -> None:
        check_backend(self.backend)
        parse_profile(self.profile)


@dataclass(frozen=True)
class ClusterSpec:
    tree: Node
    switches: Mapping[str, SwitchSpec]
    link: str = DEFAULT_LINK
    mtu: int | None = None
    window_frames: int | None = None
    seed: int = 0  # for faults, and on the sim link for everything
    manager_mac: bytes = mac_bytes(MANAGER_MAC)
    # The manager's HTTP service; port 0 is any free one. On `udp`, give the address at which other
    # hosts reach this one, since the switches that a launcher starts take it too.
    listen: tuple[str, int] = ("127.0.0.1", 0)
    manager_interface: str | None = None  # on `ethernet`

    def __post_init__(self) -> None:
        if self.link not in (*REAL_LINKS, "sim"):
            raise InputError(
                f"there is no link {self.link!r}: choose {', '.join(REAL_LINKS)} or sim"
            )
        if self.mtu is not None and self.mtu not in SOFTWARE.mtus:
            choices = ", ".join(map(str, sorted(SOFTWARE.mtus)))
            raise InputError(f"the MTU is {self.mtu}, but must be one of {choices}")
        if self.window_frames is not None and self.window_frames < 1:
            raise InputError(f"window_frames is {self.window_frames}, but must be at least 1")
        if self.seed < 0:
            raise InputError(f"the seed is {self.seed}, but cannot be negative")
        for switch in self.switches.values():
            self.check_faults(switch.faults)

    def check_faults(self, faults: Faults) -> Faults:
        for partition in faults.partitions:
            if partition.member not in self.macs:
                raise InputError(
                    f"cannot cut off {partition.member!r}: name the manager, a rank as in "
                    f"rank0, or a switch ({', '.join(self.switches)})"
                )
        return faults

    @staticmethod
    def uniform(
        tree: str | int | Node,
        link: str = DEFAULT_LINK,
        backend: str | Mapping[str, str] = "numpy",
        profile: str = "software",
        faults: Faults = NO_FAULTS,
        mtu: int | None = None,
        window_frames: int | None = None,
        seed: int = 0,
    ) -> ClusterSpec:
        """Switches that are all alike, but for a back end given by switch name."""
        root = tree if isinstance(tree, Node) else parse_tree(tree)
        names = [node.name for node, _ in root.walk()]
        switches = {name: SwitchSpec(switch_mac(index)) for index, name in enumerate(names)}
        spec = ClusterSpec(root, switches, link)
        return spec.changed(link, backend, profile, faults, mtu, window_frames, seed)

    @staticmethod
    def of(source: str | int | os.PathLike[str] | ClusterSpec) -> ClusterSpec:
        """From a tree such as 2x4, or from a cluster file."""
        if isinstance(source, ClusterSpec):
            return source
        if isinstance(source, os.PathLike) or re.search(r"(?i)/|\.(ya?ml|json)$", str(source)):
            from prism.cluster.cluster_file import read_cluster

            return read_cluster(Path(source if isinstance(source, os.PathLike) else str(source)))
        return ClusterSpec.uniform(source)

    def changed(
        self,
        link: str | None = None,
        backend: str | Mapping[str, str] | None = None,
        profile: str | None = None,
        faults: Faults | None = None,
        mtu: int | None = None,
        window_frames: int | None = None,
        seed: int | None = None,
    ) -> ClusterSpec:
        """With what is not None replaced, at every switch. Addresses belong to their link."""
        backends = dict.fromkeys(self.switches, backend) if isinstance(backend, str) else backend
        if strangers := (backends or {}).keys() - self.switches.keys():
            raise InputError(
                f"the tree has no switch {min(strangers)!r}: it has {', '.join(self.switches)}"
            )
        if not isinstance(faults, Faults | None):
            raise InputError(f"faults must be a prism.Faults, not {type(faults).__name__}")
        given = _given(mtu=mtu, window_frames=window_frames, seed=seed)
        numbers = {name: integer(value, name) for name, value in given.items()}
        is_moved = link not in (None, self.link)
        switches = {
            name: replace(
                replace(each, listen="", ports={}, is_card=False) if is_moved else each,
                **_given(backend=(backends or {}).get(name), profile=profile, faults=faults),
            )
            for name, each in self.switches.items()
        }
        return replace(
            replace(self, manager_interface=None) if is_moved else self,
            **_given(switches=switches, link=link, **numbers),
        )

    def outline(self, name: str) -> list[str | int]:
        """What a switch and its manager must agree on, though each reads its own file."""
        switch = self.switches[name]
        manager = self.manager_mac.hex(), switch.ports.get("manager", 0)
        return [switch.mac.hex(), *manager, switch.backend, parse_profile(switch.profile).name]

    @cached_property
    def macs(self) -> dict[str, bytes]:
        """Every member's address, by name."""
        ranks = {f"rank{rank}": rank_mac(rank) for rank in self.tree.ranks}
        return {"manager": self.manager_mac, **ranks} | {n: s.mac for n, s in self.switches.items()}

    @property
    def cards(self) -> list[str]:
        return [name for name, switch in self.switches.items() if switch.is_card]

    @property
    def services(self) -> list[str]:
        """The switches that are processes of ours."""
        return [name for name, switch in self.switches.items() if not switch.is_card]

    @property
    def settings(self) -> Settings:
        return Settings(self.manager_mac, self.mtu, self.window_frames)

    def open_link(self, listen: str | None, toward: str) -> Link:
        link = open_link(self.link, listen, toward)
        if self.mtu and self.mtu > (narrowest := min(link.port_mtus)):
            link.close()
            raise LinkError(
                f"the cluster's MTU is {self.mtu}, but the {self.link} link here carries only "
                f"{narrowest}: lower `mtu`, or raise the interface's with `ip link set NAME mtu`"
            )
        return link

    def create_switch(self, name: str, link: Link | None = None) -> Switch:
        spec = self.switches[name]
        profile = parse_profile(spec.profile)
        if link:
            link.claim(spec.mac)
        # With no link, or one without ports of its own, every port of the build is the one way in.
        mtus: Sequence[int] = link.port_mtus if link else (MTUS[-1],)
        station = Station(
            *(profile, spec.mac, self.manager_mac, spec.ports.get("manager", 0)),
            [*mtus, *[mtus[-1]] * (profile.ports or 0)][: profile.ports],
        )
        return Switch(station, create_backend(spec.backend), link.allocate if link else new_bytes)

    def create_tap(self, name: str) -> Tap:
        tapped = frozenset(self.switches[each].mac for each in self.services)
        tap = Tap(self.macs, tapped, (self.seed, list(self.switches).index(name)))
        tap.set_faults(self.switches[name].faults)
        return tap

    def site(self, name: str, address: str | None, mtu: int, buffer_bytes: int) -> Site:
        spec = self.switches[name]
        hop, profile = Hop(0, address), parse_profile(spec.profile)
        return Site(spec.mac, hop, mtu, buffer_bytes, spec.ports, profile)
