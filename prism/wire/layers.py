"""The Scapy layers: the one definition of the wire, from which `generate` derives the rest.

Defaults build a valid frame. A count or length left as None is worked out at build time, and one
that is given is kept even when wrong. Frames are padded to 60 bytes unless they end in a `Padding`
layer. Dissection is lenient; `prism.wire.frames.decode` is the strict reader.

A Kulisch group's width is not in its frame. It is taken from the operation's STAGE if that was
dissected earlier, then from `conf.contribs["prism"]["kulisch_bits"]`, and if the body does not
fit that width, from the body's length.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from scapy.config import conf
from scapy.fields import (
    ByteField,
    FieldListField,
    IntField,
    MACField,
    PacketListField,
    ShortField,
    ThreeBytesField,
    XByteField,
    XLongField,
    XShortField,
    XStrLenField,
)
from scapy.layers.l2 import Ether
from scapy.packet import Packet, Padding, bind_layers

from prism.exact.formats import KULISCH_BITS, Accumulator, Format, minimum_bits
from prism.wire import codes
from prism.wire.codes import Command, FormatBit, Opcode
from prism.wire.fields import BitsField, CodeField, DerivedField, SettingField, ValuesField, literal

conf.contribs.setdefault("prism", {"kulisch_bits": minimum_bits(2)})
_staged_widths: dict[tuple[int, ...], int] = {}
_MOST_STAGED_WIDTHS = 4096
_DERIVED: Any = None
_given_width: ContextVar[int | None] = ContextVar("given_width", default=None)
_body_width: ContextVar[int | None] = ContextVar("body_width", default=None)


def dissect(frame: bytes, kulisch_bits: int | None = None) -> Packet:
    """`Ether(frame)`, with a known width for its Kulisch groups."""
    token = _given_width.set(kulisch_bits)
    try:
        return Ether(frame)
    finally:
        _given_width.reset(token)


class _Record(Packet):
    """A layer that nothing follows but padding, or the next record of a list."""

    def init_fields(self, for_dissect_only: bool = False) -> None:
        super().init_fields(for_dissect_only)
        # Scapy copies a default list, but would share the records in it among all packets.
        for field in self.packetfields:
            if field.name in self.fields:
                self.fields[field.name] = [record.copy() for record in self.fields[field.name]]

    def extract_padding(self, s: bytes) -> tuple[bytes, bytes | None]:
        return b"", s


class Prism(Packet):
    name = "PRISM"
    fields_desc = [
        XByteField("version", codes.VERSION),
        CodeField("opcode", Opcode.DATA, Opcode),
        XLongField("job_id", 1),
        ShortField("group_id", 1),
        ShortField("group_generation", 0),
        ShortField("operation_id", 1),
        IntField("operation_generation", 0),
    ]

    def key(self) -> tuple[int, ...]:
        return tuple(self.getfieldval(field.name) for field in self.fields_desc[2:])

    def answers(self, other: Packet) -> int:
        """For `srp`, which pairs each request with its first answer."""
        if not (isinstance(other, Prism) and self.key() == other.key()):
            return False
        reply, request = self.payload, other.payload
        if isinstance(reply, Control) and isinstance(request, Control):
            replies = Command.ACK, Command.CAPS_RESPONSE
            is_reply = reply.control_command in replies and request.control_command != Command.ACK
            return bool(is_reply and reply.transaction_id == request.transaction_id)
        if isinstance(reply, Progress | Result) and isinstance(request, _Stream):
            is_reverse = reply.source_endpoint == request.destination_endpoint
            return bool(is_reverse and type(reply) is not type(request))
        return False

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        shortest = 0 if Padding in self else codes.SHORTEST_FRAME - codes.ETHERNET_HEADER_BYTES
        return (pkt + pay).ljust(shortest, b"\0")


class NumberGroup(_Record):
    fields_desc = [
        CodeField("format", Format.FP32, Format),
        XByteField("flags", 0),
        DerivedField("elements", "H", lambda group: _count(group, "values")),
        SettingField("kulisch_bits", None),
        ValuesField("values", [0]),
        XStrLenField("padding", _DERIVED, length_from=lambda group: -_length(group, "values") % 4),
    ]

    def width(self) -> int:
        known = self.fields.get("kulisch_bits") or _body_width.get()
        return int(known or conf.contribs["prism"]["kulisch_bits"])

    def __eq__(self, other: Any) -> bool:
        """By bits, as on the wire: a NaN equals itself, and -0 is not 0."""
        return isinstance(other, NumberGroup) and bytes(self) == bytes(other)

    def _command(self, json: bool = False) -> list[tuple[str, Any]]:
        arguments = dict(super()._command(json))
        if "values" in arguments and not json:
            arguments["values"] = literal(self)
        return list(arguments.items())

    def post_build(self, pkt: bytes, pay: bytes) -> bytes:
        return pkt + bytes(-len(pkt) % 4 if self.padding is None else 0) + pay


class _Stream(_Record):
    fields_desc = [
        ShortField("source_endpoint", 1),
        ShortField("destination_endpoint", 10),
        IntField("packet_id", 0),
        IntField("first_element", 0),
        DerivedField("element_count", "H", lambda frame: sum(map(_elements, frame.groups))),
        DerivedField("group_count", "B", lambda frame: len(frame.groups)),
        BitsField("flags", codes.StreamFlag.LAST, 1, codes.StreamFlag),
        DerivedField("body_bytes", "H", lambda frame: _length(frame, "groups")),
        DerivedField("stream_id", "H", lambda frame: frame.destination_endpoint),
        XShortField("reserved", 0),
        PacketListField(
            "groups",
            [NumberGroup()],
            NumberGroup,
            length_from=lambda frame: frame.body_bytes,
            max_count=1 << 16,
        ),
    ]

    def do_dissect(self, s: bytes) -> bytes:
        token = _body_width.set(_given_width.get() or self._likely_width(s))
        try:
            return super().do_dissect(s)
        finally:
            _body_width.reset(token)

    def _likely_width(self, header_and_body: bytes) -> int:
        # Imported here because `generate` must run before the codec exists.
        from prism.wire.widths import likely_width

        prefix = self.underlayer
        if isinstance(prefix, Prism) and prefix.key() in _staged_widths:
            return _staged_widths[prefix.key()]
        return likely_width(_BLANK_PREFIX + header_and_body, conf.contribs["prism"]["kulisch_bits"])


class Data(_Stream):
    name = "PRISM DATA"

    def mysummary(self) -> str:
        return self.sprintf("DATA packet=%packet_id% first=%first_element% count=%element_count%")


class Result(_Stream):
    name = "PRISM RESULT"

    def mysummary(self) -> str:
        return self.sprintf("RESULT packet=%packet_id% first=%first_element% count=%element_count%")


class Hole(_Record):
    fields_desc = [IntField("hole_first", 0), IntField("hole_end", 1)]


class Progress(_Record):
    name = "PRISM PROGRESS"
    fields_desc = [
        ShortField("source_endpoint", 10),
        ShortField("destination_endpoint", 1),
        DerivedField("stream_id", "H", lambda frame: frame.source_endpoint),
        IntField("packet_id", 0),
        IntField("cumulative_element", 0),
        ShortField("credit_intervals", 1),
        IntField("credit_bytes", 32768),
        CodeField("status", codes.ProgressStatus.ACCEPTED, codes.ProgressStatus),
        BitsField("flags", 0, 1, codes.ProgressFlag),
        DerivedField("hole_count", "H", lambda frame: len(frame.holes)),
        XShortField("reserved", 0),
        PacketListField(
            "holes", [], Hole, count_from=lambda frame: frame.hole_count, max_count=1 << 16
        ),
    ]

    def mysummary(self) -> str:
        return self.sprintf("PROGRESS packet=%packet_id% cumulative=%cumulative_element%")


class Control(Packet):
    name = "PRISM CONTROL"
    fields_desc = [
        IntField("transaction_id", 0),
        XShortField("source_endpoint", codes.CONTROL_ENDPOINT),
        XShortField("destination_endpoint", codes.CONTROL_ENDPOINT),
        CodeField("control_command", Command.CAPS_QUERY, Command),
        CodeField("control_status", codes.ControlStatus.OK, codes.ControlStatus),
        DerivedField("body_bytes", "H", lambda frame: len(frame.payload.do_build())),
        ByteField("fragment_index", 0),
        ByteField("fragment_count", 1),
    ]

    def extract_padding(self, s: bytes) -> tuple[bytes, bytes | None]:
        return s[: self.body_bytes], s[self.body_bytes :]

    def mysummary(self) -> str:
        return self.sprintf("CONTROL %control_command% %control_status%")


class Binding(_Record):
    fields_desc = [
        ShortField("local_endpoint", 10),
        ShortField("peer_endpoint", 1),
        ShortField("local_port", 0),
        CodeField("peer_kind", codes.PeerKind.RANK, codes.PeerKind),
        BitsField("flags", codes.BindingFlag.RESULT, 1, codes.BindingFlag),
        MACField("peer_mac", "02:00:00:00:00:0a"),
        ShortField("rank_id", 0),
        IntField("original_terms", 1),
        BitsField("formats", FormatBit.FP32, 1, FormatBit),
        ThreeBytesField("reserved", 0),
    ]


class _EndpointsField(FieldListField):
    """A list of endpoints that follows from the bindings unless it is given."""

    def __init__(self, name: str, count_from: Callable[[Any], int]) -> None:
        super().__init__(name, None, ShortField("", 0), count_from=count_from, max_count=256)
        self.default = None

    def i2m(self, pkt: Any, val: list[Any] | None) -> list[Any]:
        return [binding.local_endpoint for binding in pkt.listed(self.name)] if val is None else val

    def i2count(self, pkt: Any, val: list[Any] | None) -> int:
        return len(self.i2m(pkt, val))

    def any2i(self, pkt: Packet | None, x: Any) -> Any:
        return None if x is None else super().any2i(pkt, x)

    def i2repr(self, pkt: Packet | None, x: Any) -> str:
        return str(x)


class Context(_Record):
    name = "PRISM context"
    fields_desc = [
        CodeField("role", codes.Role.SINGLE, codes.Role),
        DerivedField("child_count", "B", lambda context: _count(context, "child_endpoints")),
        DerivedField("result_count", "B", lambda context: _count(context, "result_endpoints")),
        XByteField("reserved1", 0),
        XShortField("parent_endpoint", codes.NO_ID),
        DerivedField("original_terms", "I", lambda context: context.bound_terms()),
        ShortField("window_intervals", 16),
        IntField("window_bytes", 65536),
        IntField("element_count", 1),
        ShortField("kulisch_bits", minimum_bits(2)),
        ShortField("mtu", 1500),
        CodeField("accumulator", Accumulator.KULISCH_FIXED, Accumulator),
        CodeField("partial_policy", Format.AUTO, Format),
        CodeField("output_policy", Format.FP32, Format),
        BitsField("accepted_formats", codes.ANY_FORMAT, 1, FormatBit),
        CodeField("collective", codes.Collective.ALLREDUCE, codes.Collective),
        ThreeBytesField("reserved2", 0),
        MACField("manager_mac", codes.MANAGER_MAC),
        ShortField("manager_port", 0),
        DerivedField("maximum_terms", "I", lambda context: context.bound_terms()),
        BitsField("rank_formats", FormatBit.FP32, 1, FormatBit),
        ThreeBytesField("reserved3", 0),
        _EndpointsField("child_endpoints", lambda context: context.child_count),
        _EndpointsField("result_endpoints", lambda context: context.result_count),
        PacketListField(
            "bindings",
            [Binding(), Binding(local_endpoint=11, peer_mac="02:00:00:00:00:0b", rank_id=1)],
            Binding,
            max_count=1 << 12,
        ),
    ]

    def listed(self, list_name: str) -> list[Binding]:
        """The bindings that belong in `child_endpoints` or `result_endpoints`."""
        children = self.bindings[self.parent_endpoint != codes.NO_ID :]
        if list_name == "child_endpoints":
            return list(children)
        return [child for child in children if int(child.flags) & codes.BindingFlag.RESULT]

    def bound_terms(self) -> int:
        return sum(int(binding.original_terms) for binding in self.bindings) & 0xFFFF_FFFF

    def post_dissect(self, s: bytes) -> bytes:
        prefix = self.underlayer and self.underlayer.underlayer
        if isinstance(prefix, Prism) and self.kulisch_bits in KULISCH_BITS:
            _staged_widths[prefix.key()] = self.kulisch_bits
            if len(_staged_widths) > _MOST_STAGED_WIDTHS:
                del _staged_widths[next(iter(_staged_widths))]
        return s


class Capability(_Record):
    fields_desc = [
        CodeField("rank_format", Format.FP32, Format),
        CodeField("accumulator", Accumulator.KULISCH_FIXED, Accumulator),
        CodeField("partial_policy", Format.AUTO, Format),
        CodeField("output_policy", Format.FP32, Format),
        IntField("maximum_terms", 1 << 20),
        IntField("maximum_elements", codes.MOST_ELEMENTS),
        ShortField("maximum_kulisch_bits", KULISCH_BITS[-1]),
        BitsField("mtus", sum(codes.MtuBit), 2, codes.MtuBit),
        ShortField("window_intervals", 32),
        ShortField("replay_depth", 32),
        IntField("window_bytes", 65536),
        ShortField("maximum_children", 8),
        ShortField("maximum_bindings", 16),
        BitsField("flags", sum(codes.CapabilityFlag), 4, codes.CapabilityFlag),
    ]


class CapabilityPage(_Record):
    name = "PRISM capability page"
    fields_desc = [
        DerivedField("record_count", "H", lambda page: len(page.records)),
        XShortField("reserved", 0),
        PacketListField("records", [Capability()], Capability, max_count=1 << 12),
    ]


def _count(layer: Packet, name: str) -> int:
    field, value = layer.getfield_and_val(name)
    return field.i2count(layer, value)


def _length(layer: Packet, name: str) -> int:
    field, value = layer.getfield_and_val(name)
    return int(field.i2len(layer, value))


def _elements(group: Packet) -> int:
    """A group's element count; raw bytes in the list count for none."""
    if not isinstance(group, NumberGroup):
        return 0
    return _count(group, "values") if group.elements is None else int(group.elements)


bind_layers(Ether, Prism, type=codes.ETHERTYPE)
for _opcode, _layer in zip(Opcode, (Control, Data, Result, Progress), strict=True):
    bind_layers(Prism, _layer, opcode=int(_opcode))
for _command, _body in ((Command.STAGE, Context), (Command.CAPS_RESPONSE, CapabilityPage)):
    bind_layers(Control, _body, control_command=int(_command))
# Otherwise Scapy warns, and broadcasts, when no destination is given.
conf.neighbor.register_l3(Ether, Prism, lambda ether, prism: codes.NODE_MAC)
_BLANK_PREFIX = bytes(Ether(src=codes.NODE_MAC) / Prism() / Padding())
