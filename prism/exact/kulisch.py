"""The Kulisch accumulator: one wide fixed-point integer a lane, as rows of 32-bit limbs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from prism.errors import FrameError, NotRepresentableError
from prism.exact.environment import DefaultEnvironment
from prism.exact.formats import UNIT_EXPONENT, Array

LIMB_BITS = 32
FLOAT_LIMBS = 16  # limbs below this one stay far inside float64's range
_TERMS_AT_ONCE, _VALUES_AT_ONCE = 16, 32768
_ROWS_AT_ONCE = 64


class State(IntEnum):
    """The first byte of a Kulisch element."""

    FINITE = 0
    NAN = 1
    PLUS_INFINITY = 2
    MINUS_INFINITY = 3
    PLUS_ZERO = 4
    MINUS_ZERO = 5


_SPECIAL_OF_STATE = np.array([0.0, np.nan, np.inf, -np.inf, 0.0, -0.0], np.float32)


def limb_unit(index: int) -> float:
    return math.ldexp(1.0, LIMB_BITS * index + UNIT_EXPONENT)


@dataclass(slots=True)
class Kulisch:
    """Exact values of any size. Lane i is `special[i]` + Σ `limbs[j, i]` × `limb_unit(low + j)`.

    `limbs` is int64. Limbs are signed and may hold carries, so adding is row by row; those that
    are empty in every lane are left out. `special` is float32: NaN, an infinity, -0 if every term
    was -0, and otherwise +0. Plain IEEE addition of two such planes gives the sum's.
    """

    limbs: Array
    low: int
    special: Array

    def __len__(self) -> int:
        return len(self.special)

    def __getitem__(self, lanes: slice | Array) -> Kulisch:
        return Kulisch(self.limbs[:, lanes], self.low, self.special[lanes])

    @property
    def high(self) -> int:
        """One past the index of the top limb."""
        return self.low + len(self.limbs)

    @staticmethod
    def zeros(lanes: int) -> Kulisch:
        """The sum of no terms, which is -0."""
        return Kulisch(np.zeros((0, lanes), np.int64), 0, np.full(lanes, -0.0, np.float32))

    @staticmethod
    def total(terms: Sequence[Values]) -> Kulisch:
        """The exact sum of one or more terms of equal length."""
        parts = [term for term in terms if isinstance(term, Kulisch)]
        floats = [term for term in terms if not isinstance(term, Kulisch)]
        with DefaultEnvironment():
            return _add([*parts, Kulisch.of_rows(floats)] if floats else parts)

    @staticmethod
    def of_rows(rows: Sequence[Array] | Array) -> Kulisch:
        """The exact sum of one or more rows. Short ones cost no Python statement each."""
        step = max(_TERMS_AT_ONCE, _VALUES_AT_ONCE // max(1, len(rows[0])))
        parts: list[Kulisch] = []
        with DefaultEnvironment():
            for start in range(0, len(rows), step):
                total = _add([*parts, _deposit(np.array(rows[start : start + step], np.float64))])
                parts = [total]
        return total

    def normalized(self) -> Kulisch:
        """The same values in two's complement: limbs in [0, 2**32) under one signed top limb."""
        limbs = np.empty((len(self.limbs) + 1, len(self)), np.int64)
        carry = limbs[-1]
        carry[...] = 0
        for source, limb in zip(self.limbs, limbs, strict=False):
            np.add(source, carry, out=limb)
            np.right_shift(limb, LIMB_BITS, out=carry)
            limb &= 0xFFFF_FFFF
        return Kulisch(limbs, self.low, self.special)

    def to_odd_floats(self) -> Array:
        """As float64, rounded to odd: a later rounding to 24 bits or fewer is then the only one."""
        value, error = np.zeros(len(self)), np.zeros(len(self))
        for limb in self.normalized().limbs[::-1]:
            digit = limb.astype(np.float64)
            value *= 2.0**LIMB_BITS
            total = value + digit
            error *= 2.0**LIMB_BITS
            error += digit - (total - value)
            value = total
            if self.high > FLOAT_LIMBS:
                # Far beyond FP32's range, only the sign matters.
                for plane in (value, error):
                    np.clip(plane, -(2.0**400), 2.0**400, out=plane)
        inexact = error != 0
        bits = value.view(np.int64)
        bits -= inexact & (np.signbit(error) != np.signbit(value))
        bits |= inexact
        value *= limb_unit(min(self.low, FLOAT_LIMBS))
        return np.where(value == 0, self.special, value + self.special)

    def to_elements(self, bits: int, out: Array | None = None) -> Array:
        """The wire form: for each lane a state byte, then a little-endian integer of `bits`."""
        size = (bits + 7) // 8
        out = np.empty((len(self), 1 + size), np.uint8) if out is None else out
        limbs = self.normalized().limbs
        has_specials = self.special.view(np.uint32).any()
        if has_specials:
            limbs[:, ~np.isfinite(self.special)] = 0
        sign = limbs[-1] >> 63
        for index, limb in enumerate(limbs, self.low):
            kept_bits = max(0, bits - 1 - LIMB_BITS * index)
            if kept_bits < LIMB_BITS:
                misfits = np.flatnonzero(((limb ^ sign) & 0xFFFF_FFFF) >> kept_bits)
                if len(misfits):
                    raise NotRepresentableError(f"a sum does not fit {bits} Kulisch bits")
        # Whole rows of zeros and sign bytes first, which is far cheaper than limb by limb.
        blanks = np.zeros((2, 1 + size), np.uint8)
        blanks[1, 1 + 4 * self.high :] = 0xFF
        np.take(blanks, sign, axis=0, out=out, mode="wrap")
        in_use = len(limbs) - (not (limbs[-1] != sign).any())
        for index, limb in enumerate(limbs[:in_use], self.low):
            column = out[:, 1 + 4 * index : 5 + 4 * index]
            if column.shape[1] == 4:
                column.view("<u4")[:, 0] = limb
            else:
                column[...] = limb[:, None].view(np.uint8)[:, : column.shape[1]]
        empty = np.flatnonzero(np.bitwise_or.reduce(limbs, axis=0) == 0)
        out[empty, 0] = _states(self.special[empty]) if has_specials else State.PLUS_ZERO
        return out

    @staticmethod
    def from_elements(elements: Array, bits: int) -> Kulisch:
        """Reads rows in the wire form, and holds them to validity rule V20."""
        states = elements[:, 0].copy()
        integers = elements[:, 1:]
        top = integers[:, -1].view(np.int8).copy()
        sign = (top >> 7).astype(np.int32)
        low, high = _limbs_in_use(elements, top_is_sign=bool((top == sign).all()))
        words = np.empty((high - low, len(elements)), np.int32)
        for index, word in enumerate(words, low):
            column = integers[:, 4 * index : 4 * index + 4]
            if column.shape[1] == 4:
                word[...] = column.view("<i4")[:, 0]
            else:
                word[...] = sign
                for byte in column.T[::-1]:
                    word[...] = word << 8 | byte
        nonzero = (np.bitwise_or.reduce(words, axis=0) | sign) != 0
        if states.max(initial=0) > State.MINUS_ZERO:
            raise FrameError("V20", f"Kulisch state {states.max()} is not assigned")
        if (nonzero != (states == State.FINITE)).any():
            raise FrameError("V20", "a Kulisch integer must be nonzero in state 0, and only there")
        if (top >> (bits - 1) % 8 != top >> 7).any():
            raise FrameError("V20", f"a Kulisch integer is wider than {bits} bits")
        limbs = words.view(np.uint32).astype(np.int64)
        limbs[-1] += np.left_shift(sign, LIMB_BITS, dtype=np.int64)
        plain = not (states & 3).any()
        special = np.zeros(len(states), np.float32) if plain else _SPECIAL_OF_STATE[states]
        return Kulisch(limbs, low, special)


# One term of a sum for a run of lanes: a one-dimensional array of a native type, or exact values.
type Values = Array | Kulisch


def _limbs_in_use(elements: Array, top_is_sign: bool) -> tuple[int, int]:
    """A range of limbs, never empty, with only zeros below it and only signs above.

    Columns are slow to read, so one pass over all the bytes finds those that equal the next.
    """
    count, size = elements.shape
    flat, differs = elements.reshape(-1), np.empty(elements.size, np.uint8)
    np.bitwise_xor(flat[:-1], flat[1:], differs[:-1])
    folded = count // _ROWS_AT_ONCE * _ROWS_AT_ONCE * size
    long_row = np.bitwise_or.reduce(differs[:folded].reshape(-1, _ROWS_AT_ONCE * size))
    rows = np.concatenate((long_row, differs[folded:])).reshape(-1, size)
    steps = np.flatnonzero(np.bitwise_or.reduce(rows)[1:-1]).tolist() or [0]
    low = 0 if elements[:, 1].any() else (steps[0] + 1) // 4
    high = (steps[-1] if top_is_sign else size - 2) // 4 + 1
    return min(low, high - 1), high


def spanning(parts: Sequence[Kulisch], special: Array) -> Kulisch:
    """Empty limbs that cover those of all the parts."""
    low = min((part.low for part in parts if len(part.limbs)), default=0)
    high = max((part.high for part in parts if len(part.limbs)), default=0)
    return Kulisch(np.zeros((high - low, len(special)), np.int64), low, special)


def rows_for(whole: Kulisch, part: Kulisch) -> Array:
    """The limbs of `whole` that have the units of those of `part`."""
    return whole.limbs[part.low - whole.low :][: len(part.limbs)]


def _add(parts: Sequence[Kulisch]) -> Kulisch:
    if len(parts) == 1:
        return parts[0]
    total = spanning(parts, parts[0].special.copy())
    for part in parts:
        rows_for(total, part)[...] += part.limbs
    for part in parts[1:]:
        total.special += part.special
    return total


def _deposit(terms: Array) -> Kulisch:
    """Sums the rows of a float64 matrix, which it destroys, peeling off limbs from the top."""
    special = np.zeros(terms.shape[1], np.float32)
    peak = _peak(terms)
    if not math.isfinite(peak) or terms.view(np.int64).min(initial=0) == -(2**63):  # holds a -0
        rough = terms.sum(axis=0, initial=-0.0)
        np.copyto(special, rough, where=(rough == 0) | ~np.isfinite(rough))
    if not math.isfinite(peak):
        terms[~np.isfinite(terms)] = 0
        peak = _peak(terms)
    high = (math.frexp(peak)[1] - 1 - UNIT_EXPONENT) // LIMB_BITS + 1 if peak else 0
    limbs = np.empty((high, terms.shape[1]), np.int64)
    peeled = np.empty_like(terms)
    terms += 0.0  # leaves no -0, so that all is peeled off when all bits are zero
    low = high
    while peak:
        low -= 1
        # Beside this constant a float64 counts in the limb's unit, so its bits are the digit.
        anchor = np.float64(1.5 * 2.0**52 * limb_unit(low))
        np.add(terms, anchor, out=peeled)
        digits = peeled.view(np.int64)
        offset = anchor.view(np.int64) * len(terms)  # wraps around, as the sum of the digits does
        np.subtract(digits[0] if len(terms) == 1 else digits.sum(axis=0), offset, out=limbs[low])
        peeled -= anchor
        terms -= peeled
        peak = float(terms.view(np.uint64).max())
    while low < high and not limbs[high - 1].any():  # the large terms have cancelled
        high -= 1
    return Kulisch(limbs[low:high], low, special)


def _peak(values: Array) -> float:
    return float(max(values.max(initial=0), -values.min(initial=0)))


def finite_peak(values: Array) -> float:
    """The largest magnitude among the finite values."""
    peak = _peak(values)
    return peak if math.isfinite(peak) else _peak(values[np.isfinite(values)])


def _states(special: Array) -> Array:
    """The states of lanes whose integer is zero."""
    states = np.where(np.isinf(special), State.PLUS_INFINITY, State.PLUS_ZERO) + np.signbit(special)
    states[np.isnan(special)] = State.NAN
    return states
