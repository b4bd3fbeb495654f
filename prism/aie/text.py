"""Long files of numbers, taken a block at a time so that only a block is ever Python objects."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np

from prism.aie.samples import Array
from prism.errors import InputError
from prism.exact.environment import DefaultEnvironment
from prism.files import read_text

MAX_FILE_BYTES = 1 << 28
MAX_LINE = 1 << 18
_ROWS_A_BLOCK = 512

Row = list[str]


class TextFile:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.text = read_text(self.path, MAX_FILE_BYTES)

    def fault(self, line: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {message}")

    def blocks(self) -> Iterator[tuple[int, str]]:
        """Runs of whole lines, each with the number of its first."""
        text, start, line = self.text, 0, 1
        while start < len(text):
            end = start + MAX_LINE + 1
            if end <= len(text) and not (end := text.rfind("\n", start, end) + 1):
                raise self.fault(line, f"it is longer than the limit of {MAX_LINE:,} characters")
            yield line, text[start:end]
            start, line = end, line + text.count("\n", start, end)

    def rows(self, header: int, delimiter: str, comment: str) -> Iterator[tuple[Array, list[Row]]]:
        """Blocks of the CSV rows below line `header` that are not blank, and their line numbers.

        Lines that match `comment` go first, or a quote in one would swallow the rows after it.
        """
        blocks = (io.StringIO(without_lines(comment, block)) for _, block in self.blocks())
        source = itertools.chain(itertools.chain.from_iterable(blocks), ["\n"])
        below = itertools.islice(source, header, None)
        reader = csv.reader(below, delimiter=delimiter, skipinitialspace=True)
        lines: list[int] = []
        rows: list[Row] = []
        row, line = [], header + 1
        try:
            for row in reader:
                if "".join(row).strip():
                    if len(rows) == _ROWS_A_BLOCK:
                        yield np.array(lines), rows
                        lines, rows = [], []
                    lines.append(line)
                    rows.append(row)
                line = header + reader.line_num + 1
        except csv.Error as error:
            raise self.fault(line, f"{error}; is a quotation mark left open?") from None
        if row and rows:  # It has swallowed the blank line that was added at the end.
            raise self.fault(lines[-1], "a quotation mark is never closed")
        if rows:
            yield np.array(lines), rows


def without_lines(pattern: str, block: str) -> str:
    """Blanks the lines that match, in any case."""
    # A pattern that starts with a newline is found far faster than one that starts with ^.
    return re.sub(rf"\n(?i:{pattern})(?=\n|\Z)", "\n", "\n" + block)[1:]


def split_row(line: str, delimiter: str) -> Row:
    reader = csv.reader(
        [line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True
    )
    return [cell.strip() for cell in next(reader)]


def column(rows: Sequence[Row], index: int) -> list[str]:
    """A cell of each row, blank where the row is too short."""
    return [row[index].strip() if index < len(row) else "" for row in rows]


def to_float32(texts: Sequence[str]) -> Array:
    """Decimal numbers, rounded once. Raises `ValueError` if one is no number."""
    with DefaultEnvironment():
        wide = np.fromiter(map(float, texts), np.float64, len(texts))
        below, above = (np.nextafter(wide, end).astype(np.float32) for end in (-np.inf, np.inf))
        # Where float64 lands between two float32s, only the text knows which is nearer.
        for index in np.flatnonzero(below < above).tolist():
            exact, rounded = Decimal(texts[index]), Decimal(wide[index])
            if exact != rounded and not wide.view(np.uint64)[index] & 1:
                wide[index] = np.nextafter(wide[index], np.inf if exact > rounded else -np.inf)
        return wide.astype(np.float32)
