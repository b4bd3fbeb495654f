import math
from fractions import Fraction

import numpy as np
import pytest

from prism.capture.conform import oracle
from prism.exact import Format
from tests.oracle import TYPES, expected_sum, random_values
from tests.support import shared_lines


def wire(text):
    return text and bytes.fromhex(text)[::-1]


def test_it_agrees_with_the_reference_library():
    for line in shared_lines("vectors/sums.jsonl"):
        terms = [oracle.decode(wire(value), Format[name]) for name, value in line["inputs"]]
        total = oracle.add(terms)
        for name in TYPES:
            assert oracle.encode(total, Format[name]) == wire(line[name.lower()]), line["name"]
        if line["exact"]:
            assert oracle.encode(total, Format.KULISCH, line["kulisch_bits"]).hex() == line["exact"]
            assert next(f.name for f in Format if oracle.holds(f, total)) == line["auto_format"]
        if line["fp32_arrival"] and len(terms) <= 4:
            seen = oracle.decode(wire(line["fp32_arrival"]), Format.FP32)
            assert seen in oracle.arrival_sums(terms), line["name"]


@pytest.mark.parametrize("source", TYPES)
@pytest.mark.parametrize("output", ["FP16", "BF16", "FP32"])
def test_it_agrees_with_fractions(source, output):
    rng = np.random.default_rng(5)
    kinds = ("bits", "normal", "sparse")
    arrays = [
        np.concatenate([random_values(rng, TYPES[source], 60, kind) for kind in kinds])
        for _ in range(3)
    ]
    lanes = [
        [oracle.decode(a[at : at + 1].tobytes(), Format[source]) for a in arrays]
        for at in range(180)
    ]
    seen = b"".join(oracle.encode(oracle.add(lane), Format[output]) for lane in lanes)
    assert seen == expected_sum(arrays, TYPES[output]).tobytes()


def test_one_rounding_where_two_would_differ():
    total = oracle.add([oracle.number(term) for term in (1, 2.0**-24, 2.0**-60)])
    assert oracle.encode(total, Format.FP32) == wire("3f800001")
    assert oracle.show(total) == "0x1000001000000001p-60"


def test_special_terms():
    terms = (0, -0.0, Fraction(0), math.nan, -math.inf)
    assert [oracle.number(term) for term in terms] == ["+0", "-0", "+0", "nan", "-inf"]
