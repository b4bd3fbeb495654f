import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from prism.cli._capture import CaptureFile, KulischBits, Mtu, collect_seldom
from prism.errors import InputError
lazy from prism.capture import report
lazy from prism.capture.timeline import Timeline
lazy from prism.capture.verify import EXIT_STATUS, Verification
lazy from prism.plots import figure_for

app = typer.Typer()
_MOST_SUMMARIES, _MOST_FINDINGS = 10, 20


@app.command()
def verify(
    file: CaptureFile,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    show_all: Annotated[
        bool, typer.Option("--all", help="Summarise every operation, and list more findings.")
    ] = False,
    wireshark: Annotated[
        bool, typer.Option("--wireshark", help="Also compare every field with the dissector's.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the timeline: .png, .svg or .pdf.")
    ] = None,
    kulisch_bits: KulischBits = None,
    mtu: Mtu = None,
) -> None:
    """Check a capture's frames, protocol and sums.

    Exit status: 0 all is right, 1 a fault, 2 an unreadable file, 3 something could not be checked.
    """
    if wireshark and (str(file) == "-" or file.is_fifo()):
        raise InputError("--wireshark reads the capture twice, so it needs a file and not a pipe")
    collect_seldom()
    verification = Verification(file, kulisch_bits, mtu)
    timeline = Timeline() if plot else None
    verification.keeps_marks = bool(plot)
    with ExitStack() as stack:
        figure = stack.enter_context(figure_for(plot)) if plot else None
        shown = hidden = troubled = 0
        for examination in verification.operations():
            troubled += examination.verdict != "pass"
            if timeline:
                timeline.add(examination)
            if as_json:
                print(",\n" if shown else '{"operations": [\n', end="")
                print(json.dumps(examination.summary()), end="")
            elif (
                show_all
                or (shown < _MOST_SUMMARIES and examination.outcome != "unused")
                or (examination.verdict != "pass" and troubled <= _MOST_SUMMARIES)
            ):
                print(*report.operation_lines(examination.summary()), sep="\n")
            else:
                hidden += 1
                continue
            shown += 1
        if wireshark:
            verification.compare_with_wireshark()
        if timeline:
            timeline.draw(figure, verification)
    if as_json:
        print("\n], " if shown else '{"operations": [], ', end="")
        print(json.dumps(verification.totals()).removeprefix("{"))
    else:
        if hidden:
            print(f"operations not shown (see --all): {hidden:,}")
        print(*report.closing_lines(verification, None if show_all else _MOST_FINDINGS), sep="\n")
    raise typer.Exit(EXIT_STATUS[verification.verdict])
