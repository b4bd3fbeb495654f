"""`dissector/prism.lua`: a field table from the layers, then the logic in `dissector/parts`."""

import json
from collections.abc import Iterator
from enum import IntEnum

import ml_dtypes

from prism.exact.formats import DTYPES, KULISCH_BITS, UNIT_EXPONENT, Format, minimum_bits
from prism.exact.kulisch import State
from prism.wire import codes
from prism.wire.generate.schema import HEADERS, KEY, PREFIX, RECORDS, REPOSITORY, WireField
from prism.wire.rules import RULES

# Wireshark hands a dissector the bytes after the Ethernet header.
LAYOUTS = {
    name: [
        field._replace(offset=field.offset - codes.ETHERNET_HEADER_BYTES)
        for field in fields
        if field.offset >= codes.ETHERNET_HEADER_BYTES
    ]
    for name, fields in {"Prefix": PREFIX, **HEADERS}.items()
} | RECORDS

_PARTS = ("tree", "values", "history", "stream", "control", "main")
_SCOPES = {"Prefix": "", "Control": "", "Stream": "", "Hole": "progress."}
_REFERENCE_NAMES = {"control_command": "command", "context.parent_endpoint": "context.parent"}
_LABELS = {
    "opcode": "Class",
    "cumulative_element": "Watermark",
    "kulisch_bits": "Kulisch width",
    "maximum_kulisch_bits": "Maximum Kulisch width",
}
_SPELLINGS = {"id": "ID", "mac": "MAC", "mtu": "MTU", "mtus": "MTUs"}
_OPENING = """\
-- The PRISM v2.0 dissector, for Wireshark 4.0 and later (Lua 5.2 to 5.4).
-- Generated from the Scapy layers and dissector/parts by `python -m prism.wire.generate`.
-- Do not edit.

-- An installed copy and one named on the command line would clash.
if package.loaded.prism_collective then return end
package.loaded.prism_collective = true

local byte, sub = string.byte, string.sub
"""


def filter_name(layout: str, field: str) -> str:
    """What display filters call a field. The reference dissector's names are kept."""
    scope = _SCOPES.get(layout, f"{layout.lower()}.")
    if layout == "Progress" and any(field == shared.name for shared in HEADERS["Stream"]):
        scope = ""
    return "prism." + _REFERENCE_NAMES.get(scope + field, scope + field)


def bit_names(layout: str, field: WireField) -> dict[str, IntEnum]:
    """The filter name of each bit of a flags or mask field."""
    bits = field.codes if field.kind == "bits" and field.codes else ()
    return {f"{filter_name(layout, field.name)}.{bit.name.lower()}": bit for bit in bits}


def _label(name: str) -> str:
    words = name.rstrip("123").capitalize().split("_")
    return _LABELS.get(name) or " ".join(_SPELLINGS.get(word.lower(), word) for word in words)


def _declaration(name: str, field: WireField) -> str:
    start = f'"{name}", "{_label(field.name)}"'
    if field.kind == "mac":
        return f'declare("ether", {start})'
    in_hex = field.kind == "bits" or field.name.startswith(("version", "reserved", "flags"))
    names = f", names_of({field.codes.__name__})" if field.kind == "code" and field.codes else ""
    return f'declare("uint{8 * field.size}", {start}, base.{"HEX" if in_hex else "DEC"}{names})'


def _reader(fields: list[WireField]) -> Iterator[str]:
    """Straight-line code, since it runs for every frame. The key is only ever compared whole."""
    fields = [field for field in fields if field not in _KEY]
    first, stop = fields[0].offset + 1, fields[-1].offset + fields[-1].size
    yield "    read = function(bytes, at, record)"
    yield f"        local {', '.join(f'b{n}' for n in range(first, stop + 1))} ="
    yield f"            byte(bytes, at + {first}, at + {stop})"
    for field in fields:
        if field.kind != "mac":
            places = range(field.size - 1, -1, -1)
            terms = [f"b{field.offset + field.size - p} * {256**p:#x}" for p in places]
            yield f"        record.{field.name} = {' + '.join(terms).removesuffix(' * 0x1')}"
    yield "        return record"
    yield "    end,"


_KEY = LAYOUTS["Prefix"][-len(KEY) :]


def _layout(layout: str, fields: list[WireField]) -> Iterator[str]:
    yield f"\nlocal {layout.upper()} = {{"
    yield f"    size = {fields[-1].offset + fields[-1].size}, scratch = {{}},"
    for field in fields:
        place = f'name = "{field.name}", offset = {field.offset}, size = {field.size}'
        yield f"    {{{place},"
        yield f"        field = {_declaration(filter_name(layout, field.name), field)},"
        yield "        bits = {"
        for name, bit in bit_names(layout, field).items():
            arguments = f'"{name}", "{bit.name}", {8 * field.size}, nil, {bit:#x}'
            yield f'            declare("bool", {arguments}),'
        yield "    }},"
    yield from _reader(fields)
    yield "}"


def _constants() -> Iterator[str]:
    numbers = {
        "ETHERTYPE": codes.ETHERTYPE,
        "VERSION": codes.VERSION,
        "ETHERNET_HEADER_BYTES": codes.ETHERNET_HEADER_BYTES,
        "SHORTEST_FRAME": codes.SHORTEST_FRAME,
        "SMALLEST_MTU": codes.MTUS[0],
        "LARGEST_MTU": codes.MTUS[-1],
        "NO_ID": codes.NO_ID,
        "MOST_HOLES": codes.MOST_HOLES,
        "ANY_FORMAT": codes.ANY_FORMAT,
        "NATIVE_MASK": codes.NATIVE_MASK,
        "KEY_OFFSET": _KEY[0].offset,
        "UNIT_EXPONENT": UNIT_EXPONENT,
        "NARROWEST": KULISCH_BITS[0],
        "WIDEST": KULISCH_BITS[-1],
        "USUAL_WIDTH": minimum_bits(2),
    }
    yield from (f"local {name} = {int(value)}" for name, value in numbers.items())
    enums: list[type[IntEnum]] = [
        field.codes for fields in LAYOUTS.values() for field in fields if field.codes
    ]
    enums.append(State)
    for enum in dict.fromkeys(enums):
        yield f"local {enum.__name__} = {{"
        yield from (f"    {code.name} = {code:#x}," for code in enum)
        yield "}"
    yield "local NATIVE = {"
    for format, dtype in DTYPES.items():
        row = f"size = {dtype.itemsize}, mask = {codes.FORMAT_MASKS[format]:#x}"
        if format != Format.INT8:
            info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
            row += f", exponent_bits = {info.nexp}, fraction_bits = {info.nmant}"
        yield f"    [Format.{Format(format).name}] = {{{row}}},"
    yield "}\nlocal RULES = {"
    yield from (f"    {rule} = {json.dumps(meaning)}," for rule, meaning in RULES.items())
    yield "}"


def _part(name: str) -> str:
    return (REPOSITORY / f"dissector/parts/{name}.lua.in").read_text(encoding="utf-8")


def outputs() -> dict[str, str]:
    table = "\n".join(line for name, fields in LAYOUTS.items() for line in _layout(name, fields))
    table = table.replace(",\n        bits = {\n    }},", "},")
    sections = [_OPENING, "\n".join(_constants()) + "\n", _part("fields") + table + "\n"]
    return {"dissector/prism.lua": "\n".join([*sections, *map(_part, _PARTS)])}
