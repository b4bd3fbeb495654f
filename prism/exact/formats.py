"""The number formats of PRISM v2.0, and their NumPy types."""

import operator
from enum import IntEnum
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from prism.errors import InputError

type Array = npt.NDArray[Any]


class Format(IntEnum):
    """How a value travels. AUTO is a policy: any other format that holds the value exactly."""

    INT8 = 0x01
    FP16 = 0x02
    BF16 = 0x03
    FP32 = 0x04
    KULISCH = 0x80
    AUTO = 0xFF


class Accumulator(IntEnum):
    FP32_ARRIVAL = 0x01
    KULISCH_FIXED = 0x80


DTYPES: dict[int, np.dtype[Any]] = {
    Format.INT8: np.dtype(np.int8),
    Format.FP16: np.dtype(np.float16),
    Format.BF16: np.dtype(ml_dtypes.bfloat16),
    Format.FP32: np.dtype(np.float32),
}
NATIVE_FORMATS = tuple(map(Format, DTYPES))
_BY_TYPE = {dtype.type: Format(code) for code, dtype in DTYPES.items()}
_BY_NAME = {format.name.lower(): format for format in Format}

UNIT_EXPONENT = -149  # a Kulisch integer counts units of 2**-149, whatever the terms' format
BASE_BITS = 278  # the width that holds any one FP32 value
KULISCH_BITS = range(8, 4097)


def minimum_bits(terms: int) -> int:
    """The narrowest Kulisch width that KULISCH_FIXED admits for a sum of this many terms."""
    return BASE_BITS + (terms - 1).bit_length()


def integer(value: Any, name: str) -> int:
    """An argument as Python's own integer, which neither overflows nor upsets JSON."""
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{name} is {value!r}, but must be an integer") from None


def kulisch_width(kulisch_bits: Any) -> int:
    if (bits := integer(kulisch_bits, "kulisch_bits")) not in KULISCH_BITS:
        raise InputError(f"kulisch_bits is {bits}, but must be from 8 to 4096")
    return bits


def value_bytes(format: int, kulisch_bits: int) -> int:
    """The size of one value of a concrete format."""
    return 1 + (kulisch_bits + 7) // 8 if format == Format.KULISCH else DTYPES[format].itemsize


@cache
def value_sizes(kulisch_bits: int) -> Array:
    """`value_bytes` for each format byte; 0 unless it is a concrete format."""
    sizes = np.zeros(256, np.int32)
    for format in (*DTYPES, Format.KULISCH):
        sizes[format] = value_bytes(format, kulisch_bits)
    return sizes


def type_name(format: int) -> str:
    """The name that users know a format by."""
    return DTYPES[format].name if format in DTYPES else Format(format).name.lower()


def format_of(dtype: np.dtype[Any], subject: str = "the array") -> Format:
    """The format of terms of this type, in either byte order."""
    try:
        return _BY_TYPE[dtype.type]
    except KeyError:
        raise InputError(
            f"{subject} is {dtype.name}, but PRISM sums int8, float16, bfloat16 and float32; "
            "convert it first"
        ) from None


def result_format(dtype: Any) -> Format:
    """The format for a `dtype=` argument: a NumPy type, a `Format`, or the name of either."""
    if isinstance(dtype, Format):
        return dtype
    try:
        named = _BY_NAME.get(dtype.lower()) if isinstance(dtype, str) else None
        return named or _BY_TYPE[np.dtype(dtype).type]
    except KeyError, SyntaxError, TypeError, ValueError:
        name = getattr(dtype, "__name__", dtype)
        raise InputError(
            f"the result type cannot be {name}: "
            "choose int8, float16, bfloat16, float32, kulisch or auto"
        ) from None


def common_format(formats: set[Format]) -> Format:
    """The default result format: that of the terms, or for mixed terms one that holds them all."""
    return next(iter(formats)) if len(formats) == 1 else Format.FP32


def accumulator_named(name: str | Accumulator) -> Accumulator:
    if isinstance(name, Accumulator):
        return name
    try:
        return Accumulator[str(name).upper().replace("-", "_")]
    except KeyError:
        raise InputError(
            f"there is no accumulator {name!r}: choose kulisch_fixed or fp32_arrival"
        ) from None
