"""Which format each value takes under AUTO. `masks` come from `holders`, one for each value."""

from bisect import bisect_right
from itertools import groupby
from typing import Any

import numpy as np

from prism.exact.formats import BASE_BITS, DTYPES, Array, Format, value_sizes
from prism.exact.rounding import narrowest
from prism.wire.codes import MOST_GROUPS
from prism.wire.layout import GROUP, GROUP_DTYPE

TILE = 8952  # values that are judged together: whole frames of any native format at MTU 9000
WORTH_MIXING = 0.9  # mixed groups are slower at both ends, so they must save this much
_CELL = 32  # neighbours within a cell share a native format
_NARROWEST = np.array([narrowest(mask) for mask in range(16)], np.uint8)
_NARROWEST_BYTES = value_sizes(BASE_BITS)[_NARROWEST]


class Groups:
    """Runs of values of one format. `sizes` come from `value_sizes`."""

    def __init__(self, formats: Array, starts: Array) -> None:
        """`starts` has one more entry, for the end."""
        self.formats, self.starts, self.counts = formats, starts, np.diff(starts)

    def lengths(self, sizes: Array) -> Array:
        """The bytes of each, with its descriptor and padding."""
        return np.asarray(_group_bytes(self.counts, sizes[self.formats]))

    def in_frames(self, sizes: Array, capacity: int) -> tuple[Groups, Array]:
        """Fills frames greedily. Gives the groups as cut, and each frame's first, then the end."""
        starts, size = self.starts.tolist(), sizes[self.formats].tolist()
        ends = self.lengths(sizes).cumsum().tolist()
        cuts, lane, group = [0], 0, 0
        while group < len(ends):
            room = capacity - _group_bytes(starts[group + 1] - lane, size[group])
            if room < 0:
                room = capacity
            else:
                limit, most = ends[group] + room, group + MOST_GROUPS
                group = min(bisect_right(ends, limit), most)
                lane, room = starts[group], (limit - ends[group - 1]) * (group < most)
            if group < len(ends):
                lane += max(0, room - GROUP.size) // size[group]
            cuts.append(lane)
        is_edge = np.zeros(starts[-1] + 1, bool)
        is_edge[self.starts] = is_edge[cuts] = True
        edges = np.flatnonzero(is_edge)
        formats = self.formats[self.starts.searchsorted(edges[:-1], "right") - 1]
        return Groups(formats, edges), edges.searchsorted(cuts)

    def blank_bodies(self, sizes: Array) -> tuple[Array, Array, Array]:
        """The bytes, with zeros for values; each group's offset, then the end; each value's."""
        offsets = np.concatenate(([0], self.lengths(sizes).cumsum()))
        bodies, size = np.zeros(offsets[-1], np.uint8), sizes[self.formats]
        descriptors, words = bodies.view(GROUP_DTYPE), offsets[:-1] // GROUP.size
        descriptors["format"][words], descriptors["elements"][words] = self.formats, self.counts
        places = np.repeat(offsets[:-1] + GROUP.size - size * self.starts[:-1], self.counts)
        return bodies, offsets, places + np.repeat(size, self.counts) * np.arange(len(places))


def _group_bytes(count: Any, size: Any) -> Any:
    return GROUP.size + (count * size + 3 & ~3)


def plain_formats(masks: Array) -> list[int]:
    """For each tile, the native format that it takes as a whole; 0 if groups might do better."""
    tiles = np.arange(0, len(masks), TILE)
    starts = (tiles[:, None] + np.arange(0, TILE, _CELL)).reshape(-1)
    starts = starts[starts < len(masks)]
    cells, firsts = np.bitwise_and.reduceat(masks, starts), starts.searchsorted(tiles)
    common = np.bitwise_and.reduceat(cells, firsts)
    least = np.add.reduceat(_NARROWEST_BYTES[cells] * np.diff(starts, append=len(masks)), firsts)
    plain = _NARROWEST_BYTES[common] * np.diff(tiles, append=len(masks))
    return list((_NARROWEST[common] * ((common > 0) & (least > WORTH_MIXING * plain))).tolist())


def choose_groups(masks: Array) -> Groups:
    """A Kulisch element costs more than two descriptors, so only values that need it get it.
    Native neighbours take the narrowest format that holds them all."""
    boundary = np.diff(masks == 0, prepend=True)
    boundary[::_CELL] = True
    starts = np.flatnonzero(boundary)
    formats = _NARROWEST[np.bitwise_and.reduceat(masks, starts)]
    changes = np.flatnonzero(np.diff(formats, prepend=0))
    return Groups(formats[changes], np.append(starts[changes], len(masks)))


def hardware_groups(masks: Array, tile: int) -> Groups:
    """Each value takes the narrowest format, unless its tile is smaller as one FP32 group.
    Only whole tiles of one format are joined."""
    formats: list[int] = []
    counts: list[int] = []
    joinable = None
    for start in range(0, len(masks), tile):
        lanes = _NARROWEST[masks[start : start + tile]].tolist()
        groups = [(format, len(list(run))) for format, run in groupby(lanes)]
        if Format.KULISCH not in lanes:
            size = sum(_group_bytes(count, DTYPES[f].itemsize) for f, count in groups)
            if size > GROUP.size + 4 * len(lanes):
                groups = [(Format.FP32, len(lanes))]
        whole = groups[0][0] if len(groups) == 1 else None
        if whole is not None and whole == joinable:
            counts[-1] += len(lanes)
        else:
            formats += [format for format, _ in groups]
            counts += [count for _, count in groups]
        joinable = whole
    return Groups(np.array(formats, np.uint8), np.cumsum([0, *counts]))
