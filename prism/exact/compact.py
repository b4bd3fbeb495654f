"""Exact values in forms that are smaller than limbs, and the joining of runs in any form.

Limbs take up to 80 bytes a lane, and one wide value widens its whole run. So values wait in these
forms, which make their limbs only when something asks for them.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from prism.exact.environment import DefaultEnvironment
from prism.exact.formats import Array, Format
from prism.exact.kulisch import Kulisch, Values, rows_for, spanning


class _Compact(Kulisch):
    __slots__ = ()

    def _in_limbs(self) -> Kulisch:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name not in Kulisch.__slots__:
            raise AttributeError(name)
        exact = self._in_limbs()
        self.limbs, self.low, self.special = exact.limbs, exact.low, exact.special
        return getattr(exact, name)


class Addends(_Compact):
    """Float64 rows, each column of which adds up to a value. Sums take the rows as they are."""

    __slots__ = ("rows",)

    def __init__(self, rows: Array) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return int(self.rows.shape[1])

    def __getitem__(self, lanes: slice | Array) -> Addends:
        return Addends(self.rows[:, lanes])

    def _in_limbs(self) -> Kulisch:
        return Kulisch.of_rows(self.rows)


class Scattered(_Compact):
    """Native values, but for some `lanes`, in rising order, which are zero there and `wide`."""

    __slots__ = ("lanes", "natives", "wide")

    def __init__(self, natives: Array, lanes: Array, wide: Kulisch) -> None:
        self.natives, self.lanes, self.wide = natives, lanes, wide

    def __len__(self) -> int:
        return len(self.natives)

    def __getitem__(self, lanes: slice | Array) -> Kulisch:
        if not isinstance(lanes, slice) or lanes.step:
            return Kulisch.__getitem__(self, lanes)
        start, stop, _ = lanes.indices(len(self))
        some = slice(*self.lanes.searchsorted((start, stop)).tolist())
        return Scattered(self.natives[lanes], self.lanes[some] - start, self.wide[some])

    def _in_limbs(self) -> Kulisch:
        natives = Kulisch.total([self.natives])
        exact = spanning([natives, self.wide], natives.special)
        rows_for(exact, natives)[...] = natives.limbs
        rows_for(exact, self.wide)[:, self.lanes] = self.wide.limbs
        exact.special[self.lanes] = self.wide.special
        return exact


def interleave(by_format: Mapping[int, Values], lane_formats: Array) -> Values:
    """One run from the values of each format, and the format of each lane."""
    if len(by_format) == 1:
        return next(iter(by_format.values()))
    natives = np.zeros(len(lane_formats), np.float32)
    with DefaultEnvironment():
        for format, values in by_format.items():
            if not isinstance(values, Kulisch):
                natives[lane_formats == format] = values
    wide = by_format.get(Format.KULISCH)
    if not isinstance(wide, Kulisch):
        return natives
    return Scattered(natives, np.flatnonzero(lane_formats == Format.KULISCH), wide)


def concatenate(pieces: Sequence[Values]) -> Values:
    """Consecutive runs of lanes as one. Differing forms meet in one that holds them all."""
    if len(pieces) == 1:
        return pieces[0]
    kinds = {type(piece) for piece in pieces if isinstance(piece, Kulisch)}
    if not kinds:
        return _join_natives(list(map(np.asarray, pieces)))
    if kinds == {Addends}:
        return _join_rows(
            [p.rows if isinstance(p, Addends) else np.asarray(p)[None] for p in pieces]
        )
    wide = [piece for piece in pieces if isinstance(piece, Kulisch)]
    if len(wide) == len(pieces) and Scattered not in kinds:
        return _join_limbs(wide)
    parts = list(map(_as_scattered, pieces))
    starts = accumulate(map(len, parts), initial=0)
    return Scattered(
        _join_natives([part.natives for part in parts]),
        np.concatenate([part.lanes + start for part, start in zip(parts, starts, strict=False)]),
        _join_limbs([part.wide for part in parts]),
    )


def _as_scattered(values: Values) -> Scattered:
    if isinstance(values, Scattered):
        return values
    if isinstance(values, Kulisch):
        return Scattered(np.zeros(len(values), np.float32), np.arange(len(values)), values)
    return Scattered(values, np.arange(0), Kulisch.zeros(0))


def _join_natives(arrays: Sequence[Array]) -> Array:
    dtypes = {array.dtype for array in arrays}
    with DefaultEnvironment():
        return np.concatenate(arrays, dtype=dtypes.pop() if len(dtypes) == 1 else np.float32)


def _join_rows(pieces: Sequence[Array]) -> Addends:
    joined = np.empty((max(map(len, pieces)), sum([rows.shape[1] for rows in pieces])))
    rest = joined
    with DefaultEnvironment():
        for rows in pieces:
            place, rest = rest[:, : rows.shape[1]], rest[:, rows.shape[1] :]
            place[: len(rows)], place[len(rows) :] = rows, -0.0
    return Addends(joined)


def _join_limbs(parts: Sequence[Kulisch]) -> Kulisch:
    joined = spanning(parts, np.concatenate([part.special for part in parts]))
    start = 0
    for part in parts:
        rows_for(joined, part)[:, start : start + len(part)] = part.limbs
        start += len(part)
    return joined
