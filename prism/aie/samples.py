"""Sample types, and their passage to and from the 32-bit words that streams carry."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from prism.aie.errors import GraphError

Array = NDArray[Any]
Words = NDArray[np.uint32]
WORD = np.dtype(np.uint32)
MAX_TRAFFIC_WORDS = 1 << 24

# ADF's names. A complex integer is a pair, so its arrays have a last axis of two.
_ADF_TYPES: dict[str, Any] = {
    "float": np.float32,
    "cfloat": np.complex64,
    "cint16": (np.int16, 2),
    "cint32": (np.int32, 2),
}


def sample_type(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        found = np.dtype(_ADF_TYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype)
        if found.base.isnative and (found.base.kind in "iu" or found.char in "fF"):
            return found
    except TypeError:
        pass
    raise GraphError(
        f"the array has no sample type {dtype!r}; "
        "use an integer type, float32, cint16, cint32 or cfloat"
    )


def beat_layout(dtype: DTypeLike, bits: int) -> tuple[np.dtype[Any], int]:
    """The type of a value in a PLIO's file, and how many fill a beat. A complex sample is two."""
    base = sample_type(dtype).base
    scalar = np.dtype(np.float32) if base.kind == "c" else base
    if bits not in (32, 64, 128) or bits < 8 * scalar.itemsize:
        raise GraphError(f"a {bits}-bit PLIO cannot carry {scalar}; choose a wider one, up to 128")
    return scalar, bits // (8 * scalar.itemsize)


def as_samples(words: Words, dtype: np.dtype[Any]) -> Array:
    samples = words.view(dtype.base)
    return samples.reshape(*words.shape[:-1], -1, 2) if dtype.shape else samples


def as_words(values: ArrayLike) -> Words:
    """A private copy of the bits of an array. Python numbers become int32, float32 or cfloat."""
    array = np.array(values, order="C")
    if not isinstance(values, np.ndarray | np.generic) and array.dtype.itemsize >= 8:
        if array.dtype.kind in "fc":
            array = array.astype(np.float32 if array.dtype.kind == "f" else np.complex64)
        elif array.dtype.kind in "iu" and array.min() >= -(2**31) and array.max() < 2**32:
            array = array.astype(np.uint32)
        else:
            raise GraphError("plain data must be numbers that fit 32 bits; pass others as an array")
    sample_type(array.dtype)
    if array.nbytes % 4:
        raise GraphError(f"a stream carries whole 32-bit words, and {array.nbytes} bytes are not")
    return array.reshape(-1).view(WORD)


@dataclass(frozen=True, eq=False)
class Traffic:
    """What crosses a PLIO: words, and the position just past each word that has TLAST."""

    words: Words
    ends: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        words = self.words
        if not (isinstance(words, np.ndarray) and words.dtype == WORD and words.strides == (4,)):
            object.__setattr__(self, "words", as_words(words))
        if (np.diff([0, *self.ends]) < 1).any() or max(self.ends, default=0) > len(self.words):
            raise GraphError(f"the ends of packets must rise, from 1 to {len(self.words):,} words")

    @classmethod
    def of_packets(cls, packets: list[tuple[int, ArrayLike]]) -> Traffic:
        """From pairs of a header word and its data."""
        headers = as_words([int(header) for header, _ in packets]).reshape(-1, 1)
        runs: list[tuple[Words, bool]] = []
        for header, (_, data) in zip(headers, packets, strict=True):
            runs += (header, False), (as_words(data), True)
        return cls.of_runs(runs)

    @classmethod
    def of_runs(cls, runs: list[tuple[Words, bool]]) -> Traffic:
        ends = np.cumsum([len(words) for words, _ in runs]).tolist()
        return cls(
            np.concatenate([np.empty(0, WORD), *(words for words, _ in runs)]),
            tuple(end for end, (_, last) in zip(ends, runs, strict=True) if last),
        )

    def runs(self) -> list[tuple[Words, bool]]:
        """The words, cut after each TLAST, each run with whether it ends in one."""
        starts = (0, *self.ends)
        runs = [(self.words[a:b], True) for a, b in zip(starts, self.ends, strict=False)]
        if starts[-1] < len(self.words):
            runs.append((self.words[starts[-1] :], False))
        return runs

    def samples(self, dtype: DTypeLike) -> Array:
        return as_samples(self.words, sample_type(dtype))

    def packets(self, dtype: DTypeLike = np.int32) -> list[tuple[int, Array]]:
        """Each whole packet as its header word and its data."""
        kind = sample_type(dtype)
        return [(int(run[0]), as_samples(run[1:], kind)) for run, last in self.runs() if last]
