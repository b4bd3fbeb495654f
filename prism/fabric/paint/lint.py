"""Finds routes on which a wavelet could never arrive (Q8 and Q9), or would leave the mesh."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prism.fabric.diagnostics import Diagnostic
from prism.fabric.machine import OPPOSITE, PE, STEP, neighbor
from prism.fabric.paint.layers import Mask
from prism.fabric.paint.layout import Layout
from prism.fabric.paint.rules import EDGES, UNPAINTED, Rule, Stroke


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
    """One warning for each fault of each written rule, whatever masks have made of that rule."""
    merged: dict[object, Diagnostic] = {}
    for found in _warnings(layout, colors):
        first = merged.setdefault(found.identity, found)
        if first is not found:
            merged[found.identity] = replace(first, pe_count=first.pe_count + found.pe_count)
    return list(merged.values())


def _warnings(layout: Layout, colors: Iterable[int]) -> Iterator[Diagnostic]:
    for color in colors:
        strokes = layout.grid[color]
        # A rule that swaps C is fed by what the core writes on the partner.
        from_core = _where(layout, color, lambda rule: "C" in rule.sources)
        swapped = _where(layout, color, lambda rule: rule.swaps("C"))
        yield from _refused(layout, strokes, from_core & ~swapped, color, "C")
        yield from _refused(layout, strokes, from_core & swapped, color ^ 1, "C")
        fed = from_core | _fed(layout, color)
        for port in EDGES:
            senders = fed & _sending(layout, color, port)
            edge = ~_from_neighbor(np.ones_like(senders), port, False)
            yield from _leaving(layout, senders & edge, color, port)
            yield from _refused(layout, strokes, senders & ~edge, color, port)


def _where(layout: Layout, color: int, test: Callable[[Rule], bool]) -> Mask:
    rules, by_stroke = layout.rules
    found: Mask = np.array(list(map(test, rules)))[by_stroke].take(layout.grid[color])
    return found


def _sending(layout: Layout, color: int, port: str) -> Mask:
    return _where(layout, color, lambda rule: port in rule.destinations)


def _from_neighbor(values: NDArray[Any], port: str, beyond: bool | int) -> NDArray[Any]:
    """For each PE, the value of its neighbor through `port`."""
    (dx, dy), (height, width) = STEP[port], values.shape
    padded = np.full((height + 2, width + 2), beyond, values.dtype)
    padded[1:-1, 1:-1] = values
    return padded[1 + dy : 1 + dy + height, 1 + dx : 1 + dx + width]


def _fed(layout: Layout, color: int) -> Mask:
    """The PEs whose rule may get wavelets from a link.

    A swap must be painted on both partners even where only one carries anything, as in a moat.
    So a swapped source counts only if a neighbor sends to it.
    """
    fed = _where(layout, color, lambda rule: any(not rule.swaps(port) for port in rule.sources))
    if color ^ 1 in layout.numbers.values():
        for port in EDGES:
            listens = _where(layout, color, partial(_listens_to_partner, port))
            fed |= listens & _from_neighbor(_sending(layout, color ^ 1, OPPOSITE[port]), port, True)
    return fed


def _listens_to_partner(port: str, rule: Rule) -> bool:
    return port in rule.sources and rule.swaps(port)


def _groups(
    layout: Layout, pes: Mask, *grids: NDArray[np.int32]
) -> Iterator[tuple[list[Stroke], PE, int]]:
    """Each mix of strokes that the grids have on these PEs, its first PE, and its count."""
    places = np.flatnonzero(pes)
    keys = np.zeros(len(places), np.int64)
    for grid in grids:
        keys = keys * len(layout.strokes) + grid[pes]
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    for first, count in sorted(zip(places[firsts].tolist(), counts.tolist(), strict=True)):
        yield [layout.strokes[grid.flat[first]] for grid in grids], layout.box.pe(first), count


def _leaving(layout: Layout, senders: Mask, color: int, port: str) -> Iterator[Diagnostic]:
    message = f"the route leaves the mesh through {port}"
    cure = f"add the exit mask |{port}, unless an I/O port will be attached there"
    for (sender,), pe, count in _groups(layout, senders, layout.grid[color]):
        yield Diagnostic(
            "warning", "edge", message, cure, sender.span, layout.name(color), pe, count
        )


def _refused(
    layout: Layout, strokes: NDArray[np.int32], senders: Mask, color: int, port: str
) -> Iterator[Diagnostic]:
    if not senders.any():
        return
    there = [_from_neighbor(layout.grid[c], port, 0) for c in (color, color ^ 1)]
    origin = "that the core writes" if port == "C" else f"sent through {port}"
    for (sender, own, partner), pe, count in _groups(layout, senders, strokes, *there):
        arrival = color, OPPOSITE[port], own.rule, partner.rule
        if why := refusal(layout, *arrival) or _teardown(layout, *arrival):
            other = partner.span if why.reader == color ^ 1 else own.span
            yield Diagnostic(
                "warning",
                why.code,
                f"wavelets {origin} stall before this PE's router: {why.reason}",
                why.cure,
                sender.span,
                layout.name(color),
                neighbor(pe, port),
                count,
                other=other if other != sender.span else None,
            )


def _teardown(layout: Layout, color: int, port: str, own: Rule, partner: Rule) -> Refusal | None:
    for reader, rule in readers(color, port, own, partner).items():
        if rule.tip:
            reason = f"{layout.name(reader)} starts in teardown there"
            return Refusal("Q9", reader, reason, "have that core resume the color, or remove tip")
    return None
