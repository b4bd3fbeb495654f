"""The mesh emulator's speed and memory, and the fabric back end on gradient-sized input."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import best_times, report
from prism import fabric

SIDE, WORDS = 64, 1000
GRADIENTS = Path(__file__).resolve().parents[2] / "shared" / "gradients"

# Every core writes and reads in every cycle: each row shifts its words one PE to the right.
SHIFT = """
let s = color() let t = color()
let r = colorpair(rect(0 0 N N) s t)
r : paint(t [CXR|R])
r : paint(s [L|LXC])
"""
# Two such shifts take turns on every link and ramp, so the flow is never steady.
TWO_SHIFTS = f"""{SHIFT}
let u = color() let v = color()
r : colorpair(u v) r : paint(v [CXR|R]) r : paint(u [L|LXC])
"""
# Streams cross the mesh in all four directions while every core talks to itself.
EVERY_PORT = """
let east = color() let west = color() let up = color() let down = color() let own = color()
let r = rect(0 0 N N)
r : paint(east [L>R|R]) r : paint(west [R>L|L]) r : paint(up [D>U|U]) r : paint(down [U>D|D])
r : paint(own [C>C])
"""
ONE_ROW = """
let c = color()
union(paint(rect(0 0 N M) c [L>R]) paint(rect(0 0 1 M) c [C>R]) paint(rect(N-1 0 1 M) c [L>C]))
"""


def everywhere(layout: fabric.Layout, *colors: str) -> fabric.Mesh:
    mesh = fabric.Mesh(layout)
    for y in range(SIDE):
        for x in range(SIDE):
            for color in colors:
                mesh.send((x, y), color, np.arange(WORDS // len(colors)))
    return mesh


def shift() -> fabric.Run:
    return everywhere(fabric.loads(SHIFT, {"N": SIDE}), "s").run()


def two_shifts() -> fabric.Run:
    return everywhere(fabric.loads(TWO_SHIFTS, {"N": SIDE}), "s", "u").run()


def every_port() -> fabric.Run:
    mesh = everywhere(fabric.loads(EVERY_PORT, {"N": SIDE}), "own")
    for i in range(SIDE):
        entries = {"east": (-1, i), "west": (SIDE, i), "up": (i, -1), "down": (i, SIDE)}
        for color, place in entries.items():
            mesh.attach(place)
            mesh.send(place, color, np.arange(WORDS))
    return mesh.run()


def one_row(side: int = 512, height: int = 512) -> None:
    mesh = fabric.Mesh(fabric.loads(ONE_ROW, {"N": side, "M": height}))
    mesh.send((0, 0), "c", range(WORDS))
    assert mesh.run().received == {(side - 1, 0): {"c": list(range(WORDS))}}


def child(*arguments: object) -> tuple[float, float]:
    """The seconds and peak MiB of a Python process."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def gradients(folder: Path) -> list[Path]:
    if GRADIENTS.exists():
        return sorted(GRADIENTS.glob("rank*.npy"))
    values = np.random.default_rng(0).normal(0, 1e-3, (8, 38_282)).astype(np.float32)
    for rank, row in enumerate(values):
        np.save(folder / f"rank{rank}.npy", row)
    return sorted(folder.glob("rank*.npy"))


def main() -> None:
    # First, because a child's peak memory starts from its parent's.
    _, peak = child("-c", "from benchmarks.fabric import one_row; one_row()")
    report("512×512, one busy row: memory", f"{peak:.0f} MiB", "under 2 GiB", peak < 2048)
    large, small = best_times(one_row, lambda: one_row(512, 1), rounds=3)
    figure = f"{large:.2f} s, {large / small:.2f}× the row alone"
    report("512×512, one busy row: time", figure, "under 1.5×", large < 1.5 * small)
    for name, work in (
        ("every core sends and receives", shift),
        ("all five ports", every_port),
        ("two colors take turns on each link", two_shifts),
    ):
        # The cycles in which the mesh fills and drains are paid for, but not counted.
        rate = SIDE * SIDE * WORDS / best_times(work, rounds=2)[0] / 1e6
        report(f"64×64, {name}", f"{rate:.1f} M router-cycles/s", "2 M", rate >= 2)
    with tempfile.TemporaryDirectory() as name:
        inputs, output = gradients(Path(name)), Path(name) / "sum.npy"
        seconds, _ = child("-m", "prism", "run", *inputs, "--backend", "fabric", "--output", output)
    report("Gradients, 8 ranks, `--backend fabric`", f"{seconds:.1f} s", "under 10 s", seconds < 10)


if __name__ == "__main__":
    main()
