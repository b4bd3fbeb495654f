import json
from xml.etree import ElementTree

import pytest

from prism import fabric
from prism.fabric.drawing import draw
from tests.fabric.helpers import EXAMPLES
from tests.support import prism

SVG = "{http://www.w3.org/2000/svg}"


def files(folder, rules, send):
    tiles = " ".join(f"paint(tile() c {rule})" for rule in rules)
    (folder / "a.paint").write_text(f"let c = color()\nhstack({tiles})")
    (folder / "a.yaml").write_text(f"sends: [{{pe: [0, 0], color: c, {send}}}]")
    return folder / "a.paint", folder / "a.yaml"


def test_check_fails_on_an_error_and_the_original_build_is_printed(tmp_path):
    paint, _ = files(tmp_path, ["[C>C ; UXC]"], "")
    picture = tmp_path / "a.svg"
    assert "error[Q5]" in prism("fabric", "check", paint, "--svg", picture, status=1).stdout
    assert not picture.exists()
    done = prism("fabric", "check", paint, "--as-original", "--svg", picture)
    assert "warning[Q5]" in done.stderr
    assert str(fabric.loads(done.stdout).rule((0, 0), "c")) == "[C>C ; U>C]"
    assert "c [C>C ; U>C]" in [
        title.text for title in ElementTree.parse(picture).iter(f"{SVG}title")
    ]


def test_check_runs_traffic_for_the_mistakes_that_need_it(tmp_path):
    paint, sends = files(tmp_path, ["[C>C ; C>]"], "words: [<reset>, 1], flip: true")
    assert "error[Q10]" in prism("fabric", "check", paint, "--sends", sends, status=1).stdout


def test_run_as_json():
    paths = EXAMPLES / "funnel.paint", EXAMPLES / "funnel.yaml"
    done = prism("fabric", "run", *paths, "-DN=1", "--profile", "wse2", "--json")
    assert json.loads(done.stdout) == {
        "cycles": 8,
        "hops": 3,
        "stalled": False,
        "received": [{"pe": [0, 0], "color": "data", "words": [10, 11], "cycles": [6, 7]}],
    }


def test_a_stalled_run_keeps_its_trace_and_what_arrived(tmp_path):
    paths = files(tmp_path, ["[C>R]", "[L>C ; R>C]"], "words: [5, <advance>, 6]")
    done = prism("fabric", "run", *paths, "--trace", tmp_path / "trace", status=1)
    assert done.stdout == "(1, 0) c: 5\n"
    assert "is at position 1 there" in done.stderr
    assert "advance 0->1" in (tmp_path / "trace").read_text()


def test_reduce_writes_its_program_and_a_plot(tmp_path):
    pytest.importorskip("matplotlib")
    paint, plot = tmp_path / "a.paint", tmp_path / "a.svg"
    options = ["--words", "16", "--algorithm", "tree", "--profile", "wse2", "--json"]
    line = json.loads(prism("fabric", "reduce", *options, "--paint", paint, "--plot", plot).stdout)
    assert (line["emulated"], line["model"]) == (70, 84)
    assert str(fabric.load(paint).rule((8, 0), "row0")) == "[R>C ; R>L]"
    assert "tree" in [text.text for text in ElementTree.parse(plot).iter(f"{SVG}text")]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check", "absent.paint"], "cannot read"),
        (["check", EXAMPLES / "funnel.paint", "-D", "N"], "NAME=INTEGER"),
        (["run", "a.paint", "a.yaml", "--trace", "./a.yaml"], "overwritten"),
        (["reduce", "--pes", "5000"], "1,024"),
        (["reduce", "--algorithm", "ring"], "choose star"),
        (["reduce", "--plot", "a.txt"], ".svg"),
    ],
)
def test_bad_usage(arguments, words):
    done = prism("fabric", *arguments, status=2)
    assert words in done.stderr
    assert not done.stdout


def test_a_drawing_has_every_pe_and_keeps_names_as_text():
    region = fabric.rect(0, 0, 5, 3).paint(fabric.Color("<b>&\x07"), "[L>RC]")
    root = ElementTree.fromstring(draw(fabric.build(region)))
    assert len(list(root.iter(f"{SVG}use"))) == 15
    assert any(text.text.startswith("<b>&") for text in root.iter(f"{SVG}text"))
    assert ElementTree.fromstring(draw(fabric.loads("tile()"))).find(f"{SVG}use") is not None


def test_a_parameter_that_only_the_sends_file_reads_is_in_use(tmp_path):
    paint, sends = files(tmp_path, ["[C>C]"], "words: [B + 1]")
    done = prism("fabric", "run", paint, sends, "-DB=4", "-DZ=1")
    assert done.stdout.startswith("(0, 0) c: 5\n")
    for text in (
        done.stderr,
        prism("fabric", "check", paint, "--sends", sends, "-DB=4", "-DZ=1").stdout,
    ):
        assert "parameter Z" in text
        assert "parameter B" not in text


def test_a_mesh_too_large_to_draw_is_refused_before_any_output(tmp_path):
    paint, picture = tmp_path / "a.paint", tmp_path / "a.svg"
    paint.write_text("rect(0 0 300 300)")
    done = prism("fabric", "check", paint, "--print", "--svg", picture, status=2)
    assert (done.stdout, "65,536" in done.stderr) == ("", True)
