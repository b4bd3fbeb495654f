"""Paint refuses what is past a limit early, and below it does work in proportion to the job."""

import gc
import tracemalloc

import pytest

from prism import fabric
from prism.fabric.paint import budget, regions
from tests.fabric.helpers import errors, rules

START = "let c = color() let r = tile()\n"
WAFER = START + "let wafer = rect(0 0 2048 1024) let r = wafer\n"


@pytest.fixture
def peak():
    """Gives the most bytes that were allocated at once."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.fixture
def copied(monkeypatch):
    """The PEs and rectangles of each union made."""
    sizes, union = [], regions.union

    def counted(*operands):
        result = union(*operands)
        sizes.append(result.box.width * result.box.height + result.rectangles)
        return result

    monkeypatch.setattr(regions, "union", counted)
    return sizes


@pytest.mark.parametrize(
    "text",
    [
        "r : paint(c [C>C])\n" * 1900,
        "r : union(paint(wafer c [C>C]))\n" * 1900,
        "union(" + "paint(wafer c [C>C]) " * 1900 + ")",
    ],
    ids=["lines", "unions", "one union"],
)
def test_repainting_a_wafer_is_refused_in_little_memory(text, peak):
    assert "2,000,000 steps" in errors(WAFER + text)[-1].message
    assert peak() < 32 << 20


@pytest.mark.parametrize(
    "value", ["paint(wafer c [R>L|L])", "rep(tile() 2048 1024)", "union(wafer tile())"]
)
def test_only_the_regions_still_held_count_as_memory(value, monkeypatch, peak):
    monkeypatch.setattr(budget, "MAX_BYTES", 32 << 20)
    (error,) = errors(WAFER + "".join(f"let r{n} = {value}\n" for n in range(40)))
    assert "more than 32 MiB at once" in error.message
    assert peak() < 48 << 20
    rebinding = f"define f() {{ define g() {{ 0 }} let r = {value} r }}" + " let r = f()" * 40
    assert fabric.loads(WAFER + rebinding).box.width == 2048


def test_tables_count_as_memory_too(monkeypatch):
    monkeypatch.setattr(budget, "MAX_BYTES", 4 << 20)
    lines = "".join(f"let r{n + 1} = name(r{n} 'n{n})\n" for n in range(1000))
    assert "at once" in errors(f"let r0 = tile() {lines}")[0].message


def test_a_growing_region_lets_go_of_large_parts(monkeypatch):
    monkeypatch.setattr(budget, "MAX_BYTES", 100 << 20)
    assert fabric.loads(START + "r : union(rect(0 0 2048 1024))\n" * 80).box.width == 2048


def test_a_repeat_takes_no_room_for_the_space_around_a_name(peak):
    names = " ".join(f"name(rect({n} 0 1 1) 'n{n})" for n in range(100))
    layout = fabric.loads(f"rep(union(rect(0 0 200 200) {names}) 1 1)")
    assert layout.labelled("n7") == [(7, 0)]
    assert peak() < layout.grid.nbytes + (1 << 20)


@pytest.mark.parametrize(
    "line",
    [
        "r : union(paint(rect({n} 0 1 1) c [C>C]))",
        "r : union(code(rect({n} 0 1 1) 'p [n:{n}]))",
        "r : vstack(paint(rect(0 0 100 1) c [C>C]))",
        "let r = hstack(paint(tile() c [C>C]) r tile())",
        "r : place(1 0) r : union(colorpair(tile() color(0) color(1)))",
    ],
)
def test_a_growing_region_is_not_copied_for_each_line(line, copied):
    box = fabric.loads(START + "\n".join(line.format(n=n) for n in range(1000))).box
    assert box.width * box.height >= 1000
    assert sum(copied) < 4 * box.width * box.height


def test_growth_on_both_sides_and_in_two_branches():
    step = "let r = hstack(paint(tile() c [C>]) r paint(tile() c [C>C])) r : place(2 0)\n"
    layout = fabric.loads(START + step * 30 + "let s = r\n" + step * 2 + "vstack(r hflip(s))")
    assert layout.box == (2, 0, 65, 2)
    assert rules(layout) == [
        ["[C>]"] * 32 + [""] + ["[C>C]"] * 32,
        ["[C>C]"] * 30 + [""] + ["[C>]"] * 30 + [""] * 4,
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("define f(r) { f(union(r paint(wafer c [C>C]))) } f(r)", "2,000 calls"),
        ("define f(n) { setif(n hstack(f(n - 1) f(n - 1)) tile()) } f(99)", "20,000 steps"),
    ],
)
def test_runaway_recursion_is_refused_before_any_region_is_made(text, words, monkeypatch, copied):
    monkeypatch.setattr(budget, "MAX_STEPS", 2_000_000 if "calls" in words else 20_000)
    (error,) = errors(WAFER + text)
    assert words in error.message
    assert not copied
    assert gc.isenabled()


def test_a_file_is_parsed_once_however_often_it_is_included(tmp_path):
    (tmp_path / "part.paint").write_text("tile() tile()")
    text = 'define f() { include "part.paint" } hstack(f() f() f())'
    layout = fabric.loads(text, name=str(tmp_path / "main.paint"))
    assert (layout.box.width, [d.code for d in layout.diagnostics]) == (3, ["unused"])
