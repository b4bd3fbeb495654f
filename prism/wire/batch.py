"""Finds the trains in a batch of received frames, with no Python statement run per frame."""

from collections.abc import Iterator

import numpy as np

from prism.errors import FrameError
from prism.exact.formats import DTYPES, Array
from prism.wire.codes import Opcode
from prism.wire.frames import join_train
from prism.wire.layout import GROUP, STREAM, STREAM_DTYPE
from prism.wire.train import VALUES_OFFSET, Parcel

_FEW_FRAMES = 4  # fewer than this are cheaper one by one
_WORDS = 8
# Odd multipliers that hash a header. A collision only makes trains shorter.
_MIX = np.arange(1, 2 * _WORDS, 2, dtype=np.uint64) * np.uint64(0x9E37_79B9_7F4A_7C15)


def windows(buffer: Array, width: int) -> Array:
    """A view whose item i is the `width` bytes from offset i."""
    return np.ndarray(len(buffer) - width + 1, f"V{width}", buffer.data, strides=(1,))


def rows_at(buffer: Array, offsets: Array, width: int) -> Array:
    """A copy of `width` bytes from each offset, one row each."""
    return windows(buffer, width)[offsets].view(np.uint8).reshape(len(offsets), width)


def find_trains(
    buffer: Array, offsets: Array, lengths: Array, origins: Array
) -> list[tuple[Array, Parcel]]:
    """All the frames, as parcels that own their bytes, each with the indices of its frames.

    Frames join a train only if they came from one origin (any integer), and streams may be
    interleaved. Parcels are in the order of their first frames. Nothing is judged here: a frame
    that is unusual in any way stays single, for the strict readers.
    """
    single = np.ones(len(offsets), bool)
    parcels: list[tuple[Array, Parcel]] = []
    for members in _runs(buffer, offsets, lengths, origins):
        train = _train(buffer, offsets[members], int(lengths[members[0]]))
        if train:
            parcels.append((members, train))
            single[members] = False
    alone = np.flatnonzero(single)
    data = buffer.data
    places = zip(alone[:, None], offsets[alone].tolist(), lengths[alone].tolist(), strict=True)
    parcels += [(index, bytes(data[start : start + length])) for index, start, length in places]
    parcels.sort(key=lambda parcel: parcel[0][0])
    return parcels


def _runs(buffer: Array, offsets: Array, lengths: Array, origins: Array) -> Iterator[Array]:
    """Indices of frames whose headers are equal but for a step in packet ID and first element."""
    candidates = np.flatnonzero(lengths >= 8 * _WORDS)
    if len(candidates) < _FEW_FRAMES:
        return
    heads = rows_at(buffer, offsets[candidates], 8 * _WORDS)
    headers = heads[:, : STREAM.size].view(STREAM_DTYPE)[:, 0]
    packet_ids = headers["packet_id"].astype(np.int64)
    firsts = headers["first_element"].astype(np.int64)
    ends = firsts + headers["element_count"]
    plain = (headers["opcode"] == Opcode.DATA) | (headers["opcode"] == Opcode.RESULT)
    plain &= (headers["flags"] == 0) & (lengths[candidates] - STREAM.size == headers["body_bytes"])
    headers["packet_id"] = origins[candidates]
    headers["first_element"] = lengths[candidates]
    heads[:, VALUES_OFFSET:] = 0
    words = heads.view(np.uint64)
    order = (words @ _MIX).argsort(kind="stable")
    before, after = order[:-1], order[1:]
    follows = plain[after] & (packet_ids[after] == packet_ids[before] + 1)
    follows &= (firsts[after] == ends[before]) & (words[after] == words[before]).all(axis=1)
    edges = np.flatnonzero(np.diff(follows, prepend=False, append=False)).tolist()
    members = candidates[order]
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        yield members[start : stop + 1]


def _train(buffer: Array, offsets: Array, length: int) -> Parcel | None:
    head = buffer[offsets[0] : offsets[0] + VALUES_OFFSET].tobytes()
    format, _, per_frame = GROUP.unpack_from(head, STREAM.size)
    room = length - VALUES_OFFSET
    if format in DTYPES:
        used = per_frame * DTYPES[format].itemsize
    else:
        # The padding is under 4 bytes, so with 4 values or more the length gives their size.
        used = room // per_frame * per_frame if per_frame >= 4 else 0
    if not 0 < used <= room:
        return None
    if used < room and rows_at(buffer, offsets + (VALUES_OFFSET + used), room - used).any():
        return None
    payload = rows_at(buffer, offsets + VALUES_OFFSET, used).reshape(-1)
    try:
        return join_train(head, per_frame * len(offsets), False, payload)
    except FrameError:
        return None
