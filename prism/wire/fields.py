"""The kinds of Scapy field that the layers need beyond Scapy's own."""

import math
from collections.abc import Callable
from enum import IntEnum
from fractions import Fraction
from typing import Any

import numpy as np
from scapy.fields import ByteEnumField, Field, FlagsField
from scapy.packet import Packet

from prism.errors import InputError, NotRepresentableError
from prism.exact.arrays import element_value
from prism.exact.formats import DTYPES, UNIT_EXPONENT, Format, value_bytes
from prism.exact.kulisch import State
from prism.exact.rounding import nearest

_SPECIAL_STATES = {repr(element_value(bytes([state, 0]))): state for state in State if state}


class CodeField(ByteEnumField):
    """One byte that holds a code point, by number or by name."""

    __slots__ = ["codes"]

    def __init__(self, name: str, default: int | None, codes: type[IntEnum]) -> None:
        super().__init__(name, default, {int(code): code.name for code in codes})
        self.codes = codes


class BitsField(FlagsField):
    """Flags or a mask of `size` bytes."""

    __slots__ = ["codes"]

    def __init__(self, name: str, default: int, size: int, codes: type[IntEnum]) -> None:
        super().__init__(name, int(default), 8 * size, [code.name for code in codes])
        self.codes = codes


class DerivedField(Field[int | None, int]):
    """An integer that is worked out at build time unless it is given."""

    __slots__ = ["derive"]

    def __init__(self, name: str, fmt: str, derive: Callable[[Any], int]) -> None:
        super().__init__(name, None, fmt)
        self.derive = derive

    def i2m(self, pkt: Packet | None, x: int | None) -> int:
        return self.derive(pkt) if x is None else x


class SettingField(Field[int | None, int]):
    """Something that a layer must know, but that is not on the wire."""

    def addfield(self, pkt: Packet, s: bytes, val: int | None) -> bytes:
        return s

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, int | None]:
        return s, pkt.width()


class _Numbers(list[Any]):
    """The numbers in a group's raw bytes. To change this list is to change the group."""

    group: Packet

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _writing_back(method: Callable[..., Any]) -> Callable[..., Any]:
    def change(numbers: _Numbers, *arguments: Any, **options: Any) -> Any:
        result = method(numbers, *arguments, **options)
        numbers.group.values = list(numbers)
        return result

    return change


for _name in (
    vars(list).keys() - vars(tuple).keys() - {"copy", "__init__", "__reversed__", "__sizeof__"}
):
    setattr(_Numbers, _name, _writing_back(getattr(list, _name)))


class ValuesField(Field[Any, bytes]):
    """A group's values. They read as numbers, and are set as numbers, an array or raw bytes."""

    islist = 1

    def any2i(self, pkt: Packet | None, x: Any) -> Any:
        if isinstance(x, bytes | np.ndarray):
            return x if isinstance(x, bytes) else x.reshape(-1)
        return list(x if isinstance(x, list) else np.atleast_1d(x))

    def do_copy(self, x: Any) -> Any:
        return x if isinstance(x, bytes) else x.copy()

    def i2h(self, pkt: Any, x: Any) -> Any:
        if not isinstance(x, bytes) or pkt is None or not _size(pkt) or len(x) % _size(pkt):
            return x
        if pkt.format in DTYPES:
            numbers = _Numbers(np.frombuffer(x, DTYPES[pkt.format]).tolist())
        else:
            size = _size(pkt)
            numbers = _Numbers(element_value(x[at : at + size]) for at in range(0, len(x), size))
        numbers.group = pkt
        return numbers

    def i2repr(self, pkt: Any, x: Any) -> str:
        values = self.i2h(pkt, x)
        if isinstance(values, bytes):
            return values.hex()
        return f"[{', '.join(map(number_text, values))}]"

    def i2m(self, pkt: Any, x: Any) -> bytes:
        if isinstance(x, bytes):
            return x
        if pkt.format == Format.KULISCH:
            bits = pkt.width()
            return b"".join([kulisch_element(value, bits) for value in x])
        dtype = DTYPES.get(pkt.format, DTYPES[Format.FP32])
        if isinstance(x, np.ndarray) and x.dtype == dtype:
            return x.tobytes()
        try:
            return nearest(np.array(x, np.float64).reshape(-1), dtype).tobytes()
        except NotRepresentableError:
            raise InputError("INT8 values are integers from -128 to 127") from None

    def addfield(self, pkt: Packet, s: bytes, val: Any) -> bytes:
        return s + self.i2m(pkt, val)

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, Any]:
        length = pkt.elements * _size(pkt) if _size(pkt) else len(s)
        return s[length:], s[:length]

    def i2len(self, pkt: Packet, x: Any) -> int:
        size = 0 if isinstance(x, bytes) else _size(pkt)
        return size * self.i2count(pkt, x) if size else len(self.i2m(pkt, x))

    def i2count(self, pkt: Any, x: Any) -> int:
        return len(x) // (_size(pkt) or 1) if isinstance(x, bytes) else int(np.size(x))


def literal(group: Packet) -> str:
    """Python that gives a group's values: numbers if they can be typed, and otherwise bytes."""
    field, values = group.getfield_and_val("values")
    data = field.i2m(group, values)
    numbers = field.i2h(group, data) if isinstance(values, bytes | np.ndarray) else values
    is_plain = all(type(number) in (int, float) and math.isfinite(number) for number in numbers)
    return repr(numbers if is_plain else data)


def _size(group: Any) -> int:
    known = group.format in DTYPES or group.format == Format.KULISCH
    return value_bytes(group.format, group.width()) if known else 0


def kulisch_element(value: Any, bits: int) -> bytes:
    size = value_bytes(Format.KULISCH, bits) - 1
    value = value.item() if isinstance(value, np.generic) else value
    if not value or (isinstance(value, float) and not math.isfinite(value)):
        return bytes([_SPECIAL_STATES[repr(float(value))]]) + bytes(size)
    numerator, denominator = Fraction(value).as_integer_ratio()
    units, rest = divmod(numerator << -UNIT_EXPONENT, denominator)
    if rest or not -(1 << bits - 1) <= units < 1 << bits - 1:
        raise InputError(f"{value} is not a multiple of 2**-149 that fits {bits} Kulisch bits")
    return bytes([State.FINITE]) + units.to_bytes(size, "little", signed=True)


def number_text(value: Any) -> str:
    """A value as a decimal, or as M×2^E where no float64 is equal to it."""
    if not isinstance(value, Fraction):
        return str(value)
    if abs(value) < 2**1023 and float(value) == value:
        return str(float(value))
    zeros = (value.numerator & -value.numerator).bit_length() - 1
    return f"{value.numerator >> zeros}*2**{zeros + 1 - value.denominator.bit_length()}"
