"""What the conformance suite cannot see from one port, or leaves to a switch's choice."""

import pytest

from prism.capture.conform.bench import Bench, Setup
from prism.capture.conform.operation import Operation, Shape
from prism.capture.target import open_target
from prism.exact import Format
from prism.protocol.machine import Hop
from prism.wire.codes import Command, ControlStatus
from prism.wire.context import tuple_of

INT8, FP16, BF16, FP32, KULISCH, AUTO = Format
LANES = {
    INT8: [3, 4],
    FP16: [0.5, 1],
    BF16: [2.0**20, 0],
    FP32: [1, 2.0**-20],
    KULISCH: [1, 2.0**-60],
}


def bench_for(profile):
    with open_target(profile=profile) as target:
        station = target.switch.station
    catalog = {tuple_of(record): record for record in station.profile.catalog()}
    return Bench(Setup(target, station.profile, station.mac, station.manager_mac, 1, 1, catalog), 1)


@pytest.mark.parametrize(
    ("profile", "values", "frames"),
    [
        ("u280", [(FP32, 400)], [[(FP32, 352)], [(FP32, 48)]]),
        ("u280", [(INT8, 1), (FP32, 1)], [[(FP32, 2)]]),
        ("u280", [(INT8, 2), (FP32, 1)], [[(INT8, 2), (FP32, 1)]]),
        ("u280", [(INT8, 1), (FP16, 1)] * 40, [[(FP32, 80)]]),
        ("u280", [(INT8, 1), (KULISCH, 1), (BF16, 2)], [[(INT8, 1), (KULISCH, 1), (BF16, 2)]]),
        ("u280", [(INT8, 160), (FP16, 32)], [[(INT8, 128), (INT8, 32), (FP16, 32)]]),
        ("u280", [(INT8, 96), (FP16, 32)], [[(INT8, 64), (INT8, 32), (FP16, 32)]]),
        ("fpga", [(INT8, 96), (FP16, 32)], [[(INT8, 96), (FP16, 32)]]),
    ],
)
def test_auto_groups(profile, values, frames):
    lanes = [LANES[format] for format, count in values for _ in range(count)]
    operation = Operation(bench_for(profile), lanes, Shape(output=AUTO, root=0)).run()
    pieces = operation.children[0].in_order()
    assert [[(group[0][0], len(group)) for group in piece.groups] for piece in pieces] == frames


def test_eight_recipients_are_served_in_binding_order():
    bench = bench_for("fpga")
    operation = Operation(bench, 400, Shape((FP32,) * 8)).start()
    operation.deliver(operation.children[::-1])
    operation.conclude()
    results = [frame for _, frame in bench.frames if frame[15] == 3]
    seen = [(frame[5] - 10, int.from_bytes(frame[38:42]), len(frame)) for frame in results]
    sizes = (60 + 1408, 60 + 4 * 48)
    assert seen == [(rank, rank + 1 + n, sizes[n]) for rank in range(8) for n in range(2)]


def test_control_works_on_port_0_and_data_on_its_bindings_port():
    bench = bench_for("fpga")
    switch, operation = bench.setup.target.switch, Operation(bench, shape=Shape(root=0))
    first, second = operation.children
    second.binding = second.binding._replace(local_port=1)
    switch.receive(operation.request(Command.STAGE), Hop(1), 0)
    assert (switch.outbox, switch.drops) == ([], {"V8": 1})
    operation.start().deliver([first, second])
    operation.expect_no_output("from the wrong port")
    assert switch.drops["V22"] == 1
    switch.receive(second.frame(), Hop(1), 0)
    bench.barrier()
    operation.conclude()


def test_a_context_never_expires():
    bench = bench_for("u280")
    operation = Operation(bench).start()
    bench.listen(lambda: False, 1e6)
    operation.finish()
    assert not bench.completes


def test_a_build_below_mtu_576_drops_all_control():
    bench = bench_for("LINK_MTU=575")
    bench.send(bench.control(bench.new_key(), Command.ABORT))
    assert bench.setup.target.receive(10) == []


def test_a_narrow_link_acts_as_link_mtu():
    bench = bench_for("u280")
    bench.setup.target.switch.station.port_mtus[0] = 1450
    bench.expect(Operation(bench).request(Command.STAGE), ControlStatus.NO_RESOURCE)
    Operation(bench, shape=Shape(mtu=576)).run()
