"""A switch for a tool to exchange frames with: one that is given, or one that the tool starts.

The tool plays the manager and every rank from one end of the link. A switch that it starts runs
in the same process, and takes its turns while the tool waits for frames.
"""

import re
import select
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from socket import gethostbyname

from prism.cluster.member import Member
from prism.cluster.spec import ClusterSpec, SwitchSpec
from prism.cluster.stepping import step
from prism.errors import InputError
from prism.links import Link, open_link
from prism.protocol.machine import Hop, Outbox
from prism.protocol.switch import Switch
from prism.protocol.tree import parse_tree
from prism.wire.codes import MANAGER_MAC, MTUS, NODE_MAC, mac_bytes
from prism.wire.train import frames_of


class Target(ABC):
    mtu: int = MTUS[-1]  # the largest that the link carries
    pads = False  # whether short frames may be padded on the way, as a card does
    switch: Switch | None = None  # if it runs here

    @abstractmethod
    def now(self) -> float:
        """Seconds since 1970; on the sim link, since the start."""

    @abstractmethod
    def send(self, frames: Sequence[bytes]) -> None: ...

    @abstractmethod
    def receive(self, timeout: float) -> list[bytes]:
        """The frames that have come, as soon as there are any; none once the time is up."""


class SimulatedTarget(Target):
    """Waiting costs no time, and the same frames always get the same answers."""

    switch: Switch

    def __init__(self, switch: Switch) -> None:
        self.switch = switch
        self._now = 0.0
        self._arrived: list[bytes] = []

    def now(self) -> float:
        return self._now

    def send(self, frames: Sequence[bytes]) -> None:
        self._now += 10e-6
        self._turn([(frame, Hop()) for frame in frames])

    def receive(self, timeout: float) -> list[bytes]:
        latest = self._now + timeout
        while not self._arrived and self.switch.deadline <= latest:
            self._now = max(self._now, self.switch.deadline)
            self._turn([])
        if not self._arrived:
            self._now = latest
        arrived, self._arrived = self._arrived, []
        return arrived

    def _turn(self, arrivals: Outbox) -> None:
        step(self.switch, None, arrivals, lambda out: self._arrived.extend(_frames(out)), self._now)


class LinkTarget(Target):
    def __init__(self, link: Link, address: str | None, own: Member[Switch] | None = None) -> None:
        self._link, self._hop, self._own = link, Hop(0, address), own
        self.mtu = min(link.port_mtus)
        self.pads = link.mac is not None
        self.switch = own.machine if own else None

    def now(self) -> float:
        return time.time()

    def send(self, frames: Sequence[bytes]) -> None:
        self._link.send([(frame, self._hop) for frame in frames])
        if self._own:
            self._own.turn(read_link=True)

    def receive(self, timeout: float) -> list[bytes]:
        latest, own = time.monotonic() + timeout, self._own
        links = [self._link, own.link] if own else [self._link]
        while True:
            if own:
                own.turn(read_link=True)
            arrived = list(_frames(self._link.receive()))
            now = time.monotonic()
            if arrived or now >= latest:
                return arrived
            select.select(links, [], [], max(0, min(latest, own.deadline if own else latest) - now))


def _frames(parcels: Outbox) -> Iterator[bytes]:
    return (frame for parcel, _ in parcels for frame in frames_of(parcel))


def lone_switch(kind: str, spec: SwitchSpec, manager_mac: bytes) -> Callable[[Link | None], Switch]:
    """Checks the link's name, and gives what makes a switch outside any cluster on such a link."""
    tree = parse_tree(1)
    cluster = ClusterSpec(tree, {tree.name: spec}, kind, manager_mac=manager_mac)
    return partial(cluster.create_switch, tree.name)


@contextmanager
def open_target(
    link: str | None = None,
    address: str | None = None,
    profile: str = "software",
    backend: str = "numpy",
    switch_mac: bytes = mac_bytes(NODE_MAC),
    manager_mac: bytes = mac_bytes(MANAGER_MAC),
) -> Iterator[Target]:
    """`address` is `host:port` on udp, a name on shm, and our interface on ethernet. Without one
    a switch is started. The link is then sim by default, and otherwise udp."""
    link = link or ("udp" if address else "sim")
    create = lone_switch(link, SwitchSpec(switch_mac, backend, profile), manager_mac)
    if link == "sim":
        if address:
            raise InputError("the sim link reaches no other process: leave out --target or --link")
        yield SimulatedTarget(create(None))
        return
    with ExitStack() as stack:
        if address:
            address = udp_address(address) if link == "udp" else address
            opened = open_toward(link, address)
            yield LinkTarget(stack.enter_context(closing(opened)), address)
            return
        far = stack.enter_context(closing(open_link(link, "")))
        near = stack.enter_context(closing(open_link(link)))
        yield LinkTarget(near, far.address, Member(create(far), far))


def open_toward(link: str, address: str) -> Link:
    """Our end of a link that reaches an address."""
    if link == "udp":
        return open_link(link, None, address.partition(":")[0])
    return open_link(link, address if link == "ethernet" else None)


def udp_address(text: str) -> str:
    """HOST:PORT, with the host looked up."""
    parts = re.fullmatch(r"([\w.-]+):([0-9]{1,5})", text)
    if not parts or not 0 < int(parts[2]) <= 0xFFFF:
        raise InputError(f"the target is {text!r}, but on the udp link it must be HOST:PORT")
    try:
        return f"{gethostbyname(parts[1])}:{int(parts[2])}"
    except OSError, UnicodeError:
        raise InputError(f"cannot find the host {parts[1]!r}") from None
