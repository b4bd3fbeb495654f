"""The manager's CONTROL traffic: capabilities, and each key from STAGE to RELEASE or ABORT."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from prism.errors import FrameError
from prism.protocol.hardware import BUILDS
from prism.protocol.machine import NEVER, Outbox
from prism.protocol.planner import Part, Site
from prism.protocol.profile import SOFTWARE, Profile
from prism.protocol.sender import RoundTrip
from prism.wire.codes import Command, ControlStatus
from prism.wire.context import check_catalog
from prism.wire.frames import LARGEST_MTU, ControlFrame, control_frame, read_control
from prism.wire.layout import KEY, CapabilityRecord

# An ACK does not name the command that it answers, so each has a transaction ID of its own.
TRANSACTIONS = {Command.STAGE: 1, Command.COMMIT: 2, Command.RELEASE: 4, Command.ABORT: 6}
_STAGE, _COMMIT, _RELEASE, _ABORT = TRANSACTIONS
_RENEWAL = SOFTWARE.lease / 3


@dataclass(slots=True, eq=False)
class Installation:
    """One key. `notify` gets None when it is committed everywhere, or why it is not usable."""

    key: bytes
    slot: int
    part: Part
    notify: Callable[[Installation, str | None], None]
    command: Command = _STAGE
    waiting: set[str] = field(default_factory=set)  # switches that have yet to answer
    active: bool = False
    refusal: int = ControlStatus.OK  # the status of a refused STAGE or COMMIT
    sent_at: float = 0.0
    deadline: float = NEVER
    attempts: int = 0


@dataclass
class _Query:
    site: Site
    key: bytes
    pages: dict[int, list[CapabilityRecord]] = field(default_factory=dict)
    deadline: float = 0.0
    attempts: int = 0


class Installer:
    def __init__(self, mac: bytes, job_id: int, outbox: Outbox) -> None:
        self.sites: dict[str, Site] = {}  # the switches that are ready, with what they can do
        self.installations: dict[bytes, Installation] = {}
        self.queries: dict[str, _Query] = {}
        self.deadline = NEVER
        self.changed = False  # a switch became ready, or room came free
        self._mac, self._job_id, self._outbox = mac, job_id, outbox
        self._names: dict[bytes, str] = {}
        self._held: Counter[tuple[str, str]] = Counter()
        self._unsettled: dict[bytes, Installation] = {}
        self._free_slots: list[int] = []
        self._generation = 0
        # By switch and operation ID: keys whose ABORT may have overtaken their STAGE.
        self._doubtful: defaultdict[tuple[str, int], deque[bytes]] = defaultdict(
            lambda: deque(maxlen=16)
        )
        self._round_trip = RoundTrip()
        self._renew_at = NEVER

    def add_switch(self, name: str, site: Site) -> None:
        self._names[site.mac] = name
        self.queries[name] = _Query(site, self._new_key(0, 0))

    def remove_switch(self, name: str, now: float) -> None:
        self._names = {mac: each for mac, each in self._names.items() if each != name}
        self.queries.pop(name, None)
        self.sites.pop(name, None)
        for installation in list(self._unsettled.values()):
            if installation.command in (_RELEASE, _ABORT) and name in installation.waiting:
                self._answered(installation, name, now)

    def has_room(self, part: Part, speculative: bool) -> bool:
        """Guesses may fill half of a switch, so that they never keep a real call out."""
        share = 2 if speculative else 1
        for name, context in part.contexts.items():
            profile, record, held = self.sites[name].profile, context.record, self._held
            if (
                (held[name, "contexts"] + 1) * share > profile.maximum_contexts
                or (held[name, "bytes"] + record.window_bytes) * share > profile.window_bytes
                or (held[name, "slots"] + record.window_intervals) * share
                > profile.window_intervals
            ):
                return False
        return True

    def install(
        self,
        group_id: int,
        part: Part,
        notify: Callable[[Installation, str | None], None],
        now: float,
    ) -> Installation:
        # Reusing the lowest operation ID keeps the switches' generation tables small and sharp.
        slot = heapq.heappop(self._free_slots) if self._free_slots else len(self.installations) + 1
        installation = Installation(self._new_key(group_id, slot), slot, part, notify)
        self.installations[installation.key] = installation
        self._account(part, 1)
        self._request(installation, _STAGE, now)
        self._renew_at = min(self._renew_at, now + _RENEWAL)
        return installation

    def release(self, installation: Installation, now: float) -> None:
        if installation.active:
            self._request(installation, _RELEASE, now)
        else:
            self.abort(installation, now)

    def abort(self, installation: Installation, now: float) -> None:
        for name in installation.waiting if installation.command == _STAGE else ():
            self._doubtful[name, installation.slot].append(installation.key)
        self._request(installation, _ABORT, now)

    def receive(self, frame: bytes, now: float) -> None:
        control = read_control(frame, LARGEST_MTU)
        header, name = control.header, self._names.get(control.header.source_mac)
        if name is None or header.destination_mac != self._mac:
            raise FrameError("V8", "CONTROL is not from one of our switches to us")
        if name in self.queries and header.key == self.queries[name].key:
            self._learn(name, control)
            return
        installation = self.installations.get(header.key)
        if header.control_command == Command.COMPLETE:
            return  # ranks' own word is what counts
        if (
            header.control_command != Command.ACK
            or installation is None
            or name not in installation.waiting
            or header.transaction_id != TRANSACTIONS[installation.command]
        ):
            raise FrameError("stale", "nothing waits for this answer")
        if not installation.attempts:
            self._round_trip.sample(now - installation.sent_at)
        if header.control_status and installation.command != _ABORT:
            self._refused(installation, name, header.control_status, now)
        else:
            self._answered(installation, name, now)

    def poll(self, now: float) -> None:
        if now >= self._renew_at:
            self._renew(now)
        for query in self.queries.values():
            if now >= query.deadline:
                self._send(query.site, query.key, Command.CAPS_QUERY)
                query.deadline = now + self._round_trip.backed_off(query.attempts)
                query.attempts += 1
        for each in [each for each in self._unsettled.values() if now >= each.deadline]:
            if each.command in (_RELEASE, _ABORT) and now > each.sent_at + 2 * SOFTWARE.lease:
                self._forget(each)  # the lease has done it
            else:
                each.attempts += 1
                self._transmit(each, now)
        waiting = [*self.queries.values(), *self._unsettled.values()]
        self.deadline = min([self._renew_at, *[each.deadline for each in waiting]])  # type: ignore[attr-defined]

    def _new_key(self, group_id: int, slot: int) -> bytes:
        self._generation += 1
        high, low = divmod(self._generation, 1 << 32)
        return KEY.pack(self._job_id, group_id, high, slot, low)

    def _learn(self, name: str, control: ControlFrame) -> None:
        header, query = control.header, self.queries[name]
        profile = query.site.profile
        if header.control_command == Command.CAPS_RESPONSE:
            query.pages[header.fragment_index] = control.capabilities()
            if len(query.pages) < header.fragment_count:
                return
            records = [record for page in query.pages.values() for record in page]
            check_catalog(records)
            profile = Profile.from_catalog(records)
        elif (header.control_command, header.control_status) != (
            Command.ACK,
            ControlStatus.INVALID,
        ):
            return
        elif not profile.hardware:  # only the FPGA answers so, and it cannot tell us its build
            profile = BUILDS["fpga"].profile("fpga")
        self.sites[name] = replace(self.queries.pop(name).site, profile=profile)
        self.changed = True

    def _renew(self, now: float) -> None:
        for each in list(self.installations.values()):
            leased = all(not self.sites[n].profile.hardware for n in self._reachable(each))
            if each.command == _COMMIT and not each.waiting and leased:
                self._request(each, _COMMIT, now)
        self._renew_at = now + _RENEWAL if self.installations else NEVER

    def _reachable(self, installation: Installation) -> set[str]:
        return installation.part.bodies.keys() & self.sites.keys()

    def _request(self, installation: Installation, command: Command, now: float) -> None:
        installation.command, installation.waiting = command, self._reachable(installation)
        installation.sent_at, installation.attempts = now, 0
        self._unsettled[installation.key] = installation
        self._transmit(installation, now)
        if not installation.waiting and command in (_RELEASE, _ABORT):
            self._forget(installation)

    def _transmit(self, installation: Installation, now: float) -> None:
        for name, body in installation.part.bodies.items():
            if name in installation.waiting:
                command = installation.command
                self._send(self.sites[name], installation.key, command, body * (command == _STAGE))
        installation.deadline = now + self._round_trip.backed_off(installation.attempts)

    def _send(
        self, site: Site, key: bytes, command: Command, body: bytes = b"", transaction: int = 0
    ) -> None:
        transaction = transaction or TRANSACTIONS.get(command, 0)
        frame = control_frame(site.mac, self._mac, key, transaction, command, body=body)
        self._outbox.append((frame, site.hop))

    def _answered(self, installation: Installation, name: str, now: float) -> None:
        installation.waiting.remove(name)
        if installation.waiting or (installation.refusal and installation.command == _STAGE):
            return
        if installation.command == _STAGE:
            self._request(installation, _COMMIT, now)
        elif installation.command != _COMMIT:
            self._forget(installation)
        else:
            del self._unsettled[installation.key]
            if not installation.active:
                installation.active = True
                installation.notify(installation, None)

    def _refused(self, installation: Installation, name: str, status: int, now: float) -> None:
        command = installation.command
        if command == _RELEASE:  # hardware says so to a repeat
            self.abort(installation, now)
            return
        installation.refusal = status
        if command == _STAGE:
            installation.waiting.remove(name)
            for key in self._doubtful.get((name, installation.slot), ()):
                # Under its first transaction ID, the ABORT would only be acknowledged again.
                fresh = 1 << 31 | self._generation & 0x7FFF_FFFF
                self._send(self.sites[name], key, _ABORT, transaction=fresh)
        answer = {int(each): each.name for each in ControlStatus}.get(status, status)
        installation.notify(installation, f"switch {name} answers {command.name} with {answer}")

    def _forget(self, installation: Installation) -> None:
        del self.installations[installation.key], self._unsettled[installation.key]
        heapq.heappush(self._free_slots, installation.slot)
        self._account(installation.part, -1)
        self.changed = True

    def _account(self, part: Part, sign: int) -> None:
        for name, context in part.contexts.items():
            self._held[name, "contexts"] += sign
            self._held[name, "bytes"] += sign * context.record.window_bytes
            self._held[name, "slots"] += sign * context.record.window_intervals
