"""Replays one operation: its CONTROL, each request awaited, around its streams."""

import heapq
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from prism.capture.examination import Examination
from prism.capture.findings import UNCHECKED, Findings
from prism.capture.lifecycle import FROM_NODES
from prism.capture.loader import frames_in
from prism.capture.names import mac_text, status_name
from prism.capture.operations import ENDINGS, Operation, Sighting
from prism.capture.reader import UNKNOWN_MAC
from prism.capture.replay_link import Bench
from prism.capture.replay_rewrite import Rewriter
from prism.capture.replay_streams import Streams
from prism.capture.runs import Assumptions
from prism.errors import FrameError
from prism.protocol.machine import NEVER, Hop
from prism.protocol.sender import RoundTrip
from prism.wire.codes import Command, ControlStatus, Opcode
from prism.wire.frames import LARGEST_MTU, control_frame, read_control, read_prefix
from prism.wire.layout import CONTROL, ControlHeader
from prism.wire.train import Parcel

_RESEND_PAUSE = 0.1
_QUIET = 0.3  # the wait for an answer that the capture does not promise
_RENEWAL_PAUSE = 5.0
_CLEANUP_TRANSACTION = 0xFFFF_FFFF
_MOST_LOOSE_FRAMES = 100_000
_ANSWERS = (Command.ACK, Command.CAPS_RESPONSE)


@dataclass
class Session:
    """What the operations of one replay share."""

    bench: Bench
    rewriter: Rewriter
    findings: Findings
    timeout: float
    nodes: set[bytes]  # as recorded
    round_trip: RoundTrip | None = field(default_factory=RoundTrip)
    due: Callable[[int], float] = lambda _: 0.0  # from a recorded time to the monotonic clock
    listener: Callable[[Parcel, Hop], None] | None = None
    _loose: list[tuple[int, int, bytes]] = field(default_factory=list)
    _order: count[int] = field(default_factory=count)
    loose_sent = 0

    def keep(self, number: int, frame: bytes) -> None:
        """Takes a frame that is invalid or bound to nothing, to be sent once as it is."""
        if frame[6:12] not in self.nodes and len(self._loose) < _MOST_LOOSE_FRAMES:
            heapq.heappush(self._loose, (number, next(self._order), frame))

    def send_loose(self, before: float) -> None:
        while self._loose and self._loose[0][0] < before:
            frame = self.rewriter.frame(heapq.heappop(self._loose)[2])
            self.bench.send([(frame, self.bench.hop(frame[:6]))])
            self.loose_sent += 1

    def pause(self, until: float) -> None:
        while time.monotonic() < until:
            self.bench.wait(until, self.listener or (lambda parcel, hop: None))

    def ask(self, requests: list[bytes], patience: float, port: int = 0) -> ControlHeader | None:
        """Sends requests again and again, until one of them is answered."""
        asked = [ControlHeader._make(CONTROL.unpack_from(frame)) for frame in requests]
        awaited = {(each.destination_mac, each.key, each.transaction_id) for each in asked}
        answers: list[ControlHeader] = []

        def receive(parcel: Parcel, hop: Hop) -> None:
            with suppress(FrameError):
                if isinstance(parcel, bytes) and read_prefix(parcel)[0] == Opcode.CONTROL:
                    header = read_control(parcel, LARGEST_MTU).header
                    is_awaited = (header.source_mac, header.key, header.transaction_id) in awaited
                    if is_awaited and header.control_command in _ANSWERS:
                        answers.append(header)
            if self.listener:
                self.listener(parcel, hop)

        give_up = time.monotonic() + patience
        while not answers and (now := time.monotonic()) < give_up:
            self.bench.send([(frame, self.bench.hop(frame[:6], port)) for frame in requests])
            again = min(give_up, now + _RESEND_PAUSE)
            while not answers and time.monotonic() < again:
                self.bench.wait(again, receive)
        return answers[0] if answers else None


class Rerun:
    def __init__(self, operation: Operation, session: Session) -> None:
        self._session, self._operation = session, operation
        survey = Examination(operation, Assumptions(), Findings())
        survey.run()
        reading = Findings()
        reading.on_invalid = session.keep
        self.recorded = Examination(operation, Assumptions(), reading)
        self.key = session.rewriter.new_key(operation.key)
        self.compared, self.is_silent = 0, False
        topology = survey.topology
        self._is_whole = bool(topology.record) and any(not j.partial for j in topology.junctions)
        length = topology.record.element_count if topology.record else 0
        inputs = [survey.readers.get(route) for route in topology.sources]
        has_inputs = all(each and each.covered == length and not each.void for each in inputs)
        self._expects_result = has_inputs and survey.outcome in ("completed", "incomplete")
        self._installed: dict[bytes, bytes] = {}  # the manager's MAC for each node, as recorded
        self._commits: list[bytes] = []
        self._has_failed = False
        self._statuses: dict[tuple[bytes, int], set[int]] = {}
        for sighting in operation.controls.values():
            if (header := sighting.header).control_command in _ANSWERS:
                place = header.source_mac, header.transaction_id
                self._statuses.setdefault(place, set()).add(header.control_status)

    def run(self) -> None:
        session, operation, topology = self._session, self._operation, self.recorded.topology
        session.findings.key = self.recorded.key
        self._keep_loose_frames()
        requests = [
            (frame, sighting)
            for frame, sighting in operation.controls.items()
            if sighting.header.control_command not in FROM_NODES
        ]
        has_streams = bool(self.recorded.streams.keys() & topology.sources)
        if has_streams and not self._is_whole:
            message = "the capture does not hold the STAGE of the tree's root, so it cannot be run"
            session.findings.add(operation.start.number, UNCHECKED, message)
            return
        endings = [
            each for each in requests if has_streams and each[1].header.control_command in ENDINGS
        ]
        try:
            self._send_requests([each for each in requests if each not in endings])
            if has_streams and not self._has_failed:
                self._run_streams()
            self._send_requests(endings)
            session.send_loose(operation.last_number + 1)
        finally:
            for node, manager in self._installed.items():
                frame = control_frame(
                    node, manager, operation.key, _CLEANUP_TRANSACTION, Command.ABORT
                )
                session.ask([session.rewriter.frame(frame)], _QUIET)
            session.listener = session.findings.key = None

    def _keep_loose_frames(self) -> None:
        topology, operation = self.recorded.topology, self._operation
        for route, stream in operation.streams.items():
            if route not in topology.aliases and route.opcode == Opcode.DATA:
                for number, frame in frames_in(stream, operation.spool):
                    self._session.keep(number, frame)

    def _send_requests(self, requests: list[tuple[bytes, Sighting]]) -> None:
        for frame, sighting in requests:
            for node in self._nodes_of(sighting):
                if not self._has_failed:
                    self._session.pause(self._session.due(sighting.mark.time))
                    self._session.send_loose(sighting.mark.number)
                    self._request(node, node + frame[6:], sighting)

    def _nodes_of(self, request: Sighting) -> list[bytes]:
        header, stages = request.header, self.recorded.life.stages
        if header.destination_mac != UNKNOWN_MAC:
            return [header.destination_mac]
        if header.control_command == Command.STAGE:
            return [node for node, stage in stages.items() if stage is request]
        answered = [node for node, answer in self._statuses if answer == header.transaction_id]
        return answered or list(stages)

    def _request(self, node: bytes, frame: bytes, sighting: Sighting) -> None:
        session, header, life = self._session, sighting.header, self.recorded.life
        command, recorded = (
            header.control_command,
            self._statuses.get((node, header.transaction_id)),
        )
        if command in ENDINGS and node in life.stages and node not in self._installed:
            return
        if command == Command.RELEASE and node in life.stages and not self._expects_result:
            return  # it would be refused, so ABORT takes its place
        stage = life.stages.get(node)
        context = self.recorded.topology.contexts.get(node)
        port = session.rewriter.port(context.record.manager_port) if context else 0
        is_needed = sighting is stage or (
            command == Command.COMMIT and life.commits.get(node) == sighting.mark
        )
        live = session.rewriter.frame(frame)
        if sighting is stage:
            self._installed[node] = header.source_mac
        answer = session.ask([live], session.timeout if recorded or is_needed else _QUIET, port)
        what = f"{Command(command).name} at {mac_text(live[:6])}"
        if answer is None:
            if recorded or is_needed:
                self.is_silent = True
                self._fail(sighting.mark.number, f"{what} got no answer in {session.timeout:g} s")
        elif command == Command.CAPS_QUERY:
            pass
        elif answer.control_status == ControlStatus.OK:
            if command == Command.STAGE:
                self._installed[node] = header.source_mac
            elif command == Command.COMMIT:
                self._commits.append(live)
            elif command in ENDINGS:
                self._installed.pop(node, None)
            if recorded and ControlStatus.OK not in recorded and command not in ENDINGS:
                message = f"{what} is accepted, but was refused with {status_name(min(recorded))}"
                session.findings.add(sighting.mark.number, UNCHECKED, message)
        elif is_needed or (stage and command in ENDINGS and ControlStatus.OK in (recorded or ())):
            self._fail(
                sighting.mark.number, f"{what} is refused with {status_name(answer.control_status)}"
            )

    def _fail(self, number: int | None, message: str) -> None:
        self._has_failed = True
        self._session.findings.add(number, "SWITCH", message)

    def _run_streams(self) -> None:
        session = self._session
        streams = Streams(
            self.recorded, self.key, session.bench, session.rewriter, session.round_trip
        )
        session.listener = streams.receive
        progress, advanced = -1, time.monotonic()
        renewal = advanced + _RENEWAL_PAUSE
        while True:
            now = time.monotonic()
            session.send_loose(min(streams.next_number, self._operation.last_number))
            deadline, next_due = streams.poll(session.due, now)
            if streams.has_all_results or streams.void:
                break
            if streams.progress != progress or next_due != NEVER:
                progress, advanced = streams.progress, now
            give_up = advanced + (session.timeout if self._expects_result else _QUIET)
            if now >= give_up:
                break
            if now >= renewal and session.round_trip:  # a repeated COMMIT renews the lease
                session.bench.send([(each, session.bench.hop(each[:6])) for each in self._commits])
                renewal = now + _RENEWAL_PAUSE
            session.bench.wait(min(deadline, next_due, give_up), streams.receive)
        self.compared = streams.report(session.findings)
        if self._expects_result and streams.void:
            self._fail(None, "it sent ACCUMULATION_INEXACT")
        elif self._expects_result and not streams.has_all_results:
            self._fail(None, f"after {session.timeout:g} s without progress, {streams.shortfall()}")
