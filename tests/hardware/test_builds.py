import re
from dataclasses import astuple

import pytest

from prism.errors import InputError
from prism.protocol.admission import Station
from prism.protocol.hardware import parse_build, parse_profile


def test_the_two_builds():
    assert astuple(parse_build("fpga")) == (2, 1500, 320, 4096, 16, 8, 8, 1)
    assert astuple(parse_build("u280")) == (1, 1500, 280, 280, 2, 2, 4, 0)


@pytest.mark.parametrize(
    ("name", "tuples", "terms", "bits", "children", "ports", "tile"),
    [("fpga", 50, 16, 4096, 8, 2, 128), ("u280", 48, 2, 280, 2, 1, 64)],
)
def test_their_limits(name, tuples, terms, bits, children, ports, tile):
    profile = parse_profile(name)
    assert (len(set(profile.tuples)), profile.ports, profile.auto_tile) == (tuples, ports, tile)
    limits = terms, 4096, bits, 0x3, 16, 16, 65536, children, children, 0x1
    assert {record[4:] for record in profile.catalog()} == {limits}


def test_software_lists_the_sixty_tuples_in_the_models_order():
    tuples = parse_profile("software").tuples
    assert len(set(tuples)) == 60
    assert tuples[:3] == ((1, 0x80, 0xFF, 1), (1, 0x80, 0x80, 1), (1, 0x80, 0xFF, 2))
    assert tuples[48:50] == ((4, 1, 4, 1), (4, 1, 4, 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("NUM_PORTS=0", "NUM_PORTS is 0, but must be from 1 to 8"),
        ("NUM_PORTS=9", "NUM_PORTS is 9"),
        ("KULISCH_W=283", "must be even"),
        ("KULISCH_W=322", "KULISCH_W is 322, but must be from 282 to 320"),
        ("KULISCH_W=280", "from 282 to 320, since MAX_ORIGINAL_TERMS is 16"),
        ("u280,MAX_ORIGINAL_TERMS=5", "KULISCH_W is 280, but must be from 281"),
        ("MAX_KULISCH_BITS=277", "MAX_KULISCH_BITS is 277"),
        ("MAX_KULISCH_BITS=4097", "MAX_KULISCH_BITS is 4097"),
        ("MAX_ORIGINAL_TERMS=7", "from 8 to 65535, since MAX_CHILDREN is 8"),
        ("MAX_ORIGINAL_TERMS=65536", "MAX_ORIGINAL_TERMS is 65536"),
        ("MAX_CHILDREN=0", "MAX_CHILDREN is 0"),
        ("MAX_CHILDREN=9", "MAX_CHILDREN is 9"),
        ("EXACT_BANKS=6", "must be 4 or 8"),
        ("EXACT_BANKS=4", "must be 8 with ENABLE_FP32_ACCUMULATION and 2 ports"),
        ("ENABLE_FP32_ACCUMULATION=2", "from 0 to 1"),
        ("", "there is no profile ''"),
        ("u250", "there is no profile 'u250'"),
        ("fpga,DATA_W=256", "'DATA_W=256' is not NAME=NUMBER"),
        ("fpga,NUM_PORTS=-1", "is not NAME=NUMBER"),
        ("software,NUM_PORTS=1", "a name from PROGRESS_EVERY_FRAME"),
        ("NUM_PORTS=1,NUM_PORTS=2", "given as both 1 and 2"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_profile(text)


@pytest.mark.parametrize(
    "text",
    [
        "NUM_PORTS=8,MAX_ORIGINAL_TERMS=65535,KULISCH_W=294",
        "KULISCH_W=282,MAX_KULISCH_BITS=278",
        "MAX_CHILDREN=1,MAX_ORIGINAL_TERMS=1,KULISCH_W=278",
        "u280,MAX_ORIGINAL_TERMS=4",
        "EXACT_BANKS=4,NUM_PORTS=1",
        "EXACT_BANKS=4,NUM_PORTS=3",
        "EXACT_BANKS=4,ENABLE_FP32_ACCUMULATION=0",
    ],
)
def test_the_edges_of_the_guards_elaborate(text):
    assert parse_profile(text).hardware


@pytest.mark.parametrize(
    ("link_mtu", "mtus"), [(575, ()), (576, (576,)), (1499, (576,)), (9000, (576, 1500))]
)
def test_link_mtu_has_no_guard(link_mtu, mtus):
    assert parse_profile(f"LINK_MTU={link_mtu}").mtus == mtus


def test_a_build_as_people_type_it():
    assert parse_profile(" U280, num_ports = 2 ,\n") == parse_profile("u280,NUM_PORTS=2")


def test_the_manager_is_on_port_0():
    with pytest.raises(InputError, match="CONTROL on port 0 only"):
        Station(parse_profile("fpga"), bytes(6), bytes(6), manager_port=1)
