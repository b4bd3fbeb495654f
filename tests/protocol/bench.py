"""A switch on its own, driven with frames that Scapy builds."""

from scapy.layers.l2 import Ether

from prism.cluster.spec import ClusterSpec
from prism.protocol.machine import Hop
from prism.wire import Context, Control, Data, NumberGroup, Prism
from prism.wire.codes import MANAGER_MAC, NODE_MAC
from prism.wire.train import frames_of

RANK_MACS = ["02:00:00:00:00:0a", "02:00:00:00:00:0b"]
HERE = Hop(0, "here")


def control(command, context=None, transaction=1, **key):
    frame = Ether(dst=NODE_MAC, src=MANAGER_MAC) / Prism(**key)
    frame /= Control(control_command=command, transaction_id=transaction)
    return bytes(frame / context if context else frame)


def data(rank, values, first=0, last=True, source=None, key=None, format="FP32", **fields):
    header = {"destination_endpoint": 10 + rank, "packet_id": first, **fields}
    groups = [NumberGroup(format=format, values=values)]
    body = Data(first_element=first, flags=int(last), groups=groups, **header)
    return bytes(Ether(dst=NODE_MAC, src=source or RANK_MACS[rank]) / Prism(**key or {}) / body)


def setup_frames(**context):
    return [control("STAGE", Context(**context)), control("COMMIT")]


class Bench:
    def __init__(self, frames=(), profile="software"):
        self.switch = ClusterSpec.uniform(2, "sim", profile=profile).create_switch("root")
        self.now = 0.0
        self.send(*frames)

    def send(self, *frames, hop=HERE, wait=0.0):
        """The frames that the switch sends in answer."""
        for frame in frames:
            self.switch.receive(frame, hop, self.now)
            self.switch.poll(self.now)
        self.now += wait
        self.switch.poll(self.now)
        answers = [frame for parcel, _ in self.switch.outbox for frame in frames_of(parcel)]
        self.switch.outbox.clear()
        return answers
