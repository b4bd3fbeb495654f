"""Split, merge, packet IDs and the PL kernels."""

import numpy as np
import pytest

from prism import aie
from prism.errors import InputError
from tests.aie.graphs import copier, packets, run, switched


def arrivals(emulator):
    """Each output packet's header, and its first word: 100 * (kernel + 1) + place in the input."""
    return [(aie.Header.parse(word), data[0]) for word, data in emulator.output("out").packets()]


def test_an_id_is_not_a_branch_index():
    emulator = run(switched(split_ids=[9, 0, 31, 4], ids=[3, 2, 1, 0]), packets([0, 4, 9, 31]))
    assert emulator.packet_ids == {"in": (9, 0, 31, 4), "out": (3, 2, 1, 0)}
    assert sorted(arrivals(emulator), key=lambda pair: pair[1]) == [
        (aie.Header(3, 0, 0, 24), 102),
        (aie.Header(2, 0, 1, 24), 200),
        (aie.Header(1, 0, 2, 24), 303),
        (aie.Header(0, 0, 3, 24), 401),
    ]


def test_a_seed_shuffles_the_merge_and_keeps_each_branch_in_order():
    def order(seed):
        emulator = run(switched(), packets([0, 1, 2, 3] * 3), merge_seed=seed)
        return tuple(word for _, word in arrivals(emulator))

    orders = {order(seed) for seed in range(8)}
    assert len(orders) == 8 and order(3) == order(3)
    for words in orders:
        assert sorted(words, key=lambda word: word // 100) == sorted(order(None))


@pytest.mark.parametrize("seed", [None, 1])
def test_the_ordered_merge_keeps_its_rotation(seed):
    graph = switched(merge="pktorderedmerge", counts=[1, 2, 1, 1])
    emulator = run(graph, packets([3, 2, 1, 0, 1] * 2), merge_seed=seed)
    assert [header.id for header, _ in arrivals(emulator)] == [0, 1, 1, 2, 3] * 2


@pytest.mark.parametrize("id_seed", [None, 1, 2])
def test_a_merge_feeds_a_split_branch_for_branch(id_seed):
    graph = aie.Graph()
    split, merge = graph.pktsplit("split", 3), graph.pktmerge("merge", 3)
    graph.connect(merge, split)
    for k in range(3):
        before, after = copier(graph, f"before{k}", 2), copier(graph, f"after{k}", 2)
        graph.connect(graph.input_plio(f"in{k}"), before)
        graph.connect(before, merge[k])
        graph.connect(split[k], after)
        graph.connect(after, graph.output_plio(f"out{k}"))
    with aie.Emulator(graph, id_seed=id_seed, merge_seed=5) as emulator:
        for k in range(3):
            emulator.feed(f"in{k}", range(10 * k, 10 * k + 6))
        emulator.run(3)
    for k in range(3):
        assert emulator.output(f"out{k}").words.tolist() == list(range(10 * k, 10 * k + 6))


def test_packet_streams_see_headers_and_choose_lengths():
    async def tail(x, y):
        header, data = await x.read_packet()
        await y.write_packet(data[1:], type=header.type)

    graph = aie.Graph()
    split, merge = graph.pktsplit("split", 1), graph.pktmerge("merge", 1, ids=[7])
    kernel = graph.kernel("k", tail, tile=(9, 5), x=aie.input_stream(), y=aie.output_stream())
    for pair in [
        (graph.input_plio("in"), split),
        (split, kernel),
        (kernel, merge),
        (merge, graph.output_plio("out")),
    ]:
        graph.connect(*pair)
    sent = [(aie.Header(0, 5).word, np.arange(200, dtype="i4")), (aie.Header(0).word, [-1, -2])]
    got = run(graph, aie.Traffic.of_packets(sent)).output("out").packets()
    assert [(aie.Header.parse(word), data.tolist()) for word, data in got] == [
        (aie.Header(7, 5, 5, 9), list(range(1, 200))),
        (aie.Header(7, 0, 5, 9), [-2]),
    ]


@pytest.mark.parametrize(
    ("header", "size", "message"),
    [
        (0x8FFF0001, 8, "even parity; write 0x0fff0001 .* --allow-bad-parity"),
        (0x0FFF0020, 8, "reserved bits"),
        (aie.Header(4).word, 8, r"has ID 4, but the branches own \[0, 1, 2, 3\]"),
        (aie.Header(1).word, 7, "k1.x has 7 data words, and the buffer holds 8"),
        (aie.Header(1).word, 9, "k1.x has more than 8 data words"),
    ],
)
def test_a_bad_packet_is_refused(header, size, message):
    with pytest.raises(aie.PacketError, match=message):
        run(switched(), aie.Traffic.of_packets([(header, [0] * size)]))


def test_bad_parity_can_be_counted_and_routed():
    traffic = aie.Traffic.of_packets([(0x8FFF0001, [0] * 8)])
    emulator = run(switched(), traffic, allow_bad_parity=True)
    assert emulator.parity_errors == 1 and arrivals(emulator)[0][1] == 200


def through_pl(sender=None, receiver=None, **options):
    with aie.Emulator(switched(40), **options) as emulator:
        emulator.run()
        source, *channels = (emulator.link(f"link{n}") for n in range(5))
        stored = aie.s2mm_mp(emulator, channels, 3 * 40)
        aie.packet_receiver(emulator, ["out"], channels, 40, rounds=3, **receiver or {})
        aie.mm2s_mp(emulator, [(np.arange(12, dtype="i4").repeat(40), source)])
        aie.packet_sender(emulator, source, ["in"], 40, rounds=3, **sender or {})
    return stored[:, ::40].tolist()


SORTED = [[100, 104, 108], [201, 205, 209], [302, 306, 310], [403, 407, 411]]


@pytest.mark.parametrize("seed", range(6))
def test_the_pl_kernels_sort_by_kernel_under_any_ids_and_order(seed):
    assert through_pl(id_seed=seed, merge_seed=seed) == SORTED


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_a_stale_table_is_caught_and_would_misroute(side):
    stale = {"packet_ids": {"in": [1, 2, 3, 0], "out": [1, 2, 3, 0]}}
    with pytest.raises(aie.PacketError, match=r"mismatch.*\[1, 2, 3, 0\].*\[0, 1, 2, 3\]"):
        through_pl(**{side: stale})
    assert through_pl(**{side: {**stale, "check": False}}) != SORTED


def test_a_table_gives_ids_to_routers_that_have_none():
    tables = {"in": (5, 6, 7, 8), "out": (3, 2, 1, 0)}
    assert aie.Emulator(switched(), packet_ids=tables).packet_ids == tables
    for graph, supplied, message in [
        (switched(ids=[0, 1, 2, 3]), tables, "packet ID mismatch"),
        (switched(), {"in": tables["in"]}, "lacks out"),
        (switched(), {**tables, "in": (1, 0)}, "gives in the IDs"),
        (switched(), {**tables, "other": (0,)}, "no split or merge at other"),
    ]:
        with pytest.raises(aie.PacketError, match=message):
            aie.Emulator(graph, packet_ids=supplied)


def test_the_c_header_round_trips(tmp_path):
    path, tables = tmp_path / "packet_ids_c.h", {"in_i1": (1, 0), "in_i1_0": (7,)}
    aie.write_packet_ids(path, tables)
    assert path.read_text() == "#define in_i1_0 1\n#define in_i1_1 0\n#define in_i1_0_0 7\n"
    assert aie.read_packet_ids(path) == tables
    path.write_bytes(
        b"\xef\xbb\xbf#ifndef IDS_H\r\n#define IDS_H\r\n/* old\r\n#define a_0 9 */\r\n"
        b"# define\ta_1 (0x1F) // why\r\n#define a_0 2U\r\n#endif"
    )
    assert aie.read_packet_ids(path) == {"a": (2, 31)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#define a_0 32", "line 1: '32' is no packet ID"),
        ("#define a_0 0\n#define a_0 1", "line 2: a_0 is defined twice"),
        ("#define a_1 0", "does not define a_0"),
        ("#define a_0 0\n#define a_1 0", "the same ID"),
        ("a_0 = 0", "line 1: expected"),
        ("", "has no line"),
    ],
)
def test_a_bad_c_header_is_refused(tmp_path, text, message):
    (tmp_path / "ids.h").write_text(text)
    with pytest.raises(InputError, match=message):
        aie.read_packet_ids(tmp_path / "ids.h")
