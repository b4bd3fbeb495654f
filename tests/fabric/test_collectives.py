import functools
import math

import numpy as np
import pytest

from prism import fabric
from prism.fabric import Collective

TREES = ("star", "chain", "tree", "two-phase")
# The model on wse2, then cycles on wse2 and wse3, for each tree; then T_auto and the bound.
CHECK_VALUES = {
    (16, 1): ((28, 21, 38), (91, 91, 136), (37.1, 36, 59), (46.6, 46, 73), 28, 28),
    (16, 16): ((245, 246, 250), (106, 106, 151), (84, 70, 81), (70.6, 68, 90), 65.2, 63.8),
    (16, 256): ((3845, 3846, 3850), (346, 346, 391), (1044, 1030, 1034), (542, 548, 570), 346, 346),
    (64, 64): (
        (4037, 4038, 4042),
        (442, 442, 631),
        (414, 390, 401),
        (246.8, 248, 330),
        230.8,
        230.8,
    ),
}


def vectors(collective):
    shape = collective.width * collective.height, collective.words
    return np.random.default_rng(1).integers(0, 1 << 32, shape)


def cycles(collective):
    """Runs it from its printed Paint, and checks the answer."""
    values = vectors(collective)
    layout = fabric.loads(fabric.dumps(collective.layout), profile=collective.profile)
    assert layout.diagnostics == ()
    outcome = collective.run(values, layout=layout)
    expected = values[0] if collective.operation == "broadcast" else values.sum(0) % 2**32
    everywhere = (collective.height, collective.width) * (collective.operation != "reduce")
    assert outcome.words.shape == (*everywhere, collective.words)
    assert (outcome.words == expected).all()
    return outcome.cycles


@pytest.mark.parametrize(("pes", "words"), CHECK_VALUES)
def test_check_values(pes, words):
    found = []
    for name in TREES:
        old, new = (Collective(pes, 1, words, name, profile=chip) for chip in ("wse2", "wse3"))
        found.append((round(old.model, 1), cycles(old), cycles(new)))
    auto = Collective(pes, 1, words, profile="wse2")
    assert (*found, round(auto.model, 1), round(auto.bound, 1)) == CHECK_VALUES[pes, words]


@functools.cache
def energy(n, depth, children):
    if n == 1 or not (depth and children):
        return 0 if n == 1 else math.inf
    return min(
        energy(i, depth, children - 1) + energy(n - i, depth - 1, children) + i for i in range(1, n)
    )


@pytest.mark.parametrize("pes", [2, 3, 7, 12, 23])
def test_generated_trees_are_the_best_that_the_recurrence_allows(pes):
    for words in (1, 2, 5, 16, 40, 300):
        best = min(
            max(words * c, words * energy(pes, d, c) / (pes - 1) + 2 * (pes - 1)) + 7 * d
            for d in range(1, pes)
            for c in range(1, pes)
        )
        auto = Collective(pes, 1, words)
        assert auto.model == pytest.approx(best)
        assert auto.bound <= auto.model <= min(Collective(pes, 1, words, t).model for t in TREES)
        assert cycles(auto) > words


@pytest.mark.parametrize("algorithm", [*TREES, "auto", "snake"])
@pytest.mark.parametrize(("width", "height"), [(1, 1), (1, 5), (7, 1), (5, 3)])
def test_any_shape(algorithm, width, height):
    reduce, spread, both = (
        cycles(Collective(width, height, 6, algorithm, operation))
        for operation in ("reduce", "broadcast", "allreduce")
    )
    assert both == reduce + spread


def test_closed_forms():
    assert cycles(Collective(9, 1, 5, operation="broadcast", profile="wse2")) == 5 + 9 + 4
    assert cycles(Collective(6, 4, 5, operation="broadcast", profile="wse2")) == 5 + 6 + 4 - 2 + 5
    xy, snake = (Collective(6, 4, 5, name, profile="wse2") for name in ("chain", "snake"))
    assert cycles(xy) == xy.model == (5 + 6 * 5) + (5 + 6 * 3)
    assert cycles(snake) == snake.model == 5 + 6 * 23


def test_a_schedule_gives_each_lane_what_the_emulator_gives():
    collective = Collective(4, 2, 3)
    lanes = np.random.default_rng(2).choice([0, 1, 2**31, 2**32 - 1], (8, 3, 6)).astype(np.uint32)
    schedule = fabric.Schedule(collective)
    sums = schedule.run(lanes)
    for lane in range(6):
        outcome = collective.run(lanes[:, :, lane], carry=True)
        assert (outcome.words.tolist(), outcome.cycles) == (
            sums[:, lane].tolist(),
            schedule.outcome.cycles,
        )
        total = sum(
            int.from_bytes(words.astype("<u4").tobytes(), "little") for words in lanes[:, :, lane]
        )
        assert outcome.words.astype("<u4").tobytes() == (total % 2**96).to_bytes(12, "little")
