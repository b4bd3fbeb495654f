import asyncio
import socket

import numpy as np
import pytest

import prism
from prism.cluster.channel import require_one_dialect
from tests.cluster.support import LINKS, on_every_rank, outcome, wait_for
from tests.oracle import TYPES, assert_same_bits, element, expected_sum, random_values, true_sums


@pytest.fixture(scope="module", params=LINKS)
def cluster(request):
    with prism.Cluster("2x2", link=request.param) as running:
        yield running


def inputs(dtype=np.float32, count=5000, kind="sparse", seed=0):
    rng = np.random.default_rng(seed)
    return [random_values(rng, dtype, count, kind) for _ in range(4)]


@pytest.mark.parametrize("name", ["FP16", "BF16", "FP32"])
@pytest.mark.parametrize("partial", ["kulisch", "auto"])
def test_every_rank_gets_the_correctly_rounded_sum(cluster, name, partial):
    arrays = [array.reshape(50, 100) for array in inputs(TYPES[name], kind="bits")]
    expected = expected_sum(arrays)
    for result in on_every_rank(cluster, lambda c: c.allreduce(arrays[c.rank], partial=partial)):
        assert_same_bits(result, expected)


def test_long_vectors_stream_through_many_windows(cluster):
    arrays = inputs(count=1001)
    expected = np.resize(expected_sum(arrays), 1_500_001)
    assert_same_bits(cluster.allreduce([np.resize(a, 1_500_001) for a in arrays]), expected)


def test_result_types(cluster):
    arrays = [inputs(dtype, 300)[0] for dtype in TYPES.values()]
    assert_same_bits(cluster.allreduce(arrays), expected_sum(arrays, np.float32))
    assert_same_bits(cluster.allreduce(arrays, "bfloat16"), expected_sum(arrays, TYPES["BF16"]))
    wide = cluster.allreduce(arrays, "kulisch", kulisch_bits=4096)
    assert wide.tobytes() == b"".join(element(each, 4096) for each in true_sums(arrays))
    halves = [np.full(3, 0.5, np.float32)] * 4
    assert_same_bits(cluster.allreduce(halves, "auto"), np.full(3, 2, np.int8))


def test_a_long_auto_result_whose_formats_keep_changing(cluster):
    wide, narrow = inputs(count=1001, kind="normal"), inputs(np.float16, 1001)
    kinds = [wide, [np.float32(x.astype(np.float32) > 0) for x in narrow], inputs(count=1001)]
    arrays = [np.concatenate([np.tile(kind[r], 30) for kind in kinds * 2]) for r in range(4)]
    once = b"".join(b"".join(element(s, 280) for s in true_sums(kind)) * 30 for kind in kinds)
    assert cluster.allreduce(arrays, "auto", kulisch_bits=280).tobytes() == once * 2


def test_a_result_too_wide_to_store_fails_only_its_call(cluster):
    def work(comm):
        x, narrow = np.ones(3_000_000, np.float32), {"kulisch_bits": 100}
        error = outcome(comm.allreduce, x / 3, "auto", accumulator="fp32_arrival", **narrow)
        return type(error), comm.allreduce(x[0])

    assert on_every_rank(cluster, work) == [(prism.NotRepresentableError, 4)] * 4


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1,)])
def test_scalars_and_empty_arrays_keep_their_shape(cluster, shape):
    x = np.ones(shape, np.float16)
    for result in on_every_rank(cluster, lambda comm: comm.allreduce(x)):
        assert_same_bits(result, np.full(shape, 4, np.float16))


def test_reduce_gives_the_sum_to_the_root_alone(cluster):
    arrays = inputs()
    results = on_every_rank(cluster, lambda comm: comm.reduce(arrays[comm.rank], root=2))
    assert_same_bits(results.pop(2), expected_sum(arrays))
    assert results == [None] * 3


def test_out_may_be_the_input_overlap_it_or_have_any_layout(cluster):
    arrays = inputs(count=20_000)

    def work(comm):
        room = np.append(arrays[comm.rank], np.float32(0))
        x, out = [
            (room[:-1], room[:-1]),
            (room[:-1], room[1:]),
            (room[:-1].astype(">f4"), np.empty(20_000, ">f4")),
            (np.repeat(room[:-1], 2)[::2], np.empty(40_000, np.float32)[::2]),
        ][comm.rank]
        assert comm.allreduce(x, out=out) is out
        return out.astype(np.float32)

    expected = expected_sum(arrays)
    for result in on_every_rank(cluster, work):
        assert_same_bits(result, expected)


def test_repeated_and_changing_shapes_and_nothing_left_afterwards(cluster):
    lengths = [3] * 150 + [5, 7, 3000] * 10 + list(range(1, 15))

    def work(comm):
        arrays = (np.full(n, call + comm.rank, np.float32) for call, n in enumerate(lengths))
        return [comm.allreduce(array).tolist() for array in arrays]

    expected = [[4 * call + 6] * n for call, n in enumerate(lengths)]
    assert on_every_rank(cluster, work) == [expected] * 4
    wait_for(lambda: not any(report["contexts"] for report in cluster.counters().values()))


@pytest.mark.parametrize(
    ("odd_call", "side"),
    [
        (lambda comm: comm.allreduce(np.ones((2, 3), "f4")), "allreduce of float32 (2, 3)"),
        (lambda comm: comm.allreduce(np.ones(6, "f2")), "allreduce of float16 (6,)"),
        (lambda comm: comm.reduce(np.ones(6, "f4")), "reduce to rank 0 of float32 (6,)"),
    ],
)
@pytest.mark.parametrize("earlier_calls", [0, 10])
def test_a_disagreement_raises_on_every_rank_and_shows_both_sides(
    cluster, odd_call, side, earlier_calls
):
    x = np.ones(6, np.float32)

    def work(comm):
        for _ in range(earlier_calls):
            comm.allreduce(x)
        error = outcome(odd_call, comm) if comm.rank == 3 else outcome(comm.allreduce, x)
        return error, comm.allreduce(x)

    for error, next_result in on_every_rank(cluster, work):
        assert isinstance(error, prism.MismatchError)
        assert f"called allreduce of float32 (6,), but rank 3 called {side}" in str(error)
        assert next_result.tolist() == [4] * 6


def test_unusable_arguments_at_one_rank_fail_that_call_everywhere(cluster):
    def work(comm):
        error = outcome(comm.allreduce, np.ones(2, "f8" if comm.rank == 1 else "f4"))
        return error, comm.allreduce(np.float32(comm.rank))

    for error, next_result in on_every_rank(cluster, work):
        assert isinstance(error, prism.InputError) and "is float64" in str(error)
        assert next_result == 6


def test_an_int8_overflow_fails_everywhere_and_a_wider_type_works(cluster):
    x = np.full(10, 100, np.int8)

    def work(comm):
        return outcome(comm.reduce, x), comm.allreduce(x, np.float16)

    for error, wider in on_every_rank(cluster, work):
        assert isinstance(error, prism.NotRepresentableError) and "a sum is 400" in str(error)
        assert wider.tolist() == [400] * 10


def test_a_subgroup_sums_only_its_ranks(cluster):
    for ranks in ([0, 1], [1, 2], [3]):
        results = on_every_rank(cluster, lambda c: c.allreduce(np.int8(c.rank)), ranks, ranks=ranks)
        assert results == [sum(ranks)] * len(ranks)


def test_asyncio_calls_overlap_and_can_be_cancelled(cluster):
    batches = [inputs(count=count, seed=count) for count in (3000, 1, 700, 3000)] * 40

    async def rank(number):
        async with prism.connect_async(cluster.address, number) as comm:
            results = await asyncio.gather(*(comm.allreduce(batch[number]) for batch in batches))
            if number == 0:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(comm.allreduce(batches[1][0]), 0.01)
                cancelled.set()
            else:
                await cancelled.wait()
                with pytest.raises(prism.OperationError, match="was cancelled"):
                    await comm.allreduce(batches[1][0])
            return [*results, await comm.reduce(batches[0][number])]

    async def everyone():
        return await asyncio.gather(*map(rank, range(4)))

    cancelled = asyncio.Event()
    expected = [expected_sum(batch) for batch in batches[:4]]
    for results in asyncio.run(everyone()):
        for index, result in enumerate(results):
            if result is not None:
                assert_same_bits(result, expected[index % 4])


def test_joining_wrongly_is_explained(cluster):
    with pytest.raises(prism.InputError, match="there is no rank 4"):
        prism.connect(cluster.address, 4)
    with prism.connect(cluster.address, 0), pytest.raises(prism.InputError, match="already"):
        prism.connect(cluster.address, 0)
    with pytest.raises(prism.InputError, match="must look like"):
        prism.connect("nowhere", 0)
    with socket.socket() as unused, pytest.raises(prism.LinkError, match="cannot reach"):
        unused.bind(("127.0.0.1", 0))
        prism.connect(f"127.0.0.1:{unused.getsockname()[1]}", 0, timeout=0.2)


@pytest.mark.parametrize("theirs, age", [(1, "a newer"), (99, "an older")])
def test_a_release_with_other_shm_records_is_refused_at_once(monkeypatch, theirs, age):
    with prism.Cluster("1", link="shm") as running:
        with monkeypatch.context() as patch:
            patch.setattr("prism.links.shm.ShmLink.dialect", theirs)
            with pytest.raises(prism.InputError, match=f"the manager runs {age} release of prism"):
                prism.connect(running.address, 0)
        with prism.connect(running.address, 0) as comm:
            assert comm.allreduce(np.float32(3)) == 3


def test_a_member_refuses_a_manager_that_is_too_old_to_check():
    require_one_dialect({"dialect": 1}, {"ranks": [0]})
    with pytest.raises(prism.InputError, match="an older release"):
        require_one_dialect({"dialect": 2}, {"ranks": [0]})
