"""Particular turns of events, each of which once went wrong under some seed."""

import numpy as np
import pytest

from prism.cluster.calls import Request
from prism.cluster.simulation import Simulation
from prism.cluster.spec import ClusterSpec
from prism.errors import MemberLostError
from prism.protocol.machine import Hop
from prism.wire.codes import Command
from prism.wire.frames import decode


def cluster(tree, **options):
    simulation = Simulation(ClusterSpec.uniform(tree, "sim", **options))
    wait(simulation, 0.01)
    return simulation


def wait(simulation, seconds):
    simulation.network.run(latest=simulation.network.now + seconds)


def call(simulation, rank, value, timeout=5):
    request = Request(simulation.spec.tree.ranks)
    request.of_array(np.float32(value), None, None, None, timeout, {})
    simulation.begin(rank, request.call)
    return request.call


def test_a_first_call_lost_with_the_manager_is_not_paired_with_another_ranks_second():
    simulation = cluster(2)
    lost = call(simulation, 0, 1)
    simulation.kill("manager")
    wait(simulation, 0.01)
    simulation.start("manager")
    wait(simulation, 0.01)
    calls = [call(simulation, 1, 2), call(simulation, 0, 10), call(simulation, 1, 20)]
    wait(simulation, 1)
    assert isinstance(lost.error, MemberLostError) and isinstance(calls[0].error, MemberLostError)
    assert calls[1].result == calls[2].result == 30


def test_a_restarted_rank_that_reaches_a_new_manager_first_takes_up_the_others_numbers():
    simulation = cluster(2)
    calls = [call(simulation, rank, 1) for rank in (0, 1)]
    wait(simulation, 0.1)
    for name in ("manager", "rank0"):
        simulation.kill(name)
    for name in ("rank0", "manager"):
        simulation.start(name)
    calls += [call(simulation, 0, 5)]
    wait(simulation, 0.1)
    calls += [call(simulation, 1, 6)]
    wait(simulation, 0.1)
    assert [each.result for each in calls] == [2, 2, 11, 11]


@pytest.mark.parametrize(
    ("profile", "restart"), [("software", False), ("fpga", False), ("fpga", True)]
)
def test_a_stage_that_outlives_its_abort_or_its_manager_does_not_block_later_keys(profile, restart):
    simulation = cluster(1, profile=profile)
    receivers, process = simulation.network.receivers, simulation.processes["root"]
    deliver, held = receivers[process.address], []

    def hold_stages(arrivals):
        late = [a for a in arrivals if decode(a[0]).header.control_command == Command.STAGE]
        held.extend(late)
        deliver([each for each in arrivals if each not in late])

    receivers[process.address] = hold_stages
    abandoned = call(simulation, 0, 1, timeout=0.01)
    wait(simulation, 0.1)
    receivers[process.address] = deliver
    if restart:
        simulation.kill("manager")
        simulation.start("manager")
        wait(simulation, 0.1)
    deliver([(held[0][0], Hop(0, "late"))])
    assert abandoned.error and len(simulation.switch("root").contexts) == (not restart)
    later = call(simulation, 0, 2)
    wait(simulation, 1)
    assert later.result == 2


def test_a_rank_with_no_terms_gets_the_real_type_and_not_the_foreseen_one():
    simulation = cluster(2)
    for term in [np.float16([1, 2])] * 4 + [np.float32([0.1, 0.2])]:
        calls = [Request(range(2)).of_terms(t, None, None, 5, {}).call for t in ([], [term])]
        simulation.run_calls(calls, lambda: None)
        wait(simulation, 0.1)
        assert [each.result.tobytes() for each in calls] == [term.tobytes()] * 2
