"""The sums of the back end, against fractions."""

from fractions import Fraction

import numpy as np
import pytest

from prism import aie
from prism.aie.kulisch import KulischAdder
from prism.backends import create_backend
from prism.exact import Kulisch, Sum, to_fractions
from prism.exact.formats import DTYPES


def random_terms(generator, dtype, lanes):
    """Any bit pattern that is finite."""
    values = generator.integers(0, 256, lanes * dtype.itemsize, np.uint8).view(dtype).copy()
    with np.errstate(invalid="ignore"):
        values[~np.isfinite(values.astype(np.float32))] = 0
    return values


def fractions(terms):
    return [sum(map(Fraction, lane)) for lane in np.array(terms, np.float64).T.tolist()]


@pytest.mark.parametrize(("count", "lanes"), [(1, 1), (2, 5), (5, 1024), (4, 1025), (70, 33)])
def test_mixed_formats_and_partials(count, lanes):
    generator = np.random.default_rng(lanes)
    dtypes = list(DTYPES.values())
    terms = [random_terms(generator, dtypes[n % 4], lanes) for n in range(count + 3)]
    children = [Kulisch.total(terms[-3:]), *terms[:-3]]
    total = KulischAdder(id_seed=count, merge_seed=count).add(children)
    assert to_fractions(total.to_elements(320)) == fractions(terms)


def test_partials_far_wider_than_any_float():
    numbers = [[2**4000 + 1, -(2**3000), 5] * 40, [-(2**4000), -(2**4001), -6] * 40]
    partials = [
        Kulisch.from_elements(
            np.array([[0, *n.to_bytes(512, "little", signed=True)] for n in row], np.uint8), 4096
        )
        for row in numbers
    ]
    total = to_fractions(KulischAdder().add(partials).to_elements(4096))
    assert total == [Fraction(a + b, 2**149) for a, b in zip(*numbers, strict=True)]


def test_special_values():
    inf, nan = np.inf, np.nan
    a = np.float32([-0.0, -0.0, 1, inf, inf, -inf, nan])
    b = np.float16([-0.0, 0.0, -1, 1, -inf, -inf, 1])
    for children in ([a, b], [Kulisch.total([a]), b]):
        got = create_backend("aie").add(children).round(np.empty(7, np.float32))
        assert got.tobytes() == np.float32([-0.0, 0, 0, inf, nan, -inf, nan]).tobytes()


@pytest.mark.parametrize("port", ["terms", "sums"])
def test_a_wrong_id_table_fails(port):
    terms = [np.arange(64, dtype=np.float32)] * 2
    tables = {"terms": (0, 1, 2, 3), "sums": (0, 1, 2, 3), port: (1, 2, 3, 0)}
    checked = KulischAdder(packet_ids=tables)
    for _ in range(2):
        with pytest.raises(aie.PacketError, match="packet ID mismatch"):
            checked.add(terms)
    astray = Sum([KulischAdder(packet_ids=tables, check_ids=False).add(terms)]).to_odd_floats()
    right = list(range(0, 128, 2))
    assert astray.tolist() != right and sorted(astray) == right


def test_one_graph_serves_call_after_call_within_its_tiles():
    backend = create_backend("aie")
    for lanes in (3000, 1, 77):
        total = backend.add([np.full(lanes, 3, np.int8)] * 5)
        assert total.to_odd_floats().tolist() == [15] * lanes
    assert backend.counters()["packets_received"] == 4 * (3 + 1 + 1)
    assert backend.counters()["packets_sent"] == 2 * 20
    memory = backend.adder.emulator.memory
    assert [memory.used_bytes(tile) for tile in memory.blocks] == [31808] * 4
