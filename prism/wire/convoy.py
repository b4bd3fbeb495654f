"""Reads many DATA or RESULT frames at once, whatever their groups.

It only tells that all of them are valid. If it cannot, the strict codec names the frame and rule.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from prism.errors import FrameError
from prism.exact.compact import interleave
from prism.exact.formats import Array, value_bytes, value_sizes
from prism.exact.kulisch import Values
from prism.wire.batch import rows_at
from prism.wire.codes import ANY_FORMAT, FORMAT_MASKS, VERSION, Opcode, StreamFlag
from prism.wire.frames import (
    LARGEST_MTU,
    STREAM_OFFSETS,
    check_mtu,
    read_prefix,
    read_stream_header,
    read_values,
)
from prism.wire.layout import GROUP, GROUP_DTYPE, STREAM, STREAM_DTYPE
from prism.wire.train import MIXED, Cargo, Parcel, Train

CONVOY_BYTES = 1 << 18  # enough to hide the cost of NumPy's calls, and little enough for the cache
_OPCODE_AT, _GROUPS_AT = STREAM_OFFSETS["opcode"], STREAM_OFFSETS["group_count"]
_OPCODES = int(Opcode.DATA), int(Opcode.RESULT)
_WORD = GROUP.size  # every group starts at a multiple of this


def stream_headers(buffer: Array, offsets: Array) -> Array:
    return rows_at(buffer, offsets, STREAM.size).view(STREAM_DTYPE)[:, 0]


def carry_values(headers: Array, lengths: Array) -> Array:
    """Which frames have the valid header of DATA or RESULT with values."""
    counts, opcodes = headers["element_count"].astype(np.int64), headers["opcode"]
    valid: Array = (opcodes == int(Opcode.DATA)) | (opcodes == int(Opcode.RESULT))
    valid &= (headers["version"] == VERSION) & (headers["reserved"] == 0)
    valid &= (headers["flags"] <= int(StreamFlag.LAST)) & (headers["group_count"] > 0)
    valid &= (counts > 0) & (counts + headers["first_element"] <= 2**32)
    valid &= (lengths - STREAM.size == headers["body_bytes"]) & (lengths % _WORD == 0)
    return valid & (lengths > STREAM.size)


class Convoy:
    """`formats` and `counts` have an entry for each group, and `first_groups` for each frame."""

    def __init__(self, frames: Sequence[bytes], mtu: int, kulisch_bits: int) -> None:
        self._bits, sizes = kulisch_bits, value_sizes(kulisch_bits)
        self._buffer = buffer = np.frombuffer(b"".join(frames), np.uint8)
        lengths = np.fromiter(map(len, frames), np.int64, len(frames))
        _require(lengths > STREAM.size)
        check_mtu(int(lengths.max()), mtu)
        ends = lengths.cumsum()
        self.headers = headers = stream_headers(buffer, ends - lengths)
        _require(carry_values(headers, lengths))
        groups = headers["group_count"].astype(np.int64)
        self.first_groups = groups.cumsum() - groups
        words = buffer.view(GROUP_DTYPE)
        places = _group_places(words, (ends - lengths + STREAM.size) // _WORD, groups, sizes)
        found = words.take(places)
        self.formats, self.counts = found["format"], found["elements"].astype(np.int64)
        self._starts = _WORD * (places + 1)
        self.value_bytes = self.counts * sizes.take(self.formats)
        padding = -self.value_bytes % _WORD
        stops = self._starts + self.value_bytes + padding
        _require((self.value_bytes > 0) & (found["flags"] == 0) & (stops <= len(buffer)))
        _require(stops[self.first_groups + groups - 1] == ends)
        _require(np.add.reduceat(self.counts, self.first_groups) == headers["element_count"])
        _require(buffer.view("<u4").take(stops // _WORD - 1) >> 8 * (_WORD - padding) == 0)

    def payload(self, format: int, counts: Array) -> Array:
        """The bytes of the first `counts` values of each group, for the groups of one format."""
        chosen, size = self.formats == format, value_bytes(format, self._bits)
        counts = counts[chosen]
        offsets = np.repeat(self._starts[chosen] - size * (counts.cumsum() - counts), counts)
        offsets += np.arange(0, size * len(offsets), size)
        return rows_at(self._buffer, offsets, size).reshape(-1)

    def values_in(self, format: int, accepted: int = ANY_FORMAT) -> Values:
        payload = self.payload(format, self.counts)
        count = len(payload) // value_bytes(format, self._bits)
        return read_values(Cargo(0, count, count, False, format, payload), self._bits, accepted)

    def values(self, accepted: int) -> Values:
        """Those of all the frames, whose formats must be in the `accepted` mask."""
        formats = sorted(set(self.formats.tobytes()))
        pieces = {format: self.values_in(format, accepted) for format in formats}
        return interleave(pieces, np.repeat(self.formats, self.counts))


def is_mixed(frame: bytes) -> bool:
    """Whether it looks like DATA or RESULT with several groups."""
    return len(frame) > STREAM.size and frame[_GROUPS_AT] > 1 and frame[_OPCODE_AT] in _OPCODES


def read_together(frames: Sequence[bytes], kulisch_bits: int) -> Iterator[Parcel]:
    """Mixed frames as trains with known values. Those near an invalid one stay as they are."""
    step = max(1, CONVOY_BYTES // max(map(len, frames)))
    for start in range(0, len(frames), step):
        some = frames[start : start + step]
        try:
            yield from _as_trains(some, kulisch_bits)
        except FrameError:
            yield from some


def _as_trains(frames: Sequence[bytes], kulisch_bits: int) -> list[Train]:
    convoy = Convoy(frames, LARGEST_MTU, kulisch_bits)
    values, lane = convoy.values(ANY_FORMAT), 0
    formats = sum(FORMAT_MASKS[format] for format in set(convoy.formats.tobytes()))
    trains = []
    for frame in frames:
        read_prefix(frame)
        route, header = read_stream_header(frame)
        count, body = header.element_count, np.frombuffer(frame, np.uint8, offset=STREAM.size)
        place = header.first_element, count, count, bool(header.flags)
        cargo = Cargo(*place, MIXED, body, header.group_count)
        cargo.known = kulisch_bits, formats, values[lane : lane + count]
        trains.append(Train(route, header.packet_id, cargo))
        lane += count
    return trains


def _require(conditions: Array) -> None:
    if not conditions.all():
        raise FrameError("V18", "not all the frames hold well-formed groups")


def _group_places(words: Array, firsts: Array, groups: Array, sizes: Array) -> Array:
    """The word at which each group starts: every frame's first, then every frame's second..."""
    most = int(groups.max())
    if most == 1:
        return firsts
    # Were each word a descriptor, this is where the next would be.
    following = sizes.take(words["format"]) * words["elements"] + (2 * _WORD - 1) >> 2
    following += np.arange(len(words), dtype=np.int32)
    places = np.empty((most, len(firsts)), np.int32)
    places[0] = firsts
    for before, after in pairwise(places):
        following.take(before, out=after, mode="clip")
    found = places.T[np.arange(most) < groups[:, None]].astype(np.int64)
    _require(found < len(words))
    return found
