"""Side-by-side timing and the table that every benchmark prints."""

import time
from collections.abc import Callable


def best_times(*works: Callable[[], object], rounds: int = 7) -> list[float]:
    """The best time of each, taken in turns so that a busy spell hits all alike."""
    best = [float("inf")] * len(works)
    for _ in range(rounds):
        for index, work in enumerate(works):
            start = time.perf_counter()
            work()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def report(work: str, figure: str, target: str, met: bool) -> None:
    print(f"| {work} | {figure} | {target} | {'met' if met else 'MISSED'} |", flush=True)
