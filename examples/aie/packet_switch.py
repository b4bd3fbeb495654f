"""Four kernels behind one input and one output stream. Each takes packets of eight words."""

from prism import aie


def increment(x, y):
    y[:] = x + 1


def double(x, y):
    y[:] = 2 * x


def conjugate(x, y):
    y[:] = x * [1, -1]


graph = aie.Graph()
split = graph.pktsplit("split", 4)
merge = graph.pktmerge("merge", 4, ids=[3, 2, 1, 0])
graph.connect(graph.input_plio("Datain0"), split)
graph.connect(merge, graph.output_plio("Dataout0"))

work = [(increment, "int32"), (double, "int32"), (double, "float32"), (conjugate, "cint16")]
for branch, (function, dtype) in enumerate(work):
    kernel = graph.kernel(
        f"core{branch}",
        function,
        tile=(24, branch),
        x=aie.input_buffer(8, dtype),
        y=aie.output_buffer(8, dtype),
    )
    graph.connect(split[branch], kernel["x"])
    graph.connect(kernel["y"], merge[branch])
