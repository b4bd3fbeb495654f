"""The one rounding, from float64 to a native format, and the choice of a format that needs none.

Inputs are exact sums, or sums rounded to odd. Call these inside `DefaultEnvironment`.
"""

from typing import Any

import numpy as np

from prism.errors import NotRepresentableError
from prism.exact.environment import DefaultEnvironment
from prism.exact.formats import DTYPES, NATIVE_FORMATS, Array, Format

_FP32, _BF16, _INT8 = DTYPES[Format.FP32], DTYPES[Format.BF16], DTYPES[Format.INT8]
_BELOW_FP32 = (1 << 29) - 1  # the float64 significand bits that float32 lacks
CANONICAL_NAN = {DTYPES[Format.FP16]: 0x7E00, _BF16: 0x7FC0, _FP32: 0x7FC0_0000}
_ONE, _HALF, _BELOW_TIE = (np.array(number, np.uint32) for number in (1, 16, 0x7FFF))
_HOLDER = {format: np.uint8(1 << bit) for bit, format in enumerate(NATIVE_FORMATS)}
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def bits_of(values: Array) -> Array:
    return values.view(_UNSIGNED[values.itemsize])


def round_into(out: Array, values: Array) -> None:
    """Rounds to nearest, ties to even, with canonical NaNs. INT8 must need no rounding."""
    if out.dtype == _BF16:
        values = _to_odd_float32(values)
        bits = values.view(np.uint32).copy()
        round_to_upper_half(bits, np.empty_like(bits))
        out.view(np.uint16)[...] = bits >> 16
    else:
        out[...] = values
    if out.dtype == _INT8:
        misfits = np.flatnonzero(out != values)
        if len(misfits):
            raise NotRepresentableError(
                f"a sum is {values[misfits[0]]:g}, which int8 cannot hold; "
                "choose a wider result type, such as float32"
            )
        return
    peak = np.maximum.reduce(out if out.dtype == _FP32 else values, initial=0)
    if peak != peak:
        bits_of(out)[np.isnan(values)] = CANONICAL_NAN[out.dtype]


def round_to_upper_half(bits: Array, scratch: Array) -> None:
    """Leaves the nearest bfloat16 in the upper half of each float32, NaNs apart."""
    np.right_shift(bits, _HALF, scratch)
    np.bitwise_and(scratch, _ONE, scratch)
    np.add(bits, scratch, bits)
    np.add(bits, _BELOW_TIE, bits)


def _to_odd_float32(values: Array) -> Array:
    """Exact for subnormals too, as every sum is a multiple of float32's smallest."""
    bits = values.view(np.int64)
    odd = bits & _BELOW_FP32
    odd += _BELOW_FP32
    odd |= bits
    odd &= ~_BELOW_FP32
    return odd.view(np.float64).astype(np.float32)


def holders(values: Array) -> Array:
    """For each value, bit i is set if `NATIVE_FORMATS[i]` holds it exactly."""
    singles = values.astype(np.float32)
    bits, sizes = singles.view(np.uint32), np.abs(singles)
    # Tests of the bits, since NumPy casts to 16-bit floats one element at a time.
    units = sizes * np.float32(2**24)
    is_half = (bits & 0x1FFF == 0) & (np.rint(units) == units) & ((sizes < 2**16) | np.isinf(sizes))
    is_byte = singles.astype(np.int8).astype(np.float32).view(np.uint32) == bits
    masks = np.full(len(values), _HOLDER[Format.FP32], np.uint8)
    masks += is_byte * _HOLDER[Format.INT8]
    masks += is_half * _HOLDER[Format.FP16]
    masks += (bits & 0xFFFF == 0) * _HOLDER[Format.BF16]
    masks *= singles == values
    masks[np.isnan(singles)] = sum(_HOLDER.values()) - _HOLDER[Format.INT8]
    return masks


def narrowest(mask: int) -> Format:
    """The first format that a mask from `holders` allows."""
    return NATIVE_FORMATS[(mask & -mask).bit_length() - 1] if mask else Format.KULISCH


def nearest(numbers: Array, dtype: np.dtype[Any]) -> Array:
    """Any float64 numbers, rounded once. Unlike sums, they may lie between float32 subnormals."""
    out = np.empty(len(numbers), dtype)
    with DefaultEnvironment():
        if dtype == _BF16:
            tiny = np.abs(numbers) < 2.0**-126
            numbers = np.where(tiny, np.rint(numbers * 2.0**133) * 2.0**-133, numbers)
        round_into(out, numbers)
    return out
