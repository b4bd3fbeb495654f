"""The captures in pcaps/."""

import re
import subprocess
import sys

import pytest

from tests.capture.helpers import SAMPLES, verified
from tests.support import prism, program

INDEX = re.findall(r"^\| \[(\S+)\].* \| (\w+) \|$", (SAMPLES / "README.md").read_text(), re.M)


def test_they_are_rebuilt_byte_for_byte(tmp_path):
    subprocess.run([sys.executable, SAMPLES / "rebuild.py", tmp_path], check=True)
    built = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert built.keys() == dict(INDEX).keys() == {path.name for path in SAMPLES.glob("*.pcap")}
    stale = [name for name, data in built.items() if (SAMPLES / name).read_bytes() != data]
    assert stale == [], "run python pcaps/rebuild.py"


@pytest.mark.parametrize(("name", "verdict"), INDEX)
def test_the_index_gives_their_verdicts(name, verdict):
    assert verified(SAMPLES / name).verdict == verdict


@pytest.mark.parametrize("backend", ["fabric", "aie"])
def test_wireshark_agrees_on_the_emulated_back_ends(backend):
    program("tshark")
    assert "PASS" in prism("verify", "--wireshark", SAMPLES / f"{backend}.pcap").stdout
