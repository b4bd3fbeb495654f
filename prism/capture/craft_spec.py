"""The form of a craft spec, and how its values become numbers and fields."""

import math
import re
from contextlib import suppress
from enum import IntEnum
from fractions import Fraction
from functools import partial as bind
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from prism.documents import Place, Section
from prism.errors import PrismError
from prism.exact.formats import DTYPES, Accumulator, Array, Format
from prism.exact.rounding import bits_of, nearest
from prism.wire.codes import Command, Opcode, mac_bytes
from prism.wire.generate.schema import WireField

KINDS = tuple(code.name.lower() for code in (*Command, Opcode.DATA, Opcode.RESULT, Opcode.PROGRESS))
_POWER = re.compile(r"([-+]?[0-9]{1,1300})\s*\*\s*2\s*\*\*\s*([-+]?[0-9]{1,4})")


class SpecError(Exception):
    """A fault at a place in the spec. `craft` adds the file and the line."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(place, message)
        self.place, self.message = place, message


def code_named(codes: type[IntEnum], name: Any) -> int:
    """A code point by its name in any case. Formats also go by their NumPy names."""
    word = (
        str(name).strip().upper().replace("-", "_").replace("BFLOAT", "BF").replace("FLOAT", "FP")
    )
    if word not in codes.__members__:
        raise ValueError(f"{name!r:.60} is not one of {', '.join(codes.__members__).lower()}")
    return codes[word]


def _hex(text: Any) -> bytes:
    if not isinstance(text, str):
        raise ValueError("should be bytes in hexadecimal; put digits in quotes")
    try:
        return bytes.fromhex(text.replace(":", " "))
    except ValueError:
        raise ValueError(f"{text!r:.60} is not pairs of hexadecimal digits") from None


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Hex = Annotated[bytes, BeforeValidator(_hex)]
FormatName = Annotated[Format, BeforeValidator(bind(code_named, Format))]
Fields = dict[str, Any] | None
Byte = Annotated[int, Field(ge=0, le=0xFFFF)]


class Flip(Section):
    element: int = Field(0, ge=0)  # within the frame
    bit: int = Field(0, ge=0)


class Damage(Section):
    """What is done to a finished frame, in this order."""

    flip: Flip | None = None
    patch: dict[Byte, Hex] = Field({})
    truncate: Byte | None = None
    append: Hex = Field(b"", max_length=0xFFFF)
    repeat: int = Field(1, ge=0, le=1_000_000)


class Edit(Damage):
    select: Literal[KINDS]  # type: ignore[valid-type]
    nth: int | Literal["last", "all"] = 1
    changes: dict[str, Any] = Field({}, alias="set")
    drop: bool = False


class OperationSpec(Section):
    tree: str | None = None
    inputs: list[list[Any]] | None = None
    elements: int | None = Field(None, ge=1)
    seed: int = Field(0, ge=0, lt=2**32)
    format: Annotated[list[FormatName], BeforeValidator(_listed)] = Field([Format.FP32])
    output: FormatName | None = None
    partial: FormatName | None = None
    accumulator: Annotated[Accumulator, BeforeValidator(bind(code_named, Accumulator))] = (
        Accumulator.KULISCH_FIXED
    )
    root: int | None = Field(None, ge=0)
    kulisch_bits: int | None = Field(None, ge=8, le=4096)
    mtu: Literal[576, 1500, 9000] = 1500
    key: str | None = None
    progress: bool = True
    edits: list[Edit] = Field([])


class Entry(Damage):
    operation: OperationSpec | None = None
    data: Fields = None
    result: Fields = None
    progress: Fields = None
    stage: Fields = None
    commit: Fields = None
    complete: Fields = None
    release: Fields = None
    ack: Fields = None
    abort: Fields = None
    caps_query: Fields = None
    caps_response: Fields = None
    raw: Hex = Field(b"", max_length=0xFFFF)
    wait: float = Field(0, ge=0, le=86400)

    @model_validator(mode="before")
    @classmethod
    def _allow_a_bare_kind(cls, data: Any) -> Any:
        return {data: None} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _require_one_kind(self) -> "Entry":
        if len(self._kinds()) != 1:
            raise ValueError(f"an entry is exactly one of operation, raw, {', '.join(KINDS)}")
        return self

    def _kinds(self) -> set[str]:
        return self.model_fields_set & {"operation", "raw", *KINDS}

    @property
    def kind(self) -> str:
        return self._kinds().pop()


class Spec(Section):
    version: Literal[1] = 1
    frames: list[Entry] = Field(min_length=1)


def field_value(field: WireField, value: Any, place: Place) -> int:
    """Anything that fits the field's bytes is allowed, valid or not."""
    try:
        if field.kind == "mac":
            return int.from_bytes(mac_bytes(str(value)))
        if field.codes and field.kind == "bits" and isinstance(value, str | list):
            names = re.split(r"[+|,]", value) if isinstance(value, str) else value
            return sum({code_named(field.codes, name) for name in names})
        if field.codes and isinstance(value, str):
            return code_named(field.codes, value)
    except (ValueError, PrismError) as error:
        raise SpecError(place, str(error)) from None
    if not isinstance(value, int) or value >> 8 * field.size:
        most = (1 << 8 * field.size) - 1
        raise SpecError(place, f"should be a whole number from 0 to {most:,}, not {value!r:.60}")
    return value


def number(value: Any, place: Place) -> int | float | Fraction:
    if isinstance(value, int | float):
        return value
    if isinstance(value, str):
        if power := _POWER.fullmatch(value):
            return int(power[1]) * Fraction(2) ** int(power[2])
        with suppress(ValueError):
            if math.isinf(float(value)) and "inf" not in value.lower():
                raise SpecError(place, f"{value:.60} is too large")
            return float(value)
    raise SpecError(place, f"{value!r:.60} is not a number such as 1.5, nan, -inf or 3*2**-40")


def native_values(values: list[Any], format: int, place: Place) -> Array:
    """Numbers are rounded to the nearest, and `{bits: N}` is taken as it is."""
    dtype = DTYPES[format]
    floats, patterns = np.zeros(len(values)), {}
    for index, value in enumerate(values):
        if isinstance(value, dict) and list(value) == ["bits"]:
            field = WireField("bits", 0, dtype.itemsize, "integer")
            patterns[index] = field_value(field, value["bits"], (*place, index))
            continue
        exact = number(value, (*place, index))
        floats[index] = exact if isinstance(exact, float) else max(-1e300, min(exact, 1e300))
        if format == Format.INT8 and floats[index] not in range(-128, 128):
            raise SpecError(
                (*place, index), f"int8 holds whole numbers from -128 to 127, not {value}"
            )
    array = nearest(floats, dtype)
    for index in np.flatnonzero(np.isinf(array) & (np.isfinite(floats)))[:1].tolist():
        raise SpecError((*place, index), f"{floats[index]:g} is too large for {dtype.name}")
    bits_of(array)[list(patterns)] = list(patterns.values())
    return array
