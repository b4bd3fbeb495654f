"""Loads a user's graph from a Python file, and matches its PLIOs with files."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from prism.aie.graph import Graph, Plio
from prism.aie.ports import Direction
from prism.errors import InputError, PrismError


def load_graph(path: Path) -> Graph:
    """Runs the file, and takes its `graph`, or else its only `Graph`."""
    if not path.is_file():
        raise InputError(f"cannot read {path}: there is no such file")
    sys.path.insert(0, str(path.resolve().parent))  # As `python FILE` does, for its kernels.
    try:
        names = runpy.run_path(str(path), run_name="prism_graph")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        kind = "" if isinstance(error, PrismError) else f"{type(error).__name__}: "
        raise InputError(f"{place}: {kind}{error}") from error
    graphs = {value for value in names.values() if isinstance(value, Graph)}
    graph = names.get("graph", graphs.pop() if len(graphs) == 1 else None)
    if not isinstance(graph, Graph):
        raise InputError(f"{path} must define `graph = prism.aie.Graph()` at its top level")
    return graph


def match_files(graph: Graph, direction: Direction, given: Sequence[str]) -> dict[Plio, Path]:
    """From arguments of the form PLIO=FILE. Where there is one PLIO, FILE is enough."""
    plios = {plio.name: plio for plio in graph.all(Plio) if plio.direction == direction}
    files: dict[Plio, Path] = {}
    for argument in given:
        name, equals, file = argument.partition("=")
        if len(plios) == 1 and not (equals and name.isidentifier()):
            name, file = next(iter(plios)), argument
        if name not in plios or not file:
            raise InputError(
                f"--{direction} {argument!r} is not PLIO=FILE; "
                f"the graph's {direction}s are: {', '.join(plios) or 'none'}"
            )
        if plios[name] in files:
            raise InputError(f"--{direction} names {name} twice")
        files[plios[name]] = Path(file)
    missing = [name for name, plio in plios.items() if plio not in files]
    # A lone output goes to standard output.
    if missing and (direction == "input" or len(plios) > 1):
        raise InputError(f"no file for {', '.join(missing)}; add --{direction} {missing[0]}=FILE")
    return files
