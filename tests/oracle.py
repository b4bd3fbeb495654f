"""Exact sums with `Fraction`, sharing no code with the product."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

TYPES = {"INT8": np.int8, "FP16": np.float16, "BF16": ml_dtypes.bfloat16, "FP32": np.float32}
# Precision, lowest normal exponent, highest exponent.
_FLOATS = {"float16": (11, -14, 15), "bfloat16": (8, -126, 127), "float32": (24, -126, 127)}


def true_sum(terms):
    """A Fraction; or a float for a zero, an infinity or NaN."""
    terms = [float(term) for term in terms]
    if not all(map(math.isfinite, terms)):
        return sum(term for term in terms if not math.isfinite(term))
    if all(term == 0 and math.copysign(1, term) < 0 for term in terms):
        return -0.0
    # Every term is a whole number of 2**-149, and integers add far faster than fractions.
    return Fraction(sum(int(term * 2.0**149) for term in terms), 2**149) or 0.0


def rounded(value, dtype):
    """The nearest value of a floating-point type, ties to even, as a float."""
    if not isinstance(value, Fraction):
        return math.nan if value != value else value
    precision, lowest, highest = _FLOATS[np.dtype(dtype).name]
    size, scale = abs(value.numerator), value.denominator
    unit = max(size.bit_length() - scale.bit_length(), lowest) - precision + 1
    units = round(Fraction(size << max(-unit, 0), scale << max(unit, 0)))
    result = math.inf if units.bit_length() + unit > highest + 1 else math.ldexp(units, unit)
    return -result if value.numerator < 0 else result


def true_sums(arrays):
    with np.errstate(invalid="ignore"):
        columns = [np.ravel(array).astype(np.float64).tolist() for array in arrays]
    return [true_sum(lane) for lane in zip(*columns, strict=True)]


def expected_sum(arrays, dtype=None):
    dtype = np.dtype(dtype or arrays[0].dtype).newbyteorder("=")
    sums = true_sums(arrays)
    values = list(map(int, sums)) if dtype == np.int8 else [rounded(s, dtype) for s in sums]
    return np.array(values).astype(dtype).reshape(np.shape(arrays[0]))


def element(value, bits):
    """The wire bytes of a Kulisch element."""
    size = (bits + 7) // 8
    if isinstance(value, Fraction):
        return b"\0" + int(value * 2**149).to_bytes(size, "little", signed=True)
    state = {"nan": 1, "inf": 2, "-inf": 3, "0.0": 4, "-0.0": 5}[repr(value)]
    return bytes([state]) + bytes(size)


def from_hex(format, patterns):
    dtype = np.dtype(TYPES[format])
    return np.array([int(text, 16) for text in patterns], f"u{dtype.itemsize}").view(dtype)


def random_values(rng, dtype, count, kind="normal"):
    """`normal` data, `bits` from the whole range with every special value, or `sparse` data."""
    dtype = np.dtype(dtype)
    if dtype == np.int8:
        return rng.integers(-128, 128, count).astype(dtype)
    if kind == "bits":
        return np.frombuffer(rng.bytes(count * dtype.itemsize), dtype).copy()
    values = rng.standard_normal(count)
    if kind == "sparse":
        values *= rng.integers(0, 2, count) * 2.0 ** rng.integers(-40, 4, count)
    return values.astype(dtype)


def assert_same_bits(seen, expected):
    assert (seen.dtype, seen.shape) == (expected.dtype, expected.shape)
    unsigned = f"u{seen.itemsize}"
    np.testing.assert_array_equal(np.ravel(seen).view(unsigned), np.ravel(expected).view(unsigned))
