"""Small graphs that several test files use."""

import numpy as np

from prism import aie


def copy(x, y):
    y[:] = x


def copier(graph, name, size=8, **options):
    ports = {"x": aie.input_buffer(size), "y": aie.output_buffer(size)}
    return graph.kernel(name, options.pop("function", copy), **{**ports, **options})


def between_plios(graph, *chain, suffix=""):
    nodes = [graph.input_plio(f"in{suffix}"), *chain, graph.output_plio(f"out{suffix}")]
    for index in range(len(nodes) - 1):
        graph.connect(nodes[index], nodes[index + 1])
    return graph


def one_kernel(function=copy, size=8, **options):
    graph = aie.Graph()
    return between_plios(graph, copier(graph, "k", size, function=function, **options))


def switched(size=8, split_ids=None, merge="pktmerge", **merge_options):
    """Kernel k adds 100 * (k + 1), so the output shows where a packet went."""
    graph = aie.Graph()
    split = graph.pktsplit("split", 4, ids=split_ids)
    joined = getattr(graph, merge)("merge", 4, **merge_options)
    graph.connect(graph.input_plio("in"), split)
    graph.connect(joined, graph.output_plio("out"))
    for k in range(4):

        def add(x, y, k=k):
            y[:] = x + 100 * (k + 1)

        kernel = copier(graph, f"k{k}", size, function=add, tile=(24, k))
        graph.connect(split[k], kernel)
        graph.connect(kernel, joined[k])
    return graph


def packets(ids, size=8):
    return aie.Traffic.of_packets(
        [(aie.Header(id_).word, np.full(size, n, np.int32)) for n, id_ in enumerate(ids)]
    )


def run(graph, data=None, iterations=None, **options):
    with aie.Emulator(graph, **options) as emulator:
        if data is not None:
            emulator.feed("in", data)
        emulator.run(iterations)
    return emulator


def result(graph, data=None, iterations=None, dtype=np.int32, **options):
    return run(graph, data, iterations, **options).output("out").samples(dtype).tolist()
