import socket
from xml.etree import ElementTree

import pytest
from scapy.utils import rdpcap

from prism.wire import Control
from prism.wire.codes import MANAGER_MAC
from tests.conform.serving import serving
from tests.namespaces import PRISM, Network
from tests.support import prism

PATIENT = ("--timeout", "30")


@pytest.mark.parametrize("link", ["udp", "shm"])
def test_a_given_switch_passes_twice(link, tmp_path):
    # These are the addresses that the ranks would otherwise have.
    macs = {"mac": "02:00:00:00:00:0a", "manager": "02:00:00:00:00:0b"}
    with serving(link, "software", **macs) as member:
        for _ in range(2):
            done = prism(
                *("conform", "--target", member.link.address, "--link", link, *PATIENT),
                *("--switch-mac", macs["mac"], "--manager-mac", macs["manager"]),
                *("--only", "state", "--only", "WINDOW", "--only", "V2*data"),
                cwd=tmp_path,
            )
            assert "FAILED" not in done.stdout
        assert not member.machine.contexts
    assert not list(tmp_path.iterdir())


def test_a_u280_at_the_far_end_of_a_cable():
    with Network() as network:
        host, card = network.host(), network.host()
        network.cable(host, card, mtu=1500)
        with card.entered(), serving("ethernet", "u280", "eth0") as member:
            options = "--link", "ethernet", "--target", "eth0", "--profile", "u280", *PATIENT
            output = host.run(*PRISM, "conform", *options)
    [total] = [line.split() for line in output.splitlines() if line.startswith("total")]
    assert int(total[1]) >= 320 and total[2] == "0"
    assert not member.machine.contexts


def test_a_switch_is_started_on_ethernet():
    with Network() as network:
        options = "--link", "ethernet", "--only", "tree", "--all", *PATIENT
        assert "tree.internal-node" in network.host().run(*PRISM, "conform", *options)


def test_failures_reach_the_table_the_xml_and_a_capture(tmp_path):
    with serving("udp", "fpga") as member:
        done = prism(
            *("conform", "--target", member.link.address, "--profile", "u280", *PATIENT),
            *("--only", "too-many-children", "--only", "whole-life", "--only", "four-rank"),
            *("--junit", "report.xml", "--failures", "out/frames"),
            status=1,
            cwd=tmp_path,
        )
    why = "STAGE got UNSUPPORTED, not INVALID"
    assert done.stdout.splitlines()[1].split(None, 4)[::4] == ["admission.too-many-children", why]
    suite = ElementTree.parse(tmp_path / "report.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert suite.find("testcase[@name='too-many-children']/failure").get("message") == why
    [capture] = (tmp_path / "out/frames").iterdir()
    assert capture.name == "admission.too-many-children.pcap"
    stage, ack = (packet[Control] for packet in rdpcap(str(capture))[:2])
    assert (stage.control_command, ack.control_command, ack.control_status) == (1, 5, 2)


def test_a_silent_target_leaves_no_report(tmp_path):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        options = "--target", f"127.0.0.1:{silent.getsockname()[1]}", "--timeout", "0.05"
        done = prism("conform", *options, "--junit", "report.xml", status=1, cwd=tmp_path)
    assert "no switch with MAC 02:50:52:49:53:00 answers" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_started_build_is_held_to_the_tuples_of_its_back_end():
    prism("conform", "--profile", "fpga", "--backend", "aie", "--only", "tuple.fp32-fp32-arrival")


def test_only_skipped_cases_are_inconclusive():
    prism("conform", "--profile", "u280", "--only", "four-rank-formats", status=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "nothing"], "no case of the software profile matches 'nothing'"),
        (["--target", "127.0.0.1"], "must be HOST:PORT"),
        (["--target", "name", "--link", "sim"], "reaches no other process"),
        (["--link", "tcp"], "there is no link 'tcp'"),
        (["--timeout", "nan"], "--timeout is nan"),
        (["--switch-mac", MANAGER_MAC], "different MACs"),
        (["--failures", __file__], "not a directory"),
        (["--junit", "missing/report.xml"], "cannot write missing/report.xml"),
    ],
)
def test_bad_options(options, message, tmp_path):
    assert message in prism("conform", *options, status=2, cwd=tmp_path).stderr
