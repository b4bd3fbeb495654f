"""Sorts a capture's frames into operations, and hands each over once it is over.

Frames are held here to the rules that need no context. All else waits for the whole operation, so
it does not matter if a merged capture shows an effect before its cause.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache

import numpy as np

from prism.capture.findings import UNCHECKED, Findings
from prism.capture.names import KEY_PLACE, OPCODE_PLACE, counted, key_text, keyless
from prism.capture.operations import EITHER, ENDINGS, Mark, Operation, Sighting, context_in
from prism.capture.reader import Batch, Capture
from prism.capture.sequences import sequences_in
from prism.capture.spool import Spool
from prism.errors import FrameError
from prism.protocol.bindings import answered_route
from prism.wire.codes import ETHERNET_HEADER_BYTES, SHORTEST_FRAME, VERSION, Command, Opcode
from prism.wire.frames import (
    LARGEST_MTU,
    ControlFrame,
    decode,
    read_control,
    read_prefix,
    read_progress,
    read_stream_header,
)
from prism.wire.layout import KEY
from prism.wire.train import Route, Train

FOREIGN = "another protocol on PRISM's EtherType, skipped"
_LINGER_RECORDS = 20_000  # how long a released operation waits for stragglers
_MOST_OPEN = 4096
_CONTROL, _PROGRESS = bytes([Opcode.CONTROL]), bytes([Opcode.PROGRESS])


class Sorter:
    def __init__(self, findings: Findings, mtu: int | None = None) -> None:
        self.frames = 0
        self._findings, self._mtu = findings, mtu or LARGEST_MTU
        self._spool = Spool()
        self._open: OrderedDict[bytes, Operation] = OrderedDict()  # the least recently seen first
        self._ending: OrderedDict[bytes, Operation] = OrderedDict()
        self._closed: list[Operation] = []
        self._foreign = 0

    def operations(self, capture: Capture) -> Iterator[Operation]:
        """Each operation's frames can be read until the next one is asked for."""
        cut_frames, first_cut = 0, 0
        with closing(self._spool):
            for batch in capture.batches():
                self.frames += len(batch)
                if batch.cut.any():
                    first_cut = first_cut or int(batch.numbers[batch.cut][0])
                    cut_frames += int(batch.cut.sum())
                    batch = batch[~batch.cut]
                yield from self._take(batch)
                held = (each.spooled_from for each in self._open.values())
                self._spool.forget_before(min(filter(None, held), default=self._spool.end) - 1)
            yield from sorted(self._open.values(), key=lambda operation: operation.start)
        if self._foreign:
            capture.notes[FOREIGN] = self._foreign
            self.frames -= self._foreign
        if cut_frames:
            message = f"the capture holds only the start of {counted(cut_frames, 'frame')}"
            self._findings.add(first_cut, UNCHECKED, f"{message}; capture again with tcpdump -s 0")

    def _take(self, batch: Batch) -> Iterator[Operation]:
        sequences = {int(each[0][0]): each for each in sequences_in(batch)}
        leads = np.ones(len(batch), bool)
        for members, _ in sequences.values():
            leads[members[1:]] = False
        leaders = batch[leads]
        columns = leaders.numbers.tolist(), leaders.times.tolist(), leaders.origins.tolist()
        marks = map(Mark._make, zip(*columns, strict=True))
        indices = np.flatnonzero(leads).tolist()
        for index, frame, mark in zip(indices, leaders.frames(), marks, strict=True):
            if index not in sequences:
                try:
                    self._take_frame(frame, mark)
                except FrameError as error:
                    self._refuse(frame, mark.number, error)
            else:
                members, train = sequences[index]
                self._take_sequence(frame, mark, batch[members], train)
            if self._closed:
                yield from self._closed
                self._closed.clear()
        if len(batch):
            self._close_quiet_operations(int(batch.numbers[-1]))
            yield from self._closed
            self._closed.clear()

    def _close_quiet_operations(self, number: int) -> None:
        while self._ending:
            key, operation = next(iter(self._ending.items()))
            if operation.last_number + _LINGER_RECORDS >= number:
                break
            self._close(key)

    def _close(self, key: bytes) -> None:
        self._ending.pop(key, None)
        self._closed.append(self._open.pop(key))

    def _operation(self, key: bytes, mark: Mark, last_number: int) -> Operation:
        operation = self._open.get(key)
        if operation is None:
            self._close_quiet_operations(mark.number)
            if len(self._open) >= _MOST_OPEN:
                self._close(next(iter(self._ending or self._open)))
            operation = self._open[key] = Operation(key, self._spool, mark)
        self._open.move_to_end(key)
        if operation.endings:
            self._ending.move_to_end(key)
        if last_number > operation.last_number:
            operation.last_number = last_number
        return operation

    def _refuse(self, frame: bytes, number: int, error: FrameError) -> None:
        key = frame[KEY_PLACE]
        if key not in self._open and is_foreign(frame):
            self._foreign += 1
        else:
            name = key_text(key) if len(key) == KEY.size else None
            self._findings.refuse(number, frame, error, name)

    def _take_frame(self, frame: bytes, mark: Mark) -> None:
        number, time, _ = mark
        opcode, size = frame[OPCODE_PLACE], len(frame)
        if opcode == _PROGRESS:
            route, told = _read_answer(keyless(frame), self._mtu)
            answers = self._operation(frame[KEY_PLACE], mark, number).answers_on(route, number)
            answers.table.add((number, time, *told))
            answers.frames += 1
            answers.bytes += size
        elif opcode == _CONTROL:
            self._take_control(frame, mark)
        else:
            route, first, end = _read_head(keyless(frame[:SHORTEST_FRAME]))
            stream = self._operation(frame[KEY_PLACE], mark, number).stream_on(route, mark)
            stream.rows.extend((first, number, time, self._spool.append(frame), size, 1, False))
            stream.count(1, size, size, end)

    def _take_sequence(self, lead: bytes, mark: Mark, frames: Batch, train: Train | None) -> None:
        is_progress = lead[OPCODE_PLACE] == _PROGRESS
        try:
            if is_progress:
                route = _read_answer(keyless(lead), self._mtu)[0]
            else:
                route = _read_head(keyless(lead[:SHORTEST_FRAME]))[0]
        except FrameError as error:
            for frame in frames:
                self._refuse(frame.data, frame.number, error)
            return
        operation = self._operation(lead[KEY_PLACE], mark, int(frames.numbers[-1]))
        if is_progress:
            operation.answers_on(route, mark.number).add_sequence(frames)
        else:
            operation.stream_on(route, mark).add_sequence(frames, train, self._spool)

    def _take_control(self, frame: bytes, mark: Mark) -> None:
        control = read_whole_control(keyless(frame), self._mtu)
        key, command = frame[KEY_PLACE], control.header.control_command
        if command == Command.STAGE:
            earlier = self._open.get(key)
            if earlier and earlier.is_over and earlier.streams:
                self._close(key)  # another run with the same key, as in captures joined end to end
        operation = self._operation(key, mark, mark.number)
        if sighting := operation.controls.get(frame):
            sighting.count += 1
        else:
            operation.controls[frame] = Sighting(control, len(frame), mark)
        if command in ENDINGS:
            operation.endings.add(control.header.transaction_id)
            operation.is_over = False
            self._ending[key] = operation
        elif command == Command.ACK:
            operation.is_over = control.header.transaction_id in operation.endings


@lru_cache(4096)
def _read_head(head: bytes) -> tuple[Route, int, int]:
    """The route of DATA or RESULT, and its range of elements."""
    read_prefix(head)
    route, header = read_stream_header(head)
    return route, header.first_element, header.first_element + header.element_count


@lru_cache(4096)
def _read_answer(frame: bytes, mtu: int) -> tuple[Route, tuple[int, ...]]:
    read_prefix(frame)
    header, holes = read_progress(frame, mtu)
    reach = max([end for _, end in holes], default=0)
    told = header.packet_id, header.cumulative_element, header.flags, reach
    return answered_route(header, EITHER), told


@lru_cache(1024)
def read_whole_control(frame: bytes, mtu: int) -> ControlFrame:
    """CONTROL with a valid body. Reading a context is dear, and the next to ask finds it cached."""
    read_prefix(frame)
    control = read_control(frame, mtu)
    if control.header.control_command == Command.STAGE:
        context_in(control.body)
    elif control.header.control_command == Command.CAPS_RESPONSE:
        control.capabilities()
    return control


def is_foreign(frame: bytes) -> bool:
    """Whether a frame is some other protocol's: its version is not all that is wrong with it."""
    at = ETHERNET_HEADER_BYTES
    if frame[at : at + 1] == bytes([VERSION]):
        return False
    with suppress(FrameError):
        decode(frame[:at] + bytes([VERSION]) + frame[at + 1 :])
        return False
    return True
