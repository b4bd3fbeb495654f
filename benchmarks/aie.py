"""The AI Engine emulator against its targets: `python -m benchmarks.aie`."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from prism import aie
from prism.aie.nbody import DESIGNS, Design, NBody, initial_state

GRADIENTS = Path(__file__).resolve().parents[2] / "shared" / "gradients"
PEAK_MEMORY = """
import resource, sys
from prism.aie.nbody import DESIGNS, NBody, initial_state
NBody(DESIGNS["x100"]).step(initial_state(12800))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(peak * (1 if sys.platform == "darwin" else 1024))
"""


def plain_step(particles: np.ndarray, with_power: bool) -> np.ndarray:
    """All pairs in float32, as N x N arrays. `with_power` writes the formula as it reads."""
    x, y, z, _, _, _, mass = np.ascontiguousarray(particles.T)
    dx, dy, dz = x - x[:, None], y - y[:, None], z - z[:, None]
    q = dx * dx + dy * dy + dz * dz + np.float32(1000)
    s = mass / (q**1.5 if with_power else np.sqrt(q * q * q))
    result = particles.copy()
    result[:, :3] += particles[:, 3:6]
    result[:, 3:6] += np.stack([(s * d).sum(axis=1) for d in (dx, dy, dz)], axis=1)
    return result


def seconds(work: Callable[[], object], repeats: int) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - began) / repeats


def medians(rounds: int, *works: Callable[[], object], repeats: int = 1) -> list[float]:
    """Taken in turns, so that all see the same machine."""
    return list(
        np.median([[seconds(work, repeats) for work in works] for _ in range(rounds)], axis=0)
    )


def stepper(design: Design) -> Callable[[], object]:
    host, state = NBody(design), initial_state(design.particles, "cube")
    return lambda: host.step(state)


def show(name: str, figure: str, target: str = "") -> None:
    print(f"{name:<44}{figure:>12}  {target and 'target: ' + target}")


def simulator_files() -> None:
    traffic = aie.Traffic(np.random.default_rng(0).integers(0, 2**32, 10**6, np.uint32))
    with tempfile.TemporaryDirectory() as folder:
        for name in ("text", "CSV"):
            path = Path(folder, f"words.{name}")
            write, read = medians(
                3, partial(aie.write_plio, path, traffic), partial(aie.read_plio, path)
            )
            show(f"a million words as {name}: write, read", f"{write:.2f}, {read:.2f} s")


def main() -> None:
    state = initial_state(1280, "cube")
    plain = {
        "q**1.5": partial(plain_step, state, True),
        "sqrt(q*q*q)": partial(plain_step, state, False),
    }
    step_x10 = stepper(DESIGNS["x10"])
    x10, *others = medians(11, step_x10, *plain.values(), repeats=10)
    show("x10 step", f"{x10 * 1e3:.1f} ms")
    for name, other in zip(plain, others, strict=True):
        show(f"plain NumPy step with {name}", f"{other * 1e3:.1f} ms")
        show("  x10 / that", f"{x10 / other:.2f}", "at most 0.5")
    x100, fifty_x10 = medians(5, stepper(DESIGNS["x100"]), lambda: seconds(step_x10, 50))
    show("x100 step", f"{x100:.2f} s")
    show("x100 / x10", f"{50 * x100 / fifty_x10:.0f}", "at most 110")
    peak = int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY]))
    show("x100 peak memory", f"{peak / 2**20:.0f} MiB", "under 1024 MiB")
    (exact,) = medians(5, stepper(Design(exact=True)))
    show("x10 step, --exact", f"{exact * 1e3:.0f} ms")
    simulator_files()
    if ranks := sorted(GRADIENTS.glob("rank*.npy")):
        command = [sys.executable, "-m", "prism", "run", *ranks, "--backend", "aie"]
        (run,) = medians(3, lambda: subprocess.run(command, check=True, capture_output=True))
        show("prism run --backend aie, 8 ranks' gradients", f"{run:.2f} s", "under 3 s")


if __name__ == "__main__":
    main()
