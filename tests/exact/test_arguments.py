import numpy as np
import pytest

import prism

TERMS = [np.float32([1])]


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((TERMS, "kulisch"), {"kulisch_bits": 300.0}, "must be an integer"),
        ((TERMS, "f4,,"), {}, "the result type cannot be f4,,"),
        ((np.array(1, np.float32),), {}, "expected a list of arrays"),
    ],
)
def test_unusable_arguments_are_named(arguments, options, words):
    with pytest.raises(prism.InputError, match=words):
        prism.exact_sum(*arguments, **options)


def test_a_width_may_be_a_narrow_numpy_integer():
    assert prism.exact_sum(TERMS, "kulisch", kulisch_bits=np.uint8(250)).shape == (1, 33)
