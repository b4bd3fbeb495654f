"""The files of AMD's simulators: PLIO text and CSV, one beat a line."""

import csv
import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from prism.aie.samples import MAX_TRAFFIC_WORDS, WORD, Array, Traffic, sample_type
from prism.errors import InputError
from prism.files import read_text, replacing

MAX_FILE_BYTES = 1 << 28
_TIME = re.compile(r"T\s+\d+(\.\d*)?\s*[pnum]s", re.I)
_COMMAND = re.compile(r"(DATA|STALL|COMMENT)\s*(?::\s*(\d{1,18}))?", re.A)
_CSV_HEADER = re.compile(r'^(?:.*[,;\t])?[ "]{0,80}CMD[ "]*(?:[,;\t].*)?$', re.I | re.M)


def _scalar_type(dtype: DTypeLike) -> np.dtype[Any]:
    """The type of one value in a file. A complex sample is two values."""
    base = sample_type(dtype).base
    return np.dtype(np.float32) if base.kind == "c" else base


def _values_per_beat(scalar: np.dtype[Any], bits: int) -> int:
    if bits not in (32, 64, 128) or bits < 8 * scalar.itemsize:
        raise InputError(f"a {bits}-bit PLIO cannot carry {scalar}; choose a wider one, up to 128")
    return bits // (8 * scalar.itemsize)


class _Beats:
    """Gathers the beats of a file, and converts all their values at the end."""

    def __init__(self, path: Path, scalar: np.dtype[Any], bits: int) -> None:
        self.path, self.scalar, self.bits = path, scalar, bits
        self.width = _values_per_beat(scalar, bits)
        self.values: list[str] = []
        self.lines: list[int] = []  # Of each value.
        self.ends: list[int] = []

    def fault(self, line: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {message}")

    def add(
        self, line: int, values: list[str], last: bool, may_be_short: bool, repeats: int = 1
    ) -> None:
        count, size = len(values), self.scalar.itemsize
        if count != self.width and not (may_be_short and 0 < count < self.width):
            raise self.fault(
                line,
                f"a beat of a {self.bits}-bit PLIO has {self.width} {self.scalar} "
                f"value{'s' * (self.width > 1)}, not {count}; change the file or the PLIO's width",
            )
        if count * size % 4:
            raise self.fault(line, f"{count} {self.scalar} values are not whole 32-bit words")
        start = len(self.values) * size // 4
        words = count * size // 4
        if start + repeats * words > MAX_TRAFFIC_WORDS:
            raise self.fault(line, f"the data passes the limit of {MAX_TRAFFIC_WORDS:,} words")
        self.values += values * repeats
        self.lines += [line] * (count * repeats)
        if last:
            self.ends += range(start + words, start + repeats * words + 1, words)

    def traffic(self) -> Traffic:
        values = self._floats() if self.scalar.kind == "f" else self._integers()
        return Traffic(values.view(WORD), tuple(self.ends))

    def _parsed(self, parse: Any, kind: str) -> list[Any]:
        numbers = []
        try:
            for value in self.values:
                numbers.append(parse(value))
        except ValueError:
            raise self._bad_value(len(numbers), f"is not {kind}") from None
        return numbers

    def _bad_value(self, index: int, message: str) -> InputError:
        return self.fault(self.lines[index], f"{self.values[index][:40]!r} {message}")

    def _floats(self) -> Array:
        wide = np.array(self._parsed(float, "a number"), np.float64)
        with np.errstate(over="ignore"):
            narrow = wide.astype(np.float32)
        for index in np.flatnonzero(np.isinf(narrow)).tolist():
            if "inf" not in self.values[index].lower():
                raise self._bad_value(index, "is too large for float32")
        return narrow

    def _integers(self) -> Array:
        hint = f"an integer, as {self.scalar} data must be (packets hold floats as bit patterns)"
        numbers = self._parsed(_integer, hint)
        limits = np.iinfo(self.scalar)
        # AMD's files mix unsigned headers with signed data.
        low, high = (-(2**31), 2**32 - 1) if limits.bits == 32 else (limits.min, limits.max)
        if numbers and not low <= min(numbers) <= max(numbers) <= high:
            index = next(n for n, number in enumerate(numbers) if not low <= number <= high)
            raise self._bad_value(index, f"does not fit {self.scalar}")
        if limits.bits == 32:
            return np.array(numbers, np.int64).astype(WORD)
        return np.array(numbers, self.scalar)


def _integer(text: str) -> int:
    return int(text, 16 if "x" in text or "X" in text else 10)


def read_plio(path: str | Path, dtype: DTypeLike = np.int32, bits: int = 32) -> Traffic:
    """The words of a text or CSV file. Times and stalls are read, and then dropped."""
    beats = _Beats(Path(path), _scalar_type(dtype), bits)
    text = read_text(beats.path, MAX_FILE_BYTES)
    if header := _CSV_HEADER.search(text, 0, 1 << 16):
        first_line = text.count("\n", 0, header.start()) + 1
        delimiter = next((mark for mark in ",;" if mark in header[0]), "\t")
        _read_csv(beats, text[header.start() :].rstrip().split("\n"), first_line, delimiter)
    elif beats.path.suffix.lower() == ".csv":
        raise InputError(f"{path} has no header row; start it with `CMD, D, TLAST, TKEEP`")
    else:
        _read_lines(beats, text.rstrip().split("\n"))
    return beats.traffic()


def _read_lines(beats: _Beats, lines: list[str]) -> None:
    last = False
    for number, line in enumerate(lines, 1):
        values = line.split()
        if not values:
            continue
        if values[0][0] not in "Tt":
            beats.add(number, values, last, last or number == len(lines))
            last = False
        elif len(values) == 1 and values[0].upper() == "TLAST" and not last:
            last = True
        elif not _TIME.fullmatch(line.strip()):
            raise beats.fault(
                number, f"expected values, a time or one TLAST, not {line.strip()[:40]!r}"
            )
    if last:
        raise beats.fault(len(lines), "TLAST marks the next line, and there is none; move it up")


def _rows(
    beats: _Beats, lines: list[str], first_line: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    # A quote in a comment must not swallow the rows after it.
    lines[:] = ["" if line.lstrip(' "')[:7].upper() == "COMMENT" else line for line in lines]
    try:
        for row in reader:
            cells = list(map(str.strip, row))
            if any(cells):
                yield first_line + reader.line_num - 1, cells
    except csv.Error as error:
        raise beats.fault(first_line + reader.line_num - 1, str(error)) from None


def _read_csv(beats: _Beats, lines: list[str], first_line: int, delimiter: str) -> None:
    rows = _rows(beats, lines, first_line, delimiter)
    names = [name.upper() for name in next(rows)[1]]
    data = [index for index, name in enumerate(names) if name == "D"]
    for name in names:
        if name not in ("CMD", "D", "TLAST", "TKEEP", "TIME_NS", ""):
            raise beats.fault(first_line, f"{name[:40]!r} is none of CMD, D, TLAST and TKEEP")
        if name not in ("D", "") and names.count(name) > 1:
            raise beats.fault(first_line, f"there are two {name} columns")
    if len(data) != beats.width:
        raise beats.fault(
            first_line,
            f"{beats.scalar} on a {beats.bits}-bit PLIO needs {beats.width} D "
            f"column{'s' * (beats.width > 1)}, not {len(data)}",
        )
    # An absent column reads as the empty cell that pads every row.
    places = (names.index(name) if name in names else -1 for name in ("CMD", "TLAST", "TKEEP"))
    controls_of = operator.itemgetter(*places)
    unnamed = [index for index, name in enumerate(names) if not name]
    known: dict[tuple[str, str, str], tuple[int, bool, int]] = {}
    for number, cells in rows:
        surplus = cells[len(names) :]
        cells += [""] * max(1, len(names) + 1 - len(cells))
        if (controls := controls_of(cells)) not in known:
            known[controls] = _parse_controls(beats, number, *controls)
        repeats, last, kept = known[controls]
        if not repeats:
            continue
        if any(surplus) or (unnamed and any(cells[index] for index in unnamed)):
            raise beats.fault(number, "the row has more values than the header has columns")
        values = [cells[index] for index in data[:kept]]
        if not last and number == first_line + len(lines) - 1:
            while values and not values[-1]:  # The data may stop inside the final beat.
                values.pop()
        beats.add(number, values, last, True, repeats)


def _parse_controls(
    beats: _Beats, line: int, command: str, tlast: str, tkeep: str
) -> tuple[int, bool, int]:
    """How often a row's beat is sent, whether it is the last, and how many values it keeps."""
    match = _COMMAND.fullmatch(command.upper())
    if not match:
        raise beats.fault(line, f"{command[:40]!r} is none of DATA:n, STALL:n and COMMENT")
    if match[1] != "DATA":
        return 0, False, 0
    if tlast not in ("", "0", "1"):
        raise beats.fault(line, f"TLAST is 0 or 1, not {tlast[:40]!r}")
    last = tlast == "1"
    return (
        int(match[2] or 1),
        last,
        _kept_values(beats, line, tkeep or "-1") if last else beats.width,
    )


def _kept_values(beats: _Beats, line: int, text: str) -> int:
    masks = {(1 << size) - 1: size for size in range(4, beats.bits // 8 + 1, 4)}
    try:
        size = {-1: beats.bits // 8, **masks}[_integer(text)]
    except (KeyError, ValueError):
        allowed = ", ".join(f"0x{mask:X}" for mask in masks)
        raise beats.fault(line, f"TKEEP is -1 or one of {allowed}, not {text[:40]!r}") from None
    if size % beats.scalar.itemsize:
        raise beats.fault(line, f"TKEEP {text} cuts a {beats.scalar} value in two")
    return size // beats.scalar.itemsize


def _beats(
    traffic: Traffic, scalar: np.dtype[Any], width: int, packets: bool
) -> Iterator[tuple[list[str], bool]]:
    for words, last in traffic.runs():
        if words.nbytes % scalar.itemsize:
            raise InputError(f"{len(words)} words are not a whole number of {scalar} values")
        form = "{:.9e}".format if scalar.kind == "f" else str
        values = list(map(form, words.view(scalar).tolist()))
        if packets and scalar == np.int32:
            values[0] = str(words[0])  # A header reads best unsigned.
        for start in range(0, len(values), width):
            yield values[start : start + width], last and start + width >= len(values)


def format_plio(
    traffic: Traffic,
    dtype: DTypeLike = np.int32,
    bits: int = 32,
    *,
    as_csv: bool = False,
    packets: bool = False,
    mhz: float | None = None,
) -> Iterator[str]:
    """The lines of a file. With `mhz`, beat n is stamped with n periods of that clock."""
    scalar = _scalar_type(dtype)
    width = _values_per_beat(scalar, bits)
    if as_csv:
        yield f"CMD, {'D, ' * width}TLAST, TKEEP{', TIME_NS' if mhz else ''}\n"
    for index, (values, last) in enumerate(_beats(traffic, scalar, width, packets)):
        picoseconds = round(index * 1e6 / mhz) if mhz else 0
        if as_csv:
            missing = width - len(values)
            keep = f"0x{(1 << len(values) * scalar.itemsize) - 1:X}" if missing else "-1"
            cells = ["DATA:1", *values, *[""] * missing, str(int(last)), keep]
            yield ", ".join([*cells, f"{picoseconds / 1000:.15g}"] if mhz else cells) + "\n"
            continue
        if mhz:
            yield f"T {picoseconds} ps\n" if picoseconds % 1000 else f"T {picoseconds // 1000} ns\n"
        yield f"TLAST\n{' '.join(values)} \n" if last else f"{' '.join(values)} \n"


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
