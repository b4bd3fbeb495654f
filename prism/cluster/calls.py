"""From the arguments that users give to a `Call`, and from its end to what they get back."""

import math
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from typing import Any, TypedDict, Unpack

import numpy as np

from prism.errors import InputError
from prism.exact import Accumulator, Array, Format, Kulisch, Values
from prism.exact.arrays import flat_term, flat_terms, require_float32
from prism.exact.formats import (
    DTYPES,
    accumulator_named,
    common_format,
    format_of,
    integer,
    kulisch_width,
    result_format,
    type_name,
)
from prism.exact.partial import PartialSum
from prism.protocol.messages import Signature
from prism.protocol.transfer import Call

_EXACT = int(Accumulator.KULISCH_FIXED)
_UNUSABLE = Signature(None, Format.FP32, 1, None, None, _EXACT, None, None)


class Options(TypedDict, total=False):
    """Choices that every rank of a call must make alike."""

    accumulator: str | Accumulator  # "kulisch_fixed", or the inexact "fp32_arrival"
    partial: str | Format | None  # how sums travel between switches: "kulisch", "auto" or "fp32"
    kulisch_bits: int | None


class Request:
    """Unusable arguments give a call that fails on every rank, so that the ranks stay in step."""

    def __init__(self, ranks: Container[int]) -> None:
        self._ranks = ranks
        self._out: Array | None = None
        self._raised: BaseException | None = None
        self.call = Call(_UNUSABLE, ())

    def of_array(
        self, array: Any, root: Any, dtype: Any, out: Any, timeout: Any, options: Options
    ) -> Request:
        try:
            is_usual = root is None and dtype is None and not options
            is_usual = is_usual and type(array) is np.ndarray and _is_plain(array)
            if is_usual and (out is None or (out is array and array.flags.writeable)):
                self._build_usual(array, out, timeout)
                return self
            term, shape = flat_term(array)
            format = format_of(term.dtype)
            self._build([term], 1, shape, {format}, root, dtype, out, timeout, options)
        except BaseException as error:
            self._refuse(error)
        return self

    def of_terms(
        self,
        terms: Iterable[Any] | PartialSum,
        dtype: Any,
        out: Any,
        timeout: Any,
        options: Options,
    ) -> Request:
        try:
            total = terms if isinstance(terms, PartialSum) else PartialSum.of(terms)
            shape = getattr(out, "shape", None) if total.shape is None else total.shape
            self._build(
                total.terms, total.count, shape, total.formats, None, dtype, out, timeout, options
            )
        except BaseException as error:
            self._refuse(error)
        return self

    def result(self) -> Array | None:
        if self.call.error:
            raise self._raised or self.call.error
        result, out = self.call.result, self._out
        if out is None or result is None:
            return result
        if not _is_plain(out):
            out[...] = result
        return out

    def _build_usual(self, array: Array, out: Array | None, timeout: Any) -> None:
        """What `_build` makes of a plain array, alone or in place, in a third of the time."""
        signature = _usual_signature(array.shape, array.dtype)
        term, timeout = array.reshape(-1), None if timeout is None else seconds(timeout)
        self._out, in_place = out, out is not None
        self.call = Call(signature, [term], term if in_place else None, timeout, in_place)

    def _refuse(self, error: BaseException) -> None:
        """What the caller's own code raised, as a generator of terms may, goes back to it as is."""
        self._raised = error
        is_ours = isinstance(error, InputError)
        self.call.error = InputError(error if is_ours else f"the arguments raised {error!r}")

    def _build(
        self,
        terms: Sequence[Values],
        count: int,
        shape: tuple[int, ...] | None,
        formats: set[Format],
        root: Any,
        dtype: Any,
        out: Any,
        timeout: Any,
        options: Options,
    ) -> None:
        output = common_format(formats) if formats else None
        if dtype is not None:
            output = result_format(dtype)
        if out is not None:
            output = _check_out(out, shape, None if dtype is None else output)
        if root is not None and (root := integer(root, "root")) not in self._ranks:
            raise InputError(f"the root is {root}, but the group has no such rank")
        if timeout is not None:
            timeout = seconds(timeout)
        accumulator, partial, bits = _check_options(**options) if options else (_EXACT, None, None)
        if accumulator != _EXACT:
            require_float32(formats)
            if count != 1:
                raise InputError("fp32_arrival takes exactly one term from each rank")
        format = next(iter(formats)) if count == 1 else Format.KULISCH
        signature = Signature(shape, format, count or 1, output, root, accumulator, partial, bits)
        call = self.call = Call(signature, terms, timeout=timeout)
        self._out = out
        if out is not None and _is_plain(out):
            call.out = np.asarray(out).reshape(-1)
            call.terms = [self._apart_from_out(term, call.out) for term in terms]

    def _apart_from_out(self, term: Values, out: Array) -> Values:
        """A result may overwrite a term only lane for lane."""
        if isinstance(term, Kulisch) or not np.may_share_memory(term, out):
            return term
        if term.itemsize == out.itemsize and term.ctypes.data == out.ctypes.data:
            self.call.in_place = True
            return term
        return term.copy()


@lru_cache(1024)
def _usual_signature(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Signature:
    format = format_of(dtype)
    return Signature(shape, format, 1, format, None, _EXACT, None, None)


def _is_plain(out: Array) -> bool:
    return out.flags.c_contiguous and out.dtype.isnative


def seconds(timeout: Any) -> float:
    if not (isinstance(timeout, (int, float, np.integer, np.floating)) and timeout > 0):
        raise InputError(f"the timeout is {timeout!r}, but must be a positive number of seconds")
    return float(timeout)


def _check_out(out: Any, shape: tuple[int, ...] | None, output: Format | None) -> Format:
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise InputError("out must be a writable NumPy array")
    if out.shape != shape:
        raise InputError(f"out has shape {out.shape}, but the input has {shape}")
    format = format_of(out.dtype, "out")
    if output not in (None, format):
        raise InputError(f"out is {out.dtype.name}, but dtype is {type_name(output or 0)}")
    return format


def _check_options(
    accumulator: str | Accumulator = Accumulator.KULISCH_FIXED,
    partial: str | Format | None = None,
    kulisch_bits: int | None = None,
    **unknown: Any,
) -> tuple[int, int | None, int | None]:
    if unknown:
        raise InputError(f"there is no option {min(unknown)!r}")
    policy = accumulator_named(accumulator)
    allowed = (Format.KULISCH if policy == _EXACT else Format.FP32, Format.AUTO)
    names = {type_name(each): each for each in allowed} | {e.name.lower(): e for e in allowed}
    chosen = partial if isinstance(partial, Format | None) else names.get(str(partial).lower(), 0)
    if chosen not in (None, *allowed):
        raise InputError(
            f"partials under {policy.name.lower()} are {allowed[0].name.lower()} or auto, "
            f"not {partial}"
        )
    return policy, chosen, None if kulisch_bits is None else kulisch_width(kulisch_bits)


def one_for_each_rank(
    arrays: Iterable[Any],
    ranks: int,
    root: Any,
    dtype: Any,
    timeout: Any,
    **options: Unpack[Options],
) -> list[Request]:
    """The requests of a process that plays every rank. Raises at once for unusable arguments."""
    terms, shape = flat_terms(arrays)
    if len(terms) != ranks:
        raise InputError(f"the tree has {ranks} ranks, but there are {len(terms)} arrays")
    formats = {format_of(term.dtype) for term in terms}
    output = common_format(formats) if dtype is None else result_format(dtype)
    requests = [
        Request(range(ranks)).of_array(term.reshape(shape), root, output, None, timeout, options)
        for term in terms
    ]
    # All get the same bits, so one array serves them all.
    shared = np.empty(math.prod(shape), DTYPES[output]) if output in DTYPES else None
    for request in requests:
        if request.call.error:
            request.result()
        request.call.out = shared
    return requests
