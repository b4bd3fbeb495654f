"""Starting, stopping, and ranks that die or come late."""

import ipaddress
import os
import subprocess
import time
import tomllib
from datetime import timedelta
from importlib.metadata import EntryPoint

import pytest

import prism
from tests.cluster.support import is_running, wait_for
from tests.support import ROOT, program
from tests.torch_backend.job import Job, descendants, dist, join, torch


def total(rank, group=None):
    dist.all_reduce(x := torch.tensor(rank + 1.0), group=group and globals()[group])
    return x.item()


def barrier(rank):
    dist.barrier()


def failure(rank, call, *arguments):
    start = time.monotonic()
    with pytest.raises(prism.PrismError) as caught:
        call(rank, *arguments)
    assert isinstance(caught.value, RuntimeError)
    return str(caught.value), time.monotonic() - start


def make_pair(rank):
    global pair
    pair = dist.new_group([1, 2])


@pytest.mark.parametrize(("how", "victim"), [("kill", 0), ("kill", 2), ("end", 0), ("end", 1)])
def test_a_rank_that_is_gone_is_named_long_before_the_timeout(how, victim):
    with Job(3) as job:
        job.join(timeout=150)
        assert job.run(total) == [6] * 3
        services = descendants(job.processes[0].pid)
        assert len(services) == 2
        getattr(job, how)(victim)
        others = [rank for rank in range(3) if rank != victim]
        for call in (total, barrier):
            for text, seconds in job.run(failure, call, ranks=others):
                assert f"rank {victim}" in text
                assert seconds < 60
        if victim:
            job.end(0)
        wait_for(lambda: not any(map(is_running, services)))


def shorten_timeout(rank):
    dist.group.WORLD.set_timeout(timedelta(seconds=3))


def queued_totals(rank):
    for _ in range(5):
        dist.all_reduce(torch.ones(1), async_op=True)
    total(rank)


def test_a_late_rank_is_named_within_one_timeout():
    with Job(2) as job:
        job.join().run(shorten_timeout, ranks=[0])
        for call in (queued_totals, barrier):
            [(text, seconds)] = job.run(failure, call, ranks=[0])
            assert "timed out" in text and "rank 1" in text and "rank 0" not in text
            assert 3 <= seconds < 10


def test_a_rank_that_never_joins_is_named():
    with Job(3) as job:
        [(text, _)] = job.run(failure, join, 3, job.store, 0.2, ranks=[2])
        assert "rank 0 has not joined" in text
        [(text, _)] = job.run(failure, join, 3, job.store, 0.2, ranks=[0])
        assert "rank 1 and rank 2 have not joined" in text


def destroy(rank):
    dist.destroy_process_group()


def test_a_group_starts_again_on_a_used_store_and_a_subgroup_outlives_rank_0():
    with Job(3, PRISM_LINK="udp") as job:
        job.join().run(destroy)
        assert descendants(job.processes[0].pid) == []
        job.join().run(make_pair)
        pids = [each for p in job.processes for each in (p.pid, *descendants(p.pid))]
        lines = subprocess.check_output([program("ss"), "-Hltunp"], text=True).splitlines()
        ours = [line.split() for line in lines if any(f"pid={pid}," in line for pid in pids)]
        assert {fields[0] for fields in ours} == {"tcp", "udp"}
        assert all(ipaddress.ip_address(f[4].rpartition(":")[0]).is_loopback for f in ours)
        job.end(0)
        assert job.run(total, "pair", ranks=[1, 2]) == [5, 5]


def test_prism_manager_names_a_running_cluster():
    with prism.Cluster("2x2") as cluster, Job(3, PRISM_MANAGER=cluster.address) as job:
        job.join().run(make_pair)
        assert job.run(total) == [6] * 3
        assert job.run(total, "pair", ranks=[1, 2]) == [5, 5]
        assert [descendants(process.pid) for process in job.processes] == [[]] * 3
        assert cluster.counters()["root"]["counts"]["elements"] == 2


def join_with(rank, name, value, store):
    os.environ[name] = value
    try:
        join(rank, 2, store, 60)
    finally:
        del os.environ[name]


def test_a_bad_setting_is_explained_at_every_rank():
    with Job(2) as job:
        for name, value, words in [
            ("PRISM_TREE", "2x4", "PRISM_TREE is 2x4, which has 8 ranks, but the job has 2"),
            ("PRISM_TREE", "two", "PRISM_TREE: 'two' is not a tree"),
            ("PRISM_LOSS", "5%", "PRISM_LOSS is '5%'"),
            ("PRISM_LINK", "sim", "PRISM_LINK is 'sim'"),
            ("PRISM_MANAGER", "nonsense", "address must look like"),
        ]:
            for text, _ in job.run(failure, join_with, name, value, job.store):
                assert words in text


def test_a_large_job_gets_a_tree_that_fits_a_1500_byte_path():
    from prism.torch.switches import default_tree
    from prism.wire.context import most_children

    tree = default_tree(range(700))
    switches = [node for node, _ in tree.walk()]
    assert tree.ranks == tuple(range(700))
    assert len({node.name for node in switches}) == len(switches)
    assert max(len(node.children) for node in switches) <= most_children(1450, True)


def test_the_entry_point_registers_the_back_end(monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    group = "torch.distributed.backends"
    monkeypatch.delitem(dist.Backend._plugins, "PRISM")
    EntryPoint("prism", project["entry-points"][group]["prism"], group).load()()
    assert dist.Backend._plugins["PRISM"].creator_fn is prism.torch.PrismGroup
