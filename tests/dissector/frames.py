"""Frames of one small operation, between a manager, a node and two ranks."""

from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from prism.wire import Context, Control, Data, NumberGroup, Prism, Progress, Result
from prism.wire.codes import MANAGER_MAC, NODE_MAC

RANKS = "02:00:00:00:00:0a", "02:00:00:00:00:0b"


def request(command, transaction, node=NODE_MAC):
    control = Control(control_command=command, transaction_id=transaction)
    return Ether(src=MANAGER_MAC, dst=node) / Prism() / control


def stage(transaction=1, node=NODE_MAC, **context):
    return request("STAGE", transaction, node) / Context(**{"element_count": 100, **context})


def ack(transaction, status="OK", node=NODE_MAC):
    control = Control(control_command="ACK", transaction_id=transaction, control_status=status)
    return Ether(src=node, dst=MANAGER_MAC) / Prism() / control


def data(packet=0, rank=0, layer=Data, source=None, **fields):
    defaults = {"first_element": packet, "flags": 0, "destination_endpoint": 10 + rank}
    stream = layer(packet_id=packet, **defaults | fields)
    return Ether(src=source or RANKS[rank], dst=NODE_MAC) / Prism() / stream


def result(format, values, **group):
    groups = [NumberGroup(format=format, values=values, **group)]
    stream = Result(source_endpoint=10, destination_endpoint=1, flags=0, groups=groups)
    return Ether(src=NODE_MAC, dst=RANKS[0]) / Prism() / stream


def progress(packet, watermark, rank=0, **fields):
    answer = Progress(
        source_endpoint=10 + rank, packet_id=packet, cumulative_element=watermark, **fields
    )
    return Ether(src=NODE_MAC, dst=RANKS[rank]) / Prism() / answer


def datagram(frames, port):
    payload = b"".join(b"\x08\0\0\0\0\0\1\0" + bytes(frame) for frame in frames)
    ip = IP(src="127.0.0.1", dst="127.0.0.1")
    return Ether(src=NODE_MAC, dst=NODE_MAC) / ip / UDP(sport=port, dport=port) / payload
