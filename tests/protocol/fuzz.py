"""Fuzzes the decoder and the switch: `python -m tests.protocol.fuzz [libFuzzer options]`.

It needs atheris. An input is a mode byte and then frames, with `SEPARATOR` between them.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

SEPARATOR = b"\xa5|\x5a"


def one_input(blob):
    from prism.errors import FrameError
    from prism.wire.frames import decode
    from prism.wire.train import Train
    from tests.protocol.bench import Bench

    mode, frames = sum(blob[:1]), blob[1:].split(SEPARATOR)
    bench = Bench(profile="fpga" if mode & 1 else "software")
    for frame in frames:
        with suppress(FrameError):
            decoded = decode(frame, kulisch_bits=279 + mode // 2)
            assert not isinstance(decoded, Train) or decoded.frame() == frame
        for answer in bench.send(frame, wait=0.03):
            # Whatever goes in, only valid frames come out.
            context = bench.switch.contexts.get(answer[16:34])
            bits = context.blueprint.window.kulisch_bits if context else 279
            decode(answer, kulisch_bits=max(bits, 8))


def seed_inputs():
    from scapy.layers.l2 import Ether

    from prism.wire import Binding, CapabilityPage, Control, Hole, Prism, Progress
    from tests.protocol.bench import RANK_MACS, control, data, setup_frames

    node = {"peer_kind": "PRISM", "rank_id": 0xFFFF, "formats": 0x1F}
    child = Binding(local_endpoint=11, peer_mac=RANK_MACS[1], **node)
    parent = Binding(local_endpoint=1, peer_mac="02:00:00:00:00:99", original_terms=0, **node)
    progress = Ether(src=RANK_MACS[0]) / Prism()
    progress /= Progress(source_endpoint=1, destination_endpoint=10, holes=[Hole()])
    page = bytes(Ether(src=RANK_MACS[0]) / Prism() / Control() / CapabilityPage())
    for output in ("FP32", "INT8", "AUTO", "KULISCH"):
        for context, format in (
            ({}, "FP32"),
            ({"accumulator": "FP32_ARRIVAL", "partial_policy": "FP32"}, "FP32"),
            ({"role": "ROOT", "bindings": [Binding(), child]}, "KULISCH"),
            (
                {"role": "INTERNAL", "parent_endpoint": 1, "bindings": [parent, Binding(), child]},
                "BF16",
            ),
        ):
            frames = setup_frames(element_count=3, output_policy=output, **context)
            frames += [
                data(0, [2], 2),
                data(0, [1, 0.5], last=False),
                data(1, [4, 0.5, 6], format=format),
            ]
            frames += [bytes(progress), page, control("RELEASE"), control("ABORT")]
            yield from (bytes([mode]) + SEPARATOR.join(frames) for mode in (0, 1))


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["prism"]):
        import prism.cluster.spec  # noqa: F401
    with tempfile.TemporaryDirectory() as corpus:
        for number, blob in enumerate(seed_inputs()):
            Path(corpus, str(number)).write_bytes(blob)
        atheris.Setup([*sys.argv, corpus], one_input)
        atheris.Fuzz()
