"""Switches that sum on the mesh, alone and in whole clusters."""

import math
from collections import defaultdict
from fractions import Fraction
from urllib.request import urlopen

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from scapy.utils import RawPcapReader

import prism
from prism import fabric
from prism.backends import backend_names
from prism.backends import fabric as backend
from prism.exact import Kulisch, to_fractions
from prism.exact.formats import DTYPES
from tests import support

RESULT_CLASS = b"\x88\xb5\x20\x03"


def any_finite(rng, dtype, lanes):
    values = np.frombuffer(rng.bytes(lanes * dtype.itemsize), dtype).copy()
    with np.errstate(invalid="ignore"):
        values[~np.isfinite(values.astype(np.float32))] = 0
    return values


def exact(arrays):
    return [sum(map(Fraction, map(float, lane))) for lane in zip(*arrays, strict=True)]


def elements(total, bits):
    """The sum as integers, in units of 2**-149."""
    return [int.from_bytes(row[1:], "little", signed=True) for row in total.to_elements(bits)]


@pytest.mark.parametrize("children", [1, 2, 7, 16, 17, 255])
def test_any_number_of_children(children):
    rng = np.random.default_rng(children)
    types = list(DTYPES.values())
    arrays = [any_finite(rng, types[-1 - child % 4], 12) for child in range(children)]
    total = backend.create().add(arrays)
    assert elements(total, 320) == [value * 2**149 for value in exact(arrays)]


@pytest.mark.parametrize("limb", [2**63 - 2**33, -(2**63) + 2**33, -1, 2**32 - 1, 0])
def test_partials_that_hold_carries_and_lie_far_apart(limb):
    zeros = np.zeros(1, np.float32)
    parts = [Kulisch(np.array([[limb], [limb]]), low, zeros) for low in (0, 3, 100, 100, 100)]
    expected = sum((limb + (limb << 32)) << 32 * part.low for part in parts)
    assert elements(backend.create().add(parts), 4096) == [expected]


@pytest.mark.parametrize("copies", [1, 7])  # 21 children leave PEs of the square empty
def test_values_that_no_integer_holds(copies):
    inf, nan = math.inf, math.nan
    # Three terms and their sum.
    *terms, expected = np.float32(
        [
            (-0.0, -0.0, -0.0, -0.0),
            (-0.0, 0.0, -0.0, 0.0),
            (-1.0, -0.0, 1.0, 0.0),
            (inf, 1.0, inf, inf),
            (3.0, -inf, -0.0, -inf),
            (inf, 1.0, -inf, nan),
            (1.0, nan, inf, nan),
        ]
    ).T
    total = backend.create().add(terms * copies)
    assert total.round(np.empty(7, np.float32)).tobytes() == expected.tobytes()


def test_counters_follow_the_emulated_run():
    mesh = backend.create()
    mesh.add([np.ones(10, np.float32)] * 2)
    # Two words of counts, one limb and its sign go one hop on wse3, and an advance follows.
    cycles = 4 + 2 * 1 + 7
    assert mesh.counters() == {"cycles": 10 * cycles, "busy_link_cycles": 50, "link_cycles": 130}


def test_steps_shrink_as_the_work_a_lane_grows():
    mesh = backend.create()
    values = np.float32([1e-44, 1e38] * 2000)
    assert elements(mesh.add([values] * 64), 320)[-1] == 64 * Fraction(float(values[1])) * 2**149
    assert mesh.lanes_per_step < 1500


@pytest.mark.parametrize("partial", ["kulisch", "auto"])
@pytest.mark.parametrize("types", [*([dtype] for dtype in DTYPES.values()), [*DTYPES.values()]])
def test_every_format_at_leaves_middles_and_the_root(types, partial):
    rng = np.random.default_rng(1)
    arrays = [any_finite(rng, types[rank % len(types)], 50) for rank in range(8)]
    with prism.Cluster("2x2x2", "sim", "fabric") as cluster:
        assert to_fractions(cluster.allreduce(arrays, "kulisch", partial=partial)) == exact(arrays)
        assert [one["backend"]["cycles"] > 0 for one in cluster.counters().values()] == [True] * 7


@pytest.mark.parametrize("dtype", ["int8", "float16", "bfloat16", "float32", "auto"])
def test_every_result_format_of_a_reduce_on_one_switch(dtype):
    arrays = [np.float32([1e30, 2]), np.int8([-9, 100]), np.float32([-1e30, 2])]
    with prism.Cluster(3, "sim", "fabric") as cluster:
        assert cluster.allreduce(arrays, dtype, root=2).tolist() == [-9, 104]


@pytest.mark.parametrize("other", sorted(set(backend_names()) - {"fabric"}))
@pytest.mark.parametrize("ours", ["root", "middle1", "leaf0"])
def test_beside_other_back_ends(ours, other):
    rng = np.random.default_rng(2)
    arrays = [any_finite(rng, np.dtype(np.float32), 30) for _ in range(4)]
    backends = dict.fromkeys(["root", "middle0", "middle1", "leaf0", "leaf1"], other)
    with prism.Cluster("2x1x2", "sim", backends | {ours: "fabric"}) as cluster:
        assert to_fractions(cluster.allreduce(arrays, "kulisch")) == exact(arrays)


def capture(path, name, lanes, dtype=None, mtu=None):
    rng = np.random.default_rng(lanes)
    arrays = (rng.normal(size=(4, lanes)) * 10.0 ** rng.integers(-9, 3, lanes)).astype(np.float32)
    arrays[:, :3] = -0.0, np.inf, np.nan
    with prism.Cluster("2x2", "sim", name, seed=5, mtu=mtu, pcap=path) as cluster:
        cluster.allreduce(arrays, dtype)
    streams = defaultdict(list)
    with RawPcapReader(str(path)) as reader:
        for frame, _ in reader:
            if frame[12:16] == RESULT_CLASS:
                streams[frame[:12]].append(frame)
    return streams


@pytest.mark.parametrize(
    "case", [(500,), (30_000,), (20_000, "auto", 1500), (700, "kulisch", 576), (9_000, "bfloat16")]
)
def test_each_recipient_gets_the_result_frames_that_numpy_sends(tmp_path, case):
    expected = capture(tmp_path / "numpy.pcap", "numpy", *case)
    assert len(expected) == 6
    assert capture(tmp_path / "fabric.pcap", "fabric", *case) == expected


def test_the_capture_passes_verification(tmp_path):
    support.program("tshark")
    capture(tmp_path / "fabric.pcap", "fabric", 300)
    support.prism("verify", tmp_path / "fabric.pcap", "--wireshark")


def repainting(pe, color, rule):
    def routes(layout):
        over = f"union(layout paint(rect({pe[0]} {pe[1]} 1 1) {color} {rule}))"
        return fabric.loads(fabric.dumps(layout) + over)

    return routes


@pytest.mark.parametrize(
    "broken", [((0, 0), "row1", "[>C]"), ((0, 0), "row1", "[R>]"), ((1, 0), "row1", "[C>L]")]
)
def test_breaking_one_route_stalls_the_sum(monkeypatch, broken):
    arrays = [np.float32([1, 2])] * 3
    with pytest.raises(fabric.StallError):
        backend.FabricBackend(repainting(*broken)).add(arrays)
    monkeypatch.setattr(backend, "create", lambda: backend.FabricBackend(repainting(*broken)))
    with (
        prism.Cluster(3, "sim", "fabric") as cluster,
        pytest.raises(prism.PrismError, match="the fabric stalls"),
    ):
        cluster.allreduce(arrays)


def test_real_gradients_through_real_processes(tmp_path):
    files = [support.shared(f"gradients/rank{rank}.npy") for rank in range(8)]
    done = support.prism("run", *files, "--backend", "fabric", "--output", tmp_path / "sum.npy")
    assert np.load(tmp_path / "sum.npy").tobytes() == prism.exact_sum(map(np.load, files)).tobytes()
    assert "busy link cycles" in done.stdout


def test_a_sum_of_many_steps_shows_in_the_metrics():
    arrays = list(np.random.default_rng(3).standard_normal((2, 50_000), np.float32))
    with prism.Cluster(2, backend="fabric") as cluster:
        assert cluster.allreduce(arrays).tobytes() == (arrays[0] + arrays[1]).tobytes()
        with urlopen(f"{cluster.address}/metrics") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
    counts = {
        sample.labels["event"]: sample.value
        for family in families
        for sample in family.samples
        if sample.name == "prism_backend_events_total"
    }
    assert 50_000 < counts["busy_link_cycles"] < counts["link_cycles"] == counts["cycles"]
