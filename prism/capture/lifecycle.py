"""What an operation's CONTROL frames say: which nodes hold which context, and how it ended."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache

from prism.capture.findings import UNCHECKED, Findings
from prism.capture.names import mac_text, status_name
from prism.capture.operations import Mark, Operation, Sighting, context_in
from prism.capture.reader import UNKNOWN_MAC
from prism.errors import FrameError
from prism.exact.formats import KULISCH_BITS
from prism.protocol.admission import Station, admit
from prism.protocol.bindings import check_control
from prism.protocol.profile import SOFTWARE
from prism.wire.codes import CONTROL_ENDPOINT, MTUS, Command, ControlStatus
from prism.wire.context import check_catalog, read_page
from prism.wire.frames import check_mtu

# Only what no node may accept is a fault, whatever its limits.
_BOUNDLESS = replace(SOFTWARE, mtus=tuple(MTUS), window_bytes=2**32)
_PORTS = (MTUS[-1],) * 2**16
FROM_NODES = (Command.ACK, Command.COMPLETE, Command.CAPS_RESPONSE)


@dataclass
class Life:
    stages: dict[bytes, Sighting] = field(default_factory=dict)  # by the MAC of the node
    commits: dict[bytes, Mark | None] = field(default_factory=dict)  # None if its time is unknown
    refusals: dict[bytes, str] = field(default_factory=dict)
    commands: set[int] = field(default_factory=set)


def follow(operation: Operation, findings: Findings) -> Life:
    return _Exchanges(operation, findings).life


class _Exchanges:
    def __init__(self, operation: Operation, findings: Findings) -> None:
        self.life = life = Life()
        self._findings, self._has_streams = findings, bool(operation.streams)
        self._sent: defaultdict[int, list[Sighting]] = defaultdict(list)
        self._requests: defaultdict[tuple[bytes, int], list[Sighting]] = defaultdict(list)
        self._acks: defaultdict[tuple[bytes, int], list[Sighting]] = defaultdict(list)
        for sighting in operation.controls.values():
            header = sighting.header
            self._sent[header.control_command].append(sighting)
            if header.control_command == Command.ACK:
                self._acks[header.source_mac, header.transaction_id].append(sighting)
            elif header.control_command not in FROM_NODES:
                self._requests[header.destination_mac, header.transaction_id].append(sighting)
        life.commands.update(self._sent)
        for node, stage in _addressed(self._sent[Command.STAGE], operation):
            self._stage(node, stage)
        for sighting in operation.controls.values():
            self._check_addresses(sighting)
        for commit in self._sent[Command.COMMIT]:
            node = commit.header.destination_mac
            for each in [*life.stages, *life.refusals] if node == UNKNOWN_MAC else [node]:
                self._commit(each, commit)
        self._check_acks()
        if Command.CAPS_RESPONSE in self._sent:
            self._check_pages(self._sent[Command.CAPS_RESPONSE])

    def _answer(self, node: bytes, request: Sighting) -> tuple[Sighting | None, str]:
        """The OK that can only be this request's, and the refusal if the node did refuse."""
        transaction = request.header.transaction_id
        acks = self._acks.get((node, transaction), [])
        for ack in acks:
            if ack.header.control_status == ControlStatus.OK:
                rivals = self._requests[request.header.destination_mac, transaction]
                same = [r.header.control_command == request.header.control_command for r in rivals]
                certain = all(same) and (len(rivals) == 1 or rivals[0] is request)
                return ack if certain else None, ""
        if not acks:
            return None, ""
        status = acks[0].header.control_status
        if status == ControlStatus.BAD_STATE and request.count > 1:
            return None, ""  # hardware runs a repeat again, so the first may have worked
        return None, status_name(status)

    def _stage(self, node: bytes, stage: Sighting) -> None:
        life, (ok, refusal) = self.life, self._answer(node, stage)
        if refusal:
            if node not in life.stages:
                life.refusals[node] = refusal
            return
        if node in life.stages and not (ok and not self._answer(node, life.stages[node])[0]):
            return
        record = context_in(stage.body).record
        flaw = _flaw(stage.body, node, stage.header.source_mac)
        if flaw and (ok or self._has_streams):
            taken = f"frame {ok.mark.number} accepts" if ok else "streams use"
            message = f"{taken} a context that a node must refuse with {flaw}"
            self._findings.add(stage.mark.number, "ADMISSION", message)
        if record.kulisch_bits not in KULISCH_BITS:
            return
        try:
            check_mtu(stage.size, record.mtu)
        except FrameError as error:
            self._findings.add(stage.mark.number, error.rule, error.detail)
        life.stages[node] = stage
        life.refusals.pop(node, None)

    def _commit(self, node: bytes, commit: Sighting) -> None:
        life, (ok, refusal) = self.life, self._answer(node, commit)
        if ok and node in life.refusals:
            message = f"the node accepts COMMIT, though it answered STAGE {life.refusals[node]}"
            self._findings.add(ok.mark.number, "CONTROL", message)
        elif not refusal:
            life.commits.setdefault(node, commit.mark)

    def _check_addresses(self, sighting: Sighting) -> None:
        header, number = sighting.header, sighting.mark.number
        from_node = header.control_command in FROM_NODES
        stage = self.life.stages.get(header.source_mac if from_node else header.destination_mac)
        if not from_node:
            try:
                manager = (stage or sighting).header.source_mac
                check_control(header, header.destination_mac, manager)
            except FrameError as error:
                self._findings.add(number, error.rule, error.detail)
        elif header.control_command == Command.CAPS_RESPONSE:
            return
        elif not header.source_endpoint == header.destination_endpoint == CONTROL_ENDPOINT:
            self._findings.add(number, "CONTROL", "the frame is not between the control endpoints")
        elif stage and header.destination_mac not in (stage.header.source_mac, UNKNOWN_MAC):
            self._findings.add(number, "CONTROL", "the frame is not addressed to the manager")

    def _check_acks(self) -> None:
        for (node, transaction), acks in self._acks.items():
            asked = self._requests
            if (node, transaction) in asked or (UNKNOWN_MAC, transaction) in asked:
                continue
            if node in self.life.stages and self._has_streams:
                self.life.commits.setdefault(node, None)
                message = (
                    f"ACK from {mac_text(node)} answers transaction {transaction}, "
                    "which is not in the capture"
                )
                self._findings.add(acks[0].mark.number, UNCHECKED, message)

    def _check_pages(self, pages: Iterable[Sighting]) -> None:
        responses: defaultdict[tuple[bytes, int, int], dict[int, Sighting]] = defaultdict(dict)
        for page in pages:
            header = page.header
            response = header.source_mac, header.transaction_id, header.fragment_count
            responses[response].setdefault(header.fragment_index, page)
        for parts in responses.values():
            try:
                check_catalog(record for page in parts.values() for record in read_page(page.body))
            except FrameError as error:
                number = max(page.mark.number for page in parts.values())
                self._findings.add(number, error.rule, f"across the pages, {error.detail}")


@lru_cache(1024)
def _flaw(body: bytes, node: bytes, manager: bytes) -> str:
    port = context_in(body).record.manager_port
    status, reason, _ = admit(body, Station(_BOUNDLESS, node, manager, port, _PORTS))
    return f"{status.name}: {reason}" if status else ""


def _addressed(stages: list[Sighting], operation: Operation) -> list[tuple[bytes, Sighting]]:
    """Each STAGE with its node. A cooked capture does not name the node, but the tree does."""
    known = [
        (s.header.destination_mac, s) for s in stages if s.header.destination_mac != UNKNOWN_MAC
    ]
    if len(known) == len(stages):
        return known
    bodies = {stage.body for _, stage in known}
    waiting = {s.body: context_in(s.body) for s in stages if s.body not in bodies}
    controls = [sighting.header for sighting in operation.controls.values()]
    speakers = {header.source_mac for header in controls if header.control_command in FROM_NODES}
    speakers |= {route.source_mac for route in operation.streams}
    speakers |= {route.destination_mac for route in operation.answers}
    bindings = [context_in(stage.body) for stage in stages]
    children = {child.peer_mac for context in bindings for child in context.children}
    parents = {context.parent.peer_mac for context in bindings if context.parent}
    nodes = {stage.body: node for node, stage in known}
    tops = [body for body, context in waiting.items() if not context.parent]
    if tops:
        candidates = (parents - children) or (speakers - children)
    else:  # the capture shows a branch, whose top has a parent that is nobody's child here
        tops = [b for b, c in waiting.items() if c.parent and c.parent.peer_mac not in children]
        candidates = speakers - children - {waiting[top].bindings[0].peer_mac for top in tops}
    if len(tops) == len(candidates) == 1:
        nodes[tops[0]] = candidates.pop()
    below = defaultdict(list)
    for body, context in waiting.items():
        if context.parent:
            below[context.parent.peer_mac, context.parent.peer_endpoint].append(body)
    found = list(nodes.items())
    for body, node in found:
        for child in context_in(body).children:
            found += [(b, child.peer_mac) for b in below.pop((node, child.local_endpoint), [])]
    nodes = dict(found)
    unknown = [stage for stage in stages if stage.header.destination_mac == UNKNOWN_MAC]
    return known + [(nodes[stage.body], stage) for stage in unknown if stage.body in nodes]
