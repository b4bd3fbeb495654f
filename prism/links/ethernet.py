"""Raw Ethernet frames on Linux's AF_PACKET, with a port for each interface.

A member claims its MAC by binding an abstract Unix socket, whose names last as long as their owner
and are private to a network namespace. That keeps two members from using one MAC, and lets members
that share an interface find each other: a card does not hand a frame back to the host that sent
it, so frames between them go by the loopback interface.
"""

import secrets
import socket
import time
from contextlib import ExitStack, suppress
from functools import lru_cache

from prism.errors import LinkError
from prism.links import Link
from prism.links import ethernet_socket as kernel
from prism.links.ethernet_interfaces import Interface, choose_ports, interfaces
from prism.links.gather import Gatherer
from prism.protocol.machine import Hop, Outbox
from prism.wire.batch import find_trains
from prism.wire.codes import ETHERNET_HEADER_BYTES, MTUS, Opcode
from prism.wire.frames import STREAM_OFFSETS
from prism.wire.layout import STREAM
from prism.wire.train import Train, frame_count, macs_of

_RING_BYTES = 12 << 20  # the windows of four streams, and a little more
_BATCH_FRAMES = 1024  # fewer than the ring holds at any MTU
_FEW_FRAMES = 8  # fewer than this are cheaper one by one
_ENOUGH_FRAMES = 128
_PAUSE_SECONDS, _MOST_PAUSES = 150e-6, 5
_OPCODE_AT, _FLAGS_AT = STREAM_OFFSETS["opcode"], STREAM_OFFSETS["flags"]
_STREAM_OPCODES = int(Opcode.DATA), int(Opcode.RESULT)
_NEIGHBOURS_SECONDS = 1.0  # a member may come back on another host


def _claim_name(mac: bytes, port: Interface) -> str:
    return f"\0prism-ethernet/{port.number}/{mac.hex()}"


def _unix_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


class EthernetLink(Link):
    """Until it claims a MAC, it hears every PRISM frame, as a tool that plays many parts must."""

    def __init__(self, listen: str | None, toward: str) -> None:
        super().__init__()
        with ExitStack() as stack:
            self._socket = stack.enter_context(kernel.open_socket())
            self._probe = stack.enter_context(_unix_socket())
            self.ports = choose_ports(listen, toward)
            self.port_mtus = tuple(min(port.mtu, MTUS[-1]) for port in self.ports)
            self.mac = None if self.ports[0].is_loopback else self.ports[0].mac
            self._loopback = next(each for each in interfaces() if each.is_loopback)
            self._hops = {port.number: Hop(index) for index, port in enumerate(self.ports)}
            try:
                self._ring = kernel.Ring(self._socket, max(self.port_mtus), _RING_BYTES)
                stack.callback(self._ring.close)
                kernel.set_filter(self._socket, list(self._hops), None)
                kernel.start_listening(self._socket)
            except OSError as error:
                raise LinkError(f"cannot open the ethernet link: {error.strerror}") from None
            self._resources = stack.pop_all()
        self.buffer_frames = self._ring.slots * 7 // 8  # CONTROL and PROGRESS take slots too
        self.buffer_bytes = self.buffer_frames * (max(self.port_mtus) + ETHERNET_HEADER_BYTES)
        self._gatherer = Gatherer(self._socket)
        self._neighbour = lru_cache(4096)(self._find_neighbour)
        self._neighbours_expire = 0.0
        self._has_addresses = False

    @property
    def place(self) -> str:
        return ",".join(port.name for port in self.ports)

    def claim(self, mac: bytes, *, or_another: bool = False) -> bytes:
        try:
            for port in self.ports:
                self._resources.enter_context(_unix_socket()).bind(_claim_name(mac, port))
        except OSError as error:
            if or_another:
                return self.claim(b"\x02" + secrets.token_bytes(5))
            raise LinkError(
                f"cannot use the MAC {mac.hex(':')} on {port.name}: {error.strerror}; "
                "is another cluster running there?"
            ) from None
        kernel.set_filter(self._socket, [*self._hops, self._loopback.number], mac)
        self._add_addresses(mac)
        return mac

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._resources.close()

    def count_drops(self) -> dict[str, int]:
        if overflow := self._ring.overflow():
            self.drops["ring_full"] += overflow
        return self.drops

    def receive(self) -> Outbox:
        ring, hops = self._ring, self._hops
        if (count := self._let_frames_gather()) >= _FEW_FRAMES:
            offsets, lengths, origins = ring.peek(_BATCH_FRAMES)
            found = find_trains(ring.memory, offsets, lengths, origins)
            ring.release(len(offsets))
            parcels = [(parcel, int(origins[frames[0]])) for frames, parcel in found]
        else:
            parcels = [ring.pop() for _ in range(count)]
        arrivals: Outbox = []
        for parcel, origin in parcels:
            if hop := hops.get(origin) or self._neighbour(macs_of(parcel)[1]):
                arrivals.append((parcel, hop))
            else:
                self.drops["not_from_a_port"] += frame_count(parcel)
        return arrivals

    def send(self, outbox: Outbox) -> None:
        if (now := time.monotonic()) > self._neighbours_expire:
            self._neighbour.cache_clear()
            self._neighbours_expire = now + _NEIGHBOURS_SECONDS
            self._add_addresses(None)
        for parcel, hop in outbox:
            if hop.port >= len(self.ports):
                self.drops["no_such_port"] += frame_count(parcel)
                continue
            is_near = self._neighbour(macs_of(parcel)[0])
            port = self._loopback if is_near and is_near.port == hop.port else self.ports[hop.port]
            if isinstance(parcel, Train) and parcel.cargo.frames > 1:
                refused = self._gatherer.send(parcel, kernel.link_address(port.number))
            else:
                frame = parcel.frame() if isinstance(parcel, Train) else parcel
                refused = not kernel.send(self._socket, frame, port.number)
            if refused:
                self.drops["send_failed"] += refused

    def _let_frames_gather(self) -> int:
        """The kernel wakes us for the first frame of a burst, and a turn costs as much as dozens
        of frames. So, as a card's interrupts do, we pause while a stream is still pouring in."""
        ring = self._ring
        count = ring.waiting(_ENOUGH_FRAMES)
        for _ in range(_MOST_PAUSES):
            if count in (0, _ENOUGH_FRAMES):
                break
            newest = ring.head(count - 1, STREAM.size)
            if newest[_OPCODE_AT] not in _STREAM_OPCODES or newest[_FLAGS_AT]:
                break
            time.sleep(_PAUSE_SECONDS)
            before, count = count, ring.waiting(_ENOUGH_FRAMES)
            if count == before:
                break
        return count

    def _find_neighbour(self, mac: bytes) -> Hop | None:
        """The port that a member of this host shares with us."""
        for port in self.ports:
            with suppress(OSError):
                self._probe.connect(_claim_name(mac, port))
                return self._hops[port.number]
        return None

    def _add_addresses(self, mac: bytes | None) -> None:
        if not self._has_addresses:
            self._has_addresses = True
            for port in self.ports:
                if mac != port.mac and not port.is_loopback:
                    kernel.add_address(self._socket, port.number, mac)


def create(listen: str | None, toward: str) -> EthernetLink:
    return EthernetLink(listen, toward)
