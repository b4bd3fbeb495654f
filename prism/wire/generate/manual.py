"""`docs/frame-layout.md`: the layout, code points and validity rules as tables."""

from prism.wire.generate.schema import HEADERS, PREFIX, RECORDS, WireField
from prism.wire.rules import RULES

_OPENING = """# Frame layout

<!-- Generated from the Scapy layers by `python -m prism.wire.generate`. Do not edit. -->

Header integers are unsigned and big-endian; element values are little-endian. Offsets of headers
count from the start of the Ethernet frame, and those of records from the start of the record.
DATA and RESULT share the stream header. [Frames from Python](wire.md) shows the layers in use.
"""


def _table(title: str, fields: list[WireField]) -> str:
    rows = [f"\n## {title}\n", "| Offset | Size | Field | Values |", "|---:|---:|---|---|"]
    for field in fields:
        values = ", ".join(f"`{code:#04x}` {code.name}" for code in field.codes or ())
        rows.append(f"| {field.offset} | {field.size} | `{field.name}` | {values} |")
    return "\n".join(rows) + "\n"


def outputs() -> dict[str, str]:
    text = _OPENING + _table("Prefix of every frame", PREFIX)
    text += "".join(_table(f"{name} header", fields) for name, fields in HEADERS.items())
    text += "".join(_table(f"{name} record", fields) for name, fields in RECORDS.items())
    text += "\n## Validity rules\n\n| Rule | Requirement |\n|---|---|\n"
    text += "".join(f"| {rule} | {meaning} |\n" for rule, meaning in RULES.items())
    return {"docs/frame-layout.md": text}
