import math
from typing import Any

import pytest

from prism.documents import Section, parse_document, read_document
from prism.errors import InputError


class Port(Section):
    mac: str = ""
    mtu: int
    up: bool = True


class Box(Section):
    name: str = ""
    ports: list[Port] | int = 0
    anything: Any = None


def parse(text):
    return parse_document(text, Box, "box.yaml")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("12:34:56:12:34:56", "12:34:56:12:34:56"),
        ("1e-3", 0.001),
        ("no", "no"),
        ("010", 10),
        ("0x1F", 31),
        ("1_000", 1000),
        ("-.inf", -math.inf),
        ("-0", -0.0),
        ("'7'", "7"),
        ("2001-01-01", "2001-01-01"),
        ("~", None),
    ],
)
def test_scalars_mean_what_they_look_like(text, value):
    assert repr(parse(f"anything: {text}").value.anything) == repr(value)


def test_fields_decide_booleans_and_text_and_merges_work():
    box = parse("name: 8\nports:\n- &a {mtu: 576, up: no}\n- {<<: *a, mtu: 1500}\n---\n").value
    assert (box.name, box.ports) == ("8", [Port(mtu=576, up=False), Port(mtu=1500, up=False)])


BOMB = "anything:\n- &a0 [1, 1]\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a\n\nname: b", "line 3: 'name' was already given on line 1"),
        ("ports:\n- mtu: 1\n- mtu: true", r"line 3: ports\[1\].mtu: should be a valid integer"),
        ("ports:\n- mtu: 1\n- up: yes", r"line 3: ports\[1\]: mtu is missing"),
        ("ports:\n- mtu: 1\n  macc: x", "line 3: .*macc: unknown key; did you mean mac"),
        ("ports:\n\t- 1", "line 2: .*not tabs"),
        ("name:\xa0a\nports: 1", "line 2: .*no-break space"),
        ("```yaml\nname: a\n```", "line 1: .*Markdown fence"),
        ("name: [a\nports: 1", "line 2: .* from line 1"),
        ("name: a\n---\nname: b", "line 3: a second document"),
        ("name: a\nports: \x07", "line 2: .*control characters"),
        ('"\\e[2J": 1', r"line 1: \\x1b\[2J: unknown key"),
        ("name: !!python/name:os.getcwd", "line 1: tags"),
        ("anything: &a [*a]", "line 1: no complete anchor"),
        ("- 1", "line 1: should be keys with values"),
        ("# nothing", "box.yaml is empty"),
        pytest.param("anything: " + "[" * 100_000, "line 1: .*(limits|depth)", id="deep"),
        pytest.param(BOMB, "aliases expand", id="aliases"),
    ],
)
def test_errors_name_the_line(text, message):
    with pytest.raises(InputError, match=message):
        parse(text)


def test_a_caller_can_place_its_own_error():
    error = parse("ports:\n- mtu: 1\n- mtu: 2").error(("ports", 1, "mac"), "clash")
    assert str(error) == "box.yaml, line 3: ports[1]: clash"


def test_files_from_windows_and_files_too_large(tmp_path):
    path = tmp_path / "box.yaml"
    path.write_bytes(b"\xef\xbb\xbfname: a\r\nports: 2\r\n")
    assert read_document(path, Box).value == Box(name="a", ports=2)
    with pytest.raises(InputError, match="larger than the limit"):
        read_document(path, Box, limit_bytes=8)
