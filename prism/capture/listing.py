"""Every field of a decoded frame, as plain data and as a listing. Names are the Scapy layers'."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from prism.capture.decode import Decoded, line
from prism.capture.names import CODE_NAMES, KEY_PLACE, bits_texts, key_text, mac_text, number_texts
from prism.capture.operations import context_in
from prism.wire import codes
from prism.wire.codes import Command, Opcode
from prism.wire.frames import (
    LARGEST_MTU,
    read_control,
    read_prefix,
    read_progress,
    read_stream_header,
    walk_groups,
)
from prism.wire.layout import KEY, PREFIX, STREAM, Key

_MASKS: dict[str, type[IntEnum]] = {
    "mtus": codes.MtuBit,
    **dict.fromkeys(("accepted_formats", "rank_formats", "formats"), codes.FormatBit),
}


def fields(decoded: Decoded, with_numbers: bool = False) -> dict[str, Any]:
    frame = decoded.data
    data: dict[str, Any] = {"frame": decoded.number, "time": decoded.time, "length": len(frame)}
    if error := decoded.error:
        return data | {
            "key": key_text(frame[KEY_PLACE]) if len(frame) >= PREFIX.size else None,
            "error": {"rule": error.rule, "message": error.detail},
            "hex": frame.hex(),
        }
    opcode, _ = read_prefix(frame)
    if opcode == Opcode.CONTROL:
        return data | _control_fields(frame)
    if opcode == Opcode.PROGRESS:
        progress, holes = read_progress(frame, LARGEST_MTU)
        return data | _named(progress, codes.ProgressFlag) | {"holes": list(holes)}
    _, header = read_stream_header(frame)
    body, groups = np.frombuffer(frame, np.uint8, header.body_bytes, STREAM.size), []
    for group in walk_groups(body, header.group_count, decoded.kulisch_bits):
        entry = {"format": CODE_NAMES["format"][group[0]], "elements": group[1]}
        entry["bits"] = bits_texts(*group)
        groups.append(entry | {"values": number_texts(*group)} if with_numbers else entry)
    return data | _named(header, codes.StreamFlag) | {"groups": groups}


def _control_fields(frame: bytes) -> dict[str, Any]:
    control = read_control(frame, LARGEST_MTU)
    data = _named(control.header)
    if control.header.control_command == Command.STAGE:
        context = context_in(control.body)
        data["context"] = _named(context.record) | {
            "child_endpoints": [child.local_endpoint for child in context.children],
            "result_endpoints": [child.local_endpoint for child in context.recipients],
            "bindings": [_named(binding) for binding in context.bindings],
        }
    elif control.header.control_command == Command.CAPS_RESPONSE:
        data["records"] = [_named(each, codes.CapabilityFlag) for each in control.capabilities()]
    return data


def _named(record: Any, flags: type[IntEnum] = codes.BindingFlag) -> dict[str, Any]:
    """A record's fields, with code points and bits by name."""
    fields: dict[str, Any] = {}
    for at, name, show in _shown(record._fields, flags):
        if name == "key":
            fields |= _key_fields(record[at])
        else:
            fields[name] = show(record[at]) if show else record[at]
    return fields


@cache
def _shown(
    names: tuple[str, ...], flags: type[IntEnum]
) -> list[tuple[int, str, Callable[[Any], Any] | None]]:
    """The place and name of each field that is shown, and what turns its value into text."""

    def show(name: str) -> Callable[[Any], Any] | None:
        if name in CODE_NAMES:
            return lambda value: CODE_NAMES[name].get(value, value)
        if name == "flags" or name in _MASKS:
            return partial(_bit_names, _MASKS.get(name, flags))
        return mac_text if name.endswith("_mac") else None

    hidden = "reserved", "ethertype"
    return [(at, n, show(n)) for at, n in enumerate(names) if not n.startswith(hidden)]


@lru_cache(1024)
def _key_fields(key: bytes) -> dict[str, Any]:
    return {"key": key_text(key), **Key._make(KEY.unpack(key))._asdict()}


@lru_cache(256)
def _bit_names(kind: type[IntEnum], mask: int) -> tuple[str, ...]:
    return tuple(bit.name for bit in kind if mask & bit)


def detail(decoded: Decoded) -> Iterator[str]:
    """The frame's line, then every field and value. An invalid frame has its bytes instead."""
    yield line(decoded)
    if decoded.error:
        data = decoded.data
        yield from (
            f"    {at:04x}  {data[at : at + 16].hex(' ')}" for at in range(0, len(data), 16)
        )
        return
    data_fields = fields(decoded, with_numbers=True)
    groups = data_fields.pop("groups", ())
    yield from _listing(data_fields, "    ")
    element = data_fields.get("first_element", 0)
    for group in groups:
        yield f"    group of {group['elements']} {group['format']}"
        for bits, number in zip(group["bits"], group["values"], strict=True):
            yield f"      {element:>8}  {bits}  {number}"
            element += 1


def _listing(data: dict[str, Any], indent: str) -> Iterator[str]:
    for name, value in data.items():
        if isinstance(value, dict):
            yield f"{indent}{name}"
            yield from _listing(value, indent + "  ")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield from _listing({f"{name}[{at}]": each for at, each in enumerate(value)}, indent)
        else:
            shown = " ".join(map(str, value)) or "-" if isinstance(value, list | tuple) else value
            yield f"{indent}{name:<22}{shown}"
