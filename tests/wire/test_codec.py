from fractions import Fraction

import numpy as np
import pytest

from prism.errors import FrameError
from prism.exact import Format, Kulisch, Sum
from prism.exact.compact import concatenate
from prism.wire.batch import find_trains
from prism.wire.context import encode_pages
from prism.wire.frames import (
    ControlFrame,
    control_frame,
    decode,
    progress_frame,
    read_values,
)
from prism.wire.packing import Packer
from prism.wire.rules import RULES
from prism.wire.train import MIXED, Cargo, Route, Train, frames_of, values_per_frame
from tests.oracle import TYPES, element, random_values, true_sums
from tests.support import shared_lines

ROUTE = Route(b"\2node\0", b"\2rank\0", 2, bytes(range(18)), 1, 10, 10)


def encode_again(decoded):
    if isinstance(decoded, Train):
        return decoded.frame()
    h = decoded.header
    if isinstance(decoded, ControlFrame):
        body = decoded.context().encode() if h.control_command == 1 else b""
        body = encode_pages(decoded.capabilities(), 9216)[0] if h.control_command == 8 else body
        frame = control_frame(
            *(h.destination_mac, h.source_mac, h.key, h.transaction_id, h.control_command),
            status=h.control_status,
            body=body,
            fragment=(h.fragment_index, h.fragment_count),
        )
        ends = h.source_endpoint.to_bytes(2) + h.destination_endpoint.to_bytes(2)
        return frame[:38] + ends + frame[42:]
    ends = (h.destination_endpoint, h.source_endpoint, h.stream_id)
    route = Route(h.source_mac, h.destination_mac, 2, h.key, *ends)
    credit = (h.credit_intervals, h.credit_bytes)
    return progress_frame(
        route, h.packet_id, h.cumulative_element, credit, h.status, h.flags, decoded.holes
    )


def test_outside_valid_frames_survive_the_codec():
    for case in shared_lines("vectors/frames_valid.jsonl"):
        frame = bytes.fromhex(case["hex"])
        assert encode_again(decode(frame, case["mtu"], case["kulisch_bits"])) == frame, case["name"]


def test_outside_invalid_frames_are_refused_under_a_rule():
    for case in shared_lines("vectors/frames_invalid.jsonl"):
        with pytest.raises(FrameError) as caught:
            decode(bytes.fromhex(case["hex"]), case["mtu"], case["kulisch_bits"])
            pytest.fail(case["name"])
        assert caught.value.rule in RULES


def parse_value(text):
    mantissa, _, exponent = text.partition("p")
    return int(mantissa) * Fraction(2) ** int(exponent) if exponent else float(text)


def elements_in(cargoes, bits):
    values = concatenate([read_values(cargo, bits) for cargo in cargoes])
    return Sum([values]).to_elements(bits).tobytes()


def through_frames(cargoes, mtu, bits):
    frames = [frame for cargo in cargoes for frame in frames_of(Train(ROUTE, 0, cargo))]
    return [decode(frame, mtu, bits).cargo for frame in frames], sum(map(len, frames))


def test_outside_auto_bodies_decode_and_ours_are_lossless_and_small():
    ours = theirs = 0
    for case in shared_lines("vectors/auto_packing.jsonl"):
        mtu, bits, count = case["mtu"], case["kulisch_bits"], len(case["values"])
        expected = b"".join(element(parse_value(text), bits) for text in case["values"])
        listed = [
            Cargo(
                0,
                0,
                1,
                False,
                MIXED,
                np.frombuffer(bytes.fromhex(f["body"]), "u1"),
                len(f["groups"]),
            )
            for f in case["frames"]
        ]
        assert elements_in(listed, bits) == expected, case["name"]
        exact = Kulisch.from_elements(np.frombuffer(expected, "u1").reshape(count, -1), bits)
        packed = Packer(Format.AUTO, count, mtu, bits).pack(Sum([exact]), 0)
        cargoes, size = through_frames(packed, mtu, bits)
        assert elements_in(cargoes, bits) == expected, case["name"]
        ours, theirs = ours + size, theirs + case["total_bytes"]
    assert ours <= 1.3 * theirs


@pytest.mark.parametrize("kind", ["normal", "sparse", "bits"])
@pytest.mark.parametrize(
    ("name", "mtu"), [("FP32", 9000), ("BF16", 576), ("FP16", 1500), ("INT8", 576)]
)
def test_auto_is_lossless(name, mtu, kind):
    rng = np.random.default_rng(mtu)
    terms = [random_values(rng, TYPES[name], 9100, kind) for _ in range(2)]
    cargoes, _ = through_frames(Packer(Format.AUTO, 9100, mtu, 281).pack(Sum(terms), 0), mtu, 281)
    assert elements_in(cargoes, 281) == b"".join(element(s, 281) for s in true_sums(terms))
    assert [cargo.last for cargo in cargoes] == [False] * (len(cargoes) - 1) + [True]


@pytest.mark.parametrize("mtu", [1500, 9000])
def test_auto_frames_depend_on_the_values_and_not_on_the_steps(mtu):
    rng = np.random.default_rng(mtu)
    packer = Packer(Format.AUTO, 60_000, mtu, 281)
    scales = np.repeat([1, 1, 9, 9, 2**-30, 1, 1], packer.tile)[:60_000]
    values = (rng.integers(-100, 100, 60_000) * scales).astype(np.float32)
    values[45_000] = 0.1

    def frames(step):
        parts = [packer.pack(Sum([values[i : i + step]]), i) for i in range(0, 60_000, step)]
        cargoes, _ = through_frames([cargo for part in parts for cargo in part], mtu, 281)
        return [(each.first, each.format, each.payload.tobytes()) for each in cargoes]

    assert frames(60_000) == frames(packer.tile) == frames(3 * packer.tile)
    formats = {format for _, format, _ in frames(60_000)}
    assert formats == {Format.INT8, Format.FP16, Format.BF16, MIXED}


def test_frame_capacities_match_the_specification():
    columns = [(Format.INT8, 8), (Format.FP16, 8), (Format.FP32, 8)]
    columns += [(Format.KULISCH, bits) for bits in (280, 320, 4096)]
    table = [[values_per_frame(f, mtu, w) for f, w in columns] for mtu in (576, 1500, 9000)]
    assert table == [
        [528, 264, 132, 14, 12, 1],
        [1452, 726, 363, 40, 35, 2],
        [8952, 4476, 2238, 248, 218, 17],
    ]


@pytest.mark.parametrize("seed", range(40))
def test_trains_found_in_a_batch_are_exactly_its_frames(seed):
    rng = np.random.default_rng(seed)
    streams = []
    for endpoint, policy in enumerate((Format.FP32, Format.KULISCH, Format.BF16)):
        total = Sum([random_values(rng, np.float32, 1999)])
        [cargo] = Packer(policy, 1999, 576, 281 + 8 * (seed % 4)).pack(total, 0)
        streams.append(list(frames_of(Train(ROUTE._replace(source_endpoint=endpoint), 5, cargo))))
    turns = rng.permutation([index for index, stream in enumerate(streams) for _ in stream])
    frames = [bytearray(streams[index].pop(0)) for index in turns]
    for victim in rng.choice(len(frames), seed % 10):
        frames[victim][rng.choice([-1, rng.integers(60)])] ^= 1 << rng.integers(8)
    lengths = np.array(list(map(len, frames)))
    buffer = np.frombuffer(b"".join(frames), np.uint8)
    parcels = find_trains(buffer, lengths.cumsum() - lengths, lengths, np.zeros_like(lengths))
    found = {i: f for at, p in parcels for i, f in zip(at.tolist(), frames_of(p), strict=True)}
    assert found == dict(enumerate(frames))
    assert seed % 10 or len(parcels) == 6
