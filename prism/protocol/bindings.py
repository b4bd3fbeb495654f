"""The validity rules that need an installed context: V8, V22, V23 and V25.

V21 is the look-up of the key, and V24 is the `accepted` mask of `read_values`.
"""

from prism.errors import FrameError
from prism.wire.codes import CONTROL_ENDPOINT, Command, Opcode
from prism.wire.layout import BindingRecord, ControlHeader, ProgressHeader
from prism.wire.train import Cargo, Route


def check_control(
    header: ControlHeader, node_mac: bytes, manager_mac: bytes, hardware: bool = False
) -> None:
    if header.destination_mac != node_mac or header.source_mac != manager_mac:
        raise FrameError("V8", "CONTROL is not from the trusted manager to this node")
    if header.control_command == Command.CAPS_QUERY and not hardware:
        return
    if not header.source_endpoint == header.destination_endpoint == CONTROL_ENDPOINT:
        raise FrameError("V8", "CONTROL is not between the control endpoints")
    if header.control_status:
        raise FrameError("V8", f"a request has status {header.control_status}")


def outgoing_route(binding: BindingRecord, own_mac: bytes, opcode: int, key: bytes) -> Route:
    peer = binding.peer_endpoint
    return Route(binding.peer_mac, own_mac, opcode, key, binding.local_endpoint, peer, peer)


def incoming_route(binding: BindingRecord, own_mac: bytes, opcode: int, key: bytes) -> Route:
    local = binding.local_endpoint
    return Route(own_mac, binding.peer_mac, opcode, key, binding.peer_endpoint, local, local)


def answered_route(header: ProgressHeader, opcode: int) -> Route:
    """The route of the frames that a PROGRESS is about, if they are of that class."""
    ends = header.destination_endpoint, header.source_endpoint, header.stream_id
    return Route(header.source_mac, header.destination_mac, opcode, header.key, *ends)


def check_route(seen: Route, expected: Route) -> None:
    if seen == expected:
        return
    if seen.destination_mac != expected.destination_mac:
        raise FrameError("V21", "the destination MAC is not the receiver's")
    if seen._replace(opcode=expected.opcode) != expected:
        raise FrameError("V22", "the source MAC, an endpoint or the stream ID is not the binding's")
    raise FrameError("V23", f"{Opcode(seen.opcode).name} does not come from that peer")


def check_range(cargo: Cargo, length: int) -> None:
    """ACCUMULATION_INEXACT is exempt."""
    end = cargo.first + cargo.count
    if cargo.count and (end > length or cargo.last != (end == length)):
        flag = "with" if cargo.last else "without"
        raise FrameError("V25", f"the frame ends at element {end} of {length}, {flag} LAST")
