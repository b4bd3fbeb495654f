"""The mistakes that show without running: Q1 to Q9, and the numbering of colors."""

import pytest

from prism import fabric
from tests.fabric.helpers import errors, marked, row, rules

C = "let c = color()\n"
PAIR = "let c = color() let d = color() define pair(r) { colorpair(r c d) }\n"
SWITCHING = [*range(10), 12, 13, 16, 17, 20, 21]


def facts(diagnostic):
    return diagnostic.severity, diagnostic.code, marked(diagnostic), diagnostic.color, diagnostic.pe


def test_q1_names_the_pe_where_it_ends_up_and_the_original_keeps_the_first_rule():
    text = (
        f"{C}let r = hstack(tile() paint(tile() c [C>C]))\n"
        "r : paint(c [C>])\n"
        "place(hflip(hstack(r tile() tile())) 10 5)"
    )
    (error,) = errors(text)
    assert facts(error) == ("error", "Q1", "[C>]", "c", (12, 5))
    assert (error.span.line, error.other.line) == (3, 2)
    layout = fabric.loads(text, as_original=True)
    assert rules(layout) == [["", "", "[C>C]", "[C>]"]]
    assert [d.severity for d in layout.diagnostics] == ["warning"]


def test_q2():
    layout = fabric.loads(f"{C}paint(rect(0 0 2 2) c [L|U>D|D])")
    assert list(map(facts, layout.diagnostics)) == [("warning", "Q2", "L|U>D|D", "c", (0, 0))]
    assert rules(layout) == [["[U>]"] * 2, ["[U>D]"] * 2]


def test_q3_and_q4_and_what_the_original_builds():
    text = f"{C}paint(vstack(rect(0 0 1 2) rect(0 0 1 2)) c [U|U>DC|D])"
    assert [(d.code, d.pe) for d in errors(text)] == [("Q3", (0, 0)), ("Q4", (0, 2))]
    built = rules(fabric.loads(text, as_original=True))
    assert built == [["[U>C]"], ["[>DC]"], ["[>C]"], ["[>C]"]]
    tiles = fabric.loads(f"{C}paint(vstack(tile() tile() tile()) c [U|U>D])", as_original=True)
    assert rules(tiles) == [["[>D]"]] * 3


@pytest.mark.parametrize("combine", ["union", "hstack", "vstack"])
def test_a_composite_region_takes_a_rule_without_a_mask(combine):
    region = f"{combine}(tile() rect(1 0 1 1))"
    assert not fabric.loads(f"{C}paint({region} c [C>C])").diagnostics
    assert errors(f"{C}paint({region} c [C>R|R])")[0].code == "Q3"


def test_q5_and_what_the_original_builds():
    text = f"{C}paint(tile() c [C>C ; UXC])"
    assert list(map(facts, errors(text))) == [("error", "Q5", "UXC", "c", (0, 0))]
    assert rules(fabric.loads(text, as_original=True)) == [["[C>C ; U>C]"]]


@pytest.mark.parametrize("as_original", [False, True])
@pytest.mark.parametrize(
    ("rule", "code", "under"),
    [
        ("[C>C ; R>C ; L>C ; U>C ; D>C]", "Q6", "D>C"),
        ("[UD>C]", "sources", "UD>C"),
        ("[C>L R>L]", "semicolon", "C>L R>L"),
        ("[C>L\nR>L ring]", "semicolon", "C>L\nR>L"),
        ("[C>C pop=all pop=adv]", "pop", "pop=adv"),
        ("[C>C pop=some]", "rule", "pop=some"),
        ("[C>C rign]", "rule", "rign"),
        ("[C>C* ; R>C*]", "rule", "R>C*"),
        ("[C>R*|R]", "rule", "C>R*|R"),
        ("[c>r]", "rule", "c>r"),
        ("[C>C ;; R>C]", "rule", ""),
        ("[]", "rule", ""),
        ("[CXC]", "partner", "[CXC]"),
    ],
)
def test_errors_in_a_rule(rule, code, under, as_original):
    (error,) = errors(f"{C}place(paint(tile() c {rule}) 3 4)", as_original=as_original)
    assert facts(error) == ("error", code, under, "c", (3, 4))
    assert error.cure


def test_q7_is_a_note_and_only_for_differing_rules():
    text = f"{C}union(paint(rect(0 0 3 1) c [C>C]) paint(rect(1 0 1 1) c {{}}))"
    (note,) = fabric.loads(text.format("[C>]")).diagnostics
    assert facts(note) == ("note", "Q7", "[C>]", "c", (1, 0))
    assert not fabric.loads(text.format("[C>C]")).diagnostics


@pytest.mark.parametrize(
    ("receiver", "code"), [("[R>C]", "Q8"), ("[>C]", "Q8"), (None, "Q9"), ("[L>C tip]", "Q9")]
)
def test_routes_that_lead_nowhere(receiver, code):
    (warning,) = row("[C>R]", receiver).diagnostics
    assert facts(warning) == ("warning", code, "[C>R]", "c", (1, 0))


def test_a_source_in_any_position_will_do():
    assert not row("[C>R]", "[R>C ; L>C]").diagnostics


@pytest.mark.parametrize(
    ("receiver", "words"),
    [("paint(tile() d [LHC])", "c has no rule there"), ("paint(tile() c [LHC])", "nothing reads")],
)
def test_q8_half_a_swap(receiver, words):
    (warning,) = fabric.loads(f"{PAIR}pair(hstack(paint(tile() c [C>R]) {receiver}))").diagnostics
    assert (warning.code, warning.pe) == ("Q8", (1, 0))
    assert words in warning.message


def test_q8_half_a_swap_of_the_core():
    (warning,) = fabric.loads(f"{PAIR}pair(paint(tile() c [CXC]))").diagnostics
    assert (warning.code, warning.color) == ("Q8", "d")


def test_one_warning_covers_all_pes_of_a_rule():
    (warning,) = fabric.loads(f"{C}paint(rect(0 0 300 200) c [D|D>U])").diagnostics
    assert (warning.code, warning.pe, warning.pe_count) == ("edge", (0, 199), 300)


def test_all_errors_are_reported_together_and_each_once():
    text = f"{C}define f() {{ paint(tile() c [UD>C]) }}\npaint(hstack(f() f() f()) c [C>C ; CHC])"
    assert [error.code for error in errors(text)] == ["sources", "Q1", "Q5"]


def program(*colors, pairs=()):
    """Colors k0, k1, ...: each is (its argument, whether it switches)."""
    lines = ["let r = tile()"]
    for i, (number, switches) in enumerate(colors):
        lines.append(f"let k{i} = color({number}) r : paint(k{i} [C>C {'ring' * switches}])")
    return "\n".join([*lines, *(f"r : colorpair(k{a} k{b})" for a, b in pairs)])


def numbers(text, **options):
    return list(fabric.loads(text, **options).names.values())


PLAIN, SWITCH = ("", False), ("", True)


def test_numbers_go_to_fixed_colors_then_pairs_then_switches_then_the_rest():
    text = program(
        PLAIN, SWITCH, PLAIN, PLAIN, (0, False), PLAIN, (7, False), pairs=[(2, 3), (5, 6)]
    )
    assert numbers(text) == [10, 1, 2, 3, 0, 6, 7]


def test_all_24_colors_can_be_used_with_16_switching():
    found = numbers(program(*[PLAIN] * 8, *[SWITCH] * 16, pairs=[(0, 1), (2, 3), (8, 9)]))
    assert sorted(found) == list(range(24))
    assert sorted(found[8:]) == SWITCHING
    assert found[0] ^ 1 == found[1]


def test_every_color_switches_on_wse2():
    assert numbers(program(*[SWITCH] * 24), profile="wse2") == list(range(24))


def test_one_number_is_one_color():
    assert errors(program((3, False), (3, False)))[0].code == "Q1"


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        (program(*[PLAIN] * 25), "colors", "25 colors"),
        (program(*[SWITCH] * 17), "colors", "17 colors switch"),
        (program((10, True)), "switch", "10 cannot switch"),
        (program((10, False), SWITCH, pairs=[(0, 1)]), "switch", "11 cannot switch"),
        (program((1, False), (2, False), pairs=[(0, 1)]), "pair", "must be 0"),
        (program((4, False), PLAIN, (5, False), pairs=[(0, 1)]), "pair", "taken"),
        (program(PLAIN, PLAIN, PLAIN, pairs=[(0, 1), (1, 2)]), "pair", "already has"),
        (program(PLAIN, pairs=[(0, 0)]), "pair", "its own partner"),
        (
            program(PLAIN, PLAIN, *[(n, False) for n in range(0, 24, 2)], pairs=[(0, 1)]),
            "pair",
            "no two",
        ),
    ],
)
def test_colors_that_cannot_be_numbered(text, code, words):
    (error,) = errors(text)
    assert error.code == code
    assert words in error.message
    assert error.span and error.color and error.pe and error.cure


def test_a_report_reads_like_a_compilers():
    (error,) = errors(f"{C}\tpaint(tile() c [UD>C])", name="a.paint")
    assert str(error).splitlines()[:4] == [
        "a.paint:2:18: error[sources]: a position has one source",
        "    2 |  paint(tile() c [UD>C])",
        "      |                  ^^^^",
        "      = color c, PE (0, 0)",
    ]
