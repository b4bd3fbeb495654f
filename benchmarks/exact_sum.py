"""`prism.exact_sum` beside plain `np.add` (inexact) and `math.fsum`."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks.timing import best_times, report
from prism.exact import Array, exact_sum

LANES = 4 << 20
FSUM_LANES = LANES // 32
GRADIENTS = Path(__file__).resolve().parents[2] / "shared" / "gradients"
rng = np.random.default_rng(7)


def normal(count: int, lanes: int = LANES) -> list[Array]:
    return [rng.standard_normal(lanes, np.float32) for _ in range(count)]


def gradients(count: int) -> list[Array]:
    return [np.resize(np.load(GRADIENTS / f"rank{rank}.npy"), LANES) for rank in range(count)]


def whole_range(count: int) -> list[Array]:
    return [np.ldexp(term, rng.integers(-140, 120, LANES)) for term in normal(count)]


def cancelling(count: int) -> list[Array]:
    half = whole_range(count // 2)
    return half + [-term for term in half]


def plain_add(terms: list[Array]) -> None:
    total = np.add(terms[0], terms[1])
    for term in terms[2:]:
        np.add(total, term, out=total)


def against_add(make: Callable[[int], list[Array]], count: int, limit: float) -> None:
    terms = make(count)
    ours, peer = best_times(partial(exact_sum, terms), partial(plain_add, terms))
    figure = f"{ours * 1e3:.1f} ms, {ours / peer:.1f} times `np.add`"
    report(f"{make.__name__}, {count} terms", figure, f"at most {limit}", ours <= limit * peer)


def against_fsum(make: Callable[[int], list[Array]], count: int, goal: float) -> None:
    terms = make(count)
    rows = np.stack([term[:FSUM_LANES] for term in terms], axis=1).tolist()
    ours, peer = best_times(partial(exact_sum, terms), lambda: list(map(math.fsum, rows)), rounds=3)
    speed = peer * LANES / FSUM_LANES / ours
    figure = f"{ours * 1e3:.0f} ms, {speed:.1f} times as fast as `math.fsum`"
    report(f"{make.__name__}, {count} terms", figure, f"at least {goal}", speed >= goal)


def scalars() -> None:
    [values] = normal(1)
    floats = values.tolist()
    ours, peer = best_times(partial(exact_sum, values), partial(math.fsum, floats), rounds=3)
    figure = f"{ours * 1e3:.0f} ms, {peer / ours:.1f} times as fast as `math.fsum`"
    report("the elements of one vector", figure, "at least 2", peer >= 2 * ours)


def against_float32() -> None:
    terms = normal(4)
    types = [np.float16, ml_dtypes.bfloat16, np.int8, np.float32]
    cases = {np.dtype(t).name: [(term * 8).astype(t) for term in terms] for t in types[:3]}
    cases["mixed formats"] = [term.astype(t) for term, t in zip(terms, types, strict=True)]
    cases["sparse"] = [term * (rng.random(LANES) < 0.1) for term in terms]
    cases["wide range"] = whole_range(4)
    cases["odd length"] = normal(4, LANES - 12345)
    for name, case in cases.items():
        ours, peer = best_times(partial(exact_sum, case), partial(exact_sum, terms))
        report(f"{name}, 4 terms", f"{ours / peer:.1f} times FP32", "at most 3", ours <= 3 * peer)


if __name__ == "__main__":
    for count in (4, 8):
        against_add(normal, count, 4)
        if GRADIENTS.exists():
            against_add(gradients, count, 5)
        against_fsum(whole_range, count, 5)
        against_fsum(cancelling, count, 1)
    scalars()
    against_float32()
