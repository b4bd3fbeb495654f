"""Builds one frame of a craft spec with the Scapy layers."""

from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from typing import Any

from scapy.layers.l2 import Ether
from scapy.packet import Packet

from prism.capture.craft_spec import (
    Defaults,
    SpecError,
    field_value,
    key_from,
    native_values,
    number,
    whole_number,
)
from prism.cluster.spec import rank_mac
from prism.documents import Place, unknown_key
from prism.errors import InputError
from prism.exact.formats import DTYPES, KULISCH_BITS, Format
from prism.wire import layers
from prism.wire.codes import MANAGER_MAC, NODE_MAC, Command
from prism.wire.fields import kulisch_element
from prism.wire.generate import schema
from prism.wire.generate.schema import WireField
from prism.wire.layout import KEY, Key

_RANK_MAC = rank_mac(0).hex(":")
_TO_MANAGER = ("ack", "complete", "caps_response")
_LONGEST_FRAME = 0xFFFF
_ETHER_NAMES = {"destination_mac": "dst", "source_mac": "src", "ethertype": "type"}
_GROUP_KEYS = ("format", "values", "kulisch_bits")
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


class FrameBuilder:
    def __init__(self, defaults: Defaults) -> None:
        self._defaults = defaults

    def build(self, kind: str, given: dict[str, Any], place: Place) -> bytes:
        given = dict(given)
        if "key" in given:
            self._defaults.key = key_from(given.pop("key"), self._defaults.key, (*place, "key"))
        stack = _stack(kind)
        stack.insert(1, layers.Prism(**Key(*KEY.unpack(self._defaults.key))._asdict()))
        extras = ["key"]
        if kind in ("data", "result"):
            extras += _GROUP_KEYS
            if group := {name: given.pop(name) for name in _GROUP_KEYS if name in given}:
                if "groups" in given:
                    raise SpecError((*place, min(group)), "belongs inside one of the groups")
                stack[-1].groups = [self._group(group, place)]
        self._assign(stack, given, place, extras)
        if kind == "stage" and stack[-1].kulisch_bits in KULISCH_BITS:
            self._defaults.kulisch_bits = stack[-1].kulisch_bits
        # `/` would copy every layer, and so would building one that is not marked explicit.
        for layer, payload in pairwise(stack):
            layer.add_payload(payload)
        for layer in (*stack, *getattr(stack[-1], "groups", ())):
            layer.explicit = 1
        try:
            frame = bytes(stack[0])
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
            return whole_number(given, 2, place)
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
        bits = whole_number(given.pop("kulisch_bits", self._defaults.kulisch_bits), 2, width)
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
                elements.append(kulisch_element(number(value, (*here, index)), bits))
            except InputError, OverflowError:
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
