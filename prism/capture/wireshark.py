"""Compares our own decoding of a capture with the Wireshark dissector's, field by field.

pyshark parses tshark's output. Its capture classes are not used: they fail inside a running event
loop and since Python 3.14, obey any config.ini in the working directory, and hide tshark's errors.
"""

import math
import os
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from heapq import merge
from itertools import groupby, zip_longest
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy from pyshark.tshark.output_parser.tshark_xml import (  # type: ignore[import-untyped]
    packet_from_xml_packet,
)

from prism.capture.dissector import PLUGIN, PROTOCOL
from prism.capture.reader import Capture, Frame
from prism.errors import FrameError, InputError, PrismError
from prism.exact.arrays import element_value
from prism.exact.formats import DTYPES, KULISCH_BITS, Format, minimum_bits, value_bytes
from prism.wire import layout
from prism.wire.codes import MTUS, VERSION, Command, Opcode
from prism.wire.context import Context
from prism.wire.fields import number_text
from prism.wire.frames import LARGEST_MTU, ControlFrame, ProgressFrame, decode, walk_groups
from prism.wire.generate.dissector import LAYOUTS, bit_names, filter_name

# Every occurrence of each field in one frame, by filter name.
Fields = dict[str, list[Any]]

_HEADERS: dict[int, tuple[str, Any, Any]] = {
    Opcode.CONTROL: ("Control", layout.ControlHeader, layout.CONTROL),
    Opcode.DATA: ("Stream", layout.StreamHeader, layout.STREAM),
    Opcode.RESULT: ("Stream", layout.StreamHeader, layout.STREAM),
    Opcode.PROGRESS: ("Progress", layout.ProgressHeader, layout.PROGRESS),
}
# What the dissector says about the capture, and not about the frame's own bytes.
_COMMENTARY = {
    f"prism.{name}"
    for name in (
        *("stage_in", "response_in", "response_to", "retransmission_of", "padding", "rule"),
        *("invalid", "artefact", "cut", "retransmission", "refused", "voided", "value.nan"),
    )
}
_RULES_OF_CONTEXTS = {"V22", "V23", "V24", "V25"}  # beyond what one frame's decoding can show
_PRINTED_PRECISION = 1e-14  # Wireshark prints a double with 15 digits


class Disagreement(NamedTuple):
    frame: int  # from 1, as Wireshark counts
    field: str
    ours: str
    theirs: str


class WiresharkError(PrismError):
    """Wireshark cannot give an opinion."""

    exit_status = 3


def compare(path: Path, kulisch_bits: int | None = None) -> Iterator[Disagreement]:
    """The first difference in each field of each PRISM frame.

    `kulisch_bits` is the width for operations without a STAGE. Of a frame that is invalid or cut
    short, the header and the broken rule are compared.
    """
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise InputError(f"the comparison with Wireshark reads {path} twice, so needs a file")
    capture, decoder = Capture(path), _Decoder(kulisch_bits or minimum_bits(2))
    ours = ((frame.number, frame) for frame in capture)
    with closing(_dissections(capture, decoder.fallback_bits)) as theirs:
        both: Iterable[tuple[int, Frame | Fields]] = merge(ours, theirs, key=itemgetter(0))
        for number, numbered in groupby(both, itemgetter(0)):
            views = [view for _, view in numbered]
            frames = [view for view in views if isinstance(view, Frame)]
            dissected = [view for view in views if isinstance(view, dict)]
            if len(frames) != len(dissected):
                yield Disagreement(
                    number, PROTOCOL, *(f"{len(v)} frames" for v in (frames, dissected))
                )
            for frame, fields in zip(frames, dissected, strict=False):
                yield from (Disagreement(number, *d) for d in decoder.differences(frame, fields))


def _dissections(capture: Capture, kulisch_bits: int) -> Generator[tuple[int, Fields]]:
    tshark = shutil.which("tshark")
    if not tshark:
        raise WiresharkError("cannot compare with Wireshark: tshark is not on the PATH")
    # tshark ignores a plug-in that fails to load, but not a filter that names its protocol.
    command = [tshark, "-n", "-X", f"lua_script:{PLUGIN}", "-Y", PROTOCOL, "-T", "pdml"]
    command += [
        "-o",
        f"{PROTOCOL}.kulisch_bits:{kulisch_bits}",
        "-o",
        "udp.try_heuristic_first:TRUE",
    ]
    command += ["-r", str(capture.path.absolute())]
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as log:
        # The user's own plug-ins and preferences stay out of it.
        environment = {**os.environ, "HOME": home, "WIRESHARK_CONFIG_DIR": home}
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, env=environment
        ) as child:
            try:
                for xml in _packets_in(child.stdout or ()):
                    packet = packet_from_xml_packet(xml)
                    for layer in packet.get_multiple_layers(PROTOCOL):
                        yield int(packet.number), _fields_of(layer)
            except BaseException:
                child.kill()
                raise
        log.seek(0)
        complaint = " ".join(log.read().decode(errors="replace").split())
    if child.returncode and "cut short in the middle" not in complaint:
        raise WiresharkError(
            f"tshark could not run the dissector (it needs Lua, and may refuse root): {complaint}"
        )


def _packets_in(lines: Iterable[bytes]) -> Iterator[bytes]:
    packet: list[bytes] = []
    for line in lines:
        if packet or line.startswith(b"<packet>"):
            packet.append(line)
        if line.startswith(b"</packet>"):
            # pyshark cleans the text first, which is far quicker if it is ASCII.
            yield b"".join(packet).decode(errors="replace").encode("ascii", "xmlcharrefreplace")
            packet = []


def _fields_of(layer: Any) -> Fields:
    # pyshark's public names for fields turn "." into "_", which makes some of them ambiguous.
    return {
        name: [field.show for field in container.all_fields]
        for name, container in layer._all_fields.items()
        if name.startswith("prism.")
    }


class _Decoder:
    """Our side: the strict codec's view of each frame, under the dissector's names."""

    def __init__(self, fallback_bits: int) -> None:
        self.fallback_bits = fallback_bits
        self._staged: dict[tuple[int, bytes], layout.ContextRecord] = {}

    def differences(self, frame: Frame, theirs: Fields) -> Iterator[tuple[str, str, str]]:
        ours: Fields = defaultdict(list)
        key = _add_header(ours, frame.data)
        # Which of a key's STAGE frames the node accepted is history, not decoding.
        context = self._staged.get((int(theirs.get("prism.stage_in", [0])[0]), key))
        staged_bits = context.kulisch_bits if context else 0
        bits = staged_bits if staged_bits in KULISCH_BITS else self.fallback_bits
        mtu = context.mtu if context and context.mtu in MTUS else LARGEST_MTU
        rules = [rule for rule in theirs.get("prism.rule", []) if rule not in _RULES_OF_CONTEXTS]
        names = list(ours)
        try:
            if not frame.cut:
                self._add_body(ours, frame, key, mtu, bits)
                names = [name for name in ours | theirs if name not in _COMMENTARY]
                if "prism.invalid" in theirs and theirs["prism.rule"][-1] in rules:
                    yield "prism.rule", "none", rules[-1]
        except FrameError as error:
            # Wireshark cannot tell whether a short frame was padded later, and goes on checking.
            if error.rule not in rules and not (error.rule == "V2" and "prism.invalid" in theirs):
                yield "prism.rule", error.rule, ", ".join(rules) or "none"
        for name in names:
            pairs = list(zip_longest(ours.get(name, ()), theirs.get(name, ())))
            for index, (value, shown) in enumerate(pairs):
                if value is None or shown is None or not _agrees(value, shown):
                    place = f"{name}[{index}]" if len(pairs) > 1 else name
                    yield place, _text(value), _text(shown)
                    break

    def _add_body(self, fields: Fields, frame: Frame, key: bytes, mtu: int, bits: int) -> None:
        decoded = decode(frame.data, mtu, bits)
        if isinstance(decoded, ProgressFrame):
            for hole in decoded.holes:
                _add(fields, "Hole", layout.HoleRecord(*hole)._asdict())
        elif not isinstance(decoded, ControlFrame):
            _add_groups(fields, frame.data, decoded.cargo.groups, bits)
        elif decoded.header.control_command == Command.STAGE:
            context = decoded.context()
            self._staged[frame.number, key] = context.record
            _add_context(fields, context)
        elif decoded.header.control_command == Command.CAPS_RESPONSE:
            _add(
                fields, "Page", layout.PageRecord(*layout.PAGE.unpack_from(decoded.body))._asdict()
            )
            for record in decoded.capabilities():
                _add(fields, "Capability", record._asdict())


def _add(fields: Fields, layer: str, values: dict[str, Any]) -> None:
    for field in LAYOUTS[layer]:
        value = values[field.name]
        if isinstance(value, bytes) and field.kind != "mac":
            value = int.from_bytes(value)
        fields[filter_name(layer, field.name)].append(value)
        for name, bit in bit_names(layer, field).items():
            fields[name].append(int(bool(value & bit)))


def _add_header(fields: Fields, data: bytes) -> bytes:
    """Adds as much of the header as there is to read, and returns the key."""
    if len(data) < layout.PREFIX.size:
        return b""
    prefix = layout.Prefix(*layout.PREFIX.unpack_from(data))
    _add(fields, "Prefix", prefix._asdict() | layout.Key(*layout.KEY.unpack(prefix.key))._asdict())
    if prefix.version == VERSION and prefix.opcode in _HEADERS:
        layer, record, struct = _HEADERS[prefix.opcode]
        if len(data) >= struct.size:
            _add(fields, layer, record(*struct.unpack_from(data))._asdict())
    return prefix.key


def _add_context(fields: Fields, context: Context) -> None:
    _add(fields, "Context", context.record._asdict())
    for name, listed in (("child", context.children), ("result", context.recipients)):
        fields[f"prism.context.{name}_endpoint"] = [binding.local_endpoint for binding in listed]
    for binding in context.bindings:
        _add(fields, "Binding", binding._asdict())


def _add_groups(fields: Fields, data: bytes, groups: int, bits: int) -> None:
    body = np.frombuffer(data, np.uint8)[layout.STREAM.size :]
    for format, count, payload in walk_groups(body, groups, bits) if groups else ():
        _add(fields, "Group", layout.GroupRecord(format, 0, count)._asdict())
        fields["prism.group.values"].append(payload.tobytes())
        if len(payload) % 4:
            fields["prism.group.padding"].append(bytes(-len(payload) % 4))
        if format != Format.KULISCH:
            fields["prism.value"] += map(float, payload.view(DTYPES[format]).tolist())
            continue
        fields["prism.kulisch_bits"].append(bits)
        for element in payload.reshape(count, value_bytes(format, bits)):
            value = element_value(element.tobytes())
            fields["prism.value"].append(_nearest_float(value))
            fields["prism.value.state"].append(int(element[0]))
            fields["prism.value.exact"].append(value)


def _nearest_float(value: Fraction | float) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def _agrees(value: Any, shown: str) -> bool:
    try:
        if isinstance(value, bytes):
            return value.hex() == shown.replace(":", "")
        if isinstance(value, Fraction):
            digits, _, exponent = shown.partition("p")
            whole, _, places = digits.partition(".")
            return value == int(whole + places, 16) * Fraction(2) ** (
                int(exponent) - 4 * len(places)
            )
        if isinstance(value, int):
            return value == (shown == "True" if shown in ("True", "False") else int(shown, 0))
        if not value or not math.isfinite(value):
            return repr(value) == repr(float(shown))
        return math.isclose(value, float(shown), rel_tol=_PRINTED_PRECISION)
    except ValueError:
        return False


def _text(value: Any) -> str:
    if value is None:
        return "absent"
    return value.hex(":") if isinstance(value, bytes) else number_text(value)
