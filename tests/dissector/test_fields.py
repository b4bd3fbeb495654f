"""Field names, values and rules, against the outside vectors."""

import math
import random
import re
from collections import defaultdict
from fractions import Fraction

import numpy as np
import pytest

from prism.errors import FrameError
from prism.wire import CapabilityPage, Hole
from prism.wire.frames import decode
from tests.dissector.frames import ack, data, progress, request, result, stage
from tests.oracle import TYPES
from tests.support import shared, shared_lines

REFERENCE_FIELDS = {
    "UINT8": "version opcode group_count flags group.format group.flags command control_status "
    "fragment_index fragment_count context.role context.rank_formats binding.peer_kind "
    "binding.flags binding.formats progress.status",
    "UINT16": "group_id group_generation operation_id source_endpoint destination_endpoint "
    "element_count body_bytes stream_id group.elements context.parent context.kulisch_bits "
    "context.manager_port binding.local_endpoint binding.peer_endpoint binding.local_port "
    "binding.rank_id progress.credit_intervals progress.hole_count",
    "UINT32": "operation_generation packet_id first_element transaction_id context.maximum_terms "
    "binding.original_terms progress.cumulative_element progress.credit_bytes "
    "progress.hole_first progress.hole_end",
    "UINT64": "job_id",
    "BOOLEAN": "flags.last flags.accumulation_inexact",
    "BYTES": "unknown group.values group.padding",
    "ETHER": "context.manager_mac binding.peer_mac",
}
# The vectors' names for the numbers that we call something else.
OUR_NAMES = {
    "body_length": "body_bytes",
    "last": "flags.last",
    "accumulation_inexact": "flags.accumulation_inexact",
    "complete": "flags.complete",
    "status": "control_status",
    "cumulative_element": "progress.cumulative_element",
    "credit_intervals": "progress.credit_intervals",
    "credit_bytes": "progress.credit_bytes",
    "context.parent_endpoint": "context.parent",
    "context.maximum_original_terms": "context.maximum_terms",
    "binding.result_enabled": "binding.flags.result",
    "capability.maximum_original_terms": "capability.maximum_terms",
    "capability.maximum_vector_elements": "capability.maximum_elements",
    "capability.maximum_window_intervals": "capability.window_intervals",
    "capability.maximum_window_bytes": "capability.window_bytes",
    "capability.maximum_replay_frames_per_binding": "capability.replay_depth",
}


def number(text):
    return int(text == "True") if text in ("True", "False") else int(text, 0)


def numbers_in(fields):
    context = fields.get("context", {})
    records = [("", fields), ("context.", context)]
    records += [("binding.", binding) for binding in context.get("bindings", ())]
    records += [("capability.", record) for record in fields.get("capabilities", ())]
    records += [("group.", {"elements": group["count"]}) for group in fields.get("groups", ())]
    records += [("progress.hole_", {"first": a, "end": b}) for a, b in fields.get("holes", ())]
    found = defaultdict(list)
    for scope, record in records:
        for name, value in record.items():
            if value is None or isinstance(value, int):
                name = OUR_NAMES.get(scope + name, scope + name)
                found[f"prism.{name}"].append(0xFFFF if value is None else int(value))
    return found


def true_value(format, text):
    if format != "KULISCH":
        dtype = np.dtype(TYPES[format])
        return float(np.frombuffer(bytes.fromhex(text)[::-1], dtype)[0])
    state, *integer = bytes.fromhex(text)
    units = Fraction(int.from_bytes(integer, "little", signed=True), 2**149)
    return [units, math.nan, math.inf, -math.inf, 0.0, -0.0][state]


def exact_value(text):
    parts = re.fullmatch(r"(-?)0x1\.?([0-9a-f]*)p([-+]\d+)", text)
    if not parts:
        return float(text)
    sign, places, exponent = parts.groups()
    return int(f"{sign}1{places}", 16) * Fraction(2) ** (int(exponent) - 4 * len(places))


def to_15_digits(value):
    huge = isinstance(value, Fraction) and abs(value) >= 2**1024
    return f"{(math.inf if value > 0 else -math.inf) if huge else float(value):.15g}"


def test_the_reference_dissectors_names_are_kept(tshark):
    rows = [line.split("\t") for line in tshark.run("-G", "fields").splitlines() if "prism" in line]
    assert ["P", "PRISM NumberGroup Protocol 2.0", "prism_collective"] in [row[:3] for row in rows]
    types = {row[2]: row[3] for row in rows if row[4:5] == ["prism_collective"]}
    for kind, names in REFERENCE_FIELDS.items():
        assert {types[f"prism.{name}"] for name in names.split()} == {f"FT_{kind}"}
    assert "#prism_collective.kulisch_bits: 279" in tshark.run("-G", "defaultprefs")


def test_saved_filters_and_the_info_column_work(tshark):
    void = data(1, groups=[], flags=3)
    path = tshark.capture([stage(), ack(1), data(), progress(0, 1), result("BF16", [1]), void])
    assert [info for (info,) in tshark.columns(path, "_ws.col.Info")] == [
        "CONTROL STAGE",
        "CONTROL ACK",
        "DATA packet=0 first=0 count=1 groups=1",
        "PROGRESS packet=0 cumulative=1",
        "RESULT packet=0 first=0 count=1 groups=1",
        "DATA packet=1 first=1 count=0 groups=0 ACCUMULATION_INEXACT",
    ]
    for expression, frames in {
        'prism.command == "STAGE" && prism.context.role == "SINGLE"': [1],
        'prism.control_status == "OK" && prism_collective': [1, 2],
        'prism.opcode == "DATA" && prism.flags.accumulation_inexact == 1': [6],
        'prism.progress.status == "ACCEPTED" || prism.group.format == "BF16"': [4, 5],
    }.items():
        assert tshark.matching(path, expression) == frames


def test_valid_vectors_give_their_fields_and_values(tshark):
    cases, frames, places = shared_lines("vectors/frames_valid.jsonl"), [], []
    for index, case in enumerate(cases):
        frame = bytearray.fromhex(case["hex"])
        if any(group["format"] == "KULISCH" for group in case["fields"].get("groups", ())):
            frame[16:24] = (index + 1).to_bytes(8)
            case["fields"]["job_id"] = index + 1
            staging = bytes(stage(kulisch_bits=case["kulisch_bits"], mtu=case["mtu"]))
            frames.append(staging[:16] + frame[16:34] + staging[34:])
        places.append(len(frames))
        frames.append(frame)
    packets = tshark.fields(tshark.capture(frames))
    for case, place in zip(cases, places, strict=True):
        packet, name = packets[place], case["name"]
        # A vector knows nothing of the STAGE that gives its width.
        assert set(packet["prism.rule"]) <= ({"V22", "V25"} if packet["prism.stage_in"] else set())
        for field, values in numbers_in(case["fields"]).items():
            assert list(map(number, packet[field])) == values, (name, field)
        groups = case["fields"].get("groups", ())
        values = [(g["format"], true_value(g["format"], v)) for g in groups for v in g["values"]]
        shown = [to_15_digits(float(text)) for text in packet["prism.value"]]
        assert shown == [to_15_digits(value) for _, value in values], name
        exact = [repr(value) for format, value in values if format == "KULISCH"]
        assert [repr(exact_value(text)) for text in packet["prism.value.exact"]] == exact, name


def test_invalid_vectors_get_the_rule_that_the_codec_names(tshark):
    by_setting = defaultdict(list)
    for case in shared_lines("vectors/frames_invalid.jsonl"):
        if case["hex"][24:28] == "88b5" and "setting" not in case["rule"]:
            by_setting[case["mtu"], case["kulisch_bits"]].append(case)
    for (mtu, bits), cases in by_setting.items():
        path = tshark.capture(bytes.fromhex(case["hex"]) for case in cases)
        options = f"-oprism_collective.mtu:{mtu}", f"-oprism_collective.kulisch_bits:{bits}"
        for case, packet in zip(cases, tshark.fields(path, *options), strict=True):
            with pytest.raises(FrameError) as caught:
                decode(bytes.fromhex(case["hex"]), mtu, bits)
            assert packet["prism.rule"][:1] == [caught.value.rule], case["name"]
            assert packet["_ws.expert.message"][0].startswith(f"{caught.value.rule}: ")


def test_damaged_frames_raise_no_lua_error_and_are_judged_as_the_codec_judges(tshark):
    vectors = [bytes.fromhex(case["hex"]) for case in shared_lines("vectors/frames_valid.jsonl")]
    chance, frames, small = random.Random(0), [], [frame for frame in vectors if len(frame) < 300]
    for job in range(4000):
        frame = bytearray(chance.choice(small))
        frame[16:20] = job.to_bytes(4)
        for _ in range(chance.randrange(3)):
            frame[chance.randrange(20, len(frame))] = chance.choice([0, 1, 2, 4, 128, 255])
        frames.append(bytes(frame[: chance.randrange(14, 2000)]))
    path = tshark.capture(frames)
    tshark.run("-r", path, "-O", "prism_collective")
    for frame, (rules,) in zip(frames, tshark.columns(path, "prism.rule"), strict=True):
        try:
            decode(frame)
            assert not rules, frame.hex()
        except FrameError as error:
            assert rules if len(frame) < 60 else rules.startswith(error.rule), frame.hex()


def test_a_frame_cut_by_the_capture_at_any_byte_breaks_no_rule(tshark):
    mixed = result("KULISCH", [1, -2.5])
    mixed.groups += result("INT8", [1, 2, 3]).groups
    whole = [stage(), mixed, progress(0, 0, holes=[Hole()]), request(8, 0) / CapabilityPage()]
    path = tshark.capture([])
    with path.open("ab") as file:
        for frame in map(bytes, whole):
            for length in range(14, len(frame)):
                lengths = length.to_bytes(4, "little") + len(frame).to_bytes(4, "little")
                file.write(bytes(8) + lengths + frame[:length])
    packets = tshark.fields(path)
    assert len(packets) > 300
    assert all(packet["prism.cut"] and not packet["prism.rule"] for packet in packets)


def test_a_kulisch_value_is_rounded_once_and_also_given_exactly(tshark):
    above_a_tie = 1 + Fraction(1, 2**53) + Fraction(1, 2**149)
    path = tshark.capture([result("KULISCH", [above_a_tie, -(1 + Fraction(1, 2**53)), -(2**-149)])])
    assert re.findall(r"(?:Element \d|Exact value): (\S+)", tshark.run("-r", path, "-V")) == [
        *("1.0000000000000002", "0x1.00000000000008000000000000000000000008p+0"),
        *("-1", "-0x1.00000000000008p+0"),
        *("-1.4012984643248171e-45", "-0x1p-149"),
    ]


def test_a_filter_sees_every_value_whatever_is_printed(tshark):
    path = tshark.capture([result("FP32", [0] * 363), result("FP32", [0] * 362 + [7])])
    (tshark.home / ".config/wireshark").mkdir(parents=True)
    (tshark.home / ".config/wireshark/dfilter_macros").write_text('"seven","prism.value == 7"\n')
    assert tshark.matching(path, "prism.value == 7") == [2]
    for options in (["-Yprism.value==7"], ["-2", "-Y", "prism.value > 6"], ["-Y", "${seven}"]):
        assert tshark.columns(path, "frame.number", *options) == [("2",)]
    assert tshark.columns(path, "prism.value", "-o", "prism_collective.values:FALSE") == [("",)] * 2


def test_named_fields_come_out_as_in_the_whole_tree(tshark):
    path = shared("vectors/captures/single_reduce_mixed_auto_result.pcap")
    packets = tshark.fields(path, "-2")
    in_bytes = {"prism.group.values", "prism.group.padding", "prism.padding"}  # printed otherwise
    names = sorted({name for packet in packets for name in packet if "prism." in name} - in_bytes)
    for share in range(4):
        chosen = names[share::4]
        expected = [tuple(",".join(packet[name]) for name in chosen) for packet in packets]
        assert tshark.columns(path, " ".join(chosen), "-2") == expected


def test_nan_can_be_found_in_every_format(tshark):
    frames = [result(format, [1, math.nan]) for format in ("FP16", "BF16", "FP32", "KULISCH")]
    path = tshark.capture([*frames, result("FP32", [math.inf])])
    assert tshark.matching(path, "prism.value.nan == 1") == [1, 2, 3, 4]
