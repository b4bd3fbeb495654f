"""Section 5 of the specification in plain integers, with no arithmetic from `prism.exact`."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import lru_cache, reduce
from itertools import permutations
from typing import Literal

from prism.exact.formats import Format

# A nonzero multiple of 2^-149, or a special value.
type Number = int | Literal["nan", "inf", "-inf", "+0", "-0"]
ONE = 1 << 149
_STATES: tuple[Number, ...] = (0, "nan", "inf", "-inf", "+0", "-0")
_FIELDS: dict[int, tuple[int, int]] = {  # exponent bits, fraction bits
    Format.FP16: (5, 10),
    Format.BF16: (8, 7),
    Format.FP32: (8, 23),
}


def number(value: float | Fraction) -> Number:
    if math.isnan(value):
        return "nan"
    if math.isinf(value):
        return "inf" if value > 0 else "-inf"
    numerator, denominator = value.as_integer_ratio()
    return numerator * ONE // denominator or ("-0" if math.copysign(1, value) < 0 else "+0")


def show(value: Number) -> str:
    if isinstance(value, str):
        return value
    if float(value) == value:
        return repr(value / ONE)
    zeros = (value & -value).bit_length() - 1
    return f"{value >> zeros:#x}p{zeros - 149}"


def add(terms: Sequence[Number]) -> Number:
    if "nan" in terms or ("inf" in terms and "-inf" in terms):
        return "nan"
    if "inf" in terms or "-inf" in terms:
        return "inf" if "inf" in terms else "-inf"
    total = sum(term for term in terms if isinstance(term, int))
    return total or ("-0" if set(terms) == {"-0"} else "+0")


def arrival_sums(terms: Iterable[Number]) -> set[Number]:
    """What FP32_ARRIVAL gives, in every order of arrival."""
    return {
        reduce(lambda so_far, term: rounded(add([so_far, term]), Format.FP32), order)
        for order in permutations(terms)
    }


def size(format: int, kulisch_bits: int) -> int:
    if format in _FIELDS:
        return (1 + sum(_FIELDS[format])) // 8
    return 1 if format == Format.INT8 else 1 + (kulisch_bits + 7) // 8


def _lowest_bit(format: int) -> int:
    """The place of the smallest subnormal."""
    exponent_bits, fraction_bits = _FIELDS[format]
    return 149 + 2 - (1 << exponent_bits - 1) - fraction_bits


@lru_cache(1024)
def encode(value: Number, format: int, kulisch_bits: int = 0) -> bytes | None:
    """The wire bytes of the nearest value, ties to even. None if INT8 cannot hold it exactly."""
    length = size(format, kulisch_bits)
    if format == Format.KULISCH:
        if isinstance(value, str):
            return bytes([_STATES.index(value)]).ljust(length, b"\0")
        return b"\0" + value.to_bytes(length - 1, "little", signed=True)
    if format == Format.INT8:
        if isinstance(value, str):
            return b"\0" if value in ("+0", "-0") else None
        whole, part = divmod(value, ONE)
        return None if part or not -128 <= whole <= 127 else bytes([whole & 0xFF])
    exponent_bits, fraction_bits = _FIELDS[format]
    infinity = (1 << exponent_bits) - 1 << fraction_bits
    if isinstance(value, str):
        negative = value[0] == "-"
        bits = 0 if value[1] == "0" else infinity | (value == "nan") << fraction_bits - 1
    else:
        negative, lowest = value < 0, _lowest_bit(format)
        unit = max(lowest, abs(value).bit_length() - 1 - fraction_bits)
        kept, dropped = divmod(abs(value), 1 << unit)
        kept += 2 * dropped + (kept & 1) > 1 << unit
        bits = min((unit - lowest << fraction_bits) + kept, infinity)
    return (bits | negative << 8 * length - 1).to_bytes(length, "little")


@lru_cache(1024)
def decode(data: bytes, format: int) -> Number:
    if format == Format.KULISCH:
        return _STATES[data[0]] or int.from_bytes(data[1:], "little", signed=True)
    if format == Format.INT8:
        return int.from_bytes(data, signed=True) * ONE or "+0"
    exponent_bits, fraction_bits = _FIELDS[format]
    negative, bits = divmod(int.from_bytes(data, "little"), 1 << 8 * len(data) - 1)
    exponent, fraction = divmod(bits, 1 << fraction_bits)
    if exponent == (1 << exponent_bits) - 1:
        return "nan" if fraction else "-inf" if negative else "inf"
    if not bits:
        return "-0" if negative else "+0"
    significand = fraction | bool(exponent) << fraction_bits
    return (-significand if negative else significand) << _lowest_bit(format) + max(exponent - 1, 0)


def rounded(value: Number, format: int) -> Number:
    data = encode(value, format)
    assert data is not None
    return decode(data, format)


def holds(format: int, value: Number) -> bool:
    if format == Format.KULISCH:
        return True
    data = encode(value, format)
    return data is not None and decode(data, format) == value
