import pytest
from scapy.layers.l2 import Ether

from prism.protocol.machine import Hop
from prism.wire import Context, Control, Progress, Result
from prism.wire.codes import ControlStatus, ProgressStatus
from tests.protocol.bench import Bench, control, data, setup_frames
from tests.support import shared_lines


def layers(frames, layer):
    return [packet[layer] for packet in map(Ether, frames) if layer in packet]


def results(frames):
    return [value for result in layers(frames, Result) for value in result.groups[0].values]


@pytest.mark.parametrize(
    ("frame", "hop", "reason"),
    [
        (data(1, [9])[:62], "here", "V2"),
        (data(1, [9])[:14] + b"IEC 61850 and others share this EtherType".ljust(46), "here", "V1"),
        (data(1, [9], key={"operation_generation": 7}), "here", "V21"),
        (data(1, [9], source="02:00:00:00:00:66"), "here", "V22"),
        (data(0, [9]), "elsewhere", "V22"),
        (data(1, [9], format="FP16"), "here", "V24"),
        (data(1, [9, 9]), "here", "V25"),
        (data(0, [9]), "here", "duplicate"),
        (control("ABORT").replace(b"PRIS\xff", b"PRIS\x66"), "here", "V8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stray_frame_is_counted_by_reason_and_changes_no_sum(frame, hop, reason):
    bench = Bench([*setup_frames(), data(0, [1])])
    assert not results(bench.send(frame, hop=Hop(0, hop)))
    assert bench.switch.drops == {reason: 1}
    assert results(bench.send(data(1, [2]))) == [3, 3]


def test_outside_invalid_frames_get_no_answer():
    bench = Bench(setup_frames())
    frames = [bytes.fromhex(case["hex"]) for case in shared_lines("vectors/frames_invalid.jsonl")]
    assert bench.send(*frames) == []
    assert bench.switch.drops.total() == len(frames)


def test_requests_past_the_limits_get_no_resource_and_allocate_nothing():
    bench = Bench()
    huge = Context(element_count=2**32 - 1, window_bytes=2**32 - 1)
    half = Context(element_count=2**32 - 1, window_bytes=64 << 20)
    stages = [control("STAGE", c, operation_id=n) for n, c in enumerate([huge, half, half, half])]
    statuses = [ack.control_status for ack in layers(bench.send(*stages), Control)]
    assert statuses == [ControlStatus.NO_RESOURCE, 0, 0, ControlStatus.NO_RESOURCE]


def test_a_full_window_keeps_room_for_the_frame_that_fills_its_hole():
    bench = Bench(setup_frames(element_count=9, window_intervals=6))
    answers = bench.send(*(data(0, [at], at, last=False) for at in (1, 2, 3, 0, 3)))
    accepted, retry = ProgressStatus.ACCEPTED, ProgressStatus.RETRY
    progress = layers(answers, Progress)
    assert [each.status for each in progress] == [accepted, accepted, retry, accepted, retry]
    assert [(hole.hole_first, hole.hole_end) for hole in progress[1].holes] == [(0, 1)]
    assert (progress[-1].cumulative_element, progress[-1].credit_intervals) == (3, 0)
    # The other rank's values free the credit, and the switch says so unasked.
    update = layers(bench.send(data(1, [0, 0, 0], last=False)), Progress)[0]
    assert (update.source_endpoint, update.credit_intervals) == (10, 3)


def test_a_context_lives_as_long_as_its_commit_is_repeated():
    stage, commit = setup_frames()
    bench = Bench([stage, commit])
    for _ in range(5):
        bench.send(commit, wait=20)
    assert bench.switch.contexts
    bench.send(wait=20)
    assert not bench.switch.contexts
    assert layers(bench.send(commit), Control)[0].control_status == ControlStatus.BAD_STATE
