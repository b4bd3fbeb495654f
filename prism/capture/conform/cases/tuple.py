"""Every tuple of the policies in 5.1: a listed one must sum, and any other must be refused."""

import random
from dataclasses import replace
from itertools import product

from prism.capture.conform import oracle
from prism.capture.conform.bench import Bench
from prism.capture.conform.cases import Group
from prism.capture.conform.cases.stages import Stage, try_stage
from prism.capture.conform.operation import Operation, Shape, Term
from prism.exact.formats import NATIVE_FORMATS, Accumulator, Format
from prism.wire.codes import CapabilityFlag, ControlStatus

CASES = Group("tuple", "1.5, 5.1")
TUPLES = [
    *product(NATIVE_FORMATS, [Accumulator.KULISCH_FIXED], [Format.AUTO, Format.KULISCH], Format),
    *product([Format.FP32], [Accumulator.FP32_ARRIVAL], [Format.FP32, Format.AUTO], Format),
]
_LANES = 45  # more than one frame of Kulisch elements


def random_lanes(format: Format, output: Format, children: int, seed: str) -> list[list[Term]]:
    """Terms of like size, which round often, and then bit patterns from the whole range."""
    draw = random.Random(seed)
    if output == Format.INT8:
        most = 127 // children
        return [[draw.randint(-most, most) for _ in range(children)] for _ in range(_LANES)]
    size, close = oracle.size(format, 0), 0 if format == Format.INT8 else _LANES // 2
    return [
        [draw.gauss() if at < close else draw.randbytes(size) for _ in range(children)]
        for at in range(_LANES)
    ]


def _sum(
    format: Format, accumulator: Accumulator, partial: Format, output: Format, bench: Bench
) -> None:
    limits = bench.setup.catalog.get((format, accumulator, partial, output))
    if limits is None:
        record = {"accumulator": accumulator, "partial_policy": partial, "output_policy": output}
        refused = ControlStatus.UNSUPPORTED
        try_stage(Stage(refused, refused, record, shape=Shape((format,) * 2)), bench)
        return
    children = min(3, limits.maximum_children, limits.maximum_terms)
    shape = Shape((format,) * children, output, accumulator, partial)
    lanes = random_lanes(format, output, children, f"{format} {accumulator} {partial} {output}")
    Operation(bench, lanes, shape).run()
    if limits.flags & CapabilityFlag.TREE_ROLES:  # only there does the partial policy show
        Operation(bench, lanes, replace(shape, has_parent=True)).run()


for _tuple in TUPLES:
    CASES.add("-".join(part.name.lower() for part in _tuple), _sum, *_tuple)
