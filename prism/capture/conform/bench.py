"""One case's conversation with the switch. Every frame that comes is checked and kept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol

from prism.capture.names import status_name
from prism.capture.target import Target
from prism.errors import FrameError
from prism.protocol.profile import Profile, Tuple
from prism.wire.codes import (
    CONTROL_ENDPOINT,
    ETHERTYPE,
    SHORTEST_FRAME,
    Command,
    Opcode,
)
from prism.wire.frames import LARGEST_MTU, ControlFrame, control_frame, read_control, read_prefix
from prism.wire.layout import CONTROL, KEY, CapabilityRecord, ControlHeader

_BARRIER_OPERATION = 0xFFFF


class CaseFailedError(Exception):
    """The switch did what the specification does not allow."""


class CaseSkippedError(Exception):
    """The case is beyond the switch's limits, or the link's."""


def check(condition: object, complaint: str) -> None:
    if not condition:
        raise CaseFailedError(complaint)


def need(condition: object, what: str) -> None:
    if not condition:
        raise CaseSkippedError(f"needs {what}")


class Listener(Protocol):
    def take(self, opcode: int, frame: bytes) -> None: ...


@dataclass
class Setup:
    """What all the cases of a run share."""

    target: Target
    profile: Profile
    switch_mac: bytes
    manager_mac: bytes
    timeout: float
    job_id: int
    catalog: Mapping[Tuple, CapabilityRecord] = field(default_factory=dict)


class Bench:
    """Each case has a group ID of its own, so late frames of earlier cases are told apart."""

    def __init__(self, setup: Setup, group_id: int) -> None:
        self.setup, self.hardware = setup, setup.profile.hardware
        self.frames: list[tuple[float, bytes]] = []  # both ways, with their times
        self.answers: list[ControlFrame] = []  # those that no request has claimed
        self.completes: list[bytes] = []  # keys
        self.listeners: dict[bytes, Listener] = {}  # by key
        self._group_id = group_id
        self._operations, self._transactions = count(1), count(1)
        self._staged: dict[bytes, None] = {}
        self._unread: list[bytes] = []
        self._cleaning = False  # the verdict is in, so nothing more is judged

    def new_key(self) -> bytes:
        """Of a new family, with generations to spare on both sides."""
        return KEY.pack(self.setup.job_id, self._group_id, 5, next(self._operations), 5)

    def control(self, key: bytes, command: int, body: bytes = b"", **changes: Any) -> bytes:
        """A request with a new transaction ID. `changes` are to its header."""
        macs = self.setup.switch_mac, self.setup.manager_mac
        frame = control_frame(*macs, key, next(self._transactions), command, body=body)
        if command == Command.STAGE:
            self._staged[key] = None
        return CONTROL.pack(*_header(frame)._replace(**changes)) + frame[CONTROL.size :]

    def send(self, *frames: bytes) -> None:
        now = self.setup.target.now()
        self.frames += [(now, frame) for frame in frames]
        self.setup.target.send(frames)

    def listen(self, until: Callable[[], object], seconds: float) -> bool:
        target = self.setup.target
        latest = target.now() + seconds
        while not until():
            if self._unread:
                self._take(self._unread.pop(0))
                continue
            left = latest - target.now()
            # Even when the time is up, since it may be this process that was held up.
            self._unread = [frame for frame in target.receive(max(left, 0)) if self._is_ours(frame)]
            self.frames += [(target.now(), frame) for frame in self._unread]
            if left <= 0:
                while self._unread and not until():
                    self._take(self._unread.pop(0))
                return bool(until())
        return True

    def wait(self, until: Callable[[], object], what: str) -> None:
        check(self.listen(until, self.setup.timeout), f"no {what} in {self.setup.timeout:g} s")

    def answer_to(self, request: bytes) -> ControlFrame:
        """Waits for the next frame with a request's key and transaction ID, and claims it."""
        asked = _header(request)

        def matching() -> list[ControlFrame]:
            wanted = asked.key, asked.transaction_id
            return [a for a in self.answers if (a.header.key, a.header.transaction_id) == wanted]

        self.wait(matching, f"answer to {Command(asked.control_command).name}")
        self.answers.remove(answer := matching()[0])
        return answer

    def ask(self, request: bytes) -> int:
        self.send(request)
        answer = self.answer_to(request).header
        check(answer.control_command == Command.ACK, "the answer is not an ACK")
        return answer.control_status

    def expect(self, request: bytes, software: int | None, hardware: int | None = -1) -> None:
        """The status of the ACK, or None for silence. Hardware's is the same unless given."""
        status = hardware if self.hardware and hardware != -1 else software
        if status is None:
            self.send(request)
            self.settle()
            return
        seen, name = self.ask(request), Command(_header(request).control_command).name
        check(seen == status, f"{name} got {status_name(seen)}, not {status_name(status)}")

    def barrier(self) -> None:
        """An exchange that changes nothing: every node answers the ABORT of an unknown key."""
        key = KEY.pack(self.setup.job_id, self._group_id, 0, _BARRIER_OPERATION, 0)
        self.ask(self.control(key, Command.ABORT))

    def settle(self) -> None:
        """Returns once the switch has said all that earlier frames make it say at once.

        It may answer a batch's CONTROL before it sums the batch's DATA, so this takes two rounds.
        """
        self.barrier()
        self.barrier()
        for answer in self.answers:
            header = answer.header
            raise CaseFailedError(
                f"{Command(header.control_command).name} with {status_name(header.control_status)} "
                f"came for transaction {header.transaction_id}, where nothing should"
            )

    def capabilities(self, query: bytes) -> list[CapabilityRecord]:
        self.send(query)
        records: list[CapabilityRecord] = []
        pages = [self.answer_to(query)]
        total = pages[0].header.fragment_count
        pages += [self.answer_to(query) for _ in range(total - 1)]
        for index, page in enumerate(sorted(pages, key=lambda page: page.header.fragment_index)):
            header = page.header
            is_page = header.control_command == Command.CAPS_RESPONSE and not header.control_status
            check(is_page, "CAPS_QUERY got no pages; for an FPGA, choose its --profile")
            in_place = (header.fragment_index, header.fragment_count) == (index, total)
            check(in_place, f"page {index} of {total} is missing")
            records += page.capabilities()
        return records

    def clean(self) -> bool:
        """Aborts whatever may be installed, and tells whether the switch still answers."""
        self.listeners.clear()
        self._cleaning = True
        try:
            for key in self._staged:
                self.ask(self.control(key, Command.ABORT))
            self.barrier()
        except CaseFailedError:
            return False
        return True

    def _is_ours(self, frame: bytes) -> bool:
        """Whether it is from the switch, and not about an earlier case or somebody else's job."""
        if frame[6:14] != self.setup.switch_mac + ETHERTYPE.to_bytes(2):
            return False
        return len(frame) < SHORTEST_FRAME or KEY.unpack_from(frame, 16)[:2] == (
            self.setup.job_id,
            self._group_id,
        )

    def _take(self, frame: bytes) -> None:
        try:
            opcode, key = read_prefix(frame)
            if opcode == Opcode.CONTROL:
                self._take_control(read_control(frame, LARGEST_MTU))
            elif key in self.listeners:
                self.listeners[key].take(opcode, frame)
            else:
                check(self._cleaning, f"{Opcode(opcode).name} came for a key with no context")
        except FrameError as error:
            check(self._cleaning, f"the switch sent an invalid frame: {error}")

    def _take_control(self, control: ControlFrame) -> None:
        header = control.header
        ends = header.destination_mac, header.source_endpoint, header.destination_endpoint
        addressed = ends == (self.setup.manager_mac, CONTROL_ENDPOINT, CONTROL_ENDPOINT)
        check(addressed or self._cleaning, "CONTROL is not addressed to the manager's endpoint")
        if header.control_command != Command.COMPLETE:
            self.answers.append(control)
            return
        check(not self.hardware or self._cleaning, "hardware sends no COMPLETE")
        self.completes.append(header.key)


def _header(frame: bytes) -> ControlHeader:
    return ControlHeader._make(CONTROL.unpack_from(frame))
