"""Rules V1 to V26. A frame that breaks one gets no reply and changes nothing."""

from collections.abc import Callable
from typing import Any

from prism.capture.conform.bench import Bench, check, need
from prism.capture.conform.cases import Group
from prism.capture.conform.cases.stages import FPGA_BINDING, STRANGER, Stage, try_stage
from prism.capture.conform.operation import USUAL, Operation, Shape
from prism.capture.conform.peer import group
from prism.exact.formats import Format
from prism.wire.codes import NO_ID, Command, ControlStatus, Opcode
from prism.wire.layout import CAPABILITY, CONTEXT, GROUP, HOLE, PAGE, PROGRESS, ProgressHeader

CASES = Group("validity", "2")
_INVALID, _UNSUPPORTED = ControlStatus.INVALID, ControlStatus.UNSUPPORTED
Craft = Callable[[Operation], bytes]


def _abort(body: bytes = b"", **changes: Any) -> Craft:
    return lambda op: op.bench.control(op.key, Command.ABORT, body, **changes)


def _unpadded_abort(op: Operation) -> bytes:
    need(not op.bench.setup.target.pads, "a link that leaves short frames unpadded")
    return _abort()(op)[:48]


def _page(count: int = 1, copies: int = 1, **changes: int) -> Craft:
    def craft(op: Operation) -> bytes:
        body = PAGE.pack(count, 0) + CAPABILITY.pack(*op.limits._replace(**changes)) * copies
        return op.bench.control(op.key, Command.CAPS_RESPONSE, body)

    return craft


def _ignored_control(craft: Craft, bench: Bench) -> None:
    operation = Operation(bench).do(Command.STAGE)
    bench.expect(craft(operation), None)
    operation.do(Command.COMMIT)


_CONTROL: dict[str, Craft] = {
    "V1-control-ethertype": _abort(ethertype=0x88B6),
    "V1-control-version-1.0": _abort(version=0x10),
    "V1-control-version-2.1": _abort(version=0x21),
    "V1-class-0": _abort(opcode=0),
    "V1-class-5": _abort(opcode=5),
    "V2-control-unpadded": _unpadded_abort,
    "V2-control-padding-not-zero": lambda op: _abort()(op)[:-1] + b"\1",
    "V2-control-trailing-bytes": lambda op: _abort()(op) + bytes(4),
    "V5-command-0": _abort(control_command=0),
    "V5-command-9": _abort(control_command=9),
    "V6-fragment-index": _abort(fragment_index=1),
    "V6-fragment-count-0": _abort(fragment_count=0),
    "V6-fragment-count-2": _abort(fragment_count=2),
    "V7-body-on-abort": _abort(bytes(4)),
    "V7-stage-too-short": _abort(bytes(CONTEXT.size - 1), control_command=Command.STAGE),
    "V8-destination-mac": _abort(destination_mac=STRANGER),
    "V8-untrusted-manager": _abort(source_mac=STRANGER),
    "V8-source-endpoint": _abort(source_endpoint=1),
    "V8-destination-endpoint": _abort(destination_endpoint=1),
    "V8-status-in-request": _abort(control_status=1),
    "V8-query-from-stranger": _abort(control_command=Command.CAPS_QUERY, source_mac=STRANGER),
}
_PAGES: dict[str, Craft] = {
    "V14-empty-page": _page(count=0, copies=0),
    "V14-page-length": _page(count=2),
    "V14-tuple-twice": _page(count=2, copies=2),
    "V15-rank-format-not-native": _page(rank_format=Format.KULISCH),
    "V15-limit-of-zero": _page(maximum_elements=0),
}
for _name, _craft in _CONTROL.items():
    CASES.add(_name, _ignored_control, _craft)
for _name, _craft in _PAGES.items():
    CASES.add(_name, _ignored_control, _craft, kind="software")
_QUERY = _abort(control_command=Command.CAPS_QUERY, source_endpoint=1)
CASES.add("V8-query-endpoint", _ignored_control, _QUERY, kind="hardware")


def _listed(*endpoints: int) -> Callable[[bytes], bytes]:
    """Overwrites the child list and then the result list."""
    lists = b"".join(endpoint.to_bytes(2) for endpoint in endpoints)
    return lambda body: body[: CONTEXT.size] + lists + body[CONTEXT.size + len(lists) :]


# The FPGA answers these, by section 3.4.
_CONTEXTS = {
    "V4-context-byte-3": Stage(None, _INVALID, {"reserved1": 1}),
    "V4-context-byte-31": Stage(None, _INVALID, {"reserved2": b"\0\0\1"}),
    "V4-context-byte-45": Stage(None, _INVALID, {"reserved3": b"\1\0\0"}),
    "V4-accepted-mask-bit": Stage(None, _INVALID, {"accepted_formats": 0x28}),
    "V4-binding-byte": Stage(None, FPGA_BINDING, child={"reserved": b"\0\1\0"}),
    "V4-binding-flag": Stage(None, FPGA_BINDING, child={"flags": 3}),
    "V9-no-children": Stage(
        None, _INVALID, {"child_count": 0, "result_count": 0}, edit=lambda b: b[: CONTEXT.size]
    ),
    "V9-body-too-long": Stage(None, _INVALID, edit=lambda body: body + bytes(2)),
    "V9-body-too-short": Stage(None, _INVALID, edit=lambda body: body[:-2]),
    "V10-role": Stage(None, _INVALID, {"role": 5}),
    "V10-collective": Stage(None, _INVALID, {"collective": 3}),
    "V10-accumulator": Stage(None, _UNSUPPORTED, {"accumulator": 2}),
    "V10-partial-policy": Stage(None, _UNSUPPORTED, {"partial_policy": 5}),
    "V10-output-policy": Stage(None, _UNSUPPORTED, {"output_policy": 0}),
    "V10-peer-kind": Stage(None, FPGA_BINDING, child={"peer_kind": 3}),
    "V10-term-bound-0": Stage(None, _INVALID, {"maximum_terms": 0}),
    "V10-accepted-mask-empty": Stage(None, _INVALID, {"accepted_formats": 0}),
    "V10-rank-mask-empty": Stage(None, _INVALID, {"rank_formats": 0}),
    "V10-rank-mask-not-native": Stage(None, _INVALID, {"rank_formats": 0x18}),
    "V11-endpoint-twice": Stage(None, FPGA_BINDING, child={"local_endpoint": 10}),
    "V11-bindings-out-of-order": Stage(None, FPGA_BINDING, edit=_listed(11, 10, 11, 10)),
    "V11-result-list": Stage(None, FPGA_BINDING, shape=Shape(root=1), edit=_listed(10, 11, 10)),
    "V12-local-endpoint": Stage(None, FPGA_BINDING, child={"local_endpoint": NO_ID}),
    "V12-peer-endpoint": Stage(None, FPGA_BINDING, child={"peer_endpoint": NO_ID}),
    "V12-no-format": Stage(None, FPGA_BINDING, child={"formats": 0}),
    "V13-rank-without-id": Stage(None, FPGA_BINDING, child={"rank_id": NO_ID}),
    "V13-rank-with-two-terms": Stage(None, FPGA_BINDING, child={"original_terms": 2}),
    "V13-rank-with-two-formats": Stage(
        None, FPGA_BINDING, {"rank_formats": 0x0A, "accepted_formats": 0x0A}, {"formats": 0x0A}
    ),
    "V13-rank-sending-kulisch": Stage(
        None, FPGA_BINDING, {"accepted_formats": 0x18}, {"formats": 0x10}
    ),
    "V13-node-with-rank-id": Stage(None, FPGA_BINDING, child={"peer_kind": 2}),
}
for _name, _stage in _CONTEXTS.items():
    CASES.add(_name, try_stage, _stage)


def _ignored_data(craft: Craft, shape: Shape, length: int, bench: Bench) -> None:
    """The bad frame holds wrong values, and would complete the sum if it were taken."""
    operation = Operation(bench, length, shape).start()
    operation.deliver(operation.children[1:])
    bench.send(craft(operation))
    operation.expect_no_output("from an invalid frame")
    check(not operation.children[0].progress, "the invalid frame got a PROGRESS")
    operation.finish()
    answered = {each.header.packet_id for peer in operation.peers for each in peer.progress}
    check(_BAD_PACKET not in answered, "the invalid frame got a PROGRESS")


_LENGTH, _BAD_PACKET = 3, 1


def _data(
    count: int | None = None, edit: Callable[[bytes], bytes] = bytes, **changes: Any
) -> Craft:
    """From the first child, with `count` values in a body that `edit` may change."""

    def craft(op: Operation) -> bytes:
        peer = op.children[0]
        values = op.wrong_values(peer, count or len(peer.values))
        body = edit(group(peer.format, values))
        return peer.frame(0, len(values), body=body, packet_id=_BAD_PACKET, **changes)

    return craft


def _descriptor(format: int, reserved: int = 0, count: int = _LENGTH) -> Callable[[bytes], bytes]:
    return lambda body: GROUP.pack(format, reserved, count) + body[GROUP.size :]


def _void(**changes: int) -> Craft:
    return lambda op: op.children[0].void_frame(packet_id=_BAD_PACKET, **changes)


def _element(state: int, integer: int) -> Craft:
    """Kulisch elements of 36 bytes, of which 281 bits count."""
    element = bytes([state]) + integer.to_bytes(36, "little", signed=True)
    return _data(edit=lambda _: group(Format.KULISCH, [element] * _LENGTH))


def _of_generation(op: Operation) -> bytes:
    return _data(key=op.key[:-1] + bytes([op.key[-1] - 1]))(op)


_DATA: dict[str, Craft] = {
    "V1-data-version": _data(version=0x21),
    "V2-data-trailing-bytes": lambda op: _data()(op) + bytes(4),
    "V2-data-cut-short": lambda op: _data()(op)[:-4],
    "V4-data-reserved": _data(reserved=1),
    "V4-data-flag": _data(flags=0x05),
    "V4-group-reserved": _data(edit=_descriptor(Format.FP32, reserved=1)),
    "V16-no-elements": _void(flags=0x01),
    "V16-inexact-without-last": _void(flags=0x02),
    "V16-inexact-with-values": _data(flags=0x03),
    "V17-position-wraps": _data(_LENGTH + 1, first_element=2**32 - 1, flags=0x01),
    "V18-group-format-auto": _data(edit=_descriptor(Format.AUTO)),
    "V18-group-format-unassigned": _data(edit=_descriptor(0x05)),
    "V18-empty-group": _data(edit=lambda body: body + group(Format.FP32, []), group_count=2),
    "V18-group-past-the-body": _data(edit=lambda body: body[:-4]),
    "V19-missing-group": _data(group_count=2),
    "V19-bytes-after-the-groups": _data(edit=lambda body: body + bytes(4)),
    "V19-counts-do-not-add-up": _data(_LENGTH - 1, element_count=_LENGTH, flags=0x01),
    "V21-other-generation": _of_generation,
    "V21-destination-mac": _data(destination_mac=STRANGER),
    "V22-unknown-endpoint": _data(destination_endpoint=99, stream_id=99),
    "V22-source-endpoint": _data(source_endpoint=2),
    "V22-source-mac": _data(source_mac=STRANGER),
    "V22-another-ranks-mac": lambda op: _data(source_mac=op.children[1].binding.peer_mac)(op),
    "V22-stream-id": _data(stream_id=11),
    "V23-result-from-a-child": _data(opcode=Opcode.RESULT),
    "V24-format-of-no-rank": _data(edit=lambda _: group(Format.INT8, [b"\x63"] * _LENGTH)),
    "V24-second-group": _data(
        edit=lambda body: group(Format.FP32, [body[4:8]] * 2) + group(Format.INT8, [b"\x63"]),
        group_count=2,
    ),
    "V25-past-the-end": _data(_LENGTH + 1, flags=0x01),
    "V25-last-missing": _data(flags=0),
    "V25-last-too-early": _data(_LENGTH - 1, flags=0x01),
}
_KULISCH: dict[str, Craft] = {
    "V20-state-6": _element(6, 0),
    "V20-finite-zero": _element(0, 0),
    "V20-special-with-integer": _element(4, 1),
    "V20-wider-than-W": _element(0, 1 << 280),
}
for _name, _craft in _DATA.items():
    CASES.add(_name, _ignored_data, _craft, USUAL, _LENGTH)
for _name, _craft in _KULISCH.items():
    _shape = Shape((Format.KULISCH, Format.FP32), kulisch_bits=281)
    CASES.add(_name, _ignored_data, _craft, _shape, _LENGTH, kind="software")
_PADDING = _data(edit=lambda body: body[:-1] + b"\1")
CASES.add("V18-group-padding", _ignored_data, _PADDING, Shape((Format.INT8,) * 2), _LENGTH)
_FROM_FP16 = _data(edit=lambda _: group(Format.FP16, [b"\x30\x56"] * _LENGTH))
_MIXED = Shape((Format.FP32, Format.FP16))
CASES.add("V24-format-of-another-rank", _ignored_data, _FROM_FP16, _MIXED, _LENGTH)


def _too_long(op: Operation) -> bytes:
    need(op.bench.setup.target.mtu >= 580, "a link that carries more than MTU 576")
    return _data()(op)


CASES.add("V3-beyond-the-mtu", _ignored_data, _too_long, Shape(mtu=576), 133)


def _before_commit(bench: Bench) -> None:
    operation = Operation(bench, _LENGTH).do(Command.STAGE)
    operation.offer(operation.children[0], _data()(operation), None)
    operation.do(Command.COMMIT).finish()


def _data_from_the_parent(bench: Bench) -> None:
    operation = Operation(bench, _LENGTH, Shape(has_parent=True)).start()
    parent = operation.peers[0]
    frame = parent.frame(values=operation.wrong_values(parent, _LENGTH), opcode=Opcode.DATA)
    operation.offer(parent, frame, None)
    operation.finish()


def _result_without_the_flag(bench: Bench) -> None:
    operation = Operation(bench, _LENGTH, Shape(has_parent=True, root=-1)).start()
    operation.offer(operation.peers[0], operation.peers[0].frame(), None)
    operation.finish()


CASES.add("V21-before-commit", _before_commit)
CASES.add("V23-data-from-the-parent", _data_from_the_parent, kind="software")
CASES.add("V23-result-without-the-flag", _result_without_the_flag, kind="software")


def _ignored_progress(holes: list[tuple[int, int]], changes: dict[str, Any], bench: Bench) -> None:
    """It would acknowledge the RESULT, which must therefore come again."""
    operation = Operation(bench, shape=Shape(root=0)).start()
    peer = operation.children[0]
    peer.answers = False
    operation.deliver(operation.children)
    operation.check_output()
    valid = ProgressHeader._make(PROGRESS.unpack(peer.acknowledgment(max(peer.pieces))))
    header = valid._replace(hole_count=len(holes))._replace(**changes)
    bench.send(PROGRESS.pack(*header) + b"".join(HOLE.pack(*hole) for hole in holes))
    bench.settle()
    before = peer.repeats
    bench.wait(lambda: peer.repeats > before, "repeat of a RESULT whose PROGRESS was invalid")


_PROGRESS: dict[str, tuple[list[tuple[int, int]], dict[str, int]]] = {
    "V4-progress-flag": ([], {"flags": 3}),
    "V22-progress-stream-id": ([], {"stream_id": 99}),
    "V26-status-5": ([], {"status": 5}),
    "V26-empty-hole": ([(9, 9)], {}),
    "V26-holes-unsorted": ([(12, 13), (9, 10)], {}),
    "V26-33-holes": ([(first, first + 1) for first in range(10, 76, 2)], {}),
}
for _name, (_holes, _changes) in _PROGRESS.items():
    CASES.add(_name, _ignored_progress, _holes, _changes, kind="software")

CASES.sort(key=lambda case: int(case.name.partition(".V")[2].partition("-")[0]))
