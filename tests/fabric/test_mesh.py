"""Timing, commands, core programs and stalls, each against figures worked out from the rules."""

import csv
import tracemalloc

import numpy as np
import pytest

from prism import fabric
from prism.errors import InputError
from prism.fabric import ADVANCE, RESET, TEARDOWN, Control, Mesh, Receive, Resume, Send, Wait
from tests.fabric.helpers import row
from tests.support import shared

ORIGIN = (0, 0)


def sent(layout, words, pe=ORIGIN, **options):
    mesh = Mesh(layout)
    mesh.send(pe, "c", words, **options)
    return mesh.run()


def straight(hops, direction="east", profile="wse3", words=1):
    out, back, stack, step = {
        "east": ("R", "L", "hstack", 1),
        "west": ("L", "R", "hstack", -1),
        "south": ("U", "D", "vstack", 1),
        "north": ("D", "U", "vstack", -1),
    }[direction]
    middle = f"{stack}rep(paint(tile() c [{back}>{out}]) {hops - 1})"
    parts = [f"name(paint(tile() c [C>{out}]) 'from)", middle, f"paint(tile() c [{back}>C])"]
    layout = fabric.loads(f"let c = color() {stack}({' '.join(parts[::step])})", profile=profile)
    return sent(layout, range(words), *layout.labelled("from")).cycles


@pytest.mark.parametrize(("profile", "h", "ramp"), [("wse2", 1, 2), ("wse3", 2, 3)])
@pytest.mark.parametrize(("words", "hops"), [(1, 1), (1, 9), (40, 5)])
def test_a_stream_takes_the_stated_time(profile, h, ramp, words, hops):
    assert straight(hops, profile=profile, words=words) == words + h * hops + 2 * ramp + 1


def table(name):
    return list(csv.DictReader(shared(f"vectors-fabric/{name}.csv").read_text().splitlines()))


def test_wse3_has_the_hop_slope_measured_on_a_cs3():
    medians = table("cs3_hop_latency")
    assert (
        len({int(m["median_cycles"]) - straight(int(m["hops"]), m["direction"]) for m in medians})
        == 1
    )
    for fit in table("cs3_hop_slope"):
        slope = (straight(33, fit["direction"]) - straight(1, fit["direction"])) / 32
        # The westward fit includes the unexplained slowing beyond 32 hops.
        assert slope == (2 if fit["direction"] == "west" else float(fit["cycles_per_hop_sync2"]))


def relayed(stages, words):
    """Each PE receives the whole message before it sends it on."""

    def relay(pe):
        if pe[0] < stages:
            yield Send("c", (yield Receive("c", words)) if pe[0] else range(words))
        else:
            yield Receive("c", words)

    text = """let c = color() let d = color() let r = colorpair(rect(0 0 N+1 1) c d)
              r : paint(d [CXR|R]) r : paint(c [L|LXC])"""
    mesh = Mesh(fabric.loads(text, {"N": stages}))
    for x in range(stages + 1):
        mesh.spawn((x, 0), relay((x, 0)))
    return mesh.run().cycles


def test_store_and_forward_has_the_slope_of_the_vendors_simulator():
    theirs = {
        (int(r["stages"]), int(r["wavelets"])): int(r["cycles"]) for r in table("simulator_relay")
    }
    for stages in (1, 4):
        ours = relayed(stages, 512) - relayed(stages, 64)
        assert ours == pytest.approx(theirs[stages, 512] - theirs[stages, 64], rel=0.02)


def test_a_shallow_queue_cannot_keep_up_the_full_rate():
    shallow = fabric.Profile("shallow", 2, 3, frozenset(), router_queue=2)
    assert straight(3, profile=shallow, words=101) - straight(3, profile=shallow) == 150


def test_control_words_match_the_public_ones():
    assert [ADVANCE.word, RESET.word] == [0x09409249, 0x09809249]
    assert Control(0x09DF9249).popped() == Control(0x091F9249)
    assert str(Control(0x2B400001)).startswith("<advance advance reset nop+ce")
    assert Control(0x01C00000).command() == TEARDOWN.command() == (3, True)
    eight = Control.of(*["nop"] * 7, "reset+ce")
    for _ in range(7):
        eight = eight.popped()
    assert eight == Control.of("reset+ce")


@pytest.mark.parametrize(
    ("modifiers", "commands", "arrives"),
    [
        ("", "advance+ce reset+ce", "advance+ce reset+ce"),
        ("pop=all", "reset+ce nop+ce", "nop+ce"),
        ("pop=adv", "advance+ce nop+ce", "advance+ce nop+ce"),
        ("pop=adv ring", "advance+ce nop+ce", "nop+ce"),
        ("; L>RC pop=adv", "advance+ce nop+ce", "nop+ce"),
        ("; L>RC* pop=adv", "advance+ce nop+ce", "advance+ce nop+ce"),
        ("; L>RC pop=adv", "nop+ce reset+ce", "nop+ce reset+ce"),
        ("; L>RC pop=advnop", "nop+ce reset+ce", "reset+ce"),
        ("; L>RC pop=advnop", "reset+ce nop+ce", "reset+ce nop+ce"),
    ],
)
def test_neighbors_get_the_popped_word_and_the_core_the_whole(modifiers, commands, arrives):
    word = Control.of(*commands.split())
    run = sent(row("[C>R]", f"[L>RC {modifiers}]", "[L>C]"), [word])
    assert run.received == {(1, 0): {"c": [word]}, (2, 0): {"c": [Control.of(*arrives.split())]}}


def test_a_ring_deals_words_out_and_a_reset_ignores_the_star():
    layout = row("[R>C]", "[C>L ; C>C* ; C>R ; ring]", "[L>C]")
    run = sent(layout, [1, ADVANCE, 2, ADVANCE, 3, ADVANCE, 4, RESET, 5], (1, 0))
    assert [run.received[x, 0]["c"] for x in range(3)] == [[3, 5], [1, 4], [2]]
    assert {(d.severity, d.code) for d in run.diagnostics} == {("note", "Q13")}


def test_a_flip_leaves_the_counters_apart_and_the_trace_shows_q13():
    events = []
    mesh = Mesh(row("[R>C]", "[C>L ; R>L]", "[C>L]"), trace=events.append)
    mesh.send((1, 0), "c", [1], flip=True)
    mesh.send((2, 0), "c", [ADVANCE])
    mesh.run()
    assert [(e.action, e.detail) for e in events if e.word is None] == [
        ("input", "flip 0->1"),
        ("input", "advance 1->1 (Q13: an advance past the last position does nothing)"),
        (
            "output",
            "advance 0->1 (Q13: the advance is not popped, so it moves every switch on its path)",
        ),
    ]


@pytest.mark.parametrize(
    ("rule", "word", "code"), [("[C>C ; C>]", 1, "Q10"), ("[C>C ; R>C]", ADVANCE, "Q12")]
)
def test_forbidden_flips(rule, word, code):
    with pytest.raises(fabric.RunError) as caught:
        sent(row(None, rule), [0, word], (1, 0), flip=True)
    (error,) = caught.value.diagnostics
    assert (error.code, error.cycle, error.color, error.pe) == (code, 3, "c", (1, 0))
    assert error.span.line == 2


def test_a_flip_under_pop_adv_is_a_warning_and_one_on_a_nop_is_fine():
    run = sent(row("[C>C ; R>C ; pop=adv]"), [1], flip=True)
    assert [(d.severity, d.code) for d in run.diagnostics] == [("warning", "Q11")]
    assert not sent(row("[C>C ; R>C ; pop=all]"), [Control.of("nop")], flip=True).diagnostics


def test_both_readers_of_a_swap_get_a_copy():
    c, d = fabric.Color("c"), fabric.Color("d")
    both = fabric.tile().paint(c, "[L>C]").paint(d, "[LHC]")
    layout = fabric.build(fabric.hstack(fabric.tile().paint(c, "[C>R]"), both).colorpair(c, d))
    assert sent(layout, [4, 5]).received == {(1, 0): {"c": [4, 5], "d": [4, 5]}}


def test_a_blocked_color_does_not_block_another():
    line = "hstack(paint(tile() {0} [C>R]) paint(tile() {0} [L>C {1}]))"
    text = (
        f"let c = color() let d = color() union({line.format('c', 'tip')} {line.format('d', '')})"
    )
    mesh = Mesh(fabric.loads(text))
    mesh.send(ORIGIN, "c", range(50))
    mesh.send(ORIGIN, "d", range(50))
    with pytest.raises(fabric.StallError) as caught:
        mesh.run()
    assert caught.value.run.received == {(1, 0): {"d": list(range(50))}}


def test_a_slow_reader_holds_the_writer_back_and_loses_nothing():
    mesh = Mesh(row("[C>R]", "[L>C]"))
    written = []

    def writer():
        for word in range(40):
            yield Send("c", [word])
            written.append(mesh.cycle)

    def reader():
        yield Wait(10**6)
        return (yield Receive("c", 40))

    mesh.spawn(ORIGIN, writer())
    mesh.spawn((1, 0), reader())
    run = mesh.run()
    assert run.results == {(1, 0): list(range(40))}
    assert written[:24] == list(range(1, 25))
    assert written[24] > 10**6
    assert run.cycles == 10**6 + 40


def test_a_core_adds_with_or_without_carry():
    def adder():
        plain = yield Receive("c", add=[1, 0])
        return plain, (yield Receive("c", add=np.array([1, 0], np.int8), carry=True))

    mesh = Mesh(row("[C>C]"))
    mesh.send(ORIGIN, "c", [-1, 7] * 2)
    mesh.spawn(ORIGIN, adder())
    assert mesh.run().results[ORIGIN] == ([0, 7], [0, 8])


def test_a_core_sets_an_unpainted_route_and_rewrites_it_after_teardown():
    def middle():
        yield Resume("c", "[L>R]")
        yield Resume("c", "[L>C]")
        return (yield Receive("c"))

    def sender():
        yield Send("c", [1, TEARDOWN])
        yield Resume("c")
        yield Send("c", [2])

    mesh = Mesh(row("[C>R]", None, "[L>C]"))
    mesh.spawn(ORIGIN, sender())
    mesh.spawn((1, 0), middle())
    assert mesh.run().received == {(1, 0): {"c": [2]}, (2, 0): {"c": [1]}}


def test_a_rewrite_that_changes_the_swap_redirects_waiting_wavelets():
    layout = fabric.loads("let c = color(0) let d = color(1) hstack(paint(tile() c [C>R]) tile())")
    mesh = Mesh(layout)
    mesh.send(ORIGIN, "c", [9])
    mesh.resume((1, 0), "c", "[H]", cycle=30)
    mesh.resume((1, 0), "d", "[LHC]", cycle=30)
    assert mesh.run().received == {(1, 0): {"d": [9]}}


def test_io_ports_and_daemons():
    def doubler():
        while True:
            (word,) = yield Receive("c")
            yield Send("d", [2 * word])

    text = "let c = color() let d = color() paint(paint(tile() c [L>C]) d [C>U])"
    mesh = Mesh(fabric.loads(text))
    mesh.attach((-1, 0))
    mesh.attach((0, 1))
    mesh.send((-1, 0), "c", [1, 2, 3])
    mesh.spawn(ORIGIN, doubler(), daemon=True)
    assert mesh.run().received[0, 1] == {"d": [2, 4, 6]}


def test_leaving_the_mesh_is_an_error():
    with pytest.raises(fabric.RunError, match=r"leaves the mesh through R(.|\n)*PE \(1, 0\)"):
        sent(row("[C>R]", "[L>R]"), [1])


@pytest.mark.parametrize("profile", ["wse2", "wse3"])
def test_a_wavelet_that_circles_for_ever_ends_the_run(profile):
    with pytest.raises(fabric.RunError, match="loop"):
        sent(row("[C>R ; R>R]", "[L>LC]", profile=profile), [1], flip=True)


def stall(mesh):
    with pytest.raises(fabric.StallError) as caught:
        mesh.run()
    return caught.value


def test_a_stall_gives_the_chain_of_who_waits_for_whom():
    mesh = Mesh(row("[C>R]", "[L>R]", "[R>C]"))
    mesh.send(ORIGIN, "c", range(100))
    error = stall(mesh)
    chain, index = [], 0
    while index is not None:
        chain.append(error.blocked[index])
        index = chain[-1].waits_for
    assert [(one.pe, one.part, one.code) for one in chain] == [
        (ORIGIN, "the core", ""),
        (ORIGIN, "the on-ramp", ""),
        (ORIGIN, "the router", ""),
        ((1, 0), "the router", "Q8"),
    ]
    assert "word 17 of 100" in str(error)
    assert error.run.cycles == 16


def test_a_forgotten_flip_is_traced_to_the_core_that_owed_it():
    mesh = Mesh(row("[R>C]", "[C>L ; R>L]", "[C>L]"))
    mesh.send((2, 0), "c", [1])
    assert "at position 0 there, and the core of PE (1, 0) has nothing more" in str(stall(mesh))


def test_cores_that_both_write_before_they_read_deadlock():
    def core(out, back):
        yield Send(out, range(99))
        yield Receive(back, 99)

    mesh = Mesh(
        fabric.loads(
            "let c = color() let d = color()"
            "hstack(paint(paint(tile() c [C>R]) d [R>C]) paint(paint(tile() c [L>C]) d [C>L]))"
        )
    )
    mesh.spawn(ORIGIN, core("c", "d"))
    mesh.spawn((1, 0), core("d", "c"))
    error = stall(mesh)
    assert "a deadlock" in str(error)
    assert all(one.waits_for is not None for one in error.blocked)


@pytest.mark.parametrize(
    ("rules", "operation", "words"),
    [
        (("[R>C]", "[R>L]", None), Receive("c"), "no rule at PE (2, 0)"),
        (("[R>C]", "[C>]"), Receive("c"), "not sending to L"),
        (("[L>C]",), Receive("c"), "edge of the mesh"),
        (("[R>RC]", "[L>L]"), Receive("c"), "empty loop"),
        (("[C>C]",), Resume("c"), "waits for a teardown"),
        (("[C>C]",), Send("c", [1]), "nothing more to read"),
        ((None,), Send("c", [1]), "[Q9]"),
    ],
)
def test_why_a_core_waits(rules, operation, words):
    mesh = Mesh(row(*rules))
    mesh.spawn(ORIGIN, (step for step in [operation]))
    assert words in str(stall(mesh))


@pytest.mark.parametrize(
    "operation",
    [
        Send("c", [1.5]),
        Send("c", [1 << 32]),
        Send("c", np.array([-(1 << 40)])),
        Send("c", 5),
        Send("other", [1]),
        Send("c", [], flip=True),
        Receive("c", 3, add=[1]),
        Receive("c", -1),
        Resume("c", "[C>R|R]"),
        "send",
    ],
)
def test_a_programs_mistake_names_its_pe(operation):
    mesh = Mesh(row("[C>C]"))
    mesh.spawn(ORIGIN, (step for step in [operation]))
    with pytest.raises(InputError, match=r"PE \(0, 0\), in cycle 0"):
        mesh.run()


def test_a_large_mesh_with_one_busy_row_takes_little_memory():
    tracemalloc.start()
    try:
        mesh = Mesh(
            fabric.loads("let c = color() paint(rect(0 0 512 512) c [L>R])", profile="wse2")
        )
        mesh.attach((-1, 7))
        mesh.attach((512, 7))
        mesh.send((-1, 7), "c", range(9))
        run = mesh.run()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert run.received == {(512, 7): {"c": list(range(9))}}
    assert (run.link_load[7, :, 0] == 9).all()
    assert run.hops == 9 * 512
    assert peak < 300 << 20
