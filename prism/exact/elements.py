"""Short cuts to Kulisch elements in their wire form, for sums that need no integer limbs."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from prism.exact.formats import BASE_BITS, UNIT_EXPONENT, Array
from prism.exact.kulisch import Kulisch, State, Values

_BIAS, _FRACTION_BITS = 1023, 52
_EXPONENTS = 2048
_WORTH_ALIGNING = 2048
_FEW_VALUES = 256  # up to here, Python's integers beat the fixed cost of NumPy's limbs


def write_floats(values: Array, bits: int, out: Array) -> None:
    """Float64 values that are whole multiples of the unit, as rows of `out`."""
    limit = 2.0 ** min(bits - 1 + UNIT_EXPONENT, _BIAS)
    peak = max(values.max(initial=0), -values.min(initial=0))
    if not (bits >= BASE_BITS and peak < limit and len(values) and out.flags.c_contiguous):
        Kulisch.total([values]).to_elements(bits, out)
    elif (
        len(values) < _WORTH_ALIGNING
        or len(misfits := _write_aligned(values, peak, out)) > len(values) // 2
    ):
        _write_anywhere(values, out)
    elif len(misfits):
        rows = np.empty((len(misfits), out.shape[1]), np.uint8)
        _write_anywhere(values[misfits], rows)
        out[misfits] = rows


def _write_aligned(values: Array, peak: float, out: Array) -> Array:
    """Writes all values as 64-bit words at one place. Gives those that have lower bits."""
    size = out.shape[1]
    top_bit = math.frexp(peak)[1] - UNIT_EXPONENT
    offset = min(max(top_bit // 8 - 7, 0), size - 9)
    scaled = values * math.ldexp(1.0, -UNIT_EXPONENT - 8 * offset)
    words = scaled.astype(np.int64)
    # The kinds: positive, negative, +0 and -0.
    kinds = np.signbit(values).view(np.uint8)
    kinds += 2 * (values == 0).view(np.uint8)
    blanks = np.zeros((4, size), np.uint8)
    blanks[1, 1 + offset :] = 0xFF
    blanks[2:, 0] = State.PLUS_ZERO, State.MINUS_ZERO
    blanks.take(kinds, axis=0, out=out, mode="clip")
    out[:, 1 + offset : 9 + offset].view("<i8")[:, 0] = words
    return np.flatnonzero(np.trunc(scaled) != scaled)


def _write_anywhere(values: Array, out: Array) -> None:
    """A significand at any bit position fits one 64-bit word at some byte position. The sign and
    exponent alone fix that position and every byte around the word, so those come from tables."""
    size = out.shape[1]
    blanks, offsets, scales = _tables(size)
    kinds = (values.view(np.uint64) >> _FRACTION_BITS).view(np.int64)
    blanks.take(kinds, axis=0, out=out, mode="clip")
    places = offsets.take(kinds, mode="clip")
    places += np.arange(0, out.size, size)
    words = scales.take(kinds, mode="clip")
    words *= values
    at_every_byte = np.ndarray(out.size - 7, "<i8", out, strides=(1,))
    at_every_byte[places] = words.astype(np.int64)


@lru_cache(8)
def _tables(size: int) -> tuple[Array, Array, Array]:
    """For each sign and exponent: the element without its word, the word's place, and its scale."""
    is_negative, exponents = np.divmod(np.arange(2 * _EXPONENTS), _EXPONENTS)
    lowest_bit = exponents - _BIAS - _FRACTION_BITS - UNIT_EXPONENT
    offsets = 1 + np.clip(lowest_bit // 8, 0, size - 9)
    is_filled = (is_negative * exponents > 0)[:, None] & (np.arange(size) > offsets[:, None])
    blanks = is_filled.astype(np.uint8) * 0xFF
    blanks[0, 0], blanks[_EXPONENTS, 0] = State.PLUS_ZERO, State.MINUS_ZERO
    return blanks, offsets, np.ldexp(1.0, -UNIT_EXPONENT - 8 * (offsets - 1))


def write_sums(terms: Sequence[Values], lanes: Array, bits: int, out: Array) -> bool:
    """Writes the sums of a few lanes of ordinary numbers. False, if they are not, for the limbs."""
    arrays = [term for term in terms if not isinstance(term, Kulisch)]
    if len(arrays) < len(terms) or len(lanes) * len(terms) > _FEW_VALUES:
        return False
    size = out.shape[1] - 1
    units = np.array([array[lanes] for array in arrays], np.float64) * 2.0**-UNIT_EXPONENT
    if not (np.isfinite(units).all() and units.any(axis=0).all()):
        return False
    totals = [sum(map(int, lane)) for lane in units.T.tolist()]
    if any([total.bit_length() >= bits for total in totals]):
        return False
    elements = [
        bytes([State.FINITE if total else State.PLUS_ZERO])
        + total.to_bytes(size, "little", signed=True)
        for total in totals
    ]
    out[lanes] = np.frombuffer(b"".join(elements), np.uint8).reshape(len(lanes), 1 + size)
    return True
