"""Start states, and particles as CSV. In memory they are float32, a row each."""

import csv
import math
import re
from pathlib import Path

import numpy as np

from prism.aie.nbody.design import MAX_PARTICLES
from prism.aie.samples import Array
from prism.errors import InputError
from prism.files import read_text, replacing

COLUMNS = ("x", "y", "z", "vx", "vy", "vz", "m")
SHAPES = ("disc", "cube")
MAX_FILE_BYTES = 1 << 28
_HEADER_LINES = 100  # The header may stand below a title or comments.
_DELIMITERS = (",", ";", "\t")
_FLOAT32_LIMIT = 2.0**128 - 2.0**103  # From here up, a value rounds to infinity.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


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
    lines = read_text(Path(path), MAX_FILE_BYTES).split("\n")
    skipped, delimiter, names = _find_header(path, lines)
    places = [names.index(column) for column in COLUMNS]
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True)
    rows: list[tuple[int, list[str]]] = []
    try:
        for cells in reader:
            number = skipped + reader.line_num
            short = len(cells) <= max(places)
            # A whole row that starts with a spreadsheet's #N/A is no comment.
            if not "".join(cells).strip() or cells[0].startswith("#" if short else "# "):
                continue
            if short or "".join(cells[len(names) :]).strip():
                raise InputError(
                    f"{path}, line {number}: {len(cells)} values under {len(names)} column names"
                )
            if len(rows) == MAX_PARTICLES:
                raise InputError(f"{path} has more than the limit of {MAX_PARTICLES:,} particles")
            rows.append((number, [cells[place].strip() for place in places]))
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: {error}") from None
    if not rows:
        raise InputError(f"{path} has a header but no particles")
    decimal_comma = delimiter != "," and _uses_decimal_comma(path, rows)
    return np.array([_numbers(path, *row, decimal_comma) for row in rows], np.float32)


def _find_header(path: str | Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The number of lines up to and including the header, its delimiter and its names."""
    missing = list(COLUMNS)
    for number, line in enumerate(lines[:_HEADER_LINES], 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().lstrip("# ").lower() for cell in cells]
            absent = [column for column in COLUMNS if column not in names]
            if not absent:
                if twice := [column for column in COLUMNS if names.count(column) > 1]:
                    raise InputError(f"{path}, line {number}: two columns are called {twice[0]}")
                return number, delimiter, names
            missing = min(missing, absent, key=len)
    raise InputError(
        f"{path} has no column {', '.join(missing)}; start it with the row {','.join(COLUMNS)}"
    )


def _uses_decimal_comma(path: str | Path, rows: list[tuple[int, list[str]]]) -> bool:
    commas = [(number, cell) for number, cells in rows for cell in cells if "," in cell]
    if commas and (
        all(_GROUPED.fullmatch(cell) for _, cell in commas)
        or any("." in cell for _, cells in rows for cell in cells)
    ):
        number, cell = commas[0]
        raise InputError(
            f"{path}, line {number}: the comma in {cell[:40]!r} could mark decimals or thousands; "
            "write numbers with a decimal point and no grouping"
        )
    return bool(commas)


def _numbers(path: str | Path, line: int, cells: list[str], decimal_comma: bool) -> list[float]:
    numbers = []
    for column, cell in zip(COLUMNS, cells, strict=True):
        try:
            number = float((cell.replace(",", ".") if decimal_comma else cell).replace("−", "-"))
        except ValueError:
            number = math.nan
        if not abs(number) < _FLOAT32_LIMIT:
            raise InputError(
                f"{path}, line {line}: {column} is {cell[:40]!r}, not a finite float32 number"
            )
        numbers.append(number)
    return numbers


def format_particles(particles: Array) -> str:
    """Nine significant digits, which read back as the same float32."""
    row = ",".join(["%.9g"] * len(COLUMNS)) + "\n"
    return ",".join(COLUMNS) + "\n" + "".join(row % tuple(values) for values in particles.tolist())


def write_particles(path: str | Path, particles: Array) -> None:
    with replacing(Path(path)) as scratch:
        scratch.write_text(format_particles(particles))
