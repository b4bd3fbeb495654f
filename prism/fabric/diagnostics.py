"""What is wrong with a program, where, and how to cure it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from prism.errors import PrismError, printable
from prism.fabric.machine import PE

Severity = Literal["error", "warning", "note"]

_EXCERPT_WIDTH = 120


def _blotted(text: str) -> str:
    """`text` with nothing that a terminal would act on, and no longer, so that carets line up."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    text: str


class Span(NamedTuple):
    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    def part(self, start: int, end: int) -> Span:
        return Span(self.source, self.start + start, self.start + end)

    def __str__(self) -> str:
        return f"{printable(self.source.name)}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """The line, or the part of a long line near the span, with carets under the span."""
        indent = min(self.column - 1, _EXCERPT_WIDTH * 2 // 3)
        first = self.start - indent
        text = _blotted(self.source.text[first : first + _EXCERPT_WIDTH].partition("\n")[0])
        carets = "^" * max(1, min(self.end - self.start, len(text) - indent))
        return f"{self.line:5} | {text}\n      | {' ' * indent}{carets}"


@dataclass(frozen=True)
class Diagnostic:
    severity: Severity
    code: str
    message: str
    cure: str = ""
    span: Span | None = None
    color: str | None = None
    pe: PE | None = None
    pe_count: int = 1
    cycle: int | None = None
    # The other rule, where two rules conflict.
    other: Span | None = None

    @property
    def identity(self) -> object:
        """Equal for one fault found again in another copy of a region."""
        return self.code, self.span, self.color, self.other, self.message

    def __str__(self) -> str:
        place = f"{self.span}: " if self.span else ""
        lines = [f"{place}{self.severity}[{self.code}]: {printable(self.message)}"]
        if self.span:
            lines.append(self.span.excerpt())
        facts = [
            f"cycle {self.cycle}" if self.cycle is not None else "",
            f"color {printable(self.color)}" if self.color else "",
            f"PE {self.pe}" if self.pe else "",
        ]
        if any(facts):
            more = f" and {self.pe_count - 1:,} more" if self.pe_count > 1 else ""
            lines.append(f"      = {', '.join(filter(None, facts))}{more}")
        if self.other:
            lines.append(f"      = the other rule is at {self.other}")
        if self.cure:
            lines.append(f"      = cure: {printable(self.cure)}")
        return "\n".join(lines)


def render(diagnostics: Iterable[Diagnostic], most: int = 100) -> str:
    """The diagnostics as text. Of too many, errors are the last to be left out."""
    found = list(diagnostics)
    if len(found) <= most:
        return "\n\n".join(map(str, found))
    found.sort(key=lambda diagnostic: diagnostic.severity != "error")
    return f"{render(found[:most], most)}\n\n... and {len(found) - most:,} more"


class FabricError(PrismError):
    """A program cannot be built, or its run went wrong."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        return render(self.diagnostics)


class PaintError(FabricError):
    """A program has errors. `diagnostics` also holds its warnings and notes."""


class RunError(FabricError):
    """A run did something that the fabric forbids."""


def paint_error(code: str, message: str, span: Span, cure: str = "") -> PaintError:
    return PaintError(Diagnostic("error", code, message, cure, span))
