"""Which STAGE a node refuses, with what status, and which fault decides when there are two."""

from collections.abc import Callable
from typing import Any

from prism.capture.conform.bench import Bench, need
from prism.capture.conform.cases import Group
from prism.capture.conform.cases.stages import FPGA_BINDING, STRANGER, Stage, body_of, try_stage
from prism.capture.conform.operation import Operation, Shape
from prism.exact.formats import Accumulator, Format
from prism.wire.codes import NO_ID, CapabilityFlag, Command, ControlStatus, PeerKind, Role
from prism.wire.context import Context, most_children

CASES = Group("admission", "3.3, 3.4")
OK, INVALID, UNSUPPORTED, NO_RESOURCE, _, _, _, BINDING = ControlStatus
_ARRIVAL = Shape(accumulator=Accumulator.FP32_ARRIVAL, partial=Format.FP32)
_LEAF, _ROOT = Shape(has_parent=True), Shape((Format.FP32, Format.KULISCH))
_AS_NODE: dict[str, Any] = {"peer_kind": PeerKind.PRISM, "rank_id": NO_ID}


def _limit(name: str) -> Callable[[Operation], int]:
    return lambda op: getattr(op.limits, name)


def _past(name: str, largest: int) -> Callable[[Operation], int]:
    def value(op: Operation) -> int:
        need(_limit(name)(op) < largest, "a limit below the largest that the field holds")
        return _limit(name)(op) + 1

    return value


def _frames(count: int, less: int = 0) -> Callable[[Operation], int]:
    return lambda op: count * (op.record.mtu + 14) - less


def _width_for_most_terms(op: Operation) -> int:
    bits = 278 + (op.limits.maximum_terms - 1).bit_length()
    need(bits <= op.limits.maximum_kulisch_bits, f"a width of {bits} bits")
    return bits


def _three_terms(op: Operation) -> int:
    need(op.limits.maximum_terms >= 3, "3 terms")
    return 3


def _missing_port(op: Operation) -> int:
    return op.bench.setup.profile.ports or 0xFFF0


def _unlisted_mtu(op: Operation) -> int:
    need(op.bench.hardware or op.bench.setup.target.mtu >= 1000, "a link with MTU 1000")
    return 1000


_UNTRUSTED, _EMPTY, _NARROW = (
    {"manager_mac": STRANGER},
    {"element_count": 0},
    {"kulisch_bits": 278},
)
_SAME_RANK = {"rank_id": 0}
_BOTH = {
    "manager-mac": Stage(BINDING, FPGA_BINDING, _UNTRUSTED),
    "manager-port": Stage(BINDING, FPGA_BINDING, {"manager_port": 1}),
    "leaf-without-parent": Stage(INVALID, INVALID, {"role": Role.LEAF}),
    "no-elements": Stage(NO_RESOURCE, NO_RESOURCE, _EMPTY),
    "4096-elements": Stage(
        OK, OK, {"element_count": lambda op: min(4096, op.limits.maximum_elements)}
    ),
    "too-many-elements": Stage(
        UNSUPPORTED, NO_RESOURCE, {"element_count": _past("maximum_elements", 2**32 - 1)}
    ),
    "most-terms": Stage(
        OK, OK, {"maximum_terms": _limit("maximum_terms"), "kulisch_bits": _width_for_most_terms}
    ),
    "too-many-terms": Stage(
        UNSUPPORTED,
        NO_RESOURCE,
        {
            "maximum_terms": _past("maximum_terms", 2**32 - 1),
            "kulisch_bits": _limit("maximum_kulisch_bits"),
        },
    ),
    "terms-above-their-bound": Stage(NO_RESOURCE, INVALID, {"maximum_terms": 1}),
    "terms-do-not-add-up": Stage(BINDING, INVALID, {"original_terms": 1}),
    "width-too-small": Stage(UNSUPPORTED, UNSUPPORTED, _NARROW),
    "width-too-small-for-the-bound": Stage(
        UNSUPPORTED, UNSUPPORTED, {"maximum_terms": _three_terms}
    ),
    "width-of-int8": Stage(
        UNSUPPORTED, UNSUPPORTED, {"kulisch_bits": 9}, shape=Shape((Format.INT8,) * 2)
    ),
    "width-too-large": Stage(
        UNSUPPORTED, NO_RESOURCE, {"kulisch_bits": _past("maximum_kulisch_bits", 0xFFFF)}
    ),
    "arrival-width-8": Stage(OK, OK, {"kulisch_bits": 8}, shape=_ARRIVAL),
    "arrival-width-7": Stage(UNSUPPORTED, OK, {"kulisch_bits": 7}, shape=_ARRIVAL),
    "exact-with-fp32-partials": Stage(UNSUPPORTED, UNSUPPORTED, {"partial_policy": Format.FP32}),
    "arrival-with-fp16-ranks": Stage(
        UNSUPPORTED,
        UNSUPPORTED,
        {"accumulator": Accumulator.FP32_ARRIVAL, "partial_policy": Format.FP32},
        shape=Shape((Format.FP32, Format.FP16)),
    ),
    "mtu-575": Stage(NO_RESOURCE, NO_RESOURCE, {"mtu": 575}),
    "mtu-not-listed": Stage(UNSUPPORTED, NO_RESOURCE, {"mtu": _unlisted_mtu}),
    "least-window": Stage(OK, OK, {"window_intervals": 2, "window_bytes": _frames(2)}),
    "whole-window": Stage(
        OK, OK, {name: _limit(name) for name in ("window_intervals", "window_bytes")}
    ),
    "too-few-intervals": Stage(NO_RESOURCE, NO_RESOURCE, {"window_intervals": 1}),
    "too-few-bytes": Stage(NO_RESOURCE, NO_RESOURCE, {"window_bytes": _frames(2, less=1)}),
    "too-many-intervals": Stage(
        NO_RESOURCE, NO_RESOURCE, {"window_intervals": _past("window_intervals", 0xFFFF)}
    ),
    "too-many-bytes": Stage(
        NO_RESOURCE, NO_RESOURCE, {"window_bytes": _past("window_bytes", 2**32 - 1)}
    ),
    "allreduce-with-a-rank-unflagged": Stage(BINDING, INVALID, child={"flags": 0}),
    "reduce-to-two": Stage(BINDING, INVALID, child={"flags": 1}, shape=Shape(root=0)),
    "reduce-to-none": Stage(BINDING, INVALID, child={"flags": 0}, shape=Shape(root=1)),
    "single-with-a-node-child": Stage(BINDING, FPGA_BINDING, child=_AS_NODE),
    "rank-id-twice": Stage(BINDING, FPGA_BINDING, child=_SAME_RANK),
    "missing-port": Stage(BINDING, FPGA_BINDING, child={"local_port": _missing_port}),
    "peer-with-the-nodes-mac": Stage(
        BINDING, FPGA_BINDING, child={"peer_mac": lambda op: op.bench.setup.switch_mac}
    ),
    "peer-with-the-managers-mac": Stage(
        BINDING, FPGA_BINDING, child={"peer_mac": lambda op: op.bench.setup.manager_mac}
    ),
    "format-outside-the-rank-mask": Stage(
        BINDING, FPGA_BINDING, {"accepted_formats": 0x0A}, {"formats": 2}
    ),
    "format-outside-the-accepted-mask": Stage(BINDING, INVALID, {"accepted_formats": 0x02}),
    "order-manager-and-role": Stage(BINDING, INVALID, _UNTRUSTED | {"role": Role.LEAF}),
    "order-manager-and-length": Stage(BINDING, FPGA_BINDING, _UNTRUSTED | _EMPTY),
    "order-role-and-length": Stage(INVALID, INVALID, _EMPTY | {"role": Role.LEAF}),
    "order-length-and-width": Stage(NO_RESOURCE, NO_RESOURCE, _EMPTY | _NARROW),
    "order-width-and-binding": Stage(UNSUPPORTED, UNSUPPORTED, _NARROW, _SAME_RANK),
    "order-width-and-window": Stage(UNSUPPORTED, NO_RESOURCE, _NARROW | {"window_intervals": 0}),
    "order-binding-and-window": Stage(BINDING, NO_RESOURCE, {"window_intervals": 1}, _SAME_RANK),
}
_SOFTWARE = {
    "single-with-a-parent": Stage(INVALID, None, {"role": Role.SINGLE}, shape=_LEAF),
    "parent-with-terms": Stage(BINDING, None, parent={"original_terms": 1}, shape=_LEAF),
    "parent-that-is-a-rank": Stage(
        BINDING,
        None,
        parent={"peer_kind": PeerKind.RANK, "rank_id": 9, "original_terms": 1},
        shape=_LEAF,
    ),
    "allreduce-with-the-parent-unflagged": Stage(BINDING, None, parent={"flags": 0}, shape=_LEAF),
    "parent-on-a-childs-endpoint": Stage(BINDING, None, parent={"local_endpoint": 10}, shape=_LEAF),
    "leaf-with-a-node-child": Stage(BINDING, None, child=_AS_NODE, shape=_LEAF),
    "node-child-without-terms": Stage(
        BINDING, None, {"original_terms": 1}, {"original_terms": 0}, shape=_ROOT
    ),
    "no-interval-for-the-parent": Stage(NO_RESOURCE, None, {"window_intervals": 2}, shape=_LEAF),
}
_HARDWARE = {
    "root-role": Stage(None, INVALID, {"role": Role.ROOT}),
    "mtu-9000": Stage(None, NO_RESOURCE, {"mtu": 9000, "window_bytes": 65536}),
    "order-limit-and-binding-rule": Stage(None, NO_RESOURCE, _EMPTY, {"original_terms": 2}),
}
for _name, _stage in _BOTH.items():
    CASES.add(_name, try_stage, _stage)
for _name, _stage in _SOFTWARE.items():
    CASES.add(_name, try_stage, _stage, kind="software", section="3.3")
for _name, _stage in _HARDWARE.items():
    CASES.add(_name, try_stage, _stage, kind="hardware", section="3.4")


@CASES.case()
def too_many_children(bench: Bench) -> None:
    operation = Operation(bench)
    count, record = operation.limits.maximum_children + 1, operation.record
    need(count <= most_children(record.mtu, False), "a limit below the most that a STAGE holds")
    model = operation.children[0].binding
    children = tuple(
        model._replace(local_endpoint=n, rank_id=n, peer_mac=STRANGER[:-1] + bytes([n]))
        for n in range(count)
    )
    record = record._replace(original_terms=count, maximum_terms=count)
    body = Context(record, None, children).encode()
    bench.expect(bench.control(operation.key, Command.STAGE, body), NO_RESOURCE, INVALID)


@CASES.case()
def tree_role(bench: Bench) -> None:
    operation = Operation(bench)
    status = OK if operation.limits.flags & CapabilityFlag.TREE_ROLES else UNSUPPORTED
    parent = operation.children[0].binding._replace(
        local_endpoint=2, peer_mac=STRANGER, original_terms=0, **_AS_NODE
    )
    record = operation.record._replace(role=Role.LEAF)
    body = Context(record, parent, operation.context().children).encode()
    bench.expect(bench.control(operation.key, Command.STAGE, body), status, INVALID)


@CASES.case("software", "3.3")
def window_taken_by_another(bench: Bench) -> None:
    first, second = Operation(bench), Operation(bench)
    body = body_of(_BOTH["whole-window"], first)
    bench.expect(bench.control(first.key, Command.STAGE, body), OK)
    bench.expect(second.request(Command.STAGE), NO_RESOURCE)
    first.do(Command.ABORT)
    second.do(Command.STAGE)
