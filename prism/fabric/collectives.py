"""Reduce, broadcast and allreduce, as generated Paint programs with the code for their cores.

The root is the PE at (0, 0). A mesh of several rows reduces each row and then the first column,
or follows one chain that snakes through every PE.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prism.errors import InputError
from prism.fabric.emulator.cores import Adder, add_words
from prism.fabric.emulator.events import Event
from prism.fabric.emulator.mesh import Mesh
from prism.fabric.emulator.operations import Program, Receive, Send
from prism.fabric.emulator.results import Run
from prism.fabric.machine import DEFAULT_PROFILE, OPPOSITE, PE, STEP, Profile, find_profile
from prism.fabric.paint.build import build
from prism.fabric.paint.colors import Color
from prism.fabric.paint.layout import Layout
from prism.fabric.paint.regions import Region, rect, tile, union
from prism.fabric.trees import MAX_ROW, TREES, Tree, depths, lower_bound, make_tree
from prism.fabric.wavelets import ADVANCE, Words, pack

ALGORITHMS = (*TREES, "snake")
OPERATIONS = ("reduce", "broadcast", "allreduce")
MAX_WORDS = 1 << 25
MAX_SNAKE = 1 << 16

_PORT_TOWARD = {step: port for port, step in STEP.items()}


class _Role(NamedTuple):
    """A PE's part in one tree."""

    children: int
    # The children's color, and the color to the parent, which the root lacks.
    receives: str
    sends: str | None
    last_child: bool


class _Line:
    """A tree along a path of neighboring PEs. It needs two colors, used in turn by depth."""

    def __init__(self, name: str, path: Sequence[PE], tree: Tree) -> None:
        self.colors = f"{name}0", f"{name}1"
        self.path = path
        self.cost = tree.cost
        children: list[list[int]] = [[] for _ in path]
        for pe, parent in enumerate(tree.parents[1:], 1):
            children[parent].append(pe)
        self.roles = [
            _Role(
                len(children[pe]),
                self.colors[1 - depth % 2],
                self.colors[depth % 2] if pe else None,
                pe > 0 and children[tree.parents[pe]][-1] == pe,
            )
            for pe, depth in enumerate(depths(tree.parents))
        ]

    def region(self) -> Region:
        if len(self.path) == 1:
            return tile()
        colors = {name: Color(name) for name in self.colors}
        toward = [
            _PORT_TOWARD[x - next_x, y - next_y]
            for (x, y), (next_x, next_y) in zip(self.path, self.path[1:], strict=False)
        ]
        tiles: dict[object, Region] = {}
        placed = []
        for index, (pe, role) in enumerate(zip(self.path, self.roles, strict=True)):
            out, back = toward[max(index - 1, 0)], OPPOSITE[toward[min(index, len(toward) - 1)]]
            if role.sends is None:
                rules = (role.receives, f"[{back}>C]"), (self.colors[0], f"[{back}>]")
            else:
                relay = f"{back}>{out}"
                receive = f"[{back}>C ; {relay}]" if role.children else f"[{relay}]"
                rules = (role.receives, receive), (role.sends, f"[C>{out} ; {relay}]")
            if rules not in tiles:
                tiles[rules] = union(*(tile().paint(colors[name], rule) for name, rule in rules))
            placed.append(tiles[rules].place(*pe))
        return union(*placed)


class Outcome(NamedTuple):
    # The root's words after a reduce; otherwise every PE's, by row and column.
    words: NDArray[np.uint32]
    # Until the last word of the result has been read.
    cycles: int
    run: Run


@dataclass(frozen=True)
class Collective:
    """One operation on vectors of `words` wavelets, over `width` by `height` PEs."""

    width: int
    height: int = 1
    words: int = 1
    algorithm: str = "auto"
    operation: str = "reduce"
    profile: str | Profile = DEFAULT_PROFILE

    def __post_init__(self) -> None:
        find_profile(self.profile)
        for kind, value, known in (
            ("algorithm", self.algorithm, ALGORITHMS),
            ("operation", self.operation, OPERATIONS),
        ):
            if value not in known:
                raise InputError(f"there is no {kind} {value!r}: choose {', '.join(known)}")
        if not (0 < self.width <= MAX_ROW and 0 < self.height <= MAX_ROW):
            size = f"{self.width} by {self.height}"
            raise InputError(f"a collective's mesh has 1 to {MAX_ROW:,} PEs each way, not {size}")
        if not 0 < self.words * self.width * self.height <= MAX_WORDS:
            raise InputError(f"the PEs hold at least 1 word each, and at most {MAX_WORDS:,} in all")
        if self.algorithm == "snake" and self.width * self.height > MAX_SNAKE:
            raise InputError(f"a snake has at most {MAX_SNAKE:,} PEs")

    @property
    def _chip(self) -> Profile:
        return find_profile(self.profile)

    @cached_property
    def _lines(self) -> list[_Line]:
        if self.operation == "broadcast":
            return []
        row = range(self.width)
        if self.algorithm == "snake":
            paths = {"snake": [(x, y) for y in range(self.height) for x in row[:: 1 - y % 2 * 2]]}
        else:
            paths = {"row": [(x, 0) for x in row], "column": [(0, y) for y in range(self.height)]}
        algorithm = "chain" if self.algorithm == "snake" else self.algorithm
        return [
            _Line(name, path, make_tree(algorithm, len(path), self.words, self._chip))
            for name, path in paths.items()
        ]

    @property
    def _spreads(self) -> bool:
        return self.operation != "reduce" and self.width * self.height > 1

    @property
    def _broadcast_cost(self) -> int:
        distance = self._chip.hop_latency * (self.width + self.height - 2)
        return (self.words + distance + self._chip.stage_latency) * self._spreads

    @property
    def model(self) -> float:
        """The cost model's cycles."""
        return sum(line.cost for line in self._lines) + self._broadcast_cost

    @property
    def bound(self) -> float:
        """The model's lower bound for pre-order trees along each row and then the column."""
        sides = () if self.operation == "broadcast" else (self.width, self.height)
        return sum(lower_bound(n, self.words, self._chip) for n in sides) + self._broadcast_cost

    @cached_property
    def layout(self) -> Layout:
        parts = [rect(0, 0, self.width, self.height), *(line.region() for line in self._lines)]
        if len(self._lines) == 2:
            parts[1] = parts[1].vstackrep(self.height)
        if self._spreads:
            parts.append(self._broadcast_region())
        return build(union(*parts), profile=self.profile)

    def _broadcast_region(self) -> Region:
        color, width, height = Color("spread"), self.width, self.height
        right, up = "R" * (width > 1), "U" * (height > 1)
        return union(
            tile().paint(color, f"[C>{right}{up}]"),
            rect(0, 1, 1, height - 1).paint(color, f"[D>{right}UC|U]"),
            rect(1, 0, width - 1, height).paint(color, "[L>RC|R]"),
        )

    def _roles(self) -> dict[PE, list[_Role]]:
        roles: dict[PE, list[_Role]] = {
            (x, y): [] for y in range(self.height) for x in range(self.width)
        }
        for line in self._lines:
            rows = self.height if line is self._lines[0] and len(self._lines) == 2 else 1
            for row in range(rows):
                for (x, y), role in zip(line.path, line.roles, strict=True):
                    roles[x, y + row].append(role)
        return roles

    def _program(self, pe: PE, roles: list[_Role], total: Words, carry: bool) -> Program:
        for role in roles:
            relays = role.sends is not None and role.children > 0
            for _ in range(role.children - relays):
                total = yield Receive(role.receives, add=total, carry=carry)
            if role.sends is None:
                continue
            # A flip turns this PE into a relay. A last child's advance also frees its parent.
            flip = not role.last_child
            if relays:
                yield Receive(role.receives, add=total, carry=carry, forward=role.sends, flip=flip)
            else:
                yield Send(role.sends, total, flip=flip)
            if role.last_child:
                yield Send(role.sends, [ADVANCE])
        if self._spreads and pe != (0, 0):
            return (yield Receive("spread", self.words))
        if self._spreads:
            yield Send("spread", total)
        return total if pe == (0, 0) else None

    def run(
        self,
        values: ArrayLike,
        *,
        carry: bool = False,
        layout: Layout | None = None,
        trace: Callable[[Event], object] | None = None,
        adder: Adder = add_words,
    ) -> Outcome:
        """Emulates the operation on 32-bit integers: a vector for each PE, row by row.

        With `carry`, each vector is one long integer, lowest word first. `layout` replaces the
        generated routes with others that use the same color names.
        """
        vectors = np.asarray(values)
        count = self.width * self.height
        if vectors.shape not in ((count, self.words), (self.height, self.width, self.words)):
            raise InputError(f"expected {count} vectors of {self.words}, not shape {vectors.shape}")
        vectors = pack(vectors.reshape(-1)).reshape(count, self.words)
        mesh = Mesh(layout or self.layout, trace=trace, adder=adder)
        for (pe, roles), vector in zip(self._roles().items(), vectors, strict=True):
            mesh.spawn(pe, self._program(pe, roles, vector, carry))
        run = mesh.run()
        words = np.array(list(run.results.values()), np.uint32)
        shape = (self.words,) if self.operation == "reduce" else (self.height, self.width, -1)
        return Outcome(words.reshape(shape), 0 if run.last_read is None else run.last_read + 1, run)
