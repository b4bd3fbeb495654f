"""One key on the switch under test: its context, its peers, and the sums that must come out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from prism.capture.conform import oracle
from prism.capture.conform.bench import Bench, CaseFailedError, check, need
from prism.capture.conform.oracle import Number
from prism.capture.conform.peer import Peer
from prism.exact.formats import Accumulator, Format
from prism.wire.codes import (
    ETHERNET_HEADER_BYTES,
    FORMAT_MASKS,
    MTU_MASKS,
    NO_ID,
    CapabilityFlag,
    Collective,
    Command,
    ControlStatus,
    Opcode,
    PeerKind,
    ProgressStatus,
    Role,
)
from prism.wire.context import RESERVED, Context
from prism.wire.layout import CONTEXT, BindingRecord, ContextRecord

type Term = float | Fraction | bytes  # bytes go on the wire as they are
NODE_TERMS = 2  # below each child that is a switch
_FIRST_MAC = 0x02_00_00_00_00_0A
_USUAL_WINDOW = 8  # frames for each stream
_PAUSE = 0.01  # before a refused frame is offered again


@dataclass(frozen=True)
class Shape:
    """A child with the KULISCH format is a switch, and the others are ranks."""

    formats: Sequence[int] = (Format.FP32, Format.FP32)
    output: int = Format.FP32
    accumulator: int = Accumulator.KULISCH_FIXED
    partial: int = Format.AUTO
    root: int | None = None  # the child that gets a REDUCE; out of range for none of them
    has_parent: bool = False
    mtu: int | None = None
    kulisch_bits: int | None = None
    window: int = _USUAL_WINDOW


USUAL = Shape()


def counting(length: int, children: int = 2) -> list[list[Term]]:
    """Lanes of small integers, which fit every format and show any slip in position."""
    return [[(3 * at + 7 * child) % 13 + 1 for child in range(children)] for at in range(length)]


class Operation:
    """`lanes` holds each element's terms, one for each child."""

    def __init__(
        self, bench: Bench, lanes: Sequence[Sequence[Term]] | int = 4, shape: Shape = USUAL
    ) -> None:
        lanes = counting(lanes, len(shape.formats)) if isinstance(lanes, int) else lanes
        self.bench, self.shape, self.key = bench, shape, bench.new_key()
        self.record = self._record(len(lanes))
        self.children = []
        for index, format in enumerate(shape.formats):
            values = [self._wire(lane[index], format) for lane in lanes]
            self.children.append(self._peer(self._child_binding(index), False, format, values))
        self.terms = [
            [oracle.decode(child.values[at], child.format) for child in self.children]
            for at in range(len(lanes))
        ]
        self.parent: Peer | None = None
        if shape.has_parent:
            # What the parent sends down is unlike the sum, since it must pass unchanged.
            format = Format.FP16 if shape.output == Format.AUTO else shape.output
            values = [self._wire(-1 - at % 100, format) for at in range(len(lanes))]
            self.parent = self._peer(self._parent_binding(), True, format, values)
        self.peers = [self.parent, *self.children] if self.parent else self.children
        self.recipients = [child for child in self.children if child.binding.flags]
        bench.listeners[self.key] = self

    def _record(self, length: int) -> ContextRecord:
        """Skips the case if the switch does not claim to run it."""
        shape, setup = self.shape, self.bench.setup
        ranks = {format for format in shape.formats if format != Format.KULISCH} or {Format.FP32}
        policies = shape.accumulator, shape.partial, shape.output
        for format in ranks:
            need((format, *policies) in setup.catalog, "a tuple that the switch does not list")
        self.limits = limits = setup.catalog[min(ranks), *policies]
        children, nodes = len(shape.formats), shape.formats.count(Format.KULISCH)
        terms = children + nodes * (NODE_TERMS - 1)
        bound = terms + shape.has_parent
        bits = shape.kulisch_bits or 278 + (bound - 1).bit_length()
        self.mtus = [mtu for mtu, bit in MTU_MASKS.items() if limits.mtus & bit]
        mtu = shape.mtu or (1500 if 1500 in self.mtus and setup.target.mtu >= 1500 else 576)
        streams, frame_bytes = children + shape.has_parent, mtu + ETHERNET_HEADER_BYTES
        room = min(limits.window_intervals, limits.window_bytes // frame_bytes)
        self.window = min(shape.window, room // streams)
        need(children <= limits.maximum_children, f"{children} children")
        need(streams <= limits.maximum_bindings, f"{streams} bindings")
        need(streams == 1 or limits.flags & CapabilityFlag.SHARED_PORT, "bindings on one port")
        is_single = not (nodes or shape.has_parent)
        need(is_single or limits.flags & CapabilityFlag.TREE_ROLES, "tree roles")
        need(bound <= limits.maximum_terms, f"{bound} terms")
        need(length <= limits.maximum_elements, f"{length:,} elements")
        need(bits <= limits.maximum_kulisch_bits, f"a width of {bits} bits")
        need(mtu in self.mtus and mtu <= setup.target.mtu and self.window, f"MTU {mtu}")
        roles = (Role.LEAF, Role.INTERNAL) if shape.has_parent else (Role.SINGLE, Role.ROOT)
        rank_mask = sum(FORMAT_MASKS[format] for format in ranks)
        return ContextRecord._make(CONTEXT.unpack(bytes(CONTEXT.size)))._replace(
            role=roles[bool(nodes)],
            original_terms=terms,
            window_intervals=self.window * streams,
            window_bytes=self.window * streams * frame_bytes,
            element_count=length,
            kulisch_bits=bits,
            mtu=mtu,
            accumulator=shape.accumulator,
            partial_policy=shape.partial,
            output_policy=shape.output,
            accepted_formats=rank_mask | FORMAT_MASKS[shape.partial] * (not is_single),
            collective=Collective.ALLREDUCE if shape.root is None else Collective.REDUCE,
            manager_mac=setup.manager_mac,
            maximum_terms=bound,
            rank_formats=rank_mask,
        )

    def _mac(self, index: int) -> bytes:
        taken = self.bench.setup.switch_mac, self.bench.setup.manager_mac
        macs = ((_FIRST_MAC + step).to_bytes(6) for step in range(index + 3))
        return [mac for mac in macs if mac not in taken][index]

    def _child_binding(self, index: int) -> BindingRecord:
        format, gets_result = self.shape.formats[index], self.shape.root in (None, index)
        is_node = format == Format.KULISCH
        return BindingRecord(
            local_endpoint=10 + index,
            peer_endpoint=1,
            local_port=0,
            peer_kind=PeerKind.PRISM if is_node else PeerKind.RANK,
            flags=gets_result,
            peer_mac=self._mac(index),
            rank_id=NO_ID if is_node else index,
            original_terms=NODE_TERMS if is_node else 1,
            formats=FORMAT_MASKS[self.shape.partial if is_node else format],
            reserved=RESERVED,
        )

    def _parent_binding(self) -> BindingRecord:
        flagged = any(child.binding.flags for child in self.children)
        rest = self._mac(len(self.children)), NO_ID, 0, FORMAT_MASKS[self.shape.output], RESERVED
        return BindingRecord(2, 77, 0, PeerKind.PRISM, flagged, *rest)

    def _peer(self, binding: BindingRecord, up: bool, format: int, values: list[bytes]) -> Peer:
        return Peer(self.bench, self.key, self.record, binding, up, format, values)

    def _wire(self, term: Term, format: int) -> bytes:
        if isinstance(term, bytes):
            return term
        data = oracle.encode(oracle.number(term), format, self.record.kulisch_bits)
        assert data is not None
        return data

    def wrong_values(self, peer: Peer, count: int) -> list[bytes]:
        """Values that spoil the sum if the switch takes them."""
        return [self._wire(99, peer.format)] * count

    def context(self) -> Context:
        parent = self.parent.binding if self.parent else None
        return Context(self.record, parent, tuple(child.binding for child in self.children))

    def request(self, command: Command, key: bytes | None = None, **changes: Any) -> bytes:
        body = self.context().encode() if command == Command.STAGE else b""
        return self.bench.control(key or self.key, command, body, **changes)

    def do(self, *commands: Command) -> Operation:
        for command in commands:
            self.bench.expect(self.request(command), ControlStatus.OK)
        return self

    def start(self) -> Operation:
        return self.do(Command.STAGE, Command.COMMIT)

    def run(self) -> Operation:
        self.start().finish()
        return self

    def take(self, opcode: int, frame: bytes) -> None:
        peer = next((peer for peer in self.peers if peer.binding.peer_mac == frame[:6]), None)
        if peer is None:
            raise CaseFailedError(f"{Opcode(opcode).name} went to {frame[:6].hex(':')}, no peer")
        (peer.take_progress if opcode == Opcode.PROGRESS else peer.take_values)(frame)

    def deliver(self, peers: Iterable[Peer], step: int | None = None) -> None:
        """Sends whole vectors within the window. Frames that the switch has already do no harm."""
        waiting = {peer: peer.ranges(peer.acknowledged, step) for peer in peers}
        if self.bench.hardware:
            for peer, ranges in waiting.items():
                self.bench.send(*(peer.frame(*each) for each in ranges))
            return
        stalled = 0.0
        while waiting := {peer: ranges for peer, ranges in waiting.items() if ranges}:
            before = sum(map(len, waiting.values()))
            self._wave({peer: ranges[: self.window] for peer, ranges in waiting.items()})
            for peer, ranges in waiting.items():
                acknowledged = peer.acknowledged
                ranges[:] = [each for each in ranges if each[1] > acknowledged]
            if sum(map(len, waiting.values())) == before:
                stalled += _PAUSE
                check(stalled < self.bench.setup.timeout, "the switch gives no more credit")
                self.bench.listen(lambda: False, _PAUSE)

    def _wave(self, waves: dict[Peer, list[tuple[int, int]]]) -> None:
        heard = {peer: len(peer.progress) for peer in waves}
        self.bench.send(*(peer.frame(*each) for peer, wave in waves.items() for each in wave))

        def answered(peer: Peer) -> bool:
            statuses = [each.header.status for each in peer.progress[heard[peer] :]]
            return peer.acknowledged >= waves[peer][-1][1] or ProgressStatus.RETRY in statuses

        self.bench.wait(lambda: all(map(answered, waves)), "PROGRESS for frames in the window")

    def offer(self, peer: Peer, frame: bytes, *allowed: ProgressStatus | None) -> int | None:
        """Sends a frame, and gives the status of its PROGRESS. None stands for silence."""
        number, heard = int.from_bytes(frame[38:42]), len(peer.progress)

        def statuses() -> list[int]:
            headers = [each.header for each in peer.progress[heard:]]
            return [header.status for header in headers if header.packet_id == number]

        self.bench.send(frame)
        if self.bench.hardware or None in allowed:
            self.bench.settle()
        else:
            # A late answer to an earlier copy says ACCEPTED, so that alone decides nothing.
            self.bench.listen(
                lambda: any(status or status in allowed for status in statuses()),
                self.bench.setup.timeout,
            )
        seen = statuses()[-1] if statuses() else None
        names = [
            "no PROGRESS" if each is None else ProgressStatus(each).name
            for each in (seen, *allowed)
        ]
        complaint = f"packet {number} got {names[0]}, not {' or '.join(names[1:])}"
        check(self.bench.hardware or seen in allowed, complaint)
        return seen

    def feed(self, peer: Peer, *ranges: tuple[int, int]) -> None:
        """Sends frames one at a time, each of which must be taken."""
        for first, end in ranges:
            frame = peer.frame(first, end)
            self.offer(peer, frame, ProgressStatus.ACCEPTED)

    def expect_no_output(self, why: str) -> None:
        self.bench.settle()
        for peer in self.peers:
            check(not (peer.pieces or peer.void), f"{peer.name} got values {why}")

    def finish(self, step: int | None = None) -> None:
        """Sends whatever the switch lacks, checks the sums, and releases the key."""
        self.deliver(self.children, step)
        self.conclude()

    def conclude(self) -> None:
        self.check_output()
        self.do(Command.RELEASE)

    def check_output(self) -> None:
        arrival = self.shape.accumulator == Accumulator.FP32_ARRIVAL
        sums = [oracle.arrival_sums(lane) if arrival else {oracle.add(lane)} for lane in self.terms]
        policy = self.shape.output
        if parent := self.parent:
            self._compare(parent, sums, self.shape.partial)
            if parent.binding.flags:
                self.deliver([parent])
            sums = [{oracle.decode(value, parent.format)} for value in parent.values]
        for peer in self.recipients:
            self._compare(peer, sums, policy)

    def _compare(self, peer: Peer, sums: list[set[Number]], policy: int) -> None:
        self.bench.wait(lambda: peer.has_all or peer.void, f"whole sum for {peer.name}")
        check(not peer.void, f"{peer.name} got ACCUMULATION_INEXACT")
        bits = self.record.kulisch_bits
        for at, ((format, data), allowed) in enumerate(zip(peer.elements(), sums, strict=True)):
            fitting = [s for s in allowed if policy != Format.AUTO or oracle.holds(format, s)]
            expected = [oracle.encode(each, format, bits) for each in fitting]
            if data in expected:
                continue
            right = [each and oracle.decode(each, format) for each in expected] or list(allowed)
            seen = oracle.show(oracle.decode(data, format))
            pattern = "" if format == Format.KULISCH else f" (0x{data[::-1].hex()})"
            raise CaseFailedError(
                f"element {at} for {peer.name} is {Format(format).name} {seen}{pattern}, not "
                f"{' or '.join(sorted(oracle.show(each) for each in right if each))}; "
                f"its terms are {', '.join(map(oracle.show, self.terms[at]))}"
            )
