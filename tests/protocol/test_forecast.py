"""Which calls find their key waiting. Each letter stands for the plan of one call."""

from collections import defaultdict

import pytest

from prism.protocol.forecast import Forecast


class Plan:
    pass


def misses(before, calls):
    forecast, plans, missed = Forecast(), defaultdict(Plan), []
    for number, letter in enumerate(before + calls):
        missed.append(forecast.guess() is not plans[letter])
        forecast.record(number, plans[letter])
    return sum(missed[len(before) :])


@pytest.mark.parametrize("cycle", ["a", "abc", "aaab", "aabaac", "a" * 40 + "b", "ab" * 20 + "c"])
def test_a_cycle_is_foreseen_from_its_fourth_round(cycle):
    assert misses(cycle * 3, cycle * 20) == 0


@pytest.mark.parametrize("cycle", ["a", "abc", "aaab"])
@pytest.mark.parametrize("interlude", ["x", "xyzzy"])
def test_a_cycle_is_foreseen_again_soon_after_an_interlude(cycle, interlude):
    assert misses(cycle * 50 + interlude + cycle * 3, cycle * 40) == 0


def test_an_interlude_that_comes_at_fixed_intervals_is_foreseen_too():
    epoch = "abc" * 10 + "xy"
    assert misses(epoch * 3, epoch * 5) == 0
