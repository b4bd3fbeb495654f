"""Random layouts and traffic: every read must happen in the cycle that the plain model says."""

import random
from collections import Counter, defaultdict

import pytest

from prism import fabric
from tests.fabric.oracle import BACK, MOVE, NOTHING, Oracle

WIDTH, HEIGHT = 4, 3
PES = [(x, y) for x in range(WIDTH) for y in range(HEIGHT)]


def links(pe):
    ends = {port: (pe[0] + dx, pe[1] + dy) for port, (dx, dy) in MOVE.items()}
    return {port: end for port, end in ends.items() if end in PES}


def tree(rng):
    """A random multicast tree over some PEs, as {pe: (source, destinations)}."""
    found = {rng.choice(PES): ["C", ""]}
    for _ in range(rng.randrange(20)):
        pe = rng.choice(list(found))
        port, end = rng.choice(list(links(pe).items()))
        if end not in found:
            found[pe][1] += port
            found[end] = [BACK[port], rng.choice(["", "C", "C"])]
    return found


def case(seed):
    """Trees that share links, with switches, swaps and commands mixed in more as seeds go on."""
    rng = random.Random(seed)
    wildness = seed % 4 / 3
    colors = [fabric.Color(f"c{number}", number) for number in range(6)]
    parts, sends = [fabric.rect(0, 0, WIDTH, HEIGHT)], defaultdict(list)
    for color in colors:
        trees = [tree(rng) for _ in range(rng.randint(1, 4) if rng.random() < wildness else 1)]
        for pe in PES:
            routes = [one[pe] for one in trees if pe in one]
            if not routes:
                continue
            operator = rng.choice("HVX") if rng.random() < wildness / 8 else ">"
            start = rng.randrange(len(routes)) if rng.random() < 0.2 else 0
            positions = [f"{s}{operator}{d}{'*' * (i == start)}" for i, (s, d) in enumerate(routes)]
            modifiers = (
                rng.choice(["", "ring"]),
                rng.choice(["", "pop=all", "pop=adv", "pop=advnop"]),
            )
            rule = f"[{' ; '.join(positions)} {' '.join(modifiers)}]"
            parts.append(fabric.tile().paint(color, rule).place(*pe))
            if any(source == "C" for source, _ in routes):
                may_flip = operator == ">" and len({frozenset(d) for _, d in routes}) == 1
                sends[pe].append((color.number, list(words(rng, wildness, may_flip))))
    layout = fabric.build(fabric.union(*parts), profile=rng.choice(["wse2", "wse3"]), colors=colors)
    return layout, sends


def words(rng, wildness, may_flip):
    for _ in range(rng.randint(1, 25)):
        if rng.random() < wildness / 4:
            names = rng.choices(["nop", "advance", "reset", "teardown"], [5, 20, 5, 1], k=3)
            yield (*((name, rng.random() < 0.5) for name in names), *[NOTHING] * 5), False
        else:
            yield rng.getrandbits(32), may_flip and rng.random() < wildness / 10


def wavelet(word):
    if isinstance(word, int):
        return word
    return fabric.Control.of(*(name + ("" if no_ce else "+ce") for name, no_ce in word))


def compare(layout, sends):
    mesh = fabric.Mesh(layout)
    for pe, lists in sends.items():
        for color, items in lists:
            for word, flip in items:
                mesh.send(pe, color, [wavelet(word)], flip=flip)
    try:
        run, ending = mesh.run(400), "done"
    except fabric.StallError as stall:
        run, ending = stall.run, "stalled"
        assert "PE (" in str(stall)
    except fabric.RunError as error:
        return error.diagnostics[0].code
    oracle = Oracle(layout, sends)
    assert oracle.run(420) == ending
    assert (run.cycles, run.hops) == (oracle.cycles, oracle.hops)
    assert {
        (pe, layout.number(color)): list(zip(run.arrivals[pe][color], got, strict=True))
        for pe, colors in run.received.items()
        for color, got in colors.items()
    } == {key: [(t, wavelet(w)) for t, w in reads] for key, reads in oracle.reads.items()}
    return ending


@pytest.mark.parametrize("words", [70, 71, 72])
def test_the_pointer_keeps_turning_through_a_long_steady_flow(words):
    """Three streams share a router in peace, until an advance turns one onto another's port."""
    a, b, c = (fabric.Color(name, number) for number, name in enumerate("abc"))
    hub = fabric.tile().paint(a, "[L>C]").paint(b, "[R>U ; R>C]").paint(c, "[D>L]")
    left = fabric.tile().paint(a, "[C>R]").paint(c, "[R>]")
    middle = fabric.hstack(left, hub, fabric.tile().paint(b, "[C>L]"))
    ends = fabric.tile().paint(c, "[C>U]").place(1, -1), fabric.tile().paint(b, "[D>]").place(1, 1)
    data = [(word, False) for word in range(words + 9)]
    turn = (("advance", True), *[NOTHING] * 7), False
    sends = {
        (0, 0): [(0, data)],
        (1, -1): [(2, data)],
        (2, 0): [(1, [*data[:words], turn, *data[:9]])],
    }
    assert compare(fabric.build(fabric.union(middle, *ends)), sends) == "done"


@pytest.mark.parametrize("first", [0, 60])
def test_random_traffic_matches_cycle_for_cycle(first):
    endings = Counter(compare(*case(seed)) for seed in range(first, first + 60))
    assert endings["done"] >= 10
    assert endings["stalled"] >= 10
    assert endings["done"] + endings["stalled"] >= 55
