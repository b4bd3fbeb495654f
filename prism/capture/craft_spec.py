"""The form of a craft spec, and how its values become numbers and fields."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from fractions import Fraction
from functools import partial as bind
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from prism.capture.names import parse_key
from prism.documents import Place, Section
from prism.errors import InputError, PrismError
from prism.exact.formats import DTYPES, Accumulator, Array, Format, minimum_bits
from prism.exact.rounding import bits_of, nearest
from prism.wire.codes import Command, Opcode, mac_bytes
from prism.wire.layout import KEY
lazy from prism.wire.generate.schema import WireField

KINDS = tuple(code.name.lower() for code in (*Command, Opcode.DATA, Opcode.RESULT, Opcode.PROGRESS))
_ENTRIES = {"operation", "raw", *KINDS}
_POWER = re.compile(r"([-+]?)(?:([0-9]{1,1300})\s*[*×]\s*)?2\s*(?:\*\*|\^)\s*([-+]?[0-9]{1,4})")
_HEX_FLOAT = re.compile(r"([-+]?)0x([0-9a-f]{1,1100})(?:\.([0-9a-f]{0,1100}))?p([-+]?[0-9]{1,4})")


class SpecError(Exception):
    """A fault at a place in the spec. `craft` adds the file and the line."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(place, message)
        self.place, self.message = place, message


def _word(name: Any) -> Any:
    """A name in the one spelling that the spec's keys and choices have."""
    return name.strip().lower().replace("-", "_") if isinstance(name, str) else name


def _integer(value: Any) -> Any:
    """An integer that was written in quotes or as in 1e3; anything else as it is."""
    with suppress(ValueError):
        if isinstance(value, str):
            return int(value, 10 if value.strip().isdecimal() else 0)
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def code_named(codes: type[IntEnum], name: Any) -> int:
    """A code point by its name in any case. Formats also go by their NumPy names."""
    word = _word(str(name)).upper().replace("BFLOAT", "BF").replace("FLOAT", "FP")
    if word not in codes.__members__:
        raise ValueError(f"{name!r:.60} is not one of {', '.join(codes.__members__).lower()}")
    return codes[word]


def _hex(text: Any) -> bytes:
    if not isinstance(text, str):
        raise ValueError("should be bytes in hexadecimal; put digits in quotes")
    try:
        return bytes.fromhex(re.sub(r"\b0[xX]|[-:,]", " ", text))
    except ValueError:
        raise ValueError(f"{text!r:.60} is not pairs of hexadecimal digits") from None


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Hex = Annotated[bytes, BeforeValidator(_hex)]
FormatName = Annotated[Format, BeforeValidator(bind(code_named, Format))]
Fields = dict[str, Any] | None
Byte = Annotated[int, Field(ge=0, le=0xFFFF)]


class _Part(Section):
    @model_validator(mode="before")
    @classmethod
    def _leave_out_what_is_empty(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        optional = {field.alias or name for name, field in cls.model_fields.items()} - _ENTRIES
        return {key: item for key, item in data.items() if item is not None or key not in optional}


class Flip(_Part):
    element: int = Field(0, ge=0)  # within the frame
    bit: int = Field(0, ge=0)


class Damage(_Part):
    """What is done to a finished frame, in this order."""

    flip: Flip | None = None
    patch: dict[Byte, Hex] = Field({})
    truncate: Byte | None = None
    append: Hex = Field(b"", max_length=0xFFFF)
    repeat: int = Field(1, ge=0, le=1_000_000)


class Edit(Damage):
    select: Annotated[Literal[KINDS], BeforeValidator(_word)]  # type: ignore[valid-type]
    nth: Annotated[int | Literal["last", "all"], BeforeValidator(_word)] = 1
    changes: dict[str, Any] = Field({}, alias="set")
    drop: bool = False


class OperationSpec(_Part):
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
    mtu: Annotated[Literal[576, 1500, 9000], BeforeValidator(_integer)] = 1500
    key: str | None = None
    progress: bool = True
    edits: Annotated[list[Edit], BeforeValidator(_listed)] = Field([])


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
        return {_word(data): None} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _require_one_kind(self) -> Entry:
        if len(self._kinds()) != 1:
            raise ValueError(f"an entry is exactly one of operation, raw, {', '.join(KINDS)}")
        return self

    def _kinds(self) -> set[str]:
        return self.model_fields_set & _ENTRIES

    @property
    def kind(self) -> str:
        return self._kinds().pop()


class Spec(_Part):
    version: Annotated[Literal[1], BeforeValidator(_integer)] = 1
    frames: list[Entry] = Field(min_length=1)


@dataclass
class Defaults:
    """The latest key and Kulisch width, which later frames take unless they give their own."""

    key: bytes = KEY.pack(1, 1, 0, 1, 0)
    kulisch_bits: int = minimum_bits(2)


def key_from(text: Any, default: bytes, place: Place) -> bytes:
    """Fields that are left out are the default's."""
    try:
        pattern = parse_key("" if text is None else str(text))
    except InputError as error:
        raise SpecError(place, str(error)) from None
    pairs = zip(pattern, KEY.unpack(default), strict=True)
    return KEY.pack(*(usual if given is None else given for given, usual in pairs))


def field_value(field: WireField, value: Any, place: Place) -> int:
    """Anything that fits the field's bytes is allowed, valid or not."""
    try:
        if field.kind == "mac":
            return int.from_bytes(mac_bytes(str(value)))
        value = _integer(value)
        if field.codes and field.kind == "bits" and isinstance(value, str | list):
            names = re.split(r"[+|,]", value) if isinstance(value, str) else value
            return sum({code_named(field.codes, name) for name in names if _word(name) != "none"})
        if field.codes and isinstance(value, str):
            return code_named(field.codes, value)
    except (ValueError, PrismError) as error:
        raise SpecError(place, str(error)) from None
    return whole_number(value, field.size, place)


def whole_number(value: Any, size: int, place: Place) -> int:
    value = _integer(value)
    if not isinstance(value, int) or value >> 8 * size:
        most = (1 << 8 * size) - 1
        shown = "empty" if value is None else f"{value!r:.60}"
        raise SpecError(place, f"should be a whole number from 0 to {most:,}, not {shown}")
    return value


def number(value: Any, place: Place) -> int | float | Fraction:
    if isinstance(value, int | float):
        return value
    if isinstance(value, str):
        value = value.replace("\N{MINUS SIGN}", "-")
        if power := _POWER.fullmatch(value):
            sign, factor, exponent = power.groups()
            return int(sign + (factor or "1")) * Fraction(2) ** int(exponent)
        if hexadecimal := _HEX_FLOAT.fullmatch(value.lower()):
            sign, whole, places, exponent = hexadecimal.groups("")
            units = int(sign + whole + places, 16)
            return units * Fraction(2) ** (int(exponent) - 4 * len(places)) or float(sign + "0")
        with suppress(ValueError):
            if math.isinf(float(value)) and "inf" not in value.lower():
                raise SpecError(place, f"{value:.60} is too large")
            return float(value)
    raise SpecError(place, f"{value!r:.60} is not a number such as 1.5, nan, -inf or 3*2**-40")


def _rounded_to_odd(exact: int | Fraction) -> float:
    """As float64, in such a way that the later rounding to a native format is the only one."""
    near = float(max(-1e300, min(exact, 1e300)))
    if near == exact or np.float64(near).view(np.int64) & 1:
        return near
    return math.nextafter(near, math.inf if exact > near else -math.inf)


def native_values(values: list[Any], format: int, place: Place) -> Array:
    """Numbers are rounded to the nearest, and `{bits: N}` is taken as it is."""
    dtype = DTYPES[format]
    floats, patterns = np.zeros(len(values)), {}
    for index, value in enumerate(values):
        if isinstance(value, dict) and list(value) == ["bits"]:
            patterns[index] = whole_number(value["bits"], dtype.itemsize, (*place, index))
            continue
        exact = number(value, (*place, index))
        floats[index] = exact if isinstance(exact, float) else _rounded_to_odd(exact)
        if format == Format.INT8 and floats[index] not in range(-128, 128):
            raise SpecError(
                (*place, index), f"int8 holds whole numbers from -128 to 127, not {value}"
            )
    array = nearest(floats, dtype)
    for index in np.flatnonzero(np.isinf(array) & (np.isfinite(floats)))[:1].tolist():
        raise SpecError((*place, index), f"{floats[index]:g} is too large for {dtype.name}")
    bits_of(array)[list(patterns)] = list(patterns.values())
    return array
