"""A Kulisch group's width is not in its frame. Without the STAGE, it is inferred here."""

from contextlib import suppress

from prism.errors import FrameError
from prism.exact.formats import DTYPES, Format, value_bytes
from prism.wire.frames import LARGEST_MTU, read_train, read_values
from prism.wire.layout import GROUP, STREAM

_WIDTHS = (*range(280, 4097, 8), *range(272, 0, -8))  # the widest of each size, likeliest first


def likely_width(frame: bytes, usual: int = _WIDTHS[0]) -> int:
    """A width under which DATA or RESULT is valid or, failing that, fills its body."""
    room, fitting = _room_for_an_element(frame), None
    for bits in (usual, *_WIDTHS) if room else ():
        if value_bytes(Format.KULISCH, bits) <= room:
            with suppress(FrameError):
                cargo = read_train(frame, LARGEST_MTU, bits).cargo
                fitting = fitting or bits
                read_values(cargo, bits)
                return bits
    return fitting or usual


def _room_for_an_element(frame: bytes) -> int:
    """The most bytes that each value of the first Kulisch group can have; 0 if there is none."""
    at = STREAM.size + GROUP.size
    while at < len(frame):
        format, _, count = GROUP.unpack_from(frame, at - GROUP.size)
        if format not in DTYPES:
            return (len(frame) - at) // count if format == Format.KULISCH and count else 0
        at += GROUP.size + (count * DTYPES[format].itemsize + 3 & ~3)
    return 0
