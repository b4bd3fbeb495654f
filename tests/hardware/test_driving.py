"""Our manager and ranks, driving a switch that behaves as the FPGA."""

import re
import struct
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scapy.utils import RawPcapReader

from prism import Cluster
from prism.cluster.simulation import Simulation
from prism.cluster.spec import ClusterSpec
from prism.errors import InputError, NotRepresentableError, OperationTimeoutError
from prism.links.faults import Faults
from prism.protocol.manager import Manager
from prism.protocol.profile import SOFTWARE
from tests.conform.serving import serving
from tests.namespaces import PRISM, Network
from tests.oracle import TYPES, assert_same_bits, expected_sum, random_values
from tests.support import ROOT, prism

STAGE, COMMIT, RELEASE, ACK, ABORT, CAPS_QUERY = 1, 2, 4, 5, 6, 7


def vectors(length, ranks=2, dtype=np.float32):
    rng = np.random.default_rng(length)
    return [random_values(rng, dtype, length, "sparse") for _ in range(ranks)]


def frames_in(path):
    with RawPcapReader(str(path)) as reader:
        return [frame for frame, _ in reader]


def commands(frames, command):
    return [frame for frame in frames if frame[15] == 1 and frame[42] == command]


def saved(arrays, folder):
    paths = [folder / f"rank{rank}.npy" for rank in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        np.save(path, array)
    return paths


@pytest.mark.parametrize("length", [0, 1, 4096, 4097, 9000])
@pytest.mark.parametrize("root", [None, 1])
def test_vectors_are_split_at_4096_elements(length, root, tmp_path):
    arrays = vectors(length)
    with Cluster(2, "sim", profile="u280", pcap=tmp_path / "run.pcap") as cluster:
        assert_same_bits(cluster.allreduce(arrays, root=root), expected_sum(arrays))
    frames = frames_in(tmp_path / "run.pcap")
    stages = commands(frames, STAGE)
    lengths = [struct.unpack_from(">I", frame, 64)[0] for frame in stages]
    assert lengths == [min(4096, length - first) for first in range(0, length, 4096)]
    assert len({frame[16:34] for frame in stages}) == len(commands(frames, RELEASE)) == len(stages)
    assert not commands(frames, ABORT) and all(frame[15] != 4 for frame in frames)


@pytest.mark.parametrize("source", TYPES)
def test_eight_ranks_on_the_default_build(source):
    arrays = vectors(4100, 8, TYPES[source])
    with Cluster(8, "sim", profile="fpga", mtu=576) as cluster:
        assert_same_bits(cluster.allreduce(arrays, "float32"), expected_sum(arrays, np.float32))


@pytest.mark.parametrize("seed", range(6))
def test_a_lost_frame_costs_an_abort_and_a_new_key(seed, tmp_path):
    arrays, faults = vectors(6000), Faults(loss=0.08, duplicate=0.1, reorder=0.1)
    capture = tmp_path / "run.pcap"
    with Cluster(2, "sim", profile="u280", faults=faults, seed=seed, pcap=capture) as cluster:
        for _ in range(2):
            assert_same_bits(cluster.allreduce(arrays), expected_sum(arrays))
    frames = frames_in(capture)
    assert commands(frames, ABORT)
    sent = Counter(frame[:46] for frame in frames if frame[15] in (2, 3))
    assert set(sent.values()) == {1}


def test_the_cluster_outlives_an_int8_overflow():
    arrays = [np.full(5000, 60, np.int8), np.full(5000, 60, np.int8)]
    arrays[0][4500] = 100
    with Cluster(2, "sim", profile="u280") as cluster:
        with pytest.raises(NotRepresentableError, match="a sum is 160"):
            cluster.allreduce(arrays)
        assert_same_bits(cluster.allreduce(arrays, "float16"), expected_sum(arrays, np.float16))


def test_a_card_is_silent_about_an_int8_overflow_so_the_timeout_names_it(monkeypatch):
    monkeypatch.setattr(Manager, "_fault", lambda *_: None)  # a card has no channel for that
    arrays = [np.full(5000, 60, np.int8), np.full(5000, 60, np.int8)]
    arrays[0][4500] = 100
    words = "elements 4,352 to 4,607: frames are being lost, or a sum there does not fit int8"
    timing_out = pytest.raises(OperationTimeoutError, match=words)
    with timing_out, Cluster(2, "sim", profile="u280") as cluster:
        cluster.allreduce(arrays)


def test_an_fpga_is_recognised_by_its_answer_to_caps_query(monkeypatch):
    site = ClusterSpec.site
    monkeypatch.setattr(
        ClusterSpec, "site", lambda *a, **k: replace(site(*a, **k), profile=SOFTWARE)
    )
    arrays = vectors(5000)
    with Cluster(2, "sim", profile="u280") as cluster:
        assert_same_bits(cluster.allreduce(arrays), expected_sum(arrays))
        assert isinstance(cluster._running, Simulation)
        assert cluster._running.manager.installer.sites["root"].profile.name == "fpga"
    refusal = pytest.raises(InputError, match="answers STAGE with INVALID: give the profile")
    with refusal, Cluster(3, "sim", profile="u280") as cluster:
        cluster.allreduce(vectors(10, 3))


@pytest.mark.parametrize(
    ("tree", "profile", "options", "reason"),
    [
        ("3", "u280", {}, "at most 2 children, not 3"),
        ("9", "fpga", {}, "at most 8 children, not 9"),
        ("2x2", "fpga", {}, "a single switch"),
        ("2", "u280", {"kulisch_bits": 278}, "2 terms need 279 Kulisch bits, not 278"),
        ("2", "u280", {"kulisch_bits": 281}, "at most 280 Kulisch bits"),
        ("2", "MAX_KULISCH_BITS=278", {}, "at most 278 Kulisch bits, not 279"),
        ("2", "u280", {"accumulator": "fp32_arrival"}, "does not sum FP32 under FP32_ARRIVAL"),
        ("2", "LINK_MTU=500", {}, "drops all CONTROL"),
    ],
)
def test_refusals_give_the_reason(tree, profile, options, reason):
    with pytest.raises(InputError, match=reason), Cluster(tree, "sim", profile=profile) as cluster:
        cluster.allreduce(vectors(10, cluster.size), **options)


def test_prism_run_with_a_long_vector_and_loss(tmp_path):
    arrays, output, capture = vectors(20_001), tmp_path / "sum.npy", tmp_path / "run.pcap"
    options = "--profile", "u280", "--link", "udp", "--loss", 0.02, "--pcap", capture
    prism("run", *saved(arrays, tmp_path), "--output", output, *options)
    assert_same_bits(np.load(output), expected_sum(arrays))
    assert "PASS" in prism("verify", capture).stdout


@pytest.mark.parametrize(
    ("arrays", "status", "message"),
    [
        (vectors(10, 3), 2, "switch root (u280) cannot run this call: it takes at most 2 children"),
        ([np.full(5000, 100, np.int8)] * 2, 1, "a sum is 200, which int8 cannot hold"),
    ],
)
def test_prism_run_fails_with_the_reason(arrays, status, message, tmp_path):
    options = "--profile", "u280", "--output", tmp_path / "sum.npy"
    assert message in prism("run", *saved(arrays, tmp_path), *options, status=status).stderr
    assert not (tmp_path / "sum.npy").exists()


def test_a_card_on_a_cable(tmp_path):
    arrays, output, cluster = vectors(9000), tmp_path / "sum.npy", tmp_path / "card.yaml"
    cluster.write_text(
        re.search(r"```yaml\n(.*?)```", (ROOT / "docs/hardware.md").read_text(), re.S)[1]
    )
    with Network() as network:
        host, card = network.host(), network.host()
        network.cable(host, card, mtu=1500)
        with card.entered(), serving("ethernet", "u280", "eth0"):
            host.run(
                *PRISM,
                "run",
                *saved(arrays, tmp_path),
                "--cluster",
                cluster,
                "-o",
                output,
            )
    assert_same_bits(np.load(output), expected_sum(arrays))
