"""Which format each value takes under AUTO. `masks` come from `holders`, one for each value."""

from itertools import groupby

import numpy as np

from prism.exact.formats import DTYPES, Array, Format
from prism.exact.rounding import narrowest
from prism.wire.layout import GROUP

TILE = 8952  # values that are judged together: whole frames of any native format at MTU 9000
WORTH_MIXING = 0.9  # mixed groups are slower at both ends, so they must save this much
_CELL = 32  # neighbours within a cell share a native format
_NARROWEST = np.array([narrowest(mask) for mask in range(16)], np.uint8)
_NATIVE_BYTES = np.array(
    [DTYPES[format].itemsize if format in DTYPES else 0 for format in _NARROWEST]
)


def plain_formats(masks: Array) -> list[int]:
    """For each tile, the native format that it takes as a whole; 0 if groups might do better."""
    tiles = np.arange(0, len(masks), TILE)
    starts = (tiles[:, None] + np.arange(0, TILE, _CELL)).reshape(-1)
    starts = starts[starts < len(masks)]
    cells, firsts = np.bitwise_and.reduceat(masks, starts), starts.searchsorted(tiles)
    common = np.bitwise_and.reduceat(cells, firsts)
    least = np.add.reduceat(_NATIVE_BYTES[cells] * np.diff(starts, append=len(masks)), firsts)
    plain = _NATIVE_BYTES[common] * np.diff(tiles, append=len(masks))
    return list((_NARROWEST[common] * ((common > 0) & (least > WORTH_MIXING * plain))).tolist())


def choose_groups(masks: Array) -> tuple[list[int], list[int]]:
    """Formats and lengths. A Kulisch element costs more than two descriptors, so only values
    that need it get it; native neighbours take the narrowest format that holds them all."""
    boundary = np.diff(masks == 0, prepend=True)
    boundary[::_CELL] = True
    starts = np.flatnonzero(boundary)
    formats = _NARROWEST[np.bitwise_and.reduceat(masks, starts)]
    changes = np.flatnonzero(np.diff(formats, prepend=0))
    return formats[changes].tolist(), np.diff(starts[changes], append=len(masks)).tolist()


def hardware_groups(masks: Array, tile: int) -> tuple[list[int], list[int]]:
    """Each value takes the narrowest format, unless its tile is smaller as one FP32 group.
    Only whole tiles of one format are joined."""
    formats: list[int] = []
    counts: list[int] = []
    joinable = None
    for start in range(0, len(masks), tile):
        lanes = _NARROWEST[masks[start : start + tile]].tolist()
        groups = [(format, len(list(run))) for format, run in groupby(lanes)]
        if Format.KULISCH not in lanes:
            size = sum(GROUP.size + (count * DTYPES[f].itemsize + 3 & ~3) for f, count in groups)
            if size > GROUP.size + 4 * len(lanes):
                groups = [(Format.FP32, len(lanes))]
        whole = groups[0][0] if len(groups) == 1 else None
        if whole is not None and whole == joinable:
            counts[-1] += len(lanes)
        else:
            formats += [format for format, _ in groups]
            counts += [count for _, count in groups]
        joinable = whole
    return formats, counts
