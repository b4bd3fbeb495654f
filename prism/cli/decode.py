import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from prism.cli._capture import CaptureFile, KulischBits, Mtu, OperationKey, collect_seldom
from prism.errors import InputError
lazy from prism.capture import listing
lazy from prism.capture.decode import decoded_frames, line
lazy from prism.capture.export import IncompleteError, check_name, operation_arrays, save
lazy from prism.capture.names import parse_key
lazy from prism.capture.reader import Capture
lazy from prism.capture.runs import Assumptions
lazy from prism.wire.codes import Opcode

app = typer.Typer()


@app.command()
def decode(
    file: CaptureFile,
    detail: Annotated[
        bool, typer.Option("--detail", "-v", help="List every field and value.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a frame.")] = False,
    classes: Annotated[
        list[str] | None,
        typer.Option("--class", metavar="NAMES", help="Only control, data, result or progress."),
    ] = None,
    operation: OperationKey = None,
    export: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save the inputs and the result: .npz or .safetensors."),
    ] = None,
    kulisch_bits: KulischBits = None,
    mtu: Mtu = None,
) -> None:
    """Print the PRISM frames of a capture, or export an operation's arrays."""
    collect_seldom()
    pattern = parse_key(operation) if operation else None
    if export:
        _export(file, pattern, export)
        return
    names = [name.strip().upper() for text in classes or () for name in text.split(",")]
    if strangers := [name for name in names if name not in Opcode.__members__]:
        choices = "control, data, result or progress"
        raise InputError(f"there is no class {strangers[0].lower()!r}: choose {choices}")
    capture, shown = Capture(file), 0
    opcodes = {int(Opcode[name]) for name in names}
    for frames in decoded_frames(capture, Assumptions(kulisch_bits, mtu), opcodes, pattern):
        if as_json:
            sys.stdout.writelines(json.dumps(listing.fields(f, detail)) + "\n" for f in frames)
        elif detail:
            sys.stdout.writelines("\n".join([*listing.detail(f), ""]) for f in frames)
        else:
            sys.stdout.write("\n".join([*map(line, frames), ""]))
        sys.stdout.flush()
        shown += len(frames)
    for artefact, count in capture.notes.items():
        print(f"note: {artefact}: {count:,}", file=sys.stderr)
    if capture.damage:
        print(f"note: {capture.damage}", file=sys.stderr)
    if not shown:
        print(f"note: no such PRISM frames in {capture.records:,} records", file=sys.stderr)


def _export(file: Path, pattern: tuple[int | None, ...] | None, target: Path) -> None:
    check_name(target)
    arrays, missing = operation_arrays(file, pattern)
    if arrays:
        save(arrays, target)
    for name, array in arrays.items():
        print(f"{name}: {array.dtype.name} {list(array.shape)}")
    if missing:
        raise IncompleteError(f"not whole in the capture, so left out: {', '.join(missing)}")
