"""Runs a Paint program's statements. The value of the last is the layout."""

import difflib
import gc
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from prism.errors import InputError
from prism.fabric.diagnostics import Diagnostic, PaintError, Source, Span, paint_error
from prism.fabric.machine import DEFAULT_PROFILE, Profile
from prism.fabric.paint import regions, syntax
from prism.fabric.paint.budget import STEP, exhausted
from prism.fabric.paint.build import build
from prism.fabric.paint.colors import Color
from prism.fabric.paint.layout import Layout
from prism.fabric.paint.regions import Region
from prism.fabric.paint.rules import WrittenRule
from prism.fabric.paint.workshop import NOTHING, Draft, Workshop
from prism.files import read_text

MAX_FILE_BYTES = 8 << 20
_MAX_CALL_DEPTH = 2000
# Python's frames for one call in Paint, with room for the expressions around it.
_FRAMES_A_CALL = 50

Items = list[tuple[str | None, "Value"]]
Value = int | str | Color | Region | Draft | WrittenRule | Items | None

_KINDS: dict[type, str] = {
    int: "an integer",
    str: "a string or a symbol",
    Color: "a color",
    Region: "a region",
    Draft: "a region",
    WrittenRule: "a rule",
    list: "a list",
    type(None): "nothing",
}
_UNSUPPORTED = ("range", "arrayplace", "terminal", "transport")


def _code(region: Region, program: str, items: Items | None = None) -> Region:
    bindings = {k: v for k, v in items or [] if k and isinstance(v, Color | int)}
    if len(bindings) != len(items or []):
        raise InputError("code binds distinct names to colors or integers, as in [rx:data n:4]")
    return region.code(program, **bindings)


class _Builtin(NamedTuple):
    function: Callable[..., Any]
    usage: str
    kinds: tuple[type, ...]
    optional: int = 0


_BUILTINS = {
    "tile": _Builtin(regions.tile, "", ()),
    "rect": _Builtin(regions.rect, "X Y WIDTH HEIGHT", (int, int, int, int)),
    "hstackrep": _Builtin(Region.hstackrep, "REGION COUNT [GAP]", (Region, int, int), 1),
    "vstackrep": _Builtin(Region.vstackrep, "REGION COUNT [GAP]", (Region, int, int), 1),
    "rep": _Builtin(Region.rep, "REGION COLUMNS ROWS", (Region, int, int)),
    "place": _Builtin(Region.place, "REGION DX DY", (Region, int, int)),
    "hflip": _Builtin(Region.hflip, "REGION", (Region,)),
    "color": _Builtin(Color, "[NUMBER]", (int,), 1),
    "paint": _Builtin(Region.paint, "REGION COLOR RULE", (Region, Color, WrittenRule)),
    "colorpair": _Builtin(Region.colorpair, "REGION COLOR COLOR", (Region, Color, Color)),
    "code": _Builtin(_code, "REGION PROGRAM [BINDINGS]", (Region, str, list), 1),
    "name": _Builtin(Region.name, "REGION 'LABEL", (Region, str)),
}
_COMBINERS = {"hstack": regions.hstack, "vstack": regions.vstack, "union": regions.union}


@dataclass(slots=True)
class _Scope:
    """Functions and variables are named apart: `color` and `name` make natural variables."""

    variables: dict[str, Value]
    functions: dict[str, syntax.Define]
    outer: _Scope | None = None

    def outward(self) -> Iterator[_Scope]:
        yield self
        if self.outer:
            yield from self.outer.outward()


def load(
    path: str | Path,
    parameters: Mapping[str, int] | None = None,
    *,
    profile: str | Profile = DEFAULT_PROFILE,
    as_original: bool = False,
) -> Layout:
    """The layout of a Paint file. Raises `PaintError` if the program has errors."""
    text = read_text(Path(path), MAX_FILE_BYTES)
    return loads(text, parameters, profile=profile, as_original=as_original, name=str(path))


@contextmanager
def _room_to_run() -> Iterator[None]:
    """Recursion is Paint's only loop, so it must be able to cross a wafer. And a program makes no
    cyclic garbage, but searching its nodes for some would take a third of the time."""
    limit, collecting = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(max(limit, _MAX_CALL_DEPTH * _FRAMES_A_CALL))
    gc.disable()
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        if collecting:
            gc.enable()


@_room_to_run()
def loads(
    text: str,
    parameters: Mapping[str, int] | None = None,
    *,
    profile: str | Profile = DEFAULT_PROFILE,
    as_original: bool = False,
    name: str = "<paint>",
) -> Layout:
    """The layout of Paint text. Includes are sought beside the file `name`."""
    source = Source(name, text)
    evaluator = Evaluator(parameters or {})
    try:
        statements = syntax.parse(source)
        region = evaluator.run(statements)
        if not isinstance(region, Region):
            raise paint_error(
                "type",
                f"a program must end with a region, and this ends with {_KINDS[type(region)]}",
                statements[-1].span if statements else Span(source, 0, 0),
                "make the layout the last statement",
            )
    except PaintError as error:
        raise PaintError(*evaluator.faults.values(), *error.diagnostics) from None
    unused = [
        unused_parameter(p) for p in evaluator.parameters if p not in evaluator.parameters_read
    ]
    variables = evaluator.globals.variables
    return build(
        region,
        profile=profile,
        as_original=as_original,
        colors=evaluator.colors,
        names={name: value for name, value in variables.items() if isinstance(value, Color)},
        faults=[*evaluator.faults.values(), *unused],
    )


def unused_parameter(name: str) -> Diagnostic:
    message = f"the program never reads the parameter {name}"
    return Diagnostic("warning", "unused", message, "check its spelling, and that no let hides it")


class Evaluator:
    def __init__(self, parameters: Mapping[str, int]) -> None:
        self.parameters = {name: operator.index(value) for name, value in parameters.items()}
        self.parameters_read: set[str] = set()
        self.globals = _Scope({}, {})
        self.colors: dict[Color, Color] = {}
        self._workshop = Workshop()
        self._budget = self._workshop.budget
        self.faults = self._workshop.faults
        self._included: dict[Path, tuple[Path, tuple[syntax.Node, ...]]] = {}
        self._including: list[Path] = []
        self._call_depth = 0
        self._rehearsing = False

    def run(self, statements: tuple[syntax.Node, ...]) -> Value:
        if any(isinstance(s, syntax.Define | syntax.Include) for s in statements):
            self._rehearse(statements)
        value = self._block(statements, self.globals)
        return self._workshop.finish(value) if isinstance(value, Draft) else value

    # CPython maps and unmaps a block of its stack whenever calls cross the end of one, which can
    # triple the time of a recursion. A frame this large brings a block with room for all of it.
    run.__code__ = run.__code__.replace(co_stacksize=1 << 20)

    def _rehearse(self, statements: tuple[syntax.Node, ...]) -> None:
        """No choice depends on a region, so a run that makes none finds a runaway sooner."""
        rehearsal = Evaluator(self.parameters)
        rehearsal._rehearsing, rehearsal._included = True, self._included
        try:
            rehearsal._block(statements, rehearsal.globals)
        except PaintError as error:
            if error.diagnostics[0].code == "limit":
                raise

    def _block(self, statements: tuple[syntax.Node, ...], scope: _Scope) -> Value:
        value = None
        for statement in statements:
            value = self._evaluate(statement, scope)
            if statement is not statements[-1] and isinstance(statement, syntax.Call):
                message = "the result of this call is thrown away: a call changes no region"
                cure = f"write REGION : {statement.function}(...) to rebind the region"
                fault = Diagnostic("warning", "unused", message, cure, statement.span)
                self.faults[fault.identity] = fault
        return value

    def _evaluate(self, node: syntax.Node, scope: _Scope) -> Value:
        # A runaway program is refused only as fast as its steps go, so the common ones are inline.
        self._budget.work_left -= STEP
        if self._budget.work_left < 0:
            raise exhausted(node.span)
        if type(node) is syntax.Constant:
            return node.value
        if type(node) is syntax.Name:
            if node.name in scope.variables:
                return scope.variables[node.name]
            return self._look_up(node, scope)
        if type(node) is syntax.Arithmetic:
            return self._arithmetic(node, scope)
        if type(node) is syntax.Call:
            home: _Scope | None = scope
            while home:
                if node.function in home.functions:
                    return self._call_defined(node, scope, home)
                home = home.outer
            if node.function != "setif":
                return self._call(node, scope)
            if len(node.arguments) != 3:
                raise _wrong_count(node, "CONDITION THEN OTHERWISE", 3, 3)
            # Only the chosen branch runs, so a condition can guard a size or end a recursion.
            condition, then, otherwise = node.arguments
            return self._evaluate(then if self._typed(condition, scope, int) else otherwise, scope)
        match node:
            case syntax.List():
                return [(key, self._evaluate(item, scope)) for key, item in node.items]
            case syntax.Let():
                value = scope.variables[node.name] = self._evaluate(node.value, scope)
                if isinstance(value, Color) and not value.name:
                    value.name = node.name
                return value
            case syntax.Define():
                scope.functions[node.name] = node
                return None
            case syntax.Include():
                return self._include(node, scope)
        raise _unsupported("a per-PE parameter", node.span)

    def _look_up(self, node: syntax.Name, scope: _Scope) -> Value:
        home = scope.outer
        while home:
            if node.name in home.variables:
                return home.variables[node.name]
            home = home.outer
        if node.name in self.parameters:
            self.parameters_read.add(node.name)
            return self.parameters[node.name]
        cure = f"bind it with let, or give it as a parameter: -D {node.name}=VALUE"
        if node.name in _functions(scope):
            cure = f"to call it, write {node.name}( with no space"
        variables = [name for home in scope.outward() for name in home.variables]
        cure = _suggest(node.name, [*variables, *self.parameters]) + cure
        raise paint_error("name", f"{node.name} has no value", node.span, cure)

    def _typed(self, node: syntax.Node, scope: _Scope, kind: type, cure: str = "") -> Any:
        value = self._evaluate(node, scope)
        if type(value) is not kind and _KINDS[type(value)] != _KINDS[kind]:
            message = f"expected {_KINDS[kind]}, found {_KINDS[type(value)]}"
            raise paint_error("type", message, node.span, cure)
        return value

    def _arithmetic(self, node: syntax.Arithmetic, scope: _Scope) -> int:
        total: int = self._typed(node.first, scope, int)
        for symbol, operand in node.rest:
            value = self._typed(operand, scope, int)
            if value == 0 and "/" in symbol:
                raise paint_error("value", "this divisor is 0", operand.span)
            total = syntax.OPERATORS[symbol](total, value)
            if total.bit_length() > 64:
                raise paint_error("limit", "the result does not fit 64 bits", node.span)
        return total

    def _include(self, node: syntax.Include, scope: _Scope) -> Value:
        path = Path(node.span.source.name).parent / node.path
        if path not in self._included:
            try:
                text, resolved = read_text(path, MAX_FILE_BYTES), path.resolve()
            except ValueError as error:
                cure = "name the file from the folder of the file that includes it"
                raise paint_error("include", str(error), node.span, cure) from None
            self._budget.spend(STEP * (len(text) // 8), node.span)
            self._included[path] = resolved, syntax.parse(Source(str(path), text))
        resolved, statements = self._included[path]
        if resolved in self._including:
            raise paint_error("include", f"{node.path} includes itself", node.span)
        if len(self._including) == syntax.MAX_NESTING:
            raise paint_error("limit", f"includes nest over {syntax.MAX_NESTING} deep", node.span)
        self._budget.spend(30 * STEP, node.span)
        self._including.append(resolved)
        value = self._block(statements, scope)
        self._including.pop()
        return value

    def _call(self, node: syntax.Call, scope: _Scope) -> Value:
        name, arguments = node.function, node.arguments
        if name in _UNSUPPORTED:
            raise _unsupported(name, node.span)
        if name in _COMBINERS:
            builtin = _Builtin(_COMBINERS[name], "REGION ...", (Region,) * len(arguments))
        elif name in _BUILTINS:
            builtin = _BUILTINS[name]
        else:
            known = [*_functions(scope), "setif"]
            cure = _suggest(name, known) + "define a function before its first use"
            span = node.span.part(0, len(name))
            raise paint_error("name", f"there is no function {name}", span, cure)
        least, most = len(builtin.kinds) - builtin.optional, len(builtin.kinds)
        if not least <= len(arguments) <= most:
            raise _wrong_count(node, builtin.usage, least, most)
        cure = f"write {name}({builtin.usage})"
        values = [
            self._typed(argument, scope, kind, cure)
            for argument, kind in zip(arguments, builtin.kinds, strict=False)
        ]
        try:
            return self._apply(node, builtin.function, values)
        except InputError as error:
            raise paint_error("value", str(error), node.span) from None

    def _apply(self, node: syntax.Call, function: Callable[..., Any], values: list[Any]) -> Value:
        if function is Color:
            color = Color("", values[0] if values else None, node.span)
            return self.colors.setdefault(color, color)
        self._budget.spend(2 * STEP, node.span)
        if self._rehearsing:
            return NOTHING
        if node.function == "place":
            return self._workshop.join(values[:1], [(values[1], values[2])], node.span)
        if node.function == "union":
            return self._workshop.join(values, [(0, 0)] * len(values), node.span)
        if node.function in _COMBINERS:
            shifts = regions.stacking([value.box for value in values], node.function == "hstack")
            return self._workshop.join(values, shifts, node.span)
        if node.function == "colorpair":
            values.append(node.span)
        return self._workshop.apply(function, values, node.span)

    def _call_defined(self, node: syntax.Call, scope: _Scope, home: _Scope) -> Value:
        definition = home.functions[node.function]
        names = definition.parameters
        if len(node.arguments) != len(names):
            raise _wrong_count(node, " ".join(names), len(names), len(names))
        variables = {}
        for index, argument in enumerate(node.arguments):
            variables[names[index]] = self._evaluate(argument, scope)
        self._call_depth += 1
        try:
            if self._call_depth <= _MAX_CALL_DEPTH:
                return self._block(definition.body, _Scope(variables, {}, home))
        except RecursionError:
            pass
        finally:
            self._call_depth -= 1
        message = f"{node.function} calls itself too deeply: the limit is {_MAX_CALL_DEPTH:,} calls"
        cure = "end the recursion with setif, or repeat regions with rep"
        raise paint_error("limit", message, node.span, cure)


def _functions(scope: _Scope) -> list[str]:
    return [*(name for home in scope.outward() for name in home.functions), *_BUILTINS, *_COMBINERS]


def _wrong_count(node: syntax.Call, usage: str, least: int, most: int) -> PaintError:
    wanted = f"{least} or {most}" if least < most else str(most)
    return paint_error(
        "type",
        f"{node.function} takes {wanted} argument{'s' * (wanted != '1')}, "
        f"not {len(node.arguments)}",
        node.span,
        f"write {node.function}({usage}); after NAME : the first is already given",
    )


def _suggest(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, 1, 0.75)
    return f"did you mean {close[0]}? If not, " if close else ""


def _unsupported(what: str, span: Span) -> PaintError:
    message = f"{what} is not supported: no public source defines it"
    cure = "paint the routes, and bind each PE's parameters with code"
    return paint_error("unsupported", message, span, cure)
