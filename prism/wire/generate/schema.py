"""The fixed-size fields of each layer, as plain data."""

from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from scapy.fields import FieldListField, MACField, PacketListField
from scapy.packet import Packet

from prism.wire import layers
from prism.wire.codes import ETHERNET_HEADER_BYTES
from prism.wire.fields import BitsField, SettingField

REPOSITORY = Path(__file__).resolve().parents[3]


class WireField(NamedTuple):
    name: str
    offset: int
    size: int
    kind: str  # "integer" (unsigned, big-endian), "mac", "code" or "bits"
    codes: type[IntEnum] | None = None


def fixed_fields(layer: type[Packet], offset: int = 0) -> Iterator[WireField]:
    """The fields before the first one whose size varies."""
    field: Any
    for field in layer.fields_desc:
        if isinstance(field, PacketListField | FieldListField | SettingField):
            return
        codes = getattr(field, "codes", None)
        if isinstance(field, BitsField):
            size, kind = field.size // 8, "bits"
        else:
            size = field.sz
            kind = "mac" if isinstance(field, MACField) else "code" if codes else "integer"
        yield WireField(field.name, offset, size, kind, codes)
        offset += size


PREFIX = [
    WireField("destination_mac", 0, 6, "mac"),
    WireField("source_mac", 6, 6, "mac"),
    WireField("ethertype", 12, 2, "integer"),
    *fixed_fields(layers.Prism, ETHERNET_HEADER_BYTES),
]
KEY = PREFIX[5:]
_AFTER_PREFIX = PREFIX[-1].offset + PREFIX[-1].size

# Offsets count from the start of the frame.
HEADERS = {
    "Control": list(fixed_fields(layers.Control, _AFTER_PREFIX)),
    "Stream": list(fixed_fields(layers.Data, _AFTER_PREFIX)),
    "Progress": list(fixed_fields(layers.Progress, _AFTER_PREFIX)),
}
# Offsets count from the start of the record.
RECORDS = {
    "Group": list(fixed_fields(layers.NumberGroup)),
    "Hole": list(fixed_fields(layers.Hole)),
    "Context": list(fixed_fields(layers.Context)),
    "Binding": list(fixed_fields(layers.Binding)),
    "Page": list(fixed_fields(layers.CapabilityPage)),
    "Capability": list(fixed_fields(layers.Capability)),
}
