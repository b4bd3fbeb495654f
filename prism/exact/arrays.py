"""Exact sums of users' arrays: checking what comes in, and shaping what goes out."""

import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, TypeGuard

import numpy as np

from prism.errors import InputError
from prism.exact.accumulator import BLOCK_LANES, Sum, arrival_sum
from prism.exact.environment import DefaultEnvironment
from prism.exact.formats import (
    DTYPES,
    UNIT_EXPONENT,
    Accumulator,
    Array,
    Format,
    accumulator_named,
    common_format,
    format_of,
    kulisch_width,
    minimum_bits,
    result_format,
    type_name,
)
from prism.exact.kulisch import Kulisch, State, Values
from prism.exact.rounding import holders, narrowest

_MANY_TERMS, _SHORT_TERM = 64, 512


def exact_sum(
    arrays: Iterable[Any],
    dtype: Any = None,
    *,
    accumulator: str | Accumulator = Accumulator.KULISCH_FIXED,
    kulisch_bits: int | None = None,
) -> Array:
    """The element-wise sum of arrays of one shape, rounded once, so the same in any order.

    Terms are int8, float16, bfloat16 or float32, mixed or not. The result has their type (float32
    if mixed) unless `dtype` names another, or "kulisch" for unrounded elements along a new last
    axis, or "auto" for the narrowest of all these that holds every sum exactly.
    """
    is_exact = accumulator_named(accumulator) == Accumulator.KULISCH_FIXED
    terms: Sequence[Values]
    if is_exact and is_tall(arrays):
        formats, count, shape = {format_of(arrays.dtype, "array 0")}, len(arrays), arrays.shape[1:]
        terms = [Kulisch.of_rows(arrays.reshape(count, -1))]
    else:
        flat, shape = flat_terms(arrays)
        terms, formats, count = flat, {format_of(term.dtype) for term in flat}, len(flat)
    if not count:
        raise InputError("there is nothing to sum: give at least one array")
    format = common_format(formats) if dtype is None else result_format(dtype)
    bits = minimum_bits(count) if kulisch_bits is None else kulisch_width(kulisch_bits)
    if not is_exact:
        require_float32(formats)
        terms = [arrival_sum(terms)]
    return to_array(Sum(terms), format, bits, shape)


def is_tall(arrays: Any) -> TypeGuard[Array]:
    """Whether it is one array of many terms, each too short to be worth a NumPy call."""
    is_long = type(arrays) in (np.ndarray, np.memmap) and arrays.ndim and len(arrays) >= _MANY_TERMS
    return bool(is_long and 0 < arrays[0].size <= _SHORT_TERM)


def require_float32(formats: Iterable[int]) -> None:
    for format in formats:
        if format != Format.FP32:
            raise InputError(f"fp32_arrival sums only float32 terms, not {type_name(format)}")


def flat_term(array: Any, subject: str = "the array") -> tuple[Array, tuple[int, ...]]:
    """An array's values, contiguous and in C order and native byte order, and its shape."""
    if type(array) is not np.ndarray:
        if hasattr(array, "mask") and np.ma.is_masked(array):
            raise InputError(f"{subject} has masked values; fill them first")
        try:
            array = np.asarray(array)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{subject} cannot be read as an array: {error}") from None
    dtype = DTYPES[format_of(array.dtype, subject)]
    return array.astype(dtype, order="C", copy=False).reshape(-1), array.shape


def require_list(arrays: Any) -> None:
    if not isinstance(arrays, Iterable) or getattr(arrays, "ndim", 1) == 0:
        raise InputError(f"expected a list of arrays, not {type(arrays).__name__}")


def flat_terms(arrays: Iterable[Any]) -> tuple[list[Array], tuple[int, ...]]:
    """`flat_term` for arrays that must have one shape."""
    require_list(arrays)
    pairs = [flat_term(array, f"array {index}") for index, array in enumerate(arrays)]
    for index, (_, shape) in enumerate(pairs):
        if shape != pairs[0][1]:
            raise InputError(f"array {index} has shape {shape}, but array 0 has {pairs[0][1]}")
    return [term for term, _ in pairs], pairs[0][1] if pairs else ()


def to_array(total: Sum, format: int, kulisch_bits: int, shape: Sequence[int]) -> Array:
    """A sum in the form that users get for a result format."""
    if format == Format.AUTO:
        native = _narrowed(lambda block: [term[block] for term in total.terms], total.lanes)
        if native is not None:
            return native.reshape(shape)
    if format not in DTYPES:
        elements = total.to_elements(kulisch_bits)
        return elements.reshape(*shape, elements.shape[1])
    return total.round(np.empty(total.lanes, DTYPES[format])).reshape(shape)


def narrowed_elements(elements: Array, kulisch_bits: int) -> Array:
    """Kulisch elements in the narrowest native type that holds them all, or else as they are."""
    native = _narrowed(
        lambda at: [Kulisch.from_elements(elements[at], kulisch_bits)], len(elements)
    )
    return elements if native is None else native


def _narrowed(terms_of: Callable[[slice], Sequence[Values]], lanes: int) -> Array | None:
    singles, mask = np.empty(lanes, np.float32), (1 << len(DTYPES)) - 1
    for start in range(0, lanes, BLOCK_LANES):
        block = slice(start, start + BLOCK_LANES)
        floats = Sum(terms_of(block)).to_odd_floats()
        with DefaultEnvironment():
            mask &= int(np.bitwise_and.reduce(holders(floats)))
            singles[block] = floats
        if not mask:
            return None
    return Sum([singles]).round(np.empty(lanes, DTYPES[narrowest(mask)]))


_NOT_FRACTIONS: dict[int, float] = {
    State.NAN: math.nan,
    State.PLUS_INFINITY: math.inf,
    State.MINUS_INFINITY: -math.inf,
    State.PLUS_ZERO: 0.0,
    State.MINUS_ZERO: -0.0,
}


def element_value(element: bytes) -> Fraction | float:
    """The number in one Kulisch element. Zeros, infinities and NaN are floats."""
    if element[0] != State.FINITE:
        return _NOT_FRACTIONS.get(element[0], math.nan)
    return Fraction(int.from_bytes(element[1:], "little", signed=True), 1 << -UNIT_EXPONENT)


def to_fractions(elements: Array) -> list[Fraction | float]:
    """The numbers in a "kulisch" result, in C order."""
    return [element_value(row.tobytes()) for row in elements.reshape(-1, elements.shape[-1])]
