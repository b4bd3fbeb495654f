import math
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from prism.cli._capture import CaptureFile
from prism.cli._paths import keep_apart
from prism.cli._target import BackendName, ProfileName
from prism.errors import InputError
lazy from prism.capture.names import counted
lazy from prism.capture.replay import Options, Replay
lazy from prism.capture.report import finding_line
lazy from prism.capture.verify import EXIT_STATUS

app = typer.Typer()
_MOST_LINES = 20


@app.command()
def replay(
    file: CaptureFile,
    target: Annotated[
        list[str] | None,
        Option(
            metavar="[MAC=]ADDRESS",
            help="The switch: HOST:PORT on udp, its name on shm, the interface that leads to it on "
            "ethernet. For a tree, once for each recorded switch.  [default: start them]",
        ),
    ] = None,
    link: Annotated[str, Option(help="udp, shm or ethernet.")] = "udp",
    profile: ProfileName = "software",
    backend: BackendName = "numpy",
    switch_mac: Annotated[str | None, Option(metavar="MAC", help="Rewrite the switch's.")] = None,
    manager_mac: Annotated[str | None, Option(metavar="MAC", help="Rewrite the manager's.")] = None,
    mac: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rewrite any MAC.")] = None,
    key: Annotated[
        str | None,
        Option("--key", metavar="KEY", help="Rewrite keys, as in 9/*/*/2; * keeps a field."),
    ] = None,
    keep_keys: Annotated[
        bool, Option("--keep-keys", help="Give a target the recorded job IDs, not fresh ones.")
    ] = False,
    loop: Annotated[int, Option("--loop", "-l", min=0, help="Replay so often; 0 for ever.")] = 1,
    multiplier: Annotated[
        float | None, Option("--multiplier", "-x", help="Times the recorded speed.  [default: 1]")
    ] = None,
    topspeed: Annotated[bool, Option("--topspeed", "-t", help="Leave no pauses.")] = False,
    timeout: Annotated[float, Option(help="Seconds to wait for a silent switch.")] = 5.0,
    pcap: Annotated[Path | None, Option(metavar="FILE", help="Record the replay.")] = None,
) -> None:
    """Send a capture's manager and rank side to a switch, and compare the RESULT values.

    With no --target, it starts a switch on loopback for each one in the capture.
    Exit status: 0 the same values, 1 others or a failure, 3 nothing could be compared.
    """
    keep_apart(pcap, file)
    if topspeed and multiplier is not None:
        raise InputError("give --topspeed or --multiplier, not both")
    speed = math.inf if topspeed else 1.0 if multiplier is None else multiplier
    if not (speed > 0 and timeout > 0):
        raise InputError("--multiplier and --timeout must be above 0")
    options = Options(
        targets=target or (),
        link=link,
        profile=profile,
        backend=backend,
        switch_mac=switch_mac,
        manager_mac=manager_mac,
        macs=mac or (),
        key=key,
        keeps_keys=keep_keys,
        loops=loop,
        speed=speed,
        timeout=timeout,
        capture=pcap,
    )
    run, count, shown = Replay(file, options), 0, 0
    for operation in run.operations():
        count += 1
        if shown < _MOST_LINES * (1 if operation.verdict == "pass" else 2):
            shown += 1
            renamed = f" as {operation.live_key}" if operation.live_key != operation.key else ""
            compared = counted(operation.compared, "value")
            print(
                f"operation {operation.key}{renamed}: {operation.verdict}, {compared}", flush=True
            )
        elif sys.stderr.isatty() and count % 100 == 0:
            print(f"{count:,} operations, {run.verdict} so far", end="\r", file=sys.stderr)
    for note in run.notes:
        print(f"note: {note}")
    if run.sent_blindly:
        print(f"note: invalid or unbound frames, sent once as they are: {run.sent_blindly:,}")
    for finding in run.findings.listed()[:_MOST_LINES]:
        print(finding_line(finding))
    totals = counted(count, "operation"), f"{counted(run.frames_sent, 'frame')} sent"
    print(f"{run.verdict.upper()}: {', '.join(totals)}, {counted(run.compared, 'value')} compared")
    raise typer.Exit(EXIT_STATUS[run.verdict])
