"""Control wavelets, and how the emulator packs any wavelet into one integer."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prism.errors import InputError

Ints = NDArray[np.int64]

# A packed wavelet: 32 bits, two side-band flags, then the cycle from which it may move.
BITS = 0xFFFF_FFFF
CONTROL = 1 << 32
FLIP = 1 << 33
READY_SHIFT = 34
PAYLOAD = (1 << READY_SHIFT) - 1

# For each command: the lower of its two opcode bits, and its no_ce bit.
_SLOTS = ((22, 24), (25, 27), (28, 0), (1, 3), (4, 6), (7, 9), (10, 12), (13, 15))
_OUTSIDE_COMMANDS = 0xC03F_0000


class Opcode(IntEnum):
    NOP = 0
    ADVANCE = 1
    RESET = 2
    TEARDOWN = 3


class Command(NamedTuple):
    opcode: Opcode
    no_ce: bool


_FILLER = Command(Opcode.NOP, no_ce=True)


@dataclass(frozen=True, repr=False)
class Control:
    """A control wavelet: eight commands for the routers on its path."""

    word: int

    def __post_init__(self) -> None:
        if not 0 <= self.word <= BITS:
            raise InputError(f"the control word {self.word:#x} does not fit 32 bits")

    @classmethod
    def of(cls, *names: str) -> Control:
        """The word for commands such as "advance". Only those ending in "+ce" reach a core."""
        if len(names) > len(_SLOTS):
            raise InputError(f"a control wavelet holds at most {len(_SLOTS)} commands")
        commands = []
        for name in names:
            opcode = Opcode.__members__.get(name.upper().removesuffix("+CE"))
            if opcode is None:
                raise InputError(f"{name!r} is no command; use nop, advance, reset or teardown")
            commands.append(Command(opcode, no_ce=not name.upper().endswith("+CE")))
        return cls(_encode(commands))

    def command(self, slot: int = 0) -> Command:
        opcode_bit, no_ce_bit = _SLOTS[slot]
        return Command(Opcode(self.word >> opcode_bit & 3), bool(self.word >> no_ce_bit & 1))

    @property
    def commands(self) -> list[Command]:
        return [self.command(slot) for slot in range(len(_SLOTS))]

    def popped(self) -> Control:
        return Control(self.word & _OUTSIDE_COMMANDS | _encode(self.commands[1:]))

    def __repr__(self) -> str:
        return f"Control(0x{self.word:08X})"

    def __str__(self) -> str:
        commands = self.commands
        while len(commands) > 1 and commands[-1] == _FILLER:
            commands.pop()
        names = (opcode.name.lower() + ("" if no_ce else "+ce") for opcode, no_ce in commands)
        return f"<{' '.join(names)}>"


def _encode(commands: list[Command]) -> int:
    filled = commands + [_FILLER] * (len(_SLOTS) - len(commands))
    return sum(
        opcode << opcode_bit | no_ce << no_ce_bit
        for (opcode, no_ce), (opcode_bit, no_ce_bit) in zip(filled, _SLOTS, strict=True)
    )


ADVANCE = Control.of("advance")
RESET = Control.of("reset")
TEARDOWN = Control.of("teardown")

Word = int | Control
Words = Iterable[Word] | NDArray[np.integer]


@lru_cache(maxsize=1024)
def first_command(packed: int) -> Command:
    """Command 0 of a packed control wavelet."""
    return Control(packed & BITS).command()


def pack(words: Words) -> Ints:
    """A new array of packed wavelets. Negative numbers become two's complement."""
    if isinstance(words, np.ndarray) and words.dtype.kind in "iu" and words.ndim == 1:
        if words.itemsize > 4 and words.size:
            pack_one(int(words.min())), pack_one(int(words.max()))
        return words.astype(np.int64) & BITS
    if not isinstance(words, Iterable):
        raise InputError(f"expected a list of words, not {words!r}")
    packed = [w if type(w) is int and 0 <= w <= BITS else pack_one(w) for w in words]
    return np.array(packed, np.int64)


def pack_one(word: object) -> int:
    if isinstance(word, int | np.integer) and -(1 << 31) <= word <= BITS:
        return int(word) & BITS
    if isinstance(word, Control):
        return word.word | CONTROL
    raise InputError(f"a wavelet is a 32-bit integer or a Control, not {word!r}")


def unpack_one(packed: int) -> Word:
    return Control(packed & BITS) if packed & CONTROL else packed & BITS


def unpack(packed: Ints) -> list[Word]:
    words: list[Word] = (packed & BITS).tolist()
    for index in (packed & CONTROL).nonzero()[0].tolist():
        words[index] = unpack_one(int(packed[index]))
    return words
