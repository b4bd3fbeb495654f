"""Steady flow is taken many cycles at once. It must give what single cycles give."""

import random
from dataclasses import replace

import numpy as np
import pytest

from prism import fabric
from prism.fabric.emulator.streams import Streams
from tests.fabric.helpers import row
from tests.fabric.test_against_oracle import HEIGHT, WIDTH, tree


@pytest.fixture
def leaps(monkeypatch):
    """The length of each leap."""
    found, leap = [], Streams.leap

    def counted(*arguments):
        if reads := leap(*arguments):
            found.append(reads.cycles)
        return reads

    monkeypatch.setattr(Streams, "leap", counted)
    return found


def facts(run):
    return (
        run.cycles,
        run.last_read,
        run.received,
        run.arrivals,
        run.results,
        run.link_load.tolist(),
    )


def same_as_single_cycles(layout, load):
    runs = []
    for trace in (None, lambda event: None):
        mesh = fabric.Mesh(layout, trace=trace)
        load(mesh)
        try:
            runs.append((facts(mesh.run()), None))
        except fabric.StallError as stall:
            runs.append((facts(stall.run), str(stall)))
    assert runs[0] == runs[1]
    return runs[0][1]


def test_random_streams_that_start_stop_and_meet(leaps):
    for seed in range(16):
        rng = random.Random(seed)
        parts, sends = [fabric.rect(0, 0, WIDTH, HEIGHT)], []
        for color in (fabric.Color(name) for name in "abc"):
            routes = tree(rng)
            for pe, (source, exits) in routes.items():
                parts.append(fabric.tile().paint(color, f"[{source}>{exits}]").place(*pe))
            words = [rng.getrandbits(32) for _ in range(rng.randint(50, 160))]
            words.insert(rng.randrange(len(words)), fabric.Control.of("nop+ce"))
            sends.append((next(iter(routes)), color, words, rng.randrange(200)))
        chip = replace(
            fabric.PROFILES["wse3"],
            hop_latency=rng.randint(1, 3),
            ramp_latency=rng.randint(1, 4),
            router_queue=rng.choice([3, 4, 4, 5, 100]),
            core_queue=rng.choice([4, 8, 8, 100]),
        )

        def load(mesh, sends=sends):
            for pe, color, words, cycle in sends:
                mesh.send(pe, color, words, cycle=cycle)

        same_as_single_cycles(fabric.build(fabric.union(*parts), profile=chip), load)
    assert len(leaps) > 5


@pytest.mark.parametrize("algorithm", ["star", "chain", "tree"])
@pytest.mark.parametrize("carry", [False, True])
def test_collectives(algorithm, carry, leaps):
    collective = fabric.Collective(4, 2, 90, algorithm, "allreduce")
    values = np.random.default_rng(1).integers(0, 1 << 32, (8, 90), np.uint32)
    fast = collective.run(values, carry=carry)
    assert leaps
    assert facts(fast.run) == facts(collective.run(values, carry=carry, trace=lambda _: None).run)


@pytest.mark.parametrize("words", [150, 151, 152])
def test_the_pointer_turns_through_a_leap(words, leaps):
    """Three streams share a router in peace, until an advance turns one onto another's port."""
    layout = fabric.loads("""
        let a = color(0) let b = color(1) let c = color(2)
        let hub = paint(paint(paint(tile() a [L>C]) b [R>U ; R>C]) c [D>L])
        union(
          hstack(paint(paint(tile() a [C>R]) c [R>C]) hub paint(tile() b [C>L]))
          paint(rect(1 -1 1 1) c [C>U])
          paint(rect(1 1 1 1) b [D>C]))
    """)

    def load(mesh):
        mesh.send((0, 0), "a", range(words + 30))
        mesh.send((1, -1), "c", range(words + 30))
        mesh.send((2, 0), "b", [*range(words), fabric.ADVANCE, *range(9)])

    assert same_as_single_cycles(layout, load) is None
    assert leaps


def test_programs_of_one_core_and_a_reader_that_stops(leaps):
    def reader(count):
        yield fabric.Wait(20)
        return (yield fabric.Receive("c", count))

    def load(mesh):
        mesh.send((0, 0), "c", range(400))
        mesh.spawn((0, 0), reader(300))

    assert "write word 321 of 400" in same_as_single_cycles(row("[C>C]"), load)
    assert leaps


def test_words_that_go_round_through_a_core():
    def circulate():
        yield fabric.Send("c", range(12))
        yield fabric.Receive("c", add=[1] * 120, forward="c")
        return (yield fabric.Receive("c", 12))

    mesh = fabric.Mesh(row("[C>C]"))
    mesh.spawn((0, 0), circulate())
    assert mesh.run().results == {(0, 0): list(range(10, 22))}


def test_a_million_words_take_few_steps_and_meet_the_cycle_limit(leaps):
    mesh = fabric.Mesh(row("[C>R]", "[L>C]"))
    mesh.send((0, 0), "c", np.arange(1_100_000))
    with pytest.raises(fabric.RunError, match="not over after 1,000,000 cycles"):
        mesh.run(1_000_000)
    assert sum(leaps) > 999_000
