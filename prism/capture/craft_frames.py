"""Builds one frame of a craft spec with the Scapy layers, and damages finished frames."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from scapy.layers.l2 import Ether
from scapy.packet import Packet

from prism.capture.craft_spec import Damage, SpecError, field_value, native_values, number
from prism.capture.names import KeyPattern, parse_key
from prism.cluster.spec import rank_mac
from prism.documents import Place, unknown_key
from prism.errors import FrameError, InputError
from prism.exact.formats import DTYPES, KULISCH_BITS, Format
from prism.wire import layers
from prism.wire.codes import MANAGER_MAC, NODE_MAC, Command, Opcode
from prism.wire.frames import LARGEST_MTU, read_prefix, read_train, walk_groups
from prism.wire.generate import schema
from prism.wire.generate.schema import WireField
from prism.wire.layout import CONTROL, KEY, STREAM, Key

_RANK_MAC = rank_mac(0).hex(":")
_TO_MANAGER = ("ack", "complete", "caps_response")
_LONGEST_FRAME = 0xFFFF
_ETHER_NAMES = {"destination_mac": "dst", "source_mac": "src", "ethertype": "type"}
_GROUP_KEYS = ("format", "values", "kulisch_bits")
_WIDTH, _ENDPOINT = (WireField(name, 0, 2, "integer") for name in ("kulisch_bits", "endpoint"))
_LISTS: dict[type[Packet], dict[str, type[Packet] | None]] = {
    layers.Data: {"groups": layers.NumberGroup},
    layers.Result: {"groups": layers.NumberGroup},
    layers.Progress: {"holes": layers.Hole},
    layers.Context: {"bindings": layers.Binding, "child_endpoints": None, "result_endpoints": None},
    layers.CapabilityPage: {"records": layers.Capability},
}


@cache
def _fields_of(layer: type[Packet]) -> dict[str, WireField]:
    fields = schema.PREFIX[:3] if layer is Ether else schema.fixed_fields(layer)
    return {field.name: field for field in fields}


def key_from(text: Any, default: bytes, place: Place) -> bytes:
    """Fields that are left out are the default's."""
    try:
        pattern: KeyPattern = parse_key(str(text))
    except InputError as error:
        raise SpecError(place, str(error)) from None
    pairs = zip(pattern, KEY.unpack(default), strict=True)
    return KEY.pack(*(usual if given is None else given for given, usual in pairs))


class FrameBuilder:
    """Remembers the latest key and Kulisch width, which later frames take by default."""

    def __init__(self, key: bytes, kulisch_bits: int) -> None:
        self.key, self.kulisch_bits = key, kulisch_bits

    def build(self, kind: str, given: dict[str, Any], place: Place) -> bytes:
        given = dict(given)
        if "key" in given:
            self.key = key_from(given.pop("key"), self.key, (*place, "key"))
        stack = _stack(kind)
        stack.insert(1, layers.Prism(**Key(*KEY.unpack(self.key))._asdict()))
        extras = ["key"]
        if kind in ("data", "result"):
            extras += _GROUP_KEYS
            if group := {name: given.pop(name) for name in _GROUP_KEYS if name in given}:
                if "groups" in given:
                    raise SpecError((*place, min(group)), "belongs inside one of the groups")
                stack[-1].groups = [self._group(group, place)]
        self._assign(stack, given, place, extras)
        if kind == "stage" and stack[-1].kulisch_bits in KULISCH_BITS:
            self.kulisch_bits = stack[-1].kulisch_bits
        packet = stack[0]
        for layer in stack[1:]:
            packet /= layer
        try:
            frame = bytes(packet)
        except ValueError:
            frame = b""
        if not 0 < len(frame) <= _LONGEST_FRAME:
            raise SpecError(
                place, "there is more here than the frame's counts and lengths can hold"
            )
        return frame

    def _assign(
        self, stack: list[Packet], given: dict[str, Any], place: Place, extras: Iterable[str] = ()
    ) -> None:
        for name, value in given.items():
            here = (*place, name)
            for layer in stack:
                if field := _fields_of(type(layer)).get(name):
                    integer = field_value(field, value, here)
                    setting = integer.to_bytes(6).hex(":") if field.kind == "mac" else integer
                    setattr(layer, _ETHER_NAMES.get(name, name), setting)
                    break
                if name in (lists := _LISTS.get(type(layer), {})):
                    items = enumerate(_list(value, here))
                    setattr(layer, name, [self._item(lists[name], v, (*here, i)) for i, v in items])
                    break
            else:
                kinds = list(map(type, stack))
                known = [
                    key for each in kinds for key in (*_fields_of(each), *_LISTS.get(each, ()))
                ]
                raise SpecError(here, unknown_key(name, [*known, *extras]))

    def _item(self, kind: type[Packet] | None, given: Any, place: Place) -> Packet | int:
        if kind is None:
            return field_value(_ENDPOINT, given, place)
        if kind is layers.Hole and isinstance(given, list) and len(given) == 2:
            given = dict(zip(_fields_of(kind), given, strict=True))
        if not isinstance(given, dict):
            raise SpecError(place, "should be keys with values, as in `key: value`")
        if kind is layers.NumberGroup:
            return self._group(dict(given), place)
        record = kind()
        self._assign([record], given, place)
        return record

    def _group(self, given: dict[str, Any], place: Place) -> Packet:
        here = (*place, "values")
        values = _list(given.pop("values", [0]), here)
        width = (*place, "kulisch_bits")
        bits = field_value(_WIDTH, given.pop("kulisch_bits", self.kulisch_bits), width)
        if bits not in KULISCH_BITS:
            raise SpecError(width, f"should be from 8 to 4096, not {bits}")
        group = layers.NumberGroup(kulisch_bits=bits)
        self._assign([group], given, place, _GROUP_KEYS[1:])
        if group.format != Format.KULISCH:
            format = group.format if group.format in DTYPES else Format.FP32
            group.values = native_values(values, format, here).tobytes()
            group.elements = len(values) if group.elements is None else group.elements
            return group
        elements = []
        for index, value in enumerate(values):
            try:
                elements.append(
                    group.get_field("values").i2m(group, [number(value, (*here, index))])
                )
            except (InputError, OverflowError):
                message = f"{value!r:.60} is not a multiple of 2**-149 that fits {bits} bits"
                raise SpecError((*here, index), message) from None
        group.values = b"".join(elements)
        return group


def _list(value: Any, place: Place) -> list[Any]:
    if not isinstance(value, list):
        raise SpecError(place, "should be a list, as in [1, 2]")
    if len(value) > _LONGEST_FRAME:
        raise SpecError(place, "there is more here than one frame can hold")
    return value


def _stack(kind: str) -> list[Packet]:
    """The layers but for the prefix, as between the manager, one node and rank 0."""
    if kind == "data":
        return [Ether(src=_RANK_MAC, dst=NODE_MAC), layers.Data()]
    downward = Ether(src=NODE_MAC, dst=_RANK_MAC)
    if kind == "result":
        return [downward, layers.Result(source_endpoint=10, destination_endpoint=1)]
    if kind == "progress":
        return [downward, layers.Progress()]
    source, destination = (
        (NODE_MAC, MANAGER_MAC) if kind in _TO_MANAGER else (MANAGER_MAC, NODE_MAC)
    )
    bodies = {"stage": layers.Context, "caps_response": layers.CapabilityPage}
    control = layers.Control(control_command=int(Command[kind.upper()]))
    return [
        Ether(src=source, dst=destination),
        control,
        *([bodies[kind]()] if kind in bodies else []),
    ]


def with_fields(frame: bytes, kind: str, changes: dict[str, Any], place: Place) -> bytes:
    """A frame with other values in its header or its context record. Nothing else follows suit."""
    header = {"data": "Stream", "result": "Stream", "progress": "Progress"}.get(kind, "Control")
    fields = {field.name: field for field in (*schema.PREFIX, *schema.HEADERS[header])}
    for field in schema.RECORDS["Context"] if kind == "stage" else ():
        fields[field.name] = field._replace(offset=field.offset + CONTROL.size)
    changed = bytearray(frame)
    for name, value in changes.items():
        if name not in fields:
            raise SpecError((*place, name), unknown_key(name, list(fields)))
        field = fields[name]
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
