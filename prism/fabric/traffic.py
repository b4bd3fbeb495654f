"""The sends file: what each PE sends, in YAML."""

import operator
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictInt, StrictStr, model_validator

from prism.documents import Section, read_document
from prism.errors import InputError
from prism.fabric.diagnostics import PaintError, Source
from prism.fabric.emulator.mesh import MAX_CYCLES, Mesh
from prism.fabric.machine import PE
from prism.fabric.paint import syntax
from prism.fabric.paint.regions import Label
from prism.fabric.wavelets import BITS, CONTROL, Control, Ints, pack_one, unpack

MAX_WORDS = 1 << 24
# A send costs about as much as this many words.
_WORDS_A_SEND = 8
_MAX_FORMULA = 200

Numbers = int | NDArray[Any]
Scalar = StrictInt | StrictStr
Coordinates = Annotated[list[Scalar], Field(min_length=2, max_length=2)]


class _Send(Section):
    pe: Coordinates | StrictStr
    color: Scalar
    words: list[Scalar] = Field(default_factory=list)
    repeat: Annotated[StrictInt, Field(ge=1, le=MAX_WORDS)] = 1
    flip: bool = False
    cycle: Annotated[StrictInt, Field(ge=0, le=MAX_CYCLES)] = 0
    resume: bool = False
    rule: StrictStr | None = None

    @model_validator(mode="after")
    def _does_something(self) -> _Send:
        if self.rule is not None and not self.resume:
            raise ValueError("a rule takes effect on leaving teardown; add `resume: true`")
        if not self.words and (self.flip or not self.resume):
            raise ValueError("there are no words to send")
        return self


class _Traffic(Section):
    ports: list[Coordinates] = Field(default_factory=list)
    sends: list[_Send]


def feed(mesh: Mesh, path: str | Path, parameters: Mapping[str, int] | None = None) -> set[str]:
    """Attaches the file's I/O ports to the mesh, and gives the cores its sends.

    Returns the names of the parameters that the file reads.
    """
    document = read_document(Path(path), _Traffic)
    reader = _Reader(mesh, parameters or {})
    try:
        for index, port in enumerate(document.value.ports):
            reader.place = ("ports", index)
            for place in reader.pes(port):
                mesh.attach(place)
        for index, send in enumerate(document.value.sends):
            reader.send(("sends", index), send)
    except InputError as error:
        raise document.error(reader.place, str(error)) from None
    except PaintError as error:
        raise document.error(reader.place, error.diagnostics[0].message) from None
    return reader.parameters_read


class _Reader:
    def __init__(self, mesh: Mesh, parameters: Mapping[str, int]) -> None:
        self.mesh = mesh
        self.parameters = {name: operator.index(value) for name, value in parameters.items()}
        self.parameters_read: set[str] = set()
        # The part of the file that is being read, for errors.
        self.place: tuple[str | int, ...] = ()
        self.total = 0

    def send(self, place: tuple[str | int, ...], send: _Send) -> None:
        self.place = (*place, "color")
        color = self.mesh.layout.number(send.color)
        self.place = (*place, "pe")
        pes = self.pes(send.pe)
        self.total += len(pes) * (len(send.words) * send.repeat + _WORDS_A_SEND)
        if self.total > MAX_WORDS:
            raise InputError(f"the file sends more than the limit of about {MAX_WORDS:,} words")
        xs, ys = np.array(pes).T[:, :, None]
        variables = {"x": xs, "y": ys, "i": np.arange(send.repeat if send.words else 0)}
        words = np.empty((len(pes), send.repeat, len(send.words)), np.int64)
        for index, word in enumerate(send.words):
            self.place = (*place, "words", index)
            words[:, :, index] = self.packed(word, variables)
        has_controls = words.max(initial=0) > BITS
        self.place = place
        for pe, row in zip(pes, words.reshape(len(pes), -1), strict=True):
            if send.resume:
                self.mesh.resume(pe, color, send.rule, cycle=send.cycle)
            if row.size:
                values = unpack(row) if has_controls else row.astype(np.uint32)
                self.mesh.send(pe, color, values, flip=send.flip, cycle=send.cycle)

    def pes(self, choice: str | list[int | str]) -> list[PE]:
        box = self.mesh.layout.box
        if isinstance(choice, str) and choice != "all":
            if Label(choice) not in self.mesh.layout.marks and not re.fullmatch(r"[\w.-]+", choice):
                raise InputError("write [x, y], all, or the name of a region")
            return self.mesh.layout.labelled(choice)
        x, y = ["all", "all"] if isinstance(choice, str) else choice
        xs, ys = self.axis(x, box.x, box.width), self.axis(y, box.y, box.height)
        return [(x, y) for y in ys for x in xs]

    def axis(self, choice: int | str, low: int, size: int) -> range:
        if choice == "all":
            return range(low, low + size)
        ends = [int(self.value(end, {})) for end in str(choice).split("..", 1)]
        if ends[0] > ends[-1]:
            raise InputError(f"the range {ends[0]}..{ends[-1]} is empty; put the lower end first")
        if ends[0] < low - 1 or ends[-1] > low + size:
            raise InputError(f"{choice} is outside the mesh, which is {self.mesh.layout.extent}")
        return range(ends[0], ends[-1] + 1)

    def packed(self, word: int | str, variables: Mapping[str, Numbers]) -> Ints | int:
        if isinstance(word, int):
            return pack_one(word)
        if control := re.fullmatch(r"<([^<>]+)>", word):
            text = control[1].strip()
            is_word = re.fullmatch(r"0[xX][0-9a-fA-F]+", text)
            return (Control(int(text, 16)) if is_word else Control.of(*text.split())).word | CONTROL
        values = np.asarray(self.value(word, variables))
        pack_one(int(values.min())), pack_one(int(values.max()))
        return values.astype(np.int64) & BITS

    def value(self, formula: str, variables: Mapping[str, Numbers]) -> Any:
        """A Paint expression of integers, for all PEs and repeats at once."""

        def evaluate(node: syntax.Node) -> Any:
            if isinstance(node, syntax.Constant) and isinstance(node.value, int):
                return node.value
            if isinstance(node, syntax.Name):
                return self.look_up(node.name, variables)
            if not isinstance(node, syntax.Arithmetic):
                raise InputError(f"{formula!r} is not integer arithmetic")
            total = evaluate(node.first)
            for symbol, operand in node.rest:
                value = evaluate(operand)
                if "/" in symbol and not np.all(value):
                    raise InputError(f"{formula!r} divides by zero")
                total = _apply(symbol, total, value)
            return total

        if re.fullmatch("[0-9]{1,9}", formula):
            return int(formula)
        if len(formula) > _MAX_FORMULA:
            raise InputError(f"a formula has at most {_MAX_FORMULA} characters")
        statements = syntax.parse(Source("<formula>", formula))
        if len(statements) != 1:
            raise InputError(f"{formula!r} is not one value; separate values with commas")
        return evaluate(statements[0])

    def look_up(self, name: str, variables: Mapping[str, Numbers]) -> Numbers:
        if name in variables:
            return variables[name]
        if name not in self.parameters:
            known = ", ".join({**self.parameters, **variables}) or "none"
            raise InputError(
                f"{name} has no value (the names here are: {known}); a parameter "
                "comes from -D, and a control wavelet is written like <advance>"
            )
        self.parameters_read.add(name)
        return self.parameters[name]


def _apply(symbol: str, left: Any, right: Any) -> Any:
    """Exact arithmetic. Arrays hold Python's integers only if a result could pass 64 bits."""
    if (_magnitude(left) + 1) * (_magnitude(right) + 1) >> 63:
        left, right = np.asarray(left, object), np.asarray(right, object)
    return syntax.OPERATORS[symbol](left, right)


def _magnitude(values: Numbers) -> int:
    return abs(values) if isinstance(values, int) else int(np.abs(values).max())
