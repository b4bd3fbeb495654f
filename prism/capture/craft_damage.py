"""What a craft spec does to finished frames."""

from functools import cache
from typing import Any

import numpy as np

from prism.capture.craft_spec import Damage, SpecError, field_value
from prism.documents import Place, unknown_key
from prism.errors import FrameError
from prism.exact.formats import Format
from prism.wire.codes import Opcode
from prism.wire.frames import LARGEST_MTU, read_prefix, read_train, walk_groups
from prism.wire.layout import CONTROL, STREAM
lazy from prism.wire.generate import schema  # loads Scapy


@cache
def _fields_in(kind: str) -> dict[str, Any]:
    header = {"data": "Stream", "result": "Stream", "progress": "Progress"}.get(kind, "Control")
    fields = {field.name: field for field in (*schema.PREFIX, *schema.HEADERS[header])}
    for field in schema.RECORDS["Context"] if kind == "stage" else ():
        fields[field.name] = field._replace(offset=field.offset + CONTROL.size)
    return fields


def with_fields(frame: bytes, kind: str, changes: dict[str, Any], place: Place) -> bytes:
    """A frame with other values in its header or its context record. Nothing else follows suit."""
    changed = bytearray(frame)
    for name, value in changes.items():
        fields = _fields_in(kind)
        if name not in fields:
            raise SpecError((*place, name), unknown_key(name, list(fields)))
        field = fields[name]
        if field.offset + field.size > len(frame):
            raise SpecError((*place, name), f"the frame has only {len(frame)} bytes")
        integer = field_value(field, value, (*place, name))
        changed[field.offset : field.offset + field.size] = integer.to_bytes(field.size)
    return bytes(changed)


def damaged(frame: bytes, damage: Damage, kulisch_bits: int, place: Place) -> bytes:
    if damage.flip:
        frame = _flipped(
            frame, damage.flip.element, damage.flip.bit, kulisch_bits, (*place, "flip")
        )
    for offset, data in damage.patch.items():
        if offset + len(data) > len(frame):
            raise SpecError((*place, "patch", offset), f"the frame has only {len(frame)} bytes")
        frame = frame[:offset] + data + frame[offset + len(data) :]
    return frame[: damage.truncate] + damage.append


def _flipped(frame: bytes, element: int, bit: int, kulisch_bits: int, place: Place) -> bytes:
    try:
        if read_prefix(frame)[0] not in (Opcode.DATA, Opcode.RESULT):
            raise SpecError(place, "only DATA and RESULT have values")
        cargo = read_train(frame, LARGEST_MTU, kulisch_bits).cargo
    except FrameError as error:
        raise SpecError(
            place, f"the values cannot be found in an invalid frame ({error})"
        ) from None
    copy = np.frombuffer(frame, np.uint8).copy()
    body = copy[STREAM.size :] if cargo.count else copy[:0]
    for format, count, payload in walk_groups(body, cargo.groups, kulisch_bits):
        if element < count:
            value = payload.reshape(count, -1)[element, int(format == Format.KULISCH) :]
            if bit >= 8 * len(value):
                raise SpecError((*place, "bit"), f"the value has only {8 * len(value)} bits")
            value[bit // 8] ^= 1 << bit % 8
            return copy.tobytes()
        element -= count
    raise SpecError((*place, "element"), f"the frame has only {cargo.count} elements")
