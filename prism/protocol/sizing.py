"""Accumulator widths, storage, port rates, frame geometry and link traffic, worked out on paper.

A format is a `Format`, its name or a NumPy type. Rates are in Gbit/s and clocks in MHz.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from prism.errors import InputError
from prism.exact.formats import (
    DTYPES,
    KULISCH_BITS,
    NATIVE_FORMATS,
    Format,
    minimum_bits,
    result_format,
    value_bytes,
)
from prism.protocol.hardware import RESULT_VALUE_BYTES, parse_build, parse_profile
from prism.protocol.profile import SOFTWARE, Profile
from prism.protocol.tree import Node, parse_tree
from prism.wire.codes import MOST_ELEMENTS, MTU_MASKS, MTUS, Opcode
from prism.wire.context import most_children
from prism.wire.train import Cargo, Route, Train, values_per_frame

BANK_LANES = 16
ETHERNET_OVERHEAD_BYTES = 24  # a frame's preamble (8), FCS (4) and the gap after it (12)
_ANY_ROUTE = Route(b"", b"", Opcode.DATA, b"", 0, 0, 0)
_LARGEST_COUNT = 2**32 - 1


def _require(name: str, value: float, low: float = 1, high: float = _LARGEST_COUNT) -> None:
    if not low <= value <= high:
        raise InputError(f"{name} is {value}, but must be from {low:,} to {high:,}")


def _named(format: Any) -> Format:
    try:
        return result_format(format)
    except InputError:
        raise InputError(
            f"there is no format {format!r}: choose int8, fp16, bf16, fp32 or kulisch"
        ) from None


def _concrete(format: Any) -> Format:
    if (found := _named(format)) == Format.AUTO:
        raise InputError(
            "the size of auto depends on the values: size kulisch for the worst case, "
            "and the ranks' format for the best"
        )
    return found


def _native(format: Any) -> Format:
    if (found := _named(format)) not in DTYPES:
        raise InputError(f"ranks send int8, fp16, bf16 or fp32, not {found.name.lower()}")
    return found


def value_bits(format: Any, kulisch_bits: int = minimum_bits(2)) -> int:
    """The size of one value on the wire."""
    _require("the Kulisch width", kulisch_bits, KULISCH_BITS[0], KULISCH_BITS[-1])
    return 8 * value_bytes(_concrete(format), kulisch_bits)


def accumulator_bits(format: Any, terms: int = 1) -> int:
    """Emax − Emin + p + 1 + ceil(log2 terms): the width if the format had a unit of its own.

    Version 2.0 demands FP32's width whatever the format.
    """
    _require("the number of terms", terms)
    format, growth = _native(format), (terms - 1).bit_length()
    if format == Format.INT8:
        return value_bits(format) + growth
    info = ml_dtypes.finfo(DTYPES[format])  # type: ignore[no-untyped-call]
    highest, lowest, precision = info.maxexp - 1, info.minexp, info.nmant + 1
    return int(highest - lowest + precision + 1 + growth)


def state_bits(banks: int, range_contexts: int, lanes: int, width: int) -> int:
    counts = {"banks": banks, "range contexts": range_contexts, "lanes": lanes, "bits": width}
    for name, count in counts.items():
        _require(f"the number of {name}", count)
    return math.prod(counts.values())


class Work(NamedTuple):
    kulisch_deposits: int
    binary_additions: int


def work(contributors: int, elements: int) -> Work:
    """An accumulator takes in every term; a binary adder starts from the first."""
    _require("the number of contributors", contributors)
    _require("the number of elements", elements)
    return Work(contributors * elements, (contributors - 1) * elements)


class EndToEnd(NamedTuple):
    """Rates in elements a cycle."""

    input_rate: float
    output_rate: float
    rate: float
    bottleneck: str  # "input", "output" or "neither"
    output_bits_needed: float  # a cycle, to keep up with the input


@dataclass(frozen=True)
class Port:
    """A port of D bits at f MHz that takes a beat every II cycles."""

    data_bits: int = 512
    megahertz: float = 250
    interval: int = 1

    def __post_init__(self) -> None:
        _require("the port's width", self.data_bits, value_bits(Format.FP32), 1 << 20)
        _require("the clock in MHz", self.megahertz, 0.001, 1_000_000)
        _require("the initiation interval", self.interval)

    def most_elements(self, format: Any) -> int:
        """The largest A: floor(D/b)."""
        return self.data_bits // value_bits(_native(format))

    def slices(self, format: Any) -> int:
        """How many 16-lane slices one beat fills."""
        return -(-self.most_elements(format) // BANK_LANES)

    def payload_rate(self, format: Any, elements: int | None = None) -> float:
        """A·b·f/II, with the largest A unless `elements` gives one."""
        return float(self._accepted(format, elements) * self._rate_of_one(format))

    def least_elements(self, format: Any, goal: float) -> int:
        """ceil(goal·II/(b·f)). The port cannot reach the goal if that exceeds `most_elements`."""
        _require("the goal in Gbit/s", goal, 0.001, 1_000_000)
        return math.ceil(Fraction(str(goal)) / self._rate_of_one(format))

    def end_to_end(
        self,
        input: Any,
        output: Any,
        elements: int | None = None,
        kulisch_bits: int = minimum_bits(2),
    ) -> EndToEnd:
        taken = self._accepted(input, elements) / self.interval
        bits = value_bits(output, kulisch_bits)
        # A value wider than the port takes several cycles.
        given = self.data_bits // bits or 1 / math.ceil(bits / self.data_bits)
        bottleneck = "neither" if taken == given else "input" if taken < given else "output"
        return EndToEnd(taken, float(given), float(min(taken, given)), bottleneck, taken * bits)

    def _accepted(self, format: Any, elements: int | None) -> int:
        most = self.most_elements(format)
        if elements is not None:
            _require(f"the number of {_native(format).name} elements a cycle", elements, 1, most)
        return elements or most

    def _rate_of_one(self, format: Any) -> Fraction:
        # Decimal arithmetic, so that a goal which is met exactly does not round up.
        return value_bits(_native(format)) * Fraction(str(self.megahertz)) / 1000 / self.interval


class Traffic(NamedTuple):
    frames: int = 0
    bytes: int = 0  # from the destination MAC to the end of the padding, as in a capture

    @property
    def line_bytes(self) -> int:
        return self.bytes + self.frames * ETHERNET_OVERHEAD_BYTES


class Geometry(NamedTuple):
    """One full frame."""

    values: int
    frame_bytes: int
    efficiency: float  # the share of the line's time that carries values


def _train(format: Format, count: int, per_frame: int, kulisch_bits: int) -> Traffic:
    """Asks the codec, with a payload that takes no memory."""
    payload = np.broadcast_to(np.uint8(0), count * value_bytes(format, kulisch_bits))
    train = Train(_ANY_ROUTE, 0, Cargo(0, count, per_frame, True, format, payload))
    return Traffic(train.cargo.frames, train.wire_bytes) if count else Traffic()


def frame_geometry(format: Any, mtu: int = 1500, kulisch_bits: int = minimum_bits(2)) -> Geometry:
    _require("the MTU", mtu, MTUS[0], MTUS[-1])
    format, size = _concrete(format), value_bits(format, kulisch_bits) // 8
    values = values_per_frame(format, mtu, kulisch_bits)
    frame = _train(format, values, values, kulisch_bits)
    return Geometry(values, frame.bytes, values * size / frame.line_bytes)


class Link(NamedTuple):
    child: str
    parent: str
    level: int  # 1 for the root's own links
    up: Traffic  # DATA
    down: Traffic  # RESULT


def link_traffic(
    tree: Node | str,
    elements: int,
    input: Any = Format.FP32,
    output: Any = None,
    *,
    partial: Any = Format.KULISCH,
    root: int | None = None,
    mtu: int = 1500,
    kulisch_bits: int | None = None,
    profile: Profile = SOFTWARE,
) -> list[Link]:
    """DATA and RESULT on every link, with no loss: of an ALLREDUCE, or a REDUCE to rank `root`."""
    tree = tree if isinstance(tree, Node) else parse_tree(tree)
    bits = minimum_bits(len(tree.ranks)) if kulisch_bits is None else kulisch_bits
    _require("the number of elements", elements, 1, MOST_ELEMENTS)
    _check_tree(tree, root, mtu, profile)

    def stream(format: Format, is_result: bool = False) -> Traffic:
        per_frame = frame_geometry(format, mtu, bits).values
        if is_result and profile.hardware and format in DTYPES:
            per_frame = RESULT_VALUE_BYTES[mtu] // value_bytes(format, bits)
        operations, rest = divmod(elements, profile.maximum_elements)
        full, last = (_train(format, n, per_frame, bits) for n in (profile.maximum_elements, rest))
        return Traffic(*(operations * a + b for a, b in zip(full, last, strict=True)))

    from_rank, from_switch = stream(_native(input)), stream(_concrete(partial))
    result = stream(_concrete(input if output is None else output), is_result=True)

    def links_below(node: Node, level: int) -> Iterator[Link]:
        for child in node.children:
            if isinstance(child, int):
                down = result if root in (None, child) else Traffic()
                yield Link(f"rank{child}", node.name, level, from_rank, down)
            else:
                down = result if root is None or root in child.ranks else Traffic()
                yield Link(child.name, node.name, level, from_switch, down)
                yield from links_below(child, level + 1)

    return list(links_below(tree, 1))


def _check_mtu(mtu: int, profile: Profile) -> None:
    _require("the MTU", mtu, MTUS[0], MTUS[-1])
    if profile.hardware and mtu not in profile.mtus:
        raise InputError(f"{profile.name} does not take an MTU of {mtu}")


def _check_tree(tree: Node, root: int | None, mtu: int, profile: Profile) -> None:
    _check_mtu(mtu, profile)
    if root is not None and root not in tree.ranks:
        raise InputError(f"the tree has no rank {root}")
    for node, parent in tree.walk():
        if parent and profile.hardware:
            raise InputError(f"{profile.name} is a single switch, and cannot be part of a tree")
        most = min(profile.maximum_children, most_children(mtu, parent is not None))
        if len(node.children) > most:
            raise InputError(
                f"{node.name} has {len(node.children)} children, "
                f"but a {profile.name} switch takes {most} at MTU {mtu}"
            )


@dataclass(frozen=True)
class Design:
    """The settings of `prism size`. Those left as None follow from the tree or the profile."""

    profile: str = SOFTWARE.name
    tree: str | None = None
    terms: int | None = None
    contributors: int | None = None
    elements: int = 4096
    input: Any = Format.FP32
    output: Any = None
    partial: Any = Format.KULISCH
    root: int | None = None
    mtu: int = 1500
    kulisch_bits: int | None = None
    banks: int | None = None
    range_contexts: int = 1
    lanes: int = BANK_LANES
    port: Port = Port()
    elements_per_cycle: int | None = None
    goal: float = 100
    line_rate: float = 100


def _first(*choices: int | None) -> int:
    return next(choice for choice in choices if choice is not None)


def _counts(design: Design, profile: Profile, tree: Node | None) -> tuple[int, int]:
    """T and C."""
    most = profile.maximum_children if profile.hardware else _LARGEST_COUNT
    ranks, children = (len(tree.ranks), len(tree.children)) if tree else (None, None)
    usual = profile.maximum_terms if profile.hardware else 2
    terms = _first(design.terms, ranks, design.contributors, usual)
    contributors = _first(design.contributors, children, min(terms, most))
    _require(f"the number of terms on {profile.name}", terms, ranks or 1, profile.maximum_terms)
    _require("the number of contributors", contributors, 1, min(terms, most))
    return terms, contributors


def size(design: Design) -> dict[str, Any]:
    """Every figure for one design, as `prism size --json` prints it."""
    profile, port = parse_profile(design.profile), design.port
    build = parse_build(design.profile if profile.hardware else "fpga")
    tree = parse_tree(design.tree) if design.tree is not None else None
    _check_mtu(design.mtu, profile)
    if tree:
        _check_tree(tree, design.root, design.mtu, profile)
    elif design.root is not None:
        raise InputError("a rank to reduce to needs a tree")
    terms, contributors = _counts(design, profile, tree)
    bits = _first(design.kulisch_bits, minimum_bits(terms))
    subject = f"the Kulisch width for {terms} terms on {profile.name}"
    _require(subject, bits, minimum_bits(terms), profile.maximum_kulisch_bits)
    _require("the line rate in Gbit/s", design.line_rate, 0.001, 1_000_000)
    input = _native(design.input)
    output = input if design.output is None else _concrete(design.output)
    state = {
        "banks": _first(design.banks, build.EXACT_BANKS),
        "range_contexts": design.range_contexts,
        "lanes": design.lanes,
        "width": build.KULISCH_W if profile.hardware else bits,
    }
    ends = port.end_to_end(input, output, design.elements_per_cycle, bits)
    settings = {"partial": design.partial, "root": design.root, "kulisch_bits": bits}
    settings |= {"mtu": design.mtu, "profile": profile}
    links = link_traffic(tree, design.elements, input, output, **settings) if tree else []
    return {
        "profile": profile.name,
        "terms": terms,
        "kulisch_bits": bits,
        "widths": {
            format.name: {
                "base_bits": accumulator_bits(format),
                "own_bits": accumulator_bits(format, terms),
                "protocol_bits": minimum_bits(terms),
            }
            for format in NATIVE_FORMATS
        },
        "state": state | {"bits": state_bits(**state)},
        "port": asdict(port) | {"goal_gbps": design.goal, "formats": _port_rows(design)},
        "work": {"contributors": contributors, "elements": design.elements}
        | work(contributors, design.elements)._asdict(),
        "end_to_end": {"input": input.name, "output": output.name} | ends._asdict(),
        "line_rate_gbps": design.line_rate,
        "frames": list(_frame_rows(design, profile, bits)),
        "links": [
            link._asdict() | {"up": link.up._asdict(), "down": link.down._asdict()}
            for link in links
        ],
    }


def _port_rows(design: Design) -> dict[str, dict[str, Any]]:
    port, rows = design.port, {}
    for format in NATIVE_FORMATS:
        most, least = port.most_elements(format), port.least_elements(format, design.goal)
        elements = min(most, design.elements_per_cycle or most)
        rows[format.name] = {
            "most_elements": most,
            "slices": port.slices(format),
            "elements": elements,
            "payload_gbps": port.payload_rate(format, elements),
            "least_elements": least,
            "can_reach_goal": least <= most,
        }
    return rows


def _frame_rows(design: Design, profile: Profile, bits: int) -> Iterator[dict[str, Any]]:
    for mtu in sorted({design.mtu, *(mtu for mtu in profile.mtus if mtu in MTU_MASKS)}):
        for format in (*NATIVE_FORMATS, Format.KULISCH):
            geometry = frame_geometry(format, mtu, bits)
            goodput = {"goodput_gbps": geometry.efficiency * design.line_rate}
            yield {"format": format.name, "mtu": mtu} | geometry._asdict() | goodput
