"""Kulisch elements that are kept as float64 addends must be the same elements on any wire."""

import tracemalloc
from contextlib import closing
from fractions import Fraction

import numpy as np
import pytest

from prism.errors import FrameError, NotRepresentableError
from prism.exact import Format, Kulisch, Sum, to_fractions
from prism.exact.compact import concatenate
from prism.links import open_link
from prism.protocol.machine import Hop
from prism.wire.codes import NATIVE_MASK
from prism.wire.convoy import read_together
from prism.wire.frames import decode, read_values
from prism.wire.packing import Packer
from prism.wire.train import Train, frames_of
from tests.links.test_links import ROUTE, receive
from tests.oracle import (
    TYPES,
    assert_same_bits,
    element,
    expected_sum,
    random_values,
    true_sums,
)

LANES = 2500
LARGEST = np.finfo(np.float32).max


def packed(terms, bits=283, mtu=1500):
    """In two parts, as a switch sums what came in two pieces."""
    lanes = len(terms[0])
    halves = [slice(0, lanes // 3 + 1), slice(lanes // 3 + 1, None)][: 1 + (lanes > 1)]
    parts = [Sum([term[half] for term in terms]) for half in halves]
    [cargo] = Packer(Format.KULISCH, lanes, mtu, bits).pack_parts(parts, 0, lanes)
    return cargo


def on_the_wire(train, bits=283):
    return b"".join(decode(f, 1500, bits).cargo.payload.tobytes() for f in frames_of(train))


def expected_bytes(terms, bits=283):
    return b"".join(element(total, bits) for total in true_sums(terms))


@pytest.mark.parametrize("kind", ["normal", "sparse", "bits"])
@pytest.mark.parametrize("name", ["FP32", "BF16", "FP16"])
def test_folded_elements_have_the_right_frames_and_the_right_sum(name, kind):
    rng = np.random.default_rng(7)
    terms = [random_values(rng, TYPES[name], LANES, kind) for _ in range(9)]
    for term in terms:
        term[:2] = -0.0, 0.0
    cargoes = [packed(terms[:6]), packed(terms[6:])]
    assert cargoes[1].folded_bits and len(cargoes[0].payload) <= 37 * LANES
    train = Train(ROUTE, 0, cargoes[0])
    assert on_the_wire(train) == expected_bytes(terms[:6])
    assert train.wire_bytes == sum(map(len, frames_of(train)))
    partials = [read_values(cargo, 283) for cargo in cargoes]
    expected = expected_sum(terms)
    assert_same_bits(Sum(partials).round(np.empty_like(expected)), expected)
    assert Kulisch.total(partials).to_elements(283).tobytes() == expected_bytes(terms)
    assert on_the_wire(Train(ROUTE, 0, packed(partials))) == expected_bytes(terms)


@pytest.mark.parametrize(
    ("values", "size"), [((1, 2, 3), 8), ((1, 2**-80, 3), 16), ((1, 2**-70, 2**-140), 24)]
)
def test_an_element_takes_no_more_addends_than_it_needs(values, size):
    terms = [np.full(10, value, np.float32) for value in values]
    assert len(packed(terms).payload) == 10 * size


def test_one_very_wide_element_does_not_make_folded_ones_longer_than_their_bytes():
    terms = [np.ones(100, np.float32) for _ in range(5)]
    for term, exponent in zip(terms, range(120, -149, -60), strict=True):
        term[7] = 2.0**exponent
    assert packed(terms).payload.tobytes() == expected_bytes(terms)


def test_a_wide_value_in_a_mixed_frame_costs_no_limbs_for_its_neighbours():
    terms = [np.ones(200_000, np.float32), np.zeros(200_000, np.float32)]
    terms[0][::4000], terms[1][::4000] = 1e30, 1e-40
    cargoes = Packer(Format.AUTO, 200_000, 9000, 281).pack(Sum(terms), 0)
    frames = [frame for cargo in cargoes for frame in frames_of(Train(ROUTE, 0, cargo))]
    for read in (
        lambda: read_together(frames, 281),
        lambda: (decode(f, 9000, 281) for f in frames),
    ):
        tracemalloc.start()
        values = [read_values(train.cargo, 281) for train in read()]
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held < 6 * 200_000
        some = slice(3990, 12_001)
        expected = expected_bytes([term[some] for term in terms], 281)
        assert Sum([concatenate(values)[some]]).to_elements(281).tobytes() == expected


def test_runs_of_every_kind_join_without_losing_a_bit_or_a_sign():
    short = [np.array([-0.0, 1, np.inf], np.float32)]
    long = [np.array([1, -0.0], np.float32), np.array([2**-90, -0.0], np.float32)]
    runs = [read_values(packed(short), 283), short[0], read_values(packed(long), 283)]
    expected = 2 * expected_bytes(short) + expected_bytes(long)
    assert Sum([concatenate(runs)]).to_elements(283).tobytes() == expected
    with_limbs = concatenate([*runs, Kulisch.total(long)])
    expected += expected_bytes(long)
    assert Sum([with_limbs]).to_elements(283).tobytes() == expected
    assert (
        Sum([with_limbs[np.array([8, 0])]]).to_elements(283).tobytes()
        == expected[8 * 37 :][:37] + expected[:37]
    )
    again = concatenate([with_limbs[:4], with_limbs[4:], runs[2]])
    assert Sum([again]).to_elements(283).tobytes() == expected + expected_bytes(long)


def test_a_sum_that_is_too_wide_is_refused_when_it_is_packed_and_not_when_it_is_sent():
    largest = np.array([LARGEST, np.nan], np.float32)
    assert on_the_wire(Train(ROUTE, 0, packed([largest], 278)), 278) == expected_bytes(
        [largest], 278
    )
    for terms, bits in (([largest, largest], 278), ([np.ones(2, np.float32)], 150)):
        with pytest.raises(NotRepresentableError):
            packed(terms, bits)


def test_folded_elements_are_held_to_the_receivers_width_and_formats():
    cargo = packed([np.full(3, LARGEST, np.float32)] * 8, 288)
    for bits, accepted, rule in ((288, NATIVE_MASK, "V24"), (320, 255, "V18")):
        with pytest.raises(FrameError) as caught:
            read_values(cargo, bits, accepted)
        assert caught.value.rule == rule
    assert to_fractions(read_values(cargo, 281).to_elements(288)) == [8 * int(LARGEST)] * 3
    with pytest.raises(FrameError, match="wider than 281 bits"):
        read_values(packed([np.full(3, LARGEST, np.float32)] * 9, 288), 281)


@pytest.mark.parametrize("kind", ["shm", "udp"])
@pytest.mark.parametrize("lanes", [1, LANES])
def test_every_link_delivers_the_same_frames(kind, lanes):
    rng = np.random.default_rng(lanes)
    terms = [random_values(rng, np.float32, lanes, "sparse") for _ in range(4)]
    cargo = packed(terms)
    with closing(open_link(kind, "")) as switch, closing(open_link(kind)) as leaf:
        leaf.send([(Train(ROUTE, 0, cargo), Hop(0, switch.address))])
        arrivals = receive(switch, cargo.frames)
        assert b"".join(on_the_wire(parcel) for parcel, _ in arrivals) == expected_bytes(terms)


@pytest.mark.parametrize("exponent", range(-149, 128, 7))
def test_elements_are_written_and_read_at_every_magnitude(exponent):
    rng = np.random.default_rng(exponent + 149)
    values = rng.integers(-(2**20), 2**20, LANES) * 2.0 ** min(exponent, 107)
    values[:5] = 0.0, -0.0, -(2.0**exponent), 2.0**exponent, -(2.0**-149) * (exponent % 2)
    elements = Sum([values]).to_elements(281)
    assert elements.tobytes() == expected_bytes([values], 281)
    for some in (slice(None), slice(0, 2), slice(2, 3), slice(3, 4), slice(5, 70)):
        read = Kulisch.from_elements(elements[some], 281)
        assert read.to_elements(281).tobytes() == elements[some].tobytes()


@pytest.mark.parametrize("lane", [0, 63, 64, 129])
def test_reading_misses_no_byte_of_any_element(lane):
    for base in (1.5, -1.5):
        for byte in range(1, 37):
            elements = Sum([np.full(130, base)]).to_elements(288)
            elements[lane, byte] ^= 0x90
            number = int.from_bytes(elements[lane, 1:].tobytes(), "little", signed=True)
            read = to_fractions(Kulisch.from_elements(elements, 288).to_elements(320))
            assert read == [Fraction(number, 2**149) if i == lane else base for i in range(130)]
