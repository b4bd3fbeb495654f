"""What the dissector takes from other frames: widths, stream rules, links and retransmissions."""

import json
import random

from scapy.layers.inet import ICMP, IP
from scapy.layers.l2 import CookedLinux, Ether
from scapy.utils import wrpcap

from prism.capture.reader import Capture
from prism.wire import NumberGroup, Prism, Result
from tests.dissector.frames import RANKS, ack, data, datagram, progress, request, result, stage
from tests.support import shared

LINKS = "prism.response_in prism.response_to prism.retransmission_of"
OTHER_NODE = "02:00:00:00:01:00"


def test_the_width_is_that_of_the_stage_that_the_node_accepted(tshark):
    def sent(bits):
        return result("KULISCH", [1.5], kulisch_bits=bits)

    frames = [sent(279), stage(kulisch_bits=320), ack(1), sent(320)]
    frames += [stage(2, kulisch_bits=400), ack(2, "BAD_STATE"), sent(320)]
    frames += [request("RELEASE", 4), ack(4), stage(kulisch_bits=512), sent(512)]
    path = tshark.capture(frames)
    for passes in ([], ["-2"]):
        names = "prism.value prism.kulisch_bits prism.stage_in prism.rule"
        assert tshark.columns(path, names, "-Y", "prism.opcode == 3", *passes) == [
            ("1.5", "279", "", ""),
            ("1.5", "320", "2", ""),
            ("1.5", "320", "2", ""),
            ("1.5", "512", "10", ""),
        ]
    assert tshark.matching(path, "prism.retransmission") == [4, 7]


def test_frames_are_held_to_their_staged_context(tshark):
    cases = [
        ("", data()),
        ("", data(99, flags="LAST")),
        ("V3", data(groups=[NumberGroup(values=[0] * 133)])),
        ("V22", data(stream_id=3)),
        ("V22", data(destination_endpoint=12)),
        ("V22", data(source_endpoint=2)),
        ("V22", data(source=RANKS[1])),
        ("V23", data(layer=Result)),
        ("V24", data(groups=[NumberGroup(format="FP16")])),
        ("V25", data(99)),
        ("V25", data(98, flags="LAST")),
        ("V25", data(100, flags="LAST")),
    ]
    path = tshark.capture([stage(mtu=576), *(frame for _, frame in cases)])
    assert tshark.columns(path, "prism.rule")[1:] == [(rule,) for rule, _ in cases]
    assert tshark.matching(path, "prism.invalid") == list(range(4, 14))


def test_a_length_that_may_be_the_captures_doing_is_only_a_warning(tshark):
    path = tshark.capture([request("COMMIT", 2), bytes(ack(2))[:48], bytes(data()) + b"abcd"])
    assert tshark.matching(path, "prism.artefact && !prism.invalid") == [2, 3]
    assert tshark.columns(path, "prism.response_to")[1] == ("1",)


def test_requests_link_to_their_own_nodes_ack(tshark):
    frames = [stage(), stage(node=OTHER_NODE), ack(1, node=OTHER_NODE), stage(), ack(1)]
    assert tshark.columns(tshark.capture(frames), LINKS, "-2") == [
        ("", "", ""),
        ("3", "", ""),
        ("", "2", ""),
        ("5", "", "1"),
        ("", "4", ""),
    ]


def test_progress_answers_what_it_names_and_what_its_watermark_covers(tshark):
    frames = [data(0), data(1), data(0, rank=1), data(3), progress(3, 2)]
    frames += [data(1), progress(1, 2, status="DUPLICATE")]
    assert tshark.columns(tshark.capture(frames), LINKS, "-2") == [
        ("5", "", ""),
        ("5", "", ""),
        ("", "", ""),
        ("5", "", ""),
        ("", "4", ""),
        ("7", "", "2"),
        ("", "6", ""),
    ]


def test_retransmissions_are_found_in_any_interleaving(tshark):
    chance, sent, following = random.Random(1), [], [0, 0]
    while len(sent) < 300:
        rank = chance.randrange(2)
        for _ in range(chance.randrange(1, 6)):
            late = chance.random() < 0.2
            following[rank] += 0 if late else chance.choice([1, 1, 1, 2])
            sent.append((chance.randint(0, following[rank]) if late else following[rank], rank))
    firsts = [sent.index(frame) + 1 for frame in sent]
    expected = [("" if first == n else str(first),) for n, first in enumerate(firsts, 1)]
    path = tshark.capture(data(*frame) for frame in sent)
    assert tshark.columns(path, "prism.retransmission_of") == expected


def test_outside_captures_break_no_rule_and_repeat_frames_only_after_loss(tshark):
    paths = sorted(shared("vectors/captures").glob("*.pcap"))
    frames = [frame.data for path in paths for frame in Capture(path)]
    names = "prism.job_id prism.rule prism.retransmission_of prism.opcode prism.response_to"
    rows = tshark.columns(tshark.capture(frames), names)
    assert not any(rule for _, rule, *_ in rows)
    assert all(answered for *_, opcode, answered in rows if opcode == "4")
    stories = [json.loads(path.with_suffix(".json").read_text()) for path in paths]
    lossy = {story["parameters"]["job_id"] for story in stories if story["faults"]["lost"]}
    assert {int(job) for job, _, original, *_ in rows if original} == lossy


def test_a_datagram_of_many_frames_is_split_on_any_port(tshark):
    burst = datagram([data(0), data(1), data(2)], 40123)
    refusal = Ether(src=RANKS[0], dst=RANKS[1]) / IP(src="127.0.0.1") / ICMP(type=3) / burst[IP]
    path = tshark.capture([burst, refusal, datagram([progress(2, 3), data(1)], 4789)])
    names = f"prism.packet_id prism.rule {LINKS}"
    assert tshark.columns(path, names, "-2", "-Y", "!icmp") == [
        ("0,1,2", "", "3,3,3", "", ""),
        ("2,1", "", "", "1", "1"),
    ]


def test_a_cooked_capture_keeps_its_widths_and_shows_no_false_retransmission(tshark, tmp_path):
    frames = [stage(kulisch_bits=320), stage(kulisch_bits=320), data(), data()]
    frames.append(result("KULISCH", [2], kulisch_bits=320))
    header = CookedLinux(lladdrtype=1, lladdrlen=6, src=b"\2rank\0", proto=0x88B5)
    wrpcap(str(tmp_path / "any.pcap"), [header / bytes(frame[Prism]) for frame in frames])
    rows = tshark.columns(tmp_path / "any.pcap", "prism.value _ws.expert.message")
    assert rows == [("", ""), ("", ""), ("0", ""), ("0", ""), ("2", "")]
