"""Paint's grammar and regions."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prism import fabric
from tests.fabric.helpers import EXAMPLES, errors, marked, rules

C = "let c = color()\n"


@pytest.mark.parametrize(
    ("text", "box"),
    [
        ("tile()", (0, 0, 1, 1)),
        ("rect(2 -3 4 5)", (2, -3, 4, 5)),
        ("rect(2 - 3 4-1 1+2*3 (1+2)*3)", (-1, 3, 7, 9)),
        ("rect(-7/2 -7//2 7/2 10-2-3)", (-4, -4, 3, 5)),
        ("rect((3 -1) 0 0x10 010)", (2, 0, 16, 10)),
        ("let n = 3 -1 rect(0 0 n (1))", (0, 0, 2, 1)),
        ("let H = 2 let V = 3 let C = 1 let all = rect(C C H V) all", (1, 1, 2, 3)),
        ("(* a (* nested\n *) one *) rect(0 0(**)2 1) (* end *)", (0, 0, 2, 1)),
        ('name(tile() "(* no comment")', (0, 0, 1, 1)),
        ("hstack(rect(1 0 2 1) rect(9 2 3 1))", (1, 0, 5, 3)),
        ("vstack(rect(0 1 1 2) rect(2 9 1 3))", (0, 1, 3, 5)),
        ("hstack(rect(0 0 0 9) tile() hstackrep(tile() 0) tile())", (0, 0, 2, 1)),
        ("hstackrep(rect(1 1 2 1) 3 2)", (1, 1, 10, 1)),
        ("vstackrep(rect(0 0 1 2) 3 1)", (0, 0, 1, 8)),
        ("rep(rect(0 0 2 3) 4 5)", (0, 0, 8, 15)),
        ("let r = tile() r : place(2 3) r : hstackrep(2)", (2, 3, 2, 1)),
        ("let r = tile() let s = r r : place(5 5) s", (0, 0, 1, 1)),
        (
            "define f(a b) { let n = a * b rect(0 0 n 1) } let n = 1 vstack(f(2 3) f(n n))",
            (0, 0, 6, 2),
        ),
        ("define f(n) { setif(n hstack(tile() f(n-1)) rect(0 0 0 0)) } f(20)", (0, 0, 20, 1)),
        ("let tile = tile() let name = 2 name(hstackrep(tile name) 'a.b-c)", (0, 0, 2, 1)),
    ],
)
def test_shapes(text, box):
    assert fabric.loads(text).box == box


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("[C>DL]", "[C>LD]"),
        ("[ C > C ; ]", "[C>C]"),
        ("[U>]", "[U>]"),
        ("[>C]", "[>C]"),
        ("[C>L;R>L*]", "[C>L ; R>L*]"),
        ("[C>L* ; (* a ] here *)\n R>L pop=adv ring]", "[C>L ; R>L ; ring pop=adv]"),
        (
            "[C>L;R>L;U>L;D>L; fabadder tip pop = all]",
            "[C>L ; R>L ; U>L ; D>L ; tip fabadder pop=all]",
        ),
        ("[U|U>DC|D* ; C>D pop=advnop]", "[>C ; C>D ; pop=advnop]"),
        ("[H]", "[H]"),
        ("[UVD;DVU]", "[UVD ; DVU]"),
    ],
)
def test_rules(written, meant):
    layout = fabric.loads(f"{C}colorpair(paint(tile() c {written}) c color())")
    assert rules(layout) == [[meant]]


def test_masks_act_on_the_edges_of_a_rect_or_a_repeated_block():
    expected = [["[R>C]", "[R>LC]", "[>LC]"], ["[R>DC]", "[R>LDC]", "[>LDC]"]]
    for region in ("rect(4 4 3 2)", "rep(tile() 3 2)", "vstackrep(hstack(tile() rect(0 0 2 1)) 2)"):
        assert rules(fabric.loads(f"{C}paint({region} c [R|R>LDC|LD])")) == expected


def test_gaps_stay_unpainted():
    layout = fabric.loads(f"{C}paint(hstackrep(tile() 2 1) c [C>C])")
    assert rules(layout) == [["[C>C]", "", "[C>C]"]]


def test_a_union_keeps_all_colors_and_the_later_rule():
    layout = fabric.loads(
        f"{C}let d = color() let r = rect(0 0 2 1)"
        "union(paint(paint(r c [C>C]) d [C>]) paint(tile() c [C>]))"
    )
    assert (rules(layout), rules(layout, "d")) == ([["[C>]", "[C>C]"]], [["[C>]", "[C>]"]])


def test_hflip_mirrors_in_place():
    layout = fabric.loads(f"{C}hflip(hstack(paint(rect(3 0 1 1) c [C>RU ; L>C]) rect(0 0 2 1)))")
    assert (layout.box, rules(layout)) == ((3, 0, 3, 1), [["", "", "[C>LU ; R>C]"]])


def test_code_and_names_follow_their_pes():
    layout = fabric.loads(
        f"{C}let a = name(code(tile() 'my-core [rx:c n:N]) 'first)"
        'hflip(hstack(a code(rect(0 0 2 1) "other")))',
        {"N": 7},
    )
    ((pe, bindings),) = layout.running("my-core")
    assert (pe, layout.number(bindings["rx"]), bindings["n"]) == ((2, 0), 10, 7)
    assert layout.labelled("first") == [(2, 0)]


def test_includes_are_found_beside_the_including_file(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/a.paint").write_text('include "b.paint"\ndefine f() { rect(0 0 w 1) }')
    (tmp_path / "lib/b.paint").write_bytes(b"\xef\xbb\xbflet w =\r\n\t4\r\n")
    (tmp_path / "main.paint").write_text('include "lib/a.paint"\nf()')
    assert fabric.load(tmp_path / "main.paint").box.width == 4
    (tmp_path / "lib/b.paint").write_text('\ninclude "a.paint"')
    with pytest.raises(fabric.PaintError, match=r"b.paint:2:1: .* includes itself"):
        fabric.load(tmp_path / "main.paint")


@pytest.mark.parametrize(
    ("text", "under", "words"),
    [
        ("rect(0, 0 1 1)", ",", "no commas"),
        ("rect (0 0 1 1)", "0", "must touch"),
        ("tile ()", ")", "must touch"),
        ("rect(0 0 1 1\nlet a = 1", "(", "never closed"),
        ("tile() (* open", "(*", "never ends"),
        ("paint(tile() color() [C>R)", "[", "never ends"),
        ("let r = [C>R]", ">", "last argument of paint"),
        ("# hello", "#", "(* and *)"),
        ("rect(0 0 NX 1)", "NX", "-D NX=VALUE"),
        ("let data = 1 rect(0 0 daat 1)", "daat", "did you mean data"),
        ("hstak(tile())", "hstak", "did you mean hstack"),
        ("rect(0 0 1)", "rect(0 0 1)", "takes 4 arguments"),
        ("rect(0 0 1 tile())", "tile()", "expected an integer"),
        ("rect(0 0 1 -1)", "rect(0 0 1 -1)", "cannot be 1 by -1"),
        ("rect(0 0 1.5 1)", "1.5", "integer"),
        ("rect(0 0 1/(1-1) 1)", "1-1", "divisor"),
        ("color(24)", "color(24)", "0 to 23"),
        ("let a = 1", "let a = 1", "must end with a region"),
        ("", "", "must end with a region"),
        ("code(tile() 'p [1])", "code(tile() 'p [1])", "binds"),
        ('include "absent.paint"', 'include "absent.paint"', "cannot read"),
        ("range(0 4)", "range(0 4)", "not supported"),
        ("arrayplace(tile() v [i:v])", "arrayplace(tile() v [i:v])", "not supported"),
        ("transport('a.b 'c.d 'e)", "transport('a.b 'c.d 'e)", "not supported"),
        ("let r = tile() r : terminal('t CENTER [1])", "terminal('t CENTER [1])", "not supported"),
        ("code(tile() 'p [i:@i])", "@i", "not supported"),
        ("rep(tile() 99999 99999)", "rep(tile() 99999 99999)", "limit"),
        ("union(tile() rect(9999 9999 1 1))", "union(tile() rect(9999 9999 1 1))", "limit"),
        ("place(tile() 0 4294967296)", "place(tile() 0 4294967296)", "32 bits"),
        ("tile()\u200b", "\u200b", "U+200B"),
        ("define f() { f() } f()", "f()", "too deeply"),
        ("(" * 500, "(", "nests"),
        ("let a = 4294967296 let b = a*a*a", "a*a*a", "64 bits"),
    ],
)
def test_mistakes_are_placed_and_explained(text, under, words):
    (error,) = errors(text)
    assert marked(error) == under
    assert words in str(error)


def test_a_thrown_away_result_and_an_unread_parameter_are_warnings():
    layout = fabric.loads(f"{C}let r = tile()\npaint(r c [C>C])\nr", {"NZ": 1})
    assert [(d.code, d.span and d.span.line) for d in layout.diagnostics] == [
        ("unused", None),
        ("unused", 3),
    ]


WORDS = "let define a b = : ( ) [ ] { } tile() color() paint( union( rect( hflip( 1 - * > C; 'x @x"


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*WORDS.split(), " ", "(*", "*)", '"', "\x1b"]), max_size=14))
def test_any_text_is_a_layout_or_a_paint_error(words):
    try:
        assert fabric.loads(" ".join(words)).box.width
    except fabric.PaintError as error:
        assert "error[" in str(error)
        assert "\x1b" not in str(error)


def everything(layout):
    return (
        layout.box,
        layout.pairs,
        {color: rules(layout, color) for color in layout.painted},
        sorted(
            (pe, [(key, layout.number(value)) for key, value in bindings.items()])
            for pe, bindings in layout.running("stencil")
        ),
    )


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.paint")), ids=lambda path: path.stem)
def test_a_printed_layout_reads_back_the_same(path):
    layout = fabric.load(path, {"N": 3, "NX": 6, "NY": 4})
    assert everything(fabric.loads(fabric.dumps(layout))) == everything(layout)


@settings(max_examples=50)
@given(st.lists(st.tuples(*[st.integers(0, 5)] * 4, st.sampled_from(["[C>C]", "[R|R>L|L]"]))))
def test_routes_built_in_python_print_as_paint(strokes):
    color = fabric.Color("my color")
    parts = [fabric.rect(*box).paint(color, rule) for *box, rule in strokes]
    layout = fabric.build(fabric.union(fabric.tile().name("a b"), *parts).hstackrep(3, 1))
    again = fabric.loads(fabric.dumps(layout))
    assert everything(again) == everything(layout)
    assert again.labelled("a b") == layout.labelled("a b")


def test_recursion_can_cross_a_wafer():
    text = f"{C}define row(n) {{ setif(n hstack(row(n - 1) paint(tile() c [C>C])) tile()) }} row(N)"
    usual = sys.getrecursionlimit()
    assert fabric.loads(text, {"N": 1999}).box.width == 2000
    assert "2,000 calls" in errors(text, parameters={"N": 2000})[0].message
    assert sys.getrecursionlimit() == usual


@pytest.mark.parametrize(
    ("addition", "notes"), [("paint({} c [C>])", 2500), ("code({} 'p [n:{}])", 0)]
)
def test_a_region_can_grow_line_by_line(addition, notes):
    lines = [
        f"r : union({addition.format(f'rect({n % 50} {n // 50} 1 1)', n)})" for n in range(2500)
    ]
    layout = fabric.loads("\n".join([C, "let r = paint(rect(0 0 50 50) c [C>C])", *lines]))
    assert [note.pe for note in layout.diagnostics] == [(n % 50, n // 50) for n in range(notes)]
    assert len(list(layout.running("p"))) == 2500 - notes


@pytest.mark.parametrize("spread", ["rep(r 40 1000)", "union(r place(r 1300 1300))"])
def test_too_many_large_layers_are_refused_before_they_are_made(spread):
    names = " ".join(f"name(rect({n % 40} 0 1 1) 'n{n})" for n in range(1500))
    (error,) = errors(f"let r = union({names}) {spread}")
    assert "1,073,741,824 PEs in all" in error.message


def test_an_include_of_a_link_to_itself_is_an_error(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (error,) = errors('include "loop"', name=str(tmp_path / "a.paint"))
    assert error.code == "include"
