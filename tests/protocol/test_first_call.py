"""A rank can make calls before the manager has told it where their numbers start."""

import numpy as np
import pytest

from prism.cluster.calls import Request
from prism.protocol.messages import Announce, Fail, Resume
from prism.protocol.rank import Rank


@pytest.mark.parametrize("first", [0, 7])
def test_unusable_calls_keep_their_numbers(first):
    rank = Rank(1, bytes(6))
    for array in (np.float64(1), np.float32(1), np.float64(1)):
        rank.start(Request([0, 1]).of_array(array, None, None, None, None, {}).call, 0.0)
    rank.handle(Resume(first, None), 0.0)
    told = [(type(message), message.call - first) for message in rank.messages]
    assert told == [(Fail, 0), (Announce, 1), (Fail, 2)]
    assert "float64" in rank.messages[0].text
    assert (rank.first_open, rank.next_call) == (first + 1, first + 3)
