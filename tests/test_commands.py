"""What commands do with arguments that cannot be meant."""

import shutil

import pytest

from tests.support import ENVIRONMENT, ROOT, prism


@pytest.mark.parametrize(
    ("command", "source", "option"),
    [("replay", "pcaps/fp16.pcap", "--pcap"), ("craft", "examples/craft/abort.yaml", "--output")],
)
def test_an_input_is_not_overwritten(tmp_path, command, source, option):
    shutil.copy(ROOT / source, tmp_path / "input")
    done = prism(command, tmp_path / "input", option, "input", cwd=tmp_path, status=2)
    assert "named twice" in done.stderr
    assert (tmp_path / "input").read_bytes() == (ROOT / source).read_bytes()


@pytest.mark.parametrize("option", [("--kulisch-bits", 300), ("--timeout", 1)])
def test_the_demonstration_refuses_an_option_that_it_would_ignore(option):
    assert f"{option[0]} needs input files" in prism("run", *option, status=2).stderr


def test_a_file_name_cannot_drive_the_terminal():
    assert r"cannot read a\x1b[2J.pcap" in prism("decode", "a\x1b[2J.pcap", status=2).stderr


def test_a_letter_that_the_locale_lacks_is_escaped(tmp_path):
    (tmp_path / "a.paint").write_text("größe", encoding="utf-8")
    ascii_only = ENVIRONMENT | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = prism("fabric", "check", "a.paint", cwd=tmp_path, env=ascii_only, status=1)
    assert r"gr\xf6\xdfe has no value" in done.stdout
