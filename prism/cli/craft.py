import sys
from pathlib import Path
from typing import Annotated

import typer

from prism.cli._paths import keep_apart
from prism.files import replacing
lazy from prism.capture.craft import craft_file, write_pcap
lazy from prism.capture.names import counted

app = typer.Typer()


@app.command()
def craft(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="Frames and operations, in YAML.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The pcap to write; - for stdout."),
    ] = None,
) -> None:
    """Build frames or whole operations from YAML. With no --output, print each in hexadecimal."""
    keep_apart(output, spec)
    frames = craft_file(spec)
    if output is None:
        sys.stdout.writelines(f"{frame.hex()}\n" for _, frame in frames)
    elif str(output) == "-":
        write_pcap(frames, sys.stdout.buffer)
    else:
        with replacing(output) as scratch, scratch.open("wb") as file:
            write_pcap(frames, file)
        print(f"wrote {counted(len(frames), 'frame')} to {output}", file=sys.stderr)
