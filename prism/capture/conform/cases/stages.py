"""Faulty STAGE frames, for the `validity` and `admission` groups."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from prism.capture.conform.bench import Bench
from prism.capture.conform.operation import USUAL, Operation, Shape
from prism.wire.codes import Command, ControlStatus
from prism.wire.layout import CONTEXT, ContextRecord

# Fields and their new values. A value may be a function of the operation.
type Changes = Mapping[str, Any]
UNCHANGED: Changes = {}
STRANGER = bytes.fromhex("02000000ee01")  # the MAC of no member
FPGA_BINDING = ControlStatus.BAD_STATE  # what the FPGA says for BINDING_INVALID


class Stage(NamedTuple):
    """The status from each kind of switch, with None for silence, and how the record differs."""

    software: ControlStatus | None
    hardware: ControlStatus | None
    record: Changes = UNCHANGED
    child: Changes = UNCHANGED  # the last child's binding
    parent: Changes = UNCHANGED
    shape: Shape = USUAL
    edit: Callable[[bytes], bytes] = bytes  # of the finished body


def _values(changes: Changes, operation: Operation) -> dict[str, Any]:
    return {name: new(operation) if callable(new) else new for name, new in changes.items()}


def body_of(stage: Stage, operation: Operation) -> bytes:
    context = operation.context()
    *others, last = context.children
    children = (*others, last._replace(**_values(stage.child, operation)))
    parent = context.parent and context.parent._replace(**_values(stage.parent, operation))
    body = replace(context, parent=parent, children=children).encode()
    record = ContextRecord._make(CONTEXT.unpack_from(body))
    record = record._replace(**_values(stage.record, operation))
    return stage.edit(CONTEXT.pack(*record) + body[CONTEXT.size :])


def try_stage(stage: Stage, bench: Bench) -> None:
    """A refused STAGE leaves no trace: its key cannot be committed, and can still be staged."""
    operation = Operation(bench, shape=stage.shape)
    request = bench.control(operation.key, Command.STAGE, body_of(stage, operation))
    bench.expect(request, stage.software, stage.hardware)
    if (stage.hardware if bench.hardware else stage.software) == ControlStatus.OK:
        operation.do(Command.COMMIT)
        return
    bench.expect(operation.request(Command.COMMIT), ControlStatus.BAD_STATE)
    operation.do(Command.STAGE)
