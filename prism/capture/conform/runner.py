"""Runs cases against a target, one after another, and leaves nothing installed."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from prism.capture.conform.bench import Bench, CaseFailedError, CaseSkippedError, Setup
from prism.capture.conform.cases import Case, cases_for
from prism.capture.target import SimulatedTarget, Target
from prism.errors import FrameError, InputError, LinkError
from prism.protocol.profile import Profile
from prism.wire.codes import MANAGER_MAC, NODE_MAC, Command, ControlStatus, mac_bytes
from prism.wire.context import tuple_of

Verdict = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Outcome:
    case: Case
    verdict: Verdict
    detail: str = ""
    seconds: float = 0.0
    frames: Sequence[tuple[float, bytes]] = ()  # of a failure, with their times


def choose(profile: Profile, patterns: Sequence[str] = ()) -> list[Case]:
    """The cases of a profile whose names hold one of the patterns, which may have wildcards."""
    cases = cases_for(profile.hardware)

    def matches(case: Case, pattern: str) -> bool:
        return fnmatchcase(case.name.lower(), f"*{pattern.lower()}*")

    for pattern in patterns:
        if not any(matches(case, pattern) for case in cases):
            raise InputError(f"no case of the {profile.name} profile matches {pattern!r}")
    return [case for case in cases if not patterns or any(matches(case, p) for p in patterns)]


def run_cases(
    target: Target,
    profile: Profile,
    cases: Sequence[Case],
    switch_mac: bytes = mac_bytes(NODE_MAC),
    manager_mac: bytes = mac_bytes(MANAGER_MAC),
    timeout: float = 2.0,
) -> Iterator[Outcome]:
    # A switch remembers generations, so each run needs a job of its own.
    job_id = 1 if isinstance(target, SimulatedTarget) else time.time_ns()
    setup = Setup(target, profile, switch_mac, manager_mac, timeout, job_id)
    _greet(setup)
    alive = True
    for number, case in enumerate(cases, 1):
        if not alive:
            yield Outcome(case, "skipped", "the switch has stopped answering")
            continue
        bench, started = Bench(setup, number), time.monotonic()
        try:
            verdict, detail = _judge(case, bench)
        finally:
            alive = bench.clean() or bench.clean()
        if not alive and verdict != "failed":
            verdict, detail = "failed", "the switch stopped answering"
        frames = bench.frames if verdict == "failed" else ()
        yield Outcome(case, verdict, detail, time.monotonic() - started, frames)


def _judge(case: Case, bench: Bench) -> tuple[Verdict, str]:
    try:
        case.run(bench)
        bench.settle()
    except CaseSkippedError as reason:
        return "skipped", str(reason)
    except CaseFailedError as complaint:
        return "failed", str(complaint)
    except FrameError as error:
        return "failed", f"the switch sent an invalid frame: {error}"
    return "passed", ""


def _greet(setup: Setup) -> None:
    """Makes sure that a switch is there, and learns its limits."""
    bench = Bench(setup, 0)
    if not (bench.clean() or bench.clean()):  # a card loses what is sent before its link is up
        raise LinkError(
            f"no switch with MAC {setup.switch_mac.hex(':')} answers the manager "
            f"{setup.manager_mac.hex(':')}; check --target, --switch-mac and --manager-mac"
        )
    records = setup.profile.catalog()
    if not setup.profile.hardware:
        bench = Bench(setup, 0)
        try:
            records = bench.capabilities(bench.control(bench.new_key(), Command.CAPS_QUERY))
        except CaseFailedError, FrameError:  # a case reports that; the rest can still run
            answer = bench.frames[-1][1]
            if answer[42:44] == bytes([Command.ACK, ControlStatus.INVALID]):
                raise InputError(
                    "the switch answers CAPS_QUERY as the FPGA does: give its build with --profile"
                ) from None
    setup.catalog = {tuple_of(record): record for record in records}
