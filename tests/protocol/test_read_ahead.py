"""Reading mixed frames together must change nothing that a switch says or counts."""

import numpy as np
import pytest

from prism.exact import Format, Sum
from prism.wire import Context
from prism.wire.codes import ANY_FORMAT, NODE_MAC, Opcode, PeerKind, Role
from prism.wire.frames import decode
from prism.wire.packing import Packer
from prism.wire.train import Route, Train, frames_of
from tests.oracle import random_values
from tests.protocol.bench import HERE, Bench, control

LANES = 700


def two_leaves(formats):
    context = Context(bytes(Context(element_count=LANES, mtu=1500, kulisch_bits=280)))
    context.role, context.accepted_formats = Role.ROOT, ANY_FORMAT
    context.window_intervals, context.window_bytes = 200, 200 * 1514
    for binding in context.bindings:
        binding.peer_kind, binding.rank_id, binding.formats = PeerKind.PRISM, 0xFFFF, formats
    stage = control("STAGE", context)
    rng, frames = np.random.default_rng(3), []
    for child in decode(stage).context().children:
        ends = child.peer_endpoint, child.local_endpoint, child.local_endpoint
        route = Route(
            bytes.fromhex(NODE_MAC.replace(":", "")),
            child.peer_mac,
            Opcode.DATA,
            stage[16:34],
            *ends,
        )
        total = Sum([random_values(rng, np.float32, LANES, "sparse") for _ in range(2)])
        for index, cargo in enumerate(Packer(Format.AUTO, LANES, 1500, 280).pack(total, 0)):
            frames += frames_of(Train(route, index, cargo))
    return [stage, control("COMMIT")], frames


def outcome(setup, frames, ahead):
    bench, arrivals = Bench(setup), [(frame, HERE) for frame in frames]
    if ahead:
        bench.switch.read_ahead(arrivals)
    read = sum(isinstance(parcel, Train) for parcel, _ in arrivals)
    answers = bench.send(*[parcel for parcel, _ in arrivals])
    return (answers, bench.switch.drops, bench.switch.counts), read


def test_valid_frames_are_read_together_and_give_the_same_result():
    setup, frames = two_leaves(ANY_FORMAT)
    seen, read = outcome(setup, frames, ahead=True)
    assert seen == outcome(setup, frames, ahead=False)[0]
    assert read > 10 and seen[2]["elements"] == LANES


def test_a_format_that_the_binding_does_not_accept_is_still_refused():
    setup, frames = two_leaves(0x0F)
    seen, read = outcome(setup, frames, ahead=True)
    assert seen == outcome(setup, frames, ahead=False)[0]
    assert read > 10 and seen[1]["V24"] > 10


@pytest.mark.parametrize("value", [0, 1, 0x80])
def test_a_damaged_frame_meets_the_same_rule(value):
    setup, frames = two_leaves(ANY_FORMAT)
    for at in range(12, 64):
        damaged = [*frames[:3], frames[3][:at] + bytes([value]) + frames[3][at + 1 :], *frames[4:]]
        assert outcome(setup, damaged, ahead=True)[0] == outcome(setup, damaged, ahead=False)[0], at
