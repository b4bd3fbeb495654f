"""Data loaders fork, and schedulers send signals."""

import signal
import subprocess

import prism
from tests.cluster.support import is_running, outcome, python, wait_for

FORKING = """
import os, sys, prism
{}
if not os.fork():
    print(flush=True)
sys.stdin.read()
"""


def forking(statement, *arguments):
    """A process and its forked child, which both live until standard input closes."""
    return python(FORKING.format(statement), *arguments, stdin=subprocess.PIPE)


def test_a_forked_child_does_not_keep_a_dead_rank_seated():
    with (
        prism.Cluster(2) as cluster,
        forking("comm = prism.connect(sys.argv[1], 0)", cluster.address) as rank,
    ):
        rank.stdout.readline()
        rank.kill()
        wait_for(lambda: outcome(lambda: prism.connect(cluster.address, 0).close()) is None)


def test_a_forked_child_does_not_keep_a_dead_launchers_processes():
    start = "c = prism.Cluster(2).__enter__(); print(*c.pids.values(), flush=True)"
    with forking(start) as launcher:
        pids = launcher.stdout.readline().split()
        launcher.stdout.readline()
        launcher.kill()
        assert len(pids) == 2
        wait_for(lambda: not any(map(is_running, pids)))


def test_a_forked_child_leaves_the_block_without_stopping_the_cluster(tmp_path):
    program = """
import os, sys, numpy as np, prism
with prism.Cluster(2, pcap=sys.argv[1]) as cluster:
    if not os.fork():
        sys.exit()
    os.wait()
    print(cluster.allreduce([np.float32(1)] * 2))
"""
    with python(program, tmp_path / "run.pcap") as process:
        assert process.stdout.read() == "2.0\n"
    assert process.returncode == 0
    assert (tmp_path / "run.pcap").stat().st_size > 500


HANDLING = """
import signal, sys, numpy as np, prism
comm = prism.connect(sys.argv[1], 0)

def handle(number, frame):
    while frame and frame.f_code.co_name != "_serve":
        frame = frame.f_back
    if frame:
        signal.signal(number, signal.SIG_IGN)
        {}

signal.signal(signal.SIGALRM, handle)
signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
try:
    comm.allreduce(np.float32(1))
except prism.PrismError as error:
    print(error)
"""


def said_after_handling(statement):
    with prism.Cluster(2) as cluster, python(HANDLING.format(statement), cluster.address) as rank:
        try:
            return rank.communicate(timeout=30)[0]
        finally:
            rank.send_signal(signal.SIGKILL)


def test_a_signal_handler_can_close_during_a_call():
    assert said_after_handling("comm.close()") == "rank 0 closed its communicator\n"


def test_a_signal_handler_cannot_start_a_call_inside_another():
    assert "inside another" in said_after_handling("comm.allreduce(np.float32(1))")
