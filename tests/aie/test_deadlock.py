import runpy

import numpy as np
import pytest

from prism import aie
from prism.aie.nbody import Design, NBody, build_graph
from tests.aie.graphs import between_plios, copier, one_kernel, packets, run, switched
from tests.support import ROOT


def report(*arguments, **options):
    with pytest.raises(aie.DeadlockError) as caught:
        run(*arguments, **options)
    return str(caught.value)


def fork_and_join(fifo_depth):
    graph = runpy.run_path(str(ROOT / "examples/aie/deadlock.py"))["graph"]
    graph.nets[0].fifo_depth = fifo_depth
    return graph


def test_one_word_of_fifo_decides():
    assert report(fork_and_join(47), iterations=1).splitlines()[:3] == [
        "deadlock: these wait for each other in a cycle",
        "  fork waits to write fork.first -> join.first [63/63 words], read by join",
        "  join waits to read fork.second -> join.second [0/16 words], written by fork",
    ]
    emulator = run(fork_and_join(48), iterations=1)
    assert emulator.output("out").words.tolist() == list(range(0, 128, 2))


@pytest.mark.parametrize("iterations", [2, None])
def test_short_input(iterations):
    text = report(one_kernel(), range(13), iterations)
    assert "having 5 words of the 8 it needs" in text and "The input is short" in text


def test_a_missing_tlast():
    text = report(switched(), aie.Traffic(packets([2]).words[:5]))
    assert "the DMA into k2.x waits to read" in text and "The input is short" in text


def test_a_cycle_without_a_first_token():
    graph = aie.Graph()
    a, b = copier(graph, "a"), copier(graph, "b")
    graph.connect(a, b)
    graph.connect(b, a)
    text = report(graph, iterations=1)
    assert "a waits to read a.x [0/2 buffers], written by b" in text
    assert "write before it reads" in text


def test_unequal_rates():
    graph = aie.Graph()
    between_plios(graph, copier(graph, "a", 4), copier(graph, "b", 8))
    assert "a has run all its iterations, so the rates are unequal" in report(graph, range(99), 2)


def test_an_ordered_merge_that_waits_for_a_silent_branch():
    text = report(switched(merge="pktorderedmerge"), packets([0, 2]))
    assert "merge waits to read k1.y -> merge[1] [0/8 words]" in text


def test_a_stalled_packet_blocks_the_whole_merge():
    async def stall(y):
        await y.write_header()
        await y.write([1, 2])

    graph = aie.Graph()
    merge = graph.pktmerge("merge", 2)
    graph.connect(graph.kernel("stalled", stall, y=aie.output_stream()), merge[0])
    graph.connect(graph.kernel("good", lambda y: y.fill(1), y=aie.output_buffer(4)), merge[1])
    graph.connect(merge, graph.output_plio("out"))
    assert "merge waits to read stalled.y -> merge[0]" in report(graph, iterations=1)


def test_a_kernel_without_its_i_packet_stalls_the_broadcast_for_all():
    with aie.Emulator(build_graph(Design(instances=1))) as emulator:
        emulator.feed("in_i0", packets([0, 1, 3], 224))
        emulator.feed("in_j", np.ones(512))
        emulator.run(1)
        with pytest.raises(aie.DeadlockError) as caught:
            emulator.wait()
    text = str(caught.value)
    assert "waits to write cu0.nbody2.j [2/2 buffers], read by cu0.nbody2" in text
    assert "cu0.nbody2 waits to read cu0.nbody2.i [0/2 buffers]" in text
    assert set(emulator.runs().values()) == {0}
    levels = {use.name: use.level for use in emulator.usage()}
    assert [levels[f"cu0.nbody{k}.j"] for k in range(4)] == [0, 0, 2, 0]


def test_a_blocked_output_stops_receiver_merge_and_kernels():
    with aie.Emulator(switched(64)) as emulator:
        emulator.run(9)
        emulator.feed("in", packets([0, 1, 2, 3] * 9, 64))
        channels = [emulator.link(f"channel{n}") for n in range(4)]
        aie.s2mm_mp(emulator, channels[:3], 9 * 64)
        aie.packet_receiver(emulator, ["out"], channels, 64, rounds=9)
        with pytest.raises(aie.DeadlockError) as caught:
            emulator.wait()
    assert "packet_receiver waits to write channel3 [2/2 words]" in str(caught.value)
    assert "The output is blocked" in str(caught.value)
    assert max(emulator.runs().values()) <= 3


def test_the_table_shows_high_water_marks_and_stalls():
    host = NBody(Design(instances=1))
    host.step(np.ones((128, 7)))
    usage = {use.name: use for use in host.emulator.usage()}
    assert usage["cu0.nbody3.i"][1:5] == ("buffers", 2, 0, 1)
    assert usage["cu0.nbody3.j"].high_water == 2 and usage["cu0.nbody3.j"].full_stalls > 0
    assert usage["cu0.nbody3.j"][1:] == usage["cu0.nbody0.j"][1:]
    lines = aie.usage_table(host.emulator).splitlines()
    assert len(lines) == 1 + len(usage) and "high water" in lines[0]
