import numpy as np

import prism


def run(faults, length=400_000):
    arrays = [np.arange(length, dtype=np.float32)] * 2
    with prism.Cluster(2, "sim", mtu=1500, faults=faults) as cluster:
        assert (cluster.allreduce(arrays) == 2 * arrays[0]).all()
        return cluster.counters()["root"]


def test_nothing_is_resent_without_loss_even_on_a_slow_path():
    for delay in (0, 0.02):
        assert "retransmissions" not in run(prism.Faults(delay=delay))["counts"]


def test_only_lost_frames_are_resent():
    report = run(prism.Faults(loss=0.03))
    # Half of all lost frames are DATA, which the ranks resend.
    assert 0 < report["counts"]["retransmissions"] < 0.7 * report["faults"]["lost"]
    assert report["drops"].get("duplicate", 0) < 0.2 * report["faults"]["lost"]
