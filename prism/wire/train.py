"""Trains: consecutive DATA or RESULT frames of one stream, handled as one object.

The frames of a train differ only in packet ID, first element and values, and the final one may be
shorter and have LAST. So one header and one flat array stand for them all, and the protocol core
does the same work for a thousand frames as for one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prism.exact.accumulator import Sum
from prism.exact.compact import Addends
from prism.exact.formats import Array, Format, value_bytes
from prism.exact.kulisch import Values
from prism.wire.codes import (
    ETHERNET_HEADER_BYTES,
    ETHERTYPE,
    SHORTEST_FRAME,
    VERSION,
    StreamFlag,
)
from prism.wire.layout import GROUP, STREAM, STREAM_DTYPE

VALUES_OFFSET = STREAM.size + GROUP.size
# The format of cargo whose payload is the whole body of one frame, with any number of groups.
MIXED = int(Format.AUTO)
_LAST, _VOID = int(StreamFlag.LAST), sum(StreamFlag)


def body_room(mtu: int) -> int:
    return mtu + ETHERNET_HEADER_BYTES - STREAM.size


def values_per_frame(format: int, mtu: int, kulisch_bits: int) -> int:
    """How many values fit a frame with one group."""
    return (body_room(mtu) - GROUP.size) // 4 * 4 // value_bytes(format, kulisch_bits)


def _frame_bytes(values_bytes: int) -> int:
    return VALUES_OFFSET + (values_bytes + 3 & ~3)


class Route(NamedTuple):
    """What all the frames of one stream have in common."""

    destination_mac: bytes
    source_mac: bytes
    opcode: int
    key: bytes
    source_endpoint: int
    destination_endpoint: int
    stream_id: int


@dataclass(slots=True)
class Cargo:
    """Values cut into frames, but not yet addressed, so that all recipients share them.

    `payload` is uint8: the values with no descriptors or padding, unless `format` is MIXED.
    Cargo with no elements is the ACCUMULATION_INEXACT frame. Kulisch elements may be *folded*:
    the payload has a few float64 addends for each, and their bytes are made when a wire needs them.
    """

    first: int
    count: int
    per_frame: int
    last: bool
    format: int
    payload: Array
    groups: int = 1
    folded_bits: int = 0  # the width of the elements, if they are folded
    # If the values have been read already: at what Kulisch width, their formats, and the values.
    known: tuple[int, int, Values] | None = None

    @property
    def end(self) -> int:
        return self.first + self.count

    @property
    def frames(self) -> int:
        return -(-self.count // self.per_frame) or 1

    @property
    def value_bytes(self) -> int:
        """The size of one value in a frame."""
        if self.folded_bits:
            return value_bytes(self.format, self.folded_bits)
        return len(self.payload) // self.count

    def addends(self) -> Addends:
        return Addends(self.payload.view(np.float64).reshape(self.count, -1).T)

    def wire_payload(self) -> Array:
        if not self.folded_bits:
            return self.payload
        return Sum([self.addends()]).to_elements(self.folded_bits).reshape(-1)

    def cut(self, start: int, stop: int) -> Cargo:
        """The frames from `start` up to `stop`."""
        low, high = start * self.per_frame, min(stop * self.per_frame, self.count)
        if high - low == self.count:
            return self
        size = len(self.payload) // self.count
        last = self.last and high == self.count
        payload = self.payload[low * size : high * size]
        place = self.first + low, high - low, self.per_frame, last
        return Cargo(*place, self.format, payload, 1, self.folded_bits)


def void_cargo(first: int = 0) -> Cargo:
    return Cargo(first, 0, 1, True, MIXED, np.empty(0, np.uint8), 0)


class Train(NamedTuple):
    route: Route
    packet_id: int
    cargo: Cargo

    def cut(self, start: int, stop: int) -> Train:
        return Train(self.route, self.packet_id + start, self.cargo.cut(start, stop))

    def head(self) -> bytes:
        """The first frame up to its payload."""
        (destination, source, opcode, key, sender, receiver, stream), packet_id, cargo = self
        count = min(cargo.count, cargo.per_frame)
        flags = _VOID if not count else _LAST if cargo.last and count == cargo.count else 0
        if cargo.format == MIXED:
            body_bytes, descriptor = len(cargo.payload), b""
        else:
            body_bytes = GROUP.size + (cargo.value_bytes * count + 3 & ~3)
            descriptor = GROUP.pack(cargo.format, 0, count)
        header = STREAM.pack(
            *(destination, source, ETHERTYPE, VERSION, opcode, key, sender, receiver, packet_id),
            *(cargo.first, count, cargo.groups, flags, body_bytes, stream, 0),
        )
        return header + descriptor

    def frame(self) -> bytes:
        """The bytes of a train of one frame."""
        payload = self.cargo.wire_payload()
        frame = b"".join((self.head(), payload.data, bytes(-len(payload) % 4)))
        return frame.ljust(SHORTEST_FRAME, b"\0")

    @property
    def stride(self) -> int:
        """The length of the first frame, and so of all but the final one."""
        cargo = self.cargo
        if cargo.format == MIXED:
            return max(SHORTEST_FRAME, STREAM.size + len(cargo.payload))
        return _frame_bytes(cargo.value_bytes * min(cargo.count, cargo.per_frame))

    @property
    def wire_bytes(self) -> int:
        cargo = self.cargo
        if cargo.format == MIXED:
            return self.stride
        size = cargo.value_bytes
        full, rest = divmod(cargo.count, cargo.per_frame)
        return full * _frame_bytes(cargo.per_frame * size) + (rest and _frame_bytes(rest * size))

    def write_heads(self, rows: Array) -> None:
        """Writes every frame up to its values, into rows of `VALUES_OFFSET` bytes."""
        rows[...] = np.frombuffer(self.head(), np.uint8)
        headers = rows[:, : STREAM.size].view(STREAM_DTYPE)[:, 0]
        index = np.arange(len(rows))
        headers["packet_id"] = index + self.packet_id
        headers["first_element"] = index * self.cargo.per_frame + self.cargo.first
        rows[-1] = np.frombuffer(self.cut(len(rows) - 1, len(rows)).head(), np.uint8)

    def __repr__(self) -> str:
        return f"<train of {self.cargo.frames} frames from element {self.cargo.first}>"


# What links carry: one frame as bytes, or a train.
type Parcel = bytes | Train


def frame_count(parcel: Parcel) -> int:
    return parcel.cargo.frames if isinstance(parcel, Train) else 1


def macs_of(parcel: Parcel) -> tuple[bytes, bytes]:
    """The destination and the source."""
    return parcel.route[:2] if isinstance(parcel, Train) else (parcel[:6], parcel[6:12])


def frames_of(parcel: Parcel) -> Iterator[bytes]:
    if not isinstance(parcel, Train):
        yield parcel
        return
    cargo, stride = parcel.cargo, parcel.stride
    if cargo.frames == 1:
        yield parcel.frame()
        return
    values, size = cargo.wire_payload(), cargo.per_frame * cargo.value_bytes
    rows, whole = np.zeros((cargo.frames, stride), np.uint8), (cargo.frames - 1) * size
    parcel.write_heads(rows[:, :VALUES_OFFSET])
    rows[:-1, VALUES_OFFSET:][:, :size] = values[:whole].reshape(-1, size)
    rows[-1, VALUES_OFFSET:][: len(values) - whole] = values[whole:]
    yield from rows[:-1].view(f"V{stride}").reshape(-1).tolist()
    yield rows[-1, : _frame_bytes(len(values) - whole)].tobytes()
