"""Sums on the emulated AI Engine array. The switch only rounds what `s2mm_mp` stored."""

import os
from collections.abc import Mapping, Sequence

from prism.aie.kulisch import KulischAdder
from prism.errors import InputError
from prism.exact import Accumulator, Sum, Values

MERGE_SEED_VARIABLE = "PRISM_AIE_MERGE_SEED"
# IDs that differ from the branch indices and from port to port, as a compiler may assign them.
ID_SEED = 4


class AieBackend:
    accumulators: tuple[Accumulator, ...] = (Accumulator.KULISCH_FIXED,)
    lanes_per_step = 1 << 13

    def __init__(self, adder: KulischAdder) -> None:
        self.adder = adder

    def add(self, children: Sequence[Values]) -> Sum:
        return Sum([self.adder.add(children)])

    def counters(self) -> Mapping[str, int]:
        adder = self.adder
        return {
            "packets_sent": adder.packets_sent,
            "packets_received": adder.packets_received,
            "words_sent": adder.words_sent,
            "words_received": adder.words_received,
        }


def create() -> AieBackend:
    text = os.environ.get(MERGE_SEED_VARIABLE, "")
    try:
        merge_seed = int(text) if text else None
    except ValueError:
        raise InputError(f"{MERGE_SEED_VARIABLE} is {text!r}; set it to an integer") from None
    return AieBackend(KulischAdder(id_seed=ID_SEED, merge_seed=merge_seed))
