"""Reads captures as people take them, and gives back the PRISM frames as they were on the wire.

Tags, tunnels, cooked headers and the FCS are taken off, and a sender's short frames are padded.
`Capture.notes` counts each such artefact. Nothing is judged here: every frame with PRISM's
EtherType comes out, valid or not, for the strict codec.
"""

import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from prism.capture.container import SLACK, Container, Records
from prism.errors import InputError
from prism.exact.formats import Array
from prism.wire.batch import rows_at
from prism.wire.codes import ETHERNET_HEADER_BYTES, ETHERTYPE, SHORTEST_FRAME, Opcode
from prism.wire.layout import (
    CONTROL,
    CONTROL_DTYPE,
    HOLE,
    PROGRESS,
    PROGRESS_DTYPE,
    STREAM,
    STREAM_DTYPE,
)

UNKNOWN_MAC = bytes(6)  # the destination of a frame from a cooked capture
OTHER_TRAFFIC = "other traffic, skipped"
_ETHERNET, _COOKED, _COOKED_2 = 1, 113, 276
# For each link type: where the EtherType is, and where the header ends.
_LINKS = {_ETHERNET: (12, 14), _COOKED: (14, 16), _COOKED_2: (0, 20)}
_IP_LINKS = {0: 4, 108: 4, 101: 0, 228: 0, 229: 0}
_COOKED_SOURCE = {_COOKED: 6, _COOKED_2: 12}
_COOKED_DIRECTION, _OUTGOING = {_COOKED: 1, _COOKED_2: 10}, 4
_TAGS = (0x8100, 0x88A8, 0x9100)
_MOST_TAGS = 8
_IPV4, _IPV6, _UDP = 0x0800, 0x86DD, 17
_UDP_BYTES = _VXLAN_BYTES = 8
_FCS_BYTES = 4
_FCS_RESIDUE = 0x2144DF1C  # the CRC-32 of any frame together with its FCS


class Frame(NamedTuple):
    number: int  # as Wireshark counts, so the frames of one datagram share it
    time: float  # seconds since 1970
    data: bytes
    cut: bool  # the capture holds only the start of it


@dataclass(slots=True)
class Batch:
    """Frames as places in one buffer, which is readable for 64 bytes from any of them."""

    buffer: Array
    offsets: Array
    lengths: Array
    numbers: Array
    times: Array  # nanoseconds since 1970
    cut: Array
    origins: Array  # equal for frames that were captured at one place

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, chosen: Array | slice) -> Batch:
        columns = self.offsets, self.lengths, self.numbers, self.times, self.cut, self.origins
        return Batch(self.buffer, *(column[chosen] for column in columns))

    def __iter__(self) -> Iterator[Frame]:
        numbers, times = self.numbers.tolist(), (self.times / 1e9).tolist()
        return map(Frame, numbers, times, self.frames(), self.cut.tolist(), strict=True)

    def frames(self) -> list[bytes]:
        data = self.buffer.data
        places = zip(self.offsets.tolist(), (self.offsets + self.lengths).tolist(), strict=True)
        return [data[start:end].tobytes() for start, end in places]


class Capture:
    """A capture file, or standard input for "-". Iterating gives each `Frame`, in bounded memory.

    The attributes describe what has been read so far.
    """

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.name = "standard input" if str(path) == "-" else str(path)
        self.records = 0
        self.start_time = 0  # of the first record, in nanoseconds
        self.notes: Counter[str] = Counter()
        self.damage = ""  # why the file ended early, if it did

    def __iter__(self) -> Iterator[Frame]:
        for batch in self.batches():
            yield from batch

    def batches(self) -> Iterator[Batch]:
        self.records, self.notes = 0, Counter()
        try:
            opened = (
                nullcontext(sys.stdin.buffer) if str(self.path) == "-" else self.path.open("rb")
            )
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from None
        with opened as file:
            container = Container(file, self.name)  # type: ignore[arg-type]
            for records in container:
                if not self.records:
                    self.start_time = int(records.times[0])
                batch = self._unwrap(records)
                self.records += len(records.offsets)
                if len(batch):
                    yield batch
        if container.damage:
            self.damage = f"{container.damage}; the {self.records:,} records before it were read"

    def _note(self, artefact: str, where: Array) -> None:
        if count := int(np.count_nonzero(where)):
            self.notes[artefact] += count

    def _unwrap(self, records: Records) -> Batch:
        buffer, offsets, lengths, wire_lengths, times, link_types, fcs_bytes, _ = records
        origins = _origins(records)
        wire_ends = offsets + np.maximum(wire_lengths, lengths) - fcs_bytes
        ends = np.minimum(offsets + lengths, wire_ends)
        types, starts, tagged = _network_layer(records, ends)
        index = np.flatnonzero(types == ETHERTYPE)
        self._note("with VLAN tags", tagged[index])
        self._note("with an FCS", fcs_bytes[index])
        self._note("cooked, so with no destination MAC", link_types[index] != _ETHERNET)
        moved = index[tagged[index] | (link_types[index] != _ETHERNET)]
        payloads = starts[moved]
        found = [(index, starts[index] - ETHERNET_HEADER_BYTES, wire_ends[index], 0 * index)]
        if len(index) < len(offsets):
            tunnelled = list(_vxlan_frames(buffer, types, starts, ends))
            self._note("in VXLAN", np.concatenate([[], *(part[1] for part in tunnelled)]))
            if len(tunnelled) > 1:
                self._note("VXLAN datagrams with several frames", tunnelled[1][1])
            found += tunnelled
        index, starts, wire_ends, parts = map(np.concatenate, zip(*found, strict=True))
        if other := len(offsets) - np.count_nonzero(parts == 0):
            self.notes[OTHER_TRAFFIC] += int(other)
        ends = np.minimum(ends[index], wire_ends)
        numbers = index + self.records + 1
        cut, origins = ends < wire_ends, origins[index]
        batch = Batch(buffer, starts, ends - starts, numbers, times[index], cut, origins)
        declared = declared_lengths(buffer, starts)
        batch.cut &= batch.lengths < declared
        self._remove_fcs(batch, declared, np.where(np.isin(index, moved), offsets[index], starts))
        _restore_headers(buffer, offsets[moved], payloads, link_types[moved])
        self._pad(batch, declared)
        return batch[np.lexsort((parts, index))] if len(found) > 1 else batch

    def _remove_fcs(self, batch: Batch, declared: Array, wire_starts: Array) -> None:
        """Few files declare an FCS. Four bytes too many are one if they check, tags and all."""
        lengths, data = batch.lengths, batch.buffer.data
        usual, without = np.maximum(declared, SHORTEST_FRAME), lengths - _FCS_BYTES
        is_odd = (lengths != usual) | (wire_starts != batch.offsets)
        suspects = np.flatnonzero(is_odd & (declared <= without) & (without <= usual))
        ends = batch.offsets[suspects] + lengths[suspects]
        places = zip(wire_starts[suspects].tolist(), ends.tolist(), strict=True)
        checks = [zlib.crc32(data[start:end]) for start, end in places]
        has_fcs = np.array(checks, np.int64) == _FCS_RESIDUE
        self._note("with an FCS", has_fcs)
        lengths[suspects[has_fcs]] -= _FCS_BYTES

    def _pad(self, batch: Batch, declared: Array) -> None:
        """Adds the padding that a card would."""
        lengths = batch.lengths
        # A tag counts towards the 60 bytes, so taking it off leaves a frame short by 4.
        short = np.flatnonzero(
            (declared <= lengths) & (lengths < SHORTEST_FRAME) & (lengths % 4 == 0)
        )
        self._note("short, before padding", lengths[short])
        if len(short):
            padded = rows_at(batch.buffer, batch.offsets[short], SHORTEST_FRAME)
            padded[np.arange(SHORTEST_FRAME) >= lengths[short, None]] = 0
            batch.offsets[short] = len(batch.buffer) + SHORTEST_FRAME * np.arange(len(short))
            batch.buffer = np.concatenate([batch.buffer, padded.ravel(), np.zeros(SLACK, np.uint8)])
            lengths[short] = SHORTEST_FRAME


def declared_lengths(buffer: Array, offsets: Array) -> Array:
    """Where each frame's body ends, going by its header."""
    heads = rows_at(buffer, offsets, PROGRESS.size)
    control = heads[:, : CONTROL.size].view(CONTROL_DTYPE)[:, 0]
    stream = heads[:, : STREAM.size].view(STREAM_DTYPE)[:, 0]
    holes = heads.view(PROGRESS_DTYPE)[:, 0]["hole_count"].astype(np.int64)
    return np.select(
        [control["opcode"] == Opcode.CONTROL, control["opcode"] == Opcode.PROGRESS],
        [CONTROL.size + control["body_bytes"].astype(np.int64), PROGRESS.size + HOLE.size * holes],
        STREAM.size + stream["body_bytes"].astype(np.int64),
    )


def _shorts(buffer: Array, offsets: Array) -> Array:
    return rows_at(buffer, offsets, 2).view(">u2")[:, 0].astype(np.int64)


def _origins(records: Records) -> Array:
    """The interface in the file and, where a cooked header has them, the direction and device."""
    origins: Array = records.interfaces & 0xFFF
    for link, direction in _COOKED_DIRECTION.items():
        chosen = np.flatnonzero(records.link_types == link)
        at = records.offsets[chosen]
        origins[chosen] |= (records.buffer[at + direction] == _OUTGOING).astype(np.int64) << 12
        if link == _COOKED_2:
            origins[chosen] |= _shorts(records.buffer, at + 6) << 13
    return origins


def _network_layer(records: Records, ends: Array) -> tuple[Array, Array, Array]:
    """Each record's EtherType (0 if it has none), where its payload starts, and if it had tags."""
    buffer, offsets = records.buffer, records.offsets
    types, starts = np.zeros_like(offsets), offsets.copy()
    for link in set(records.link_types.tolist()):
        chosen = np.flatnonzero(records.link_types == link)
        if link in _LINKS:
            types[chosen] = _shorts(buffer, offsets[chosen] + _LINKS[link][0])
            starts[chosen] += _LINKS[link][1]
        elif link in _IP_LINKS:
            starts[chosen] += _IP_LINKS[link]
            types[chosen] = np.where(buffer[starts[chosen]] >> 4 == 6, _IPV6, _IPV4)
    plain_starts = starts.copy()
    for _ in range(_MOST_TAGS):
        chosen = np.flatnonzero(np.isin(types, _TAGS))
        if not len(chosen):
            break
        types[chosen] = _shorts(buffer, starts[chosen] + 2)
        starts[chosen] += 4
    types[starts > ends] = 0
    return types, starts, starts != plain_starts


def _restore_headers(buffer: Array, offsets: Array, starts: Array, link_types: Array) -> None:
    """Writes a plain Ethernet header just before each payload, over the tags or cooked header."""
    if not len(offsets):
        return
    headers = rows_at(buffer, offsets, ETHERNET_HEADER_BYTES)
    for link, source in _COOKED_SOURCE.items():
        chosen = link_types == link
        headers[chosen, :6] = 0
        headers[chosen, 6:12] = rows_at(buffer, offsets[chosen] + source, 6)
    headers[:, 12:] = divmod(ETHERTYPE, 256)
    buffer[starts[:, None] + np.arange(-ETHERNET_HEADER_BYTES, 0)] = headers


def _vxlan_frames(
    buffer: Array, types: Array, starts: Array, ends: Array
) -> Iterator[tuple[Array, Array, Array, Array]]:
    """The record, start, end and part of the datagrams' first frames, then of their second...

    Segmentation offload shows a capture many datagrams as one. Any UDP port will do.
    """
    index = np.flatnonzero(((types == _IPV4) | (types == _IPV6)) & (starts + 40 <= ends))
    ip = rows_at(buffer, starts[index], 10).astype(np.int64)
    is_v4 = types[index] == _IPV4
    later_fragment = is_v4 & ((ip[:, 6] & 0x1F | ip[:, 7]) != 0)
    udp = starts[index] + np.where(is_v4, 4 * (ip[:, 0] & 15), 40)
    wanted = (np.where(is_v4, ip[:, 9], ip[:, 6]) == _UDP) & ~later_fragment
    index, udp = index[wanted], udp[wanted]
    udp_lengths = _shorts(buffer, udp + 4)
    stops = np.where(udp_lengths, udp + udp_lengths, ends[index])
    at = udp + _UDP_BYTES

    def holds_frame(places: Array, limits: Array) -> Array:
        inside = places + _VXLAN_BYTES + ETHERNET_HEADER_BYTES <= limits
        places = np.where(inside, places, 0)
        is_prism = _shorts(buffer, places + _VXLAN_BYTES + 12) == ETHERTYPE
        return inside & is_prism & (buffer[places] & 0x08 != 0)  # type: ignore[no-any-return]

    more, part = holds_frame(at, np.minimum(stops, ends[index])), 0
    while more.any():
        index, first, stops = index[more], at[more] + _VXLAN_BYTES, stops[more]
        at = first + np.maximum(declared_lengths(buffer, first), SHORTEST_FRAME)
        more = holds_frame(at, np.minimum(stops, ends[index]))
        yield index, first, np.where(more, at, stops), np.full(len(index), part)
        part += 1
