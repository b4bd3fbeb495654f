import re
import subprocess
import sys

import pytest

from tests.namespaces import Network
from tests.support import ENVIRONMENT, ROOT

pytest.importorskip("torch")
pytest.importorskip("sklearn")
pytestmark = pytest.mark.timeout(600)
STEPS = ("--steps", "6")


@pytest.fixture(scope="module")
def table():
    command = [sys.executable, ROOT / "examples/compare_digits.py", *STEPS]
    output = subprocess.check_output(command, env=ENVIRONMENT, text=True)
    return [line.split() for line in output.splitlines()[1:-1]]


def test_one_hash_beside_gloos_many(table):
    assert {row[0] for row in table} == {"1", "2", "3", "4", "8"}
    assert len({row[4] for row in table}) == 1
    assert len({row[5] for row in table} - {"-"}) >= 4


def test_two_torchrun_nodes_end_with_the_same_hash(table):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2]
    with Network() as network:
        hosts = network.lan(2, mtu=1500)
        nodes = [
            host.start(
                *(*torchrun, "--node-rank", number, "--nproc-per-node", 1 + number),
                *("--master-addr", hosts[0].ip, ROOT / "examples/train_digits.py", *STEPS),
            )
            for number, host in enumerate(hosts)
        ]
        outputs = [node.communicate() for node in nodes]
        assert [node.returncode for node in nodes] == [0, 0], outputs
        assert [host.run("ss", "-Hltun") for host in hosts] == ["", ""]
    assert re.findall(r"weights (\w+)", outputs[0][0]) == [table[0][4]]
