import json
import math
from collections import defaultdict
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from prism.capture.reader import Capture
from prism.errors import InputError
from prism.protocol import sizing
from prism.protocol.hardware import parse_profile
from prism.protocol.sizing import Design, Port, Traffic
from tests.support import prism, shared

FORMATS = "int8", "fp16", "bf16", "fp32"


def test_widths_are_the_published_ones():
    assert [sizing.accumulator_bits(format) for format in FORMATS] == [8, 41, 262, 278]
    assert [sizing.accumulator_bits("fp32", terms) for terms in (2, 16, 17)] == [279, 282, 283]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("terms", [1, 2, 16, 1024])
def test_a_width_just_holds_the_largest_sum(dtype, terms):
    info = ml_dtypes.finfo(dtype)
    units = terms * Fraction(float(info.max)) / Fraction(float(info.smallest_subnormal))
    assert sizing.accumulator_bits(dtype, terms) == int(units).bit_length() + 1


def test_port_rates():
    port = Port()
    assert [port.payload_rate(format) for format in FORMATS] == [128] * 4
    assert [port.slices(format) for format in FORMATS] == [4, 2, 2, 1]
    assert [port.least_elements(format, 100) for format in FORMATS] == [50, 25, 25, 13]
    assert Port(512, 250, 2).payload_rate("fp16", 8) == 16
    assert Port(512, 250, 2).least_elements("fp32", 100) == 25
    assert Port(512, 100, 1).least_elements("int8", 2.4) == 3
    assert Port(512, 300, 1).least_elements("int8", 16.8) == 7


def test_the_bottleneck_is_named():
    assert Port().end_to_end("int8", "fp32") == (64, 16, 16, "output", 2048)
    assert Port().end_to_end("fp32", "bf16") == (16, 32, 16, "input", 256)
    assert Port(interval=4).end_to_end("int8", "fp32") == (16, 16, 16, "neither", 512)
    assert Port().end_to_end("fp32", "kulisch", kulisch_bits=280).rate == 1
    assert Port().end_to_end("fp32", "kulisch", kulisch_bits=4096).rate == 1 / 9


def test_values_a_frame_are_the_published_ones():
    columns = [("int8", 280), ("bf16", 280), ("fp32", 280)]
    columns += [("kulisch", bits) for bits in (280, 320, 4096)]
    for mtu, published in {
        576: [528, 264, 132, 14, 12, 1],
        1500: [1452, 726, 363, 40, 35, 2],
        9000: [8952, 4476, 2238, 248, 218, 17],
    }.items():
        assert [sizing.frame_geometry(f, mtu, bits).values for f, bits in columns] == published
    assert sizing.frame_geometry("fp32") == (363, 1512, 1452 / (8 + 1512 + 4 + 12))


def captured_streams(path):
    """The sorted DATA and RESULT traffic between each pair of addresses, without repeats."""
    streams = defaultdict(list)
    for frame in {frame.data for frame in Capture(path) if frame.data[15] in (2, 3)}:
        streams[frame[:12], frame[15]].append(len(frame))
    return sorted((kind, len(sizes), sum(sizes)) for (_, kind), sizes in streams.items())


def planned_streams(links):
    ways = [(kind, *way) for link in links for kind, way in ((2, link.up), (3, link.down))]
    return sorted(way for way in ways if way[1])


@pytest.mark.parametrize(
    ("tree", "ranks", "root", "profile"),
    [("2x2", 4, None, "software"), ("2x1x2", 4, 3, "software"), ("2", 2, 1, "u280")],
)
def test_link_traffic_is_what_a_cluster_sends(tmp_path, tree, ranks, root, profile):
    np.save(tmp_path / "x.npy", np.ones(9001, np.float16))
    options = ["--tree", tree, "--profile", profile, "--mtu", 1500, "--dtype", "float32"]
    options += ["--link", "sim", "--pcap", "run.pcap", *(["--root", root] if root else [])]
    prism("run", *["x.npy"] * ranks, *options, "-o", "sum.npy", cwd=tmp_path)
    links = sizing.link_traffic(
        tree, 9001, "fp16", "fp32", root=root, profile=parse_profile(profile)
    )
    assert planned_streams(links) == captured_streams(tmp_path / "run.pcap")


def test_link_traffic_is_what_the_reference_sends():
    path = shared("vectors/captures/single_allreduce_fp16_mtu576.pcap")
    story = json.loads(path.with_suffix(".json").read_text())
    ranks, length = len(story["inputs"]), story["parameters"]["element_count"]
    links = sizing.link_traffic(str(ranks), length, "fp16", mtu=576)
    assert planned_streams(links) == captured_streams(path)


def test_a_cluster_too_large_to_run_is_planned():
    links = sizing.link_traffic("32x32x32", 363 * 10**7, "fp32")
    assert len(links) == 32 + 32**2 + 32**3
    assert links[-1] == ("rank32767", "leaf1023", 3, *[Traffic(10**7, 1512 * 10**7)] * 2)


def test_the_command_gives_a_builds_figures():
    figures = json.loads(prism("size", "--profile", "fpga", "--range-contexts", 3, "--json").stdout)
    assert figures["widths"]["FP16"] == {"base_bits": 41, "own_bits": 45, "protocol_bits": 282}
    assert figures["state"]["bits"] == 8 * 3 * 16 * 320
    assert list(figures["work"].values()) == [8, 4096, 8 * 4096, 7 * 4096]
    assert {row["mtu"] for row in figures["frames"]} == {576, 1500}
    assert "25 (out of reach)" in prism("size", "--interval", 2).stdout
    assert "number of terms" in prism("size", "--terms", 0, status=2).stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"terms": 16, "kulisch_bits": 281}, "from 282"),
        ({"tree": "2x4", "terms": 7}, "from 8"),
        ({"tree": "51"}, "takes 50 at MTU 1500"),
        ({"tree": "2", "root": 2}, "no rank 2"),
        ({"root": 0}, "needs a tree"),
        ({"profile": "u280", "tree": "3"}, "takes 2"),
        ({"profile": "fpga", "tree": "2x2"}, "single switch"),
        ({"profile": "fpga", "mtu": 9000}, "MTU of 9000"),
        ({"profile": "fpga,KULISCH_W=281"}, "KULISCH_W"),
        ({"input": "kulisch"}, "ranks send"),
        ({"input": "fp64"}, "format 'fp64'"),
        ({"output": "auto"}, "depends on the values"),
        ({"elements_per_cycle": 17}, "from 1 to 16"),
        ({"banks": 0}, "banks is 0"),
        ({"goal": math.nan}, "goal"),
        ({"elements": -1}, "elements is -1"),
    ],
)
def test_an_impossible_design_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        sizing.size(Design(**settings))
