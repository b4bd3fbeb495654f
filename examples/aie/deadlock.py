"""A graph that works on unbounded FIFOs and hangs on real ones.

`fork` writes all of one stream before any of the other, and `join` reads them the other way round.
"""

import numpy as np

from prism import aie

FIFO_DEPTH = 0  # 48 more words are enough.


async def fork(first, second):
    await first.write(np.arange(64))
    await second.write(np.arange(64))


async def join(first, second, total):
    total[:] = await second.read(64) + await first.read(64)


graph = aie.Graph()
source = graph.kernel(
    "fork", fork, tile=(24, 0), first=aie.output_stream(), second=aie.output_stream()
)
sink = graph.kernel(
    "join",
    join,
    tile=(24, 1),
    first=aie.input_stream(),
    second=aie.input_stream(),
    total=aie.output_buffer(64),
)
graph.connect(source["first"], sink["first"], fifo_depth=FIFO_DEPTH)
graph.connect(source["second"], sink["second"])
graph.connect(sink["total"], graph.output_plio("out"))
