"""Turns sums into cargo under a partial or output policy, AUTO included."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, pairwise

import numpy as np

from prism.exact import Sum
from prism.exact.environment import DefaultEnvironment
from prism.exact.formats import DTYPES, UNIT_EXPONENT, Array, Format, value_bytes, value_sizes
from prism.exact.kulisch import finite_peak
from prism.exact.rounding import holders, narrowest
from prism.wire.batch import windows
from prism.wire.groups import TILE, WORTH_MIXING, choose_groups, hardware_groups, plain_formats
from prism.wire.layout import GROUP
from prism.wire.train import MIXED, Cargo, body_room, values_per_frame


def new_bytes(size: int) -> Array:
    return np.empty(size, np.uint8)


class Packer:
    """Packs one stream. Fed in multiples of `tile` lanes, its frames depend on the values alone."""

    def __init__(
        self,
        policy: int,
        length: int,
        mtu: int,
        kulisch_bits: int,
        allocate: Callable[[int], Array] = new_bytes,
        native_bytes: int | None = None,
        hardware_tile: int | None = None,
    ) -> None:
        """`native_bytes` is the value bytes of a native frame, if not all that fit. With a
        `hardware_tile`, AUTO groups are chosen as the FPGA chooses them."""
        self._hardware_tile = hardware_tile
        self._policy, self._length, self._mtu, self._bits = policy, length, mtu, kulisch_bits
        self._allocate, self._native_bytes = allocate, native_bytes
        self.tile = TILE if policy == Format.AUTO else self._per_frame(policy)
        self.seam = TILE if policy == Format.AUTO else 1

    def pack(self, total: Sum, first: int) -> list[Cargo]:
        return self.pack_parts([total], first, total.lanes)

    def pack_parts(self, parts: Iterable[Sum], first: int, lanes: int) -> list[Cargo]:
        """Consecutive sums, `lanes` in all. Under AUTO each must start at a multiple of `seam`."""
        if self._policy != Format.AUTO:
            return [self._uniform(parts, first, lanes, self._policy)]
        cargo: list[Cargo] = []
        for total in parts:
            cargo += self._auto(total, first)
            first += total.lanes
        return cargo

    def wrap(self, values: Array, first: int, format: int) -> Cargo:
        """Cargo that shares the memory of values that are already in a native format."""
        return self._cargo(first, len(values), format, values.view(np.uint8))

    def _per_frame(self, format: int) -> int:
        if self._native_bytes and format in DTYPES:
            return self._native_bytes // DTYPES[format].itemsize
        return values_per_frame(format, self._mtu, self._bits)

    def _cargo(self, first: int, count: int, format: int, payload: Array, bits: int = 0) -> Cargo:
        last = first + count == self._length
        return Cargo(first, count, self._per_frame(format), last, format, payload, 1, bits)

    def _uniform(self, parts: Iterable[Sum], first: int, lanes: int, format: int) -> Cargo:
        is_wide = format == Format.KULISCH
        if is_wide and (folded := self._fold(parts := list(parts), lanes)) is not None:
            return self._cargo(first, lanes, format, folded, self._bits)
        payload = self._allocate(lanes * value_bytes(format, self._bits))
        rest = payload.reshape(lanes, -1) if is_wide else payload.view(DTYPES[format])
        for total in parts:
            out, rest = rest[: total.lanes], rest[total.lanes :]
            total.to_elements(self._bits, out) if is_wide else total.round(out)
        return self._cargo(first, lanes, format, payload)

    def _fold(self, parts: list[Sum], lanes: int) -> Array | None:
        """The payload of folded elements, if that is the shorter and they surely fit."""
        firsts = self._allocate(8 * lanes).view(np.float64)
        most, start, longer = value_bytes(Format.KULISCH, self._bits) // 8, 0, []
        for total in parts:
            if (later := total.to_addends(firsts[start : start + total.lanes], most)) is None:
                return None
            longer += [(row, start + some, more) for row, some, more in later]
            start += total.lanes
        rows = 1 + max([row for row, _, _ in longer], default=0)
        peaks = [finite_peak(values) for values in (firsts, *[more for _, _, more in longer])]
        if math.frexp(rows * max(peaks))[1] >= self._bits + UNIT_EXPONENT:
            return None
        if rows == 1:
            return firsts.view(np.uint8)
        payload = self._allocate(8 * rows * lanes)
        addends = payload.view(np.float64).reshape(lanes, rows)
        addends[...] = -0.0
        addends[:, 0] = firsts
        for row, some, more in longer:
            addends[some, row] = more
        return payload

    def _auto(self, total: Sum, first: int) -> Iterator[Cargo]:
        floats = total.to_odd_floats()
        with DefaultEnvironment():
            masks = holders(floats)
        starts = range(0, total.lanes, self.tile)
        formats = [0] * len(starts) if self._hardware_tile else plain_formats(masks)
        start = 0
        for format, tiles in groupby(formats):
            end = min(total.lanes, start + self.tile * len(list(tiles)))
            # Joining tiles must not move the edges of their frames.
            step = end if format and self.tile % self._per_frame(format) == 0 else self.tile
            for low in range(start, end, step):
                lanes = slice(low, min(end, low + step))
                if format:
                    values = floats[lanes]
                    yield self._uniform([Sum([values])], first + low, len(values), format)
                else:
                    tile = Sum([term[lanes] for term in total.terms])
                    yield from self._mixed(tile, floats[lanes], masks[lanes], first + low)
            start = end

    def _mixed(self, total: Sum, floats: Array, masks: Array, first: int) -> Iterator[Cargo]:
        tile, sizes = self._hardware_tile, value_sizes(self._bits)
        groups = hardware_groups(masks, tile) if tile else choose_groups(masks)
        common = narrowest(int(np.bitwise_and.reduce(masks)))
        uniform_bytes = GROUP.size + total.lanes * value_bytes(common, self._bits)
        is_worthwhile = tile or groups.lengths(sizes).sum() <= WORTH_MIXING * uniform_bytes
        if len(groups.formats) == 1 or not is_worthwhile:
            yield self._uniform(
                [total], first, total.lanes, int(groups.formats[0]) if tile else common
            )
            return
        groups, frames = groups.in_frames(sizes, body_room(self._mtu) // 4 * 4)
        bodies, offsets, places = groups.blank_bodies(sizes)
        lane_formats = np.repeat(groups.formats, groups.counts)
        for format in set(groups.formats.tobytes()):
            lanes = np.flatnonzero(lane_formats == format)
            if format == Format.KULISCH:
                values = Sum([term[lanes] for term in total.terms]).to_elements(self._bits)
            else:
                values = Sum([floats[lanes]]).round(np.empty(len(lanes), DTYPES[format]))
            rows = windows(bodies, int(sizes[format]))
            rows[places[lanes]] = values.view(rows.dtype).reshape(-1)
        edges = zip(
            frames.tolist(), groups.starts[frames].tolist(), offsets[frames].tolist(), strict=True
        )
        for (group, lane, byte), (end_group, end_lane, end_byte) in pairwise(edges):
            count, last = end_lane - lane, first + end_lane == self._length
            body = bodies[byte:end_byte]
            yield Cargo(first + lane, count, count, last, MIXED, body, end_group - group)
