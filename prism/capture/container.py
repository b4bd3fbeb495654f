"""Finds the records of a pcap or pcapng stream, megabytes at a time.

Records stay where they were read, as offsets into one buffer, which is what the batch codec works
on. Scapy's readers copy each record, and take a cut record header for a clean end.
"""

import gzip
import io
import select
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prism.errors import InputError
from prism.exact.formats import Array
from prism.wire.batch import rows_at

CHUNK_BYTES = 8 << 20
SLACK = 128  # readable bytes after the last record, so that headers can be gathered unchecked
_MOST_RECORDS = 32768  # in one chunk
_LARGEST_RECORD = 16 << 20
_PCAP_MAGICS = {0xA1B2C3D4: 10**6, 0xA1B23C4D: 10**9}  # with the ticks in a second
_SECTION, _INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _PACKET = 0x0A0D0D0A, 1, 2, 3, 6
_SMALLEST_BLOCK = {_SECTION: 28, _INTERFACE: 20, _OLD_PACKET: 32, _SIMPLE_PACKET: 16, _PACKET: 32}
_NUMBERED_BLOCKS = {9, 0xBAD, 0x4000_0BAD}  # no packets, but Wireshark gives them frame numbers
_BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_NO_LINK = -1


class Interface(NamedTuple):
    link_type: int
    fcs_bytes: int = 0
    ticks_per_second: int = 10**6
    offset_seconds: int = 0


class Records(NamedTuple):
    buffer: Array
    offsets: Array
    lengths: Array  # as captured
    wire_lengths: Array
    times: Array  # nanoseconds since 1970
    link_types: Array
    fcs_bytes: Array
    interfaces: Array


class Container:
    """Iterates over `Records`. Afterwards `damage` says why the file ended early, if it did."""

    def __init__(self, file: io.BufferedReader, name: str) -> None:
        self.damage = ""
        self._name, self._raw = name, file
        self._live = not file.seekable()
        zipped = file.peek(1)[:1] == b"\x1f"
        self._file: io.BufferedIOBase = gzip.GzipFile(fileobj=file) if zipped else file
        self._order = "<"
        self._interfaces: list[Interface] = []
        self._section_start = 0

    def __iter__(self) -> Iterator[Records]:
        pending, walk, ended = np.empty(0, np.uint8), None, False
        while not ended:
            buffer, size, ended = self._fill(pending)
            start = 0
            if walk is None and (size >= 24 or ended):
                is_pcapng = buffer[:4].tobytes() == _SECTION.to_bytes(4, "big")
                walk = self._walk_pcapng if is_pcapng else self._walk_pcap
                start = 0 if is_pcapng else self._read_pcap_header(buffer[:size])
            while walk:
                records, start, fault = walk(buffer, start, size)
                if len(records.offsets):
                    yield records
                if fault:
                    self.damage = fault
                    return
                if len(records.offsets) < _MOST_RECORDS:
                    break
            pending = buffer[start:size]
        if len(pending):
            self.damage = self.damage or "the file ends in the middle of a record"

    def _fill(self, pending: Array) -> tuple[Array, int, bool]:
        """A new buffer that starts with `pending`, the bytes in it, and whether input has ended."""
        size = len(pending)
        buffer = np.empty(size + CHUNK_BYTES + SLACK, np.uint8)
        buffer[:size] = pending
        room, ended = buffer.data[:-SLACK], False
        try:
            while size < len(room) and not ended:
                data = self._file.read1(min(len(room) - size, 1 << 18))
                room[size : size + len(data)] = data
                size, ended = size + len(data), not data
                # A live capture is handed on as soon as its writer pauses.
                paused = self._live and not select.select([self._raw], [], [], 0.005)[0]
                if paused and self._file is self._raw:
                    break
        except EOFError, zlib.error, gzip.BadGzipFile:
            self.damage, ended = "the compressed data is cut short or damaged", True
        buffer[size : size + SLACK] = 0
        return buffer[: size + SLACK], size, ended

    def _read_pcap_header(self, data: Array) -> int:
        for order in "<>" if len(data) >= 24 else "":
            magic, link = struct.unpack_from(f"{order}I16xI", data.data)
            if magic in _PCAP_MAGICS:
                self._order = order
                fcs_bytes = 2 * (link >> 28) if link & 0x0400_0000 else 0
                self._interfaces = [Interface(link & 0xFFFF, fcs_bytes, _PCAP_MAGICS[magic])]
                return 24
        what = "is not a pcap or pcapng capture, plain or gzipped" if len(data) else "is empty"
        raise InputError(f"{self._name} {what}")

    def _walk_pcap(self, buffer: Array, at: int, size: int) -> tuple[Records, int, str]:
        unpack, data = struct.Struct(f"{self._order}8xI").unpack_from, buffer.data
        starts, fault = [], ""
        for _ in range(_MOST_RECORDS):
            end = at + 16 + unpack(data, at)[0]
            if end > size:
                if at + 16 <= size and end - at > _LARGEST_RECORD:
                    fault = f"the file is damaged: a record claims {end - at - 16:,} bytes"
                break
            starts.append(at)
            at = end
        offsets = np.array(starts, np.int64)
        seconds, ticks, lengths, wire_lengths = self._words(buffer, offsets, 4)
        link_type, fcs_bytes, rate, _ = self._interfaces[0]
        constants = (np.full(len(starts), each) for each in (link_type, fcs_bytes, 0))
        times = seconds * 10**9 + ticks * (10**9 // rate)
        return Records(buffer, offsets + 16, lengths, wire_lengths, times, *constants), at, fault

    def _words(self, buffer: Array, offsets: Array, count: int) -> Array:
        return rows_at(buffer, offsets, 4 * count).view(f"{self._order}u4").astype(np.int64).T

    def _walk_pcapng(self, buffer: Array, at: int, size: int) -> tuple[Records, int, str]:
        parts: list[Records] = []
        starts: list[int] = []
        fault, data, room = "", buffer.data, _MOST_RECORDS
        unpack = struct.Struct(f"{self._order}II").unpack_from
        while room and at + 12 <= size:
            kind, length = unpack(data, at)
            if kind == _SECTION:
                parts.append(self._packets(buffer, starts))
                starts, self._section_start = [], len(self._interfaces)
                self._order = _BYTE_ORDERS.get(bytes(data[at + 8 : at + 12]), "")
                if not self._order:
                    raise InputError(f"{self._name} has a damaged pcapng section header")
                unpack = struct.Struct(f"{self._order}II").unpack_from
                kind, length = unpack(data, at)
            if length & 3 or not _SMALLEST_BLOCK.get(kind, 12) <= length <= _LARGEST_RECORD:
                fault = f"the file is damaged: a block claims {length:,} bytes"
                break
            if at + length > size:
                break
            if kind in (_PACKET, _SIMPLE_PACKET, _OLD_PACKET) or kind in _NUMBERED_BLOCKS:
                starts.append(at)
                room -= 1
            elif kind == _INTERFACE:
                self._interfaces.append(self._interface(bytes(data[at + 8 : at + length - 4])))
            at += length
        parts.append(self._packets(buffer, starts))
        columns = [np.concatenate(column) for column in list(zip(*parts, strict=True))[1:]]
        return Records(buffer, *columns), at, fault

    def _interface(self, body: bytes) -> Interface:
        options, at = {}, 8
        while at + 4 <= len(body):
            code, length = struct.unpack_from(f"{self._order}HH", body, at)
            options[code] = body[at + 4 : at + 4 + length]
            at += 4 + (length + 3 & ~3)
        resolution, fcs = (options.get(9) or b"\6")[0], (options.get(13) or b"\0")[0]
        ticks = 2 ** (resolution & 0x7F) if resolution & 0x80 else 10**resolution
        offset = 0
        if len(options.get(14, b"")) == 8:
            (offset,) = struct.unpack(f"{self._order}q", options[14])
        (link_type,) = struct.unpack_from(f"{self._order}H", body)
        # Writers disagree on whether the FCS length counts bits or bytes.
        return Interface(link_type, 4 * (fcs in (4, 32)), min(ticks, 2**62), offset % 2**32)

    def _packets(self, buffer: Array, starts: list[int]) -> Records:
        at = np.array(starts, np.int64)
        kinds, sizes, ids, high, low, lengths, wire_lengths = self._words(buffer, at, 7)
        simple = kinds == _SIMPLE_PACKET
        header = np.where(simple, 12, 28)
        wire_lengths = np.where(simple, ids, wire_lengths)
        lengths = np.minimum(np.where(simple, ids, lengths), sizes - header - 4).clip(0)
        old_ids = ids & 0xFFFF if self._order == "<" else ids >> 16
        ids = np.select([kinds == _PACKET, kinds == _OLD_PACKET, simple], [ids, old_ids, 0], 2**32)
        table = np.array([*self._interfaces[self._section_start :], Interface(_NO_LINK)], np.int64)
        link_types, fcs_bytes, rates, epochs = table[np.minimum(ids, len(table) - 1)].T
        seconds, ticks = np.divmod(np.where(simple, 0, high << 32 | low), rates)
        times = (seconds + epochs) * 10**9 + np.rint(ticks * (1e9 / rates)).astype(np.int64)
        links = link_types, fcs_bytes, ids + self._section_start
        return Records(buffer, at + header, lengths, wire_lengths, times, *links)
