"""Packet ID tables, one for each split and merge, and `packet_ids_c.h`.

An ID is not a branch index: the compiler assigns IDs while routing, and they can change between
builds. A table lists the ID of each branch, under the name of the PLIO that the router meets.
"""

import random
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from prism.aie.errors import GraphError, PacketError
from prism.aie.graph import Graph, Plio, Router
from prism.aie.header import ID_MASK
from prism.errors import InputError
from prism.files import read_text, replacing

Tables = Mapping[str, Sequence[int]]

_COMMENT = re.compile(r"/\*.*?(?:\*/|\Z)|//[^\n]*", re.S)
_DEFINE = re.compile(r"#\s*define\s+(\w+)_(\d{1,9})\s+(.+)", re.A)
_NUMBER = re.compile(r"\(?\s*(0|[1-9]\d?|0x[0-9a-f]{1,8})u?\s*\)?", re.A | re.I)


def table_name(router: Router) -> str:
    peers = [port.node for port in router.trunk.peers]
    plios = [node for node in peers if isinstance(node, Plio)]
    return plios[0].name if plios else router.name.replace(".", "_")


def assign_ids(graph: Graph, tables: Tables, seed: int | None) -> dict[Router, tuple[int, ...]]:
    """The IDs of every router: its own, else permuted from `seed`, else as in `tables`."""
    generator = random.Random(seed)
    assigned: dict[Router, tuple[int, ...]] = {}
    # Merges first: a split behind a merge shares its IDs, so that input k reaches output k.
    for router in sorted(graph.all(Router), key=lambda router: router.splits):
        name, width = table_name(router), len(router.branches)
        partner = router.trunk.peers[0].node
        paired = isinstance(partner, Router) and partner.trunk is router.trunk.peers[0]
        ids: Sequence[int] | None = router.ids
        if isinstance(partner, Router) and paired:
            ids = ids or assigned.get(partner) or partner.ids
            if tuple(ids or ()) != assigned.get(partner, tuple(ids or ())):
                raise GraphError(f"{partner} feeds {router}; give both the same packet IDs")
        if ids is None and seed is not None:
            ids = generator.sample(range(width), width)
        if ids is None:
            ids = tables[name] if len(tables.get(name, ())) == width else range(width)
        if len(set(ids)) != width or not all(id_ in range(ID_MASK + 1) for id_ in ids):
            raise GraphError(f"{name} has the packet IDs {list(ids)}; choose distinct IDs, 0 to 31")
        assigned[router] = tuple(map(int, ids))
    return assigned


def check_table(name: str, supplied: Tables, actual: Tables) -> None:
    if name not in actual:
        raise PacketError(
            f"the graph has no split or merge at {name}; "
            f"its packet ID tables are: {', '.join(actual) or 'none'}"
        )
    if list(supplied.get(name, ())) != list(actual[name]):
        has = (
            f"gives {name} the IDs {list(supplied[name])}" if name in supplied else f"lacks {name}"
        )
        raise PacketError(
            f"packet ID mismatch: the table {has}, but the graph routes {list(actual[name])}, "
            "so data would reach the wrong kernel; write packet_ids_c.h again from this graph"
        )


def read_packet_ids(path: str | Path) -> dict[str, tuple[int, ...]]:
    """The tables in a `packet_ids_c.h`."""
    text = read_text(Path(path), 1 << 22)
    text = _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text)
    found: dict[str, dict[int, int]] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        define = _DEFINE.fullmatch(line)
        if not define:
            if line and not line.startswith("#"):
                raise InputError(f"{path}, line {number}: expected `#define <PLIO>_<branch> <ID>`")
            continue
        value = _NUMBER.fullmatch(define[3])
        if not value or (id_ := int(value[1], 0)) > ID_MASK:
            raise InputError(f"{path}, line {number}: {define[3][:40]!r} is no packet ID, 0 to 31")
        if found.setdefault(define[1], {}).setdefault(int(define[2]), id_) != id_:
            raise InputError(f"{path}, line {number}: {define[1]}_{define[2]} is defined twice")
    if not found:
        raise InputError(f"{path} has no line of the form `#define <PLIO>_<branch> <ID>`")
    for name, table in found.items():
        if missing := set(range(len(table))) - set(table):
            raise InputError(f"{path} does not define {name}_{min(missing)}")
        if len(set(table.values())) < len(table):
            raise InputError(f"{path} gives two branches of {name} the same ID")
    return {name: tuple(table[n] for n in range(len(table))) for name, table in found.items()}


def format_packet_ids(tables: Tables) -> str:
    return "".join(
        f"#define {name}_{branch} {id_}\n"
        for name, ids in tables.items()
        for branch, id_ in enumerate(ids)
    )


def write_packet_ids(path: str | Path, tables: Tables) -> None:
    with replacing(Path(path)) as scratch:
        scratch.write_text(format_packet_ids(tables))
