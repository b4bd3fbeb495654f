"""The switch as a leaf, an internal node and a root, with the suite as its neighbours."""

from fractions import Fraction
from math import inf, nan

from prism.capture.conform import oracle
from prism.capture.conform.bench import Bench, check
from prism.capture.conform.cases import Group
from prism.capture.conform.operation import Operation, Shape, Term
from prism.capture.conform.peer import group
from prism.exact.formats import Format
from prism.wire.codes import Command

CASES = Group("tree", "3.3, 5.1")
FP32, NODE = Format.FP32, Format.KULISCH
_TIE, _TINY = 1 + Fraction(1, 2**24), 2.0**-149
_PARTIALS: list[list[Term]] = [
    [_TIE, _TINY],
    [_TIE, -0.0],
    [-_TIE, -_TINY],
    [Fraction(2**128) + Fraction(1, 2**149), -(2.0**127)],
    [-0.0, -0.0],
    [0.0, -0.0],
    [inf, -inf],
    [-inf, 1],
    [nan, 1],
]
_UNROUNDED: list[list[Term]] = [[1, 2.0**-60], [2.0**127, _TINY], [-0.0, -0.0], [inf, -inf]]


def _run(lanes: list[list[Term]] | int, shape: Shape, bench: Bench) -> None:
    operation = Operation(bench, lanes, shape).run()
    check(not (operation.parent and bench.completes), "a node with a parent sent COMPLETE")


_SHAPES: dict[str, tuple[list[list[Term]] | int, Shape]] = {
    "leaf-does-not-round": (_UNROUNDED, Shape(output=Format.BF16, has_parent=True)),
    "leaf-with-kulisch-partials": (_UNROUNDED, Shape(partial=NODE, has_parent=True)),
    "leaf-on-the-reduce-path": (5, Shape(has_parent=True, root=1)),
    "leaf-off-the-reduce-path": (5, Shape(has_parent=True, root=-1)),
    "leaf-with-a-long-vector": (300, Shape(partial=NODE, has_parent=True, mtu=576, window=4)),
    "root-rounds-once": (_PARTIALS, Shape((NODE, NODE))),
    "root-with-a-rank-and-a-node": (_PARTIALS, Shape((NODE, FP32), partial=NODE)),
    "root-reduces-to-one-node": (_PARTIALS, Shape((NODE, NODE), Format.AUTO, root=0)),
    "internal-node": (_PARTIALS, Shape((NODE, NODE), has_parent=True)),
}
for _name, (_lanes, _shape) in _SHAPES.items():
    CASES.add(_name, _run, _lanes, _shape, kind="software")


@CASES.case("software", "5.4")
def root_takes_any_auto_choice(bench: Bench) -> None:
    formats = [Format.KULISCH, Format.BF16, Format.INT8, FP32, Format.FP16]
    operation = Operation(bench, len(formats), Shape((NODE, NODE))).start()
    bits = operation.record.kulisch_bits
    for child in operation.children:
        values = [oracle.decode(value, NODE) for value in child.values]
        pairs = zip(values, formats, strict=True)
        body = b"".join(group(f, [oracle.encode(value, f, bits) or b""]) for value, f in pairs)
        bench.send(child.frame(body=body, group_count=len(formats)))
        formats.reverse()
    operation.conclude()


@CASES.case("software", "4.3")
def leaf_resends_unacknowledged_data(bench: Bench) -> None:
    operation = Operation(bench, shape=Shape(has_parent=True)).start()
    parent = operation.peers[0]
    parent.answers = False
    operation.deliver(operation.children)
    bench.wait(lambda: parent.repeats, "repeat of unacknowledged DATA")
    operation.do(Command.ABORT)
