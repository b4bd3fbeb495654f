"""`prism/wire/layout.py`: the records that the codec reads frames with, free of Scapy."""

from prism.wire.generate.schema import HEADERS, KEY, PREFIX, RECORDS, WireField

_INTEGERS = {1: "B", 2: "H", 4: "I", 8: "Q"}
_OPENING = '''"""Generated from the Scapy layers by `python -m prism.wire.generate`. Do not edit."""

from struct import Struct
from typing import NamedTuple

import numpy as np
'''


def _is_integer(field: WireField) -> bool:
    return field.size in _INTEGERS


def _record(class_name: str, constant: str, fields: list[WireField]) -> str:
    lines = ["", "", f"class {class_name}(NamedTuple):"]
    lines += [f"    {f.name}: {'int' if _is_integer(f) else 'bytes'}" for f in fields]
    layout = "".join(_INTEGERS.get(field.size, f"{field.size}s") for field in fields)
    return "\n".join([*lines, "", "", f'{constant} = Struct(">{layout}")', ""])


def _dtype(constant: str, fields: list[WireField]) -> str:
    rows = [f'        ("{f.name}", "{">u" if _is_integer(f) else "V"}{f.size}"),' for f in fields]
    return "\n".join([f"{constant} = np.dtype(", "    [", *rows, "    ]", ")", ""])


def outputs() -> dict[str, str]:
    key = WireField("key", KEY[0].offset, sum(field.size for field in KEY), "bytes")
    prefix = [*PREFIX[: -len(KEY)], key]
    text = _OPENING + _record("Key", "KEY", KEY) + _record("Prefix", "PREFIX", prefix)
    for name, fields in HEADERS.items():
        text += _record(f"{name}Header", name.upper(), prefix + fields)
        text += _dtype(f"{name.upper()}_DTYPE", prefix + fields)
    for name, fields in RECORDS.items():
        text += _record(f"{name}Record", name.upper(), fields)
    return {"prism/wire/layout.py": text + _dtype("GROUP_DTYPE", RECORDS["Group"])}
