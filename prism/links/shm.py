"""Frames between the processes of one user on one Linux host, through shared memory.

Each process writes values into its own arena, which its peers map read-only. A Unix socket for
each pair is the doorbell, and orders the writes before the reads, since Python has no memory
fences. It carries records: a short frame whole; a train as its first header and the place of its
values; the place of many more records; and the return of such a loan. So a RESULT is written once
for all its recipients, and a switch sums DATA where the ranks put it.
"""

import mmap
import os
import secrets
import select
import socket
import struct
import sys
import weakref
from itertools import count

import numpy as np

from prism.errors import FrameError, LinkError
from prism.exact import Array
from prism.links import Link
from prism.protocol.machine import Hop, Outbox
from prism.wire.frames import join_train
from prism.wire.packing import new_bytes
from prism.wire.train import VALUES_OFFSET, Cargo, Parcel, Train
lazy from prism.links.arena import Arena

_FRAME, _TRAIN, _RETURN, _RECORDS = range(4)
_RECORD = struct.Struct("<BI")  # the kind; then a frame's length, or a loan's number
_LOAN = struct.Struct(f"<{VALUES_OFFSET}sI?HII")  # head, elements, LAST, folded bits, offset, size
_PLACE = struct.Struct("<II")
_MESSAGE_BYTES = 1 << 16
_INLINE_BYTES = 9000
_CREDENTIALS = struct.Struct("iII")
# Where each payload of an outbox is in the arena, so that its recipients share one copy.
_Placed = dict[int, tuple[Array, int] | None]


class _Peer:
    def __init__(self, connection: socket.socket, hop: Hop) -> None:
        self.socket, self.hop = connection, hop
        self.memory: mmap.mmap | None = None  # its arena, which comes with its first message
        self.lent: dict[int, Array] = {}
        self.borrowed: dict[int, weakref.ref[Array]] = {}
        self.to_return: list[int] = []

    def borrow(self, number: int, offset: int, size: int) -> Array:
        assert self.memory is not None
        values = np.frombuffer(self.memory, np.uint8, size, offset)
        to_return = self.to_return
        self.borrowed[number] = weakref.ref(values, lambda _: to_return.append(number))
        return values


class ShmLink(Link):
    """Addresses are names of abstract Unix sockets, which leave nothing on disk."""

    buffer_bytes = 1 << 28
    dialect = 2

    def __init__(self, listen: str | None) -> None:
        super().__init__()
        if sys.platform != "linux":
            raise LinkError("the shm link needs Linux; use udp")
        self._arena = Arena()
        self._events = select.epoll()
        self._peers: dict[str | None, _Peer] = {}
        self._by_descriptor: dict[int, _Peer] = {}
        self._numbers = count()
        self._listener = None
        if listen is not None:
            self.address = listen or f"prism-{secrets.token_hex(8)}"
            self._listener = _new_socket()
            try:
                self._listener.bind("\0" + self.address)
            except OSError as error:
                self.close()
                raise LinkError(f"cannot open the shm link at {listen}: {error.strerror}") from None
            self._listener.listen(1024)
            self._events.register(self._listener, select.EPOLLIN)

    def fileno(self) -> int:
        return self._events.fileno()

    def close(self) -> None:
        for peer in self._peers.values():
            peer.socket.close()
        self._peers.clear()
        self._by_descriptor.clear()
        if self._listener:
            self._listener.close()
        self._events.close()
        self._arena.close()

    def allocate(self, size: int) -> Array:
        array = self._arena.allocate(size) if size > _INLINE_BYTES else None
        return new_bytes(size) if array is None else array

    def receive(self) -> Outbox:
        arrivals: Outbox = []
        for _ in range(8):  # asking again is cheaper than a read that finds nothing
            ready = self._events.poll(0, 64)
            if not ready:
                break
            for descriptor, _ in ready:
                if peer := self._by_descriptor.get(descriptor):
                    self._read(peer, arrivals)
                else:
                    self._accept()
        return arrivals

    def send(self, outbox: Outbox) -> None:
        batches: dict[str | None, list[Parcel]] = {}
        placed: _Placed = {}
        for parcel, hop in outbox:
            batches.setdefault(hop.address, []).append(parcel)
        for address, parcels in batches.items():
            peer = self._peers.get(address) or self._dial(address)
            if peer is None:
                self.drops["no_address"] += len(parcels)
                continue
            message, loans = bytearray(), []
            for parcel in parcels:
                if isinstance(parcel, Train) and _is_worth_lending(parcel.cargo):
                    loans.append(next(self._numbers) & 0xFFFF_FFFF)
                    message += self._lend(peer, loans[-1], parcel, placed)
                else:
                    frame = parcel.frame() if isinstance(parcel, Train) else parcel
                    message += _RECORD.pack(_FRAME, len(frame))
                    message += frame
            if len(message) > _MESSAGE_BYTES // 2:
                message = self._lend_records(peer, message, loans)
            if message:
                self._ring(peer, message, loans)

    def _lend_records(self, peer: _Peer, records: bytearray, loans: list[int]) -> bytearray:
        """Many single frames would overflow the socket, whose buffer net.core.wmem_max caps."""
        if (place := self._arena.hold(np.frombuffer(records, np.uint8))) is None:
            self.drops["arena_full"] += 1
            while loans:
                peer.lent.pop(loans.pop(), None)
            return bytearray()
        loans.append(next(self._numbers) & 0xFFFF_FFFF)
        peer.lent[loans[-1]] = place[0]
        return bytearray(_RECORD.pack(_RECORDS, loans[-1]) + _PLACE.pack(place[1], len(records)))

    def _lend(self, peer: _Peer, number: int, train: Train, placed: _Placed) -> bytes:
        cargo = train.cargo
        if id(cargo.payload) not in placed:
            placed[id(cargo.payload)] = self._arena.hold(cargo.payload)
        if (place := placed[id(cargo.payload)]) is None:
            self.drops["arena_full"] += cargo.frames
            return b""
        values, offset = place
        peer.lent[number] = values
        shape = cargo.count, cargo.last, cargo.folded_bits
        return _RECORD.pack(_TRAIN, number) + _LOAN.pack(train.head(), *shape, offset, len(values))

    def _ring(self, peer: _Peer, message: bytearray, loans: list[int]) -> None:
        returned = peer.to_return[:4096]
        for number in returned:
            message += _RECORD.pack(_RETURN, number)
        try:
            peer.socket.send(message, socket.MSG_NOSIGNAL)
        except OSError:
            self.drops["send_failed"] += 1
            returned = []
            for number in loans:
                peer.lent.pop(number, None)
        del peer.to_return[: len(returned)]
        for number in returned:
            peer.borrowed.pop(number, None)

    def _read(self, peer: _Peer, arrivals: Outbox) -> None:
        try:
            message = peer.socket.recv(_MESSAGE_BYTES) if peer.memory else self._greet(peer)
        except BlockingIOError:
            return
        except OSError, ValueError:
            message = b""
        if not message:
            self._drop(peer)
            return
        at = 0
        try:
            while at < len(message):
                kind, number = _RECORD.unpack_from(message, at)
                at += _RECORD.size
                if kind == _FRAME:
                    arrivals.append((message[at : at + number], peer.hop))
                    at += number
                elif kind == _TRAIN:
                    head, elements, last, bits, offset, size = _LOAN.unpack_from(message, at)
                    at += _LOAN.size
                    values = peer.borrow(number, offset, size)
                    arrivals.append((join_train(head, elements, last, values, bits), peer.hop))
                elif kind == _RECORDS:
                    records = peer.borrow(number, *_PLACE.unpack_from(message, at)).tobytes()
                    message, at = records + message[at + _PLACE.size :], 0
                else:
                    peer.lent.pop(number, None)
        except struct.error, ValueError, ZeroDivisionError, FrameError:
            self.drops["malformed_record"] += 1

    def _greet(self, peer: _Peer) -> bytes:
        message, descriptors, _, _ = socket.recv_fds(peer.socket, _MESSAGE_BYTES, 1)
        if not descriptors:
            return b""
        try:
            peer.memory = mmap.mmap(descriptors[0], 0, prot=mmap.PROT_READ)
        finally:
            os.close(descriptors[0])
        return message

    def _accept(self) -> None:
        assert self._listener is not None
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return
        connection.setblocking(False)
        self._adopt(connection, f"#{next(self._numbers)}")

    def _dial(self, address: str | None) -> _Peer | None:
        if address is None or address.startswith("#"):
            return None
        connection = _new_socket()
        try:
            connection.connect("\0" + address)
        except OSError:
            connection.close()
            return None
        return self._adopt(connection, address)

    def _adopt(self, connection: socket.socket, address: str) -> _Peer | None:
        """Abstract sockets have no permissions, so each end checks the other's user itself."""
        try:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
                raise PermissionError
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            greeting = _RECORD.pack(_RETURN, 0xFFFF_FFFF)
            socket.send_fds(connection, [greeting], [self._arena.descriptor])
        except OSError as error:
            self.drops["other_user" if isinstance(error, PermissionError) else "send_failed"] += 1
            connection.close()
            return None
        peer = self._peers[address] = _Peer(connection, Hop(0, address))
        self._by_descriptor[connection.fileno()] = peer
        self._events.register(connection, select.EPOLLIN)
        return peer

    def _drop(self, peer: _Peer) -> None:
        """Only for a peer that has closed: while it lives, it may be reading what we lent it."""
        self._events.unregister(peer.socket)
        del self._peers[peer.hop.address], self._by_descriptor[peer.socket.fileno()]
        peer.socket.close()


def _is_worth_lending(cargo: Cargo) -> bool:
    return cargo.count > cargo.per_frame or cargo.folded_bits > 0


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def create(listen: str | None, toward: str) -> ShmLink:
    return ShmLink(listen)
