"""Sends a train with Linux's `sendmmsg`, which gathers each frame from its head and its values.

So one system call sends hundreds of frames, and the values are read where they lie.
"""

import ctypes
import errno
import socket
import struct

import numpy as np

from prism.wire.train import VALUES_OFFSET, Train

_MOST_FRAMES = 448  # in one call
_UDP_SEGMENT = 103  # linux/udp.h
_MOST_SEGMENTS = 63  # the limit is 64, but some kernels count the headers against it
_SEGMENT_OPTION = struct.Struct("NiiH0N")  # struct cmsghdr, and the segment size
_LONGEST_ADDRESS = 128
_PIECES = 3  # of a frame: its head, values and padding
_FIELDS = {"name": "P", "name_bytes": "I", "vectors": "P", "count": "P"}
_FIELDS |= {"control": "P", "control_bytes": "P", "flags": "i"}
_HEADER = np.dtype(list(_FIELDS.items()), align=True)  # struct msghdr
_MESSAGE = np.dtype([("header", _HEADER), ("sent", "I")], align=True)


class Gatherer:
    def __init__(self, connection: socket.socket, prefix: bytes = b"", datagram: int = 0) -> None:
        """`prefix` goes before each frame. Frames share UDP messages of up to `datagram` bytes,
        which the kernel cuts apart."""
        self._sendmmsg = ctypes.CDLL(None, use_errno=True).sendmmsg
        self._sendmmsg.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_uint, ctypes.c_int]
        self._descriptor, self._datagram = connection.fileno(), datagram
        self._address = ctypes.create_string_buffer(_LONGEST_ADDRESS)
        self._option = ctypes.create_string_buffer(_SEGMENT_OPTION.size)
        self._zeros = ctypes.create_string_buffer(4)
        self._index = np.arange(_MOST_FRAMES, dtype=np.uintp)
        rows = np.empty((_MOST_FRAMES, len(prefix) + VALUES_OFFSET), np.uint8)
        rows[:, : len(prefix)] = np.frombuffer(prefix, np.uint8)
        self._prefix_bytes, self._heads = len(prefix), rows[:, len(prefix) :]
        self._vectors = np.zeros((_MOST_FRAMES, _PIECES, 2), np.uintp)  # struct iovec
        self._vectors[:, 0, 0] = rows.ctypes.data + self._index * rows.shape[1]
        self._vectors[:, 0, 1] = rows.shape[1]
        self._vectors[:, 2, 0] = ctypes.addressof(self._zeros)
        self._places = self._vectors.ctypes.data + self._index * self._vectors.strides[0]
        messages = np.zeros(_MOST_FRAMES, _MESSAGE)
        self._first_message, self._headers = messages.ctypes.data, messages["header"]
        self._headers["name"] = ctypes.addressof(self._address)
        if datagram:
            self._headers["control"] = ctypes.addressof(self._option)
            self._headers["control_bytes"] = _SEGMENT_OPTION.size

    def send(self, train: Train, address: bytes) -> int:
        """Sends a train of several frames to a `struct sockaddr`. Gives the frames refused."""
        self._address.raw, self._headers["name_bytes"] = address, len(address)
        stride = self._prefix_bytes + train.stride
        length = socket.CMSG_LEN(2)
        _SEGMENT_OPTION.pack_into(self._option, 0, length, socket.IPPROTO_UDP, _UDP_SEGMENT, stride)
        together = max(1, min(_MOST_SEGMENTS, self._datagram // stride))
        step = _MOST_FRAMES // together * together
        starts = range(0, train.cargo.frames, step)
        return sum([self._send_part(train.cut(start, start + step), together) for start in starts])

    def _send_part(self, train: Train, together: int) -> int:
        cargo, frames = train.cargo, train.cargo.frames
        values, size = cargo.wire_payload(), cargo.per_frame * cargo.value_bytes
        train.write_heads(self._heads[:frames])
        vectors, rest = self._vectors[:frames], len(values) - (frames - 1) * size
        vectors[:, 1, 0] = self._index[:frames] * size + values.ctypes.data
        vectors[:, 1:, 1] = size, -size % 4
        vectors[-1, 1:, 1] = rest, -rest % 4
        count = -(-frames // together)
        self._headers["vectors"][:count] = self._places[:frames:together]
        self._headers["count"][:count] = _PIECES * together
        self._headers["count"][count - 1] = _PIECES * (frames - (count - 1) * together)
        done = refused = 0
        while done < count:
            message = self._first_message + done * _MESSAGE.itemsize
            sent = self._sendmmsg(self._descriptor, message, count - done, 0)
            if sent < 0 and ctypes.get_errno() != errno.ENOBUFS:
                return refused + frames - done * together
            if sent < 0:  # a queue or a filter that drops one message may well take the next
                refused += min(together, frames - done * together)
            done += max(sent, 1)
        return refused
