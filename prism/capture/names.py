"""Keys, addresses and values as people read and type them."""

import math
import re
from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from prism.errors import InputError
from prism.exact.arrays import element_value
from prism.exact.formats import DTYPES, UNIT_EXPONENT, Accumulator, Array, Format
from prism.wire import codes
from prism.wire.frames import walk_groups
from prism.wire.layout import KEY, PREFIX
from prism.wire.train import MIXED, Cargo

_KEY_BITS = (64, 16, 16, 16, 32)
KeyPattern = tuple[int | None, ...]
NO_KEY = bytes(KEY.size)
_KEY_START, _KEY_END = PREFIX.size - KEY.size, PREFIX.size
KEY_PLACE = slice(_KEY_START, _KEY_END)  # in a frame
OPCODE_PLACE = slice(_KEY_START - 1, _KEY_START)
_CODES: dict[str, type[IntEnum]] = {
    "opcode": codes.Opcode,
    "control_command": codes.Command,
    "control_status": codes.ControlStatus,
    "status": codes.ProgressStatus,
    "role": codes.Role,
    "accumulator": Accumulator,
    "collective": codes.Collective,
    "peer_kind": codes.PeerKind,
    **dict.fromkeys(("partial_policy", "output_policy", "rank_format", "format"), Format),
}
CODE_NAMES = {field: {int(code): code.name for code in kind} for field, kind in _CODES.items()}


def keyless(frame: bytes) -> bytes:
    """No rule looks at the key. Without it, operations of one shape share headers and readings."""
    return frame[:_KEY_START] + NO_KEY + frame[_KEY_END:] if len(frame) >= _KEY_END else frame


def key_text(key: bytes) -> str:
    """Job, group, group generation, operation and operation generation."""
    return "{}/{}/{}/{}/{}".format(*KEY.unpack(key))


def parse_key(text: str) -> KeyPattern:
    """A key, with None for each field that is `*`, empty or left off the end."""
    parts = [part.strip() for part in text.split("/")]
    fits = all(re.fullmatch(r"\*?|[0-9]{1,20}|0[xX][0-9a-fA-F]{1,16}", part) for part in parts)
    if fits and len(parts) <= len(_KEY_BITS):
        fields = [int(p, 16 if "x" in p.lower() else 10) if p.strip("*") else None for p in parts]
        fields += [None] * (len(_KEY_BITS) - len(fields))
        if all((field or 0) >> bits == 0 for field, bits in zip(fields, _KEY_BITS, strict=True)):
            return tuple(fields)
    raise InputError(
        f"{text!r} is not a key; write JOB/GROUP/GROUP_GENERATION/OPERATION/GENERATION, "
        "such as 7/1/0/1/0, with * for any"
    )


def key_matches(key: bytes, pattern: KeyPattern) -> bool:
    return all(want in (None, have) for want, have in zip(pattern, KEY.unpack(key), strict=True))


def status_name(status: int) -> str:
    return CODE_NAMES["control_status"].get(status, f"status {status}")


def mac_text(mac: bytes) -> str:
    return mac.hex(":")


def groups_of(cargo: Cargo, kulisch_bits: int) -> Iterator[tuple[int, int, Array]]:
    """The format, element count and value bytes of each run of one format."""
    if cargo.format == MIXED:
        return walk_groups(cargo.payload, cargo.groups, kulisch_bits)
    return iter([(cargo.format, cargo.count, cargo.payload)])


def bits_texts(format: int, count: int, payload: Array) -> list[str]:
    """Native values as hexadecimal numbers, and Kulisch elements as their bytes in wire order."""
    rows = payload.reshape(count, -1)
    ordered = rows if format == Format.KULISCH else rows[:, ::-1]
    return ordered.tobytes().hex(" ", rows.shape[1]).split()


def number_texts(format: int, count: int, payload: Array, brief: bool = False) -> list[str]:
    """Exact values, but for brief Kulisch ones: those that need rounding start with `~`."""
    if format != Format.KULISCH:
        values = payload.view(DTYPES[format])
        if values.itemsize == 2:
            with np.errstate(invalid="ignore"):
                values = values.astype(np.float32)
        return list(map(str, values))
    data, size = payload.tobytes(), len(payload) // count
    return [_element_text(data[at : at + size], brief) for at in range(0, len(data), size)]


def _element_text(element: bytes, brief: bool) -> str:
    units = int.from_bytes(element[1:], "little", signed=True)
    if units and units.bit_length() < 1024:
        is_exact = float(units) == units
        if is_exact or brief:
            return f"{'' if is_exact else '~'}{math.ldexp(units, UNIT_EXPONENT)}"
    if not units:
        return str(element_value(element))
    zeros = (units & -units).bit_length() - 1
    return f"{units >> zeros}*2**{zeros + UNIT_EXPONENT}"


def value_text(format: int, payload: Array) -> tuple[str, str]:
    """One value's bits, and those with its format and its number."""
    bits, number = bits_texts(format, 1, payload)[0], number_texts(format, 1, payload)[0]
    return bits, f"{Format(format).name} {bits} ({number})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
