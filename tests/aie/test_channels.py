"""Streams move runs of words. They must stop exactly where FIFOs that move single words would."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from prism.aie.channels import Stream
from prism.aie.scheduler import Process, Scheduler

COUNTS = st.lists(st.integers(1, 30), max_size=5)


def word_by_word(writes, hops, reads, depths):
    """The words that each stage has passed on when nothing can move."""
    quotas = [sum(writes), *(sum(counts) for counts in hops), sum(reads)]
    moved = [0] * len(quotas)
    while True:
        before = list(moved)
        for n, quota in enumerate(quotas):
            has_data = n == 0 or moved[n] < moved[n - 1]
            has_room = n == len(depths) or moved[n] - moved[n + 1] < depths[n]
            moved[n] += moved[n] < quota and has_data and has_room
        if moved == before:
            return moved, quotas


@settings(max_examples=400)
@given(COUNTS, st.lists(COUNTS, max_size=3), COUNTS, st.randoms(use_true_random=False))
def test_a_chain_of_forwarders_holds_no_more_than_its_fifos(writes, hops, reads, random):
    scheduler = Scheduler()
    depths = [random.randint(1, 9) for _ in range(len(hops) + 1)]
    streams = [Stream(scheduler, "", depth) for depth in depths]
    received = []

    async def write():
        for run in np.split(np.arange(sum(writes), dtype=np.uint32), np.cumsum(writes)):
            await streams[0].write(run)

    async def forward(n):
        for count in hops[n]:
            await streams[n].forward(streams[n + 1], count)

    async def read():
        for count in reads:
            received.extend((await streams[-1].read(count))[0])

    order = random.sample(range(len(hops) + 2), len(hops) + 2)
    stages = [(Process(""), work) for work in (write(), *map(forward, range(len(hops))), read())]
    for index in order:
        scheduler.start(*stages[index])
    scheduler.run()
    scheduler.close()
    moved, quotas = word_by_word(writes, hops, reads, depths)
    assert [stream.usage().level for stream in streams] == list(-np.diff(moved))
    assert [process.done for process, _ in stages] == list(np.equal(moved, quotas))
    assert received == list(range(moved[-1] - streams[-1].taken))
