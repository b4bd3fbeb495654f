"""Sends a capture's manager and rank side to live switches, and compares what comes back."""

import shutil
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple

from prism.capture.examination import verdict
from prism.capture.findings import UNCHECKED, Findings
from prism.capture.lifecycle import FROM_NODES, follow
from prism.capture.names import key_text, mac_text, parse_key
from prism.capture.operations import context_in
from prism.capture.reader import UNKNOWN_MAC, Capture
from prism.capture.replay_link import Bench
from prism.capture.replay_operation import Rerun, Session
from prism.capture.replay_rewrite import Rewriter
from prism.capture.sorter import Sorter
from prism.capture.target import open_toward, udp_address
from prism.cluster.spec import SwitchSpec
from prism.errors import InputError, LinkError
from prism.files import replacing
from prism.links import REAL_LINKS, open_link
from prism.protocol.machine import NEVER
from prism.wire.codes import (
    ETHERNET_HEADER_BYTES,
    MANAGER_MAC,
    NODE_MAC,
    Command,
    Opcode,
    mac_bytes,
)
from prism.wire.frames import control_frame
from prism.wire.layout import KEY

_MOST_OWN_SWITCHES = 256
_LAST_ANSWERS = 0.05  # how long to wait for what frames that are sent blindly may cause


@dataclass(frozen=True)
class Options:
    targets: Sequence[str] = ()  # an address, or MAC=ADDRESS for each switch of a tree
    link: str = "udp"
    profile: str = "software"  # of the switches that are started if there is no target
    backend: str = "numpy"
    switch_mac: str | None = None
    manager_mac: str | None = None
    macs: Sequence[str] = ()  # OLD=NEW
    key: str | None = None
    keeps_keys: bool = False
    loops: int = 1  # 0 for ever
    speed: float = 1.0  # infinite for top speed
    timeout: float = 5.0
    capture: Path | None = None


class Replayed(NamedTuple):
    key: str
    live_key: str
    compared: int
    verdict: str


@dataclass
class _Survey:
    """What a first reading of the capture shows."""

    nodes: dict[bytes, None] = field(default_factory=dict)
    managers: dict[bytes, None] = field(default_factory=dict)
    mtu: int = 0  # the largest that a frame or a context needs
    mtu_frame: int = 0
    start_time: float = NEVER

    def need(self, mtu: int, number: int) -> None:
        if mtu > self.mtu:
            self.mtu, self.mtu_frame = mtu, number


class Replay:
    """Iterate over `operations()`. The totals are final after that."""

    def __init__(self, path: Path | str, options: Options) -> None:
        self.findings = Findings()
        self.frames_sent = self.sent_blindly = self.compared = 0
        self.notes: list[str] = []
        self._path, self._options = Path(path), options

    @property
    def verdict(self) -> str:
        return verdict(self.findings.faults, self.findings.unchecked)

    def operations(self) -> Iterator[Replayed]:
        options = self._options
        if options.link not in REAL_LINKS:
            raise InputError(f"a replay needs one of the links {', '.join(REAL_LINKS)}")
        if options.link == "ethernet" and len(options.targets) != 1:
            raise InputError("on the ethernet link, give --target once: the interface to send on")
        with ExitStack() as stack:
            path = _rereadable(self._path, stack)
            survey = self._survey(path)
            if not survey.mtu:
                self.findings.add(None, UNCHECKED, "the capture has no PRISM frames to send")
                return
            session = self._connect(survey, stack)
            # Ctrl-C is how a replay that loops for ever is meant to end.
            with suppress(*[KeyboardInterrupt] * (not options.loops)):
                for _ in range(options.loops) if options.loops else count():
                    if not (yield from self._replay_once(path, survey, session)):
                        break
                    session.rewriter.start_next_loop()
            if session.loose_sent:
                session.pause(time.monotonic() + _LAST_ANSWERS)
            self.frames_sent, self.sent_blindly = session.bench.frames_sent, session.loose_sent
        if not self.compared and self.verdict == "pass":
            self.findings.add(None, UNCHECKED, "no RESULT value was both recorded and received")

    def _replay_once(
        self, path: Path, survey: _Survey, session: Session
    ) -> Generator[Replayed, None, bool]:
        """Returns whether the switches still answer."""
        start, nanoseconds = time.monotonic(), 1e9 * self._options.speed
        session.due = lambda recorded: start + (recorded - survey.start_time) / nanoseconds
        reading, findings = Findings(), self.findings
        reading.on_invalid = session.keep
        for operation in Sorter(reading).operations(Capture(path)):
            before = findings.faults, findings.unchecked
            rerun = Rerun(operation, session)
            rerun.run()
            self.compared += rerun.compared
            result = verdict(findings.faults > before[0], findings.unchecked > before[1])
            if operation.streams or result != "pass":
                yield Replayed(rerun.recorded.key, key_text(rerun.key), rerun.compared, result)
            if rerun.is_silent:
                return False
        session.send_loose(NEVER)
        return True

    def _survey(self, path: Path) -> _Survey:
        survey, capture, findings = _Survey(), Capture(path), Findings()
        capture.name = Capture(self._path).name
        addressed: dict[bytes, None] = {}
        senders: dict[bytes, None] = {}

        def note_invalid(number: int, frame: bytes) -> None:
            survey.need(max(1, len(frame) - ETHERNET_HEADER_BYTES), number)

        findings.on_invalid = note_invalid
        for operation in Sorter(findings).operations(capture):
            survey.start_time = min(survey.start_time, operation.start.time)
            for node, stage in follow(operation, Findings()).stages.items():
                survey.nodes[node] = survey.managers[stage.header.source_mac] = None
                survey.need(context_in(stage.body).record.mtu, stage.mark.number)
            for sighting in operation.controls.values():
                survey.need(sighting.size - ETHERNET_HEADER_BYTES, sighting.mark.number)
                header = sighting.header
                if header.control_command in FROM_NODES:
                    survey.nodes[header.source_mac] = None
                else:
                    addressed[header.destination_mac] = None
                    senders[header.source_mac] = None
            for route, stream in operation.streams.items():
                survey.need(stream.longest - ETHERNET_HEADER_BYTES, stream.start.number)
                if route.opcode == Opcode.DATA:
                    addressed[route.destination_mac] = None
        addressed.pop(UNKNOWN_MAC, None)
        survey.nodes = survey.nodes or addressed or {mac_bytes(NODE_MAC): None}
        survey.managers = survey.managers or senders or {mac_bytes(MANAGER_MAC): None}
        if capture.damage:
            self.findings.add(capture.records + 1, UNCHECKED, capture.damage)
        for finding in findings.listed():
            if finding.rule == UNCHECKED:
                self.findings.append(finding)
        return survey

    def _connect(self, survey: _Survey, stack: ExitStack) -> Session:
        options = self._options
        interfaces = options.targets[0] if options.link == "ethernet" else None
        targets = {} if interfaces else _targets(options, list(survey.nodes))
        is_ours = not options.targets
        if is_ours and len(survey.nodes) > _MOST_OWN_SWITCHES:
            raise InputError(f"a replay starts at most {_MOST_OWN_SWITCHES} switches")
        # A switch that stays up remembers the keys of earlier runs, and would call ours stale.
        job_offset = 0 if is_ours or options.keeps_keys or options.key else time.time_ns()
        rewriter = Rewriter(parse_key(options.key or ""), job_offset, "," in (interfaces or ""))
        rewriter.macs = _mac_map(options, survey)
        toward = interfaces or next(iter(targets.values()), None)
        link = open_toward(options.link, toward) if toward else open_link(options.link)
        stack.enter_context(closing(link))
        if survey.mtu > min(link.port_mtus):
            raise InputError(
                f"frame {survey.mtu_frame} needs an MTU of {survey.mtu}, but the link carries "
                f"{min(link.port_mtus)}; nothing was sent"
            )
        scratch = options.capture and stack.enter_context(replacing(options.capture))
        bench = Bench(link, stack.enter_context(scratch.open("wb")) if scratch else None, stack)
        session = Session(bench, rewriter, self.findings, options.timeout, set(survey.nodes))
        for node in survey.nodes:
            if is_ours:
                spec = SwitchSpec(rewriter.mac(node), options.backend, options.profile)
                bench.start_switch(options.link, spec, rewriter.mac(next(iter(survey.managers))))
            else:
                bench.addresses[rewriter.mac(node)] = targets.get(node)
        for node in survey.nodes:
            self._greet(node, survey, session)
        return session

    def _greet(self, node: bytes, survey: _Survey, session: Session) -> None:
        """Finds a switch under its recorded addresses or the usual ones, and learns its kind."""
        rewriter, bench = session.rewriter, session.bench
        recorded = node, next(iter(survey.managers))
        pairs = [(rewriter.mac(node), rewriter.mac(recorded[1]))]
        usual = mac_bytes(NODE_MAC), mac_bytes(MANAGER_MAC)
        if len(survey.nodes) == 1 and self._options.targets and pairs[0] == recorded != usual:
            pairs.append(usual)
            bench.addresses[usual[0]] = bench.addresses[pairs[0][0]]
        key = KEY.pack(time.time_ns(), 0, 0, 0, 0)
        queries = [control_frame(*pair, key, n, Command.CAPS_QUERY) for n, pair in enumerate(pairs)]
        answer = session.ask(queries, session.timeout)
        if answer is None:
            place = bench.addresses[pairs[0][0]] or self._options.targets[0]
            tried = " or ".join(f"{mac_text(a)} managed by {mac_text(b)}" for a, b in pairs)
            raise LinkError(
                f"no switch at {place} answers as {tried}; "
                "name it with --switch-mac and --manager-mac"
            )
        if answer.transaction_id:
            rewriter.macs |= {node: usual[0], **dict.fromkeys(survey.managers, usual[1])}
            self.notes.append(f"the switch answers as {NODE_MAC}, so its frames are rewritten")
        if answer.control_command == Command.ACK:
            session.round_trip = None
            self.notes.append("the switch is hardware, so DATA is sent once and without credit")


def _rereadable(path: Path, stack: ExitStack) -> Path:
    """A replay reads its capture several times, which a pipe does not allow."""
    if str(path) != "-" and not path.is_fifo():
        return path
    copy = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    source = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
    shutil.copyfileobj(source, copy)
    copy.flush()
    return Path(copy.name)


def _targets(options: Options, nodes: list[bytes]) -> dict[bytes, str]:
    """The address of each recorded switch."""
    targets = {}
    for text in options.targets:
        mac, _, address = (part.strip() for part in text.rpartition("="))
        address = udp_address(address) if options.link == "udp" else address
        targets[mac_bytes(mac) if mac else nodes[0]] = address
    if targets and (targets.keys() != set(nodes) or len(options.targets) != len(nodes)):
        names = ", ".join(map(mac_text, nodes))
        raise InputError(f"give --target MAC=ADDRESS once for each recorded switch: {names}")
    return targets


def _mac_map(options: Options, survey: _Survey) -> dict[bytes, bytes]:
    macs = {}
    for text in options.macs:
        old, equals, new = text.partition("=")
        if not equals:
            raise InputError(f"{text!r} is not two MAC addresses, as OLD=NEW")
        macs[mac_bytes(old)] = mac_bytes(new)
    if options.switch_mac:
        if len(survey.nodes) > 1:
            raise InputError("the capture has several switches; rewrite each with --mac OLD=NEW")
        macs |= dict.fromkeys(survey.nodes, mac_bytes(options.switch_mac))
    # A switch trusts one manager, so all the recorded ones become one.
    first = next(iter(survey.managers))
    manager = mac_bytes(options.manager_mac) if options.manager_mac else macs.get(first, first)
    return macs | dict.fromkeys(survey.managers, manager)
