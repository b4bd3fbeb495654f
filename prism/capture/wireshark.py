"""Compares our own decoding of a capture with the Wireshark dissector's, field by field."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from prism.errors import PrismError


class Disagreement(NamedTuple):
    frame: int  # from 1, as Wireshark counts
    field: str
    ours: str
    theirs: str


class WiresharkError(PrismError):
    """Wireshark cannot give an opinion."""

    exit_status = 3


def compare(path: Path, kulisch_bits: int | None = None) -> Iterator[Disagreement]:
    raise WiresharkError("the dissector is not available")
