import pytest

from prism.capture import export
from prism.errors import InputError
from tests import oracle
from tests.capture.helpers import crafted, findings, frames_in, operation, save
from tests.support import ROOT, prism

KEY = "0000000000000007 0001 0000 0001 00000000"


def test_the_worked_frames_of_the_specification():
    second = "{local_endpoint: 11, peer_mac: 02:00:00:00:00:0b, rank_id: 1}"
    frames = crafted(
        "stage: {key: 7, transaction_id: 10, window_intervals: 2, element_count: 2, "
        "kulisch_bits: 280, output_policy: auto, accepted_formats: fp32, collective: reduce, "
        f"bindings: [{{flags: []}}, {second}]}}",
        "ack: {transaction_id: 10}",
        "data: {packet_id: 1, values: [1, 1]}",
        "progress: {packet_id: 1, cumulative_element: 2, flags: complete}",
        "result: {destination_mac: 02:00:00:00:00:0b, source_endpoint: 11, packet_id: 2, groups: "
        "[{format: int8, values: [3]}, {format: kulisch, values: [16777217*2**-24]}]}",
    )
    assert frames == [
        bytes.fromhex(text)
        for text in (
            f"025052495300 0250524953ff 88b5 20 01 {KEY} 0000000a fffe fffe 01 00 0066 00 01"
            "01 02 01 00 ffff 00000002 0002 00010000 00000002 0118 05dc 80 ff ff 08 01 000000"
            "0250524953ff 0000 00000002 08 000000 000a 000b 000b"
            "000a 0001 0000 01 00 02000000000a 0000 00000001 08 000000"
            "000b 0001 0000 01 01 02000000000b 0001 00000001 08 000000",
            f"0250524953ff 025052495300 88b5 20 01 {KEY} 0000000a fffe fffe 05 00 0000 00 01"
            + "00" * 12,
            f"025052495300 02000000000a 88b5 20 02 {KEY} 0001 000a 00000001 00000000 0002 01 01"
            "000c 000a 0000 04 00 0002 0000803f 0000803f",
            f"02000000000a 025052495300 88b5 20 04 {KEY} 000a 0001 000a 00000001 00000002 0001"
            "00008000 00 01 0000 0000",
            f"02000000000b 025052495300 88b5 20 03 {KEY} 000b 0001 00000002 00000000 0002 02 01"
            "0030 0001 0000 01 00 0001 03 000000"
            f"80 00 0001 00 {'00' * 15} 20 00 00 20 {'00' * 16}",
        )
    ]


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ("tree: 2x2x2, format: bfloat16, partial: auto, root: 5, mtu: 576", "BF16"),
        ("tree: 4, format: [int8, fp16, bf16, fp32], output: float16", "FP16"),
        ("tree: 3, format: int8, mtu: 9000, progress: no", "INT8"),
    ],
)
def test_operations_verify_and_hold_the_true_sum(tmp_path, settings, dtype):
    path = save(tmp_path, operation(f"{settings}, elements: 700"))
    arrays, _ = export.operation_arrays(path)
    result = arrays.pop("result")
    assert findings(path) == []
    assert (
        result.tobytes()
        == oracle.expected_sum(list(arrays.values()), oracle.TYPES[dtype]).tobytes()
    )


def test_damage_and_values():
    (plain,) = crafted("data: {values: [-0, 1e-3, .inf, {bits: 0x7fc00001}]}")
    assert plain[60:].hex(" ", 4) == "00000080 6f12833a 0000807f 0100c07f"
    damaged = crafted("{raw: '0011 2233', patch: {1: ff}, truncate: 3, append: aa, repeat: 2}")
    assert damaged == [b"\x00\xff\x22\xaa"] * 2


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("dat: {}", "did you mean data"),
        ("{data: {}, ack: {}}", "exactly one of"),
        ("data: {packet: 1}", "did you mean packet_id"),
        ("data: {packet_id: -1}", "from 0 to 4,294,967,295"),
        ("data: {source_mac: 1234}", "not a MAC address"),
        ("data: {flags: first}", "not one of last"),
        ("data: {values: 1}", "should be a list"),
        ("data: {values: [1, x]}", r"values\[1\]: 'x' is not a number"),
        ("data: {values: [1e39]}", "too large for float32"),
        ("data: {values: [1e999]}", "too large"),
        ("data: {format: int8, values: [1.5]}", "whole numbers"),
        ("data: {format: kulisch, values: [1*2**-150]}", "not a multiple"),
        ("data: {format: kulisch, values: [1], kulisch_bits: 4}", "from 8 to 4096"),
        ("data: {groups: [" + "{}, " * 300 + "]}", "more here than"),
        ("data: {values: [" + "0, " * 17000 + "]}", "more here than"),
        ("data: {key: 1/x}", "not a key"),
        ("stage: {bindings: [1]}", "keys with values"),
        ("raw: 0011", "in quotes"),
        ("data: {flags: }", "not empty"),
        ("operation: {elements: 1, seeed: }", "did you mean seed"),
        ("DATA: {}", "did you mean data"),
        (f"data: {{format: int8, values: [{2**60 + 1}*2**-60]}}", "whole numbers"),
        (
            "operation: {elements: 1, edits: [{select: ack, truncate: 20}, "
            "{select: ack, set: {body_bytes: 1}}]}",
            "only 20 bytes",
        ),
        ("{commit: {}, flip: {}}", "only DATA and RESULT"),
        ("{commit: {}, patch: {60: ff}}", "only 60 bytes"),
        ("operation: {}", "either inputs"),
        ("operation: {inputs: [[1], [1, 2]]}", "as many values"),
        ("operation: {tree: 3, inputs: [[1]]}", "1 lists for 3 ranks"),
        ("operation: {elements: 4000000000}", "limit"),
        ("operation: {elements: 1, kulisch_bits: 100}", "need 279 Kulisch bits"),
        ("operation: {format: int8, inputs: [[100], [100]]}", "int8 cannot hold"),
        ("operation: {elements: 1, edits: [{select: data, nth: 3}]}", "from 1 to 2"),
        ("{data: {values: [" + "0, " * 9000 + "]}, repeat: 1000000}", "limit"),
    ],
    ids=lambda text: text[:30],
)
def test_errors_give_the_line(entry, message):
    with pytest.raises(InputError, match=rf"line 3: frames\[1\].*{message}"):
        crafted("commit", entry)


def test_the_command_writes_a_whole_file_or_none(tmp_path):
    spec, target = ROOT / "examples/craft/operation.yaml", tmp_path / "out.pcap"
    prism("craft", spec, "-o", target)
    assert [frame.hex() for frame in frames_in(target)] == prism("craft", spec).stdout.split()
    before = target.read_bytes()
    (tmp_path / "bad.yaml").write_text("frames:\n- commit\n- data:\n    values: [1]\n    flag: 1\n")
    assert (
        "bad.yaml, line 5" in prism("craft", tmp_path / "bad.yaml", "-o", target, status=2).stderr
    )
    assert target.read_bytes() == before


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("COMMIT", "commit"),
        ("Caps-Query", "caps_query: {key: }"),
        ("{commit: , repeat: , append: , wait: }", "commit"),
        ("data: {packet_id: '010', stream_id: 1e3}", "data: {packet_id: 10, stream_id: 1000}"),
        ("data: {format: '0x02', flags: none}", "data: {format: fp16, flags: []}"),
        ("data: {values: [-2**3, 3 * 2^-1, −1.5]}", "data: {values: [-8, 1.5, -1.5]}"),
        ("data: {values: [0x1.8p1, -0X1P-1, -0x0p0]}", "data: {values: [3, -0.5, -0]}"),
        ("raw: '0x0011, 0xaa-bb'", "raw: 0011aabb"),
        (
            "operation: {elements: 4, mtu: '576', seed: , "
            "edits: {select: DATA, nth: Last, drop: yes}}",
            "operation: {elements: 4, mtu: 576, edits: [{select: data, nth: 2, drop: true}]}",
        ),
    ],
)
def test_a_spec_as_people_type_it(typed, clean):
    assert crafted(typed) == crafted(clean)


def test_exact_numbers_are_rounded_once():
    above, below = 2**60 + 2**36 + 1, 2**60 + 3 * 2**36 - 1  # each just off a float32 tie
    (frame,) = crafted(f"data: {{values: [{above}, {below}*2**-60, -{above}*2**-60]}}")
    assert frame[60:].hex(" ", 4) == "0100805d 0100803f 010080bf"
