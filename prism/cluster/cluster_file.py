"""Cluster files: YAML that describes a tree, its link and its switches. See docs/clusters.md."""

import re
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from prism.backends import check_backend
from prism.cluster.access import parse_listen
from prism.cluster.spec import DEFAULT_LINK, ClusterSpec, SwitchSpec, switch_mac
from prism.documents import Document, Place, Section, parse_document, read_document
from prism.errors import InputError
from prism.links.faults import Faults, Partition
from prism.protocol.hardware import parse_profile
from prism.protocol.tree import MOST_CHILDREN, MOST_LEVELS, MOST_RANKS, Node, parse_tree
from prism.wire.codes import MANAGER_MAC, mac_bytes

VERSION = 1
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,39}")
_RANK = re.compile(r"(?:rank ?)?([0-9]{1,9})", re.I)


def _checked(check: Callable[[str], object]) -> AfterValidator:
    def keep(text: str) -> str:
        check(text)
        return text

    return AfterValidator(keep)


def _unicast(text: str) -> None:
    if mac_bytes(text)[0] & 1 or not any(mac_bytes(text)):
        raise InputError(f"{text} is not one station's address; start it with 02")


def _percentage(value: Any) -> Any:
    found = isinstance(value, str) and re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?%", value.strip())
    return float(f"{found[1]}e-2") if found else value


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [word.strip() for word in value.split(",")]
    return value if isinstance(value, list) else [value]


_Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_Chance = Annotated[float, BeforeValidator(_percentage)]
_Words = Annotated[list[str], BeforeValidator(_as_list)]
_Mac = Annotated[str, _checked(_unicast)]
_Backend = Annotated[str, _Lower, _checked(check_backend)]
_Profile = Annotated[str, _checked(parse_profile)]


class _Section(Section):
    @model_validator(mode="before")
    @classmethod
    def _empty_means_absent(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}
        return {} if data is None else data


class FaultsSection(_Section):
    loss: _Chance = 0
    burst: float = 1
    duplicate: _Chance = 0
    reorder: _Chance = 0
    truncate: _Chance = 0
    delay: float = 0
    partitions: Annotated[
        list[Annotated[str, _checked(Partition.parse)]], BeforeValidator(_as_list)
    ] = Field(default=[], max_length=1024)

    def over(self, base: Faults) -> Faults:
        """`base`, with what this section sets."""
        given = self.model_dump(exclude_unset=True)
        if "partitions" in given:
            given["partitions"] = tuple(map(Partition.parse, self.partitions))
        return replace(base, **given)

    @field_validator("loss", "burst", "duplicate", "reorder", "truncate", "delay")
    @classmethod
    def _within_limits(cls, value: Any, field: ValidationInfo) -> Any:
        Faults(**{str(field.field_name): value})
        return value


class _Switch(_Section):
    children: _Words | None = None
    backend: _Backend | None = None
    profile: _Profile | None = None
    faults: FaultsSection = FaultsSection()
    mac: _Mac | None = None
    address: str | None = None
    interfaces: _Words = Field(default=[])
    ports: dict[str, int | str] = Field(default={})
    card: bool = False


class _Manager(_Section):
    listen: Annotated[str, _checked(parse_listen)] | None = None
    interface: str | None = None
    mac: _Mac = MANAGER_MAC


class _Cluster(_Section):
    version: int = VERSION
    tree: Annotated[str, _checked(parse_tree)] | None = None
    link: Annotated[Literal["shm", "udp", "ethernet", "sim"], _Lower] | None = None
    mtu: int | None = None
    window_frames: int | None = Field(None, ge=1, le=0xFFFF)
    seed: int = Field(0, ge=0)
    backend: _Backend = "numpy"
    profile: _Profile = "software"
    faults: FaultsSection = FaultsSection()
    manager: _Manager = _Manager()
    switches: dict[str, _Switch] = Field(default={})


def read_cluster(path: Path) -> ClusterSpec:
    return _Reader(read_document(path, _Cluster)).spec()


def parse_cluster(text: str, name: str) -> ClusterSpec:
    return _Reader(parse_document(text, _Cluster, name)).spec()


def portable_form(spec: ClusterSpec) -> dict[str, Any]:
    """The data of a cluster file for `spec`, without what ties it to hosts and interfaces."""
    usual = asdict(Faults())
    switches = {}
    for node, _ in spec.tree.walk():
        switch = spec.switches[node.name]
        faults = {k: v for k, v in switch.faults.as_data().items() if v and v != usual[k]}
        switches[node.name] = _without_defaults(
            _Switch,
            children=[each if isinstance(each, int) else each.name for each in node.children],
            backend=switch.backend if switch.backend != "numpy" else None,
            profile=switch.profile if switch.profile != "software" else None,
            faults=faults or None,
        )
    settings = {"mtu": spec.mtu, "window_frames": spec.window_frames, "seed": spec.seed}
    return _without_defaults(_Cluster, link=spec.link, **settings, switches=switches)


def _without_defaults(model: type[Section], **values: Any) -> dict[str, Any]:
    fields = model.model_fields
    return {key: each for key, each in values.items() if each not in (None, fields[key].default)}


class _Reader:
    """The checks that concern several places in the file."""

    def __init__(self, document: Document[_Cluster]) -> None:
        self._file, self._error = document.value, document.error
        self._link = self._file.link or DEFAULT_LINK

    def spec(self) -> ClusterSpec:
        file = self._file
        if file.version != VERSION:
            raise self._error(["version"], f"this release reads version {VERSION} only")
        if file.manager.interface and self._link != "ethernet":
            raise self._error(["manager", "interface"], "this needs `link: ethernet`")
        tree = self._named_tree(file.tree) if file.tree else self._listed_tree()
        switches = {
            node.name: self._switch(index, node, parent)
            for index, (node, parent) in enumerate(tree.walk())
        }
        spec = ClusterSpec(
            *(tree, switches, self._link, None, file.window_frames, file.seed),
            manager_mac=mac_bytes(file.manager.mac),
            manager_interface=file.manager.interface,
        )
        self._check_macs(spec)
        try:
            spec = replace(spec, mtu=file.mtu)
        except InputError as error:
            raise self._error(["mtu"], str(error)) from None
        if file.manager.listen:
            spec = replace(spec, listen=parse_listen(file.manager.listen))
        return replace(spec, switches=self._with_faults(spec))

    def _named_tree(self, shape: str) -> Node:
        tree = parse_tree(shape)
        names = dict.fromkeys(node.name for node, _ in tree.walk())
        for name, switch in self._file.switches.items():
            if switch.children is not None:
                raise self._error(["switches", name, "children"], "give `tree` or this, not both")
            if name not in names:
                some = ", ".join(list(names)[:12])
                raise self._error(["switches", name], f"tree {shape} has only {some}")
        return tree

    def _listed_tree(self) -> Node:
        switches = self._file.switches
        if not switches:
            raise self._error([], "give a `tree`, such as 2x4, or `switches` with their children")
        children: dict[str, list[str | int]] = {}
        places: dict[str | int, Place] = {}
        for name, switch in switches.items():
            if not _NAME.fullmatch(name) or _RANK.fullmatch(name) or name in ("manager", "parent"):
                raise self._error(
                    ["switches", name],
                    "a name is a letter and up to 39 letters, digits, - or _, "
                    "other than manager, parent and a rank's",
                )
            if not 0 < len(switch.children or ()) <= MOST_CHILDREN:
                raise self._error(["switches", name], f"it needs 1 to {MOST_CHILDREN} `children`")
            children[name] = []
            for index, word in enumerate(switch.children or ()):
                place: Place = ["switches", name, "children", index]
                child = int(rank[1]) if (rank := _RANK.fullmatch(word)) else word
                if not rank and child not in switches:
                    raise self._error(place, f"{word!r:.60} is neither a switch nor a rank number")
                if child in places:
                    raise self._error(place, f"{word} is already a child of {places[child][1]}")
                places[child] = place
                children[name].append(child)
        ranks = sorted(child for child in places if isinstance(child, int))
        for expected, number in enumerate(ranks):
            if number >= MOST_RANKS:
                raise self._error(places[number], f"the limit is {MOST_RANKS:,} ranks")
            if number != expected:
                raise self._error(places[number], f"ranks count from 0, but {expected} is missing")
        return self._join(children, [name for name in switches if name not in places])

    def _join(self, children: dict[str, list[str | int]], roots: list[str]) -> Node:
        def build(name: str, level: int) -> Node:
            if level > MOST_LEVELS:
                raise self._error(["switches", name], f"the limit is {MOST_LEVELS} levels")
            below = (c if isinstance(c, int) else build(c, level + 1) for c in children.pop(name))
            return Node(name, tuple(below))

        if len(roots) > 1:
            message = f"neither this nor {roots[0]} is a child, but a tree has one root"
            raise self._error(["switches", roots[1]], message)
        trees = [build(root, 1) for root in roots]
        if children:
            raise self._error(["switches", next(iter(children))], "its parents form a loop")
        return trees[0]

    def _switch(self, index: int, node: Node, parent: Node | None) -> SwitchSpec:
        file, place = self._file, ["switches", node.name]
        given = file.switches.get(node.name) or _Switch()
        if given.interfaces and (self._link != "ethernet" or given.card):
            raise self._error([*place, "interfaces"], "this needs `link: ethernet`, and no card")
        if given.address and self._link != "udp":
            raise self._error([*place, "address"], "this needs `link: udp`")
        if given.address:
            try:
                host, port = parse_listen(given.address, port=0)
            except InputError as error:
                raise self._error([*place, "address"], str(error)) from None
        if given.card and not (self._link == "ethernet" or (given.address and port)):
            message = "a card needs `link: ethernet`, or on udp an `address` with a port"
            raise self._error([*place, "card"], message)
        if given.card and (given.backend or given.faults.model_fields_set):
            raise self._error([*place, "card"], "a card has no back end or faults of ours")
        return SwitchSpec(
            mac=mac_bytes(given.mac) if given.mac else switch_mac(0 if given.card else index),
            backend=given.backend or file.backend,
            profile=given.profile or file.profile,
            listen=f"{host}:{port}" if given.address else ",".join(given.interfaces),
            ports=self._ports(given, node, parent),
            is_card=given.card,
        )

    def _ports(self, given: _Switch, node: Node, parent: Node | None) -> dict[str, int]:
        peers = ["manager", *["parent"] * bool(parent)]
        peers += [f"rank{each}" if isinstance(each, int) else each.name for each in node.children]
        count = parse_profile(given.profile or self._file.profile).ports or 0x100
        count = count if given.card else min(count, max(1, len(given.interfaces)))
        ports = {}
        for key, port in given.ports.items():
            place = ["switches", node.name, "ports", key]
            peer = f"rank{int(rank[1])}" if (rank := _RANK.fullmatch(key)) else key
            peer = "parent" if parent and peer == parent.name else peer
            if peer not in peers:
                raise self._error(place, f"its neighbours are {', '.join(peers)}")
            number = given.interfaces.index(str(port)) if port in given.interfaces else port
            if not (isinstance(number, int) and 0 <= number < count):
                message = f"name one of its `interfaces`, or a port from 0 to {count - 1}"
                raise self._error(place, message)
            ports[peer] = number
        return ports

    def _check_macs(self, spec: ClusterSpec) -> None:
        owners: dict[bytes, str] = {}
        for name, mac in spec.macs.items():
            if (owner := owners.setdefault(mac, name)) != name:
                culprits = [each for each in (name, owner) if each in self._file.switches]
                place = ["switches", culprits[0], "mac"] if culprits else ["manager", "mac"]
                raise self._error(place, f"{owner} and {name} both have the MAC {mac.hex(':')}")

    def _with_faults(self, spec: ClusterSpec) -> dict[str, SwitchSpec]:
        def apply(section: FaultsSection, base: Faults, place: Place) -> Faults:
            try:
                return spec.check_faults(section.over(base))
            except InputError as error:
                raise self._error([*place, "faults", "partitions"], str(error)) from None

        common = apply(self._file.faults, Faults(), [])
        own = {
            name: apply(switch.faults, common, ["switches", name])
            for name, switch in self._file.switches.items()
        }
        return {n: replace(each, faults=own.get(n, common)) for n, each in spec.switches.items()}
