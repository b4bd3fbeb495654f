"""Faults that are done to frames on purpose, from a seed."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from prism.errors import InputError
from prism.wire.train import Parcel, Train, frame_count, frames_of, macs_of

MOST_PEERS = 1024
_REORDER_DELAY = 0.001
_SPAN = re.compile(r"\s*([\w.-]+?)\s*(?:[:@]\s*([0-9.]+)\s*(?:-\s*([0-9.]+)?)?)?\s*")


@dataclass(frozen=True)
class Partition:
    """Cuts a member off, in seconds from the first frame. With no `end` it never heals."""

    member: str  # "manager", a switch's name, or "rank3"
    start: float = 0.0
    end: float = math.inf

    @staticmethod
    def parse(text: str) -> Partition:
        """`leaf1`, `leaf1:0.5` or `leaf1:0.5-2`."""
        try:
            member, start, end = _SPAN.fullmatch(text).groups()  # type: ignore[union-attr]
            return Partition(member, float(start or 0), float(end or "inf"))
        except AttributeError, ValueError:
            raise InputError(
                f"{text!r} is not a partition; write it as rank3 or leaf1:0.5-2"
            ) from None

    def __post_init__(self) -> None:
        if not 0 <= self.start < self.end:
            raise InputError(f"the partition of {self.member} must end after it starts")

    def __str__(self) -> str:
        start, end = (np.format_float_positional(t, trim="-") for t in (self.start, self.end))
        return f"{self.member}:{start}-{end}".removesuffix("-inf").removesuffix(":0")


@dataclass(frozen=True)
class Faults:
    """The chances are for each frame on each link, of any class."""

    loss: float = 0.0
    burst: float = 1.0  # the mean number of frames lost in a row; `loss` stays the overall share
    duplicate: float = 0.0
    reorder: float = 0.0
    truncate: float = 0.0
    delay: float = 0.0  # seconds, for every frame
    partitions: tuple[Partition, ...] = ()

    def __post_init__(self) -> None:
        for name in ("loss", "duplicate", "reorder", "truncate"):
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(
                    f"{name} is {getattr(self, name):g}, but must be from 0 to 1; 5% is 0.05"
                )
        if not 1 <= self.burst <= 1e6:
            raise InputError(f"burst is {self.burst:g}, but must be from 1 to 1,000,000 frames")
        if not 0 <= self.delay <= 10:
            raise InputError(f"delay is {self.delay:g}, but must be from 0 to 10 seconds")

    def as_data(self) -> dict[str, Any]:
        """As in a cluster file."""
        return vars(self) | {"partitions": list(map(str, self.partitions))}

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> Faults:
        return Faults(**{**data, "partitions": tuple(map(Partition.parse, data["partitions"]))})


NO_FAULTS = Faults()


class Injector:
    def __init__(self, faults: Faults, macs: Mapping[str, bytes], seed: tuple[int, ...]) -> None:
        self.faults = faults
        self.counts: Counter[str] = Counter()
        self.lost: Counter[tuple[bytes, bytes]] = Counter()  # by destination and source
        self._macs = macs
        self._random = np.random.default_rng(seed)
        self._start: float | None = None
        self._burst_left = 0
        burst_start = faults.loss / (faults.burst * (1 - faults.loss) + faults.loss)
        self._chances = burst_start, faults.truncate, faults.duplicate, faults.reorder
        # Counting frames to each kind's next hit leaves no work for the frames in between.
        self._seen = 0
        self._due = [self._gap(chance) - 1 for chance in self._chances]

    def apply(self, parcel: Parcel, now: float) -> Iterator[tuple[float, Parcel]]:
        """What is left of a parcel, each part with its delay."""
        faults, frames = self.faults, frame_count(parcel)
        if self._is_cut_off(parcel, now):
            self.counts["partitioned"] += frames
            self.lost[macs_of(parcel)] += frames
            return
        base, self._seen = self._seen, self._seen + frames
        start = self._lose(parcel, frames) if self._burst_left else 0
        while (due := min(self._due)) < self._seen:
            hits = [each == due for each in self._due]
            self._due = [
                due + self._gap(chance) if hit else each
                for hit, each, chance in zip(hits, self._due, self._chances, strict=True)
            ]
            if (index := due - base) < start:
                continue
            if index > start:
                yield faults.delay, _cut(parcel, start, index)
            if hits[0]:
                self._burst_left = self._gap(1 / faults.burst)
                start = index + self._lose(parcel, frames - index)
            else:
                yield from self._disturb(_cut(parcel, index, index + 1), *hits[1:])
                start = index + 1
        if start < frames:
            yield faults.delay, _cut(parcel, start, frames)

    def _gap(self, chance: float) -> int:
        return int(self._random.geometric(chance)) if chance else 1 << 80

    def _is_cut_off(self, parcel: Parcel, now: float) -> bool:
        self._start = now if self._start is None else self._start
        age = now - self._start
        return bool(self.faults.partitions) and any(
            each.start <= age < each.end and self._macs.get(each.member) in macs_of(parcel)
            for each in self.faults.partitions
        )

    def _lose(self, parcel: Parcel, most: int) -> int:
        lost = min(self._burst_left, most)
        self._burst_left -= lost
        self.counts["lost"] += lost
        if lost and (len(self.lost) < MOST_PEERS or macs_of(parcel) in self.lost):
            self.lost[macs_of(parcel)] += lost
        return lost

    def _disturb(
        self, frame: Parcel, truncate: bool, duplicate: bool, reorder: bool
    ) -> Iterator[tuple[float, Parcel]]:
        delay = self.faults.delay
        if truncate:
            [whole] = frames_of(frame)
            frame = whole[: self._random.integers(len(whole) or 1)]
            self.counts["truncated"] += 1
        if duplicate:
            self.counts["duplicated"] += 1
            yield delay + self._random.random() * _REORDER_DELAY, frame
        if reorder:
            self.counts["reordered"] += 1
            delay += self._random.random() * (_REORDER_DELAY + delay)
        yield delay, frame


def _cut(parcel: Parcel, start: int, stop: int) -> Parcel:
    return parcel.cut(start, stop) if isinstance(parcel, Train) else parcel
