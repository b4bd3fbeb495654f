"""What a switch can do and how it behaves on the wire, as data. See also `hardware`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import product
from typing import Any

from prism.exact.formats import KULISCH_BITS, NATIVE_FORMATS, Accumulator, Format
from prism.wire.codes import MOST_ELEMENTS, MTU_MASKS, CapabilityFlag
from prism.wire.context import tuple_of
from prism.wire.layout import CapabilityRecord

Tuple = tuple[int, int, int, int]  # rank format, accumulator, partial policy, output policy

EXACT_TUPLES: tuple[Tuple, ...] = tuple(
    (rank, Accumulator.KULISCH_FIXED, partial, output)
    for rank, output, partial in product(NATIVE_FORMATS, Format, (Format.AUTO, Format.KULISCH))
)
ARRIVAL_TUPLES: tuple[Tuple, ...] = tuple(
    (Format.FP32, Accumulator.FP32_ARRIVAL, partial, output)
    for partial, output in product((Format.FP32, Format.AUTO), Format)
)
# What is left of 1500 and 9000 inside VXLAN. No mask bit names these, so each goes with the MTU
# that it comes from, and only our own switches take them.
TUNNEL_MTUS = {1450: 1500, 8950: 9000}


@dataclass(frozen=True)
class Profile:
    name: str = "software"
    # Hardware runs one operation at a time, and sends its result once all input is in. It has no
    # PROGRESS, capability pages, COMPLETE, transaction record or leases.
    hardware: bool = False
    tuples: tuple[Tuple, ...] = EXACT_TUPLES + ARRIVAL_TUPLES
    maximum_terms: int = 2**32 - 1
    maximum_elements: int = MOST_ELEMENTS
    maximum_kulisch_bits: int = KULISCH_BITS[-1]
    mtus: tuple[int, ...] = (*MTU_MASKS, *TUNNEL_MTUS)
    window_intervals: int = 0xFFFF
    window_bytes: int = 128 << 20
    maximum_children: int = 255
    maximum_bindings: int = 256
    flags: int = sum(CapabilityFlag)
    ports: int | None = None  # None for as many as the link has
    maximum_contexts: int = 1024
    lease: float = 30.0  # seconds that a context outlives the last word about it
    answers_every_frame: bool = False  # for senders that release only the frame that is named
    auto_tile: int | None = None  # if AUTO groups are chosen as the FPGA does, its tile's lanes

    def catalog(self) -> list[CapabilityRecord]:
        mtus = sum(MTU_MASKS.get(mtu, 0) for mtu in self.mtus)
        limits = (
            *(self.maximum_terms, self.maximum_elements, self.maximum_kulisch_bits, mtus),
            *(self.window_intervals, self.window_intervals, self.window_bytes),
            *(self.maximum_children, self.maximum_bindings, self.flags),
        )
        return [CapabilityRecord(*each, *limits) for each in self.tuples]

    @staticmethod
    def from_catalog(records: Sequence[CapabilityRecord]) -> Profile:
        """The limits that hold for every tuple of a node's capability pages."""
        least = CapabilityRecord._make(map(min, zip(*records, strict=True)))
        mtus = [mtu for mtu, bit in MTU_MASKS.items() if all(r.mtus & bit for r in records)]
        mtus += [mtu for mtu, outer in TUNNEL_MTUS.items() if outer in mtus]
        limits: dict[str, Any] = {
            f.name: getattr(least, f.name) for f in fields(Profile) if f.name in least._fields
        }
        limits.update(tuples=tuple(map(tuple_of, records)), mtus=tuple(mtus))
        return Profile(**limits)


SOFTWARE = Profile()
