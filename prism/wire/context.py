"""The bodies of CONTROL frames: the context record and capability pages (rules V9 to V15)."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prism.errors import FrameError
from prism.exact.formats import DTYPES, Accumulator, Format
from prism.wire import codes
from prism.wire.codes import ANY_FORMAT, NATIVE_MASK, NO_ID, BindingFlag, PeerKind
from prism.wire.layout import (
    BINDING,
    CAPABILITY,
    CONTEXT,
    CONTROL,
    PAGE,
    BindingRecord,
    CapabilityRecord,
    ContextRecord,
)

RESERVED = bytes(3)
_ENDPOINT_BYTES = 2
_POLICIES, _ACCUMULATORS = frozenset(Format), frozenset(Accumulator)
_ROLES, _COLLECTIVES = frozenset(codes.Role), frozenset(codes.Collective)
_PEER_KINDS = frozenset(PeerKind)


@dataclass(frozen=True, slots=True)
class Context:
    """One node's part in an operation. The endpoint lists follow from the bindings."""

    record: ContextRecord
    parent: BindingRecord | None
    children: tuple[BindingRecord, ...]

    @property
    def bindings(self) -> tuple[BindingRecord, ...]:
        return (self.parent, *self.children) if self.parent else self.children

    @property
    def recipients(self) -> list[BindingRecord]:
        """The children that get RESULT."""
        return [child for child in self.children if child.flags]

    @property
    def receive_streams(self) -> int:
        return len(self.children) + bool(self.parent and self.parent.flags)

    @property
    def window_frames(self) -> int:
        """Each incoming stream's share of the window, in full frames."""
        record = self.record
        frames = record.window_bytes // (record.mtu + codes.ETHERNET_HEADER_BYTES)
        return min(record.window_intervals, frames) // self.receive_streams

    def encode(self) -> bytes:
        """The STAGE body. The record's counts and parent endpoint are taken from the bindings."""
        listed = [binding.local_endpoint for binding in (*self.children, *self.recipients)]
        record = self.record._replace(
            child_count=len(self.children),
            result_count=len(listed) - len(self.children),
            parent_endpoint=self.parent.local_endpoint if self.parent else NO_ID,
        )
        bindings = b"".join(BINDING.pack(*binding) for binding in self.bindings)
        return CONTEXT.pack(*record) + struct.pack(f">{len(listed)}H", *listed) + bindings


def most_children(mtu: int, has_parent: bool) -> int:
    """How many ALLREDUCE children fit one STAGE, which cannot be fragmented."""
    room = body_room(mtu) - CONTEXT.size - has_parent * BINDING.size
    return min(255, room // (BINDING.size + 2 * _ENDPOINT_BYTES))


def body_room(mtu: int) -> int:
    return mtu + codes.ETHERNET_HEADER_BYTES - CONTROL.size


def context_bytes(record: ContextRecord) -> int:
    """The body length that a record's counts call for."""
    bindings = record.child_count + (record.parent_endpoint != NO_ID)
    listed = record.child_count + record.result_count
    return CONTEXT.size + _ENDPOINT_BYTES * listed + BINDING.size * bindings


def read_context(body: bytes) -> Context:
    record = ContextRecord._make(CONTEXT.unpack_from(body))
    has_parent = record.parent_endpoint != NO_ID
    listed_count = record.child_count + record.result_count
    start = CONTEXT.size + _ENDPOINT_BYTES * listed_count
    length = context_bytes(record)
    if not record.child_count:
        raise FrameError("V9", "the context has no children")
    if len(body) != length:
        raise FrameError("V9", f"the context has {len(body)} bytes, but its counts need {length}")
    _check_record(record)
    bindings = tuple(map(BindingRecord._make, BINDING.iter_unpack(body[start:])))
    for binding in bindings:
        _check_binding(binding)
    context = Context(record, bindings[0] if has_parent else None, bindings[has_parent:])
    listed = struct.unpack_from(f">{listed_count}H", body, CONTEXT.size)
    children, results = listed[: record.child_count], listed[record.child_count :]
    if len(set(children)) != len(children):
        raise FrameError("V11", "a child endpoint repeats")
    expected = (record.parent_endpoint,) * has_parent + children
    if tuple(binding.local_endpoint for binding in bindings) != expected:
        raise FrameError("V11", "the bindings are not the parent's and then the children's")
    if tuple(binding.local_endpoint for binding in context.recipients) != results:
        raise FrameError("V11", "the result list is not the children with the result flag")
    return context


def _check_record(record: ContextRecord) -> None:
    if record.reserved1 or record.reserved2 != RESERVED or record.reserved3 != RESERVED:
        raise FrameError("V4", "a reserved byte of the context is not zero")
    if (record.accepted_formats | record.rank_formats) & ~ANY_FORMAT:
        raise FrameError("V4", "a format mask of the context has an unassigned bit")
    _check_policies("V10", record)
    if record.role not in _ROLES or record.collective not in _COLLECTIVES:
        raise FrameError("V10", f"role {record.role} or collective {record.collective} is unknown")
    if not record.maximum_terms:
        raise FrameError("V10", "the term bound is 0")
    if not record.accepted_formats or not 0 < record.rank_formats <= NATIVE_MASK:
        raise FrameError("V10", "a format mask is empty, or the rank mask is not native")


def _check_policies(rule: str, record: ContextRecord | CapabilityRecord) -> None:
    if record.accumulator not in _ACCUMULATORS:
        raise FrameError(rule, f"accumulator {record.accumulator:#04x} is not assigned")
    for policy in (record.partial_policy, record.output_policy):
        if policy not in _POLICIES:
            raise FrameError(rule, f"policy {policy:#04x} is not assigned")


def _check_binding(binding: BindingRecord) -> None:
    subject = f"binding {binding.local_endpoint}"
    unassigned = binding.flags & ~BindingFlag.RESULT or binding.formats & ~ANY_FORMAT
    if binding.reserved != RESERVED or unassigned:
        raise FrameError("V4", f"{subject} has a reserved byte or an unassigned bit set")
    if binding.peer_kind not in _PEER_KINDS:
        raise FrameError("V10", f"{subject} has peer kind {binding.peer_kind}")
    if NO_ID in (binding.local_endpoint, binding.peer_endpoint) or not binding.formats:
        raise FrameError("V12", f"{subject} has endpoint 0xffff or accepts no format")
    is_rank = binding.peer_kind == PeerKind.RANK
    if is_rank == (binding.rank_id == NO_ID):
        raise FrameError("V13", f"{subject} must have a rank ID exactly if its peer is a rank")
    one_native = binding.formats.bit_count() == 1 and binding.formats <= NATIVE_MASK
    if is_rank and (binding.original_terms != 1 or not one_native):
        raise FrameError("V13", f"{subject} is a rank, so needs one term and one native format")


def encode_pages(records: Sequence[CapabilityRecord], mtu: int) -> list[bytes]:
    """The bodies of the CAPS_RESPONSE frames that list these records."""
    step = (body_room(mtu) - PAGE.size) // CAPABILITY.size
    pages = [records[start : start + step] for start in range(0, len(records), step)]
    return [PAGE.pack(len(p), 0) + b"".join(CAPABILITY.pack(*r) for r in p) for p in pages]


def read_page(body: bytes) -> list[CapabilityRecord]:
    count, reserved = PAGE.unpack_from(body) if len(body) >= PAGE.size else (0, 0)
    if not count or len(body) != PAGE.size + CAPABILITY.size * count:
        raise FrameError("V14", f"a page of {len(body)} bytes declares {count} records")
    records = list(map(CapabilityRecord._make, CAPABILITY.iter_unpack(body[PAGE.size :])))
    for record in records:
        if reserved or record.mtus > sum(codes.MtuBit) or record.flags > sum(codes.CapabilityFlag):
            raise FrameError("V4", "the page has a reserved byte or an unassigned bit set")
        _check_policies("V15", record)
        if record.rank_format not in DTYPES:
            raise FrameError("V15", f"rank format {record.rank_format:#04x} is not native")
        if not all(record[:-1]):
            raise FrameError("V15", f"{record._fields[record.index(0)]} is 0")
        if record.replay_depth > record.window_intervals:
            raise FrameError("V15", "the replay depth exceeds the window intervals")
    check_catalog(records)
    return records


def tuple_of(record: CapabilityRecord) -> tuple[int, int, int, int]:
    return record.rank_format, record.accumulator, record.partial_policy, record.output_policy


def check_catalog(records: Iterable[CapabilityRecord]) -> None:
    """Rule V14 for the records of one page, or of all the pages of a response."""
    records = list(records)
    if len(set(map(tuple_of, records))) != len(records):
        raise FrameError("V14", "a capability tuple is listed twice")
    node_wide = {
        (r.window_intervals, r.window_bytes, r.maximum_children, r.maximum_bindings, r.flags)
        for r in records
    }
    if len(node_wide) > 1:
        raise FrameError("V14", "the records disagree on the node-wide limits")
