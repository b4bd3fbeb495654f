import re
from collections import Counter

import pytest

from prism.capture.conform.runner import choose, run_cases
from prism.capture.target import SimulatedTarget, open_target
from prism.errors import InputError, LinkError
from prism.protocol.hardware import parse_profile
from tests.conform.faults import FAULTS, Faulty
from tests.conform.model_node import ModelNode


def run(target, profile, *patterns):
    profile = parse_profile(profile)
    return list(run_cases(target, profile, choose(profile, patterns), timeout=30))


def failures(outcomes):
    return {each.case.name: each.detail for each in outcomes if each.verdict == "failed"}


@pytest.mark.parametrize(
    ("profile", "link", "least"),
    [
        ("software", "sim", 365),
        ("software,PROGRESS_EVERY_FRAME=1", "sim", 365),
        ("fpga", "sim", 345),
        ("u280", "sim", 320),
        ("fpga,LINK_MTU=576,MAX_CHILDREN=3,NUM_PORTS=8,EXACT_BANKS=4", "sim", 330),
        ("u280,MAX_CHILDREN=1", "sim", 45),
        ("software", "udp", 365),
        ("u280", "shm", 320),
    ],
)
def test_our_profiles_pass_and_are_left_clean(profile, link, least):
    with open_target(link, profile=profile) as target:
        outcomes = run(target, profile)
    assert failures(outcomes) == {}
    assert Counter(each.verdict for each in outcomes)["passed"] >= least
    assert not target.switch.contexts


def test_a_switch_that_streams_as_the_reference_model_passes():
    outcomes = run(SimulatedTarget(ModelNode()), "software")
    assert failures(outcomes) == {}
    skipped = [each.case.name for each in outcomes if each.verdict == "skipped"]
    assert skipped == ["admission.too-many-elements"]


def test_a_back_end_must_refuse_the_tuples_that_it_does_not_list():
    with open_target(backend="aie") as target:
        outcomes = run(target, "software", "tuple.fp32-fp32-arrival-auto", "fp16-double-rounding")
    assert {each.verdict for each in outcomes} == {"passed"}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_planted_fault_is_caught(fault):
    target = fault()
    assert fault.caught_by in failures(run(target, fault.profile, fault.caught_by))
    assert not target.switch.contexts


def test_the_harness_of_the_faults_has_none_itself():
    patterns = [fault.caught_by for fault in FAULTS if fault.profile == Faulty.profile]
    assert failures(run(Faulty(), Faulty.profile, *patterns)) == {}


def test_a_wrong_sum_is_explained():
    [fault] = [each for each in FAULTS if each.__name__ == "RoundsToFloat32First"]
    assert failures(run(fault(), "u280", fault.caught_by))[fault.caught_by] == (
        "element 0 for child 10 is FP16 1.0 (0x3c00), not 1.0009765625; "
        "its terms are 1.00048828125, 9.313225746154785e-10"
    )


@pytest.mark.parametrize(
    ("actual", "expected", "case"),
    [
        ("fpga", "u280", "admission.too-many-children"),
        ("u280", "fpga", "tuple.fp32-fp32-arrival-fp32-fp32"),
        ("software", "fpga", "result.frame-size-fp32-mtu-1500"),
    ],
)
def test_expectations_follow_the_chosen_profile(actual, expected, case):
    with open_target(profile=actual) as target:
        assert case in failures(run(target, expected, case))


def test_an_fpga_is_not_held_to_the_software_profile():
    with open_target(profile="u280") as target, pytest.raises(InputError, match="--profile"):
        run(target, "software")


def test_a_switch_with_another_mac_is_not_there():
    with open_target(switch_mac=bytes(6)) as target, pytest.raises(LinkError, match="--switch-mac"):
        run(target, "software")


def test_the_run_ends_when_the_switch_dies():
    class Dies(Faulty):
        frames = 0

        def inbound(self, frame):
            self.frames += 1
            return frame if self.frames < 20 else None

    outcomes = run(Dies(), "u280")
    assert len(failures(outcomes)) == 1
    assert outcomes[-1].detail == "the switch has stopped answering"


def test_an_interrupted_run_leaves_nothing_installed():
    class Interrupted(Faulty):
        def inbound(self, frame):
            if frame[15] == 2:
                assert self.switch.contexts
                raise KeyboardInterrupt
            return frame

    target = Interrupted()
    with pytest.raises(KeyboardInterrupt):
        run(target, "u280", "whole-life")
    assert not target.switch.contexts


@pytest.mark.parametrize(
    ("profile", "unreached"), [("software", set()), ("u280", {14, 15, 20, 26})]
)
def test_cases_have_distinct_names_and_reach_every_rule(profile, unreached):
    names = [case.name for case in choose(parse_profile(profile))]
    assert len(set(names)) == len(names) >= 80
    rules = {int(number) for number in re.findall(r"validity\.V(\d+)", " ".join(names))}
    assert rules == set(range(1, 27)) - unreached
