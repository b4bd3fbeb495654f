"""YAML that people type, as validated models. Every error names the file and the line.

Plain scalars are numbers only when they look like numbers to a person: `1e-3` is one, `010` is ten,
and `12:34:56:12:34:56` is text. So are `no` and `true`, until a model's field asks for a boolean.
"""

import difflib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from prism.errors import InputError, printable
from prism.files import read_text

LIMIT_BYTES = 4 << 20
_MOST_VALUES = 2_000_000  # with aliases expanded
_DEEPEST = 64
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_DIGITS = r"[0-9]{1,1300}(?:_[0-9]{1,9}){0,99}"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_PREFIXED = re.compile(r"[-+]?0(?:[xX](?:_?[0-9a-fA-F]){1,1100}|o[0-7]{1,99}|b[01]{1,99})")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?|(?:{_DIGITS})?\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_SPECIAL = re.compile(r"[-+]?\.(?:inf|nan)", re.I)
_HINTS = (
    (r"^ *\t", "indent with spaces, not tabs"),
    ("\xa0", "replace the no-break space with a plain one"),
    (r"^ *```", "remove the Markdown fence"),
)

Place = Sequence[str | int]  # keys and indices from the top of the document


class Section(BaseModel):
    """A base for models: a misspelt key is an error, and a number may stand where text is due."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and cls.model_config.get("extra") == "forbid":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in data:
                if key not in known and key not in cls.model_fields:
                    context = {"key": key, "hint": unknown_key(key, known)}
                    raise PydanticCustomError("unknown_key", "{hint}", context)
        return data


def unknown_key(key: object, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(str(key).lower(), known, 1)
    hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
    return f"unknown key; {hint}"


class _Mapping(dict[Any, Any]):
    lines: dict[Any, int]


class _List(list[Any]):
    lines: dict[Any, int]


@dataclass(frozen=True)
class Document[Model: BaseModel]:
    value: Model
    name: str
    _data: Any

    def error(self, place: Place, message: str) -> InputError:
        """An error for a fault that only the caller can see, such as a clash between two parts."""
        return _error_at(self.name, self._data, place, message)


def read_document[Model: BaseModel](
    path: Path, model: type[Model], limit_bytes: int = LIMIT_BYTES
) -> Document[Model]:
    return parse_document(read_text(path, limit_bytes), model, str(path))


def parse_document[Model: BaseModel](text: str, model: type[Model], name: str) -> Document[Model]:
    try:
        data = _Builder(name, yaml.parse(text, _LOADER)).document()
    except yaml.MarkedYAMLError as error:
        marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
        lines = text.split("\n")
        nearby = "\n".join(lines[max(0, min(marks) - 1) : max(marks) + 1])
        hint = next((f"; {hint}" for sign, hint in _HINTS if re.search(sign, nearby, re.M)), "")
        since = f" ({error.context} from line {marks[-1] + 1})" if len(set(marks)) > 1 else ""
        raise InputError(f"{name}, line {marks[0] + 1}: {error.problem}{since}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(0, text.find(chr(error.character)))) + 1
        raise InputError(f"{name}, line {line}: YAML allows no control characters") from None
    try:
        return Document(model.model_validate(data), name, data)
    except ValidationError as error:
        # Of a union's alternatives, the one that got furthest is the one that was meant.
        faults = [_describe(details) for details in error.errors(include_url=False)[:100]]
        first = _follow(data, faults[0][0])[0]
        related = [f for f in faults if _follow(data, f[0])[0][: len(first)] == first]
        place, message = max(related, key=lambda fault: len(_follow(data, fault[0])[0]))
        raise _error_at(name, data, place, message) from None


def _describe(details: ErrorDetails) -> tuple[Place, str]:
    place, kind, given = details["loc"], details["type"], details["input"]
    if kind == "unknown_key":
        return (*place, details["ctx"]["key"]), details["msg"]
    if kind == "missing":
        return place[:-1], f"{place[-1]} is missing"
    if kind == "extra_forbidden":
        return place, "unknown key"
    if kind == "value_error":
        return place, str(details["ctx"]["error"])
    message = details["msg"].replace("Input should", "should")
    if kind in ("model_type", "dict_type"):
        message = "should be keys with values, as in `key: value`"
    shown = "empty" if given is None else f"{given!r:.60}"
    return place, message if isinstance(given, dict | list) else f"{message}, not {shown}"


def _follow(data: Any, place: Place) -> tuple[list[str | int], int]:
    """The steps of a place that are in the document, and the line that they lead to."""
    steps, line = [], min(getattr(data, "lines", {}).values(), default=1)
    for step in place:
        if step in getattr(data, "lines", ()):
            line, data = data.lines[step], data[step]
            steps.append(step)
    return steps, line


def _error_at(name: str, data: Any, place: Place, message: str) -> InputError:
    steps, line = _follow(data, place)
    path = "".join(f"[{s}]" if isinstance(s, int) else f".{s!s:.60}" for s in steps).lstrip(".")
    text = f"{path}: {message}" if path else message
    return InputError(f"{name}, line {line}: {printable(text)}")


def _scalar(text: str) -> Any:
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if _INTEGER.fullmatch(text):
        return -0.0 if text == "-0" else int(text)
    if _PREFIXED.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return float(text.replace(".", "")) if _SPECIAL.fullmatch(text) else text


class _Builder:
    """Builds lists and mappings that know their lines, from the parser's events."""

    def __init__(self, name: str, events: Iterator[Any]) -> None:
        self._name, self._events = name, events
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, 0)
                if value is not None and found is not None:
                    raise self._error(event, "a second document starts here; keep one to a file")
                found = found if value is None else value
        if found is None:
            raise InputError(f"{self._name} is empty")
        return found

    def _error(self, event: Any, message: str) -> InputError:
        return InputError(f"{self._name}, line {event.start_mark.line + 1}: {message}")

    def _value(self, event: Any, depth: int) -> Any:
        before = self._values
        self._values += 1
        if depth > _DEEPEST or before > _MOST_VALUES:
            raise self._error(
                event, f"the limits are {_DEEPEST} levels and {_MOST_VALUES:,} values"
            )
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"no complete anchor {event.anchor!r} comes before this")
            value, size = self._anchors[event.anchor]
            self._values += size
            if self._values > _MOST_VALUES:
                raise self._error(event, f"aliases expand to more than {_MOST_VALUES:,} values")
            return value
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise self._error(event, f"tags such as {event.tag!r} are not supported")
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else _scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = _List()
            value.lines = {}
            for item in self._children():
                value.lines[len(value)] = item.start_mark.line + 1
                value.append(self._value(item, depth + 1))
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> _Mapping:
        mapping = _Mapping()
        mapping.lines = {}
        lines = mapping.lines
        for event in self._children():
            key = self._value(event, depth)
            if isinstance(key, list | dict):
                raise self._error(event, "a key must be a name or a number")
            if key in mapping:
                raise self._error(event, f"{key!r:.60} was already given on line {lines[key]}")
            lines[key] = event.start_mark.line + 1
            mapping[key] = self._value(next(self._events), depth)
        merged = mapping.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, _Mapping):
                raise InputError(f"{self._name}, line {lines['<<']}: only mappings can be merged")
            for key in [key for key in other if key not in mapping]:
                mapping[key], lines[key] = other[key], other.lines[key]
        lines.pop("<<", None)
        return mapping
