"""The cases. Each module is one group, and fills its `CASES`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Literal

from prism.capture.conform.bench import Bench

GROUPS = ("validity", "state", "admission", "window", "result", "tuple", "number", "tree")
Kind = Literal["software", "hardware", "both"]


@dataclass(frozen=True)
class Case:
    name: str  # GROUP.WORDS
    section: str  # of the specification
    kind: Kind  # the profiles that it applies to
    run: Callable[[Bench], None]


class Group(list[Case]):
    def __init__(self, name: str, section: str) -> None:
        self._name, self._section = name, section

    def add(
        self,
        name: str,
        run: Callable[..., None],
        *arguments: Any,
        kind: Kind = "both",
        section: str | None = None,
    ) -> None:
        """`run` gets the arguments, and then the bench."""
        name = f"{self._name}.{name.replace('_', '-')}"
        self.append(Case(name, section or self._section, kind, partial(run, *arguments)))

    def case[F: Callable[..., None]](
        self, kind: Kind = "both", section: str | None = None
    ) -> Callable[[F], F]:
        """Adds a function as the case of that name."""

        def register(run: F) -> F:
            self.add(run.__name__, run, kind=kind, section=section)
            return run

        return register


def cases_for(hardware: bool) -> list[Case]:
    kinds = ("both", "hardware" if hardware else "software")
    groups = [import_module(f"{__name__}.{group}").CASES for group in GROUPS]
    return [case for group in groups for case in group if case.kind in kinds]
