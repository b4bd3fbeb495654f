"""The shape of a reduction tree."""

import math
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from prism.errors import InputError

MOST_CHILDREN = 255
MOST_RANKS = 0xFFFF
MOST_LEVELS = 16


@dataclass(frozen=True)
class Node:
    """A switch. Its children are switches and rank numbers."""

    name: str
    children: tuple[Node | int, ...]

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """All the ranks below this switch."""
        below = ((child,) if isinstance(child, int) else child.ranks for child in self.children)
        return tuple(rank for ranks in below for rank in ranks)

    def walk(self, parent: Node | None = None) -> Iterator[tuple[Node, Node | None]]:
        """Each switch with its parent, parents first."""
        yield self, parent
        for child in self.children:
            if isinstance(child, Node):
                yield from child.walk(self)

    @cached_property
    def switch_of(self) -> dict[int, str]:
        """The name of each rank's own switch."""
        return {
            c: node.name for node, _ in self.walk() for c in node.children if isinstance(c, int)
        }

    def spanning(self, ranks: Container[int]) -> Node:
        """The smallest part of the tree that joins some of its ranks."""
        node = self._pruned(ranks)
        while len(node.children) == 1 and isinstance(node.children[0], Node):
            node = node.children[0]
        return node

    def _pruned(self, ranks: Container[int]) -> Node:
        children = (c._pruned(ranks) if isinstance(c, Node) else c for c in self.children)
        kept = (c for c in children if (c.children if isinstance(c, Node) else c in ranks))
        return Node(self.name, tuple(kept))


def parse_tree(text: str | int) -> Node:
    """`8` is one switch with 8 ranks; `2x4` is a root over 2 leaves of 4 ranks; and so on."""
    parts = re.split(r"\s*[xX×*]\s*", str(text).strip())
    if not all(re.fullmatch(r"[0-9]{1,9}", part) and int(part) for part in parts):
        raise InputError(f"{str(text)!r} is not a tree; write it as 8, 2x4 or 2x2x2")
    widths = list(map(int, parts))
    if max(widths) > MOST_CHILDREN or math.prod(widths) > MOST_RANKS or len(widths) > MOST_LEVELS:
        raise InputError(
            f"tree {text} is past the limit of {MOST_CHILDREN} children a switch, "
            f"{MOST_LEVELS} levels and {MOST_RANKS:,} ranks"
        )
    ranks, leaves, middles = count(), count(), count()

    def build(depth: int) -> Node:
        if depth == len(widths) - 1:
            name = f"leaf{next(leaves)}" if depth else "root"
            return Node(name, tuple(next(ranks) for _ in range(widths[depth])))
        name = f"middle{next(middles)}" if depth else "root"
        return Node(name, tuple(build(depth + 1) for _ in range(widths[depth])))

    return build(0)
