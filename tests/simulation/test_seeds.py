import io

import numpy as np
import pytest

import prism
from prism.protocol.receiver import Receiver
from tests.oracle import assert_same_bits, expected_sum, random_values
from tests.simulation.checker import check_seed


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_seeds(first):
    for seed in range(first, first + 50):
        check_seed(seed)


def test_a_seed_gives_the_same_capture_every_time():
    captures = [io.BytesIO(), io.BytesIO()]
    for capture in captures:
        check_seed(7, capture)
    assert captures[0].getvalue() == captures[1].getvalue() and captures[0].tell() > 1000


def test_the_checker_catches_a_double_count(monkeypatch):
    admit = Receiver._admit

    def add_duplicates(receiver, piece, outbox):
        for index, held in enumerate(receiver.ready):
            if held[:2] == piece[:2] and isinstance(held.values, np.ndarray):
                with np.errstate(all="ignore"):
                    receiver.ready[index] = held._replace(values=held.values + piece.values)
        admit(receiver, piece, outbox)

    monkeypatch.setattr(Receiver, "_admit", add_duplicates)
    with pytest.raises(AssertionError, match="wrong result") as caught:
        for seed in range(100):
            check_seed(seed)
    assert f"python -m tests.simulation {seed} --pcap" in caught.value.__notes__[0]


def test_the_checker_catches_a_lost_credit_update(monkeypatch):
    release = Receiver.release

    def lose_the_third(receiver, position):
        if receiver._released < 2:
            release(receiver, position)

    monkeypatch.setattr(Receiver, "release", lose_the_third)
    with pytest.raises(AssertionError, match="timed out after 20"):
        for seed in range(100):
            check_seed(seed)


def test_256_ranks_in_three_levels():
    rng = np.random.default_rng(256)
    arrays = [random_values(rng, np.float32, 500, "sparse") for _ in range(256)]
    with prism.Cluster("4x8x8", "sim", mtu=1500, faults=prism.Faults(loss=0.02)) as cluster:
        assert_same_bits(cluster.allreduce(arrays), expected_sum(arrays))
