"""What a core's program can do. A program is a generator that yields these, one at a time."""

from collections.abc import Generator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from prism.fabric.paint.layout import ColorLike
from prism.fabric.wavelets import Words


@dataclass(frozen=True)
class Send:
    """Writes the words, one a cycle. `flip` marks the last."""

    color: ColorLike
    words: Words
    _: KW_ONLY
    flip: bool = False


@dataclass(frozen=True)
class Receive:
    """Reads `count` wavelets, one a cycle, and gives the program their list.

    With `add`, it reads as many as `add` has words, and adds those modulo 2**32. With `carry` too,
    the words are the limbs of one integer, lowest first. With `forward`, each result is also
    written on that color in the cycle of its read, and `flip` marks the last.
    """

    color: ColorLike
    count: int | None = None
    _: KW_ONLY
    add: Words | None = None
    carry: bool = False
    forward: ColorLike | None = None
    flip: bool = False


@dataclass(frozen=True)
class Wait:
    """Does nothing for some cycles, and until the cycle `until`."""

    cycles: int = 0
    _: KW_ONLY
    until: int = 0


@dataclass(frozen=True)
class Resume:
    """Waits until the color is in teardown, gives it the rule if there is one, and ends that."""

    color: ColorLike
    rule: str | None = None


Operation = Send | Receive | Wait | Resume
Program = Generator[Operation, Any, Any]
