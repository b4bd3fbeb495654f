"""Finds routes on which a wavelet could never arrive (Q8 and Q9), or would leave the mesh."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from prism.fabric.diagnostics import Diagnostic, Span
from prism.fabric.machine import OPPOSITE, PORTS, STEP, neighbor
from prism.fabric.paint.layers import Mask
from prism.fabric.paint.layout import Layout
from prism.fabric.paint.rules import UNPAINTED, Rule


class Refusal(NamedTuple):
    code: str
    # The color that refuses, or None if nothing reads the wavelet.
    reader: int | None
    reason: str
    cure: str


def readers(color: int, port: str, own: Rule, partner: Rule) -> dict[int, Rule]:
    """The colors of a router that get a copy of a wavelet arriving on `port`."""
    found = {} if own.swaps(port) else {color: own}
    return found | {color ^ 1: partner} if partner.swaps(port) else found


def refusal(layout: Layout, color: int, port: str, own: Rule, partner: Rule) -> Refusal | None:
    """Why a router with these rules takes no such wavelet, in any position of its switches."""
    found = readers(color, port, own, partner)
    name, other = layout.name(color), layout.name(color ^ 1)
    if not found:
        reason = f"{name} swaps {port} there and {other} does not, so nothing reads them"
        return Refusal("Q8", None, reason, f"paint {other} with the same swap there")
    for reader, rule in found.items():
        if rule is UNPAINTED and len(found) == 2:
            reason = f"{name} has no rule there, so it too must read what {other} swaps in"
            return Refusal("Q8", reader, reason, f"paint {name} there with a swap of {port}")
        if rule is UNPAINTED:
            cure = f"paint {name} there, mask this exit, or have the core set the rule at run time"
            return Refusal("Q9", reader, f"{name} has no rule there", cure)
        if port not in rule.sources:
            reason = f"its reader there, {layout.name(reader)} {rule}, never selects {port}"
            cure = f"make {port} a source of that rule" + (
                f", or make {name} swap {port} too" if len(found) == 2 else ""
            )
            return Refusal("Q8", reader, reason, cure)
    return None


def lint(layout: Layout, colors: Iterable[int]) -> list[Diagnostic]:
    return [
        diagnostic
        for color in colors
        for port in PORTS
        for diagnostic in _lint_port(layout, color, port)
    ]


def _lint_port(layout: Layout, color: int, port: str) -> Iterator[Diagnostic]:
    """Follows every route of `color` out through `port`; for C, from a core into its router."""
    rules = [stroke.rule for stroke in layout.strokes]
    if port == "C":
        feeds = ["C" in rule.sources for rule in rules]
    else:
        feeds = [port in rule.destinations and bool(rule.sources) for rule in rules]
    if not any(feeds):
        return
    strokes = layout.grid[color]
    senders = np.array(feeds)[strokes]
    if port == "C":
        # A rule that swaps C is fed by what the core writes on the partner.
        swapped = np.array([rule.swaps("C") for rule in rules])[strokes]
        yield from _refused(layout, strokes, senders & ~swapped, color, port)
        yield from _refused(layout, strokes, senders & swapped, color ^ 1, port)
        return
    edge = np.zeros_like(senders)
    edge[{"R": np.s_[:, -1], "L": np.s_[:, 0], "U": np.s_[-1], "D": np.s_[0]}[port]] = True
    for stroke, pes in _by_stroke(layout, strokes, senders & edge):
        yield Diagnostic(
            "warning",
            "edge",
            f"the route leaves the mesh through {port}",
            f"add the exit mask |{port}, unless an I/O port will be attached there",
            layout.strokes[stroke].span,
            layout.name(color),
            layout.box.first(pes),
            int(pes.sum()),
        )
    yield from _refused(layout, strokes, senders & ~edge, color, port)


def _by_stroke(layout: Layout, strokes: np.ndarray, pes: Mask) -> Iterator[tuple[int, Mask]]:
    """Splits the PEs by the written rule that they have, whatever masks made of it."""
    groups: dict[object, list[int]] = {}
    for stroke in np.unique(strokes[pes]).tolist():
        groups.setdefault(layout.strokes[stroke].span, []).append(stroke)
    for group in groups.values():
        yield group[0], pes & np.isin(strokes, group)


def _refused(
    layout: Layout, strokes: np.ndarray, senders: Mask, color: int, port: str
) -> Iterator[Diagnostic]:
    if not senders.any():
        return
    dx, dy = STEP[port]
    own, partner = (np.roll(layout.grid[c], (-dy, -dx), (0, 1)) for c in (color, color ^ 1))
    receivers = own.astype(np.int64) << 32 | partner
    arrival = OPPOSITE[port]
    groups: dict[tuple[Refusal, Span | None], list[int]] = {}
    for key in np.unique(receivers[senders]).tolist():
        there = {color: layout.strokes[key >> 32], color ^ 1: layout.strokes[key % 2**32]}
        rules = there[color].rule, there[color ^ 1].rule
        why = refusal(layout, color, arrival, *rules) or _teardown(layout, color, arrival, *rules)
        if why:
            other = there[color if why.reader is None else why.reader].span
            groups.setdefault((why, other), []).append(key)
    for (why, other), keys in groups.items():
        for stroke, pes in _by_stroke(layout, strokes, senders & np.isin(receivers, keys)):
            span = layout.strokes[stroke].span
            origin = "that the core writes" if port == "C" else f"sent through {port}"
            yield Diagnostic(
                "warning",
                why.code,
                f"wavelets {origin} stall before this PE's router: {why.reason}",
                why.cure,
                span,
                layout.name(color),
                neighbor(layout.box.first(pes), port),
                int(pes.sum()),
                other=other if other != span else None,
            )


def _teardown(layout: Layout, color: int, port: str, own: Rule, partner: Rule) -> Refusal | None:
    for reader, rule in readers(color, port, own, partner).items():
        if rule.tip:
            reason = f"{layout.name(reader)} starts in teardown there"
            return Refusal("Q9", reader, reason, "have that core resume the color, or remove tip")
    return None
