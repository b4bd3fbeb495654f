"""The ethernet link, against plain sockets on the other end of a veth pair."""

import select
import socket
import struct
import time
from contextlib import closing

import numpy as np
import pytest

from prism.errors import PrismError
from prism.links import open_link
from prism.protocol.machine import Hop
from prism.wire.train import Cargo, Route, Train, frames_of
from tests import support
from tests.namespaces import PRISM, Network
from tests.services.support import first_line, inputs

NODE, MANAGER = bytes.fromhex("025052495300"), bytes.fromhex("0250524953ff")
RANKS = bytes.fromhex("02000000000a"), bytes.fromhex("02000000000b")


@pytest.fixture
def pair():
    with Network() as network:
        near, far = network.host(), network.host()
        network.cable(near, far)
        with far.entered():
            wire = network.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
        wire.bind(("eth0", 0x88B5))
        wire.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 20)
        wire.settimeout(60)
        with near.entered():
            yield near, wire


def frame(destination, number=0, ethertype=0x88B5):
    return destination + MANAGER + struct.pack(">HI", ethertype, number).ljust(48, b"\0")


def received(link, count):
    frames = []
    while len(frames) < count:
        assert select.select([link], [], [], 60)[0]
        frames += [each for parcel, _ in link.receive() for each in frames_of(parcel)]
    return frames


@pytest.mark.parametrize(("format", "size", "per_frame"), [(4, 4, 2238), (1, 1, 529), (128, 37, 7)])
def test_trains_are_the_same_frames_on_the_wire_both_ways(pair, format, size, per_frame):
    _, wire = pair
    count = 20 * per_frame + 3
    payload = np.random.default_rng(0).integers(0, 256, count * size, np.uint8)
    route = Route(NODE, RANKS[0], 2, bytes(18), 1, 10, 10)
    train = Train(route, 0, Cargo(0, count, per_frame, True, format, payload))
    with closing(open_link("ethernet", "eth0")) as link:
        for _ in range(70):  # more than once round the ring
            link.send([(train, Hop())])
            frames = [wire.recv(10_000) for _ in range(21)]
            assert frames == list(frames_of(train))
            for each in frames:
                wire.send(each)
            assert received(link, 21) == frames


def test_the_kernel_keeps_other_traffic_away_and_overflow_is_counted(pair):
    _, wire = pair
    with closing(open_link("ethernet", "eth0")) as link:
        link.claim(NODE)
        slots = link._ring.slots
        for _ in range(slots):
            for other in (b"\x06" + NODE[1:], NODE[:5] + b"\x01", b"\xff" * 6):
                wire.send(frame(other))
            wire.send(frame(NODE, ethertype=0x88B6))
        assert not select.select([link], [], [], 0)[0]
        ours = [frame(NODE, number) for number in range(slots + 5)]
        for each in ours:
            wire.send(each)
        assert received(link, len(ours) - 5) == ours[:-5]
        assert link.count_drops() == {"ring_full": 5}


def test_the_link_outlives_an_interface_that_goes_down(pair):
    near, wire = pair
    with closing(open_link("ethernet", "eth0")) as link:
        near.configure("link set eth0 down")
        link.send([(frame(NODE), Hop())])
        assert link.drops == {"send_failed": 1} and not select.select([link], [], [], 0)[0]
        near.configure("link set eth0 up")
        while not select.select([link], [], [], 0.05)[0]:
            wire.send(frame(NODE))
        assert received(link, 1)[0] == frame(NODE)


@pytest.mark.parametrize(
    ("change", "interface", "cause"),
    [
        ("up", "eth7", "no Ethernet interface 'eth7': choose lo, eth0"),
        ("up", "eth0,eth0", "different interfaces"),
        ("down", "eth0", "ip link set eth0 up"),
        ("mtu 500", "eth0", "MTU 500, but PRISM needs 576"),
    ],
)
def test_an_unusable_interface_is_explained(pair, change, interface, cause):
    pair[0].configure(f"link set eth0 {change}")
    with pytest.raises(PrismError, match=cause):
        open_link("ethernet", interface)


def test_a_missing_mtu_is_explained_at_the_start(pair, tmp_path):
    pair[0].configure("link set lo mtu 1500")
    (tmp_path / "c.yaml").write_text("{tree: 2, link: ethernet, mtu: 9000}")
    errors = support.prism("up", tmp_path / "c.yaml", status=1).stderr
    assert "MTU is 9000, but the ethernet link here carries only 1500" in errors


class ReferenceDriver:
    """The host program of the specification's section 6.3, written from its byte tables.

    It never retries or acknowledges, and takes the next CONTROL frame for the ACK that it awaits.
    """

    def __init__(self, wire):
        self.wire = wire
        self.key = struct.pack(">QHHHI", time.time_ns(), 1, 0, 1, 0)

    def send(self, source, kind, rest):
        self.wire.send((NODE + source + b"\x88\xb5\x20" + kind + self.key + rest).ljust(60, b"\0"))

    def control(self, transaction, command, body=b""):
        header = struct.pack(">IHHBBHBB", transaction, 0xFFFE, 0xFFFE, command, 0, len(body), 0, 1)
        self.send(MANAGER, b"\x01", header + body)
        answer = self.wire.recv(2000)
        assert answer[:34] == MANAGER + NODE + b"\x88\xb5\x20\x01" + self.key
        assert struct.unpack_from(">I4xBB", answer, 34) == (transaction, 5, 0)

    def reduce(self, vectors):
        count = len(vectors[0])
        context = struct.pack(
            ">BBBxHIHIIHHBBBBB3x6sHIB3xHHH",
            *(1, 2, 1, 0xFFFF, 2, 2, 65536, count, 280, 1500, 0x80, 0xFF, 4, 8, 1),
            *(MANAGER, 0, 2, 8, 10, 11, 11),
        )
        for rank, mac in enumerate(RANKS):
            context += struct.pack(">HHHBB6sHIB3x", 10 + rank, 1, 0, 1, rank, mac, rank, 1, 8)
        self.control(1, 1, context)
        self.control(2, 2)
        for rank, vector in enumerate(vectors):
            for packet, first in enumerate(range(0, count, 363)):
                values = vector[first : first + 363]
                body = struct.pack(">BxH", 4, len(values)) + values.astype("<f4").tobytes()
                place = packet, first, len(values), 1, first + 363 >= count, len(body)
                header = struct.pack(">HHIIHBBHH2x", 1, 10 + rank, *place, 10 + rank)
                self.send(RANKS[rank], b"\x02", header + body)
        result, packets = b"", set()
        while len(result) < 4 * count:
            answer = self.wire.recv(2000)
            assert answer[:34] == RANKS[1] + NODE + b"\x88\xb5\x20\x03" + self.key
            packet, first, values = struct.unpack_from(">IIH", answer, 38)
            assert packet not in packets and first == len(result) // 4
            packets.add(packet)
            result += answer[60 : 60 + 4 * values]
        self.control(3, 4)
        return np.frombuffer(result, "<f4")


def test_a_u280_switch_serves_the_reference_driver(pair, tmp_path):
    near, wire = pair
    words = "--link", "ethernet", "--listen", near.mac(), "--profile", "u280"
    switch = near.start(*PRISM, "switch", *words, "--pcap", tmp_path / "node.pcap")
    assert first_line(switch) == "eth0"
    for elements in (4096, 1, 4096):
        vectors, expected = inputs(2, elements)
        assert np.array_equal(ReferenceDriver(wire).reduce(vectors), expected)
    switch.terminate()
    assert switch.wait() == 0 and not select.select([wire], [], [], 0)[0]
    assert "3 completed" in support.prism("verify", tmp_path / "node.pcap").stdout
