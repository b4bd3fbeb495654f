import resource
import socket
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import prism
from tests.cluster.support import is_running, outcome, python, wait_for


def test_services_take_all_the_descriptors_that_they_may():
    program = """
import resource, prism
most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (64, most))
with prism.Cluster(2) as cluster:
    print([resource.prlimit(p, resource.RLIMIT_NOFILE)[0] == most for p in cluster.pids.values()])
"""
    with python(program) as process:
        assert process.stdout.read() == "[True, True]\n"


def test_the_manager_outlives_a_shortage_of_descriptors():
    with prism.Cluster(2) as cluster:
        manager = cluster.pids["manager"]
        resource.prlimit(manager, resource.RLIMIT_NOFILE, (32, 32))
        with ExitStack() as stack:
            for _ in range(40):
                stack.enter_context(socket.create_connection(cluster.launcher.address[:2]))
            held = Path(f"/proc/{manager}/fd")
            wait_for(lambda: not is_running(manager) or len(list(held.iterdir())) == 32)
            refusal = outcome(prism.connect, cluster.address, 0, timeout=0.1)
            assert isinstance(refusal, prism.LinkError)
        assert cluster.allreduce([np.float32(1)] * 2) == 2
