"""Real processes that die or freeze in mid-operation."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import prism
from prism.cluster.bench import Case, measure
from tests.cluster.support import LINKS, is_running, on_every_rank, outcome, python, wait_for
from tests.oracle import assert_same_bits, expected_sum, random_values

TIMEOUT = 3
LENGTH = 300_000
# Rank 3: keeps reducing, and after an error makes one call of another length.
RANK = f"""
import contextlib, sys, numpy as np, prism
with prism.connect(sys.argv[1], 3) as comm:
    try:
        while sys.argv[2] == "loop":
            comm.allreduce(np.ones({LENGTH}, np.float32), timeout={TIMEOUT})
    except prism.OperationError:
        sys.stdin.read()  # or, if it is a call behind, the others would fail on a mismatch
    for _ in range(3):
        with contextlib.suppress(prism.OperationError):
            comm.allreduce(np.float32(1))
            break
"""


def keep_reducing(comm, calls):
    x = np.ones(LENGTH, np.float32)
    while True:
        started = time.monotonic()
        result = outcome(comm.allreduce, x, timeout=TIMEOUT if calls else 60)
        if isinstance(result, Exception):
            return result, time.monotonic() - started
        assert (result == 4).all()
        calls.append(None)


@pytest.mark.parametrize(
    ("link", "victim", "blow", "message"),
    [
        ("shm", "rank", signal.SIGKILL, "rank 3 under leaf1 was lost"),
        ("udp", "rank", signal.SIGSTOP, "rank 3 under leaf1 has sent "),
        ("udp", "leaf1", signal.SIGKILL, "switch leaf1 was lost"),
        ("shm", "root", signal.SIGKILL, "switch root was lost"),
        ("shm", "leaf1", signal.SIGSTOP, "switch leaf1 does not answer"),
        ("shm", "manager", signal.SIGKILL, "the manager at http"),
        ("udp", "manager", signal.SIGSTOP, "the manager at http"),
    ],
)
def test_survivors_name_who_is_missing_and_go_on_when_it_is_back(link, victim, blow, message):
    with prism.Cluster("2x2", link) as cluster, ExitStack() as stack:
        other = stack.enter_context(python(RANK, cluster.address, "loop", stdin=subprocess.PIPE))
        stack.callback(other.kill)
        comms = [stack.enter_context(prism.connect(cluster.address, rank)) for rank in range(3)]
        pool = stack.enter_context(ThreadPoolExecutor(3))
        calls = [[] for _ in comms]
        futures = [pool.submit(keep_reducing, *each) for each in zip(comms, calls, strict=True)]
        wait_for(lambda: min(map(len, calls)) > 3)
        pid = other.pid if victim == "rank" else cluster.pids[victim]
        os.kill(pid, blow)
        if blow == signal.SIGKILL:
            # A rank that was between calls waits for the member to come back.
            wait_for(lambda: all(future.done() for future in futures))
        for future in futures:
            error, seconds = future.result()
            assert isinstance(error, prism.OperationError)
            assert message in str(error) or message.split(" was ")[0] in str(error)
            assert seconds < TIMEOUT + 2

        other.stdin.close()
        if blow == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)
        elif victim == "rank":
            other = stack.enter_context(python(RANK, cluster.address, "once"))
            stack.callback(other.kill)
        else:
            cluster.restart(victim)
        assert list(pool.map(first_success, comms)) == [4] * 3


def first_success(comm):
    """Ranks that stopped at different calls fail the ones in between."""
    for _ in range(3):
        if not isinstance(result := outcome(comm.allreduce, np.float32(1), timeout=30), Exception):
            return result
    raise result


def test_a_rank_that_never_calls_is_named_below_another_switch():
    x = np.zeros(6_553_600, np.float32)
    with prism.Cluster("2x3") as cluster, prism.connect(cluster.address, 5):
        errors = on_every_rank(cluster, lambda comm: comm.allreduce(x, timeout=2), range(5))
    for error in errors:
        assert isinstance(error, prism.OperationTimeoutError)
        assert "rank 5 under leaf1 has sent 0 of 6,553,600 elements" in str(error)


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_launcher(blow):
    program = """
import numpy as np, prism
with prism.Cluster("2x1") as cluster:
    print(*cluster.pids.values(), flush=True)
    while True:
        cluster.allreduce([np.ones(100_000, np.float32)] * 2)
"""
    with python(program, stderr=subprocess.DEVNULL) as launcher:
        pids = launcher.stdout.readline().split()
        assert len(pids) == 4 and all(map(is_running, pids))
        launcher.send_signal(blow)
        wait_for(lambda: not any(map(is_running, pids)), 10)


@pytest.mark.parametrize("link", [*LINKS, "sim"])
def test_every_kind_of_fault_at_once_changes_no_bit(link):
    rng = np.random.default_rng(3)
    arrays = [random_values(rng, np.float32, 6000, "sparse") for _ in range(4)]
    cut = prism.Partition("leaf0", 0.01, 0.3)
    faults = prism.Faults(0.2, 2, 0.05, 0.05, 0.02, delay=0.0005, partitions=(cut,))
    with prism.Cluster("2x2", link, mtu=1500, faults=faults) as cluster:
        assert_same_bits(cluster.allreduce(arrays), expected_sum(arrays))
        done = {name for report in cluster.counters().values() for name in report["faults"]}
    assert done >= {"lost", "duplicated", "reordered", "truncated"}


def test_thirty_two_rank_processes_over_udp():
    with prism.Cluster("4x8", "udp") as cluster:
        [row] = measure(cluster, [Case(200_000)], rounds=1, most_calls=2)
    assert row.is_exact
