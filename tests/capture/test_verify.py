"""Verdicts on frames, life cycles and streams."""

import json
import random
import re

import numpy as np
import pytest

from prism import Cluster
from prism.capture import container, sorter, spool
from prism.capture.verify import Verification
from prism.links.faults import Faults
from tests.capture.helpers import (
    REFERENCES,
    SAMPLES,
    crafted,
    findings,
    frames_in,
    operation,
    pcap_bytes,
    reference,
    save,
    verified,
)
from tests.support import prism, shared_lines

# With two ranks, STAGE and COMMIT with their ACKs are frames 1 to 4, DATA is 5, 7 ... 15 and RESULT
# 17, 19 ... 27, each with its PROGRESS. Then come COMPLETE, RELEASE and its ACK.
USUAL = "elements: 800"


@pytest.mark.parametrize("name", REFERENCES)
def test_reference_captures_pass(name):
    path, facts = reference(name)
    verification = Verification(path)
    (summary,) = [each.summary() for each in verification.operations()]
    assert verification.findings.listed() == []
    assert (summary["outcome"], summary["verdict"]) == (facts["outcome"], "pass")
    assert {k: n for k, n in summary["frames"].items() if n} == facts["frame_counts"]


def test_no_invalid_vector_passes_and_no_valid_one_breaks_a_codec_rule(tmp_path):
    for vector in shared_lines("vectors/frames_invalid.jsonl"):
        if vector["mtu"] in range(576, 9217) and vector["kulisch_bits"] in range(8, 4097):
            frame = bytes.fromhex(vector["hex"])
            path = save(tmp_path, [frame])
            result = verified(path, mtu=vector["mtu"], kulisch_bits=vector["kulisch_bits"])
            was_padded = "short, before padding" in result.capture.notes
            is_ours = result.frames and not was_padded
            assert result.verdict == "fail" or not is_ours, vector["name"]
    for vector in shared_lines("vectors/frames_valid.jsonl"):
        path = save(tmp_path, [bytes.fromhex(vector["hex"])])
        for options in ({}, {"mtu": vector["mtu"], "kulisch_bits": vector["kulisch_bits"]}):
            rules = {rule for _, rule in findings(path, **options)}
            assert rules <= {"UNCHECKED", "V8", "CONTROL"}, vector["name"]


def test_each_bad_frame_is_named_with_its_rule():
    rules = [1, 2, 4, 5, 6, 10, 16, 18, 19, 22, 24, 25, 26]
    expected = [(frame, f"V{rule}") for frame, rule in enumerate(rules, 5)]
    assert findings(SAMPLES / "bad_frames.pcap") == expected


@pytest.mark.parametrize(
    ("edit", "frame", "rule"),
    [
        ("{select: commit, set: {control_status: 1}}", 3, "V8"),
        ("{select: release, set: {source_mac: '02:00:00:00:00:99'}}", 30, "V8"),
        ("{select: stage, set: {mtu: 576}}", 5, "V3"),
        ("{select: stage, set: {kulisch_bits: 278}}", 1, "ADMISSION"),
        ("{select: stage, set: {role: leaf}}", 1, "ADMISSION"),
        ("{select: ack, set: {control_status: no_resource}}", 4, "CONTROL"),
        ("{select: ack, nth: 2, set: {control_status: bad_state}}", 5, "V21"),
        ("{select: ack, nth: 2, set: {source_endpoint: 1}}", 4, "CONTROL"),
        ("{select: data, set: {destination_mac: '02:00:00:00:00:99'}}", 5, "V21"),
        ("{select: data, set: {source_endpoint: 2}}", 5, "V22"),
        ("{select: result, set: {destination_mac: '02:00:00:00:00:0b'}}", 17, "V21"),
        ("{select: data, set: {opcode: result}}", 5, "V23"),
        ("{select: data, nth: 3, set: {flags: 0}}", 9, "V25"),
        ("{select: result, set: {flags: last}}", 17, "V25"),
        ("{select: data, nth: 3, set: {packet_id: 0}}", 9, "STREAM"),
        ("{select: data, nth: 2, set: {first_element: 362}}", 7, "STREAM"),
        ("{select: progress, set: {cumulative_element: 801}}", 6, "PROGRESS"),
        ("{select: progress, set: {flags: complete}}", 6, "PROGRESS"),
        ("{select: progress, set: {packet_id: 3}}", 6, "PROGRESS"),
        ("{select: progress, set: {stream_id: 1}}", 6, "V22"),
    ],
)
def test_a_fault_is_found_at_its_frame(tmp_path, edit, frame, rule):
    assert findings(save(tmp_path, operation(USUAL, edit)))[0] == (frame, rule)


def test_data_before_commit_and_nodes_that_disagree(tmp_path):
    frames = operation()
    frames.insert(2, frames.pop(4))
    assert findings(save(tmp_path, frames)) == [(3, "V21")]
    edit = "{select: stage, nth: 2, set: {element_count: 9}}"
    assert (3, "TREE") in findings(save(tmp_path, operation("tree: 2x2, elements: 8", edit)))


def test_a_fault_inside_a_long_run_of_frames_names_only_its_frame(tmp_path):
    settings = "elements: 2000, output: kulisch, progress: false"
    frames = operation(settings, "{select: result, nth: 20, patch: {60: '07'}}")
    assert findings(save(tmp_path, frames)) == [(4 + 12 + 20, "V20")]
    frames = operation("elements: 9000", "{select: progress, nth: 12, set: {packet_id: 99}}")
    assert findings(save(tmp_path, frames)) == [(4 + 24, "PROGRESS")]


def test_capability_pages_must_not_repeat_a_tuple(tmp_path):
    pages = [f"caps_response: {{fragment_index: {n}, fragment_count: 2}}" for n in (0, 1)]
    assert findings(save(tmp_path, crafted("caps_query", *pages))) == [(3, "V14")]
    assert verified(save(tmp_path, crafted("caps_query", pages[0]))).verdict == "pass"


@pytest.mark.parametrize(
    "edit",
    [
        "{select: data, nth: all, repeat: 3}",
        "{select: result, nth: 2, repeat: 2}",
        "{select: progress, nth: all, drop: true}",
        "{select: ack, nth: all, drop: true}",
        "{select: commit, repeat: 4}",
        "{select: complete, drop: true}",
        "{select: release, set: {control_command: abort}}",
    ],
)
def test_loss_duplicates_and_renewals_are_legal(tmp_path, edit):
    assert findings(save(tmp_path, operation(USUAL, edit))) == []


def test_clean_endings_are_legal(tmp_path):
    assert verified(SAMPLES / "abort.pcap").totals()["outcomes"] == {"aborted": 1}
    refused = crafted("stage", "ack: {control_status: no_resource}")
    void = "{flags: [last, accumulation_inexact], groups: []}"
    voided = crafted("stage", "commit", f"data: {void}", f"result: {void}", "release")
    for frames, outcome in ((refused, "refused"), (voided, "void")):
        totals = verified(save(tmp_path, frames)).totals()
        assert (totals["verdict"], totals["outcomes"]) == ("pass", {outcome: 1})


ABORTED = "{select: release, set: {control_command: abort}}"


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        (["{select: data, nth: 2, drop: true}"], "DATA from rank 0 .* lacks elements 363 to 725"),
        (["{select: result, nth: last, drop: true}"], "RESULT from .* to rank 1 lacks"),
        (["{select: data, nth: all, drop: true}"], "lacks elements 0 to 799"),
        (["{select: data, nth: 2, drop: true}", ABORTED], "element 363"),
        (["{select: stage, drop: true}"], "STAGE .* not in the capture.* streams alone"),
        (["{select: commit, drop: true}"], "answers transaction 2"),
    ],
)
def test_what_is_missing_is_never_passed(tmp_path, edits, reason):
    done = verified(save(tmp_path, operation(USUAL, *edits)))
    assert done.verdict == "inconclusive"
    assert re.search(reason, done.findings.listed()[0].message)


def test_no_part_of_an_operation_passes_until_all_its_values_are_there(tmp_path):
    frames = operation("tree: 2x2, elements: 3")
    last_result = max(at for at, frame in enumerate(frames) if frame[15] == 3)
    for count in range(len(frames)):
        expected = "pass" if count > last_result else "inconclusive"
        assert verified(save(tmp_path, frames[:count])).verdict == expected, count


def test_a_capture_at_one_switch_of_a_tree(tmp_path):
    frames = operation("tree: 2x2, elements: 50")
    for mac, verdict in (("025052495300", "pass"), ("025052495401", "inconclusive")):
        nearby = [frame for frame in frames if bytes.fromhex(mac) in (frame[:6], frame[6:12])]
        assert verified(save(tmp_path, nearby)).verdict == verdict


def test_runs_with_one_key_joined_end_to_end(tmp_path):
    frames = operation("elements: 9000, seed: 1") + operation("elements: 7000, seed: 2")
    totals = verified(save(tmp_path, frames)).totals()
    assert (totals["verdict"], totals["outcomes"]) == ("pass", {"completed": 2})


@pytest.mark.parametrize("seed", range(4))
def test_our_own_clusters_pass_under_faults(tmp_path, seed):
    path, faults = tmp_path / "run.pcap", Faults(loss=0.1, duplicate=0.1, reorder=0.1)
    inputs = np.random.default_rng(seed).standard_normal((4, 1500), np.float32)
    with Cluster("2x2", "sim", mtu=576, faults=faults, seed=seed, pcap=path) as cluster:
        for _ in range(5):
            cluster.allreduce(inputs)
        cluster.allreduce(inputs[:, :200], "auto", partial="auto", root=seed)
        cluster.allreduce(inputs, accumulator="fp32_arrival")
    totals = verified(path).totals()
    assert (totals["findings"], totals["outcomes"]["completed"]) == ([], 7)


def test_a_rank_that_sends_partials_is_an_input(tmp_path):
    rank = "{peer_kind: prism, rank_id: 0xffff, original_terms: 2, formats: kulisch}"
    frames = crafted(
        f"stage: {{role: root, bindings: [{rank}]}}",
        "commit",
        "data: {format: kulisch, values: [16777217]}",
        "result: {values: [16777216]}",
    )
    assert verified(save(tmp_path, frames)).totals()["values_checked"] == 1
    assert findings(save(tmp_path, frames)) == []


def test_small_buffers_give_the_same_report(tmp_path, monkeypatch):
    entries = [f"operation: {{elements: {4000 + n}, seed: {n}}}" for n in range(12)]
    entries[7] = "operation: {elements: 9000, edits: [{select: result, nth: 30, flip: {}}]}"
    path = save(tmp_path, crafted(*entries))
    usual = verified(path).totals()
    assert usual["finding_counts"] == {"SUM": 1}
    monkeypatch.setattr(container, "CHUNK_BYTES", 20_001)
    monkeypatch.setattr(sorter, "_LINGER_RECORDS", 30)
    monkeypatch.setattr(spool, "_IN_MEMORY_BYTES", 10_000)
    monkeypatch.setattr(spool, "_SEGMENT_BYTES", 50_000)
    monkeypatch.setattr(spool, "_TABLE_CELLS", 20)
    assert verified(path).totals() == usual


def test_damaged_frames_never_crash_it(tmp_path):
    generator = random.Random(1)
    sources = [frames_in(SAMPLES / f"{name}.pcap") for name in ("tree", "auto", "arrival", "loss")]
    verdicts = set()
    for _ in range(400):
        frames = list(generator.choice(sources))
        for _ in range(generator.choice((1, 1, 4))):
            at = generator.randrange(len(frames))
            frame = bytearray(frames[at])
            frame[generator.randrange(min(len(frame), 150))] = generator.choice((0, 1, 2, 128, 255))
            frames[at] = bytes(frame)
        verdicts.add(verified(save(tmp_path, frames)).verdict)
    assert verdicts == {"pass", "fail", "inconclusive"}


def test_the_command(tmp_path):
    report = json.loads(prism("verify", SAMPLES / "wrong_sum.pcap", "--json", status=1).stdout)
    (finding,) = report["findings"]
    assert (finding["frame"], finding["rule"], finding["element"]) == (19, "SUM", 370)
    assert int(finding["expected"], 16) ^ int(finding["seen"], 16) == 1
    assert report["operations"][0]["bytes"]["DATA"] == 2 * (2 * 1512 + 356)
    empty = prism("verify", "-", "--json", input=pcap_bytes([]), text=False, status=3)
    assert json.loads(empty.stdout)["verdict"] == "inconclusive"
    (tmp_path / "notes.txt").write_text("this is no capture, whatever its length")
    assert "not a pcap" in prism("verify", tmp_path / "notes.txt", status=2).stderr


def test_the_plot_marks_the_fault(tmp_path):
    pytest.importorskip("matplotlib")
    capture = tmp_path / "a$\\<b>.pcap"
    capture.write_bytes((SAMPLES / "wrong_sum.pcap").read_bytes())
    prism("verify", capture, "--plot", tmp_path / "plot.svg", status=1)
    picture = (tmp_path / "plot.svg").read_text()
    assert "fault" in picture and "rank 1" in picture and "<b>" not in picture


def test_contexts_that_share_their_children_are_described_once(tmp_path):
    def node(level, side):
        return f"02:00:00:00:{level:02x}:{side:02x}"

    def stage(level, side):
        mac = node(level, side)
        bindings = ", ".join(
            f"{{local_endpoint: {n}, peer_kind: prism, rank_id: 0xffff, "
            f"peer_mac: {node(level + 1, n)}}}"
            for n in (0, 1)
        )
        return f"stage: {{destination_mac: {mac}, role: root, bindings: [{bindings}]}}"

    frames = crafted(*(stage(level, side) for level in range(40) for side in (0, 1)))
    (examination,) = Verification(save(tmp_path, frames)).operations()
    assert examination.summary()["tree"].count("ROOT") == 80
