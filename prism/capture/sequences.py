"""Finds the frames of a batch that follow one another on a stream, and can be taken together."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from prism.capture.reader import Batch
from prism.exact.formats import Array
from prism.wire.batch import find_trains, rows_at
from prism.wire.codes import Opcode
from prism.wire.convoy import carry_values, stream_headers
from prism.wire.layout import PROGRESS, PROGRESS_DTYPE, STREAM
from prism.wire.train import Train

_MANY_FRAMES = 6  # fewer than this are cheaper one by one
_CHANGING = ("packet_id", "first_element", "element_count", "group_count", "flags", "body_bytes")


def sequences_in(batch: Batch) -> Iterator[tuple[Array, Train | None]]:
    """The indices of each sequence's frames, and the train that they make, if they do.

    If the header of a sequence's first frame is valid, so are the others.
    """
    streams = list(_stream_sequences(batch, np.arange(len(batch))))
    if streams:
        rest = np.sort(np.concatenate(streams))
        simple = rest[stream_headers(batch.buffer, batch.offsets[rest])["group_count"] == 1]
        some, in_trains = batch[simple], np.zeros(len(batch), bool)
        for at, parcel in find_trains(batch.buffer, some.offsets, some.lengths, some.origins):
            if isinstance(parcel, Train) and len(at) >= _MANY_FRAMES:
                in_trains[simple[at]] = True
                yield simple[at], parcel
        streams = list(_stream_sequences(batch, rest[~in_trains[rest]]))
    for members in chain(streams, _progress_sequences(batch)):
        yield members, None


def progress_headers(buffer: Array, offsets: Array) -> Array:
    return rows_at(buffer, offsets, PROGRESS.size).view(PROGRESS_DTYPE)[:, 0]


def _stream_sequences(batch: Batch, members: Array) -> Iterator[Array]:
    """DATA or RESULT from one origin, each frame with the next packet ID and the next elements."""
    headers = stream_headers(batch.buffer, batch.offsets[members])
    chosen = carry_values(headers, batch.lengths[members])
    members, headers = members[chosen], headers[chosen]
    ids, firsts, counts, flags = (
        headers[name].astype(np.int64)
        for name in ("packet_id", "first_element", "element_count", "flags")
    )
    for name in _CHANGING:
        headers[name] = 0
    headers["packet_id"] = batch.origins[members]
    before, after, follows = _neighbours(headers.view(f"S{STREAM.size}"))
    follows &= (ids[after] == ids[before] + 1) & (flags[before] == 0)
    follows &= firsts[after] == firsts[before] + counts[before]
    return _stretches(members[before], members[after], follows)


def _progress_sequences(batch: Batch) -> Iterator[Array]:
    """PROGRESS frames that differ only in fields that no validity rule looks at."""
    members = np.flatnonzero(batch.lengths == PROGRESS.size)
    headers = progress_headers(batch.buffer, batch.offsets[members])
    chosen = headers["opcode"] == int(Opcode.PROGRESS)
    members, headers = members[chosen], headers[chosen]
    watermarks = headers["cumulative_element"].astype(np.int64)
    for name in ("packet_id", "cumulative_element", "credit_intervals", "credit_bytes"):
        headers[name] = 0
    before, after, follows = _neighbours(headers.view(f"S{PROGRESS.size}"))
    follows &= watermarks[after] >= watermarks[before]  # else it may be another run of the key
    return _stretches(members[before], members[after], follows)


def _neighbours(shapes: Array) -> tuple[Array, Array, Array]:
    """Pairs of indices in which each shape is followed by its next occurrence, and which are so."""
    order = shapes.argsort(kind="stable")
    shapes = shapes[order]
    return order[:-1], order[1:], shapes[:-1] == shapes[1:]


def _stretches(before: Array, after: Array, follows: Array) -> Iterator[Array]:
    edges = np.flatnonzero(np.diff(follows, prepend=False, append=False)).reshape(-1, 2)
    for start, stop in edges[edges[:, 1] - edges[:, 0] >= _MANY_FRAMES - 1].tolist():
        yield np.append(before[start], after[start:stop])
