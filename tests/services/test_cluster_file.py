"""Cluster files, and the Compose files that are made from them."""

import math

import numpy as np
import pytest
import yaml

from prism.cluster.cluster_file import parse_cluster, read_cluster
from prism.cluster.compose import compose_file
from prism.cluster.spec import ClusterSpec
from prism.errors import InputError
from prism.links.faults import Faults, Partition
from prism.protocol.tree import Node
from tests.services.support import inputs
from tests.support import ROOT, prism

EVERYTHING = """\
version: 1
link: Ethernet
mtu: 1500
window_frames: 8
seed: 7
manager: {listen: "0.0.0.0:9000", interface: eth9, mac: 02-00-00-00-01-00}
faults:
  loss: 0.7%
  burst: 2
  duplicate: 1e-2
  reorder: .02
  truncate: 0.03
  delay: 0.001
  partitions: [rank2, "side:0.00001-2"]
switches:
  side:
    children: 1, rank2
    backend: AIE
    profile: fpga,MAX_CHILDREN=4
    faults: {loss: 0, partitions: []}
    mac: 12:34:56:12:34:56
    interfaces: [eth0, eth1]
    ports: {top: eth1, 2: 1}
  top:
    children: [side, 0]
    faults:
"""


def test_every_key():
    spec = parse_cluster(EVERYTHING, "f")
    assert spec.tree == Node("top", (Node("side", (1, 2)), 0))
    assert (spec.link, spec.mtu, spec.window_frames, spec.seed) == ("ethernet", 1500, 8, 7)
    assert (spec.listen, spec.manager_interface) == (("0.0.0.0", 9000), "eth9")
    assert spec.manager_mac.hex() == "020000000100"
    cuts = Partition("rank2", 0, math.inf), Partition("side", 1e-5, 2)
    assert spec.switches["top"].faults == Faults(0.007, 2, 0.01, 0.02, 0.03, 0.001, cuts)
    side = spec.switches["side"]
    assert side.faults == Faults(0, 2, 0.01, 0.02, 0.03, 0.001)
    assert (side.backend, side.profile, side.listen) == ("aie", "fpga,MAX_CHILDREN=4", "eth0,eth1")
    assert (side.mac.hex(), side.ports) == ("123456123456", {"parent": 1, "rank2": 1})


def test_a_shape_is_the_same_as_on_the_command_line():
    assert parse_cluster("tree: 2x3\nswitches:\n  leaf1:\n", "f") == ClusterSpec.uniform("2x3")
    assert parse_cluster("tree: 8", "f") == ClusterSpec.uniform(8)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("link: udp", 1, "give a `tree`"),
        ("tree: 2\nlnk: udp", 2, "did you mean link"),
        ("tree: 2\nlink: tcp", 2, "'ethernet'"),
        ("tree: 2y2", 1, "not a tree"),
        ("tree: 2\nversion: 2", 2, "version 1 only"),
        ("tree: 2\nmtu: 1400", 2, "576, 1450"),
        ("tree: 2\nbackend: gpu", 2, "no back end"),
        ("tree: 2\nprofile: fpga,NUM_PORTS=9", 2, "NUM_PORTS"),
        ("tree: 2\nfaults:\n  burst: 2\n  loss: 5", 4, "5% is 0.05"),
        ("tree: 2\nfaults:\n  partitions: [rank2]", 3, "cannot cut off"),
        ("tree: 2\nmanager:\n  listen: a:99999", 3, "not an address"),
        ("tree: 2\nmanager:\n  interface: eth0", 3, "link: ethernet"),
        ("tree: 2\nmanager:\n  mac: 02:00:00:00:00:0a", 3, "manager and rank0"),
        ("tree: 2\nswitches:\n  leaf0: {}", 3, "has only root"),
        ("tree: 2\nswitches:\n  root:\n    children: [0]", 4, "not both"),
        ("tree: 2\nswitches:\n  root:\n    mac: ff:ff:ff:ff:ff:ff", 4, "one station"),
        ("tree: 2\nswitches:\n  root:\n    address: a:1", 4, "link: udp"),
        ("tree: 2\nswitches:\n  root:\n    card: yes", 4, "a card needs"),
        ("tree: 2\nswitches:\n  root:\n    ports: {rank0: 1}", 4, "from 0 to 0"),
        ("tree: 2\nswitches:\n  root:\n    ports: {rank2: 0}", 4, "manager, rank0, rank1"),
        ("switches:\n  a: {children: [0, 2]}", 2, "1 is missing"),
        ("switches:\n  a: {children: [0, b]}\n  b: {children: [0]}", 3, "already a child of a"),
        ("switches:\n  a: {children: [0, c]}", 2, "neither a switch nor a rank"),
        ("switches:\n  a: {children: [0]}\n  b: {children: [1]}", 3, "one root"),
        ("switches:\n  a: {children: [0, b]}\n  b: {children: [a]}", 2, "loop"),
        ("switches:\n  a: {children: []}", 2, "1 to 255"),
        ("switches:\n  manager: {children: [0]}", 2, "a name is"),
        ("switches:\n  $(id): {children: [0]}", 2, "a name is"),
    ],
)
def test_errors_give_the_line(text, line, cause):
    with pytest.raises(InputError, match=f"^f, line {line}: ") as caught:
        parse_cluster(text, "f")
    assert cause in str(caught.value)


def test_a_deep_tree_is_refused():
    chain = "".join(f"  s{level}: {{children: [s{level + 1}]}}\n" for level in range(2000))
    with pytest.raises(InputError, match="16 levels"):
        parse_cluster(f"switches:\n{chain}  s2000: {{children: [0]}}", "f")


def test_run_takes_a_cluster_file_and_overrides_it(tmp_path):
    arrays, expected = inputs(3, 3000)
    for rank, array in enumerate(arrays):
        np.save(tmp_path / f"{rank}.npy", array)
    (tmp_path / "cluster").write_text(
        EVERYTHING.replace("rank2, ", "").replace("fpga,MAX_CHILDREN=4", "software")
    )
    files = "0.npy", "1.npy", "2.npy", "-o", "sum.npy"
    done = prism("run", *files, "--cluster", "cluster", "--link", "sim", cwd=tmp_path)
    assert np.load(tmp_path / "sum.npy").tobytes() == expected.tobytes()
    assert "side (aie)" in done.stdout and "partitioned" in done.stdout


def test_the_compose_file_is_that_of_its_cluster_file():
    spec = read_cluster(ROOT / "services/two-level.yaml")
    written = prism("up", "services/two-level.yaml", "--compose", cwd=ROOT).stdout
    assert written == (ROOT / "docker-compose.yml").read_text()
    services = yaml.safe_load(written)["services"]
    assert parse_cluster(services["rank3"]["environment"]["PRISM_CLUSTER"], "f") == spec


def test_compose_keeps_all_that_is_not_tied_to_a_host(tmp_path):
    spec = parse_cluster(EVERYTHING, "f")
    services = yaml.safe_load(compose_file(spec, tmp_path))["services"]
    assert list(services) == ["manager", "top", "side", "rank0", "rank1", "rank2"]
    assert services["manager"]["ports"] == ["127.0.0.1:9000:8080"]
    assert (tmp_path / services["manager"]["build"]["context"]).resolve() == ROOT
    kept = parse_cluster(services["side"]["environment"]["PRISM_CLUSTER"], "f")
    assert (kept.tree, kept.mtu, kept.window_frames, kept.seed) == (spec.tree, 1500, 8, 7)
    for name, switch in spec.switches.items():
        for field in ("backend", "profile", "faults"):
            assert getattr(kept.switches[name], field) == getattr(switch, field)
