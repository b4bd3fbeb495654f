"""The table of answers by state, and the capability pages."""

from typing import NamedTuple

from prism.capture.conform.bench import Bench, check, need
from prism.capture.conform.cases import Group
from prism.capture.conform.cases.stages import UNCHANGED, Changes, Stage, body_of
from prism.capture.conform.cases.tuple import TUPLES
from prism.capture.conform.operation import Operation, Shape
from prism.wire.codes import Command, ControlStatus
from prism.wire.context import check_catalog, encode_pages, tuple_of
from prism.wire.layout import KEY, Key

CASES = Group("state", "3.2")
OK, INVALID, UNSUPPORTED, NO_RESOURCE, BAD_STATE, STALE, CONFLICT, _ = ControlStatus
STAGE, COMMIT, COMPLETE, RELEASE, ACK, ABORT, CAPS_QUERY, CAPS_RESPONSE = Command
# Changes to the key, whose two generations are both 5.
OLDER, NEWER = {"operation_generation": 4}, {"operation_generation": 6}
OLDER_GROUP = {"group_generation": 4, "operation_generation": 9}
NEWER_GROUP = {"group_generation": 6, "operation_generation": 0}
OTHER = {"operation_id": 100}


class Step(NamedTuple):
    command: Command
    software: ControlStatus = OK
    hardware: ControlStatus | None = None  # if it differs
    key: Changes = UNCHANGED
    again: bool = False  # with the transaction ID of the last such command
    narrow: bool = False  # a STAGE with W = 278, too few bits for two terms


SUM = None  # in place of a step: the ranks send their vectors and get the sum
STAGED = [Step(STAGE)]
ACTIVE = [*STAGED, Step(COMMIT)]
FINISHED = [*ACTIVE, SUM]
RELEASED = [*FINISHED, Step(RELEASE)]
ABORTED = [*STAGED, Step(ABORT)]

_SCRIPTS: dict[str, list[Step | None]] = {
    "whole-life": [*RELEASED],
    "stage-repeated": [*STAGED, Step(STAGE, OK, BAD_STATE, again=True), Step(COMMIT)],
    "stage-repeated-after-abort": [
        *ABORTED,
        Step(STAGE, OK, STALE, again=True),
        Step(COMMIT, BAD_STATE),
    ],
    "commit-repeated": [*ACTIVE, Step(COMMIT, OK, BAD_STATE, again=True), SUM],
    "release-repeated": [*RELEASED, Step(RELEASE, OK, BAD_STATE, again=True)],
    "refusal-repeated": [Step(COMMIT, BAD_STATE), *STAGED, Step(COMMIT, BAD_STATE, OK, again=True)],
    "transaction-conflict": [
        Step(STAGE, UNSUPPORTED, narrow=True),
        Step(STAGE, CONFLICT, OK, again=True),
    ],
    "stage-when-staged": [*STAGED, Step(STAGE, BAD_STATE), Step(COMMIT)],
    "stage-when-active": [*ACTIVE, Step(STAGE, BAD_STATE), SUM],
    "stage-newer-when-installed": [*STAGED, Step(STAGE, BAD_STATE, key=NEWER)],
    "stage-older-when-installed": [*STAGED, Step(STAGE, STALE, BAD_STATE, OLDER)],
    "stage-another-family": [*ACTIVE, Step(STAGE, OK, NO_RESOURCE, OTHER), SUM],
    "stage-faulty-when-installed": [*STAGED, Step(STAGE, BAD_STATE, UNSUPPORTED, narrow=True)],
    "stage-faulty-when-stale": [*ABORTED, Step(STAGE, STALE, UNSUPPORTED, narrow=True)],
    "stage-same-after-release": [*RELEASED, Step(STAGE, STALE)],
    "stage-same-after-abort": [*ABORTED, Step(STAGE, STALE)],
    "stage-older": [*ABORTED, Step(STAGE, STALE, key=OLDER)],
    "stage-newer": [*RELEASED, Step(STAGE, key=NEWER)],
    "stage-older-group": [*ABORTED, Step(STAGE, STALE, key=OLDER_GROUP)],
    "stage-newer-group": [*ABORTED, Step(STAGE, key=NEWER_GROUP)],
    "generation-after-another-family": [
        *ABORTED,
        Step(STAGE, key=OTHER),
        Step(ABORT, key=OTHER),
        Step(STAGE, STALE, OK),
    ],
    "refused-generation-is-forgotten": [Step(STAGE, UNSUPPORTED, key=NEWER, narrow=True), *STAGED],
    "commit-unknown": [Step(COMMIT, BAD_STATE)],
    "commit-when-active": [*ACTIVE, Step(COMMIT, BAD_STATE), SUM],
    "commit-newer": [*STAGED, Step(COMMIT, BAD_STATE, key=NEWER), Step(COMMIT)],
    "commit-older": [*STAGED, Step(COMMIT, STALE, BAD_STATE, OLDER), Step(COMMIT)],
    "release-unknown": [Step(RELEASE, BAD_STATE)],
    "release-when-staged": [*STAGED, Step(RELEASE, BAD_STATE), Step(COMMIT)],
    "release-without-data": [*ACTIVE, Step(RELEASE, BAD_STATE), SUM],
    "release-newer": [*FINISHED, Step(RELEASE, BAD_STATE, key=NEWER), Step(RELEASE)],
    "release-twice": [*RELEASED, Step(RELEASE, BAD_STATE)],
    "abort-overtakes-stage": [Step(ABORT), *ACTIVE],
    "abort-when-staged": [*ABORTED, Step(COMMIT, BAD_STATE)],
    "abort-when-finished": [*FINISHED, Step(ABORT), Step(RELEASE, BAD_STATE)],
    "abort-newer": [*STAGED, Step(ABORT, key=NEWER), Step(COMMIT)],
    "abort-older": [*STAGED, Step(ABORT, STALE, OK, OLDER), Step(COMMIT)],
}
for _command in (COMPLETE, ACK, CAPS_RESPONSE):
    _SCRIPTS[f"{_command.name.lower()}-to-a-node"] = [
        Step(_command, BAD_STATE, INVALID),
        *STAGED,
        Step(_command, INVALID),
        Step(COMMIT),
    ]


def _play(script: list[Step | None], bench: Bench) -> None:
    operation = Operation(bench, shape=Shape(window=1))
    transactions: dict[Command, int] = {}
    for number, step in enumerate(script, 1000):
        if step is None:
            operation.deliver(operation.children)
            operation.check_output()
            continue
        key = KEY.pack(*Key._make(KEY.unpack(operation.key))._replace(**step.key))
        body = b""
        if step.command == STAGE:
            body = body_of(Stage(OK, OK, {"kulisch_bits": 278} if step.narrow else {}), operation)
        elif step.command == CAPS_RESPONSE:
            body = encode_pages([operation.limits], operation.record.mtu)[0]
        transactions[step.command] = transactions[step.command] if step.again else number
        request = bench.control(key, step.command, body, transaction_id=transactions[step.command])
        bench.expect(
            request, step.software, step.software if step.hardware is None else step.hardware
        )


for _name, _script in _SCRIPTS.items():
    CASES.add(_name, _play, _script)


@CASES.case()
def release_with_a_rank_missing(bench: Bench) -> None:
    operation = Operation(bench).start()
    operation.deliver(operation.children[:1])
    bench.expect(operation.request(RELEASE), BAD_STATE)
    operation.finish()


@CASES.case()
def release_with_result_unacknowledged(bench: Bench) -> None:
    operation = Operation(bench).start()
    for child in operation.children:
        child.answers = False
    operation.finish()
    bench.settle()
    check(not bench.completes, "COMPLETE came, but no rank has acknowledged its RESULT")


@CASES.case()
def abort_in_mid_stream(bench: Bench) -> None:
    """Nothing of it may reach the next operation."""
    operation = Operation(bench).start()
    first, second = operation.children
    bench.send(first.frame(values=operation.wrong_values(first, 4)))
    operation.do(ABORT)
    operation.offer(second, second.frame(), None)
    operation.expect_no_output("after ABORT")
    Operation(bench).run()


@CASES.case("software")
def two_operations_at_once(bench: Bench) -> None:
    one, other = Operation(bench, 4, Shape(window=1)), Operation(bench, 7, Shape(window=1))
    need(one.limits.maximum_bindings >= 4 <= one.limits.window_intervals, "room for two contexts")
    for operation in (one, other):
        operation.start().deliver(operation.children[:1])
    other.finish()
    one.finish()


@CASES.case("software", "3.1")
def complete_follows_delivery(bench: Bench) -> None:
    operation = Operation(bench).start()
    operation.deliver(operation.children)
    operation.check_output()
    bench.wait(lambda: operation.key in bench.completes, "COMPLETE")
    operation.do(RELEASE)


@CASES.case("hardware")
def no_capability_pages(bench: Bench) -> None:
    bench.expect(bench.control(bench.new_key(), CAPS_QUERY), INVALID)


@CASES.case("software", "1.5")
def capability_pages(bench: Bench) -> None:
    records = bench.capabilities(bench.control(bench.new_key(), CAPS_QUERY))
    check_catalog(records)
    check(set(map(tuple_of, records)) <= set(TUPLES), "a tuple is outside the policies of 5.1")


@CASES.case("software")
def query_with_a_stale_key(bench: Bench) -> None:
    operation = Operation(bench).do(STAGE)
    key = KEY.pack(*Key._make(KEY.unpack(operation.key))._replace(**OLDER))
    bench.capabilities(bench.control(key, CAPS_QUERY))
