import gc
import os
import select
import socket
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from scapy.layers.vxlan import VXLAN

from prism.exact import Format
from prism.links import open_link
from prism.links.faults import Faults, Injector, Partition
from prism.protocol.machine import Hop
from prism.wire import Data
from prism.wire.packing import Packer
from prism.wire.train import Route, Train, frame_count, frames_of

ROUTE = Route(b"\2node\0", b"\2rank\0", 2, bytes(18), 1, 10, 10)


def train_of(count, mtu=1500, start=0):
    values = np.arange(start, start + count, dtype=np.float32)
    return Train(ROUTE, 0, Packer(Format.FP32, count, mtu, 279).wrap(values, 0, Format.FP32))


def receive(link, frames):
    arrivals = []
    while sum(frame_count(parcel) for parcel, _ in arrivals) < frames:
        assert select.select([link], [], [], 10)[0]
        arrivals += link.receive()
    return arrivals


@pytest.mark.parametrize("kind", ["udp", "shm"])
@pytest.mark.parametrize("mtu", [576, 1500, 9000])
def test_a_link_delivers_the_very_frames_that_were_sent_in_few_parcels(kind, mtu):
    with closing(open_link(kind, "")) as switch, closing(open_link(kind)) as rank:
        parcels = [b"short", train_of(20_001, mtu), train_of(20_001, mtu, 7), train_of(1, mtu)]
        frames = [frame for parcel in parcels for frame in frames_of(parcel)]
        rank.send([(parcel, Hop(0, switch.address)) for parcel in parcels])
        arrivals = receive(switch, len(frames))
        assert [frame for parcel, _ in arrivals for frame in frames_of(parcel)] == frames
        assert len(arrivals) <= 8
        switch.send([(b"answer", arrivals[0][1])])
        assert receive(rank, 1)[0][0] == b"answer"


def test_udp_is_vxlan_on_loopback():
    with closing(open_link("udp")) as link, socket.socket(type=socket.SOCK_DGRAM) as plain:
        plain.bind(("127.0.0.1", 0))
        link.send([(train_of(1000), Hop(0, f"127.0.0.1:{plain.getsockname()[1]}"))])
        packets = [VXLAN(plain.recv(9999)) for _ in range(3)]
        assert link.address.startswith("127.0.0.1:")
    assert [value for p in packets for value in p[Data].groups[0].values] == list(range(1000))


def test_shm_reuses_memory_only_once_the_reader_is_done_with_it():
    with closing(open_link("shm", "")) as switch, closing(open_link("shm")) as rank:

        def exchange(start):
            rank.send([(train_of(10_000, start=start), Hop(0, switch.address))])
            [(train, hop)] = receive(switch, 1)
            switch.send([(b"answer", hop)])
            receive(rank, 1)
            return train.cargo.payload.view(np.float32)

        kept = exchange(0)[5:]
        gc.disable()
        try:
            places = {exchange(start).ctypes.data for start in range(1, 50)}
        finally:
            gc.enable()
        assert kept.tolist() == list(range(5, 10_000)) and len(places) <= 3


def test_shm_is_closed_to_other_users():
    if os.geteuid():
        pytest.skip("needs root, to become another user")
    with closing(open_link("shm", "")) as switch:
        visitor = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        code = "import os, socket, sys; os.setuid(65534); "
        code += "socket.socket(fileno=int(sys.argv[1])).connect('\\0' + sys.argv[2])"
        command = [sys.executable, "-c", code, str(visitor.fileno()), switch.address]
        with visitor:
            subprocess.run(command, pass_fds=[visitor.fileno()], check=True)
            assert switch.receive() == [] and switch.drops == {"other_user": 1}
            assert socket.recv_fds(visitor, 100, 1)[:2] == (b"", [])


@pytest.mark.parametrize("burst", [1, 8])
def test_loss_has_the_stated_share_and_burst_length(burst):
    injector = Injector(Faults(loss=0.1, burst=burst), {}, (1,))
    parts = [part for _ in range(50) for _, part in injector.apply(train_of(132_000, 576), 0)]
    lost = 50_000 - sum(map(frame_count, parts))
    assert lost == injector.counts["lost"] == pytest.approx(5000, rel=0.15)
    assert lost / (len(parts) - 50) == pytest.approx(burst / (1 - 0.1 / burst), rel=0.15)


def test_a_partition_cuts_one_member_for_its_time():
    faults = Faults(partitions=(Partition.parse("rank0:1-2"), Partition.parse("rank1")))
    injector = Injector(faults, {"rank0": ROUTE.source_mac, "rank1": b"others"}, (0,))
    assert [len(list(injector.apply(train_of(1), now))) for now in (10, 11.5, 12)] == [1, 0, 1]


def test_shm_carries_more_single_frames_at_once_than_a_socket_holds():
    frames = [index.to_bytes(4) * 2250 for index in range(2000)]
    with closing(open_link("shm", "")) as switch, closing(open_link("shm")) as rank:
        for _ in range(80):  # more than the arena, unless its memory comes back
            rank.send([(frame, Hop(0, switch.address)) for frame in frames])
            arrivals = receive(switch, len(frames))
            switch.send([(b"answer", arrivals[0][1])])
            receive(rank, 1)
        assert [frame for frame, _ in arrivals] == frames and not rank.drops
