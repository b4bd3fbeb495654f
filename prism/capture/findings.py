"""What `prism verify` has to say about a frame."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from prism.errors import FrameError

UNCHECKED = "UNCHECKED"  # not a fault, but it rules out a pass
_MOST_OF_A_RULE = 100


class Finding(NamedTuple):
    frame: int | None
    rule: str  # V1 to V26, SUM, STREAM, PROGRESS, CONTROL, ADMISSION, TREE, WIRESHARK or UNCHECKED
    message: str
    key: str | None = None
    element: int | None = None
    expected: str | None = None
    seen: str | None = None


class Findings:
    """Counts all findings, and keeps the first few of each rule."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.faults = self.unchecked = 0
        self.key: str | None = None  # of the operation under examination
        self.on_invalid: Callable[[int, bytes], None] | None = None  # gets a number and a frame
        self._kept: list[Finding] = []

    def refuse(self, number: int, frame: bytes, error: FrameError, key: str | None = None) -> None:
        self.append(Finding(number, error.rule, error.detail, key))
        if self.on_invalid:
            self.on_invalid(number, frame)

    def add(self, frame: int | None, rule: str, message: str) -> None:
        self.append(Finding(frame, rule, message))

    def append(self, finding: Finding) -> None:
        if self.has_room(finding.rule):
            self._kept.append(finding._replace(key=finding.key or self.key))
        self.count(finding.rule)

    def count(self, rule: str, number: int = 1) -> None:
        self.counts[rule] += number
        if rule == UNCHECKED:
            self.unchecked += number
        else:
            self.faults += number

    def has_room(self, rule: str) -> bool:
        return self.counts[rule] < _MOST_OF_A_RULE

    def listed(self) -> list[Finding]:
        """Faults first, each kind in the order of the capture."""
        return sorted(self._kept, key=lambda each: (each.rule == UNCHECKED, each.frame or 0))
