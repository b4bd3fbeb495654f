"""Progress on standard error, shown only once the work has proved long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 1.0


@contextmanager
def progress_line(total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the amount done. A log gets a line every five seconds."""
    is_terminal = sys.stderr.isatty()
    due = time.monotonic() + _QUIET_SECONDS

    def show(done: int) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + (0.1 if is_terminal else 5.0)
            line = f"{done / (total or 1):4.0%}  {done:,} of {total:,} {unit}"
            print(line, end="\r" if is_terminal else "\n", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if is_terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
