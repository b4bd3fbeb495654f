"""A rank or a neighbouring switch, as the suite plays it: one binding of one operation."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from prism.capture.conform import oracle
from prism.capture.conform.bench import Bench, check
from prism.wire.codes import (
    ETHERNET_HEADER_BYTES,
    ETHERTYPE,
    FORMAT_MASKS,
    SHORTEST_FRAME,
    VERSION,
    Opcode,
    ProgressStatus,
    StreamFlag,
)
from prism.wire.frames import ProgressFrame, progress_frame, read_progress, read_train, read_values
from prism.wire.layout import GROUP, STREAM, BindingRecord, ContextRecord, StreamHeader
from prism.wire.train import Route

Element = tuple[int, bytes]  # its format, and its bytes on the wire


class Piece(NamedTuple):
    """A DATA or RESULT frame from the switch."""

    first: int
    end: int
    packet_id: int
    groups: list[list[Element]]
    frame: bytes


def group(format: int, values: Sequence[bytes]) -> bytes:
    data = b"".join(values)
    return GROUP.pack(format, 0, len(values)) + data + bytes(-len(data) % 4)


class Peer:
    def __init__(
        self,
        bench: Bench,
        key: bytes,
        record: ContextRecord,
        binding: BindingRecord,
        is_parent: bool,
        format: int,
        values: list[bytes],
    ) -> None:
        self.binding, self.format, self.values = binding, format, values
        self.name = "the parent" if is_parent else f"child {binding.local_endpoint}"
        self.answers = not bench.hardware  # with PROGRESS
        self.progress: list[ProgressFrame] = []
        self.pieces: dict[int, Piece] = {}  # by packet ID
        self.void: StreamHeader | None = None  # ACCUMULATION_INEXACT, if it came
        self.repeats = 0
        self.watermark = 0
        self._bench, self._record, self._is_parent = bench, record, is_parent
        sends, gets = (Opcode.RESULT, Opcode.DATA) if is_parent else (Opcode.DATA, Opcode.RESULT)
        switch, mac = bench.setup.switch_mac, binding.peer_mac
        theirs, ours = binding.local_endpoint, binding.peer_endpoint
        self._out = Route(switch, mac, sends, key, ours, theirs, theirs)
        self._in = Route(mac, switch, gets, key, theirs, ours, ours)
        self._policy = record.partial_policy if is_parent else record.output_policy
        self._ends: dict[int, int] = {}  # of the pieces, by their first element

    def frame(
        self,
        first: int = 0,
        end: int | None = None,
        values: Sequence[bytes] | None = None,
        body: bytes | None = None,
        **changes: Any,
    ) -> bytes:
        """Its values in a range, or others in their place. `changes` are to the header.

        Packet IDs rise with position, and leave gaps for other frames.
        """
        end = len(self.values) if end is None else end
        if body is None:
            body = group(self.format, self.values[first:end] if values is None else values)
        switch, mac, opcode, key, ours, theirs, stream = self._out
        flags = StreamFlag.LAST * (end == len(self.values))
        header = StreamHeader(
            *(switch, mac, ETHERTYPE, VERSION, opcode, key, ours, theirs, packet_id(first)),
            *(first, end - first, 1, flags, len(body), stream, 0),
        )
        return (STREAM.pack(*header._replace(**changes)) + body).ljust(SHORTEST_FRAME, b"\0")

    def void_frame(self, **changes: Any) -> bytes:
        empty: dict[str, Any] = {"element_count": 0, "group_count": 0, "flags": sum(StreamFlag)}
        return self.frame(body=b"", **empty | changes)

    def ranges(self, start: int = 0, step: int | None = None) -> list[tuple[int, int]]:
        """The rest of its vector, cut into frames that are full unless `step` is given."""
        room = self._record.mtu + ETHERNET_HEADER_BYTES - STREAM.size - GROUP.size
        step = step or room // 4 * 4 // len(self.values[0])
        length = len(self.values)
        return [(first, min(first + step, length)) for first in range(start, length, step)]

    @property
    def acknowledged(self) -> int:
        """How much of what it sends the switch has. A RESULT vouches for the DATA that fed it."""
        implied = 0 if self._is_parent else self.watermark
        return max([implied, *(each.header.cumulative_element for each in self.progress)])

    @property
    def has_all(self) -> bool:
        return self.watermark == len(self.values)

    def in_order(self) -> list[Piece]:
        return sorted(self.pieces.values())

    def elements(self) -> list[Element]:
        return [each for piece in self.in_order() for held in piece.groups for each in held]

    def acknowledgment(self, answered: int, status: int = ProgressStatus.ACCEPTED) -> bytes:
        credit = self._record.window_intervals, self._record.window_bytes
        return progress_frame(self._in, answered, self.watermark, credit, status, self.has_all)

    def take_progress(self, frame: bytes) -> None:
        check(not self._bench.hardware, "hardware sends no PROGRESS")
        progress = read_progress(frame, self._record.mtu)
        header, record = progress.header, self._record
        ends = header.destination_endpoint, header.source_endpoint, header.stream_id
        check(ends == self._out[4:], f"PROGRESS to {self.name} has the wrong endpoints or stream")
        complete = header.cumulative_element == record.element_count
        check(header.flags == complete, "the complete flag of PROGRESS contradicts its watermark")
        too_much = header.credit_intervals > record.window_intervals
        too_much |= header.credit_bytes > record.window_bytes
        check(not too_much, "PROGRESS grants more credit than the whole window")
        self.progress.append(progress)

    def take_values(self, frame: bytes) -> None:
        record, kind = self._record, Opcode(self._in.opcode).name
        route, number, cargo = read_train(frame, record.mtu, record.kulisch_bits)
        check(route == self._in, f"{self.name} got the wrong class, endpoints or stream ID")
        check(self._is_parent or self.binding.flags, f"{self.name} got RESULT without its flag")
        header = StreamHeader._make(STREAM.unpack_from(frame))
        if not cargo.count:
            check(not (self.void and self._bench.hardware), "hardware sends each frame once")
            self.void = header
            return
        read_values(cargo, record.kulisch_bits, FORMAT_MASKS[self._policy])  # V20 and V24
        length = record.element_count
        ends_well = cargo.end <= length and cargo.last == (cargo.end == length)
        check(ends_well, f"{kind} ends at {cargo.end} of {length}, with flags {header.flags}")
        status = ProgressStatus.ACCEPTED
        if number in self.pieces:
            check(not self._bench.hardware, "hardware sends each frame once")
            check(self.pieces[number].frame == frame, f"{kind} {number} was resent with changes")
            self.repeats += 1
            status = ProgressStatus.DUPLICATE
        else:
            self._store(Piece(cargo.first, cargo.end, number, self._groups(frame), frame), kind)
        if self.answers:
            self._bench.send(self.acknowledgment(number, status))

    def _store(self, piece: Piece, kind: str) -> None:
        self.pieces[piece.packet_id] = piece
        for early, late in pairwise(self.in_order()):
            check(early.end <= late.first, f"two {kind} frames hold element {late.first}")
            check(early.packet_id < late.packet_id, f"{kind} packet IDs fall with position")
        self._ends[piece.first] = piece.end
        while self.watermark in self._ends:
            self.watermark = self._ends[self.watermark]

    def _groups(self, frame: bytes) -> list[list[Element]]:
        groups, start = [], STREAM.size
        while start < len(frame):
            format, _, count = GROUP.unpack_from(frame, start)
            size, start = oracle.size(format, self._record.kulisch_bits), start + GROUP.size
            places = range(start, start + count * size, size)
            groups.append([(format, frame[at : at + size]) for at in places])
            start += count * size + 3 & ~3
        return groups


def packet_id(first: int) -> int:
    return 10 * (first + 1)
