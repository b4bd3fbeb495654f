"""The arithmetic of `prism verify`."""

import random
from itertools import permutations

import numpy as np
import pytest

from prism.capture import arrival
from prism.exact import Format
from prism.exact.environment import DefaultEnvironment
from tests.capture.helpers import (
    REFERENCES,
    crafted,
    findings,
    frames_in,
    operation,
    reference,
    save,
    verified,
)

SIZES = {1: 1, 2: 2, 3: 2, 4: 4}


def value_offsets(frame, kulisch_bits):
    """Where the value bytes of DATA or RESULT are, straight from the specification."""
    at, offsets = 56, []
    for _ in range(frame[48]):
        size = SIZES.get(frame[at], 1 + (kulisch_bits + 7) // 8) * int.from_bytes(
            frame[at + 2 : at + 4]
        )
        offsets += range(at + 4, at + 4 + size)
        at += 4 + (size + 3) // 4 * 4
    return offsets


@pytest.mark.parametrize("name", REFERENCES)
def test_one_flipped_bit_in_any_result_fails(tmp_path, name):
    path, facts = reference(name)
    frames, generator = frames_in(path), random.Random(name)
    for at in [at for at, frame in enumerate(frames) if frame[15] == 3]:
        offsets = value_offsets(frames[at], facts["parameters"]["kulisch_bits"])
        for offset, bit in ((offsets[0], 0), (generator.choice(offsets), generator.randrange(8))):
            flipped = bytearray(frames[at])
            flipped[offset] ^= 1 << bit
            done = verified(save(tmp_path, [*frames[:at], bytes(flipped), *frames[at + 1 :]]))
            assert done.verdict == "fail", (at, offset, bit)


def single(policy, first, second, result, rank_format="fp32"):
    ranks = [
        f"{{formats: {rank_format}}}",
        f"{{local_endpoint: 11, rank_id: 1, flags: 0, formats: {rank_format}, "
        "peer_mac: '02:00:00:00:00:0b'}",
    ]
    return crafted(
        f"stage: {{collective: reduce, output_policy: {policy}, rank_formats: {rank_format}, "
        f"bindings: [{', '.join(ranks)}]}}",
        "commit",
        f"data: {{format: {rank_format}, values: [{first}]}}",
        f"data: {{format: {rank_format}, values: [{second}], destination_endpoint: 11, "
        "source_mac: '02:00:00:00:00:0b'}",
        f"result: {{format: {result[0]}, values: [{result[1]}]}}",
    )


@pytest.mark.parametrize(
    ("policy", "first", "second", "result", "rule"),
    [
        ("fp32", "1", "1*2**-24", ("fp32", "1"), None),
        ("fp32", "-0", "-0", ("fp32", "0"), "SUM"),
        ("fp32", "1", "-1", ("fp32", "-0"), "SUM"),
        ("fp32", "1", "1", ("fp16", "2"), "V24"),
        ("fp32", "inf", "-inf", ("fp32", "nan"), None),
        ("fp32", "inf", "-inf", ("fp32", "{bits: 0xffc00000}"), "SUM"),
        ("bf16", "1.00390625", "1*2**-60", ("bf16", "1.0078125"), None),
        ("bf16", "1.00390625", "1*2**-60", ("bf16", "1"), "SUM"),
        ("int8", "-0", "-0", ("int8", "0"), None),
        ("int8", "100", "28", ("int8", "127"), "SUM"),
        ("int8", "0.25", "1", ("int8", "1"), "SUM"),
        ("auto", "1", "1", ("int8", "2"), None),
        ("auto", "1", "1", ("kulisch", "2"), None),
        ("auto", "-0", "-0", ("int8", "0"), "SUM"),
        ("auto", "-0", "-0", ("kulisch", "0"), "SUM"),
        ("auto", "1", "1*2**-100", ("fp32", "1"), "SUM"),
        ("auto", "nan", "1", ("fp16", "nan"), None),
        ("auto", "nan", "1", ("fp16", "{bits: 0x7e01}"), "SUM"),
        ("kulisch", "inf", "1", ("kulisch", "inf"), None),
        ("kulisch", "inf", "1", ("kulisch", "-inf"), "SUM"),
        ("kulisch", "1", "1*2**-149", ("kulisch", "1"), "SUM"),
    ],
)
def test_each_policy(tmp_path, policy, first, second, result, rule):
    path = save(tmp_path, single(policy, first, second, result))
    assert findings(path) == ([(5, rule)] if rule else [])


def test_a_wrong_partial_is_blamed_on_its_leaf(tmp_path):
    frames = operation("tree: 2x2, elements: 30", "{select: data, nth: 3, flip: {element: 4}}")
    (finding,) = verified(save(tmp_path, frames)).findings.listed()
    assert (finding.rule, finding.element) == ("SUM", 4)
    assert frames[finding.frame - 1][6:12].hex() == "025052495401"
    assert int(finding.expected, 16) ^ int(finding.seen, 16) == 1 << 8 * 34


def test_a_retransmission_must_repeat_the_bytes(tmp_path):
    frames = operation("elements: 4000, progress: false")
    late = bytearray(frames[8])
    late[64] ^= 1
    (finding,) = verified(save(tmp_path, [*frames, bytes(late)])).findings.listed()
    assert (finding.frame, finding.rule, finding.element) == (
        len(frames) + 1,
        "STREAM",
        4 * 363 + 1,
    )


def test_arrival_recipients_must_get_the_same_order(tmp_path):
    def results(*order):
        inputs = [[["1e8"], ["1"], ["-1e8"]][rank] for rank in order]
        return operation(f"accumulator: fp32_arrival, progress: false, inputs: {inputs}")

    zero, one = results(0, 1, 2), results(0, 2, 1)
    assert findings(save(tmp_path, zero[:7] + one[7:])) == []
    assert findings(save(tmp_path, zero[:9] + one[9:])) == [(10, "SUM")]


@pytest.mark.parametrize("count", [2, 3, 5, 6])
def test_arrival_accepts_exactly_what_some_order_gives(count):
    generator = np.random.default_rng(count)
    terms = generator.standard_normal((count, 300)) * 4.0 ** generator.integers(0, 6, (count, 300))
    terms = terms.astype(np.float32)
    possible = np.array([np.add.accumulate(terms[list(p)])[-1] for p in permutations(range(count))])
    steps = generator.integers(-3, 4, 300, np.int32) * (np.arange(300) % 4 == 0)
    chosen = possible[generator.integers(0, len(possible), 300), np.arange(300)]
    seen = (chosen.view(np.int32) + steps).view(np.float32)
    with DefaultEnvironment():
        wrong, unsure = arrival.judge(terms, np.zeros(terms.shape, int), seen, Format.FP32)
    assert wrong.tolist() == np.flatnonzero((possible != seen).all(axis=0)).tolist() != []
    assert not len(unsure)


def test_with_many_terms_arrival_passes_only_what_it_can_explain():
    terms = np.ones((16, 3), np.float32)
    seen = np.array([16, 16.000002, 17], np.float32)
    with DefaultEnvironment():
        wrong, unsure = arrival.judge(terms, np.zeros(terms.shape, int), seen, Format.FP32)
    assert (wrong.tolist(), unsure.tolist()) == ([2], [1])
