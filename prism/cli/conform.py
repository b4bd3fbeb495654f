from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from prism.cli._progress import progress_line
from prism.cli._target import BackendName, LinkName, ProfileName, TargetAddress
from prism.errors import InputError
from prism.files import replacing
lazy from prism.capture.conform import report, runner
lazy from prism.capture.target import open_target
lazy from prism.protocol.hardware import parse_profile
lazy from prism.wire.codes import MANAGER_MAC, NODE_MAC, mac_bytes

app = typer.Typer()
_LONGEST_TIMEOUT = 3600


@app.command()
def conform(
    target: TargetAddress = None,
    link: LinkName = None,
    profile: ProfileName = "software",
    backend: BackendName = "numpy",
    switch_mac: Annotated[
        str | None, Option(metavar="MAC", help="The switch's.  [default: the U280's]")
    ] = None,
    manager_mac: Annotated[
        str | None, Option(metavar="MAC", help="The one that it trusts.  [default: the U280's]")
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Run the cases whose names hold this, as in V2*data."),
    ] = None,
    show_all: Annotated[bool, Option("--all", help="List every case, not only failures.")] = False,
    list_only: Annotated[bool, Option("--list", help="Name the cases, and run none.")] = False,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    failures: Annotated[
        Path, Option(metavar="DIRECTORY", help="Where each failure's pcap goes.")
    ] = Path("conform-failures"),
    timeout: Annotated[float, Option(help="Seconds to wait for a frame that must come.")] = 2.0,
) -> None:
    """Test a switch, ours or hardware, against the protocol.

    The profile says what to expect. With no --target, a switch of that profile is started.
    Exit status: 0 no case failed, 1 some did or nothing answers, 3 every case was skipped.
    """
    expected = parse_profile(profile)
    cases = runner.choose(expected, only or ())
    if list_only:
        print(*(case.name for case in cases), sep="\n")
        return
    macs = mac_bytes(switch_mac or NODE_MAC), mac_bytes(manager_mac or MANAGER_MAC)
    if macs[0] == macs[1]:
        raise InputError("the switch and the manager need different MACs")
    if not 0 < timeout <= _LONGEST_TIMEOUT:
        raise InputError(f"--timeout is {timeout:g}, but must be above 0 and at most an hour")
    if failures.exists() and not failures.is_dir():
        raise InputError(f"cannot save captures in {failures}: it is not a directory")
    outcomes = []
    with ExitStack() as stack:
        xml = stack.enter_context(replacing(junit)) if junit else None
        switch = stack.enter_context(open_target(link, target, profile, backend, *macs))
        if switch.switch:  # its back end may lack some of the profile's tuples
            expected = switch.switch.profile
        with progress_line(len(cases), "cases") as show:
            for outcome in runner.run_cases(switch, expected, cases, *macs, timeout):
                outcomes.append(outcome)
                if outcome.verdict == "failed":
                    report.save_capture(failures, outcome)
                show(len(outcomes))
        if xml:
            xml.write_bytes(report.junit(outcomes, expected.name, failures))
    print(*report.table(outcomes, failures, show_all), sep="\n")
    verdicts = {outcome.verdict for outcome in outcomes}
    raise typer.Exit(1 if "failed" in verdicts else 0 if "passed" in verdicts else 3)
