import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prism import aie
from prism.aie.layer import AiePacket

KNOWN = [
    (aie.Header(0), 0x8FFF0000),
    (aie.Header(1), 0x0FFF0001),
    (aie.Header(2), 0x0FFF0002),
    (aie.Header(3), 0x8FFF0003),
    (aie.Header(0, 0, 2, 24), 0x03020000),
    (aie.Header(31), 0x0FFF001F),
    (aie.Header(0, 7), 0x0FFF7000),
    (aie.Header(5, 3, 7, 49), 0x86273005),
]


@pytest.mark.parametrize(("header", "word"), KNOWN)
def test_known_words(header, word):
    assert header.word == word
    assert aie.Header.parse(word) == header


@given(st.integers(0, 31), st.integers(0, 7), st.integers(0, 31), st.integers(0, 127))
def test_scapy_layer_agrees(id_, type_, row, column):
    raw = bytes(AiePacket(id=id_, type=type_, row=row, column=column) / b"data")
    assert raw == aie.Header(id_, type_, row, column).word.to_bytes(4, "little") + b"data"
    parsed = AiePacket(raw)
    assert (parsed.id, parsed.type, parsed.row, parsed.column) == (id_, type_, row, column)
    assert parsed.parity_ok and bytes(parsed.payload) == b"data"


def test_scapy_layer_keeps_a_wrong_parity():
    packet = AiePacket(id=1, parity=1)
    assert packet.word == 0x8FFF0001 and not packet.parity_ok


def test_fields_have_limits():
    with pytest.raises(aie.GraphError, match="id is 0 to 31, not 32"):
        _ = aie.Header(32).word


def test_the_emulator_does_not_import_scapy():
    code = "import sys, prism.aie.nbody, prism.backends.aie; assert 'scapy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
