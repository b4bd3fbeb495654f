"""Ethernet frames in VXLAN (RFC 7348). On Linux, one system call moves up to 64 kB of them."""

import select
import socket
import struct
import sys
from contextlib import suppress
from functools import lru_cache

import numpy as np

from prism.errors import LinkError
from prism.exact import Array
from prism.links import Link
from prism.protocol.machine import Hop, Outbox
from prism.wire.batch import find_trains
from prism.wire.codes import ETHERNET_HEADER_BYTES, ETHERTYPE, MTUS
from prism.wire.train import Train

VXLAN = struct.pack(">II", 0x0800_0000, ETHERTYPE << 8)  # the network identifier is our EtherType
_IP_AND_UDP_BYTES = 28
_LARGEST_DATAGRAM = 0xFFFF - _IP_AND_UDP_BYTES
_MOST_SEGMENTS = 64
_SOCKET_BYTES = 32 << 20
_BATCH_BYTES = 4 << 20
_BURST_GAP = 100e-6
_LINUX = sys.platform == "linux"
_IP_MTU, _UDP_SEGMENT, _UDP_GRO = 14, 103, 104  # Linux's; the socket module lacks them
_GRO_SPACE = socket.CMSG_SPACE(4)


@lru_cache(4096)
def _socket_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return socket.gethostbyname(host), int(port)


@lru_cache(4096)
def _hop(host: str, port: int) -> Hop:
    return Hop(0, f"{host}:{port}")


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
        self._can_segment = False
        if _LINUX:
            with suppress(OSError):
                self._socket.setsockopt(socket.IPPROTO_UDP, _UDP_GRO, 1)
                self._can_segment = True
        self._received = np.empty(_BATCH_BYTES + (1 << 16), np.uint8)
        self._rows = np.empty(_BATCH_BYTES, np.uint8)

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
        laid_out = None  # the values now in `_rows`, which the next recipient may get too
        for parcel, hop in outbox:
            if hop.address is None:
                self.drops["no_address"] += 1
                continue
            try:
                peer = _socket_address(hop.address)
                if not isinstance(parcel, Train):
                    self._socket.sendto(VXLAN + parcel, peer)
                    continue
                laid_out = self._send_train(parcel, peer, laid_out)
            except (OSError, ValueError, OverflowError):
                self.drops["send_failed"] += 1
                laid_out = None

    def _send_train(self, train: Train, peer: tuple[str, int], laid_out: object) -> object:
        cargo, frames = train.cargo, train.cargo.frames
        # The final frame differs from the others if it is short or has LAST.
        alike = frames - (cargo.last or cargo.count % cargo.per_frame != 0 or frames == 1)
        if alike:
            stride = len(VXLAN) + train.stride
            most = len(self._rows) // stride
            for start in range(0, alike, most):
                part = train.cut(start, min(alike, start + most))
                rows = self._rows[: part.cargo.frames * stride].reshape(-1, stride)
                part.write_heads(rows[:, len(VXLAN) :])
                values = (part.cargo.payload.ctypes.data, len(part.cargo.payload), stride)
                if values != laid_out:
                    rows[:, : len(VXLAN)] = np.frombuffer(VXLAN, np.uint8)
                    part.write_values(rows[:, len(VXLAN) :])
                    laid_out = values
                self._send_rows(rows, peer)
        if alike < frames:
            self._socket.sendto(VXLAN + train.cut(alike, frames).frame(), peer)
        return laid_out

    def _send_rows(self, rows: Array, peer: tuple[str, int]) -> None:
        stride, memory = rows.shape[1], rows.reshape(-1).data
        step = min(_MOST_SEGMENTS, _LARGEST_DATAGRAM // stride) * stride
        option = [(socket.IPPROTO_UDP, _UDP_SEGMENT, struct.pack("H", stride))]
        if not self._can_segment:
            step, option = stride, []
        for start in range(0, len(memory), step):
            self._socket.sendmsg([memory[start : start + step]], option, 0, peer)


def create(listen: str | None, toward: str) -> UdpLink:
    return UdpLink(listen, toward)
