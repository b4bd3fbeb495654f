"""Emulated cycles beside the cost model, as figures and as a plot."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prism.errors import PrismError
from prism.fabric.collectives import Collective


class Measurement(NamedTuple):
    algorithm: str
    words: int
    emulated: int
    model: float
    bound: float
    hops: int


def measure(collective: Collective) -> Measurement:
    """Emulates the collective on random words, and checks what it gives."""
    shape = collective.width * collective.height, collective.words
    values = np.random.default_rng(0).integers(0, 1 << 32, shape, np.uint32)
    outcome = collective.run(values)
    broadcast = collective.operation == "broadcast"
    if not (outcome.words == (values[0] if broadcast else values.sum(0, np.uint32))).all():
        raise PrismError(f"the mesh gave a wrong result for {collective}")
    return Measurement(
        "broadcast" if broadcast else collective.algorithm,
        collective.words,
        outcome.cycles,
        collective.model,
        collective.bound,
        outcome.run.hops,
    )


def plot(measurements: Sequence[Measurement], title: str, figure: Any) -> None:
    axes = figure.subplots()
    ordered = sorted(measurements, key=lambda one: one.words)
    for index, algorithm in enumerate(dict.fromkeys(one.algorithm for one in measurements)):
        rows = [one for one in ordered if one.algorithm == algorithm]
        words, ink = [one.words for one in rows], f"C{index}"
        axes.plot(words, [one.model for one in rows], "_-", color=ink, linewidth=1)
        axes.plot(words, [one.emulated for one in rows], "o", color=ink, label=algorithm, ms=4)
    bounds = {one.words: one.bound for one in ordered}
    axes.plot(list(bounds), list(bounds.values()), "k_:", label="the model's bound")
    axes.set_xscale("log", base=2)
    axes.set(xlabel="wavelets a PE", ylabel="cycles", title=title)
    axes.set_yscale("log" if any(one.emulated for one in ordered) else "linear")
    axes.legend(title="dots: emulated; lines: model")
