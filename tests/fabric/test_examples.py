"""Every routing pattern, from its example files."""

import runpy

import numpy as np
import pytest

from prism import fabric
from prism.errors import InputError
from prism.fabric.traffic import feed
from tests.fabric.helpers import EXAMPLES, row

RECEIVED = {
    "pipeline": {(0, 0): {"data": [10, 20, 30]}},
    "multicast": {(1, 0): {"data": [7, 8]}, (1, 1): {"data": [7, 8]}},
    "masks": {
        **{(x, y): {"rows": [100 + y]} for x in range(3) for y in range(2)},
        (2, 0): {"rows": [100], "columns": [5]},
    },
    "shift": {(0, y): {"s": [10 * y + 10, 10 * y + 11]} for y in range(3)},
    "moat": {(0, 1): {"up": [1, 2, 3]}},
    "drain": {(0, 0): {"data": [10, 11, 20, 21, 30, 31]}},
    "column": {(0, 3): {"data": [2, 1, 0]}},
    "deferred": {(0, 0): {"data": [20, 21, 10, 11]}},
    "funnel": {(0, 0): {"data": [10, 11, 20, 21, 30, 31, 40, 41]}},
    "teardown": {(1, 0): {"data": [3, 4]}, (2, 0): {"data": [1, 2]}},
}
CODES = {"masks": ["Q7"], "teardown": ["Q9"]}


@pytest.mark.parametrize("profile", ["wse2", "wse3"])
@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.yaml")))
def test_pattern(name, profile):
    parameters = {"N": 4} if name == "funnel" else {}
    layout = fabric.load(EXAMPLES / f"{name}.paint", parameters, profile=profile)
    assert [diagnostic.code for diagnostic in layout.diagnostics] == CODES.get(name, [])
    mesh = fabric.Mesh(layout)
    feed(mesh, EXAMPLES / f"{name}.yaml", parameters)
    assert mesh.run().received == RECEIVED[name]


@pytest.mark.parametrize("shape", [(2, 2), (6, 10)])
def test_the_halo_exchange_brings_all_eight_neighbors(shape):
    cells = np.random.default_rng(0).integers(0, 1 << 20, shape)
    sums, _ = runpy.run_path(str(EXAMPLES / "halo.py"))["box_sum"](cells)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(cells, 1, "edge"), (3, 3))
    assert (sums == windows.sum((2, 3))).all()
    assert not fabric.load(EXAMPLES / "halo.paint", {"NX": 4, "NY": 2}).diagnostics


def fed(tmp_path, text, *rules):
    (tmp_path / "sends.yaml").write_text(text)
    mesh = fabric.Mesh(row(*rules))
    feed(mesh, tmp_path / "sends.yaml")
    return mesh


def test_ports_and_every_kind_of_word(tmp_path):
    text = """
ports: [[-1, all], [1, 0]]
sends:
  - pe: [-1, 0]
    color: 0
    words: [-1, 0xFF, 010, x - 1, <nop+ce reset>, <0x00000000>]
"""
    controls = [fabric.Control.of("nop+ce", "reset"), fabric.Control(0)]
    expected = {(1, 0): {"c": [2**32 - 1, 255, 10, 2**32 - 2, *controls]}}
    assert fed(tmp_path, text, "[L>R]").run().received == expected


@pytest.mark.parametrize(
    ("send", "words"),
    [
        ("pe: [1, 0], color: c, words: [1]", "outside the mesh"),
        ("pe: [0..999999999999, 0], color: c, words: [1]", "outside the mesh"),
        ("pe: [1..0, 0], color: c, words: [1]", "empty"),
        ("pe: (0 0), color: c, words: [1]", "write [x, y]"),
        ("pe: left, color: c, words: [1]", "no region"),
        ("pe: all, color: d, words: [1]", "its colors are: c"),
        ("pe: all, color: c, word: [1]", "did you mean words"),
        ("pe: all, color: c", "no words"),
        ("pe: all, color: c, words: [1.5]", "integer"),
        ("pe: all, color: c, words: [1 2]", "commas"),
        ("pe: all, color: c, words: [4294967296]", "32-bit"),
        ("pe: all, color: c, words: [x + 4294967296]", "32-bit"),
        ("pe: all, color: c, words: [1/x]", "divides by zero"),
        ("pe: all, color: c, words: [advance]", "like <advance>"),
        ("pe: all, color: c, words: [<advanse>]", "no command"),
        ("pe: all, color: c, words: [1, 2], repeat: 16000000", "limit"),
        ("pe: all, color: c, resume: true, rule: '[UD>C]'", "one source"),
    ],
)
def test_a_mistake_in_a_sends_file_names_its_line(tmp_path, send, words):
    with pytest.raises(InputError, match=r"sends.yaml, line 2: sends\[0\]") as caught:
        fed(tmp_path, f"sends:\n  - {{{send}}}\n", "[C>C]")
    assert words in str(caught.value)


def test_a_formula_is_exact_beyond_64_bits(tmp_path):
    formula = "(i + 5) * 0x4000000000000000 * 16 / 0x4000000000000000 - i * 17"
    mesh = fed(tmp_path, f"sends: [{{pe: all, color: c, words: [{formula}], repeat: 2}}]", "[C>C]")
    assert mesh.run().received == {(0, 0): {"c": [80, 79]}}


def test_a_sends_file_can_use_any_name_of_a_region(tmp_path):
    mesh = fabric.Mesh(fabric.loads('name(paint(tile() color(3) [C>C]) "left edge")'))
    (tmp_path / "a.yaml").write_text("sends: [{pe: left edge, color: 3, words: [7]}]")
    feed(mesh, tmp_path / "a.yaml")
    assert mesh.run().received == {(0, 0): {"c3": [7]}}
