"""Buffers, locks, streams, parameters and the life of a graph."""

import numpy as np
import pytest

from prism import aie
from tests.aie.graphs import between_plios, copier, copy, one_kernel, result, run

ASYNC = {
    "x": aie.input_buffer(4, asynchronous=True),
    "y": aie.output_buffer(4, asynchronous=True),
}


def test_iterations_leave_the_rest_of_the_input():
    emulator = run(one_kernel(), range(100), 2)
    assert emulator.output("out").samples("int32").tolist() == list(range(16))
    assert emulator.runs() == {"k": 2}
    assert emulator.unread() == {"in": 100 - 4 * 8}  # Ping and pong are full again.


def test_buffers_of_different_sizes_regroup_the_stream():
    def total(x, y):
        y[0] = x.sum()

    graph = aie.Graph()
    first = copier(graph, "first", 2)
    between_plios(graph, first, copier(graph, "second", 6, function=total, y=aie.output_buffer(1)))
    assert result(graph, range(12)) == [15, 51]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float", "cfloat", "cint16"])
def test_sample_types(dtype):
    def double(x, y):
        y[:] = x + x

    graph = one_kernel(double, x=aie.input_buffer(8, dtype), y=aie.output_buffer(8, dtype))
    data = np.arange(16).reshape(8, 2) if dtype == "cint16" else np.arange(8)
    assert result(graph, data, dtype=dtype) == (2 * data).tolist()


def test_an_asynchronous_port_is_acquired_any_number_of_times():
    async def sum_three(x, y):
        await y.acquire()
        for _ in range(3):
            await x.acquire()
            y.data[:] += x.data
            x.release()
        y.release()

    expected = np.arange(24).reshape(2, 3, 4).sum(axis=1).ravel().tolist()
    assert result(one_kernel(sum_three, **ASYNC), range(24)) == expected


async def touch(x, y):
    print(x.data)


async def touch_after_release(x, y):
    await y.acquire()
    y.release()
    y.data[:] = 0


async def acquire_twice(x, y):
    await x.acquire()
    await x.acquire()


async def release_unheld(x, y):
    y.release()


async def divide(x, y):
    print(1 // 0)


async def give_back(x, y):
    return 1


async def sleep(x, y):
    import asyncio

    await asyncio.sleep(0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (touch, r"k.x is touched without its lock; `await x.acquire\(\)` first"),
        (touch_after_release, "k.y is touched without its lock"),
        (acquire_twice, "k.x is acquired twice"),
        (release_unheld, "k.y is released without its lock"),
        (divide, r"kernel k failed in run 1, at .*test_kernels.py, line \d+: ZeroDivisionError"),
        (give_back, "returned a value"),
        (sleep, "k awaits something other than"),
    ],
)
def test_misuse_is_named(function, message):
    with pytest.raises(aie.KernelError, match=message):
        run(one_kernel(function, **ASYNC), range(8), 1)


def test_parameters_last_and_the_host_changes_them():
    def scale(x, y, gain, calls):
        y[:] = gain * x
        calls += 1

    graph = one_kernel(scale, 2, gain=aie.parameter(2), calls=aie.parameter([0]))
    kernel = graph.nodes["k"]
    emulator = aie.Emulator(graph)
    for _ in range(2):  # init() starts afresh.
        emulator.init()
        emulator.feed("in", [1, 2, 3, 4])
        emulator.run(1)
        emulator.wait()
        emulator.update(kernel["gain"], 10)
        emulator.run(1)
        emulator.end()
        assert emulator.output("out").samples("int32").tolist() == [2, 4, 30, 40]
        assert emulator.read(kernel["calls"]).tolist() == [2]
    with pytest.raises(aie.GraphError, match="has ended"):
        emulator.run(1)


def test_broadcast_reaches_buffers_streams_and_plios():
    async def relay(x, y):
        y[:] = await x.read(3)

    graph = aie.Graph()
    source = graph.input_plio("in")
    sinks = [copier(graph, "a", 4), copier(graph, "b", 4), copier(graph, "c", 6)]
    sinks.append(copier(graph, "d", 3, function=relay, x=aie.input_stream()))
    graph.connect(source, *sinks, graph.output_plio("out"))
    for sink in sinks:
        graph.connect(sink, graph.output_plio(f"out_{sink}"))
    emulator = run(graph, range(240))
    for name in ("out", "out_a", "out_b", "out_c", "out_d"):
        assert emulator.output(name).words.tolist() == list(range(240))


def test_kernels_on_a_tile_run_in_turn_producer_first():
    order = []

    def logging(name):
        def kernel(x, y):
            order.append(name)
            y[:] = x

        return kernel

    graph = aie.Graph()
    late, early = (
        copier(graph, name, function=logging(name), tile=(3, 3), ratio=0.4)
        for name in ("late", "early")
    )
    assert result(between_plios(graph, early, late), range(24)) == list(range(24))
    assert order == ["early", "late"] * 3


def gang_graph(vectorized, sizes, hold=False):
    async def weigh(x, shared, y, count):
        sizes.append(len(x) if vectorized else 1)
        for _ in range(3):
            if shared.held:
                shared.release()
            await shared.acquire()
            count += 1
            y += x * shared.data * count
            if not hold:
                shared.release()

    graph = aie.Graph()
    common = graph.input_plio("common")
    for n in range(3):
        ports = {"shared": aie.input_buffer(4, asynchronous=True), "count": aie.parameter([n])}
        kernel = copier(graph, f"k{n}", 4, function=weigh, vectorized=vectorized, **ports)
        graph.connect(graph.input_plio(f"in{n}"), kernel["x"])
        graph.connect(common, kernel["shared"])
        graph.connect(kernel, graph.output_plio(f"out{n}"))
    return graph


@pytest.mark.parametrize("hold", [False, True])
def test_a_gang_gives_what_its_members_would_alone(hold):
    outputs, sizes = {}, {False: [], True: []}
    for vectorized in (False, True):
        with aie.Emulator(gang_graph(vectorized, sizes[vectorized], hold)) as emulator:
            emulator.feed("common", range(24))
            for n in range(3):
                emulator.feed(f"in{n}", range(n, n + 8))
            emulator.run(2)
        outputs[vectorized] = [emulator.output(f"out{n}").words.tolist() for n in range(3)]
    assert outputs[True] == outputs[False] and len(outputs[True][0]) == 8
    assert sizes[True][0] == 3


def test_a_late_member_does_not_hold_a_gang_back():
    """The second kernel's input is the first one's output, so they can never run together."""
    graph = aie.Graph()
    chain = [copier(graph, name, vectorized=True) for name in "ab"]
    assert result(between_plios(graph, *chain), range(40)) == list(range(40))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: copier(g, "k", x=aie.input_stream()), "define it with `async def`"),
        (lambda g: g.kernel("k", copy, x=aie.input_buffer(1)), "missing a required argument: 'y'"),
        (lambda g: copier(g, "k", y=3), "declare it with input_buffer"),
        (lambda g: copier(g, "<k>"), "is no name"),
        (lambda g: [copier(g, "k"), copier(g, "k")], "already has a node called k"),
        (lambda g: copier(g, "k")["z"], "no port 'z'; it has x, y"),
        (lambda g: aie.input_buffer(3, "int8"), "whole 32-bit words"),
        (lambda g: aie.input_buffer(3, float), "no sample type"),
        (lambda g: g.pktsplit("s", 33), "choose 1 to 32"),
        (lambda g: g.input_plio("p", bits=48), "choose 32, 64 or 128"),
        (lambda g: g.input_plio("p", mhz=501), "at most half"),
        (lambda g: g.connect(g.output_plio("p"), copier(g, "k")), "takes the source first"),
        (lambda g: g.connect(g.pktsplit("s", 2), copier(g, "k")), r"such as s\[0\]"),
        (lambda g: [copier(g, "k"), aie.Emulator(g)], "k.x is not connected"),
        (lambda g: aie.Emulator(g), "the graph is empty"),
    ],
)
def test_a_malformed_graph_is_refused(build, message):
    with pytest.raises(aie.GraphError, match=message):
        build(aie.Graph())


def test_feed_never_changes_a_value():
    with pytest.raises(aie.GraphError, match="carries int32, which cannot hold"):
        run(one_kernel(), [0.5] * 8)


def test_a_graph_without_input_needs_a_count():
    graph = aie.Graph()
    source = graph.kernel("k", lambda y: y.fill(7), y=aie.output_buffer(2))
    graph.connect(source, graph.output_plio("out"))
    assert result(graph, iterations=2) == [7] * 4
    with pytest.raises(aie.GraphError, match="give a number of iterations"):
        run(graph)


def test_a_token_left_in_a_feedback_loop_is_no_deadlock():
    async def running_total(x, y, before, after, started):
        y[:] = x + (await before.read(1) if started else 0)
        await after.write(y)
        started[...] = 1

    graph = aie.Graph()
    loop = {"before": aie.input_stream(), "after": aie.output_stream()}
    kernel = copier(graph, "k", 1, function=running_total, started=aie.parameter(0), **loop)
    graph.connect(graph.input_plio("in"), kernel["x"])
    graph.connect(kernel["y"], graph.output_plio("out"))
    graph.connect(kernel["after"], kernel["before"])
    assert result(graph, [1, 2, 3, 4]) == [1, 3, 6, 10]
