import numpy as np
import pytest

from prism.backends.numpy import NumpyBackend
from prism.errors import NotRepresentableError
from tests.oracle import assert_same_bits, expected_sum, random_values

LANES = 600_001


def test_a_sum_shared_between_two_threads_has_the_same_bits():
    rng = np.random.default_rng(0)
    short = [random_values(rng, np.float32, 997, "sparse") for _ in range(3)]
    total = NumpyBackend(cores=8).add([np.resize(term, LANES) for term in short])
    expected = np.resize(expected_sum(short), LANES)
    assert_same_bits(total.round(np.empty(LANES, np.float32)), expected)


def test_an_error_in_the_other_thread_is_raised():
    term = np.zeros(LANES, np.int8)
    term[-1] = 100
    with pytest.raises(NotRepresentableError):
        NumpyBackend(cores=8).add([term, term]).round(np.empty(LANES, np.int8))
