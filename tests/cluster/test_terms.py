"""Sums of several terms a rank: `PartialSum` and `allreduce_terms`."""

import asyncio
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

import prism
from prism.exact import Sum
from tests.cluster.support import LINKS, on_every_rank
from tests.oracle import (
    TYPES,
    assert_same_bits,
    element,
    expected_sum,
    random_values,
    true_sums,
)
from tests.support import shared

TOP = np.finfo(np.float32).max


def running_sum(terms):
    total = prism.PartialSum()
    for term in terms:
        total.add(term)
    return total


def awkward_terms(count, lanes=300):
    rng = np.random.default_rng(count)
    edges = np.float32([0, -0.0, TOP, -TOP, 1, -1, 2.0**-24, 2.0**-149, 2.0**60, -(2.0**60)])
    terms = [
        np.concatenate(
            [random_values(rng, np.float32, lanes, kind) for kind in ("normal", "sparse", "bits")]
            + [rng.choice(edges, lanes), np.float32([-0.0, 0, np.inf])]
        )
        for _ in range(count)
    ]
    terms[-1][: 2 * lanes : 7] = -terms[0][: 2 * lanes : 7]
    return terms


@pytest.mark.parametrize("count", [1, 2, 3, 40])
@pytest.mark.parametrize("collect", [running_sum, prism.PartialSum.of])
def test_a_partial_sum_loses_nothing(count, collect):
    terms = awkward_terms(count)
    elements = Sum(collect(terms).terms).to_elements(290)
    assert [row.tobytes() for row in elements] == [element(s, 290) for s in true_sums(terms)]


def test_an_array_of_many_short_terms_loses_nothing_and_takes_more():
    terms = awkward_terms(101, lanes=60)
    total = prism.PartialSum.of(np.stack(terms[:100]))
    for count in (100, 101):
        elements = Sum(total.terms).to_elements(290)
        assert total.count == count
        assert list(map(bytes, elements)) == [element(s, 290) for s in true_sums(terms[:count])]
        total.add(terms[100])


@pytest.mark.parametrize("bits", [278, 280, 281, 288, 4096])
def test_elements_hold_every_exponent_and_a_few_long_sums(bits):
    powers = 2.0 ** np.arange(-149, 127)
    high = np.float32([*powers, *-powers, *(powers * 1.7), *(powers * -1.3), 0, -0.0, TOP, -TOP])
    low = np.where(np.abs(high) < TOP, high * np.float32(2.0**-28), 0)
    low[::50] = 2.0**-149
    elements = prism.exact_sum([high, low], "kulisch", kulisch_bits=bits)
    assert [row.tobytes() for row in elements] == [element(s, bits) for s in true_sums([high, low])]


def test_memory_does_not_grow_with_the_terms():
    rng, total, lanes = np.random.default_rng(0), prism.PartialSum(), 40_000
    tracemalloc.start()
    try:
        for _ in range(200):
            total.add(random_values(rng, np.float32, lanes, "sparse"))
            assert tracemalloc.get_traced_memory()[0] < 26 * lanes
    finally:
        tracemalloc.stop()


def test_terms_are_taken_as_they_are_when_added():
    def refilled():
        buffer = np.empty(20_000, np.float16)
        for value in (1, 2, 4):
            buffer[:] = value
            yield buffer

    for total in (running_sum(refilled()), prism.PartialSum.of(refilled())):
        assert set(Sum(total.terms).round(np.empty(20_000, np.float32))) == {7}


@pytest.fixture(scope="module", params=[("4", LINKS[0]), ("2x2", LINKS[1])], ids=str)
def cluster(request):
    with prism.Cluster(*request.param) as cluster:
        yield cluster


def dealt(terms, edges):
    return [terms[start:end] for start, end in pairwise(edges)]


@pytest.mark.parametrize("name", ["FP16", "BF16", "FP32"])
def test_the_elements_of_vectors_are_terms_too(cluster, name):
    values = random_values(np.random.default_rng(0), TYPES[name], 1000, "normal")
    hands = dealt(values, (0, 700, 700, 701, 1000))
    for result in on_every_rank(cluster, lambda comm: comm.allreduce_terms(hands[comm.rank])):
        assert_same_bits(result, expected_sum(list(values[:, None])).reshape(()))


def test_the_bits_do_not_depend_on_who_holds_the_terms(cluster):
    terms = [term.reshape(3, -1) for term in awkward_terms(24)]
    deals = [(0, 6, 12, 18, 24), (0, 0, 24, 24, 24), (0, 1, 2, 2, 24), (0, 6, 12, 18, 24)]

    def work(comm):
        hands = [dealt(terms, edges)[comm.rank] for edges in deals]
        forms = list, iter, running_sum
        return [comm.allreduce_terms(form(hand)) for hand in hands for form in forms]

    right = expected_sum(terms)
    for results in on_every_rank(cluster, work):
        for result in results:
            assert_same_bits(result, right)


def test_real_gradients(cluster):
    terms = [np.load(shared(f"gradients/rank{rank}.npy")) for rank in range(8)]
    hands, right = dealt(terms, (0, 3, 5, 6, 8)), expected_sum(terms)
    for result in on_every_rank(cluster, lambda c: c.allreduce_terms(running_sum(hands[c.rank]))):
        assert_same_bits(result, right)


def test_mixed_types_a_chosen_type_and_a_term_as_the_output(cluster):
    rng = np.random.default_rng(1)
    terms = [random_values(rng, dtype, 50) for _ in range(4) for dtype in TYPES.values()]

    def work(comm):
        hand = [term.copy() for term in terms[4 * comm.rank :][:4]]
        narrow = comm.allreduce_terms(hand, np.float16)
        return narrow, comm.allreduce_terms(hand), comm.allreduce_terms(hand, out=hand[3])

    for narrow, wide, in_place in on_every_rank(cluster, work):
        assert_same_bits(narrow, expected_sum(terms, np.float16))
        assert_same_bits(wide, expected_sum(terms, np.float32))
        assert_same_bits(in_place, wide)


def test_bad_terms_fail_every_rank_and_the_next_call_works(cluster):
    one = np.ones(3, np.float32)
    cases = [
        ([], [], "no rank gave a term"),
        ([one, one[:2]], [one], r"term 1 has shape \(2,\)"),
        ([one, np.ones(3)], [one], "term 1 is float64"),
        (7, [one], "expected a list of arrays"),
        ([one[:2]] * 2, [one], "ranks disagree"),
    ]

    def work(comm):
        for first, others, words in cases:
            with pytest.raises(prism.PrismError, match=words):
                comm.allreduce_terms(others if comm.rank else first)
        return comm.allreduce_terms([one] * comm.rank).tolist()

    assert on_every_rank(cluster, work) == [[6, 6, 6]] * 4


def test_asyncio_ranks(cluster):
    terms = awkward_terms(6, lanes=20)

    async def work(rank, hand):
        async with prism.connect_async(cluster.address, rank, group="asyncio") as comm:
            return await comm.allreduce_terms(hand)

    async def main():
        return await asyncio.gather(
            *map(work, range(4), dealt(terms, (0, 0, 1, 3, 6)), strict=True)
        )

    for result in asyncio.run(main()):
        assert_same_bits(result, expected_sum(terms))
