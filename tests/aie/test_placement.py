from itertools import pairwise
from xml.etree import ElementTree

import pytest

from prism import aie
from prism.aie.nbody import DESIGNS, Design, build_graph
from tests.aie.graphs import between_plios, copier, one_kernel, result
from tests.support import ROOT

AT = {"tile": (5, 2)}


def buffer_with(size=8, **options):
    return one_kernel(x=aie.input_buffer(size, **options), **AT)


def on_one_tile(*ratios):
    graph = aie.Graph()
    chain = [copier(graph, f"k{n}", ratio=ratio, **AT) for n, ratio in enumerate(ratios)]
    return between_plios(graph, *chain)


def independent(count, column=None):
    graph = aie.Graph()
    for n in range(count):
        kernel = copier(graph, f"k{n}", tile=None if column is None else (column, n))
        between_plios(graph, kernel, suffix=n)
    return graph


def fan_in(declaration, count):
    async def kernel(**ports):
        pass

    graph = aie.Graph()
    node = graph.kernel("k", kernel, **AT, **{f"x{n}": declaration for n in range(count)})
    for n in range(count):
        graph.connect(graph.input_plio(f"in{n}"), node[f"x{n}"])
    return graph


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (one_kernel(tile=(50, 0)), r"at \(50, 0\), outside the array"),
        (one_kernel(tile=(0, -1)), "outside the array"),
        (buffer_with(3840), r"tile \(5, 2\), which needs 32,832 bytes .* single=True"),
        (buffer_with(addresses=(0x1008, 0x2000)), "16-byte boundary .* use 0x1000 or 0x1010"),
        (buffer_with(addresses=(0x1000, 0x1010)), "overlaps k.x at 0x1000"),
        (buffer_with(addresses=(0, 0x7FF0)), "between 0x0 and 0x8000"),
        (buffer_with(addresses=(0,)), "pin one address for each"),
        (buffer_with(banks=(0, 4)), "choose 0 to 3"),
        (buffer_with(1025, banks=(1, 1)), "pin less to bank 1"),
        (buffer_with(memory=(6, 2)), r"cannot address; choose one of .*\(4, 2\)"),
        (on_one_tile(0.7, 0.4), r"total 1.1 \(k0 0.7, k1 0.4\).*move one"),
        (independent(5, column=7), "column 7 needs 5 output streams .* pktmerge"),
        (fan_in(aie.input_buffer(1), 7), "column 5 needs 7 input streams .* pktsplit"),
        (fan_in(aie.input_stream(), 3), "3 input streams, and a core has 2"),
        (fan_in(aie.input_buffer(1, memory=(5, 2)), 3), "DMA channel"),
        (independent(201), "no tile is left"),
    ],
)
def test_what_does_not_fit_is_refused(graph, message):
    with pytest.raises(aie.GraphError, match=message):
        aie.Emulator(graph)


def test_the_advice_on_memory_works():
    assert aie.Emulator(buffer_with(3832)).memory.used_bytes((5, 2)) == 32768
    assert aie.Emulator(buffer_with(3840, single=True)).memory.used_bytes((5, 2)) == 17472
    assert aie.Emulator(buffer_with(3840, memory=(4, 2))).memory.used_bytes((4, 2)) == 30720


def test_a_third_input_uses_the_dma_of_a_neighbour():
    blocks = aie.Emulator(fan_in(aie.input_buffer(1), 3)).memory.blocks
    assert [block.name for block in blocks[5, 3]] == ["k.x2", "k.x2"]


def test_ratios_of_exactly_one_warn():
    with pytest.warns(aie.GraphWarning, match="total 1 "):
        assert result(on_one_tile(0.7, 0.2, 0.1), range(8)) == list(range(8))


def test_storage_is_aligned_and_disjoint():
    graph = one_kernel(x=aie.input_buffer(5, addresses=(0x10, 0x430)), y=aie.output_buffer(3), **AT)
    blocks = aie.Emulator(graph).memory.blocks[5, 2]
    assert [block.address for block in blocks if block.address % 32] == [0x10, 0x430]
    assert all(a.address + a.size <= b.address for a, b in pairwise(blocks))


@pytest.mark.parametrize(
    ("tile", "shared"), [((5, 3), True), ((4, 2), True), ((6, 2), True), ((7, 2), False)]
)
def test_neighbours_share_memory(tile, shared):
    graph = aie.Graph()
    between_plios(graph, copier(graph, "a", **AT), copier(graph, "b", tile=tile))
    assert bool(aie.Emulator(graph).memory.shared) == shared
    assert result(graph, range(32)) == list(range(32))


def test_offsets_of_subgraphs_add_up():
    graph = aie.Graph()
    inner = graph.subgraph("outer", column=10, row=4).subgraph("inner", column=1, row=1)
    kernel = copier(inner, "k", tile=(2, 2))
    assert aie.Emulator(between_plios(graph, kernel)).placement.tiles[kernel] == (13, 7)
    assert kernel.name == "outer.inner.k"


def test_free_kernels_spread_to_respect_the_column_limit():
    tiles = aie.Emulator(independent(9)).placement.kernels
    assert len(tiles) == 9 and len({tile.column for tile in tiles}) == 3


def test_x10_lies_where_the_tutorial_puts_it():
    emulator = aie.Emulator(build_graph(Design(column_offset=20)))
    for c in range(10):
        for k in range(4):
            tile = (20 + c % 5, 4 * (c >= 5) + k)
            names = [kernel.name for kernel in emulator.placement.kernels[tile]]
            assert names == [f"cu{c}.nbody{k}", f"cu{c}.transmit_new_i{k}"]
            assert emulator.memory.used_bytes(tile) == 10192


def test_the_picture_shows_every_kernel_and_plio():
    graph = build_graph(DESIGNS["x10"])
    svg = ElementTree.fromstring(aie.picture(aie.Emulator(graph)))
    words = {word for text in svg.itertext() for word in text.replace(",", " ").split()}
    assert set(graph.nodes) <= words
    assert len(svg.findall("{*}path")) == len(graph.nets)


def test_the_picture_in_the_manual_is_current():
    drawn = aie.picture(aie.Emulator(build_graph(Design(instances=4))))
    assert (ROOT / "docs/images/aie-nbody.svg").read_text(encoding="utf-8") == drawn
