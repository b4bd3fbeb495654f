"""Captures as people take them give the verdict of a clean one."""

import gzip
import random
import signal
import socket
import struct
import subprocess
import time
import zlib

import pytest

from prism.capture.reader import Capture
from prism.capture.wireshark import compare
from prism.errors import InputError
from tests.capture.helpers import (
    SAMPLES,
    findings,
    frames_in,
    operation,
    pcap_bytes,
    save,
    verified,
)
from tests.namespaces import PRISM, Network
from tests.support import program

TREE = "tree: 2x2x2, elements: 90"
VLAN, QINQ = bytes.fromhex("81000005"), bytes.fromhex("88a8000781000005")
ARP = bytes.fromhex("ffffffffffff0200000000010806").ljust(60, b"\0")


@pytest.fixture(scope="module")
def good_and_bad():
    return operation(TREE), operation(TREE, "{select: result, nth: last, flip: {element: 5}}")


def unpadded(frame):
    return frame[:48] if frame[15] == 1 and not any(frame[44:46]) else frame


def with_fcs(frame):
    return frame + struct.pack("<I", zlib.crc32(frame))


def tagged(frame, tags):
    return frame[:12] + tags + frame[12:]


def datagram(frames, version=4):
    payload = b"".join(bytes.fromhex("0800000000000100") + frame for frame in frames)
    udp = struct.pack(">HHHH", 40000, 40001, 8 + len(payload), 0) + payload
    if version == 6:
        return struct.pack(">IHBB32x", 6 << 28, len(udp), 17, 64) + udp
    return struct.pack(">BxH4xBB10x", 0x45, 20 + len(udp), 64, 17) + udp


def in_vxlan(frames, each, prefix, version=4):
    return [
        prefix + datagram(frames[at : at + each], version) for at in range(0, len(frames), each)
    ]


def with_strangers(frames):
    ours = ARP[:12] + b"\x88\xb5"
    strangers = [
        ARP,
        ours + b"\x01\x02hello".ljust(46, b"\0"),
        ours,
        bytes(12) + b"\x08\0\x45",
        b"",
    ]
    return [each for at, frame in enumerate(frames) for each in (strangers[at % 5], frame)]


FORMS = {
    "big-endian": lambda frames: pcap_bytes(frames, order=">"),
    "nanosecond": lambda frames: pcap_bytes(frames, order=">", nanoseconds=True),
    "gzip": lambda frames: gzip.compress(pcap_bytes(frames), 1),
    "vlan": lambda frames: pcap_bytes([tagged(f, VLAN) for f in frames]),
    "qinq": lambda frames: pcap_bytes([tagged(unpadded(f), QINQ).ljust(60, b"\0") for f in frames]),
    "fcs": lambda frames: pcap_bytes(map(with_fcs, frames)),
    "declared fcs": lambda frames: pcap_bytes(map(with_fcs, frames), link=0x2400_0001),
    "vlan and fcs": lambda frames: pcap_bytes([with_fcs(tagged(f, VLAN)) for f in frames]),
    "padded vlan and fcs": lambda frames: pcap_bytes(
        [with_fcs(tagged(unpadded(f), VLAN).ljust(60, b"\0")) for f in frames]
    ),
    "padded qinq and fcs": lambda frames: pcap_bytes(
        [with_fcs(tagged(unpadded(f), QINQ).ljust(60, b"\0")) for f in frames]
    ),
    "unpadded": lambda frames: pcap_bytes(map(unpadded, frames)),
    "vxlan": lambda frames: pcap_bytes(in_vxlan(frames, 1, bytes(12) + b"\x08\0")),
    "vxlan, many": lambda frames: pcap_bytes(in_vxlan(frames, 40, bytes(12) + b"\x86\xdd", 6)),
    "vxlan, bsd loopback": lambda frames: pcap_bytes(in_vxlan(frames, 3, b"\2\0\0\0"), link=0),
    "other traffic": lambda frames: pcap_bytes(with_strangers(frames)),
}


def assert_same_verdicts(good, bad):
    totals = verified(good).totals()
    assert (totals["findings"], totals["outcomes"]) == ([], {"completed": 1})
    assert [(each.rule, each.element) for each in verified(bad).findings.listed()] == [("SUM", 5)]


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_a_file_or_a_frame(tmp_path, good_and_bad, form):
    paths = tmp_path / "good", tmp_path / "bad"
    for path, frames in zip(paths, good_and_bad, strict=True):
        path.write_bytes(FORMS[form](frames))
    assert_same_verdicts(*paths)
    is_only_a_container = form in ("big-endian", "nanosecond", "gzip")
    assert bool(verified(paths[0]).capture.notes) != is_only_a_container


@pytest.mark.parametrize("form", [form for form in FORMS if "fcs" in form or "qinq" in form])
def test_the_dissector_agrees_on_tags_and_trailers(tmp_path, form):
    program("tshark")
    (tmp_path / "form").write_bytes(FORMS[form](operation("elements: 2")))
    assert list(compare(tmp_path / "form")) == []


def test_a_trailer_that_is_no_fcs_is_still_a_fault(tmp_path):
    frames = operation("elements: 2", "{select: commit, append: 'deadbeef'}")
    assert findings(save(tmp_path, frames))[0] == (3, "V2")


def run(name, *arguments):
    subprocess.run([program(name), *map(str, arguments)], check=True, capture_output=True)


@pytest.mark.parametrize("kind", ["pcapng", "nsecpcap"])
def test_editcap_keeps_frames_and_times(tmp_path, kind):
    run("editcap", "-F", kind, SAMPLES / "loss.pcap", tmp_path / "edited")
    assert list(Capture(tmp_path / "edited")) == list(Capture(SAMPLES / "loss.pcap"))


def test_big_endian_pcapng_with_two_sections(tmp_path):
    def block(kind, body):
        size = struct.pack(">I", 12 + len(body))
        return struct.pack(">I", kind) + size + body + size

    frame = operation("elements: 1")[1]
    section = block(0x0A0D0D0A, struct.pack(">IHHq", 0x1A2B3C4D, 1, 0, -1))
    in_milliseconds = block(1, struct.pack(">HHIHHB3xI", 1, 0, 0, 9, 1, 3, 0))
    packet = block(6, struct.pack(">5I", 0, 0, 1500, 60, 60) + frame)
    simple = block(3, struct.pack(">I", 60) + frame)
    wifi = block(1, struct.pack(">HHI", 105, 0, 0))
    path = tmp_path / "two.pcapng"
    path.write_bytes(section + wifi + packet + section + in_milliseconds + packet + simple)
    assert [each[:3] for each in Capture(path)] == [(2, 1.5, frame), (3, 0, frame)]


@pytest.mark.parametrize("options", [["-I", "none"], ["-I", "none", "-a"]])
def test_mergecap_of_one_file_for_each_link(tmp_path, good_and_bad, options):
    merged = []
    for name, frames in zip("gb", good_and_bad, strict=True):
        whole = save(tmp_path, frames, name)
        control = [at + 1 for at, frame in enumerate(frames) if frame[15] == 1]
        run("editcap", whole, tmp_path / "streams", *control)
        run("editcap", "-r", whole, tmp_path / "control", *control)
        merged.append(tmp_path / f"{name}.pcapng")
        run("mergecap", *options, "-w", merged[-1], tmp_path / "streams", tmp_path / "control")
    assert_same_verdicts(*merged)


def test_a_short_snapshot_length_is_inconclusive(tmp_path):
    run("editcap", "-s", 200, SAMPLES / "fp32.pcap", tmp_path / "cut")
    done = verified(tmp_path / "cut")
    assert done.verdict == "inconclusive" and "only the start" in done.findings.listed()[0].message


@pytest.mark.parametrize("kind", ["pcap", "pcapng", "gzip"])
def test_a_cut_file_is_read_up_to_the_cut(tmp_path, kind):
    path, frames = tmp_path / "cut", frames_in(SAMPLES / "wrong_sum.pcap")
    run("editcap", "-F", kind.replace("gzip", "pcap"), SAMPLES / "wrong_sum.pcap", path)
    whole = gzip.compress(path.read_bytes()) if kind == "gzip" else path.read_bytes()
    for missing in (1, 30, 70):
        path.write_bytes(whole[:-missing])
        done, read = verified(path), frames_in(path)
        assert len(read) > 20 and read == frames[: len(read)]
        assert set(done.findings.counts) == {"SUM", "UNCHECKED"}
        assert "records before it were read" in done.capture.damage


def test_damaged_files_never_crash_the_reader(tmp_path):
    frames, generator = operation("elements: 2"), random.Random(2)
    run("editcap", "-F", "pcapng", save(tmp_path, frames), tmp_path / "ng")
    sources = [(tmp_path / "ng").read_bytes(), *(form(frames) for form in FORMS.values())]
    outcomes = set()
    for _ in range(600):
        data = bytearray(generator.choice(sources + sources[:1] * 6))
        for _ in range(generator.choice((1, 3, 30))):
            data[int(generator.random() ** 2 * len(data))] = generator.choice((0, 1, 6, 0x81, 255))
        (tmp_path / "damaged").write_bytes(data)
        try:
            outcomes.add(verified(tmp_path / "damaged").verdict)
        except InputError:
            outcomes.add("unreadable")
    assert outcomes == {"pass", "fail", "inconclusive", "unreadable"}


def tcpdump(host, path, options, send):
    """Captures what `send` causes, up to a marker that shows that tcpdump has caught up."""
    command = [program("tcpdump"), "-Z", "root", "-U", "--immediate-mode", "-B", 32768, *options]
    with path.open("wb") as file:
        process = host.start(*command, "-s", 65535, "-w", "-", stdout=file)
    while "listening on" not in (line := process.stderr.readline()):
        assert line, "tcpdump did not start"
    send()
    with host.entered(), socket.socket(type=socket.SOCK_DGRAM) as marker:
        marker.sendto(b"the end of the test", ("127.0.0.1", 9))
    while b"the end of the test" not in path.read_bytes():
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    process.wait()
    return path


@pytest.mark.parametrize("link_type", ["LINUX_SLL", "LINUX_SLL2"])
def test_tcpdump_on_any_interface(tmp_path, good_and_bad, link_type):
    with Network() as network:
        host = network.host()
        network.cable(host, host, "eth0", "eth1")
        with host.entered(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as card:
            card.bind(("eth0", 0))
            paths = [
                tcpdump(
                    *(host, tmp_path / name, ["-i", "any", "-y", link_type]),
                    lambda frames=frames: [card.send(unpadded(frame)) for frame in frames],
                )
                for name, frames in zip("gb", good_and_bad, strict=True)
            ]
    assert_same_verdicts(*paths)
    done = verified(paths[0])
    assert done.frames == 2 * len(good_and_bad[0])
    assert {"cooked, so with no destination MAC", "short, before padding"} < set(done.capture.notes)


def test_tcpdump_of_the_udp_link(tmp_path):
    source = save(tmp_path, operation("tree: 2x2, elements: 3000"))
    with Network() as network:
        host = network.host()
        path = tcpdump(
            host, tmp_path / "lo", ["-i", "lo"], lambda: host.run(*PRISM, "replay", "-t", source)
        )
    done = verified(path)
    assert (done.verdict, done.outcomes) == ("pass", {"completed": 1})
    assert done.capture.notes["VXLAN datagrams with several frames"]
