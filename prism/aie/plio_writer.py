"""Writes the files of AMD's simulators: PLIO text and CSV, one beat a line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from prism.aie.samples import Array, Traffic, beat_layout
from prism.errors import InputError
from prism.exact.environment import DefaultEnvironment
from prism.files import replacing

_BEATS_A_BLOCK = 1 << 13


def write_plio(
    path: str | Path,
    traffic: Traffic,
    dtype: DTypeLike = np.int32,
    bits: int = 32,
    *,
    packets: bool = False,
    mhz: float | None = None,
) -> None:
    """Writes CSV if the name ends in `.csv`, and otherwise text. `packets`: unsigned headers."""
    as_csv = Path(path).suffix.lower() == ".csv"
    with replacing(Path(path)) as scratch, scratch.open("w") as file:
        file.writelines(format_plio(traffic, dtype, bits, as_csv=as_csv, packets=packets, mhz=mhz))


def format_plio(
    traffic: Traffic, dtype: DTypeLike, bits: int, *, as_csv: bool, packets: bool, mhz: float | None
) -> Iterator[str]:
    """A file, in blocks of lines. With `mhz`, beat n is stamped with n periods of that clock."""
    scalar, width = beat_layout(dtype, bits)
    # A run is the values up to a TLAST, or those after the final one. Each starts a new beat.
    bounds, spare = np.divmod(4 * np.array([0, *traffic.ends, len(traffic.words)]), scalar.itemsize)
    if spare.any():
        raise InputError(f"a packet, or the data, ends in the middle of a {scalar} value")
    first_beats = np.append(0, np.cumsum(-(-np.diff(bounds) // width)))
    templates = _templates(scalar, width, as_csv, stamped=bool(mhz))
    if as_csv:
        yield f"CMD, {'D, ' * width}TLAST, TKEEP{', TIME_NS' if mhz else ''}\n"
    for first in range(0, first_beats[-1], _BEATS_A_BLOCK):
        beats = np.arange(first, min(first + _BEATS_A_BLOCK, first_beats[-1]))
        runs = np.searchsorted(first_beats, beats, side="right") - 1
        starts = bounds[runs] + (beats - first_beats[runs]) * width
        stops = np.minimum(starts + width, bounds[runs + 1])
        last = (stops == bounds[runs + 1]) & (runs < len(traffic.ends))
        lines = templates[last.astype(int), stops - starts]
        if mhz:
            times = _times(beats, mhz, as_csv)
            lines = lines + times if as_csv else times + lines
        values = traffic.words.view(scalar)[starts[0] : stops[-1]]
        if packets and scalar == np.int32:  # A header reads best unsigned.
            values = values.astype(np.int64)
            values[starts[starts == bounds[runs]] - starts[0]] &= 0xFFFF_FFFF
        with DefaultEnvironment():
            text = "".join(lines.tolist()) % tuple(values.tolist())
        yield text


def _templates(scalar: np.dtype[Any], width: int, as_csv: bool, stamped: bool) -> Array:
    """The format of a beat, by its TLAST and its number of values."""
    value = "%.9e" if scalar.kind == "f" else "%d"
    templates = np.empty((2, width + 1), object)
    for last, count in np.ndindex(templates.shape):
        if as_csv:
            keep = "-1" if count == width else f"0x{(1 << count * scalar.itemsize) - 1:X}"
            cells = ["DATA:1", *[value] * count, *[""] * (width - count), str(last), keep]
            templates[last, count] = ", ".join(cells) + (", " if stamped else "\n")
        else:
            templates[last, count] = "TLAST\n" * last + f"{value} " * count + "\n"
    return templates


def _times(beats: Array, mhz: float, as_csv: bool) -> Array:
    picoseconds = np.rint(beats * 1e6 / mhz).astype(np.int64).tolist()
    if as_csv:
        return np.array([f"{ps / 1000:.15g}\n" for ps in picoseconds], object)
    return np.array(
        [f"T {ps} ps\n" if ps % 1000 else f"T {ps // 1000} ns\n" for ps in picoseconds], object
    )
