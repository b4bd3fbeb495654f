"""Reads the files of AMD's simulators: PLIO text and CSV, one beat a line."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from prism.aie.samples import MAX_TRAFFIC_WORDS, WORD, Array, Traffic, beat_layout
from prism.aie.text import Row, TextFile, column, split_row, to_float32, without_lines
from prism.errors import InputError

_TIME = r"[^\S\n]*T[^\S\n]+\d+(?:\.\d*)?[^\S\n]*[pnum]s[^\S\n]*"
_COMMENT = r'[ "]*COMMENT.*'
_COMMAND = re.compile(r"(DATA|STALL|COMMENT)\s*(?::\s*(\d{1,18}))?", re.A)
_CSV_HEADER = re.compile(r'^(?:.*[,;\t])?[ "]{0,80}CMD[ "]*(?:[,;\t].*)?$', re.I | re.M)
_CONTROLS = ("CMD", "TLAST", "TKEEP")


def read_plio(path: str | Path, dtype: DTypeLike = np.int32, bits: int = 32) -> Traffic:
    """The words of a text or CSV file. Times and stalls are read, and then dropped."""
    file = TextFile(path)
    beats = _Beats(file, dtype, bits)
    if header := _CSV_HEADER.search(file.text, 0, 1 << 16):
        _read_csv(file, beats, header[0], file.text.count("\n", 0, header.start()) + 1)
    elif file.path.suffix.lower() == ".csv":
        raise InputError(f"{path} has no header row; start it with `CMD, D, TLAST, TKEEP`")
    else:
        _read_lines(file, beats)
    return beats.traffic()


class _Beats:
    """Checks the beats of a file, a block at a time, and gathers their words."""

    def __init__(self, file: TextFile, dtype: DTypeLike, bits: int) -> None:
        self.fault, self.bits = file.fault, bits
        self.scalar, self.width = beat_layout(dtype, bits)
        self._words = [np.empty(0, WORD)]
        self._ends: list[int] = []
        self._total = 0
        self._cut_short: InputError | None = None  # Data may stop inside its final beat only.

    def traffic(self) -> Traffic:
        return Traffic(np.concatenate(self._words), tuple(self._ends))

    def add(self, lines: Array, counts: Array, last: Array, repeats: Array, texts: Array) -> None:
        """`texts` has the values of all the beats. The other arrays have an entry for each beat."""
        if not len(lines):
            return
        self._check_counts(lines, counts, last)
        sizes = counts * self.scalar.itemsize // 4
        totals = self._total + np.cumsum(sizes * repeats)
        for line in lines[totals > MAX_TRAFFIC_WORDS]:
            raise self.fault(line, f"the data passes the limit of {MAX_TRAFFIC_WORDS:,} words")
        convert = self._floats if self.scalar.kind == "f" else self._integers
        words = convert(texts, np.repeat(lines, counts)).view(WORD)
        if repeats.max() > 1:
            filled = np.arange(self.bits // 32) < sizes[:, None]
            whole = np.zeros(filled.shape, WORD)
            whole[filled] = words
            words = np.repeat(whole, repeats, axis=0)[np.repeat(filled, repeats, axis=0)]
        if last.any():
            ends = self._total + np.cumsum(np.repeat(sizes, repeats))
            self._ends += ends[np.repeat(last, repeats)].tolist()
        self._words.append(words)
        self._total += len(words)

    def _check_counts(self, lines: Array, counts: Array, last: Array) -> None:
        if self._cut_short:
            raise self._cut_short
        for index in np.flatnonzero((counts > self.width) | (counts < self.width) & ~last):
            self._cut_short = self.fault(
                lines[index],
                f"a beat of a {self.bits}-bit PLIO has {self.width} {self.scalar} value"
                f"{'s' * (self.width > 1)}, not {counts[index]}; "
                "change the file or the PLIO's width",
            )
            if counts[index] > self.width or index < len(lines) - 1:
                raise self._cut_short
        for index in np.flatnonzero(counts * self.scalar.itemsize % 4):
            raise self.fault(
                lines[index], f"{counts[index]} {self.scalar} values are not whole 32-bit words"
            )

    def _each(self, parse: Callable[[str], object], texts: Array, lines: Array, kind: str) -> Array:
        numbers = np.empty(len(texts), object)
        for index, text in enumerate(texts):
            try:
                numbers[index] = parse(text)
            except ValueError:
                raise self.fault(lines[index], f"{text[:40]!r} is not {kind}") from None
        return numbers

    def _floats(self, texts: Array, lines: Array) -> Array:
        try:
            numbers = to_float32(texts.tolist())
        except ValueError:
            self._each(float, texts, lines, "a number")
            raise
        for index in np.flatnonzero(np.isinf(numbers)):
            if "inf" not in texts[index].lower():
                raise self.fault(lines[index], f"{texts[index][:40]!r} is too large for float32")
        return numbers

    def _integers(self, texts: Array, lines: Array) -> Array:
        try:
            numbers = texts.astype(np.int64)
        except ValueError, OverflowError:
            kind = (
                f"an integer, as {self.scalar} data must be (packets hold floats as bit patterns)"
            )
            numbers = self._each(_integer, texts, lines, kind)
        limits = np.iinfo(self.scalar)
        # AMD's files mix unsigned headers with signed data.
        low, high = (-(2**31), 2**32 - 1) if limits.bits == 32 else (limits.min, limits.max)
        for index in np.flatnonzero((numbers < low) | (numbers > high)):
            raise self.fault(lines[index], f"{texts[index][:40]!r} does not fit {self.scalar}")
        return (numbers & high).astype(WORD) if limits.bits == 32 else numbers.astype(self.scalar)


def _integer(text: str) -> int:
    return int(text, 16 if "x" in text or "X" in text else 10)


def _read_lines(file: TextFile, beats: _Beats) -> None:
    open_mark = 0  # The line of a TLAST whose beat is still to come.
    for first_line, block in file.blocks():
        block = without_lines(_TIME, block)
        texts = np.array(block.split(), object)
        if not len(texts):
            continue
        lines, counts, initials = _filled_lines(block)
        lines += first_line
        marks = np.isin(initials, (ord("T"), ord("t")))
        last = np.append(bool(open_mark), marks[:-1])
        is_mark = np.repeat(marks, counts)
        wrong = (last | (counts > 1))[marks]
        wrong |= np.array([t.upper() != "TLAST" for t in texts[np.cumsum(counts)[marks] - 1]], bool)
        for line in lines[marks][wrong]:
            text = block.split("\n")[line - first_line].strip()
            raise file.fault(line, f"expected values, a time or one TLAST, not {text[:40]!r}")
        open_mark = lines[-1] if marks[-1] else 0
        lines, counts, last = lines[~marks], counts[~marks], last[~marks]
        beats.add(lines, counts, last, np.ones_like(counts), texts[~is_mark])
    if open_mark:
        raise file.fault(open_mark, "TLAST marks the next line, and there is none; move it up")


def _filled_lines(block: str) -> tuple[Array, Array, Array]:
    """Of each line that is not blank: its index, its number of words and its first code point."""
    codes = np.frombuffer(f" {block}".encode("utf-32-le"), "<u4")
    blank = np.strings.isspace(codes.view("<U1"))
    starts = np.flatnonzero(blank[:-1] > blank[1:]) + 1
    line_of_word = np.cumsum(codes == ord("\n"), dtype=np.int32)[starts]
    firsts = np.flatnonzero(np.diff(line_of_word, prepend=-1))
    return line_of_word[firsts], np.diff(firsts, append=len(starts)), codes[starts[firsts]]


def _read_csv(file: TextFile, beats: _Beats, header: str, header_line: int) -> None:
    delimiter = next((mark for mark in ",;" if mark in header), "\t")
    names = [name.upper() for name in split_row(header, delimiter)]
    while not names[-1]:
        names.pop()
    _check_names(beats, header_line, names)
    data = [index for index, name in enumerate(names) if name == "D"]
    unnamed = [] if _has_all_controls(names) else [n for n, name in enumerate(names) if not name]
    for lines, rows in file.rows(header_line, delimiter, _COMMENT):
        repeats, last, kept = _controls(beats, names, lines, rows)
        sent = np.flatnonzero(repeats)
        if unnamed or max(map(len, rows)) > len(names):
            for index in sent.tolist():
                row = rows[index]
                if "".join(row[len(names) :] + [row[n] for n in unnamed if n < len(row)]).strip():
                    raise file.fault(lines[index], "the row has more values than the header names")
        cells = np.array([column(rows, index) for index in data], object).T[sent]
        blanks_at_end = np.argmax(cells[:, ::-1] != "", axis=1)
        counts = np.where(last[sent], kept[sent], beats.width - blanks_at_end)
        texts = cells[np.arange(beats.width) < counts[:, None]]
        beats.add(lines[sent], counts, last[sent] == 1, repeats[sent], texts)


def _has_all_controls(names: Row) -> bool:
    """Then any other column is a note, and cannot be a TLAST or TKEEP that is misspelt."""
    return all(name in names for name in _CONTROLS)


def _check_names(beats: _Beats, line: int, names: Row) -> None:
    for name in () if _has_all_controls(names) else names:
        if name not in (*_CONTROLS, "D", "TIME_NS", ""):
            raise beats.fault(line, f"{name[:40]!r} is none of CMD, D, TLAST and TKEEP")
    for name in _CONTROLS:
        if names.count(name) > 1:
            raise beats.fault(line, f"there are two {name} columns")
    if names.count("D") != beats.width:
        raise beats.fault(
            line,
            f"{beats.scalar} on a {beats.bits}-bit PLIO needs {beats.width} D "
            f"column{'s' * (beats.width > 1)}, not {names.count('D')}",
        )


def _controls(beats: _Beats, names: Row, lines: Array, rows: list[Row]) -> Array:
    """`_parse_controls` of every row, as three arrays. Rows that are alike are parsed once."""
    cells = [column(rows, names.index(n)) if n in names else [""] * len(rows) for n in _CONTROLS]
    first_row: dict[tuple[str, ...], int] = {}
    like = list(map(first_row.setdefault, zip(*cells, strict=True), range(len(rows)), strict=True))
    parsed = np.zeros((len(rows), 3), np.int64)
    for controls, index in first_row.items():
        parsed[index] = _parse_controls(beats, lines[index], *controls)
    return parsed[like].T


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
    repeats = min(int(match[2] or 1), MAX_TRAFFIC_WORDS + 1)
    if tlast == "1":
        return repeats, True, _kept_values(beats, line, tkeep or "-1")
    return repeats, False, beats.width


def _kept_values(beats: _Beats, line: int, text: str) -> int:
    masks = {(1 << size) - 1: size for size in range(4, beats.bits // 8 + 1, 4)}
    try:
        size = {-1: beats.bits // 8, **masks}[_integer(text)]
    except KeyError, ValueError:
        allowed = ", ".join(f"0x{mask:X}" for mask in masks)
        raise beats.fault(line, f"TKEEP is -1 or one of {allowed}, not {text[:40]!r}") from None
    if size % beats.scalar.itemsize:
        raise beats.fault(line, f"TKEEP {text} cuts a {beats.scalar} value in two")
    return size // beats.scalar.itemsize
