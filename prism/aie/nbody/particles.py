"""Start states, and particles as CSV. In memory they are float32, a row each."""

import re
from pathlib import Path
from typing import TextIO

import numpy as np

from prism.aie.nbody.design import MAX_PARTICLES
from prism.aie.samples import Array
from prism.aie.text import Row, TextFile, split_row, to_float32
from prism.errors import InputError
from prism.exact.environment import DefaultEnvironment
from prism.files import replacing

COLUMNS = ("x", "y", "z", "vx", "vy", "vz", "m")
SHAPES = ("disc", "cube")
_HEADER_LINES = 100  # The header may stand below a title or comments.
_COMMENT = r'[ "]*# .*'
_MINUS_SIGN = "\N{MINUS SIGN}"
_GROUPED = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}[.,]\d{3}")


def initial_state(count: int, shape: str = "disc", seed: int = 0) -> Array:
    """Random particles, distributed as by AMD's host program (disc) or Python model (cube)."""
    if shape not in SHAPES:
        raise InputError(f"there is no start state {shape!r}: choose {' or '.join(SHAPES)}")
    generator = np.random.default_rng(seed)
    state = generator.uniform(-1000, 1000, (count, len(COLUMNS)))
    state[:, 3:6] = generator.uniform(-2, 2, (count, 3))
    state[:, 6] = generator.uniform(*((10, 110) if shape == "disc" else (0, 1000)), count)
    if shape == "disc":
        radius, angle = generator.uniform(0, 1000, count), np.linspace(0, 2 * np.pi, count)
        state[:, 0], state[:, 1] = radius * np.cos(angle), radius * np.sin(angle)
    return state.astype(np.float32)


def read_particles(path: str | Path) -> Array:
    """The columns x, y, z, vx, vy, vz and m of a CSV file, in any order and among any others."""
    file = TextFile(path)
    header_line, delimiter, names = _find_header(file)
    places = [names.index(column) for column in COLUMNS]
    marks = _DecimalMarks(file)
    blocks, count = [], 0
    for lines, rows in file.rows(header_line, delimiter, _COMMENT):
        if set(map(len, rows)) != {len(names)}:
            lines, rows = _whole_rows(file, lines, rows, len(names), max(places))
        if (count := count + len(rows)) > MAX_PARTICLES:
            raise InputError(f"{path} has more than the limit of {MAX_PARTICLES:,} particles")
        cells = [row[place] for row in rows for place in places]
        text = "".join(cells)
        decimal_comma = delimiter != "," and marks.has_comma(lines, cells, text)
        texts = [cell.replace(",", ".") for cell in cells] if decimal_comma else cells
        if _MINUS_SIGN in text:
            texts = [cell.replace(_MINUS_SIGN, "-") for cell in texts]
        if (numbers := _finite(texts)) is None:
            index = next(n for n, cell in enumerate(texts) if _finite([cell]) is None)
            row, column = divmod(index, len(COLUMNS))
            cell = cells[index].strip()[:40]
            raise file.fault(
                lines[row], f"{COLUMNS[column]} is {cell!r}, not a finite float32 number"
            )
        blocks.append(numbers)
    if not count:
        raise InputError(f"{path} has a header but no particles")
    marks.check(finished=True)
    return np.concatenate(blocks).reshape(count, len(COLUMNS))


def _find_header(file: TextFile) -> tuple[int, str, Row]:
    """The header's line number, its delimiter and its names."""
    lines = next(file.blocks(), (1, ""))[1].split("\n")[:_HEADER_LINES]
    missing = list(COLUMNS)
    # Spaces come last, since a comment above the header may list the columns too.
    for delimiter in ",;\t ":
        for number, line in enumerate(lines, 1):
            cells = split_row(line.lstrip("# "), delimiter)
            names = [cell.lstrip("# ").lower() for cell in cells]
            absent = [column for column in COLUMNS if column not in names]
            if not absent:
                if twice := [column for column in COLUMNS if names.count(column) > 1]:
                    raise file.fault(number, f"two columns are called {twice[0]}")
                return number, delimiter, names
            missing = min(missing, absent, key=len)
    raise InputError(
        f"{file.path} has no column {', '.join(missing)}; start it with the row {','.join(COLUMNS)}"
    )


def _whole_rows(
    file: TextFile, lines: Array, rows: list[Row], names: int, last_place: int
) -> tuple[Array, list[Row]]:
    """Drops the comments among ragged rows, and refuses a row that lacks a value or has more."""
    kept = []
    for index, row in enumerate(rows):
        short = len(row) <= last_place
        if short and row[0].startswith("#"):  # A whole row may start with a spreadsheet's #N/A.
            continue
        if short or "".join(row[names:]).strip():
            raise file.fault(lines[index], f"{len(row)} values under {names} column names")
        kept.append(index)
    return lines[kept], [rows[index] for index in kept]


class _DecimalMarks:
    """Commas mark decimals only if the file has no points, and some comma cannot be a grouping."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._doubt: InputError | None = None
        self._points = self._decimals = False

    def has_comma(self, lines: Array, cells: list[str], text: str) -> bool:
        commas = [n for n, cell in enumerate(cells) if "," in cell] if "," in text else []
        if commas and not self._doubt:
            self._doubt = self._file.fault(
                lines[commas[0] // len(COLUMNS)],
                f"the comma in {cells[commas[0]].strip()[:40]!r} could mark decimals or thousands; "
                "write numbers with a decimal point and no grouping",
            )
        self._points |= "." in text
        self._decimals |= not all(_GROUPED.fullmatch(cells[n].strip()) for n in commas)
        self.check(finished=False)
        return bool(commas)

    def check(self, finished: bool) -> None:
        if self._doubt and (self._points or (finished and not self._decimals)):
            raise self._doubt


def _finite(texts: list[str]) -> Array | None:
    try:
        numbers = to_float32(texts)
    except ValueError:
        return None
    return numbers if np.isfinite(numbers).all() else None


def print_particles(particles: Array, file: TextIO) -> None:
    """Nine significant digits, which read back as the same float32."""
    if np.shape(particles)[1:] != (len(COLUMNS),):
        raise InputError(f"particles have {len(COLUMNS)} columns, not shape {np.shape(particles)}")
    file.write(",".join(COLUMNS) + "\n")
    row = ",".join(["%.9g"] * len(COLUMNS)) + "\n"
    with DefaultEnvironment():
        file.writelines(row % tuple(values.tolist()) for values in particles)


def write_particles(path: str | Path, particles: Array) -> None:
    with replacing(Path(path)) as scratch, scratch.open("w") as file:
        print_particles(particles, file)
