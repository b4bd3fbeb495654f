"""Rounding traps and special values. Lanes also go in negated, and with their terms reversed."""

from collections.abc import Sequence
from math import inf, nan
from typing import Any

from prism.capture.conform.bench import Bench, check
from prism.capture.conform.cases import Group
from prism.capture.conform.operation import Operation, Shape, Term
from prism.exact.formats import Accumulator, Format
from prism.wire.codes import Command, ControlStatus

CASES = Group("number", "5.2")
INT8, FP16, BF16, FP32 = Format.INT8, Format.FP16, Format.BF16, Format.FP32
KULISCH, AUTO = Format.KULISCH, Format.AUTO
Lanes = Sequence[Sequence[Term]]
# The significand's width, and the exponents of the smallest and the largest normal number.
_FLOATS = {FP16: (11, -14, 15), BF16: (8, -126, 127), FP32: (24, -126, 127)}
_ODD_NANS = {FP16: ("017c", "ffff"), BF16: ("817f", "ffff"), FP32: ("0100807f", "ffffffff")}
_TINY, _HUGE = 2.0**-149, (2 - 2.0**-23) * 2.0**127


def _sum(lanes: Lanes, shape: Shape, bench: Bench) -> None:
    Operation(bench, lanes, shape).run()


def _add(name: str, format: Format, output: Format, lanes: Lanes, **changes: Any) -> None:
    every = list(lanes)
    if INT8 not in (format, output):
        every += [[term if isinstance(term, bytes) else -term for term in lane] for lane in lanes]
    every += [lane[::-1] for lane in every]
    CASES.add(name, _sum, every, Shape((format,) * len(lanes[0]), output, **changes))


for _format, (_p, _low, _high) in _FLOATS.items():
    _name = _format.name.lower()
    _half, _least = 2.0**-_p, 2.0 ** (_low - _p + 1)  # half a unit in the last place of 1
    _normal, _most = 2.0**_low, (2 - 2 * _half) * 2.0**_high
    _over = _half * 2.0**_high
    _signalling, _full = map(bytes.fromhex, _ODD_NANS[_format])
    _own: dict[str, Lanes] = {
        "ties-to-even": [[1, _half], [1 + 2 * _half, _half], [2 - 2 * _half, _half]],
        "just-off-a-tie": [[1, _half * (1 + 2 * _half)], [1 + 2 * _half, _half * (1 - _half)]],
        "subnormal-terms": [[_least, _least], [_normal - _least, _least], [_normal, _least]],
        "subnormal-sums": [[1.5 * _normal, -_normal], [_normal + _least, -_normal]],
        "overflow": [[_most, _most], [_most, _over], [_most, _over * (1 - _half)]],
        "overflow-on-the-way": [[_most, _most, -_most]],
        "cancellation": [[_most, _least, -_most], [_most, -_most, 1]],
        "zeros": [[-0.0, -0.0], [0.0, -0.0], [1.0, -1.0], [-0.0, _least]],
        "infinities": [[inf, 1], [inf, inf], [inf, -_most], [inf, -inf]],
        "nans": [[nan, 1], [nan, inf], [_signalling, 1], [_full, -0.0], [_signalling, _full]],
    }
    for _trap, _lanes in _own.items():
        _add(f"{_name}-{_trap}", _format, _format, _lanes)
    # Rounded to float32 or float64 first, the small term vanishes and leaves a tie.
    _ties: Lanes = [[1, _half, 2.0**-60], [1 + 2 * _half, _half, -_TINY]]
    _add(f"{_name}-double-rounding-of-three", FP32, _format, _ties)
    if _format != FP32:
        _ties = [[1 + _half, 2.0**-30], [1 + _half, _TINY], [1 + 3 * _half, -(2.0**-60)]]
        _add(f"{_name}-double-rounding", FP32, _format, _ties)
        _under: Lanes = [[_least / 2, 0.0], [_least / 2, _TINY], [_TINY, 0.0], [_least, _least / 2]]
        _add(f"{_name}-underflow", FP32, _format, _under)

_SPECIAL: Lanes = [[nan, 1], [inf, 1], [inf, -inf], [-0.0, -0.0], [1.0, -1.0]]
_WIDE: Lanes = [[_HUGE, _TINY], [_HUGE, _HUGE], [_TINY, 0.0], [_HUGE, -_TINY]]
_add("kulisch-states", FP32, KULISCH, _SPECIAL)
_add("kulisch-whole-range", FP32, KULISCH, _WIDE)
for _bits in (280, 281, 320, 321, 4096):
    _add(f"kulisch-{_bits}-bits", FP32, KULISCH, _WIDE, kulisch_bits=_bits)
_add("kulisch-scale-of-int8", INT8, KULISCH, [[1, 0], [-128, -128], [0, 0]])
_add("auto-special-values", FP32, AUTO, _SPECIAL)
_add("auto-whole-range", FP32, AUTO, _WIDE)
_EDGES: Lanes = [[127, 1], [-128, -1], [2048, 1], [65504, 32], [256, 1], [2.0**24, 1], [0.5, 0]]
_add("auto-edges-of-the-formats", FP32, AUTO, _EDGES)
_add("int8-whole-range", INT8, INT8, [[127, 0], [-128, 0], [127, -128], [-64, -64], [0, 0]])
_add("int8-overflow-on-the-way", INT8, INT8, [[127, 127, -128], [-128, -127, 127]])
_add("int8-from-floats", FP32, INT8, [[0.5, 0.5], [-0.0, -0.0], [_HUGE, -_HUGE], [-127.5, -0.5]])
_add("int8-into-floats", INT8, BF16, [[127, 127], [-128, -128], [0, 0], [5, -5]])
_MIXED: dict[str, tuple[Lanes, Shape]] = {
    "int8-zero-is-positive": ([[0, -0.0], [1, -1.0]], Shape((INT8, FP32))),
    "two-rank-formats": ([[2.0**-24, 2.0**100], [65504, 2.0**-133]], Shape((FP16, BF16), AUTO)),
    "four-rank-formats": ([[1, 2.0**-24, 2.0**-133, 2.0**-60]], Shape((INT8, FP16, BF16, FP32))),
}
for _name, (_lanes, _shape) in _MIXED.items():
    CASES.add(_name, _sum, _lanes, _shape, section="5.1")

_ARRIVAL = {"accumulator": Accumulator.FP32_ARRIVAL, "partial": FP32}
_add("arrival-keeps-the-first-term", FP32, FP32, [[-0.0, -0.0], [_TINY, _TINY]], **_ARRIVAL)
_add("arrival-special-values", FP32, FP32, [*_SPECIAL, [_HUGE, _HUGE]], **_ARRIVAL)
_add("arrival-rounds-each-step", FP32, AUTO, [[1, 2.0**-30], [1, 2.0**-24]], **_ARRIVAL)


def _unfit(format: Format, lane: Sequence[Term], bench: Bench) -> None:
    """Nothing is rounded or clamped. Software may void the operation; the FPGA stays silent."""
    operation = Operation(bench, [[1, 2], lane], Shape((format,) * 2, INT8)).start()
    bench.send(*(child.frame() for child in operation.children))
    if bench.hardware:
        operation.expect_no_output("although a sum does not fit INT8")
        bench.expect(operation.request(Command.RELEASE), ControlStatus.BAD_STATE)
    bench.settle()
    ends = [piece.end for child in operation.children for piece in child.pieces.values()]
    check(max(ends, default=0) < 2, "a sum that does not fit INT8 was delivered")
    operation.do(Command.ABORT)
    Operation(bench).run()


_UNFIT: dict[str, tuple[Format, Sequence[Term]]] = {
    "128": (INT8, [127, 1]),
    "minus-129": (INT8, [-128, -1]),
    "fraction": (FP32, [1, _TINY]),
    "infinity": (FP32, [inf, 1]),
    "nan": (FP32, [nan, 1]),
}
for _name, (_format, _lane) in _UNFIT.items():
    CASES.add(f"int8-refuses-{_name}", _unfit, _format, _lane, section="5.2, 5.3")
