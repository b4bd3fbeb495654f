"""`prism abi`: the wire's constants for C, SystemVerilog and scripts."""

from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from prism.files import replacing
lazy from prism.wire.generate.abi import WRITERS

app = typer.Typer()


class Language(StrEnum):
    C = "c"
    SYSTEMVERILOG = "sv"
    JSON = "json"


@app.command()
def abi(
    format: Annotated[
        Language | None,
        typer.Option(
            case_sensitive=False, help="Only this one, on standard output or to --output."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The folder for all three, or the file for one."),
    ] = None,
) -> None:
    """Write the wire constants and offsets as a C header, a SystemVerilog package and JSON."""
    if format and not output:
        print(WRITERS[format][1](), end="")
        return
    place = output or Path()
    if format and not place.is_dir():
        files = {place: WRITERS[format][1]}
    else:
        place.mkdir(parents=True, exist_ok=True)
        chosen = [WRITERS[format]] if format else WRITERS.values()
        files = {place / name: write for name, write in chosen}
    with ExitStack() as all_or_none:
        for path, write in files.items():
            all_or_none.enter_context(replacing(path)).write_text(write(), encoding="ascii")
    typer.echo("\n".join(f"Wrote {path}" for path in files), err=True)
