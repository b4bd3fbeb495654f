"""An AF_PACKET socket that receives frames in batches. See packet(7) and the kernel's packet_mmap.

Frames arrive in a ring that is shared with the kernel. It costs no system call, and its size does
not depend on net.core.rmem_max, which a container cannot raise.
"""

import ctypes
import mmap
import socket
import struct
import threading
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

import numpy as np

from prism.errors import LinkError
from prism.exact import Array
from prism.wire.codes import ETHERNET_HEADER_BYTES, ETHERTYPE

# linux/if_packet.h, linux/filter.h
_SOL_PACKET = 263
_ADD_MEMBERSHIP, _RX_RING, _STATISTICS, _VERSION = 1, 5, 6, 10
_TPACKET_V2, _PROMISCUOUS, _UNICAST = 1, 1, 3
_ATTACH_FILTER = 26
_LOAD_WORD, _LOAD_HALF, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x28, 0x15, 0x06
_INTERFACE_INDEX = 0xFFFF_F000 + 8  # a load from here gives the frame's interface
# A slot starts with tpacket2_hdr and sockaddr_ll; the kernel aligns what follows the MAC header.
_SLOT_FIELDS = struct.Struct("8xI24xi")  # the length and the interface
_LENGTH_WORD, _INTERFACE_WORD = 2, 9
FRAME_OFFSET = 80 - ETHERNET_HEADER_BYTES
_FILLED = 1
_BLOCK_BYTES = 1 << 17
_LONGEST_STALL = struct.pack("ll", 0, 20_000)  # a send may wait this long for a card's queue

_libc = ctypes.CDLL(None, use_errno=True)


def open_socket() -> socket.socket:
    """It hears nothing until it is bound."""
    try:
        return socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    except PermissionError:
        raise LinkError(
            "the ethernet link needs CAP_NET_RAW: run as root, inside `unshare -rn`, or in a "
            "container with --cap-add NET_RAW; the udp link needs no privilege"
        ) from None
    except OSError as error:
        raise LinkError(f"cannot open the ethernet link: {error.strerror}") from None


def start_listening(packets: socket.socket) -> None:
    """To our EtherType on every interface, which `socket.bind` cannot express."""
    packets.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _LONGEST_STALL)
    packets.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 << 20)
    address = link_address(0)
    if _libc.bind(packets.fileno(), address, len(address)):
        raise OSError(ctypes.get_errno(), "cannot bind")


@cache
def link_address(interface: int) -> bytes:
    return struct.pack("HHi12x", socket.AF_PACKET, socket.htons(ETHERTYPE), interface)


def send(packets: socket.socket, frame: bytes, interface: int) -> bool:
    """`socket.sendto` would look the interface up by name for every frame."""
    address = link_address(interface)
    size = ctypes.c_size_t(len(frame))
    return bool(_libc.sendto(packets.fileno(), frame, size, 0, address, len(address)) >= 0)


def set_filter(packets: socket.socket, interfaces: Sequence[int], mac: bytes | None) -> None:
    """Has the kernel pass only frames from these interfaces, and to this MAC if there is one."""
    refuse, steps = (_RETURN, 0, 0, 0), [(_LOAD_WORD, 0, 0, _INTERFACE_INDEX)]
    for place, interface in enumerate(interfaces):
        steps.append((_JUMP_IF_EQUAL, len(interfaces) - place, 0, interface))
    steps.append(refuse)
    for load, start, stop in [(_LOAD_WORD, 0, 4), (_LOAD_HALF, 4, 6)] if mac else []:
        wanted = int.from_bytes((mac or b"")[start:stop])
        steps += [(load, 0, 0, start), (_JUMP_IF_EQUAL, 1, 0, wanted), refuse]
    steps.append((_RETURN, 0, 0, 0xFFFF))
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    option = struct.pack("HP", len(steps), ctypes.addressof(program))
    packets.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, option)


def add_address(packets: socket.socket, interface: int, mac: bytes | None) -> None:
    """Has the card take frames for one more MAC, or for all, while the socket is open."""
    kind, mac = (_UNICAST, mac) if mac else (_PROMISCUOUS, b"")
    request = struct.pack("iHH8s", interface, kind, len(mac), mac)
    packets.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, request)


class Ring:
    """Blocks of slots, one frame to a slot. The kernel fills them in order."""

    def __init__(self, packets: socket.socket, mtu: int, size: int) -> None:
        slot_bytes = -(-(FRAME_OFFSET + ETHERNET_HEADER_BYTES + mtu) // 64) * 64
        blocks, per_block = size // _BLOCK_BYTES, _BLOCK_BYTES // slot_bytes
        self.slots = blocks * per_block
        request = struct.pack("4I", _BLOCK_BYTES, blocks, slot_bytes, self.slots)
        packets.setsockopt(_SOL_PACKET, _VERSION, _TPACKET_V2)
        packets.setsockopt(_SOL_PACKET, _RX_RING, request)
        self._socket, self._map = packets, mmap.mmap(packets.fileno(), blocks * _BLOCK_BYTES)
        self.memory = np.frombuffer(self._map, np.uint8)
        self._words = self.memory.view(np.uint32)
        starts = np.add.outer(np.arange(blocks) * _BLOCK_BYTES, np.arange(per_block) * slot_bytes)
        self._starts = np.tile(starts.reshape(-1), 2)  # twice, so that a batch may wrap
        self._start_list = self._starts.tolist()
        self._next = 0
        # Python has no memory fences, but taking a lock is one.
        self._fence = threading.Lock()

    def waiting(self, most: int) -> int:
        """How many frames wait, up to `most`."""
        memory, starts, first = self._map, self._start_list, self._next
        for count in (0, 1):
            if not memory[starts[first + count]] & _FILLED:
                return count
        end = first + most
        return (
            bisect_left(starts, True, first, end, key=lambda at: not memory[at] & _FILLED) - first
        )

    def head(self, index: int, size: int) -> bytes:
        """The first bytes of a frame that waits."""
        start = self._start_list[self._next + index] + FRAME_OFFSET
        return self._map[start : start + size]

    def pop(self) -> tuple[bytes, int]:
        """One frame that is known to wait, and its interface."""
        start, memory = self._start_list[self._next], self._map
        with self._fence:
            length, interface = _SLOT_FIELDS.unpack_from(memory, start)
            frame = memory[start + FRAME_OFFSET : start + FRAME_OFFSET + length]
        self._words[start >> 2] = 0
        self._next = (self._next + 1) % self.slots
        return frame, interface

    def peek(self, most: int) -> tuple[Array, Array, Array]:
        """The offsets in `memory`, the lengths and the interfaces of the frames that wait."""
        words = self._starts[self._next : self._next + most] >> 2
        filled = self._words[words] & _FILLED
        words = words if filled.all() else words[: filled.argmin()]
        with self._fence:
            lengths = self._words[words + _LENGTH_WORD]
            interfaces = self._words[words + _INTERFACE_WORD]
        return (words << 2) + FRAME_OFFSET, lengths.astype(np.int64), interfaces

    def release(self, count: int) -> None:
        with self._fence:
            self._words[self._starts[self._next : self._next + count] >> 2] = 0
        self._next = (self._next + count) % self.slots

    def overflow(self) -> int:
        """The frames that found no slot since the last call."""
        return int(struct.unpack("II", self._socket.getsockopt(_SOL_PACKET, _STATISTICS, 8))[1])

    def close(self) -> None:
        del self.memory, self._words
        self._map.close()
