"""Data from the host reaches the array with the bits that were meant, or is refused."""

import numpy as np
import pytest

from prism import aie
from tests.aie.graphs import one_kernel, result


def test_a_header_of_any_integer_type_is_one_word():
    for word in np.array([aie.Header(0).word]), np.uint32([aie.Header(0).word]).view("i4"):
        assert aie.Traffic.of_packets([(word[0], [5])]).words.tolist() == [0x8FFF0000, 5]


@pytest.mark.parametrize("data", [[1 + 2j], [np.complex64(1 + 2j)]])
def test_plain_complex_numbers_keep_both_parts(data):
    assert aie.Traffic.of_packets([(0, data)]).words[1:].view("f4").tolist() == [1, 2]


def test_traffic_carries_the_bits_of_any_array():
    floats = np.arange(16, dtype=np.float32)[::2]
    assert result(one_kernel(), aie.Traffic(floats), dtype="float") == floats.tolist()


@pytest.mark.parametrize("ends", [(0,), (2, 2), (3, 1), (5,)])
def test_packets_end_in_order_within_the_words(ends):
    with pytest.raises(aie.GraphError, match="must rise, from 1 to 4"):
        aie.Traffic(np.zeros(4, np.uint32), ends)


@pytest.mark.parametrize("data", [[1j] * 8, ["1"] * 8, [None] * 8])
def test_feed_takes_only_numbers_that_the_plio_can_carry(data):
    with pytest.raises(aie.GraphError, match="cannot hold"):
        result(one_kernel(x=aie.input_buffer(8, "float")), data)


@pytest.mark.parametrize(
    ("value", "message"), [(2.5, "cannot hold"), (2**40, "cannot hold"), ([1, 2, 3], "has shape")]
)
def test_an_update_that_does_not_fit_is_refused(value, message):
    graph = one_kernel(lambda x, y, gain: None, gain=aie.parameter([1, 2]))
    with aie.Emulator(graph) as emulator:
        with pytest.raises(aie.GraphError, match=message):
            emulator.update(graph.nodes["k"]["gain"], value)
        assert emulator.read(graph.nodes["k"]["gain"]).tolist() == [1, 2]
