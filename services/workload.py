"""Ranks that keep reducing, and check every result against a sum of their own.

    python services/workload.py 0 1 2 3

A wrong result ends the program with status 1. A failed call does not: it is tried again.
"""

import argparse
import os
import signal
import sys
import threading
import time

import numpy as np

import prism

_REPORT_SECONDS = 10
_STEPS = 1 << 20  # so that a step is exact in float32
stopping = threading.Event()


def values(rank: int, step: int, size: int, elements: int) -> np.ndarray:
    """The first lanes tell the others this rank's step, which differs after a restart.

    The values span 24 + 16 bits, so float32 sums of them round, and float64 sums do not.
    """
    random = np.random.default_rng((rank, step))
    significands = random.integers(-(1 << 24), 1 << 24, size + elements)
    vector = np.ldexp(significands, random.integers(-32, -16, size + elements)).astype(np.float32)
    vector[:size] = 0
    vector[rank] = step
    return vector


def is_right(result: np.ndarray, size: int) -> bool:
    steps, elements = result[:size], len(result) - size
    if not np.all((steps >= 0) & (steps < _STEPS)):
        return False
    total = np.zeros(len(result))
    for rank, step in enumerate(steps):
        total += values(rank, int(step), size, elements)
    return total.astype(np.float32).tobytes() == result.tobytes()


def join(address: str, rank: int) -> prism.Communicator:
    while True:
        try:
            return prism.connect(address, rank)
        except prism.PrismError as error:
            # In a container, the manager or its token's file may not be there yet.
            print(f"rank {rank}: {error}", file=sys.stderr, flush=True)
            time.sleep(1)


def work(rank: int, options: argparse.Namespace) -> None:
    communicator, checked, report_at = join(options.manager, rank), 0, 0.0
    with communicator:
        while not stopping.is_set() and checked != options.rounds:
            vector = values(rank, checked % _STEPS, communicator.size, options.elements)
            try:
                result = communicator.allreduce(vector)
            except prism.PrismError as error:
                print(f"rank {rank}: {error}", file=sys.stderr, flush=True)
                report_at = 0.0
                stopping.wait(0.2)
                continue
            if not is_right(result, communicator.size):
                print(f"rank {rank}: WRONG RESULT after {checked} right ones", flush=True)
                os._exit(1)
            checked += 1
            if time.monotonic() >= report_at or checked == options.rounds:
                report_at = time.monotonic() + _REPORT_SECONDS
                print(f"rank {rank}: {checked} results checked\n", end="", flush=True)
            stopping.wait(options.pause)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ranks", type=int, nargs="+")
    parser.add_argument("--manager", default=os.environ.get("PRISM_MANAGER", "127.0.0.1:8080"))
    parser.add_argument("--elements", type=int, default=16384)
    parser.add_argument("--pause", type=float, default=0.1, help="seconds between calls")
    parser.add_argument("--rounds", type=int, help="stop after this many results")
    options = parser.parse_args()
    threads = [
        threading.Thread(target=work, args=(rank, options), daemon=True) for rank in options.ranks
    ]
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    for thread in threads:
        thread.start()
    try:
        for thread in threads:
            thread.join()
    finally:
        stopping.set()


if __name__ == "__main__":
    main()
