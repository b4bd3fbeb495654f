"""Element-wise exact sums that pay for integer limbs only where they must.

Each block of lanes is summed in float64, rounding upward.

1. If the processor's inexact flag stays clear, that sum is exact.
2. Otherwise a lower bound is summed too. Where the bounds are equal the sum is exact, and where
   they round alike that is the correctly rounded result.
3. The remaining lanes go through the Kulisch accumulator.
"""

import threading
from collections.abc import Iterator, Sequence

import numpy as np

from prism.exact import environment
from prism.exact.bfloat import sum_pairs
from prism.exact.compact import Addends, Scattered
from prism.exact.elements import write_floats, write_sums
from prism.exact.environment import DefaultEnvironment
from prism.exact.formats import DTYPES, Array, Format, value_bytes
from prism.exact.kulisch import FLOAT_LIMBS, Kulisch, Values, limb_unit
from prism.exact.rounding import bits_of, round_into

BLOCK_LANES = 32768  # long enough to hide the cost of a NumPy call, and short enough for the cache
_LIMB_LANES = 4096
_WORTH_PAIRING, _WORTH_STAGING = 4096, 8192
_FP16, _BF16, _INT8 = DTYPES[Format.FP16], DTYPES[Format.BF16], DTYPES[Format.INT8]


class _Scratch(threading.local):
    def __init__(self) -> None:
        memory = np.empty(4 * BLOCK_LANES + 8)
        start = -memory.ctypes.data % 64 // 8  # vector loads that straddle cache lines cost double
        planes = memory[start : start + 4 * BLOCK_LANES].reshape(4, -1)
        self.planes = (*planes[:3], planes[3].view(np.int32))


_scratch = _Scratch()


class Sum:
    """The exact sum of terms of equal length. It is worked out when a form of it is asked for."""

    def __init__(self, terms: Sequence[Values]) -> None:
        self.lanes = len(terms[0])
        kinds = set(map(type, terms))
        self._has_limbs = Kulisch in kinds or Scattered in kinds
        if Addends in kinds:
            terms = [row for t in terms for row in (t.rows if isinstance(t, Addends) else [t])]
        self.terms = terms

    def round(self, out: Array) -> Array:
        """Writes the sum, rounded once, to an array of a native type that overlaps no term."""
        with DefaultEnvironment():
            if out.dtype == _INT8:
                for start in range(0, self.lanes, BLOCK_LANES):
                    block = slice(start, start + BLOCK_LANES)
                    round_into(out[block], Sum([t[block] for t in self.terms]).to_odd_floats())
                return out
            all_bfloat = all([getattr(term, "dtype", None) is _BF16 for term in (out, *self.terms)])
            if all_bfloat and self.lanes >= _WORTH_PAIRING and environment.CAN_ROUND_UP:
                self._round_pairs(out)
            else:
                self._round_blocks(out)
        return out

    def _round_blocks(self, out: Array) -> None:
        unsure = []
        for block, _, lower, upper in self._bounded_blocks(out):
            result = out[block]
            round_into(result, upper)
            if lower is not None:
                other = np.empty_like(result)
                round_into(other, lower)
                [lanes] = (bits_of(other) != bits_of(result)).nonzero()
                if len(lanes):
                    unsure.append(lanes[lower[lanes] < upper[lanes]] + block.start)
        # The limbs have a high fixed cost, so the few lanes of many blocks go together.
        for lanes, exact in _limb_sums(self.terms, np.concatenate(unsure)) if unsure else ():
            rounded = np.empty(len(lanes), out.dtype)
            round_into(rounded, exact.to_odd_floats())
            out[lanes] = rounded

    def _round_pairs(self, out: Array) -> None:
        unsettled, start, even = [], 0, self.lanes & ~1
        while start < even:
            end = min(start + 2 * BLOCK_LANES, even)
            planes = [plane.view(np.float32)[: end - start] for plane in _scratch.planes[:3]]
            terms = [np.ascontiguousarray(term[start:end]) for term in self.terms]
            unsettled.append(sum_pairs(terms, out[start:end], planes) + start)
            start = end
            if len(unsettled[-1]) > BLOCK_LANES // 2:  # the data is too wide for float32
                break
        if len(lanes := np.concatenate(unsettled)):
            rounded = np.empty(len(lanes), _BF16)
            Sum([term[lanes] for term in self.terms])._round_blocks(rounded)
            out[lanes] = rounded
        Sum([term[start:] for term in self.terms])._round_blocks(out[start:])

    def to_odd_floats(self) -> Array:
        """The sum as float64: exact where that is possible, and otherwise rounded to odd."""
        out = np.empty(self.lanes)
        with DefaultEnvironment():
            for block, terms, lower, upper in self._bounded_blocks(out):
                out[block] = upper
                if lower is not None:
                    for lanes, exact in _limb_sums(terms, np.flatnonzero(lower < upper)):
                        out[block][lanes] = exact.to_odd_floats()
        return out

    def to_elements(self, bits: int, out: Array | None = None) -> Array:
        """The sum as Kulisch elements in their wire form, one row a lane."""
        if out is None:
            out = np.empty((self.lanes, value_bytes(Format.KULISCH, bits)), np.uint8)
        with DefaultEnvironment():
            for block, terms, lower, upper in self._bounded_blocks():
                if lower is None:
                    write_floats(upper, bits, out[block])
                    continue
                unsure = np.flatnonzero(lower < upper)
                upper[unsure] = 0  # a mere bound might not fit where the sum does
                write_floats(upper, bits, out[block])
                if not write_sums(terms, unsure, bits, out[block]):
                    for lanes, exact in _limb_sums(terms, unsure):
                        out[block][lanes] = exact.to_elements(bits)
        return out

    def to_addends(self, first: Array, most: int) -> list[tuple[int, Array, Array]] | None:
        """Writes a first float64 addend for every lane. Gives the later ones: each with its index
        and its lanes. None if the sum needs limbs, or more than `most` addends."""
        if self._has_limbs or not environment.CAN_ROUND_UP:
            return None
        later = []
        with DefaultEnvironment():
            for block, terms, lower, upper in self._bounded_blocks(first):
                first[block] = upper
                if lower is None or not len(lanes := np.flatnonzero(lower < upper)):
                    continue
                addends = list(_distil([np.asarray(term[lanes], np.float64) for term in terms]))
                if len(addends) > most:
                    return None
                lanes += block.start
                first[lanes] = addends[0]
                later += [(index, lanes, addend) for index, addend in enumerate(addends)][1:]
        return later

    def _bounded_blocks(
        self, out: Array | None = None
    ) -> Iterator[tuple[slice, Sequence[Values], Array | None, Array]]:
        """Each block's place, terms and bounds. With no lower bound, the upper one is exact.

        Until it is given, a block of `out` serves as scratch, which also brings it into the cache.
        """
        was_exact = True
        if out is not None and (out.itemsize < 4 or not out.flags.c_contiguous):
            out = None
        for start in range(0, self.lanes, BLOCK_LANES):
            block = slice(start, start + BLOCK_LANES)
            terms = self.terms if self.lanes <= BLOCK_LANES else [t[block] for t in self.terms]
            floats: Sequence[Array] | None = terms  # type: ignore[assignment]
            if self._has_limbs:
                exact = Kulisch.total(terms)
                terms, floats = [exact], as_floats(exact)
            if floats is None or not environment.CAN_ROUND_UP:
                unbounded = np.full(len(terms[0]), np.inf)
                yield block, terms, -unbounded, unbounded
                continue
            words = _scratch.planes[3] if out is None else out[block].view(np.int32)
            # Neighbouring blocks tend to be alike, so the lower bound is rarely wasted.
            lower, upper, is_exact = _bounds(floats, words, with_lower=not was_exact)
            if was_exact and not is_exact:
                lower, upper, _ = _bounds(floats, words, with_lower=True)
            was_exact = is_exact
            yield block, terms, None if is_exact else lower, upper


def _bounds(terms: Sequence[Array], words: Array, with_lower: bool) -> tuple[Array, Array, bool]:
    lanes = len(terms[0])
    lower, upper, wide, words = (plane[:lanes] for plane in (*_scratch.planes[:3], words))
    environment.start_rounding_up()
    widen(terms[0], upper, words)
    if with_lower:
        np.negative(upper, lower)
    for term in terms[1:]:
        widen(term, wide, words)
        np.add(upper, wide, upper)
        if with_lower:
            np.subtract(lower, wide, lower)
    rounded = environment.stop_rounding_up()
    if with_lower:
        np.negative(lower, lower)
    return lower, upper, not rounded


def widen(term: Array, out: Array, words: Array) -> None:
    """`out[...] = term`, without NumPy's slow element-by-element casts of 16-bit floats."""
    if term.itemsize == 4 and len(term) >= _WORTH_STAGING:
        # A cast waits for each cache line in turn, where a plain copy fetches many at once.
        staged = words.view(np.float32)
        staged[...] = term
        out[...] = staged
        return
    if term.itemsize != 2 or len(term) < 1024:
        out[...] = term
        return
    words[...] = term.view(np.int16)
    if term.dtype == _BF16:
        np.left_shift(words, 16, words)
        out[...] = words.view(np.float32)
    elif (term.view(np.int16) & 0x7C00).max() == 0x7C00:  # an infinity or a NaN
        out[...] = term
    else:
        np.left_shift(words, 13, words)
        np.bitwise_and(words, ~0x7000_0000, words)
        out[...] = words.view(np.float32)
        np.multiply(out, 2.0**112, out)  # the difference of the exponent biases


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact error (Knuth), unless something overflows."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _distil(terms: list[Array]) -> Iterator[Array]:
    """Few addends for many finite terms: their rounded sum, that of its errors, and so on."""
    while terms:
        total, errors = terms[0], []
        for term in terms[1:]:
            total, error = two_sum(total, term)
            errors += [error] * bool(error.any())
        yield total
        terms = errors


def as_floats(exact: Kulisch) -> list[Array] | None:
    """Float64 terms with the same sum, largest first so that partial sums stay short."""
    if (
        exact.high > FLOAT_LIMBS
        or max(exact.limbs.max(initial=0), -exact.limbs.min(initial=0)) >> 53
    ):
        return None
    # Negating twice turns an empty limb into -0, which leaves the sign of a zero sum alone.
    floats = [-limb * -limb_unit(index) for index, limb in enumerate(exact.limbs, exact.low)]
    return [exact.special, *reversed(floats)]


def _limb_sums(terms: Sequence[Values], lanes: Array) -> Iterator[tuple[Array, Kulisch]]:
    for start in range(0, len(lanes), _LIMB_LANES):
        some = lanes[start : start + _LIMB_LANES]
        yield some, Kulisch.total([term[some] for term in terms])


def arrival_sum(terms: Sequence[Values]) -> Array:
    """FP32_ARRIVAL: the first term as it is, then one float32 rounding for each later one."""
    with DefaultEnvironment():
        floats = [t.to_odd_floats() if isinstance(t, Kulisch) else t for t in terms]
        total = floats[0].astype(np.float32)
        for term in floats[1:]:
            total += term.astype(np.float32, copy=False)
    return total
