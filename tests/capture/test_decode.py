import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from prism.capture import decode, export, listing
from prism.capture.reader import Capture
from prism.capture.runs import Assumptions
from tests import oracle
from tests.capture.helpers import (
    REFERENCES,
    SAMPLES,
    crafted,
    operation,
    pcap_bytes,
    reference,
    save,
)
from tests.support import prism, shared_lines

THEIR_NAMES = {"opcode": "packet_class", "control_command": "command", "body_bytes": "body_length"}


def decoded(path, *assumed):
    return [f for some in decode.decoded_frames(Capture(path), Assumptions(*assumed)) for f in some]


def test_fields_are_those_of_the_vectors(tmp_path):
    for vector in shared_lines("vectors/frames_valid.jsonl"):
        path, theirs = save(tmp_path, [bytes.fromhex(vector["hex"])]), vector["fields"]
        (frame,) = decoded(path, vector["kulisch_bits"], vector["mtu"])
        fields = json.loads(json.dumps(listing.fields(frame)))
        ours = {THEIR_NAMES.get(name, name): value for name, value in fields.items()}
        common = ours.keys() & theirs.keys() - {"groups", "context"}
        assert len(common) >= 14 and {n: ours[n] for n in common} == {n: theirs[n] for n in common}
        groups = [(g["format"], g["count"], g["values"]) for g in theirs.get("groups", ())]
        assert [tuple(group.values()) for group in ours.get("groups", ())] == groups
        assert ours["packet_class"] in "".join(listing.detail(frame))


def test_invalid_vectors_are_shown_with_their_bytes(tmp_path):
    frames = [bytes.fromhex(each["hex"]) for each in shared_lines("vectors/frames_invalid.jsonl")]
    invalid = [f for f in decoded(save(tmp_path, frames)) if "error" in listing.fields(f)]
    assert len(invalid) > len(frames) // 2
    assert all("INVALID V" in next(listing.detail(frame)) for frame in invalid)


def test_the_width_comes_from_the_stage_or_else_from_the_frame(tmp_path):
    frames = crafted(
        "stage: {kulisch_bits: 400}", "data: {format: kulisch, values: [1*2**-149, -3]}"
    )
    for some in (frames, frames[1:]):
        line = decode.line(decoded(save(tmp_path, some))[-1])
        assert line.endswith("count=2 LAST KULISCH [1.401298464324817e-45, -3.0]")


def test_filters(tmp_path):
    path = save(tmp_path, crafted("operation: {elements: 1}", "operation: {elements: 2, key: 9}"))
    lines = prism("decode", path, "--json", "--class", "data,RESULT", "--operation", "9/*").stdout
    shown = [(f["opcode"], f["job_id"]) for f in map(json.loads, lines.splitlines())]
    assert shown == [("DATA", 9)] * 2 + [("RESULT", 9)] * 2
    assert "choose control" in prism("decode", path, "--class", "ack", status=2).stderr
    done = prism("decode", path, "--export", tmp_path / "a.npz", status=2)
    assert "--operation" in done.stderr and not (tmp_path / "a.npz").exists()


def test_a_frame_is_printed_before_the_pipe_closes():
    command = [sys.executable, "-m", "prism", "decode", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(pcap_bytes(crafted("commit")))
        process.stdin.flush()
        assert b"COMMIT" in process.stdout.readline()
    assert process.returncode == 0


@pytest.mark.parametrize("name", REFERENCES)
def test_exported_arrays_are_the_recorded_ones(name):
    path, facts = reference(name)
    arrays, missing = export.operation_arrays(path)
    for rank, given in facts["inputs"].items():
        expected = oracle.from_hex(given["format"], given["values"])
        assert arrays[f"rank{rank}"].dtype == expected.dtype
        assert arrays[f"rank{rank}"].tobytes() == expected.tobytes()
    result = facts["result"]
    if result and result["format"] in oracle.TYPES:
        assert arrays["result"].tobytes() == oracle.from_hex(*result.values()).tobytes()
    elif result and arrays["result"].ndim == 2:
        sums = oracle.true_sums([arrays[f"rank{rank}"] for rank in facts["inputs"]])
        bits = facts["parameters"]["kulisch_bits"]
        assert arrays["result"].tobytes() == b"".join(oracle.element(s, bits) for s in sums)
    assert not (result and missing)


def test_export_keeps_bfloat16_and_leaves_out_what_is_not_whole(tmp_path):
    for name in ("a.safetensors", "a.npz"):
        prism("decode", SAMPLES / "bf16.pcap", "--export", tmp_path / name)
    exact, wide = load_file(tmp_path / "a.safetensors"), np.load(tmp_path / "a.npz")
    assert (
        exact["result"].tobytes() == oracle.expected_sum([exact["rank0"], exact["rank1"]]).tobytes()
    )
    assert wide["result"].tolist() == exact["result"].tolist()
    path = save(tmp_path, operation("elements: 800", "{select: data, drop: true}"))
    assert (
        "left out: rank0" in prism("decode", path, "--export", tmp_path / "b.npz", status=3).stderr
    )
    assert sorted(np.load(tmp_path / "b.npz")) == ["rank1", "result"]
