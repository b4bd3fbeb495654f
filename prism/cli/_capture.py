"""What the capture commands share."""

import gc
from pathlib import Path
from typing import Annotated

import typer

CaptureFile = Annotated[
    Path,
    typer.Argument(metavar="FILE", help="A pcap or pcapng file, gzipped or not; - for stdin."),
]
KulischBits = Annotated[
    int | None,
    typer.Option(min=8, max=4096, help="The Kulisch width of keys whose STAGE is not captured."),
]
Mtu = Annotated[
    int | None,
    typer.Option(min=576, max=9216, help="The MTU of keys whose STAGE is not captured."),
]
OperationKey = Annotated[
    str | None,
    typer.Option(metavar="KEY", help="Only this key, such as 7/1/0/1/0; * stands for any field."),
]


def collect_seldom() -> None:
    """The many small objects that stand for frames are not garbage, so looking for it is waste."""
    gc.freeze()
    gc.set_threshold(50_000)
