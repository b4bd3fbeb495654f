import asyncio
import subprocess
import zlib
from pathlib import Path

import pytest
from scapy.utils import wrpcap

from prism.capture import wireshark
from prism.capture.dissector import PLUGIN
from prism.capture.wireshark import Disagreement, compare
from prism.errors import InputError, PrismError
from prism.wire import CapabilityPage, Hole
from tests.dissector.frames import ack, data, datagram, progress, request, result, stage
from tests.support import program, shared, shared_lines


@pytest.fixture
def path(tshark, monkeypatch):
    """A capture with every kind of record, and this tshark first on the PATH."""
    monkeypatch.setenv("PATH", str(Path(tshark.path).parent), prepend=":")
    frames = [stage(kulisch_bits=320), bytes(ack(1))[:48], result("FP16", [1, -0.0, 3])]
    frames += [result("KULISCH", [0.1, -0.0], kulisch_bits=320), data(reserved=1), data(99)]
    frames += [progress(0, 0, holes=[Hole()]), request("CAPS_RESPONSE", 0) / CapabilityPage()]
    return tshark.capture([*frames, datagram([data(1), data(2)], 44818), bytes(60)])


def plant(monkeypatch, path, faults):
    text = PLUGIN.read_text()
    for right, wrong in faults.items():
        assert right in text
        text = text.replace(right, wrong)
    path.with_name("faulty.lua").write_text(text)
    monkeypatch.setattr(wireshark, "PLUGIN", path.with_name("faulty.lua"))


def test_the_two_decoders_agree(path, tshark):
    async def inside_an_event_loop():
        return list(compare(path))

    assert asyncio.run(inside_an_event_loop()) == []
    path.write_bytes(path.read_bytes()[:-10])
    assert list(compare(path)) == []
    assert list(compare(shared("vectors/captures/tree2_reduce_bf16_kulisch.pcap"))) == []
    invalid = [bytes.fromhex(case["hex"]) for case in shared_lines("vectors/frames_invalid.jsonl")]
    assert list(compare(tshark.capture(invalid), 280)) == []


def test_they_agree_on_captures_as_people_take_them(path, tshark):
    frames = [stage(kulisch_bits=2, mtu=0), ack(1), result("KULISCH", [3]), progress(0, 1)]
    plain = [bytes(frame) for frame in frames]
    tagged = [frame[:12] + b"\x81\0\0\5" + frame[12:] for frame in plain]
    with_fcs = [frame + zlib.crc32(frame).to_bytes(4, "little") for frame in plain]
    path = tshark.capture(plain + tagged + with_fcs)
    subprocess.run([program("editcap"), "-s", "70", path, path.with_name("cut.pcapng")], check=True)
    assert [*compare(path), *compare(path.with_name("cut.pcapng"))] == []


def test_faults_planted_in_the_dissector_are_found(path, monkeypatch):
    faults = {
        '"rank_id", offset = 14': '"rank_id", offset = 13',
        "and -magnitude or magnitude": "and magnitude or magnitude",
        "8 * high - shift + UNIT_EXPONENT": "8 * high - shift + UNIT_EXPONENT + 1",
        "header.reserved ~= 0 or flags > STREAM_FLAGS": "false",
        "hole.hole_first >= hole.hole_end": "true",
        "pinfo.port_type == UDP_PORTS": "false",
    }
    plant(monkeypatch, path, faults)
    assert list(compare(path))[:6] == [
        Disagreement(1, "prism.binding.rank_id[0]", "0", "2560"),
        Disagreement(3, "prism.value[1]", "-0.0", "0"),
        Disagreement(4, "prism.value.exact[0]", "0.1", "0x1.999999999999ap-3"),
        Disagreement(5, "prism.rule", "V4", "none"),
        Disagreement(7, "prism.rule", "none", "V26"),
        Disagreement(9, "prism_collective", "2 frames", "1 frames"),
    ]


def test_a_plugin_that_does_not_load_is_inconclusive(path, monkeypatch):
    plant(monkeypatch, path, {"local protocol =": "local protocol"})
    with pytest.raises(PrismError, match="could not run the dissector") as caught:
        list(compare(path))
    assert caught.value.exit_status == 3


def test_a_missing_tshark_is_inconclusive(tmp_path, monkeypatch):
    path = tmp_path / "one.pcap"
    wrpcap(str(path), data())
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(PrismError, match="tshark is not on the PATH") as caught:
        list(compare(path))
    assert caught.value.exit_status == 3


def test_standard_input_is_refused():
    with pytest.raises(InputError, match="needs a file"):
        list(compare(Path("-")))
