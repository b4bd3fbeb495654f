"""Writes classic pcap files of Ethernet frames, with microsecond times."""

import struct
from collections.abc import Iterable, Iterator

from prism.wire.train import Parcel, frames_of

_LINKTYPE_ETHERNET = 1
FILE_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 262144, _LINKTYPE_ETHERNET)
_RECORD = struct.Struct("<IIII")


def records(parcels: Iterable[Parcel], time: float) -> bytes:
    """The records that follow `FILE_HEADER`, for frames seen at one time."""
    seconds, microseconds = divmod(round(time * 1e6), 1_000_000)
    return b"".join(
        _RECORD.pack(seconds, microseconds, len(frame), len(frame)) + frame
        for parcel in parcels
        for frame in frames_of(parcel)
    )


def split(records: bytes) -> Iterator[bytes]:
    """What `records` joined, one record at a time."""
    start = 0
    while start < len(records):
        end = start + _RECORD.size + _RECORD.unpack_from(records, start)[2]
        yield records[start:end]
        start = end
