"""Ethernet frames in VXLAN (RFC 7348). On Linux, up to 64 kB of them cross the kernel as one."""

import select
import socket
import struct
import sys
from contextlib import suppress
from functools import lru_cache

import numpy as np

from prism.errors import LinkError
from prism.links import Link
from prism.links.gather import Gatherer
from prism.protocol.machine import Hop, Outbox
from prism.wire.batch import find_trains
from prism.wire.codes import ETHERNET_HEADER_BYTES, ETHERTYPE, MTUS
from prism.wire.train import Train, frames_of

VXLAN = struct.pack(">II", 0x0800_0000, ETHERTYPE << 8)  # the network identifier is our EtherType
_IP_AND_UDP_BYTES = 28
_LARGEST_DATAGRAM = 0xFFFF - _IP_AND_UDP_BYTES
_SOCKET_BYTES = 32 << 20
_BATCH_BYTES = 4 << 20
_BURST_GAP = 100e-6
_LINUX = sys.platform == "linux"
_IP_MTU, _UDP_GRO = 14, 104  # Linux's; the socket module lacks them
_GRO_SPACE = socket.CMSG_SPACE(4)


@lru_cache(4096)
def _socket_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return socket.gethostbyname(host), int(port)


@lru_cache(4096)
def _hop(host: str, port: int) -> Hop:
    return Hop(0, f"{host}:{port}")


def _kernel_address(host: str, port: int) -> bytes:
    family = socket.AF_INET.to_bytes(2, sys.byteorder)
    return family + port.to_bytes(2) + socket.inet_aton(host) + bytes(8)


def _route(host: str) -> tuple[str, int]:
    """Our own address on the path to a host, and that path's MTU. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        mtu = probe.getsockopt(socket.IPPROTO_IP, _IP_MTU) if _LINUX else 1500
        return probe.getsockname()[0], mtu


class UdpLink(Link):
    """Addresses are `host:port`, in IPv4."""

    def __init__(self, listen: str | None, toward: str) -> None:
        super().__init__()
        host, _, port = (listen or "").partition(":")
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        try:
            own_host, path_mtu = _route(toward)
            self._socket.bind((host or own_host, int(port or 0)))
        except (OSError, ValueError, OverflowError) as error:
            self._socket.close()
            raise LinkError(f"cannot open the udp link at {listen or toward}: {error}") from None
        self._socket.setblocking(False)
        bound_host, bound_port = self._socket.getsockname()
        self.address = f"{own_host if bound_host == '0.0.0.0' else bound_host}:{bound_port}"
        tunnel_bytes = _IP_AND_UDP_BYTES + len(VXLAN) + ETHERNET_HEADER_BYTES
        self.port_mtus = (min(MTUS[-1], path_mtu - tunnel_bytes),)
        for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            self._socket.setsockopt(socket.SOL_SOCKET, option, _SOCKET_BYTES if _LINUX else 4 << 20)
        # The kernel caps the request, and charges its own bookkeeping to what it reports.
        # On loopback, datagrams stay whole and that is little; from a card it can be half.
        reported = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        self.buffer_bytes = reported * 7 // 8 if path_mtu > _LARGEST_DATAGRAM else reported // 2
        self._gatherer = None
        if _LINUX:
            with suppress(OSError):
                self._socket.setsockopt(socket.IPPROTO_UDP, _UDP_GRO, 1)
                self._gatherer = Gatherer(self._socket, VXLAN, _LARGEST_DATAGRAM)
        self._received = np.empty(_BATCH_BYTES + (1 << 16), np.uint8)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def receive(self) -> Outbox:
        memory, used = self._received.data, 0
        datagrams: list[tuple[int, int, int, int]] = []  # offset, size, frame size, origin
        origins: dict[tuple[str, int], int] = {}
        while used < _BATCH_BYTES and len(datagrams) < 4096:
            try:
                size, extra, _, source = self._socket.recvmsg_into([memory[used:]], _GRO_SPACE)
            except BlockingIOError:
                # A turn costs as much as dozens of datagrams, so let a burst finish first.
                is_pouring = datagrams and datagrams[-1][1] > _LARGEST_DATAGRAM // 2
                if is_pouring and self._is_readable_soon():
                    continue
                break
            if size <= len(VXLAN) or memory[used] != VXLAN[0]:
                self.drops["not_vxlan"] += 1
                if self.drops["not_vxlan"] % 4096 == 0:
                    break
                continue
            step = int.from_bytes(extra[0][2], sys.byteorder) if extra else size
            datagrams.append((used, size, step, origins.setdefault(source, len(origins))))
            used += size
        hops = [_hop(*source) for source in origins]
        if len(datagrams) < 16 and all([size == step for _, size, step, _ in datagrams]):
            return [
                (bytes(memory[start + len(VXLAN) : start + size]), hops[origin])
                for start, size, _, origin in datagrams
            ]
        starts, sizes, steps, sources = np.array(datagrams).T
        counts = -(-sizes // steps)
        of = np.repeat(np.arange(len(counts)), counts)
        within = (np.arange(len(of)) - (counts.cumsum() - counts)[of]) * steps[of]
        lengths = np.maximum(np.minimum(steps[of], sizes[of] - within) - len(VXLAN), 0)
        sources = sources[of]
        parcels = find_trains(self._received, starts[of] + within + len(VXLAN), lengths, sources)
        return [(parcel, hops[sources[frames[0]]]) for frames, parcel in parcels]

    def _is_readable_soon(self) -> bool:
        try:  # only `select` waits for less than a millisecond
            return bool(select.select([self], [], [], _BURST_GAP)[0])
        except ValueError:  # the descriptor is beyond its range
            return False

    def send(self, outbox: Outbox) -> None:
        for parcel, hop in outbox:
            if hop.address is None:
                self.drops["no_address"] += 1
                continue
            try:
                peer = _socket_address(hop.address)
                if self._gatherer and isinstance(parcel, Train) and parcel.cargo.frames > 1:
                    if refused := self._gatherer.send(parcel, _kernel_address(*peer)):
                        self.drops["send_failed"] += refused
                else:
                    for frame in frames_of(parcel):
                        self._socket.sendto(VXLAN + frame, peer)
            except OSError, ValueError, OverflowError:
                self.drops["send_failed"] += 1


def create(listen: str | None, toward: str) -> UdpLink:
    return UdpLink(listen, toward)
