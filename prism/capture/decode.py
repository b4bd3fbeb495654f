"""A capture's frames, each with its verdict under the strict codec and a line that describes it."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from prism.capture.names import (
    CODE_NAMES,
    KEY_PLACE,
    OPCODE_PLACE,
    KeyPattern,
    key_matches,
    key_text,
    keyless,
    mac_text,
    number_texts,
)
from prism.capture.operations import context_in
from prism.capture.reader import Batch, Capture
from prism.capture.runs import Assumptions
from prism.capture.sorter import is_foreign, read_whole_control
from prism.errors import FrameError
from prism.exact.formats import BASE_BITS, KULISCH_BITS, Format
from prism.wire.codes import MTUS, Command, Opcode
from prism.wire.convoy import Convoy
from prism.wire.frames import LARGEST_MTU, ControlFrame, ProgressFrame, decode
from prism.wire.layout import KEY
from prism.wire.train import Train
from prism.wire.widths import likely_width

_MOST_CONTEXTS = 1 << 16
_VALUES_IN_A_LINE = 4
_BYTES_AT_ONCE = 1 << 20
_CONTROL = bytes([Opcode.CONTROL])
_STREAMS = bytes([Opcode.DATA]), bytes([Opcode.RESULT])
_CLASS_NAMES = {bytes([opcode]): opcode.name for opcode in Opcode}


class Decoded(NamedTuple):
    number: int
    time: float  # seconds since 1970
    seconds: float  # from the capture's first record
    data: bytes
    text: str  # its kind, and what it says
    error: FrameError | None
    kulisch_bits: int


_Reading = tuple[str, FrameError | None, int]  # the end of a `Decoded`


def line(frame: Decoded) -> str:
    number, _, seconds, data, text, _, _ = frame
    macs, key = _macs_text(data[:12]), _key_text(data[KEY_PLACE])
    return "%5d %9.6f %s %s %s" % (number, seconds, macs, key, text)  # noqa: UP031 (it is faster)


@lru_cache(4096)
def _macs_text(macs: bytes) -> str:
    return f"{mac_text(macs[6:])} > {mac_text(macs[:6])}"


@lru_cache(4096)
def _key_text(key: bytes) -> str:
    return key_text(key) if len(key) == KEY.size else "?"


def decoded_frames(
    capture: Capture,
    assumed: Assumptions,
    classes: Collection[int] = (),
    operation: KeyPattern | None = None,
) -> Iterator[list[Decoded]]:
    """The chosen frames, as many at a time as have arrived."""
    decoder = _Decoder(assumed, classes, operation)
    for batch in capture.batches():
        yield decoder.decode(batch, capture.start_time)


class _Decoder:
    def __init__(
        self, assumed: Assumptions, classes: Collection[int], operation: KeyPattern | None
    ) -> None:
        self._assumed, self._operation = assumed, operation
        self._classes = {bytes([opcode]) for opcode in classes}
        self._staged: OrderedDict[bytes, Assumptions] = OrderedDict()

    def decode(self, batch: Batch, start_time: int) -> list[Decoded]:
        frames, staged, assumed = batch.frames(), self._staged, self._assumed
        readings: dict[int, _Reading | None] = {}
        streams: defaultdict[Assumptions, list[int]] = defaultdict(list)
        for index, (frame, cut) in enumerate(zip(frames, batch.cut.tolist(), strict=True)):
            opcode, key = frame[OPCODE_PLACE], frame[KEY_PLACE]
            if opcode == _CONTROL and not cut:
                self._note_stage(frame, key)
            if (self._classes or self._operation) and not self._is_chosen(opcode, key):
                continue
            if key not in staged and is_foreign(frame):
                continue
            if cut:
                error = FrameError("CUT", f"the capture holds only its first {len(frame)} bytes")
                readings[index] = f"{_CLASS_NAMES.get(opcode, '?')} {error}", error, 0
            elif opcode in _STREAMS:
                readings[index] = None
                streams[staged.get(key, assumed)].append(index)
            else:
                readings[index] = _read_alone(frame, assumed.mtu)
        for (bits, mtu), indices in streams.items():
            step = max(1, _BYTES_AT_ONCE // int(batch.lengths[indices].max()))
            for start in range(0, len(indices), step):
                some = indices[start : start + step]
                found = _read_streams([frames[index] for index in some], mtu, bits)
                readings.update(zip(some, found, strict=True))
        numbers, times = batch.numbers.tolist(), (batch.times / 1e9).tolist()
        seconds = ((batch.times - start_time) / 1e9).tolist()
        return [
            Decoded._make((numbers[index], times[index], seconds[index], frames[index], *reading))
            for index, reading in readings.items()
            if reading
        ]

    def _is_chosen(self, opcode: bytes, key: bytes) -> bool:
        if self._classes and opcode not in self._classes:
            return False
        return not self._operation or (len(key) == KEY.size and key_matches(key, self._operation))

    def _note_stage(self, frame: bytes, key: bytes) -> None:
        try:
            header, body = read_whole_control(keyless(frame), self._assumed.mtu or LARGEST_MTU)
        except FrameError:
            return
        record = context_in(body).record if header.control_command == Command.STAGE else None
        if record and record.kulisch_bits in KULISCH_BITS and record.mtu in MTUS:
            self._staged[key] = Assumptions(record.kulisch_bits, record.mtu)
            if len(self._staged) > _MOST_CONTEXTS:
                self._staged.popitem(last=False)


def _read_streams(frames: list[bytes], mtu: int | None, bits: int | None) -> Sequence[_Reading]:
    with suppress(FrameError):
        return _read_together(frames, mtu, bits or likely_width(frames[0]))
    # The codec says which frames are to blame, and the others are described together after all.
    readings = [_read_alone(frame, mtu, bits or likely_width(frame)) for frame in frames]
    for width in {width for text, _, width in readings if not text}:
        indices = [index for index, each in enumerate(readings) if each == ("", None, width)]
        found = _read_together([frames[index] for index in indices], mtu, width)
        for index, reading in zip(indices, found, strict=True):
            readings[index] = reading
    return readings


def _read_alone(frame: bytes, mtu: int | None, bits: int = BASE_BITS) -> _Reading:
    try:
        return _text_alone(keyless(frame), mtu or LARGEST_MTU, bits), None, bits
    except FrameError as error:
        kind = _CLASS_NAMES.get(frame[OPCODE_PLACE], "?")
        return f"{kind} INVALID {error}", error.with_traceback(None), bits


@lru_cache(1024)
def _text_alone(frame: bytes, mtu: int, bits: int) -> str:
    """Empty for DATA or RESULT with values."""
    if frame[OPCODE_PLACE] == _CONTROL:
        return _control_text(read_whole_control(frame, mtu))
    content = decode(frame, mtu, bits)
    if isinstance(content, ProgressFrame):
        return _progress_text(content)
    assert isinstance(content, Train)
    route, packet_id, cargo = content
    text = f"{Opcode(route.opcode).name} packet={packet_id} first={cargo.first} count=0"
    return "" if cargo.count else f"{text} ACCUMULATION_INEXACT"


def _read_together(frames: list[bytes], mtu: int | None, bits: int) -> list[_Reading]:
    convoy = Convoy(frames, mtu or LARGEST_MTU, bits)
    formats = convoy.formats.tobytes()
    if Format.KULISCH in formats:
        convoy.values_in(Format.KULISCH)  # the one format with invalid values
    spans = pairwise([*convoy.first_groups.tolist(), len(formats)])
    names = "opcode", "packet_id", "first_element", "element_count", "flags"
    columns = [convoy.headers[name].tolist() for name in names]
    kinds = CODE_NAMES["opcode"]
    return [
        (
            f"{kinds[opcode]} packet={packet} first={first} count={count}{' LAST' * last} "
            f"{_formats_text(formats[start:stop])} [{numbers}"
            f"{', ...]' if count > _VALUES_IN_A_LINE else ']'}",
            None,
            bits,
        )
        for opcode, packet, first, count, last, (start, stop), numbers in zip(
            *columns, spans, _first_numbers(convoy), strict=True
        )
    ]


@lru_cache(256)
def _formats_text(formats: bytes) -> str:
    return "+".join([CODE_NAMES["format"][format] for format in dict.fromkeys(formats)])


def _first_numbers(convoy: Convoy) -> list[str]:
    """The first few values of each frame."""
    before = convoy.counts.cumsum() - convoy.counts
    before -= np.repeat(before[convoy.first_groups], convoy.headers["group_count"])
    shown = np.minimum(np.maximum(_VALUES_IN_A_LINE - before, 0), convoy.counts)
    formats = np.repeat(convoy.formats, shown)
    numbers = np.empty(len(formats), object)
    for format in set(formats.tobytes()):
        lanes = np.flatnonzero(formats == format)
        numbers[lanes] = number_texts(format, len(lanes), convoy.payload(format, shown), True)
    texts, ends = numbers.tolist(), np.add.reduceat(shown, convoy.first_groups).cumsum().tolist()
    return [", ".join(texts[start:stop]) for start, stop in pairwise([0, *ends])]


def _progress_text(progress: ProgressFrame) -> str:
    header = progress.header
    holes = ",".join([f"{first}-{end}" for first, end in progress.holes]) if progress.holes else ""
    return (
        f"PROGRESS {CODE_NAMES['status'][header.status]} packet={header.packet_id} "
        f"cumulative={header.cumulative_element} credit={header.credit_intervals}"
        f"{' COMPLETE' * header.flags}{holes and ' holes=' + holes}"
    )


def _control_text(control: ControlFrame) -> str:
    header = control.header
    command, status = header.control_command, header.control_status
    kind, text = CODE_NAMES["control_command"][command], f"transaction={header.transaction_id}"
    if command == Command.STAGE:
        record = context_in(control.body).record
        role, collective, accumulator, output = (
            CODE_NAMES[name][getattr(record, name)]
            for name in ("role", "collective", "accumulator", "output_policy")
        )
        return (
            f"{kind} {text} {role} {collective} children={record.child_count} "
            f"N={record.element_count} {accumulator} W={record.kulisch_bits} output={output}"
        )
    if command == Command.CAPS_RESPONSE:
        page = f"{header.fragment_index + 1}/{header.fragment_count}"
        return f"{kind} {text} page={page} records={len(control.capabilities())}"
    if command == Command.ACK or status:
        return f"{kind} {CODE_NAMES['control_status'].get(status, f'status={status}')} {text}"
    return f"{kind} {text}"
