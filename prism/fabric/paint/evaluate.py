"""Runs a Paint program's statements. The value of the last is the layout."""

import difflib
import operator
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from prism.errors import InputError
from prism.fabric.diagnostics import Diagnostic, PaintError, Source, Span, paint_error
from prism.fabric.machine import DEFAULT_PROFILE, Profile
from prism.fabric.paint import regions, syntax
from prism.fabric.paint.build import build
from prism.fabric.paint.colors import Color
from prism.fabric.paint.layout import Layout
from prism.fabric.paint.regions import Region
from prism.fabric.paint.rules import WrittenRule
from prism.files import read_text

MAX_FILE_BYTES = 8 << 20
# Work is counted in PEs written. A step of the program counts as many PEs as take as long.
_STEP = 1000
_MAX_WORK = 2_000_000 * _STEP
# These rebuild each rectangle, rule and fault of a region, where other functions copy a reference.
_WORK_A_PART = {"place": _STEP // 2, "hflip": _STEP}
_WORK_A_REFERENCE = 2
_MAX_CALL_DEPTH = 2000
# Python's frames for one call in Paint, with room for the expressions around it.
_FRAMES_A_CALL = 50

Items = list[tuple[str | None, "Value"]]
Value = int | str | Color | Region | WrittenRule | Items | None

_KINDS: dict[type, str] = {
    int: "an integer",
    str: "a string or a symbol",
    Color: "a color",
    Region: "a region",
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
    function: Callable[..., Value]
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


@dataclass(frozen=True)
class _Scope:
    """Functions and variables are named apart: `color` and `name` make natural variables."""

    variables: ChainMap[str, Value]
    functions: ChainMap[str, tuple[syntax.Define, "_Scope"]]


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
        self.globals = _Scope(ChainMap(), ChainMap())
        self.colors: dict[Color, Color] = {}
        self.faults: dict[object, Diagnostic] = {}
        self._including: list[Path] = []
        self._work = 0
        self._call_depth = 0

    def run(self, statements: tuple[syntax.Node, ...]) -> Value:
        # Recursion is Paint's only loop, so it must be able to cross a wafer.
        usual = sys.getrecursionlimit()
        sys.setrecursionlimit(max(usual, _MAX_CALL_DEPTH * _FRAMES_A_CALL))
        try:
            return self._block(statements, self.globals)
        finally:
            sys.setrecursionlimit(usual)

    def _block(self, statements: tuple[syntax.Node, ...], scope: _Scope) -> Value:
        value = None
        for statement in statements:
            value = self._evaluate(statement, scope)
            if isinstance(statement, syntax.Call) and statement is not statements[-1]:
                message = "the result of this call is thrown away: a call changes no region"
                cure = f"write REGION : {statement.function}(...) to rebind the region"
                fault = Diagnostic("warning", "unused", message, cure, statement.span)
                self.faults[fault.identity] = fault
        return value

    def _spend(self, work: int, span: Span) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            message = "the program takes more than 2 million steps, or writes 2 billion PEs"
            cure = "repeat regions with rep, and give many regions to one union or stack"
            raise paint_error("limit", message, span, cure)

    def _evaluate(self, node: syntax.Node, scope: _Scope) -> Value:
        self._spend(_STEP, node.span)
        match node:
            case syntax.Constant():
                return node.value
            case syntax.Name():
                return self._look_up(node, scope)
            case syntax.Call():
                return self._call(node, scope)
            case syntax.Arithmetic():
                return self._arithmetic(node, scope)
            case syntax.List():
                return [(key, self._evaluate(item, scope)) for key, item in node.items]
            case syntax.Let():
                value = scope.variables[node.name] = self._evaluate(node.value, scope)
                if isinstance(value, Color) and not value.name:
                    value.name = node.name
                return value
            case syntax.Define():
                scope.functions[node.name] = node, scope
                return None
            case syntax.Include():
                return self._include(node, scope)
        raise _unsupported("a per-PE parameter", node.span)

    def _look_up(self, node: syntax.Name, scope: _Scope) -> Value:
        if node.name in scope.variables:
            return scope.variables[node.name]
        if node.name in self.parameters:
            self.parameters_read.add(node.name)
            return self.parameters[node.name]
        cure = f"bind it with let, or give it as a parameter: -D {node.name}=VALUE"
        if node.name in (*_BUILTINS, *_COMBINERS, *scope.functions):
            cure = f"to call it, write {node.name}( with no space"
        cure = _suggest(node.name, [*scope.variables, *self.parameters]) + cure
        raise paint_error("name", f"{node.name} has no value", node.span, cure)

    def _typed(self, node: syntax.Node, scope: _Scope, kind: type, cure: str = "") -> Any:
        value = self._evaluate(node, scope)
        if not isinstance(value, kind):
            message = f"expected {_KINDS[kind]}, found {_KINDS[type(value)]}"
            raise paint_error("type", message, node.span, cure)
        return value

    def _arithmetic(self, node: syntax.Arithmetic, scope: _Scope) -> int:
        total: int = self._typed(node.first, scope, int)
        for symbol, operand in node.rest:
            value = self._typed(operand, scope, int)
            if "/" in symbol and value == 0:
                raise paint_error("value", "this divisor is 0", operand.span)
            total = syntax.OPERATORS[symbol](total, value)
            if total.bit_length() > 64:
                raise paint_error("limit", "the result does not fit 64 bits", node.span)
        return total

    def _include(self, node: syntax.Include, scope: _Scope) -> Value:
        path = Path(node.span.source.name).parent / node.path
        try:
            text, resolved = read_text(path, MAX_FILE_BYTES), path.resolve()
        except ValueError as error:
            cure = "name the file from the folder of the file that includes it"
            raise paint_error("include", str(error), node.span, cure) from None
        if resolved in self._including:
            raise paint_error("include", f"{node.path} includes itself", node.span)
        if len(self._including) == syntax.MAX_NESTING:
            raise paint_error("limit", f"includes nest over {syntax.MAX_NESTING} deep", node.span)
        self._spend(_STEP * (len(text) // 8 + 30), node.span)
        self._including.append(resolved)
        value = self._block(syntax.parse(Source(str(path), text)), scope)
        self._including.pop()
        return value

    def _call(self, node: syntax.Call, scope: _Scope) -> Value:
        name, arguments = node.function, node.arguments
        if name in scope.functions:
            return self._call_defined(node, scope)
        if name == "setif":
            _check_count(node, "CONDITION THEN OTHERWISE", 3, 3)
            # Only the chosen branch runs, so a condition can guard a size or end a recursion.
            return self._evaluate(
                arguments[1 if self._typed(arguments[0], scope, int) else 2], scope
            )
        if name in _UNSUPPORTED:
            raise _unsupported(name, node.span)
        if name in _COMBINERS:
            builtin = _Builtin(_COMBINERS[name], "REGION ...", (Region,) * len(arguments))
        elif name in _BUILTINS:
            builtin = _BUILTINS[name]
        else:
            known = [*scope.functions, *_BUILTINS, *_COMBINERS, "setif"]
            cure = _suggest(name, known) + "define a function before its first use"
            span = node.span.part(0, len(name))
            raise paint_error("name", f"there is no function {name}", span, cure)
        _check_count(node, builtin.usage, len(builtin.kinds) - builtin.optional, len(builtin.kinds))
        values = [
            self._typed(argument, scope, kind, f"write {name}({builtin.usage})")
            for argument, kind in zip(arguments, builtin.kinds, strict=False)
        ]
        try:
            return self._apply(node, builtin.function, values)
        except InputError as error:
            raise paint_error("value", str(error), node.span) from None

    def _apply(self, node: syntax.Call, function: Callable[..., Value], values: list[Any]) -> Value:
        if function is Color:
            color = Color("", values[0] if values else None, node.span)
            return self.colors.setdefault(color, color)
        result = function(*values, *([node.span] if node.function == "colorpair" else []))
        assert isinstance(result, Region)
        operands = [value for value in values if isinstance(value, Region)]
        self._spend(_work_of(node.function, operands, result), node.span)
        # A result's faults begin with those of its first operand, which are here already.
        known = len(operands[0].faults) if operands else 0
        for identity, fault in islice(result.faults.items(), known, None):
            self.faults.setdefault(identity, fault)
        return result

    def _call_defined(self, node: syntax.Call, scope: _Scope) -> Value:
        definition, home = scope.functions[node.function]
        names = definition.parameters
        _check_count(node, " ".join(names), len(names), len(names))
        values = [self._evaluate(argument, scope) for argument in node.arguments]
        variables = home.variables.new_child(dict(zip(names, values, strict=True)))
        self._call_depth += 1
        try:
            if self._call_depth <= _MAX_CALL_DEPTH:
                return self._block(definition.body, _Scope(variables, home.functions.new_child()))
        except RecursionError:
            pass
        finally:
            self._call_depth -= 1
        message = f"{node.function} calls itself too deeply: the limit is {_MAX_CALL_DEPTH:,} calls"
        cure = "end the recursion with setif, or repeat regions with rep"
        raise paint_error("limit", message, node.span, cure)


def _work_of(function: str, operands: list[Region], result: Region) -> int:
    """About what it took to make the result."""
    kept = [layer for region in operands for layer in region.layers.values()]
    made = set(result.layers.values()).difference(kept)
    # Moving a region, or painting all of it alike, shares its arrays.
    shares = function in _WORK_A_PART or (
        function == "paint" and all(layer.ids is result.layers[None].ids for layer in made)
    )
    written = 0 if shares else sum(layer.ids.size for layer in made)
    parts = len(result.members) + len(result.faults) + sum(len(layer.palette) for layer in made)
    work = written + parts * _WORK_A_PART.get(function, _WORK_A_REFERENCE)
    return work + _STEP * (len(made) + 2) + _STEP // 50 * len(kept)


def _check_count(node: syntax.Call, usage: str, least: int, most: int) -> None:
    if not least <= len(node.arguments) <= most:
        wanted = f"{least} or {most}" if least < most else str(most)
        raise paint_error(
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
