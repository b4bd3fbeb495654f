"""tshark with the dissector against tshark without it, on 200,000 full frames.

Usage: python -m benchmarks.dissector [TSHARK]
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scapy.layers.l2 import Ether

from benchmarks.timing import report
from prism.capture.dissector import PLUGIN
from prism.exact import Format
from prism.wire import Context, Control, Prism, codes, pcap
from prism.wire.frames import read_prefix
from prism.wire.train import Cargo, Route, Train, values_per_frame

FRAMES, RANKS, MTU, TARGET = 200_000, 2, 1500, 4


def write_capture(path: Path) -> None:
    """A STAGE, so that the stream rules are checked too, and then each rank's FP32 vector."""
    per_frame = values_per_frame(Format.FP32, MTU, 0)
    context = Context(element_count=FRAMES // RANKS * per_frame)
    stage = bytes(Ether(src=codes.MANAGER_MAC) / Prism() / Control() / context)
    values = np.random.default_rng(0).standard_normal(context.element_count, np.float32)
    cargo = Cargo(0, len(values), per_frame, True, Format.FP32, values.view(np.uint8))
    with path.open("wb") as file:
        file.write(pcap.FILE_HEADER + pcap.records([stage], 0))
        for binding in context.bindings:
            ends = binding.peer_endpoint, binding.local_endpoint, binding.local_endpoint
            macs = stage[:6], codes.mac_bytes(binding.peer_mac)
            route = Route(*macs, codes.Opcode.DATA, read_prefix(stage)[1], *ends)
            file.write(pcap.records([Train(route, 0, cargo)], 0))


def cpu_seconds(command: list[str]) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "full.pcap")
        os.environ["HOME"] = folder  # hides an installed copy of the plug-in
        write_capture(path)
        tshark = [sys.argv[1] if len(sys.argv) > 1 else "tshark", "-r", str(path)]
        plugin = ["-X", f"lua_script:{PLUGIN}"]
        # Without the dissector, a field of the Ethernet header stands in for one of ours.
        for work, plain, ours in (
            ("One field", "-T fields -e eth.type", "-T fields -e prism.packet_id"),
            ("A line a frame", "", ""),
            ("A display filter", "-Y eth.type==5", "-Y prism.packet_id==5"),
        ):
            rounds = [
                (cpu_seconds(tshark + plain.split()), cpu_seconds(tshark + plugin + ours.split()))
                for _ in range(2)
            ]
            without, with_it = map(min, zip(*rounds, strict=True))
            figure = f"{with_it:.2f} s against {without:.2f} s: {with_it / without:.1f}×"
            report(work, figure, f"at most {TARGET}×", with_it <= TARGET * without)


if __name__ == "__main__":
    main()
