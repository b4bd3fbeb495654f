"""Plots, which need the optional matplotlib."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

lazy from matplotlib import rc_context
lazy from matplotlib.figure import Figure

from prism.errors import InputError
from prism.files import replacing

_KINDS = (".png", ".svg", ".pdf")


def require_matplotlib() -> None:
    if not find_spec("matplotlib"):
        raise InputError("plots need matplotlib: pip install matplotlib")


@contextmanager
def figure_for(path: Path, size: tuple[float, float] = (8, 5)) -> Iterator[Any]:
    """A figure that is saved if the block succeeds. What could stop that is found on entry."""
    if path.suffix.lower() not in _KINDS:
        raise InputError(f"cannot draw {path}: its name must end in one of {', '.join(_KINDS)}")
    require_matplotlib()
    with replacing(path) as scratch:
        figure = Figure(size, layout="constrained")
        yield figure
        kind = path.suffix[1:].lower()
        # An SVG keeps its text as text, and has the same bytes every time.
        metadata = {"Date": None} if kind == "svg" else None
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "prism"}):
            figure.savefig(scratch, format=kind, dpi=120, metadata=metadata)
