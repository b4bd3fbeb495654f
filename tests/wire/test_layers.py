from fractions import Fraction

import pytest
from scapy.layers.l2 import Ether
from scapy.packet import Padding

from prism.errors import FrameError
from prism.wire import (
    Binding,
    Capability,
    CapabilityPage,
    Context,
    Control,
    Data,
    Hole,
    NumberGroup,
    Prism,
    Progress,
    Result,
    dissect,
)
from prism.wire.frames import decode
from prism.wire.generate import generated_files
from tests.support import ROOT, shared_lines


def pick(fields, *names):
    return {name: fields[name] for name in names}


def group_from(group, bits):
    order = 1 if group["format"] == "KULISCH" else -1
    values = b"".join(bytes.fromhex(value)[::order] for value in group["values"])
    return NumberGroup(format=group["format"], values=values, kulisch_bits=bits)


def binding_from(binding):
    return Binding(
        **pick(binding, "local_endpoint", "peer_endpoint", "local_port", "peer_kind", "peer_mac"),
        **pick(binding, "original_terms", "formats"),
        flags=int(binding["result_enabled"]),
        rank_id=0xFFFF if binding["rank_id"] is None else binding["rank_id"],
    )


def context_from(context):
    return Context(
        **pick(context, "role", "original_terms", "window_intervals", "window_bytes", "mtu"),
        **pick(context, "element_count", "kulisch_bits", "accumulator", "accepted_formats"),
        **pick(context, "manager_mac", "manager_port", "rank_formats"),
        parent_endpoint=0xFFFF
        if context["parent_endpoint"] is None
        else context["parent_endpoint"],
        partial_policy=context["partial_wire"],
        output_policy=context["output_format"],
        collective=context["kind"],
        maximum_terms=context["maximum_original_terms"],
        bindings=list(map(binding_from, context["bindings"])),
    )


def capability_from(record, node):
    return Capability(
        **pick(record, "accumulator", "maximum_kulisch_bits"),
        **pick(node, "window_intervals", "window_bytes"),
        rank_format=record["input_format"],
        partial_policy=record["partial_wire"],
        output_policy=record["output_format"],
        maximum_terms=record["maximum_original_terms"],
        maximum_elements=record["maximum_vector_elements"],
        mtus=[f"MTU_{mtu}" for mtu in record["mtus"]],
        replay_depth=record["maximum_replay_frames_per_binding"],
        maximum_children=node["max_children"],
        maximum_bindings=node["max_endpoints"],
        flags=node["shared_port_demux"] + 2 * node["multi_node_roles"],
    )


def packet_from(fields, bits):
    key = ("job_id", "group_id", "group_generation", "operation_id", "operation_generation")
    packet = Ether(dst=fields["destination_mac"], src=fields["source_mac"])
    packet /= Prism(**pick(fields, *key))
    ends = pick(fields, "source_endpoint", "destination_endpoint")
    if fields["packet_class"] == "PROGRESS":
        return packet / Progress(
            **ends,
            **pick(fields, "stream_id", "packet_id", "cumulative_element", "status"),
            **pick(fields, "credit_intervals", "credit_bytes"),
            flags=int(fields["complete"]),
            holes=[Hole(hole_first=first, hole_end=end) for first, end in fields["holes"]],
        )
    if fields["packet_class"] != "CONTROL":
        return packet / {"DATA": Data, "RESULT": Result}[fields["packet_class"]](
            **ends,
            **pick(fields, "stream_id", "packet_id", "first_element"),
            flags=fields["last"] + 2 * fields["accumulation_inexact"],
            groups=[group_from(group, bits) for group in fields["groups"]],
        )
    packet /= Control(
        **ends,
        **pick(fields, "transaction_id", "fragment_index", "fragment_count"),
        control_command=fields["command"],
        control_status=fields["status"],
    )
    if "context" in fields:
        packet /= context_from(fields["context"])
    if "capabilities" in fields:
        records = [capability_from(r, fields["capacity"]) for r in fields["capabilities"]]
        packet /= CapabilityPage(records=records)
    return packet


def assert_given_fields_read_back(given, seen):
    assert type(given) is type(seen)
    for name, value in given.fields.items():
        if isinstance(value, list):
            for one, other in zip(value, seen.getfieldval(name), strict=True):
                assert_given_fields_read_back(one, other)
        else:
            assert seen.getfieldval(name) == value, name
    if given.payload:
        assert_given_fields_read_back(given.payload, seen.payload)


def test_outside_frames_are_rebuilt_from_their_fields_and_dissect_to_them():
    for case in shared_lines("vectors/frames_valid.jsonl"):
        frame, bits = bytes.fromhex(case["hex"]), case["kulisch_bits"]
        built = packet_from(case["fields"], bits)
        assert bytes(built) == frame, case["name"]
        assert_given_fields_read_back(built, dissect(frame, bits))
        guessed = Ether(frame)
        guessed.clear_cache()
        assert bytes(guessed) == frame, case["name"]


def test_outside_invalid_frames_dissect_without_loss():
    for case in shared_lines("vectors/frames_invalid.jsonl"):
        frame = bytes.fromhex(case["hex"])
        if len(frame) >= 14:
            packet = dissect(frame, case["kulisch_bits"])
            assert bytes(packet) == frame, case["name"]
            assert packet.show(dump=True)


@pytest.mark.parametrize(
    "layers",
    [Data(), Result(), Progress(), Control(), Control() / Context(), Control() / CapabilityPage()],
)
def test_defaults_build_a_valid_frame(layers):
    assert decode(bytes(Ether() / Prism() / layers))


@pytest.mark.parametrize(
    ("layers", "rule"),
    [
        (Control() / Padding(), "V2"),
        (Data(reserved=1), "V4"),
        (Control() / Context(child_endpoints=[11, 10]), "V11"),
        (Data(groups=[NumberGroup(format="INT8", padding=b"\0\0\1")]), "V18"),
        (Data(element_count=2), "V19"),
        (Data(groups=[NumberGroup(format="KULISCH", values=bytes(36))]), "V20"),
    ],
)
def test_overrides_build_an_invalid_one(layers, rule):
    with pytest.raises(FrameError, match=f"^{rule}:"):
        decode(bytes(Ether() / Prism() / layers))


def test_values_are_numbers_both_ways():
    wide = 1 + Fraction(1, 2**100)
    groups = [
        NumberGroup(format="INT8", values=[3, -4]),
        NumberGroup(format="BF16", values=[1 + 2**-8 + 2**-40]),
        NumberGroup(format="KULISCH", values=[wide, -0.0, float("inf"), -2, 0], kulisch_bits=320),
    ]
    packet = Ether(bytes(Ether() / Prism(job_id=99) / Result(groups=groups)))
    assert [g.values for g in packet.groups] == [
        [3, -4],
        [1.0078125],
        [wide, 0, float("inf"), -2, 0],
    ]
    assert f"[{2**100 + 1}*2**-100, -0.0, inf, -2.0, 0.0]" in packet.show(dump=True)


def test_the_width_comes_from_an_earlier_stage():
    prefix = Ether() / Prism(job_id=77)
    Ether(bytes(prefix / Control() / Context(kulisch_bits=264)))
    group = NumberGroup(format="KULISCH", values=[5], kulisch_bits=264)
    assert Ether(bytes(prefix / Data(groups=[group]))).groups[0].kulisch_bits == 264


def test_generated_files_are_fresh():
    for path, text in generated_files().items():
        assert (ROOT / path).read_text() == text, "run python -m prism.wire.generate"
