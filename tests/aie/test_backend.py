"""Switches that sum on the array, in whole clusters."""

import math

import numpy as np
import pytest
from scapy.utils import RawPcapReader

import prism
from prism.aie.kulisch import KulischAdder
from prism.backends import aie, backend_names
from prism.exact import to_fractions
from prism.exact.formats import DTYPES
from tests import support
from tests.aie.test_kulisch import fractions, random_terms

RESULT_CLASS = b"\x88\xb5\x20\x03"


def gradients(ranks, lanes):
    generator = np.random.default_rng(lanes)
    scales = 10.0 ** generator.integers(-6, 3, (ranks, lanes))
    values = generator.normal(size=(ranks, lanes)) * scales * (generator.random(lanes) < 0.7)
    return list(values.astype(np.float32))


def result_frames(path, backend, arrays, dtype=None, **options):
    with prism.Cluster("2x2", "sim", backend, seed=3, pcap=path, **options) as cluster:
        cluster.allreduce(arrays, dtype)
    with RawPcapReader(str(path)) as reader:
        return [frame for frame, _ in reader if frame[12:16] == RESULT_CLASS]


@pytest.mark.parametrize("partial", ["kulisch", "auto"])
@pytest.mark.parametrize("formats", [*([dtype] for dtype in DTYPES.values()), [*DTYPES.values()]])
def test_every_format_in_every_role(formats, partial):
    generator = np.random.default_rng(1)
    arrays = [random_terms(generator, formats[rank % len(formats)], 70) for rank in range(8)]
    with prism.Cluster("2x2x2", "sim", "aie") as cluster:
        total = cluster.allreduce(arrays, "kulisch", partial=partial)
        counters = cluster.counters()
    assert to_fractions(total) == fractions(arrays)
    assert [report["backend"]["packets_received"] > 0 for report in counters.values()] == [True] * 7


@pytest.mark.parametrize("dtype", ["int8", "float16", "bfloat16", "float32", "auto"])
def test_every_result_format_on_a_single_switch(dtype):
    arrays = [np.float32([1e30, -0.0, 5]), np.float16([7, -0.0, -5]), np.float32([-1e30, -0.0, 0])]
    with prism.Cluster(3, "sim", "aie") as cluster:
        total = cluster.allreduce(arrays, dtype, root=1)
    assert total.tobytes() == np.float32([7, -0.0, 0]).astype(total.dtype).tobytes()


@pytest.mark.parametrize("other", [name for name in backend_names() if name != "aie"])
@pytest.mark.parametrize("ours", ["root", "middle0", "leaf1"])
def test_beside_other_back_ends(ours, other):
    arrays = gradients(4, 40)
    switches = ["root", "middle0", "middle1", "leaf0", "leaf1"]
    with prism.Cluster("2x1x2", "sim", dict.fromkeys(switches, other) | {ours: "aie"}) as cluster:
        assert to_fractions(cluster.allreduce(arrays, "kulisch")) == fractions(arrays)


@pytest.mark.parametrize(
    ("lanes", "dtype", "options"),
    [
        (8_000, None, {}),
        (20_000, None, {}),
        (9_000, "auto", {"mtu": 1500}),
        (9_000, None, {"mtu": 1500, "faults": prism.Faults(loss=0.05, reorder=0.05)}),
        (900, "kulisch", {"mtu": 576}),
    ],
)
def test_result_frames_are_those_of_numpy(tmp_path, monkeypatch, lanes, dtype, options):
    arrays = gradients(4, lanes)
    expected = result_frames(tmp_path / "numpy.pcap", "numpy", arrays, dtype, **options)
    assert len(expected) > 6
    for merge_seed in ("", "1", "2"):
        monkeypatch.setenv(aie.MERGE_SEED_VARIABLE, merge_seed)
        frames = result_frames(tmp_path / "aie.pcap", "aie", arrays, dtype, **options)
        # It has fewer capability pages, so the same seed loses other frames.
        arrange = set if "faults" in options else list
        assert arrange(frames) == arrange(expected)


def use_a_wrong_table(monkeypatch, check_ids):
    tables = {"terms": (0, 1, 2, 3), "sums": (1, 0, 2, 3)}
    adder = KulischAdder(packet_ids=tables, check_ids=check_ids)
    monkeypatch.setattr(aie, "create", lambda: aie.AieBackend(adder))


def test_a_wrong_id_table_fails_the_operation(monkeypatch):
    use_a_wrong_table(monkeypatch, check_ids=True)
    with (
        prism.Cluster(2, "sim", "aie") as cluster,
        pytest.raises(prism.PrismError, match="packet ID mismatch"),
    ):
        cluster.allreduce(gradients(2, 8))


def test_the_answer_comes_from_s2mm_and_nowhere_else(monkeypatch):
    use_a_wrong_table(monkeypatch, check_ids=False)
    with prism.Cluster(2, "sim", "aie") as cluster:
        assert cluster.allreduce([np.float32([1, 2, 3, 4])] * 2).tolist() == [4, 2, 6, 8]


def test_the_inexact_accumulator_is_refused():
    with (
        prism.Cluster(2, "sim", "aie") as cluster,
        pytest.raises(prism.PrismError, match=r"(?i)fp32"),
    ):
        cluster.allreduce(gradients(2, 8), accumulator="fp32_arrival")


def test_real_gradients_through_real_processes(tmp_path):
    files = [support.shared(f"gradients/rank{rank}.npy") for rank in range(8)]
    output = tmp_path / "sum.npy"
    done = support.prism("run", *files, "--backend", "aie", "--tree", "2x4", "--output", output)
    lanes = np.array([np.load(file) for file in files]).T.tolist()
    assert np.load(output).tobytes() == prism.exact_sum(map(np.load, files)).tobytes()
    assert np.allclose(np.load(output), list(map(math.fsum, lanes)), rtol=2**-24, atol=0)
    assert "packets sent" in done.stdout + done.stderr


def test_the_capture_passes_verification(tmp_path):
    support.program("tshark")
    result_frames(tmp_path / "aie.pcap", "aie", gradients(4, 300))
    support.prism("verify", tmp_path / "aie.pcap", "--wireshark")
