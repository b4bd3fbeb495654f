"""A graph that sums exactly, with a Kulisch accumulator in the memory of each of four tiles.

    terms -> mm2s_mp -> packet_sender -> pktsplit -> 4 kernels -> pktmerge -> packet_receiver
          -> s2mm_mp -> the sum

The host deals runs of lanes to the kernels and cuts each term into planes of one word a lane: one
plane for a native term, one for each limb of a Kulisch partial. A packet holds a descriptor and a
few planes, so a tile's memory limits neither the number of terms nor their length. After the final
packet of a run the kernel sends back its accumulator, unrounded.
"""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from prism.aie import pl
from prism.aie.channels import Stream
from prism.aie.emulator import Emulator
from prism.aie.graph import Graph
from prism.aie.handles import InputLock, OutputStream
from prism.aie.ids import Tables
from prism.aie.ports import input_buffer, output_stream, parameter
from prism.aie.samples import WORD, Array, Words
from prism.exact import Kulisch, Values
from prism.exact.formats import BASE_BITS, DTYPES, format_of
from prism.exact.kulisch import LIMB_BITS

NATIVE_LIMBS = -(-BASE_BITS // LIMB_BITS)
KERNELS = 4
MAX_LANES = 256
ACCUMULATOR_LIMBS = (NATIVE_LIMBS + 1) * MAX_LANES  # Wider partials get fewer lanes.
PLANES = 4

_DESCRIPTOR = np.dtype(
    [
        ("lanes", "<u2"),
        ("limbs", "<u2"),
        ("packets_left", "<u4"),
        ("planes", [("kind", "<u2"), ("limb", "<u2")], PLANES),
        ("padding", "V8"),  # Keeps the planes aligned for vector loads.
    ]
)
_PACKET = np.dtype([("descriptor", _DESCRIPTOR), ("planes", np.uint8, (PLANES, 4 * MAX_LANES))])
PACKET_WORDS = _PACKET.itemsize // 4


class _Plane(IntEnum):
    """Kinds of plane. The others are native values, under their format's code."""

    UNUSED = 0
    LIMB = 0x100
    SIGNED_LIMB = 0x101


def accumulate(limbs: Array, special: Array, terms: Sequence[Array]) -> None:
    """Adds native terms to an accumulator in place. `limbs` has one more axis, in front."""
    addend = Kulisch.total(terms)
    limbs[addend.low : addend.high] += addend.limbs.reshape(-1, *special.shape)
    special += addend.special.reshape(special.shape)


async def kulisch_kernel(
    terms: InputLock, total: OutputStream, pool: Array, special: Array
) -> None:
    """Sums one run of lanes."""
    pool[:], special[:] = 0, -0.0
    packets_left = 1
    while packets_left:
        await terms.acquire()
        descriptor, planes = terms.data.view(_PACKET)[0]
        lanes, limb_count, packets_left, kinds, _ = descriptor.item()
        limbs = pool[: limb_count * lanes].reshape(limb_count, lanes)
        natives = []
        for (kind, limb), plane in zip(kinds.tolist(), planes, strict=True):
            if kind in DTYPES:
                natives.append(plane.view(DTYPES[kind])[:lanes])
            elif kind != _Plane.UNUSED:
                limbs[limb] += plane.view(WORD if kind == _Plane.LIMB else np.int32)[:lanes]
        if natives:
            accumulate(limbs, special[:lanes], natives)
        terms.release()
    digits = Kulisch(limbs, 0, special[:lanes]).normalized().limbs.astype(WORD)
    await total.write_packet(np.vstack([special[:lanes].view(WORD), digits]))


def kulisch_graph() -> Graph:
    graph = Graph()
    split, merge = graph.pktsplit("split", KERNELS), graph.pktmerge("merge", KERNELS)
    graph.connect(graph.input_plio("terms"), split)
    graph.connect(merge, graph.output_plio("sums"))
    for index in range(KERNELS):
        kernel = graph.kernel(
            f"kulisch{index}",
            kulisch_kernel,
            tile=(24, index),
            terms=input_buffer(PACKET_WORDS, WORD, asynchronous=True),
            total=output_stream(WORD),
            pool=parameter(np.zeros(ACCUMULATOR_LIMBS, np.int64)),
            special=parameter(np.zeros(MAX_LANES, np.float32)),
        )
        graph.connect(split[index], kernel["terms"])
        graph.connect(kernel["total"], merge[index])
    return graph


class KulischAdder:
    """The host program. `packet_ids` and `check_ids` go to the PL kernels."""

    def __init__(
        self,
        *,
        id_seed: int | None = None,
        merge_seed: int | None = None,
        packet_ids: Tables | None = None,
        check_ids: bool = True,
    ) -> None:
        self.emulator = Emulator(kulisch_graph(), id_seed=id_seed, merge_seed=merge_seed)
        self.packets_sent = self.packets_received = self.words_sent = self.words_received = 0
        self._packet_ids, self._check_ids = packet_ids, check_ids
        self._links: list[Stream] = []

    def add(self, terms: Sequence[Values]) -> Kulisch:
        """The exact sum of terms of one nonzero length, as `s2mm_mp` stored it."""
        planes = [plane for term in terms for plane in _planes(term)]
        length = len(terms[0])
        limbs = max(NATIVE_LIMBS, *(limb + 1 for _, limb, _ in planes))
        runs = -(-length // (KERNELS * min(MAX_LANES, ACCUMULATOR_LIMBS // limbs)))
        lanes = -(-length // (KERNELS * runs))
        # A reply is the special plane, the limbs, and the signed carry out of them.
        replies = self._exchange(_packets(planes, runs, lanes, limbs), (limbs + 2) * lanes)
        by_plane = replies.reshape(KERNELS, runs, limbs + 2, lanes).transpose(2, 1, 0, 3)
        rows = by_plane.reshape(limbs + 2, -1)[:, :length]
        digits = rows[1:].astype(np.int64)
        digits[-1] = rows[-1].view(np.int32)
        return Kulisch(digits, 0, rows[0].view(np.float32))

    def _exchange(self, packets: Array, reply_words: int) -> Words:
        emulator, runs = self.emulator, len(packets)
        if not emulator.live:
            emulator.init()
            emulator.run()
            names = ["mm2s_mp.s0", *(f"s2mm_mp.s{index}" for index in range(KERNELS))]
            self._links = [emulator.link(name) for name in names]
        source, *channels = self._links
        ids: pl.IdOptions = {"packet_ids": self._packet_ids, "check": self._check_ids}
        rounds = packets.size // KERNELS
        try:
            replies = pl.s2mm_mp(emulator, channels, runs * reply_words)
            pl.packet_receiver(emulator, ["sums"], channels, reply_words, rounds=runs, **ids)
            pl.mm2s_mp(emulator, [(packets.reshape(-1).view(WORD), source)])
            pl.packet_sender(emulator, source, ["terms"], PACKET_WORDS, rounds=rounds, **ids)
        except BaseException:
            emulator.close()
            raise
        emulator.wait()
        self.packets_sent += packets.size
        self.packets_received += runs * KERNELS
        self.words_sent += packets.size * PACKET_WORDS
        self.words_received += replies.size
        return replies


def _planes(term: Values) -> list[tuple[int, int, Array]]:
    """A term as planes, each with its kind and its limb."""
    if not isinstance(term, Kulisch):
        return [(format_of(term.dtype), 0, term)]
    *digits, top = term.normalized().limbs
    return [
        *_planes(term.special),
        *((_Plane.LIMB, limb, row.astype(WORD)) for limb, row in enumerate(digits, term.low)),
        (_Plane.SIGNED_LIMB, term.high, top.astype(np.int32)),
    ]


def _packets(planes: list[tuple[int, int, Array]], runs: int, lanes: int, limbs: int) -> Array:
    """Packets in the order of sending: by run, then by place in the run, then by kernel."""
    count = -(-len(planes) // PLANES)
    packets = np.zeros((runs, count, KERNELS), _PACKET)
    descriptors = packets["descriptor"]
    descriptors["lanes"], descriptors["limbs"] = lanes, limbs
    descriptors["packets_left"] = np.arange(count)[::-1, None]
    for index, (kind, limb, values) in enumerate(planes):
        packet, slot = divmod(index, PLANES)
        descriptors["planes"][:, packet, :, slot] = (kind, limb)
        padded = np.zeros((runs, KERNELS, lanes), values.dtype)
        padded.reshape(-1)[: len(values)] = values
        packets["planes"][:, packet, :, slot, : lanes * values.itemsize] = padded.view(np.uint8)
    return packets
