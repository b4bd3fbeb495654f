"""Frames that are read together get the verdict and the values that they get one by one."""

import numpy as np
import pytest

from prism.capture.decode import decoded_frames
from prism.capture.findings import Findings
from prism.capture.operations import Row
from prism.capture.reader import Capture
from prism.capture.runs import Assumptions
from prism.capture.sorter import Sorter
from prism.errors import FrameError
from prism.wire.codes import ANY_FORMAT
from prism.wire.convoy import Convoy
from prism.wire.frames import decode
from tests.capture.helpers import crafted, findings, operation, save, verified

MIXED = (
    "result: {groups: [{format: int8, values: [3]}, {format: kulisch, values: [0.5, -0]}, "
    "{format: bf16, values: [1, 2, 3]}, {values: [1.5]}, {format: int8, values: [1, 2, 3]}]}"
)
AUTO = "elements: 2000, output: auto, progress: false"
FIRST_RESULT = 17  # of that operation


def accepts(read, *arguments):
    try:
        read(*arguments)
    except FrameError:
        return False
    return True


def test_values_come_in_the_order_of_the_frames():
    frames = crafted(MIXED, "data: {format: fp16, values: [7]}", MIXED)
    values = Convoy(frames, 1500, 279).values(ANY_FORMAT).to_odd_floats()
    each = [3, 0.5, -0.0, 1, 2, 3, 1.5, 1, 2, 3]
    assert values.tobytes() == np.array([*each, 7, *each]).tobytes()


@pytest.mark.parametrize("place", [0, 1])
def test_no_change_to_a_byte_is_judged_unlike_the_codec(place):
    def read(frames):
        Convoy(frames, 1500, 279).values(ANY_FORMAT)

    (good,) = crafted(MIXED)
    changed = [good[:length] for length in range(len(good))] + [good + bytes(4)]
    for at in range(14, len(good)):
        changed += [good[:at] + bytes([new]) + good[at + 1 :] for new in (0, 1, 2, 4, 128, 255)]
    for frame in changed:
        frames = [good, frame] if place else [frame, good]
        assert accepts(read, frames) == accepts(decode, frame, 1500, 279), frame.hex()


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        ("flip: {element: 3, bit: 5}", "SUM"),
        ("patch: {57: '01'}", "V4"),
        ("set: {group_count: 255}", "V19"),
        ("set: {flags: last}", "V25"),
    ],
)
def test_a_fault_among_mixed_frames_names_only_its_frame(tmp_path, damage, rule):
    path = save(tmp_path, operation(AUTO, f"{{select: result, nth: 9, {damage}}}"))
    assert findings(path) == [(FIRST_RESULT + 8, rule)]
    shown = [f for some in decoded_frames(Capture(path), Assumptions()) for f in some]
    assert [f.number for f in shown if f.error] == [FIRST_RESULT + 8] * (rule in ("V4", "V19"))


def test_mixed_frames_may_be_resent_but_not_changed(tmp_path):
    frames = operation(AUTO)
    again = frames[FIRST_RESULT + 2 : FIRST_RESULT + 12]
    assert findings(save(tmp_path, frames[:-2] + again + frames[-2:])) == []
    again[4] = operation(AUTO, "{select: result, nth: 8, flip: {}}")[FIRST_RESULT + 6]
    assert findings(save(tmp_path, frames[:-2] + again)) == [(len(frames) + 3, "STREAM")]


def test_an_invalid_frame_hides_no_wrong_sum_beside_it(tmp_path):
    edits = "{select: result, nth: 3, patch: {60: '07'}}", "{select: result, nth: 9, flip: {}}"
    path = save(tmp_path, operation("elements: 2000, output: kulisch, progress: false", *edits))
    assert findings(path) == [(FIRST_RESULT + 2, "V20"), (FIRST_RESULT + 8, "SUM")]


def test_memory_holds_no_row_for_each_mixed_frame(tmp_path):
    path = save(tmp_path, operation("elements: 20000, output: auto"))
    for each in Sorter(Findings()).operations(Capture(path)):
        longest = max(each.streams.values(), key=lambda stream: stream.frames)
        assert longest.frames > 100 * len(longest.rows) / len(Row._fields) / 2
    assert verified(path).values_checked == 40000


def test_a_cooked_copy_of_a_frame_is_no_other_frame(tmp_path):
    frames = operation(AUTO)
    copies = [bytes(6) + frame[6:] for frame in frames if frame[15] in (2, 3)]
    assert findings(save(tmp_path, frames[:-2] + copies + frames[-2:])) == []
