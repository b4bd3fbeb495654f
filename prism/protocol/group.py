"""Who is in a group of ranks, and how their call numbers stay in step through losses.

When a member is lost, every key is aborted and each rank fails its open calls and tells its next
number (`Reset`, `Synced`). All then go on from the highest (`Resume`); a rank that was behind
fails the calls in between, and a restarted rank simply starts there.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from prism.errors import InputError, MemberLostError, OperationTimeoutError
from prism.protocol import messages
from prism.protocol.installer import Installer
from prism.protocol.messages import Fail, Message, Signature
from prism.protocol.planner import Plan, Settings, Site
from prism.protocol.schedule import Entry, Schedule
from prism.protocol.tree import Node

# Failures that a rank's absence causes. Whoever takes its seat is spared these, but not others.
_ABSENCE = (OperationTimeoutError.__name__, MemberLostError.__name__)
_MOST_OPEN_CALLS = 1 << 16


@dataclass
class Seat:
    site: Site | None = None  # None while no rank is connected
    done: int = 0
    synced: bool = True
    was_taken: bool = False


class Group:
    def __init__(
        self,
        group_id: int,
        tree: Node,
        installer: Installer,
        settings: Settings,
        send: Callable[[int, Message], None],
        ended: Callable[[int, Entry], None],
    ) -> None:
        self.id, self.tree = group_id, tree
        self.seats = {rank: Seat() for rank in sorted(tree.ranks)}
        self.switches = {node.name for node, _ in tree.walk()}
        self.schedule = Schedule(
            group_id, tuple(self.seats), installer, self._make_plan, self.send, ended
        )
        self.paused = False
        self._installer, self._settings, self._send = installer, settings, send
        self._epoch = 0
        self._cause: str | None = None

    @property
    def is_empty(self) -> bool:
        return not any(seat.site for seat in self.seats.values())

    def send(self, rank: int, message: Message) -> None:
        if self.seats[rank].site:
            self._send(rank, message)

    def join(self, rank: int, site: Site, has_history: bool, now: float) -> None:
        """`has_history` is for a rank that made calls under an earlier channel or manager."""
        seat = self.seats[rank]
        if seat.site:
            raise InputError(f"rank {rank} is already connected")
        seat.site, seat.was_taken = site, True
        self.schedule.forget_plans()
        if has_history:
            self.reset(None, now)
        elif not self.paused:
            self._send(rank, messages.Resume(seat.done, None))
            for call, entry in self.schedule.entries.items():
                if entry.failure and call >= seat.done:
                    self._send(rank, entry.failure)
            self._tell_gathered()

    def lose(self, rank: int, now: float) -> None:
        if self.seats[rank].site:
            self._vacate(rank)
            self.reset(f"rank {rank} under {self.tree.switch_of[rank]} was lost", now)

    def reset(self, cause: str | None, now: float) -> None:
        self._epoch += 1
        self._cause = cause or (self._cause if self.paused else None)
        self.paused = True
        self.schedule.restart(self.schedule.floor, now)
        for rank, seat in self.seats.items():
            seat.synced = not seat.site
            self.send(rank, messages.Reset(self._epoch, cause))

    def handle(self, rank: int, message: Message, now: float) -> None:
        seat, schedule = self.seats[rank], self.schedule
        if isinstance(message, messages.Synced):
            if message.epoch == self._epoch:
                seat.synced, seat.done = True, message.call
        elif isinstance(message, messages.Leave):
            self._leave(rank, message.call, now)
        elif self.paused:
            return  # ranks say it all again after Resume
        elif isinstance(message, messages.Done):
            seat.done = max(seat.done, message.call)
        elif isinstance(message, messages.Received):
            schedule.received(rank, message.call, message.key, now)
        elif len(schedule.entries) >= _MOST_OPEN_CALLS:
            self.reset(f"more than {_MOST_OPEN_CALLS:,} calls are open", now)
        elif isinstance(message, messages.Announce):
            schedule.announce(rank, message.call, message.signature, now)
        elif isinstance(message, Fail):
            schedule.fail(message, now)
            for vacant in self.seats.values():
                if not vacant.site and message.kind in _ABSENCE:
                    vacant.done = max(vacant.done, message.call + 1)

    def poll(self, now: float) -> None:
        seats = self.seats.values()
        if self.paused and all(seat.synced for seat in seats):
            self._resume(now)
        if not self.paused:
            self.schedule.advance_floor(min([seat.done for seat in seats]), now)
        present = (
            all([seat.site for seat in seats]) and self.switches <= self._installer.sites.keys()
        )
        self.schedule.poll(now, can_install=present and not self.paused)

    def _resume(self, now: float) -> None:
        self.paused = False
        call = max(seat.done for seat in self.seats.values())
        self.schedule.restart(call, now)
        for rank, seat in self.seats.items():
            seat.done = call
            self.send(rank, messages.Resume(call, self._cause))
        self._tell_gathered()

    def _tell_gathered(self) -> None:
        if all(seat.was_taken for seat in self.seats.values()):
            for rank in self.seats:
                self.send(rank, messages.Gathered())

    def _leave(self, rank: int, call: int, now: float) -> None:
        """A rank that leaves in good order disturbs none of the calls that it finished."""
        self._vacate(rank)
        self.seats[rank].done = call
        for other in self.seats:
            self.send(other, messages.Left(call, f"rank {rank} has left"))
        self.schedule.revoke(call, now)
        for number, entry in self.schedule.entries.items():
            if number >= call:
                entry.signatures.pop(rank, None)

    def _vacate(self, rank: int) -> None:
        self.seats[rank].site, self.seats[rank].synced = None, True

    def _make_plan(self, signatures: Mapping[int, Signature]) -> Plan:
        sites = {rank: seat.site for rank, seat in self.seats.items() if seat.site}
        return Plan(signatures, self.tree, sites, self._installer.sites, self._settings)
