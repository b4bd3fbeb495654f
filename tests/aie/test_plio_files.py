from decimal import Decimal, localcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prism import aie
from prism.errors import InputError
from tests.support import shared


def read(tmp_path, text, *options, name="data.txt"):
    (tmp_path / name).write_bytes(text.encode())
    return aie.read_plio(tmp_path / name, *options)


def test_amds_packets_load_and_are_written_back_the_same(tmp_path):
    for name in ("packet-switch-amd/input.txt", "x1-amd/input_i0.txt"):
        original = shared(f"vectors-aie/{name}")
        aie.write_plio(tmp_path / "copy.txt", aie.read_plio(original), packets=True)
        assert (tmp_path / "copy.txt").read_text().split() == original.read_text().split()


def test_amds_timed_output_loads():
    traffic = aie.read_plio(shared("vectors-aie/packet-switch-amd/output_excerpt.txt"))
    ((header, data),) = traffic.packets()
    assert aie.Header.parse(header) == (0, 0, 2, 24) and data.tolist() == list(range(4, 33, 4))


def test_a_wide_plio_ends_a_packet_on_a_short_beat(tmp_path):
    traffic = aie.Traffic.of_packets([(aie.Header(0).word, [1, -2])])
    aie.write_plio(tmp_path / "a.txt", traffic, bits=64, packets=True, mhz=400)
    assert (tmp_path / "a.txt").read_text() == "T 0 ns\n2415853568 1 \nT 2500 ps\nTLAST\n-2 \n"
    aie.write_plio(tmp_path / "a.csv", traffic, bits=64, packets=True, mhz=400)
    assert (tmp_path / "a.csv").read_text().splitlines() == [
        "CMD, D, D, TLAST, TKEEP, TIME_NS",
        "DATA:1, 2415853568, 1, 0, -1, 0",
        "DATA:1, -2, , 1, 0xF, 2.5",
    ]


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2**32 - 1), min_size=1), st.just(True)), max_size=4),
    st.lists(st.integers(0, 2**32 - 1), max_size=5),
    st.sampled_from(["int8", "uint16", "int32", "uint32", "float", "cint16", "cfloat"]),
    st.sampled_from([32, 64, 128]),
    st.sampled_from(["a.txt", "a.csv"]),
    st.sampled_from([None, 300]),
)
def test_round_trip(tmp_path_factory, runs, tail, dtype, bits, name, mhz):
    mask = np.uint32(0xBFFF_FFFF if "float" in dtype else 0xFFFF_FFFF)  # No NaN payloads in text.
    runs = [(np.array(words, np.uint32) & mask, last) for words, last in [*runs, (tail, False)]]
    traffic, path = aie.Traffic.of_runs(runs), tmp_path_factory.getbasetemp() / name
    aie.write_plio(path, traffic, dtype, bits, mhz=mhz)
    back = aie.read_plio(path, dtype, bits)
    assert back.words.tolist() == traffic.words.tolist() and back.ends == traffic.ends


@pytest.mark.parametrize(
    "text",
    [
        "7\n7\n4294967295\nTLAST\n16\n",
        "D\tCMD\tTLAST\n7\tDATA:2\nhello\tCOMMENT\n-1\tDATA\n16\tDATA\t1\n",
        "\ufeff 7\r\n\r\n+7\t\r\nT 1.5 us\r\n-1\r\ntlast\r\n0x10",
        'CMD, D, TLAST, TKEEP\nDATA:2, 7, 0, -1\nSTALL:4\nCOMMENT, 5" disc, x\n'
        "DATA, -1\nDATA,16,1,0xF",
        ",CMD,D,TLAST,TKEEP,Note\n0,DATA:2,7,0,-1,twice\n1,DATA,-1,0,-1,\n2,DATA,16,1,-1,end\n",
        'A title\n\n"cmd";"TLAST";"D";\nDATA:2;;7;\n;;;\nSTALL;;;\n'
        "data;0;-1;\nDATA:0;0;9\nDATA;1;16;",
    ],
)
def test_spellings_of_the_same_data(tmp_path, text):
    traffic = read(tmp_path, text)
    assert traffic.samples("int32").tolist() == [7, 7, -1, 16] and traffic.ends == (4,)


def test_tkeep_counts_only_with_tlast(tmp_path):
    text = "CMD,D,D,D,D,TLAST,TKEEP\nDATA,1,2,3,4,0,0x000F\nDATA,5,6,7,8,1,0x0FFF\n"
    assert read(tmp_path, text, "int32", 128).words.tolist() == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1\n2 3\n", (), "line 2: a beat of a 32-bit PLIO has 1 int32 value, not 2"),
        ("1\n2 3\n", ("int32", 64), "line 1: .* has 2 int32 values, not 1"),
        ("1\n\n2.5\n", (), "line 3: '2.5' is not an integer"),
        ("4294967296\n", (), "line 1: .* does not fit int32"),
        ("1 2 3 128\n", ("int8",), "'128' does not fit int8"),
        ("1,5\n", ("float",), "'1,5' is not a number"),
        ("1e39\n", ("float",), "too large for float32"),
        ("1\nTLAST\n", (), "line 2: TLAST marks the next line"),
        ("TLAST\nTLAST\n1\n", (), "line 2: expected values"),
        ("T 5 years\n1\n", (), "line 1: expected values"),
        ("1\n", ("int64",), "32-bit PLIO cannot carry int64"),
        ("CMD,D,D\n", (), "needs 1 D column, not 2"),
        ("CMD,D,LAST\n", (), "'LAST' is none of"),
        ("CMD,D\nSEND,1\n", (), "line 2: 'SEND' is none of"),
        ("CMD,D\nDATA,1,5\n", (), "more values than the header"),
        ("CMD,D,TLAST\nDATA,1,2\n", (), "TLAST is 0 or 1"),
        ("CMD,D,D,TLAST,TKEEP\nDATA,1,2,1,0xF0\n", ("int32", 64), "one of 0xF, 0xFF"),
        ("CMD,D,,TKEEP\nDATA,1,1,-1\n", (), "more values than the header"),
        ('CMD,D,TIME_NS\nDATA,1,"0\nDATA,2,4\n', (), "line 2: a quotation mark is never closed"),
        ('CMD,D\nDATA,"1\n2"\n', (), "line 2: .* is not an integer"),
        ("CMD,D,D\nDATA,1\nDATA,2,3\n", ("int32", 64), "line 2: .* 2 int32 values, not 1"),
        ("1\n99999999999999999999\n", (), "line 2: .* does not fit int32"),
        ("CMD,D\nDATA:99999999999,1\n", (), "limit of 16,777,216 words"),
    ],
)
def test_bad_files_are_refused(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text, *options)


def test_an_endless_line_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 2: .* limit of 262,144 characters"):
        read(tmp_path, "1\n" + "2 " * 200_000)


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_packets_and_line_numbers_cross_blocks(tmp_path, monkeypatch, name):
    monkeypatch.setattr("prism.aie.text.MAX_LINE", 48)
    monkeypatch.setattr("prism.aie.text._ROWS_A_BLOCK", 2)
    monkeypatch.setattr("prism.aie.plio_writer._BEATS_A_BLOCK", 3)
    packets = [(aie.Header(0).word, list(range(-size, 0))) for size in range(1, 20)]
    aie.write_plio(tmp_path / name, aie.Traffic.of_packets(packets), bits=64, packets=True, mhz=300)
    text = (tmp_path / name).read_text()
    assert text.count("2415853568") == len(packets)
    back = read(tmp_path, text, "int32", 64)
    assert [(header, data.tolist()) for header, data in back.packets()] == packets
    line = text[: text.index("-19")].count("\n") + 1
    with pytest.raises(InputError, match=f"line {line}: 'oops'"):
        read(tmp_path, text.replace("-19", "oops"), "int32", 64)


def test_a_short_beat_at_the_end_of_a_block_is_not_the_final_one(tmp_path, monkeypatch):
    monkeypatch.setattr("prism.aie.text.MAX_LINE", 6)
    with pytest.raises(InputError, match=r"line 2: .* not 1"):
        read(tmp_path, "1 2\n3\n4 5\n", "int32", 64)


def test_decimals_are_rounded_once(tmp_path):
    """Just beside a tie, float64 lands on it, and would round a second time to the even side."""
    lows = np.array([0, 1, 0x3F80_0000, 0x3F80_0001, 0x4B80_0000, 0x7F7F_FFFE], np.uint32)
    texts, expected = ["7.038531e-26"], [0x15AE_43FD]
    with localcontext(prec=200):
        for low in lows:
            tie = sum(Decimal(float(x)) for x in np.uint32([low, low + 1]).view("f4")) / 2
            texts += [str(tie * (1 + side * Decimal("1e-30"))) for side in (-1, 0, 1)]
            expected += [low, low + low % 2, low + 1]
    for sign, bit in (("", 0), ("-", 1 << 31)):
        words = read(tmp_path, "".join(f"{sign}{text}\n" for text in texts), "float").words
        assert words.tolist() == [word | bit for word in expected]
