"""A routing rule such as `[C>L ; R>L ; pop=adv]`: what it means, and how it is written."""

import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from prism.fabric.diagnostics import Diagnostic, Severity, Source, Span
from prism.fabric.machine import MAX_POSITIONS, PORTS

# The ports on which each operator makes a color read its partner's wavelets.
SWAPPED_PORTS = {">": "", "H": "RL", "V": "UD", "X": PORTS}
POP_MODES = ("all", "adv", "advnop")
FLAGS = ("ring", "tip", "fabadder")
EDGES = "RLUD"

_DIRS = "[RLUDC]"
_POSITION = re.compile(
    rf"(?:(?P<no_enter>{_DIRS}+)\|)?(?P<source>{_DIRS}*)(?P<operator>[>HVX])"
    rf"(?P<destinations>{_DIRS}*)(?:\|(?P<no_exit>{_DIRS}+))?(?P<star>\*)?"
)
_MODIFIER = re.compile(r"pop\s*=\s*\w*|[^\s;]+|;")
_FIRST_MODIFIER = re.compile(r"ring|tip|fabadder|pop|\b[a-z]{2,}\b(?![^;]*[>|])")
_MIRROR = str.maketrans("LR", "RL")


def _in_order(ports: str) -> str:
    return "".join(port for port in PORTS if port in ports)


@dataclass(frozen=True)
class Position:
    """One setting of a switch. Each field is a string of port letters; `source` has at most one."""

    source: str
    destinations: str
    no_enter: str = ""
    no_exit: str = ""

    def on_edges(self, edges: str) -> Position:
        return Position(
            "" if self.source in self.no_enter and self.source in edges else self.source,
            "".join(p for p in self.destinations if p not in self.no_exit or p not in edges),
        )


@dataclass(frozen=True)
class Rule:
    positions: tuple[Position, ...]
    operator: str = ">"
    start: int = 0
    ring: bool = False
    tip: bool = False
    fabadder: bool = False
    pop: str = ""

    @property
    def switches(self) -> bool:
        return len(self.positions) > 1 or self.ring or bool(self.pop)

    @property
    def masked(self) -> bool:
        """Whether a mask changes the rule on some edge."""
        return len(self.edge_variants[0]) > 1

    @cached_property
    def sources(self) -> frozenset[str]:
        return frozenset(position.source for position in self.positions) - {""}

    @cached_property
    def destinations(self) -> frozenset[str]:
        return frozenset("".join(position.destinations for position in self.positions))

    def swaps(self, port: str) -> bool:
        return port in SWAPPED_PORTS[self.operator]

    def after_advance(self, position: int) -> int:
        last = len(self.positions) - 1
        return position + 1 if position < last else 0 if self.ring else last

    def on_edges(self, edges: str) -> Rule:
        """The rule, free of masks, of a PE that lies on these edges of its rectangle."""
        return replace(self, positions=tuple(p.on_edges(edges) for p in self.positions))

    @cached_property
    def edge_variants(self) -> tuple[tuple[Rule, ...], list[int]]:
        """The distinct rules that masks make of this, and which one each set of `EDGES` gets."""
        indices: dict[Rule, int] = {}
        sets = ("".join(e for i, e in enumerate(EDGES) if bits >> i & 1) for bits in range(16))
        chosen = [indices.setdefault(self.on_edges(edges), len(indices)) for edges in sets]
        return tuple(indices), chosen

    @cached_property
    def mirrored(self) -> Rule:
        positions = (
            Position(p.source.translate(_MIRROR), _in_order(p.destinations.translate(_MIRROR)))
            for p in self.positions
        )
        return replace(self, positions=tuple(positions))

    def __str__(self) -> str:
        parts = [
            f"{p.no_enter and p.no_enter + '|'}{p.source}{self.operator}{p.destinations}"
            f"{p.no_exit and '|' + p.no_exit}{'*' if index == self.start > 0 else ''}"
            for index, p in enumerate(self.positions)
        ]
        modifiers = [flag for flag in FLAGS if getattr(self, flag)]
        modifiers += [f"pop={self.pop}"] if self.pop else []
        return f"[{' ; '.join([*parts, ' '.join(modifiers)] if modifiers else parts)}]"


# What a color does on a PE that has no rule for it.
UNPAINTED = Rule((Position("", ""),), tip=True)


@dataclass(frozen=True)
class Stroke:
    """A rule, and where it was written."""

    rule: Rule
    span: Span | None = None


@dataclass(frozen=True)
class WrittenRule:
    """A rule as far as it could be read, and its faults, which as yet name no color or PE."""

    rule: Rule
    span: Span
    faults: tuple[Diagnostic, ...]


def parse_rule(text: str, span: Span) -> WrittenRule:
    """Reads `text`, which is the bracketed text at `span` with its comments blanked."""
    if rule := _faultless(text):
        return WrittenRule(rule, span, ())
    reader = _RuleReader(text, span)
    return WrittenRule(reader.read(), span, tuple(reader.faults))


def written_rule(text: str) -> WrittenRule:
    """Reads a rule that stands in no program."""
    text = text.strip()
    return parse_rule(text, _whole(text))


def _whole(text: str) -> Span:
    return Span(Source("<rule>", text), 0, len(text))


@lru_cache(maxsize=1024)
def _faultless(text: str) -> Rule | None:
    """A long program writes a few rules many times. They share one `Rule`, and what it caches."""
    reader = _RuleReader(text, _whole(text))
    rule = reader.read()
    return None if reader.faults else rule


class _RuleReader:
    def __init__(self, text: str, span: Span) -> None:
        self.text = text
        self.span = span
        self.faults: list[Diagnostic] = []

    def fault(
        self, code: str, span: Span, message: str, cure: str, severity: Severity = "error"
    ) -> None:
        self.faults.append(Diagnostic(severity, code, message, cure, span))

    def read(self) -> Rule:
        if not (self.text.startswith("[") and self.text.endswith("]")):
            self.fault("rule", self.span, "a rule needs brackets", "write it like [C>R]")
            return UNPAINTED
        end = len(self.text) - 1
        modifiers = _FIRST_MODIFIER.search(self.text, 1, end)
        split = modifiers.start() if modifiers else end
        return self.read_modifiers(self.read_positions(split), split, end)

    def read_positions(self, end: int) -> Rule:
        pieces = self.text[1:end].split(";")
        if len(pieces) > 1 and not pieces[-1].strip():
            pieces.pop()
        positions: list[Position] = []
        operator, start, offset = "", None, 1
        for piece in pieces:
            span = self.span.part(
                offset + len(piece) - len(piece.lstrip()), offset + len(piece.rstrip())
            )
            offset += len(piece) + 1
            if len(positions) == MAX_POSITIONS:
                self.fault(
                    "Q6",
                    span,
                    "a switch has four positions; the original writes a fifth over the outputs "
                    "of earlier ones",
                    "move the extra positions to another color, or rewrite the rule in teardown",
                )
                break
            match = _POSITION.fullmatch("".join(piece.split()))
            if not match:
                self.unreadable(piece, span)
                return UNPAINTED
            operator = operator or match["operator"]
            if match["operator"] != operator:
                self.fault(
                    "Q5",
                    span,
                    f"this position has {match['operator']} and the first has {operator}; "
                    f"the original applies {operator} to all",
                    "use one operator throughout: a router has one swap setting for a color",
                )
            if match["star"] and start is not None:
                self.fault("rule", span, "a second position has *", "keep one starting position")
            elif match["star"]:
                start = len(positions)
            positions.append(self.position(match, span))
        return Rule(tuple(positions), operator, start or 0)

    def unreadable(self, piece: str, span: Span) -> None:
        if len(re.findall("[>HVX]", piece)) > 1:
            self.fault(
                "semicolon",
                span,
                "two positions have no ; between them",
                "add the ; (a space or a new line does not separate positions)",
            )
        else:
            self.fault(
                "rule",
                span,
                "this is not a position" if piece.strip() else "a position is missing here",
                "write MASK|SOURCE>DESTINATIONS|MASK* with the capitals R L U D C; "
                "all but the operator (> H V X) is optional",
            )

    def position(self, match: re.Match[str], span: Span) -> Position:
        source, no_enter = match["source"], _in_order(match["no_enter"] or "")
        destinations = _in_order(match["destinations"])
        if len(source) > 1:
            turns = " ; ".join(f"{s}{match['operator']}{destinations}" for s in source[:2])
            self.fault(
                "sources",
                span,
                "a position has one source",
                f"let the sources take turns, as in [{turns}], or give each its own color",
            )
        elif no_enter and (source in ("", "C") or source not in no_enter):
            cure = (
                "remove it"
                if source in ("", "C")
                else f"write {source}|{source} to close that edge"
            )
            self.fault(
                "Q2",
                span,
                f"the entry mask {no_enter} has no effect: it acts only on a source link",
                f"{cure}, or put the mask last if it is meant for exits",
                "warning",
            )
        return Position(source[:1], destinations, no_enter, _in_order(match["no_exit"] or ""))

    def read_modifiers(self, rule: Rule, start: int, end: int) -> Rule:
        for match in _MODIFIER.finditer(self.text, start, end):
            word, span = "".join(match[0].split()), self.span.part(*match.span())
            mode = word.removeprefix("pop=")
            if word in FLAGS:
                rule = replace(rule, **{word: True})  # type: ignore[arg-type]
            elif mode == word or mode not in POP_MODES:
                self.fault(
                    "rule",
                    span,
                    f"{word[:40]} is not a modifier",
                    "after the last position, write any of ring, tip, fabadder and one of "
                    "pop=all, pop=adv, pop=advnop, with spaces between",
                )
                break
            elif rule.pop:
                self.fault("pop", span, "a rule has one pop mode", f"keep pop={rule.pop} or this")
            else:
                rule = replace(rule, pop=mode)
        return rule
