"""Frames as lines, as detailed listings and as plain data. Field names are the Scapy layers'."""

from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from prism.capture.names import (
    KeyPattern,
    bits_texts,
    groups_of,
    key_matches,
    key_text,
    mac_text,
    number_texts,
)
from prism.capture.operations import context_in, is_foreign
from prism.capture.reader import Capture, Frame
from prism.capture.runs import Assumptions, likely_width
from prism.errors import FrameError
from prism.exact.formats import KULISCH_BITS, Accumulator, Array, Format, minimum_bits
from prism.wire import codes
from prism.wire.batch import find_trains
from prism.wire.codes import MTUS, Command, Opcode
from prism.wire.frames import (
    LARGEST_MTU,
    ControlFrame,
    ProgressFrame,
    check_mtu,
    decode,
    read_stream_header,
    read_values,
)
from prism.wire.layout import KEY, PREFIX, Key
from prism.wire.train import Train

_MOST_CONTEXTS = 1 << 16
_VALUES_IN_A_LINE = 4
_STREAMS = (Opcode.DATA, Opcode.RESULT)
_CODES: dict[str, type[IntEnum]] = {
    "opcode": Opcode,
    "control_command": Command,
    "control_status": codes.ControlStatus,
    "status": codes.ProgressStatus,
    "role": codes.Role,
    "accumulator": Accumulator,
    "collective": codes.Collective,
    "peer_kind": codes.PeerKind,
    **dict.fromkeys(("partial_policy", "output_policy", "rank_format", "format"), Format),
}
_NAMES = {field: {int(code): code.name for code in kind} for field, kind in _CODES.items()}
_MASKS: dict[str, type[IntEnum]] = {
    "mtus": codes.MtuBit,
    **dict.fromkeys(("accepted_formats", "rank_formats", "formats"), codes.FormatBit),
}
_key_text = lru_cache(1024)(key_text)


class Decoded(NamedTuple):
    frame: Frame
    seconds: float  # from the capture's first record
    opcode: int
    key: bytes  # empty if the frame is too short to have one
    content: ControlFrame | ProgressFrame | Train | FrameError
    kulisch_bits: int


def decoded_frames(
    capture: Capture,
    assumed: Assumptions,
    classes: Collection[int] = (),
    operation: KeyPattern | None = None,
) -> Iterator[list[Decoded]]:
    """The chosen frames, as many at a time as have arrived."""
    staged: OrderedDict[bytes, Assumptions] = OrderedDict()
    for batch in capture.batches():
        chosen = []
        parcels = find_trains(batch.buffer, batch.offsets, batch.lengths, batch.origins)
        trains = {int(at[0]): (at, each) for at, each in parcels if isinstance(each, Train)}
        valid: dict[int, Train] = {}
        for index, frame in enumerate(batch):
            data = frame.data
            opcode, key = PREFIX.unpack_from(data)[-2:] if len(data) >= PREFIX.size else (0, b"")
            wanted = not classes or opcode in classes
            wanted &= operation is None or bool(key and key_matches(key, operation))
            if not (wanted or opcode == Opcode.CONTROL) or (key not in staged and is_foreign(data)):
                continue
            bits, mtu = staged.get(key, assumed)
            if opcode not in _STREAMS:
                mtu = assumed.mtu
            elif not bits:
                bits = likely_width(data)
            elif index in trains:
                valid.update(_frames_if_valid(*trains[index], mtu, bits))
            content = valid.pop(index, None) or _content(frame, mtu, bits)
            if (
                isinstance(content, ControlFrame)
                and content.header.control_command == Command.STAGE
            ):
                record = context_in(content.body).record
                if record.kulisch_bits in KULISCH_BITS and record.mtu in MTUS:
                    staged[key] = Assumptions(record.kulisch_bits, record.mtu)
                if len(staged) > _MOST_CONTEXTS:
                    staged.popitem(last=False)
            if wanted:
                seconds = frame.time - capture.start_time / 1e9
                chosen.append(
                    Decoded(frame, seconds, opcode, key, content, bits or minimum_bits(2))
                )
        yield chosen


def _frames_if_valid(
    indices: Array, train: Train, mtu: int | None, bits: int
) -> Iterator[tuple[int, Train]]:
    """A train is checked far sooner as a whole than frame by frame."""
    with suppress(FrameError):
        check_mtu(train.stride, mtu or LARGEST_MTU)
        read_values(train.cargo, bits)
        yield from ((index, train.cut(at, at + 1)) for at, index in enumerate(indices.tolist()))


def _content(
    frame: Frame, mtu: int | None, bits: int | None
) -> ControlFrame | ProgressFrame | Train | FrameError:
    if frame.cut:
        return FrameError("CUT", f"the capture holds only its first {len(frame.data)} bytes")
    try:
        return decode(frame.data, mtu or LARGEST_MTU, bits or minimum_bits(2))
    except FrameError as error:
        return error.with_traceback(None)


def line(decoded: Decoded) -> str:
    frame, seconds, opcode, key, content, bits = decoded
    kind = _NAMES["opcode"].get(opcode, "?")
    if isinstance(content, FrameError):
        text = str(content) if frame.cut else f"INVALID {content}"
    elif isinstance(content, Train):
        text = _stream_text(content, bits)
    elif isinstance(content, ProgressFrame):
        text = _progress_text(content)
    else:
        kind, text = (
            _NAMES["control_command"][content.header.control_command],
            _control_text(content),
        )
    route = f"{mac_text(frame.data[6:12])} > {mac_text(frame.data[:6])}"
    return f"{frame.number:5} {seconds:9.6f} {route} {_key_text(key) if key else '?'} {kind} {text}"


def _stream_text(train: Train, bits: int) -> str:
    cargo = train.cargo
    text = f"packet={train.packet_id} first={cargo.first} count={cargo.count}"
    if not cargo.count:
        return f"{text} ACCUMULATION_INEXACT"
    formats: dict[str, None] = {}
    numbers: list[str] = []
    for format, count, payload in groups_of(cargo, bits):
        formats[_NAMES["format"][format]] = None
        if shown := min(count, _VALUES_IN_A_LINE - len(numbers)):
            numbers += number_texts(format, shown, payload[: len(payload) // count * shown], True)
    more = ", ..." * (cargo.count > len(numbers))
    return f"{text}{' LAST' * cargo.last} {'+'.join(formats)} [{', '.join(numbers)}{more}]"


def _progress_text(progress: ProgressFrame) -> str:
    header = progress.header
    holes = ",".join([f"{first}-{end}" for first, end in progress.holes])
    return (
        f"{_NAMES['status'][header.status]} packet={header.packet_id} "
        f"cumulative={header.cumulative_element} credit={header.credit_intervals}"
        f"{' COMPLETE' * header.flags}{holes and ' holes=' + holes}"
    )


def _control_text(control: ControlFrame) -> str:
    header = control.header
    text = f"transaction={header.transaction_id}"
    if header.control_command == Command.STAGE:
        record = _named(context_in(control.body).record)
        return text + (
            " {role} {collective} children={child_count} N={element_count} {accumulator} "
            "W={kulisch_bits} output={output_policy}"
        ).format_map(record)
    if header.control_command == Command.CAPS_RESPONSE:
        page = f"{header.fragment_index + 1}/{header.fragment_count}"
        return f"{text} page={page} records={len(control.capabilities())}"
    if header.control_command == Command.ACK or header.control_status:
        status = header.control_status
        return f"{_NAMES['control_status'].get(status, f'status={status}')} {text}"
    return text


def _named(record: Any, flags: type[IntEnum] = codes.BindingFlag) -> dict[str, Any]:
    """A record's fields, with code points and bits by name."""
    fields: dict[str, Any] = {}
    for name, value in zip(record._fields, record, strict=True):
        if name in _NAMES:
            fields[name] = _NAMES[name].get(value, value)
        elif name == "flags" or name in _MASKS:
            fields[name] = _bit_names(_MASKS.get(name, flags), value)
        elif name == "key":
            fields |= {"key": _key_text(value), **Key._make(KEY.unpack(value))._asdict()}
        elif not name.startswith(("reserved", "ethertype")):
            fields[name] = mac_text(value) if isinstance(value, bytes) else value
    return fields


@lru_cache(256)
def _bit_names(kind: type[IntEnum], mask: int) -> tuple[str, ...]:
    return tuple(bit.name for bit in kind if mask & bit)


def fields(decoded: Decoded, with_numbers: bool = False) -> dict[str, Any]:
    frame, _, _, key, content, bits = decoded
    data: dict[str, Any] = {"frame": frame.number, "time": frame.time, "length": len(frame.data)}
    if isinstance(content, FrameError):
        error = {"rule": content.rule, "message": content.detail}
        return data | {
            "key": _key_text(key) if key else None,
            "error": error,
            "hex": frame.data.hex(),
        }
    if isinstance(content, ProgressFrame):
        return data | _named(content.header, codes.ProgressFlag) | {"holes": list(content.holes)}
    if isinstance(content, Train):
        data |= _named(read_stream_header(frame.data)[1], codes.StreamFlag)
        data["groups"] = []
        for group in groups_of(content.cargo, bits):
            entry = {"format": _NAMES["format"][group[0]], "elements": group[1]}
            entry["bits"] = bits_texts(*group)
            data["groups"].append(
                entry | {"values": number_texts(*group)} if with_numbers else entry
            )
        return data
    data |= _named(content.header)
    if content.header.control_command == Command.STAGE:
        context = context_in(content.body)
        data["context"] = _named(context.record) | {
            "child_endpoints": [child.local_endpoint for child in context.children],
            "result_endpoints": [child.local_endpoint for child in context.recipients],
            "bindings": [_named(binding) for binding in context.bindings],
        }
    elif content.header.control_command == Command.CAPS_RESPONSE:
        data["records"] = [_named(each, codes.CapabilityFlag) for each in content.capabilities()]
    return data


def detail(decoded: Decoded) -> Iterator[str]:
    """The frame's line, then every field and value. An invalid frame has its bytes instead."""
    yield line(decoded)
    if isinstance(decoded.content, FrameError):
        data = decoded.frame.data
        yield from (
            f"    {at:04x}  {data[at : at + 16].hex(' ')}" for at in range(0, len(data), 16)
        )
        return
    data_fields = fields(decoded, with_numbers=True)
    groups = data_fields.pop("groups", ())
    yield from _listing(data_fields, "    ")
    element = data_fields.get("first_element", 0)
    for group in groups:
        yield f"    group of {group['elements']} {group['format']}"
        for bits, number in zip(group["bits"], group["values"], strict=True):
            yield f"      {element:>8}  {bits}  {number}"
            element += 1


def _listing(data: dict[str, Any], indent: str) -> Iterator[str]:
    for name, value in data.items():
        if isinstance(value, dict):
            yield f"{indent}{name}"
            yield from _listing(value, indent + "  ")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield from _listing({f"{name}[{at}]": each for at, each in enumerate(value)}, indent)
        else:
            shown = " ".join(map(str, value)) or "-" if isinstance(value, list | tuple) else value
            yield f"{indent}{name:<22}{shown}"
