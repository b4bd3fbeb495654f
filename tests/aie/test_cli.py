import numpy as np
import pytest

from prism import aie
from prism.aie.nbody import DESIGNS, NBody, initial_state, read_particles, write_particles
from tests.support import ROOT, prism, shared

EXAMPLES = ROOT / "examples/aie"
SWITCH = EXAMPLES / "packet_switch.py"


def test_nbody_from_file_to_file(tmp_path):
    state = initial_state(128, "cube", 9)
    write_particles(tmp_path / "in.csv", state)
    arguments = "aie nbody --design x1 --input in.csv --steps 2 --output out.csv"
    assert prism(*arguments.split(), cwd=tmp_path).stdout == ""
    host = NBody(DESIGNS["x1"])
    assert read_particles(tmp_path / "out.csv").tobytes() == host.step(host.step(state)).tobytes()
    failed = prism("aie", "nbody", "--input", "in.csv", cwd=tmp_path, status=2)
    assert "use --design x1" in failed.stderr


def test_nbody_draws_an_animation(tmp_path):
    pytest.importorskip("matplotlib")
    from PIL import Image

    prism("aie", "nbody", "--design", "x1", "--steps", 5, "--animation", tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as image:
        assert image.n_frames == 6


def test_nbody_refuses_a_stale_id_table(tmp_path):
    aie.write_packet_ids(tmp_path / "ids.h", NBody(DESIGNS["x10"], id_seed=1).emulator.packet_ids)
    arguments = "aie nbody --packet-ids ids.h --id-seed 2 --output out.csv"
    assert "packet ID mismatch" in prism(*arguments.split(), cwd=tmp_path, status=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["ids.h"]


def test_run_on_amds_packets(tmp_path):
    source = shared("vectors-aie/packet-switch-amd/input.txt")
    prism("aie", "run", SWITCH, "--input", source, "--output", tmp_path / "out.csv")
    got = {}
    for word, data in aie.read_plio(tmp_path / "out.csv").packets():
        got.setdefault(aie.Header.parse(word).id, []).extend(data)
    assert got[3] == list(range(1, 17)) and got[2] == list(range(0, 64, 4))
    assert np.array(got[1]).view("f4").tolist() == list(range(0, 32, 2))
    assert np.array(got[0]).view("i2").tolist() == [
        sign * 4 * n for n in range(16) for sign in (1, -1)
    ]


def test_run_on_amds_bad_parity(tmp_path):
    folder = shared("vectors-aie/x1-amd")
    arguments = ["aie", "run", EXAMPLES / "nbody_x1.py"]
    arguments += [
        "--input",
        f"in_i0={folder}/input_i0.txt",
        "--input",
        f"in_j={folder}/input_j.txt",
    ]
    assert "--allow-bad-parity" in prism(*arguments, status=1).stderr
    done = prism(*arguments, "--allow-bad-parity")
    assert "despite bad parity: 2" in done.stderr and len(done.stdout.split()) == 4 * 226


def test_a_deadlock_leaves_the_picture_and_no_output(tmp_path):
    options = "--iterations 1 --output out.txt --picture graph.svg --stats"
    done = prism("aie", "run", EXAMPLES / "deadlock.py", *options.split(), cwd=tmp_path, status=1)
    assert "in a cycle" in done.stderr and "high water" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["graph.svg"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "must define `graph"),
        ("from prism import aie\naie.Graph().pktsplit('s', 0)", "g.py, line 2: s has 0 branches"),
        ("def", "SyntaxError"),
        (SWITCH.read_text(), "add --input Datain0=FILE"),
    ],
    ids=range(4),
)
def test_run_names_what_is_wrong(tmp_path, text, message):
    (tmp_path / "g.py").write_text(text)
    assert message in prism("aie", "run", "g.py", cwd=tmp_path, status=2).stderr
