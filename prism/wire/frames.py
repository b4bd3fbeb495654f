"""The strict codec. Every reader returns a whole valid frame or raises `FrameError`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from struct import Struct
from typing import Any, NamedTuple

import numpy as np

from prism.errors import FrameError
from prism.exact.compact import interleave
from prism.exact.formats import DTYPES, KULISCH_BITS, Array, Format, value_bytes
from prism.exact.kulisch import Kulisch, Values
from prism.wire import codes
from prism.wire.codes import (
    CONTROL_ENDPOINT,
    ETHERNET_HEADER_BYTES,
    ETHERTYPE,
    FORMAT_MASKS,
    SHORTEST_FRAME,
    VERSION,
    Command,
    Opcode,
)
from prism.wire.context import Context, read_context, read_page
from prism.wire.layout import (
    CONTEXT,
    CONTROL,
    GROUP,
    HOLE,
    PREFIX,
    PROGRESS,
    STREAM,
    STREAM_DTYPE,
    CapabilityRecord,
    ControlHeader,
    ProgressHeader,
    StreamHeader,
)
from prism.wire.train import MIXED, Cargo, Parcel, Route, Train

STREAM_OFFSETS = {name: field[1] for name, field in dict(STREAM_DTYPE.fields or ()).items()}
LARGEST_MTU = codes.MTUS[-1]
_OPCODES, _COMMANDS = frozenset(Opcode), frozenset(Command)
_CONCRETE = frozenset(Format) - {Format.AUTO}
_ALL_FLAGS = sum(codes.StreamFlag)
_ENDPOINT_OFFSET = STREAM_OFFSETS["destination_endpoint"]


class ControlFrame(NamedTuple):
    header: ControlHeader
    body: bytes

    def context(self) -> Context:
        return read_context(self.body)

    def capabilities(self) -> list[CapabilityRecord]:
        return read_page(self.body)


class ProgressFrame(NamedTuple):
    header: ProgressHeader
    holes: Sequence[tuple[int, int]]


def decode(
    frame: bytes, mtu: int = LARGEST_MTU, kulisch_bits: int = 279
) -> ControlFrame | ProgressFrame | Train:
    """One frame of any class, held to every rule that needs no installed context."""
    if mtu not in codes.MTUS:
        raise FrameError("V3", f"an MTU of {mtu} is outside 576 to 9216")
    if kulisch_bits not in KULISCH_BITS:
        raise FrameError("V20", f"a Kulisch width of {kulisch_bits} is outside 8 to 4096")
    opcode, _ = read_prefix(frame)
    if opcode == Opcode.PROGRESS:
        return read_progress(frame, mtu)
    if opcode != Opcode.CONTROL:
        train = read_train(frame, mtu, kulisch_bits)
        read_values(train.cargo, kulisch_bits)
        return train
    control = read_control(frame, mtu)
    if control.header.control_command == Command.STAGE:
        control.context()
    elif control.header.control_command == Command.CAPS_RESPONSE:
        control.capabilities()
    return control


def read_prefix(frame: bytes) -> tuple[int, bytes]:
    """The class and the key. The readers below are for frames that have passed this."""
    if len(frame) < SHORTEST_FRAME:
        raise FrameError("V2", f"the frame has {len(frame)} bytes, fewer than {SHORTEST_FRAME}")
    _, _, ethertype, version, opcode, key = PREFIX.unpack_from(frame)
    if ethertype != ETHERTYPE:
        raise FrameError("V1", f"the EtherType is {ethertype:#06x}")
    if version != VERSION:
        raise FrameError("V1", f"the version is {version:#04x}")
    if opcode not in _OPCODES:
        raise FrameError("V1", f"class {opcode} is not assigned")
    return opcode, key


def _check_length(frame: bytes, end: int, mtu: int) -> None:
    if len(frame) != end:
        if end > SHORTEST_FRAME or len(frame) != SHORTEST_FRAME:
            raise FrameError("V2", f"the frame has {len(frame)} bytes, but its body ends at {end}")
        if any(frame[end:]):
            raise FrameError("V2", "the padding is not zero")
    check_mtu(end, mtu)


def check_mtu(frame_bytes: int, mtu: int) -> None:
    if frame_bytes - ETHERNET_HEADER_BYTES > mtu:
        raise FrameError("V3", f"a frame of {frame_bytes} bytes exceeds an MTU of {mtu}")


def _unpack(record: Any, layout: Struct, frame: bytes) -> Any:
    return tuple.__new__(record, layout.unpack_from(frame))


def read_control(frame: bytes, mtu: int) -> ControlFrame:
    """The body is left to `ControlFrame`'s methods, since hardware answers a bad one."""
    header: ControlHeader = _unpack(ControlHeader, CONTROL, frame)
    command, length = header.control_command, header.body_bytes
    _check_length(frame, CONTROL.size + length, mtu)
    if command not in _COMMANDS:
        raise FrameError("V5", f"command {command} is not assigned")
    index, count = header.fragment_index, header.fragment_count
    if index >= count or (count > 1 and command != Command.CAPS_RESPONSE):
        raise FrameError("V6", f"{Command(command).name} is fragment {index} of {count}")
    if (
        length < CONTEXT.size
        if command == Command.STAGE
        else (length and command != Command.CAPS_RESPONSE)
    ):
        raise FrameError("V7", f"{Command(command).name} has a body of {length} bytes")
    return ControlFrame(header, frame[CONTROL.size : CONTROL.size + length])


def control_frame(
    destination: bytes,
    source: bytes,
    key: bytes,
    transaction_id: int,
    command: int,
    *,
    status: int = 0,
    body: bytes = b"",
    fragment: tuple[int, int] = (0, 1),
) -> bytes:
    header = CONTROL.pack(
        *(destination, source, ETHERTYPE, VERSION, Opcode.CONTROL, key, transaction_id),
        *(CONTROL_ENDPOINT, CONTROL_ENDPOINT, command, status, len(body), *fragment),
    )
    return (header + body).ljust(SHORTEST_FRAME, b"\0")


def read_progress(frame: bytes, mtu: int) -> ProgressFrame:
    header: ProgressHeader = _unpack(ProgressHeader, PROGRESS, frame)
    _check_length(frame, PROGRESS.size + HOLE.size * header.hole_count, mtu)
    if header.reserved or header.flags > codes.ProgressFlag.COMPLETE:
        raise FrameError("V4", "PROGRESS has a reserved byte or an unassigned flag set")
    if header.status > codes.ProgressStatus.REJECTED:
        raise FrameError("V26", f"status {header.status} is not assigned")
    if not header.hole_count:
        return ProgressFrame(header, ())
    holes = list(HOLE.iter_unpack(frame[PROGRESS.size :]))
    if len(holes) > codes.MOST_HOLES:
        raise FrameError("V26", f"there are {len(holes)} holes, more than {codes.MOST_HOLES}")
    if any(first >= end for first, end in holes) or any(a > b for a, b in pairwise(holes)):
        raise FrameError("V26", "a hole is empty or reversed, or the holes are not sorted")
    return ProgressFrame(header, holes)


def progress_frame(
    answered: Route,
    packet_id: int,
    watermark: int,
    credit: tuple[int, int],
    status: int,
    complete: bool,
    holes: Sequence[tuple[int, int]] = (),
) -> bytes:
    """PROGRESS about a stream. `credit` is the free intervals and bytes."""
    receiver_mac, sender_mac, _, key, sender, receiver, stream = answered
    header = PROGRESS.pack(
        *(sender_mac, receiver_mac, ETHERTYPE, VERSION, Opcode.PROGRESS, key, receiver, sender),
        *(stream, packet_id, watermark, *credit, status, complete, len(holes), 0),
    )
    return header + b"".join([HOLE.pack(*hole) for hole in holes]) if holes else header


def destination_endpoint(parcel: Parcel) -> int:
    """That of DATA or RESULT, before the frame is checked."""
    if isinstance(parcel, Train):
        return parcel.route.destination_endpoint
    return int.from_bytes(parcel[_ENDPOINT_OFFSET : _ENDPOINT_OFFSET + 2])


def read_stream_header(frame: bytes) -> tuple[Route, StreamHeader]:
    """The header of DATA or RESULT, held to the rules that do not look at the body."""
    header: StreamHeader = _unpack(StreamHeader, STREAM, frame)
    destination, source, _, _, opcode, key, sender, receiver = header[:8]
    first, count, groups, flags, body_bytes, stream, reserved = header[9:]
    if reserved or flags > _ALL_FLAGS:
        raise FrameError("V4", "the frame has a reserved byte or an unassigned flag set")
    if flags & codes.StreamFlag.ACCUMULATION_INEXACT:
        if flags != _ALL_FLAGS or count or groups or body_bytes:
            raise FrameError("V16", "ACCUMULATION_INEXACT must have LAST and no body")
    elif not count or not groups:
        raise FrameError("V16", f"the frame has {count} elements in {groups} groups")
    if first + count > 2**32:
        raise FrameError("V17", f"the elements end at {first + count}")
    return Route(destination, source, opcode, key, sender, receiver, stream), header


def read_train(frame: bytes, mtu: int, kulisch_bits: int) -> Train:
    """DATA or RESULT, as a train of one frame. `read_values` checks the values themselves."""
    route, header = read_stream_header(frame)
    _check_length(frame, STREAM.size + header.body_bytes, mtu)
    count, groups = header.element_count, header.group_count
    body = np.frombuffer(frame, np.uint8, header.body_bytes, STREAM.size)
    found = list(walk_groups(body, groups, kulisch_bits))
    if sum([group[1] for group in found]) != count:
        raise FrameError("V19", f"the groups do not add up to {count} elements")
    format, payload = (found[0][0], found[0][2]) if groups == 1 else (MIXED, body)
    last = bool(header.flags & codes.StreamFlag.LAST)
    cargo = Cargo(header.first_element, count, count or 1, last, format, payload, groups)
    return Train(route, header.packet_id, cargo)


def join_train(head: bytes, count: int, last: bool, payload: Array, folded_bits: int = 0) -> Train:
    """A train from its first frame up to the values, and the values of all its frames."""
    opcode, _ = read_prefix(head)
    route, header = read_stream_header(head)
    format, reserved, per_frame = GROUP.unpack_from(head, STREAM.size)
    cargo = Cargo(header.first_element, count, per_frame, last, format, payload, 1, folded_bits)
    is_stream = opcode in (Opcode.DATA, Opcode.RESULT) and format in _CONCRETE
    if folded_bits:
        is_stream &= format == Format.KULISCH and len(payload) % (8 * count) == 0 < len(payload)
    fits = is_stream and GROUP.size + (cargo.value_bytes * per_frame + 3 & ~3) == header.body_bytes
    one_group = header.group_count == 1 and per_frame == header.element_count and not reserved
    in_range = header.first_element + count <= 2**32 and len(payload) % count == 0
    if not (fits and one_group and in_range):
        raise FrameError("V18", "the frames do not hold one well-formed group each")
    return Train(route, header.packet_id, cargo)


def walk_groups(body: Array, groups: int, kulisch_bits: int) -> Iterator[tuple[int, int, Array]]:
    """The format, element count and value bytes of each group in a frame's body."""
    offset, data = 0, body.data
    for number in range(groups):
        start = offset + GROUP.size
        if start > len(body):
            raise FrameError("V19", f"the body ends after {number} of {groups} groups")
        format, reserved, count = GROUP.unpack_from(data, offset)
        if reserved:
            raise FrameError("V4", f"the reserved byte of group {number} is not zero")
        if format not in _CONCRETE or not count:
            raise FrameError("V18", f"group {number} has {count} values of format {format:#04x}")
        end = start + count * value_bytes(format, kulisch_bits)
        offset = end + 3 & ~3
        if offset > len(body):
            raise FrameError("V18", f"group {number} runs past the end of the body")
        if offset != end and any(data[end:offset]):
            raise FrameError("V18", f"the padding of group {number} is not zero")
        yield format, count, body[start:end]
    if offset != len(body):
        raise FrameError("V19", f"{len(body) - offset} bytes of the body belong to no group")


def read_values(cargo: Cargo, kulisch_bits: int, accepted: int = codes.ANY_FORMAT) -> Values:
    """The numbers in some cargo, whose formats must be in the `accepted` mask."""
    if 0 < cargo.folded_bits == kulisch_bits and FORMAT_MASKS[cargo.format] & accepted:
        return cargo.addends()  # which are valid elements, or they would not have been folded
    if cargo.known and cargo.known[0] == kulisch_bits and not cargo.known[1] & ~accepted:
        return cargo.known[2]
    if cargo.format != MIXED:
        payload = cargo.wire_payload()
        return _group_values(cargo.format, cargo.count, payload, kulisch_bits, accepted)
    # Groups can be as short as one value, so each format's are converted together.
    by_format: dict[int, list[Array]] = {}
    formats, counts = [], []
    for format, count, payload in walk_groups(cargo.payload, cargo.groups, kulisch_bits):
        by_format.setdefault(format, []).append(payload)
        formats.append(format)
        counts.append(count)
    if not by_format:
        return np.empty(0, np.float32)
    pieces = {}
    for format in sorted(by_format):
        payload = np.concatenate(by_format[format])
        count = len(payload) // value_bytes(format, kulisch_bits)
        pieces[format] = _group_values(format, count, payload, kulisch_bits, accepted)
    return interleave(pieces, np.repeat(formats, counts))


def _group_values(format: int, count: int, payload: Array, bits: int, accepted: int) -> Values:
    if not FORMAT_MASKS[format] & accepted:
        raise FrameError("V24", f"the binding does not accept {Format(format).name}")
    if len(payload) != count * value_bytes(format, bits):
        raise FrameError("V18", f"{len(payload)} bytes are not {count} values")
    if format == Format.KULISCH:
        return Kulisch.from_elements(payload.reshape(count, -1), bits)
    return payload.view(DTYPES[format])
