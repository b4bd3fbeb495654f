"""Parses Paint text into statements.

The parser is written by hand because the language leans on layout and context: comments nest, a
call's parenthesis must touch its name, spaces decide whether `-` subtracts, and `[H]` is a rule
inside `paint` but a list elsewhere.
"""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from prism.fabric.diagnostics import PaintError, Source, Span, paint_error
from prism.fabric.paint.rules import WrittenRule, parse_rule

MAX_NESTING = 100
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "//": operator.floordiv,
}

_TOKEN = re.compile(
    r"""(?P<space>\s*)(?:
        (?P<int>[0-9][\w.]*)
      | (?P<name>[^\W\d]\w*)
      | (?P<string>"[^"\n]*")
      | (?P<symbol>'[\w.-]+)
      | (?P<placeholder>@\w+)
      | (?P<mark>//|\S)
      | (?P<end>)
    )""",
    re.VERBOSE,
)
_COMMENT_OR_STRING = re.compile(r'\(\*|"[^"\n]*"')
_COMMENT_MARK = re.compile(r"\(\*|\*\)")
_RULE = re.compile(r"\[[^][()]*\]")
_INTEGER = re.compile(r"[0-9]{1,19}|0[xX][0-9a-fA-F]{1,16}")
_KEYWORDS = ("include", "let", "define")
_TOUCH = "if this is a call, its ( must touch its name"
_HINTS = {
    ",": "separate arguments with spaces; Paint has no commas",
    ";": "remove it; only the positions of a rule are separated by ;",
    "#": "write comments between (* and *)",
    "/": "write comments between (* and *)",
    "//": "write comments between (* and *)",
    "=": "bind a name with let NAME = VALUE",
    **dict.fromkeys("“”‘’", "write straight quotes"),  # noqa: RUF001
    '"': "close the string on the same line",
    ">": "a rule can stand only as the last argument of paint(, with no space before the (",
}


@dataclass(frozen=True)
class Node:
    span: Span


@dataclass(frozen=True)
class Constant(Node):
    """An integer, a rule, or the text of a string or a symbol."""

    value: int | str | WrittenRule


@dataclass(frozen=True)
class Name(Node):
    name: str


@dataclass(frozen=True)
class Placeholder(Node):
    pass


@dataclass(frozen=True)
class Arithmetic(Node):
    first: Node
    rest: tuple[tuple[str, Node], ...]


@dataclass(frozen=True)
class Call(Node):
    function: str
    arguments: tuple[Node, ...]


@dataclass(frozen=True)
class List(Node):
    items: tuple[tuple[str | None, Node], ...]


@dataclass(frozen=True)
class Let(Node):
    name: str
    value: Node


@dataclass(frozen=True)
class Define(Node):
    name: str
    parameters: tuple[str, ...]
    body: tuple[Node, ...]


@dataclass(frozen=True)
class Include(Node):
    path: str


class _Token(NamedTuple):
    kind: str
    text: str
    span: Span
    after_space: bool


def parse(source: Source) -> tuple[Node, ...]:
    parser = _Parser(source)
    statements = []
    while parser.token.kind != "end":
        statements.append(parser.statement())
    return tuple(statements)


def _blank_comments(source: Source) -> str:
    text, parts, done = source.text, [], 0
    search_from = 0
    while opening := _COMMENT_OR_STRING.search(text, search_from):
        search_from = opening.end()
        if opening[0] != "(*":
            continue
        depth = 1
        while depth:
            mark = _COMMENT_MARK.search(text, search_from)
            if not mark:
                span = Span(source, *opening.span())
                raise paint_error("syntax", "this comment never ends", span, "close it with *)")
            depth += 1 if mark[0] == "(*" else -1
            search_from = mark.end()
        parts += [text[done : opening.start()], " " * (search_from - opening.start())]
        done = search_from
    return "".join([*parts, text[done:]])


class _Parser:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.text = _blank_comments(source)
        self.depth = 0
        self.previous_end = 0
        self.token = self.scan(0)

    def scan(self, offset: int) -> _Token:
        match = _TOKEN.match(self.text, offset)
        assert match and match.lastgroup
        kind = match.lastgroup
        where = (offset, offset) if kind == "end" else match.span(kind)
        return _Token(kind, match[kind], Span(self.source, *where), bool(match["space"]))

    def following(self) -> _Token:
        return self.scan(self.token.span.end)

    def take(self) -> _Token:
        token, self.token = self.token, self.following()
        self.previous_end = token.span.end
        return token

    def since(self, start: Span) -> Span:
        return Span(self.source, start.start, self.previous_end)

    def unexpected(self, wanted: str, hint: str = "") -> PaintError:
        token = self.token
        found = "the end of the file" if token.kind == "end" else token.text[:40]
        if not found.isprintable():
            found = (
                f"the invisible character U+{ord(found[0]):04X}" if len(found) == 1 else "a string"
            )
        hint = _HINTS.get(token.text, hint)
        return paint_error("syntax", f"expected {wanted}, found {found}", token.span, hint)

    def expect(self, mark: str) -> _Token:
        if self.token.text != mark:
            raise self.unexpected(mark)
        return self.take()

    def identifier(self) -> str:
        if self.token.kind != "name" or self.token.text in _KEYWORDS:
            raise self.unexpected("a name")
        return self.take().text

    def before(self, closing: str, opening: _Token) -> bool:
        """Whether more comes before the closing mark, which is consumed when it is reached."""
        token = self.token
        if token.kind == "end" or (token.text in _KEYWORDS and closing != "}"):
            message = f"this {opening.text} is never closed"
            raise paint_error("syntax", message, opening.span, f"add the missing {closing}")
        if token.text == closing:
            self.take()
        return token.text != closing

    def nest(self) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            message = f"the program nests more than {MAX_NESTING} deep"
            raise paint_error("limit", message, self.token.span, "name the inner parts with let")

    def statement(self) -> Node:
        start = self.token
        if start.text == "include":
            self.take()
            if self.token.kind != "string":
                raise self.unexpected('a file name in "quotes"')
            path = self.take().text[1:-1]
            return Include(self.since(start.span), path)
        if start.text == "let":
            self.take()
            name = self.identifier()
            self.expect("=")
            value = self.expression()
            return Let(self.since(start.span), name, value)
        if start.text == "define":
            return self.definition()
        if start.kind == "name" and self.following().text == ":":
            self.take(), self.take()
            if not self.at_call():
                raise self.unexpected("a call, with its ( touching its name")
            call = self.call(Name(start.span, start.text))
            return Let(self.since(start.span), start.text, call)
        return self.expression()

    def definition(self) -> Define:
        start = self.take().span
        name, parameters, body = self.identifier(), [], []
        opening = self.expect("(")
        while self.before(")", opening):
            parameters.append(self.identifier())
        heading = self.since(start)
        if len(set(parameters)) < len(parameters):
            raise paint_error("syntax", "two parameters have one name", heading, "rename one")
        opening = self.expect("{")
        self.nest()
        while self.before("}", opening):
            body.append(self.statement())
        self.depth -= 1
        return Define(heading, name, tuple(parameters), tuple(body))

    def expression(self, argument: bool = False) -> Node:
        first, rest = self.term(), []
        while self.token.text in ("+", "-") and not (argument and self.at_negative_argument()):
            rest.append((self.take().text, self.term()))
        return Arithmetic(self.since(first.span), first, tuple(rest)) if rest else first

    def at_negative_argument(self) -> bool:
        token = self.token
        return token.text == "-" and token.after_space and not self.following().after_space

    def term(self) -> Node:
        first, rest = self.atom(), []
        while self.token.text in ("*", "/", "//"):
            rest.append((self.take().text, self.atom()))
        return Arithmetic(self.since(first.span), first, tuple(rest)) if rest else first

    def at_call(self) -> bool:
        return self.token.kind == "name" and self.text.startswith("(", self.token.span.end)

    def atom(self) -> Node:
        self.nest()
        node = self.bare_atom()
        self.depth -= 1
        return node

    def bare_atom(self) -> Node:
        kind, text, span, _ = self.token
        if self.at_call():
            return self.call()
        if text == "[":
            return self.bracketed()
        if kind == "name" and text not in _KEYWORDS:
            return Name(span, self.identifier())
        if kind in ("mark", "end", "name") and text not in ("(", "-"):
            raise self.unexpected("a value")
        self.take()
        if text == "(":
            if self.token.text == ")":
                raise self.unexpected("a value", _TOUCH)
            inner = self.expression()
            if self.token.text != ")":
                raise self.unexpected(")", _TOUCH)
            self.take()
            return inner
        if text == "-":
            operand = self.atom()
            return Arithmetic(self.since(span), Constant(span, 0), (("-", operand),))
        if kind == "int":
            if not _INTEGER.fullmatch(text):
                raise paint_error("syntax", f"{text[:40]} is not a 64-bit integer", span)
            return Constant(span, int(text, 16 if text[:2].lower() == "0x" else 10))
        if kind == "placeholder":
            return Placeholder(span)
        return Constant(span, text[1:-1] if kind == "string" else text[1:])

    def call(self, *leading: Node) -> Call:
        function, opening = self.take(), self.take()
        arguments = list(leading)
        while self.before(")", opening):
            if function.text == "paint" and self.token.text == "[":
                arguments.append(self.rule())
            else:
                arguments.append(self.expression(argument=True))
        return Call(self.since(function.span), function.text, tuple(arguments))

    def rule(self) -> Constant:
        match = _RULE.match(self.text, self.token.span.start)
        if not match:
            raise paint_error("syntax", "this rule never ends", self.token.span, "add the ]")
        span = Span(self.source, *match.span())
        self.previous_end, self.token = span.end, self.scan(span.end)
        return Constant(span, parse_rule(match[0], span))

    def bracketed(self) -> List:
        opening, items = self.take(), []
        while self.before("]", opening):
            key = None
            if self.token.kind == "name" and self.following().text == ":":
                key = self.take().text
                self.take()
            items.append((key, self.expression(argument=True)))
        return List(self.since(opening.span), tuple(items))
