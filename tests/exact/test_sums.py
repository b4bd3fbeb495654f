import ctypes
import platform
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from prism.errors import InputError, NotRepresentableError
from prism.exact import Kulisch, Sum, accumulator, environment, exact_sum, to_fractions
from prism.exact.rounding import holders
from tests.oracle import (
    TYPES,
    assert_same_bits,
    element,
    expected_sum,
    from_hex,
    random_values,
    rounded,
    true_sums,
)
from tests.support import shared_lines

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32]


def f32(*values):
    return [np.array([value], np.float32) for value in values]


def test_outside_vectors():
    for case in shared_lines("vectors/sums.jsonl"):
        terms = [from_hex(format, [bits]) for format, bits in case["inputs"]]
        width = case["kulisch_bits"]
        for name in ("fp16", "bf16", "fp32", "int8", "exact"):
            dtype = "kulisch" if name == "exact" else name
            if case[name] is None:
                with pytest.raises(NotRepresentableError):
                    exact_sum(terms, dtype, kulisch_bits=width)
                continue
            seen = exact_sum(terms, dtype, kulisch_bits=width).tobytes()
            assert (seen if name == "exact" else seen[::-1]).hex() == case[name], case["name"]
        if case["auto_format"]:
            seen = exact_sum(terms, "auto", kulisch_bits=width)
            assert seen.dtype == TYPES.get(case["auto_format"], np.uint8), case["name"]
        else:
            with pytest.raises(NotRepresentableError):
                exact_sum(terms, "auto", kulisch_bits=width)
        if case["fp32_arrival"]:
            seen = exact_sum(terms, accumulator="fp32_arrival")
            assert seen.tobytes()[::-1].hex() == case["fp32_arrival"], case["name"]


@pytest.mark.parametrize("kind", ["normal", "sparse", "bits", "cancelling"])
@pytest.mark.parametrize("seed", range(6))
def test_every_form_of_a_random_sum_matches_fractions(seed, kind, monkeypatch):
    monkeypatch.setattr(accumulator, "BLOCK_LANES", 1100)
    monkeypatch.setattr(accumulator, "_WORTH_STAGING", 1000)
    monkeypatch.setattr(environment, "CAN_ROUND_UP", seed != 5)
    rng = np.random.default_rng(seed)
    types = list(TYPES.values())
    types = [types[seed]] * 4 if seed < 4 else [types[i] for i in rng.integers(0, 4, seed + 1)]
    terms = [random_values(rng, t, 1300, "bits" if kind == "cancelling" else kind) for t in types]
    if kind == "cancelling":
        terms += [-term for term in terms[1:]]
    sums = true_sums(terms)
    elements = exact_sum(terms, "kulisch", kulisch_bits=283 + 7 * seed)
    assert elements.tobytes() == b"".join(element(s, 283 + 7 * seed) for s in sums)
    halves = [exact_sum(half, "kulisch", kulisch_bits=290) for half in (terms[:2], terms[2:])]
    partials = [Kulisch.from_elements(half, 290) for half in halves]
    for dtype in FLOATS:
        expected = np.array([rounded(s, dtype) for s in sums]).astype(dtype)
        assert_same_bits(exact_sum(terms, dtype), expected)
        assert_same_bits(Sum(partials).round(np.empty(1300, dtype)), expected)
        assert_same_bits(Sum([partials[0], *terms[2:]]).round(np.empty(1300, dtype)), expected)
    assert_same_bits(Sum(partials).to_elements(283 + 7 * seed), elements)


@pytest.mark.parametrize(
    ("values", "step"),
    [((1, 2**-24, 3), 1), ((1, 2**-100, 3), 2), ((1, 2**-24, 2**-60), 3), ((1e30, 1, -1e30), 3)],
)
def test_each_step_is_reached_and_no_later_one(values, step, monkeypatch):
    reached = {1}
    bounds, total = accumulator._bounds, Kulisch.total

    def spy_on_bounds(terms, words, with_lower):
        reached.add(1 + with_lower)
        return bounds(terms, words, with_lower)

    monkeypatch.setattr(accumulator, "_bounds", spy_on_bounds)
    monkeypatch.setattr(Kulisch, "total", lambda terms: reached.add(3) or total(terms))
    scales = 2.0 ** np.random.default_rng(step).integers(-20, 20, 200)
    terms = [(value * scales).astype(np.float32) for value in values]
    assert_same_bits(exact_sum(terms), expected_sum(terms))
    assert max(reached) == step


@pytest.mark.parametrize(
    ("values", "dtype", "bits"),
    [
        ((1, 2**-24, 2**-60), "float32", 0x3F800001),
        ((1, 2**-8, 2**-40), "bfloat16", 0x3F81),
        ((1, 2**-11, 2**-90), "float16", 0x3C01),
        ((-0.0, -0.0), "float32", 0x80000000),
        ((-0.0, 0.0), "float32", 0),
        ((-1.5, 1.5), "float32", 0),
        ((1, -(2**-100), -1), "float16", 0x8000),
        ((np.inf, -np.inf), "float32", 0x7FC00000),
        ((-np.nan, 1), "bfloat16", 0x7FC0),
        ((3e38, 3e38, -3e38), "float32", 0x7F61B1E6),
        ((65504, 16), "float16", 0x7C00),
        ((-0.0,), "int8", 0),
    ],
)
def test_special_cases(values, dtype, bits):
    assert int.from_bytes(exact_sum(f32(*values), dtype).tobytes(), "little") == bits


@pytest.mark.parametrize("kind", ["normal", "sparse", "bits", "minus zeros"])
@pytest.mark.parametrize("shape", [(70_001,), (9000, 5), (64, 2, 3)])
@pytest.mark.parametrize("dtype", [*FLOATS, np.int8, ">f4"])
def test_an_array_of_many_short_terms(dtype, shape, kind):
    native = np.dtype(dtype).newbyteorder("=")
    values = random_values(np.random.default_rng(1), native, np.prod(shape), kind).reshape(shape)
    if kind == "minus zeros":
        values[...] = -0.0
    elif kind == "bits":  # NaNs in every lane would hide the rest
        with np.errstate(invalid="ignore"):
            values[~np.isfinite(values) & (np.arange(values.size).reshape(shape) % 5 > 0)] = 1
    terms = values.astype(dtype)[::-1]
    expected = expected_sum(list(values), np.float32)
    assert_same_bits(exact_sum(terms, np.float32), expected)
    bits = 278 + (len(values) - 1).bit_length()
    elements = b"".join(element(total, bits) for total in true_sums(list(values)))
    assert exact_sum(terms, "kulisch").tobytes() == elements


def test_partials_far_beyond_float64_still_cancel_and_overflow():
    def partial(*values):
        wire = b"".join(element(Fraction(value), 4096) for value in values)
        return Kulisch.from_elements(np.frombuffer(wire, np.uint8).reshape(-1, 513), 4096)

    total = Sum([partial(2**3000, -(2**3000), 7), partial(3 - 2**3000, 1, 1)])
    assert total.round(np.empty(3, np.float32)).tolist() == [3, -np.inf, 8]
    assert to_fractions(total.to_elements(4096)) == [3, 1 - 2**3000, 8]


@pytest.mark.parametrize("kind", ["normal", "sparse", "bits"])
def test_long_bfloat16_sums_at_odd_offsets_and_lengths(kind, monkeypatch):
    monkeypatch.setattr(accumulator, "BLOCK_LANES", 1024)
    rng = np.random.default_rng(5)
    terms = [random_values(rng, ml_dtypes.bfloat16, 6002, kind)[1:] for _ in range(5)]
    specials = [(np.nan, 1), (np.inf, -np.inf), (np.inf, 1), (3e38, 3e38), (-0.0, -0.0), (1, -1)]
    for lane, pair in enumerate(specials):
        for index, term in enumerate(terms):
            term[lane] = pair[index] if index < 2 else -0.0
    assert_same_bits(exact_sum(terms), expected_sum(terms))


def test_many_terms():
    terms = list(random_values(np.random.default_rng(0), np.float32, 3000, "sparse").reshape(-1, 3))
    assert_same_bits(exact_sum(terms), expected_sum(terms))


def test_flush_to_zero_changes_nothing_and_is_left_as_it_was():
    if platform.machine() != "x86_64":
        pytest.skip("sets the x86 MXCSR register")
    terms = [from_hex("FP32", ["00000001", "00400000", "80000003"] * 500)] * 3
    expected = expected_sum(terms)
    libm, saved = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    libm.fesetenv((ctypes.c_uint32 * 8)(*saved[:7], saved[7] | 0x8040))
    try:
        results = [exact_sum(terms), exact_sum(terms, accumulator="fp32_arrival")]
        results.append(exact_sum(terms, "auto"))
        flushed = terms[0] + terms[0]
    finally:
        libm.fesetenv(saved)
    assert not flushed.any()
    for result in results:
        assert_same_bits(result, expected)


def test_any_layout_gives_the_same_result():
    rng = np.random.default_rng(1)
    a, b, c = (random_values(rng, np.float32, 24).reshape(4, 6) for _ in range(3))
    odd = [a.astype(">f4"), np.asfortranarray(b), np.repeat(c, 2, axis=1)[:, ::2]]
    assert_same_bits(exact_sum(odd), expected_sum([a, b, c]))
    assert exact_sum([np.float32(1), np.float16(2)]).shape == ()
    assert exact_sum([np.zeros((0, 3), np.float16)] * 2, "kulisch").shape == (0, 3, 36)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ([], {}, "nothing to sum"),
        ([np.ones(2)], {}, "array 0 is float64"),
        ([*f32(1), np.ones(2, "f4")], {}, r"array 1 has shape \(2,\), but array 0 has \(1,\)"),
        (f32(1), {"dtype": np.float64}, "cannot be float64"),
        (f32(1), {"kulisch_bits": 4097}, "8 to 4096"),
        ([np.ones(1, "f2")], {"accumulator": "fp32_arrival"}, "only float32"),
        ([np.ma.array([1, 2], "f4", mask=[0, 1])], {}, "masked"),
    ],
)
def test_bad_arguments_are_named(arrays, options, message):
    with pytest.raises(InputError, match=message):
        exact_sum(arrays, **options)


def test_the_formats_that_hold_a_value_are_those_that_give_it_back():
    with np.errstate(all="ignore"):
        singles = (np.arange(1 << 20, dtype=np.uint32) << 12).view(np.float32).astype(np.float64)
        values = np.concatenate([singles, singles[::97] * (1 + 2**-40), singles[::97] * 4])
        masks = holders(values)
        for bit, dtype in enumerate(TYPES.values()):
            back = values.astype(dtype).astype(np.float64)
            holds = (back == values) & (np.signbit(back) == np.signbit(values))
            holds |= np.isnan(back) & np.isnan(values)
            assert np.array_equal(masks >> bit & 1, holds), dtype
