"""The packet header as a Scapy layer. The emulator never imports this module."""

from typing import Any

from scapy.fields import BitField
from scapy.packet import Packet

from prism.aie.header import FIELDS, MASKS, has_odd_parity

_DEFAULTS = {"parity": None, "row": MASKS["row"], "column": MASKS["column"]}


def _fields() -> list[Any]:
    # A negative size on the first and last field makes the group one little-endian word.
    ends = {FIELDS[0][0]: {"tot_size": -4}, FIELDS[-1][0]: {"end_tot_size": -4}}
    return [
        BitField(name, _DEFAULTS.get(name, 0), width, **ends.get(name, {}))
        for name, width in FIELDS
    ]


class AiePacket(Packet):
    """A header, little-endian as in memory; the data words are its payload.

    Parity left as `None` is computed. A given parity is kept, even when it is wrong.
    """

    name = "AI Engine packet"
    fields_desc = _fields()

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        word = int.from_bytes(pkt, "little")
        if self.parity is None and not has_odd_parity(word):
            word |= 1 << 31
        return word.to_bytes(4, "little") + pay

    @property
    def word(self) -> int:
        return int.from_bytes(bytes(self)[:4], "little")

    @property
    def parity_ok(self) -> bool:
        return has_odd_parity(self.word)
