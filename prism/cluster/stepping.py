"""One turn of a state machine between its link and its tap, for real and simulated links alike."""

from collections.abc import Callable, Mapping
from typing import Any

from prism.links.tap import Tap
from prism.protocol.machine import Machine, Outbox
from prism.protocol.switch import Switch
from prism.wire.train import macs_of

_WORTH_READING_AHEAD = 10


def step(
    machine: Machine, tap: Tap | None, arrivals: Outbox, send: Callable[[Outbox], None], now: float
) -> float:
    """Consumes `arrivals`, sends all that is due, and gives the next deadline."""
    late: Outbox = []
    if tap:
        passed = tap.carry(arrivals, True, now)
        if now >= tap.deadline:
            delayed, late = tap.due(now)
            passed = delayed + passed
        arrivals[:] = passed
        del passed
    if len(arrivals) >= _WORTH_READING_AHEAD:
        machine.read_ahead(arrivals)
    # One at a time, so that each parcel's memory can go back to its owner with this turn's answer.
    arrivals.reverse()
    while arrivals:
        machine.receive(*arrivals.pop(), now)
    machine.poll(now)
    if machine.outbox or late:
        send(late + tap.carry(machine.outbox, False, now) if tap else machine.outbox)
        machine.outbox.clear()
    return min(machine.deadline, tap.deadline) if tap else machine.deadline


def switch_report(switch: Switch, tap: Tap, link_drops: Mapping[str, int]) -> dict[str, Any]:
    """A switch's counters, as JSON data."""
    resent = {peer: each.resent for peer, each in switch.round_trips.items()}
    return {
        "contexts": len(switch.contexts),
        "counts": dict(switch.counts),
        "drops": {**switch.drops, **link_drops},
        "faults": dict(tap.disturbed),
        "backend": dict(switch.backend.counters()),
        "traffic": [
            {"from": source.hex(":"), "to": destination.hex(":"), "frames": frames, "bytes": size}
            | {"lost": tap.lost[destination, source], "resent": resent.get(destination, 0)}
            for macs, (frames, size) in tap.traffic.items()
            for destination, source in [macs_of(macs)]
        ],
    }
