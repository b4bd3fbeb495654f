"""`prism verify` and `prism decode` beside tshark with our dissector, on the same captures.

Usage: python -m benchmarks.verify [decode]
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import report

# Captures are made in another process: a child's peak memory starts from its parent's.
INTERLEAVED = """
import sys, numpy as np, prism
path, operations, elements = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
inputs = np.random.default_rng(1).standard_normal((4, elements), np.float32)
with prism.Cluster(4, "sim", mtu=1500, pcap=path) as cluster:
    for _ in range(operations):
        cluster.allreduce(inputs)
"""
SERIAL = "frames: [operation: {tree: 4, elements: %d}]"
MIXED = "frames: [operation: {tree: 2x2, elements: 600000, partial: auto}]"
ELEMENTS = 363 * 200_000 // 8  # four DATA and four RESULT streams of full frames
PRISM = [sys.executable, "-m", "prism"]


def measure(command: list[str | Path], home: str) -> tuple[float, float]:
    """Seconds, and peak memory in MiB."""
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    child = subprocess.Popen(command, env={**os.environ, "HOME": home}, **quiet)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{command} ended with status {child.returncode}")
    unit = 2**20 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss / unit


def compare(work: str, capture: Path) -> None:
    """tshark prints one field against `verify`, and a line a frame against `decode`."""
    command = "decode" if sys.argv[1:] == ["decode"] else "verify"
    plugin = subprocess.check_output([*PRISM, "dissector", "path"], text=True).strip()
    tshark = ["tshark", "-n", "-X", f"lua_script:{plugin}", "-r", capture]
    tshark += ["-T", "fields", "-e", "prism.opcode"] if command == "verify" else []
    theirs, _ = measure(tshark, str(capture.parent))
    ours, memory = min(measure([*PRISM, command, capture], str(capture.parent)) for _ in range(2))
    figure = f"{ours:.2f} s against {theirs:.2f} s: {ours / theirs:.2f}"
    report(work, figure, "at most 0.5", ours <= theirs / 2)
    report("its peak memory", f"{memory:.0f} MiB", "under 300 MiB", memory < 300)


def main() -> None:
    if not shutil.which("tshark"):
        sys.exit("this benchmark needs tshark")
    with tempfile.TemporaryDirectory() as folder:
        capture, spec = Path(folder, "capture.pcap"), Path(folder, "spec.yaml")
        for work, operations, elements in (
            ("200,000 full frames, streams interleaved", 1, ELEMENTS),
            ("2,000 operations of 256 elements", 2000, 256),
        ):
            arguments = [capture, str(operations), str(elements)]
            subprocess.run([sys.executable, "-c", INTERLEAVED, *arguments], check=True)
            compare(work, capture)
        for work, text in (
            ("200,000 full frames, one stream at a time, each with PROGRESS", SERIAL % ELEMENTS),
            ("AUTO partials of 600,000 elements on 2x2, in mixed groups", MIXED),
        ):
            spec.write_text(text)
            subprocess.run([*PRISM, "craft", spec, "-o", capture], check=True, capture_output=True)
            compare(work, capture)


if __name__ == "__main__":
    main()
