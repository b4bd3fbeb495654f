"""A call that goes wrong before it is sent must not let the next one pair with the others'."""

import asyncio

import numpy as np
import pytest

import prism
from tests.cluster.support import on_every_rank, outcome

ONE, HUNDRED = np.float32(1), np.float32(100)


@pytest.fixture(scope="module")
def cluster():
    with prism.Cluster(2) as running:
        yield running


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_a_generator_that_raises_fails_the_call_on_every_rank(cluster, kind):
    def terms():
        yield ONE
        raise kind("lost")

    def work(comm):
        if comm.rank:
            with pytest.raises(kind):
                comm.allreduce_terms(terms())
        else:
            with pytest.raises(prism.InputError, match=rf"{kind.__name__}\('lost'\) \(at rank 1"):
                comm.allreduce_terms([ONE])
        return comm.allreduce_terms([HUNDRED])

    assert on_every_rank(cluster, work, group=kind.__name__) == [200, 200]


def test_a_task_cancelled_before_it_starts_fails_on_every_rank(cluster):
    async def work(rank):
        async with prism.connect_async(cluster.address, rank, group="cancel") as comm:
            first = asyncio.create_task(comm.allreduce(ONE))
            if rank:
                first.cancel()
            return await asyncio.gather(first, comm.allreduce(HUNDRED), return_exceptions=True)

    async def main():
        return await asyncio.gather(work(0), work(1))

    (told, total), (cancelled, same) = asyncio.run(main())
    assert "cancelled (at rank 1)" in str(told)
    assert isinstance(cancelled, asyncio.CancelledError)
    assert total == same == 200


def test_listing_every_rank_is_the_default_group(cluster):
    async def work(rank, ranks):
        async with prism.connect_async(cluster.address, rank, ranks=ranks) as comm:
            return await comm.allreduce(ONE, timeout=np.float32(30))

    async def main():
        return await asyncio.gather(work(0, None), work(1, [1, 0, 1]))

    assert asyncio.run(main()) == [2, 2]


@pytest.mark.parametrize(
    "options",
    [{"window_frames": 1.5}, {"window_frames": 0}, {"mtu": 1500.0}, {"seed": "a"}, {"faults": {}}],
)
def test_unusable_settings_are_named(options):
    with pytest.raises(prism.InputError, match=min(options)):
        prism.Cluster(2, **options)


def test_numpy_integers_are_settings_too():
    with prism.Cluster(2, mtu=np.int64(1500), window_frames=np.int64(2)) as running:
        assert (running.allreduce([np.ones(9000, np.float32)] * 2) == 2).all()


def test_connect_names_an_unusable_timeout(cluster):
    assert "timeout is None" in str(outcome(prism.connect, cluster.address, 0, timeout=None))
