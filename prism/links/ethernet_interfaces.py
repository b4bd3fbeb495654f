"""This host's Ethernet interfaces, and which of them a member means."""

import fcntl
import socket
import struct
from contextlib import suppress
from typing import Any, NamedTuple

from prism.errors import InputError, LinkError
from prism.wire.codes import MTUS, mac_bytes

_GET_FLAGS, _GET_ADDRESS, _GET_MTU, _GET_MAC = 0x8913, 0x8915, 0x8921, 0x8927  # linux/sockios.h
_UP = 1
_ETHERNET, _LOOPBACK = 1, 772  # linux/if_arp.h
MOST_PORTS = 64


class Interface(NamedTuple):
    number: int
    name: str
    mac: bytes
    mtu: int
    is_up: bool
    is_loopback: bool
    ip: str | None


def interfaces() -> list[Interface]:
    """Asks the kernel, since /sys may show another network namespace."""
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:

        def ask(name: str, request: int, layout: str) -> tuple[Any, ...]:
            answer = fcntl.ioctl(probe, request, struct.pack("16s24x", name.encode()))
            return struct.unpack_from(layout, answer, 16)

        for number, name in socket.if_nameindex():
            ip = None
            with suppress(OSError):
                ip = socket.inet_ntoa(*ask(name, _GET_ADDRESS, "4x4s"))
            with suppress(OSError):  # it may have gone since it was listed
                kind, mac = ask(name, _GET_MAC, "H6s")
                [mtu], [flags] = ask(name, _GET_MTU, "i"), ask(name, _GET_FLAGS, "H")
                if kind in (_ETHERNET, _LOOPBACK):
                    is_up = bool(flags & _UP)
                    found.append(Interface(number, name, mac, mtu, is_up, kind == _LOOPBACK, ip))
    return found


def choose_ports(wanted: str | None, toward: str) -> list[Interface]:
    """`wanted` lists names or MACs with commas. By default, the interface that leads `toward`."""
    every = interfaces()
    words = (wanted or "").replace(",", " ").split()
    ports = [_named(word, every) for word in words] or [_toward(toward, every)]
    if len(set(ports)) < len(ports) or len(ports) > MOST_PORTS:
        raise InputError(f"the ports must be different interfaces, {MOST_PORTS} at most: {wanted}")
    for port in ports:
        if not port.is_up:
            raise LinkError(f"interface {port.name} is down; run: ip link set {port.name} up")
        if port.mtu < MTUS[0]:
            raise LinkError(
                f"interface {port.name} has MTU {port.mtu}, but PRISM needs {MTUS[0]} or more; "
                f"run: ip link set {port.name} mtu 1500"
            )
    return ports


def _named(word: str, every: list[Interface]) -> Interface:
    matches = [each for each in every if each.name == word]
    with suppress(InputError):
        mac = mac_bytes(word)
        matches = matches or [each for each in every if each.mac == mac]
    if len(matches) > 1:
        raise InputError(f"several interfaces have the MAC {word}: choose {_listed(matches)}")
    if not matches:
        raise InputError(f"there is no Ethernet interface {word!r}: choose {_listed(every)}")
    return matches[0]


def _toward(host: str, every: list[Interface]) -> Interface:
    if host == "0.0.0.0":
        matches = [each for each in every if each.ip and each.is_up and not each.is_loopback]
    else:
        try:
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
                probe.connect((host, 9))  # chooses a route, and sends nothing
                own = probe.getsockname()[0]
        except OSError as error:
            raise LinkError(f"no interface leads to {host}: {error.strerror}") from None
        matches = [each for each in every if each.ip == own]
    if len(matches) != 1:
        raise InputError(f"name the interface to use for the ethernet link: {_listed(every)}")
    return matches[0]


def _listed(some: list[Interface]) -> str:
    return ", ".join(each.name for each in some)
