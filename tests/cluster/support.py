"""Ranks as threads and as processes."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import prism
from tests.support import ENVIRONMENT

LINKS = ["shm", "udp"]


def on_every_rank(cluster, work, players=None, **options):
    """What `work(comm)` returns or raises as a PrismError at each rank."""

    def run(rank):
        with prism.connect(cluster.address, rank, **options) as comm:
            return outcome(work, comm)

    with ThreadPoolExecutor(cluster.size) as pool:
        return list(pool.map(run, range(cluster.size) if players is None else players))


def outcome(work, *arguments, **options):
    try:
        return work(*arguments, **options)
    except prism.PrismError as error:
        return error


def python(program, *arguments, **options):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT, **options)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result
