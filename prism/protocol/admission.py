"""Whether a node takes a STAGE. Each function lists its tests in the order that decides the status.

What depends on the contexts already installed is left to the switch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prism.errors import FrameError, InputError
from prism.exact.formats import KULISCH_BITS, Accumulator, Format, minimum_bits
from prism.protocol.profile import Profile
from prism.wire.codes import (
    ANY_FORMAT,
    ETHERNET_HEADER_BYTES,
    MTUS,
    NATIVE_MASK,
    NO_ID,
    CapabilityFlag,
    Collective,
    ControlStatus,
    PeerKind,
    Role,
    formats_in,
)
from prism.wire.context import RESERVED, Context, context_bytes, read_context
from prism.wire.layout import CONTEXT, ContextRecord

_Tests = Iterator[tuple[ControlStatus, object, str]]  # the status, whether it applies, and why


class Verdict(NamedTuple):
    status: ControlStatus
    reason: str = ""
    context: Context | None = None


@dataclass(frozen=True)
class Station:
    """What is fixed when a node is created or built."""

    profile: Profile
    mac: bytes
    manager_mac: bytes
    manager_port: int = 0
    port_mtus: Sequence[int] = (MTUS[-1],)

    def __post_init__(self) -> None:
        if self.profile.hardware and self.manager_port:
            raise InputError(
                f"the {self.profile.name} profile takes CONTROL on port 0 only, "
                f"but the manager is on port {self.manager_port}"
            )


def admit(body: bytes, station: Station) -> Verdict:
    """Judges a STAGE body. Software raises `FrameError` for an invalid one; hardware answers it."""
    if not station.profile.hardware:
        context = read_context(body)
        return _first_failure(_software_tests(context, station)) or Verdict(_OK, "", context)
    record = ContextRecord._make(CONTEXT.unpack_from(body))
    if refusal := _first_failure(_hardware_record_tests(record, len(body), station)):
        return refusal
    try:
        context = read_context(body)
    except FrameError as error:
        return Verdict(_HARDWARE_BINDING, error.detail)
    return _first_failure(_hardware_binding_tests(context, station)) or Verdict(_OK, "", context)


_OK, _INVALID, _UNSUPPORTED = ControlStatus.OK, ControlStatus.INVALID, ControlStatus.UNSUPPORTED
_NO_RESOURCE, _BINDING = ControlStatus.NO_RESOURCE, ControlStatus.BINDING_INVALID
_HARDWARE_BINDING = ControlStatus.BAD_STATE  # the RTL sends 4 where the documents say 7
_WRONG_WINDOW = "the window is outside its limits"


def _first_failure(tests: _Tests) -> Verdict | None:
    return next((Verdict(status, why) for status, fails, why in tests if fails), None)


def _software_tests(context: Context, station: Station) -> _Tests:
    record, parent, children = context.record, context.parent, context.children
    profile, frame_bytes = station.profile, record.mtu + ETHERNET_HEADER_BYTES
    yield _BINDING, not _trusted(record, station), "the manager is not the trusted one"
    yield _BINDING, station.port_mtus[station.manager_port] < record.mtu, _too_long(record)
    is_top = record.role in (Role.SINGLE, Role.ROOT)
    yield _INVALID, is_top == bool(parent), "the role and the parent disagree"
    in_tree = record.role != Role.SINGLE
    yield _UNSUPPORTED, in_tree and not profile.flags & CapabilityFlag.TREE_ROLES, "it has no trees"
    yield _NO_RESOURCE, len(children) > profile.maximum_children, _too_many(record, profile)
    yield _NO_RESOURCE, len(context.bindings) > profile.maximum_bindings, "too many bindings"
    yield _NO_RESOURCE, not _window_fits(record, profile, 0, frame_bytes), _WRONG_WINDOW
    yield _NO_RESOURCE, record.original_terms > record.maximum_terms, "more terms than their bound"
    yield _NO_RESOURCE, not record.element_count, "the vector is empty"
    yield _NO_RESOURCE, record.mtu not in MTUS, _too_long(record)
    yield _UNSUPPORTED, record.kulisch_bits not in KULISCH_BITS, "the width is outside 8 to 4096"
    yield from _arithmetic_tests(record, profile)
    yield from _limit_tests(_UNSUPPORTED, record, profile)
    flagged = len(context.recipients)
    if record.collective == Collective.ALLREDUCE:
        yield _BINDING, not all(b.flags for b in context.bindings), "a binding gets no result"
    else:
        yield _BINDING, flagged > 1 or not (flagged or parent), "REDUCE needs one result path"
    nodes = [child for child in children if child.peer_kind == PeerKind.PRISM]
    bad_parent = parent and (parent.peer_kind != PeerKind.PRISM or parent.original_terms)
    yield _BINDING, bad_parent, "the parent is not a node with no terms"
    yield _BINDING, nodes and record.role in (Role.SINGLE, Role.LEAF), "the role has only ranks"
    yield _BINDING, not all(node.original_terms for node in nodes), "a child has no terms"
    terms = sum(child.original_terms for child in children)
    yield _BINDING, terms != record.original_terms, "the children's terms do not add up"
    yield from _peer_tests(_BINDING, context, station)
    refused = any(child.formats & ~record.accepted_formats for child in children)
    yield _BINDING, refused, "a child's formats are outside the accepted mask"
    streams = context.receive_streams
    starved = not _window_fits(record, profile, streams, streams * frame_bytes)
    yield _NO_RESOURCE, starved, "the window has no room for a frame on each stream"


def _hardware_record_tests(record: ContextRecord, length: int, station: Station) -> _Tests:
    profile, children = station.profile, record.child_count
    in_tree = record.role != Role.SINGLE or record.parent_endpoint != NO_ID
    yield _INVALID, in_tree, "it is a single switch, with only ranks as children"
    yield _INVALID, not 0 < children <= profile.maximum_children, _too_many(record, profile)
    yield _INVALID, length != context_bytes(record), "the length does not follow from the counts"
    reserved = record.reserved1 or record.reserved2 != RESERVED or record.reserved3 != RESERVED
    unassigned = record.accepted_formats > ANY_FORMAT or record.rank_formats > NATIVE_MASK
    yield _INVALID, reserved or unassigned, "a reserved byte or mask bit is set"
    recipients: dict[int, int] = {Collective.REDUCE: 1, Collective.ALLREDUCE: children}
    miscounted = record.result_count != recipients.get(record.collective)
    yield _INVALID, miscounted, "the result count is not the collective's"
    miscounted = not children == record.original_terms <= record.maximum_terms
    yield _INVALID, miscounted, "each child must be one term, within the term bound"
    unusable = not record.rank_formats or record.rank_formats & ~record.accepted_formats
    yield _INVALID, unusable, "the rank mask is empty or outside the accepted mask"
    yield _HARDWARE_BINDING, not _trusted(record, station), "the manager is not the built-in one"
    yield _NO_RESOURCE, not record.element_count, "the vector is empty"
    yield from _limit_tests(_NO_RESOURCE, record, profile)
    yield _NO_RESOURCE, min(station.port_mtus) < record.mtu, _too_long(record)  # as LINK_MTU would
    least_bytes = children * (record.mtu + ETHERNET_HEADER_BYTES)
    yield _NO_RESOURCE, not _window_fits(record, profile, children, least_bytes), _WRONG_WINDOW
    yield from _arithmetic_tests(record, profile)


def _hardware_binding_tests(context: Context, station: Station) -> _Tests:
    nodes = any(child.peer_kind != PeerKind.RANK for child in context.children)
    yield _HARDWARE_BINDING, nodes, "its children can only be ranks"
    yield from _peer_tests(_HARDWARE_BINDING, context, station)


def _limit_tests(status: ControlStatus, record: ContextRecord, profile: Profile) -> _Tests:
    yield status, record.mtu not in profile.mtus, _too_long(record)
    for subject, value, limit in (
        ("elements", record.element_count, profile.maximum_elements),
        ("terms", record.maximum_terms, profile.maximum_terms),
        ("Kulisch bits", record.kulisch_bits, profile.maximum_kulisch_bits),
    ):
        yield status, value > limit, f"it takes at most {limit:,} {subject}, not {value:,}"


def _arithmetic_tests(record: ContextRecord, profile: Profile) -> _Tests:
    terms, bits = record.maximum_terms, record.kulisch_bits
    narrow = record.accumulator == Accumulator.KULISCH_FIXED and bits < minimum_bits(terms)
    yield _UNSUPPORTED, narrow, f"{terms} terms need {minimum_bits(terms)} Kulisch bits, not {bits}"
    policies = record.accumulator, record.partial_policy, record.output_policy
    for format in formats_in(record.rank_formats):
        if (format, *policies) not in profile.tuples:
            yield _UNSUPPORTED, True, f"it does not sum {format.name} under {_names(*policies)}"


def _peer_tests(status: ControlStatus, context: Context, station: Station) -> _Tests:
    record, bindings = context.record, context.bindings
    ranks = [binding for binding in bindings if binding.peer_kind == PeerKind.RANK]
    yield status, len({b.local_endpoint for b in bindings}) < len(bindings), "an endpoint repeats"
    yield status, len({rank.rank_id for rank in ranks}) < len(ranks), "a rank ID repeats"
    ports = [binding.local_port for binding in bindings]
    yield status, max(ports) >= len(station.port_mtus), f"it has no port {max(ports)}"
    yield status, any(station.port_mtus[port] < record.mtu for port in ports), _too_long(record)
    may_share = station.profile.flags & CapabilityFlag.SHARED_PORT
    yield status, len(set(ports)) < len(ports) and not may_share, "bindings share a port"
    taken = any(binding.peer_mac in (station.mac, station.manager_mac) for binding in bindings)
    yield status, taken, "a peer has the node's or the manager's MAC"
    outside = any(rank.formats & ~record.rank_formats for rank in ranks)
    yield status, outside, "a rank's format is outside the rank mask"


def _trusted(record: ContextRecord, station: Station) -> bool:
    return (record.manager_mac, record.manager_port) == (station.manager_mac, station.manager_port)


def _window_fits(record: ContextRecord, profile: Profile, intervals: int, size: int) -> bool:
    """Whether the window is within the node's limits, and at least this large."""
    enough_intervals = intervals <= record.window_intervals <= profile.window_intervals
    return enough_intervals and size <= record.window_bytes <= profile.window_bytes


def _too_long(record: ContextRecord) -> str:
    return f"it does not take an MTU of {record.mtu}"


def _too_many(record: ContextRecord, profile: Profile) -> str:
    return f"it takes at most {profile.maximum_children} children, not {record.child_count}"


def _names(accumulator: int, partial: int, output: int) -> str:
    names = {int(code): code.name for code in Format}
    policy = {int(code): code.name for code in Accumulator}.get(accumulator, accumulator)
    return (
        f"{policy} with partial {names.get(partial, partial)}, output {names.get(output, output)}"
    )
