"""The manager: routes members' messages and CONTROL frames to their groups and the installer."""

from collections import Counter, deque
from collections.abc import Iterable
from functools import partial
from itertools import count
from typing import NamedTuple

from prism.errors import InputError
from prism.protocol import messages
from prism.protocol.group import Group
from prism.protocol.inquiry import Inquiry
from prism.protocol.installer import Installer
from prism.protocol.machine import Hop, Machine
from prism.protocol.messages import Message, Signature
from prism.protocol.planner import Settings, Site
from prism.protocol.schedule import Entry
from prism.protocol.tree import Node

_MOST_GROUPS = 1024
_LONGEST_INQUIRY = 2.0

# A switch's name, or a group's name and a rank.
type Member = str | tuple[str, int]


class Ending(NamedTuple):
    """A call that is over at every rank, or has failed."""

    group: str
    call: int
    signature: Signature | None
    error: str | None


class Manager(Machine):
    def __init__(self, tree: Node, settings: Settings, job_id: int) -> None:
        super().__init__()
        self.tree, self.settings, self.job_id = tree, settings, job_id
        self.messages: list[tuple[Member, Message]] = []
        self.installer = Installer(settings.manager_mac, job_id, self.outbox)
        self.groups: dict[str, Group] = {}
        self.switches: dict[str, Site] = {}
        self.counts: Counter[str] = Counter()
        self.recent: deque[Ending] = deque(maxlen=64)
        self._parents = {node.name: parent and parent.name for node, parent in tree.walk()}
        self._with_channel: set[str] = set()
        self._inquiries: dict[int, Inquiry] = {}
        self._inquiry_numbers = count()

    def add_switch(self, name: str, site: Site, has_channel: bool = True) -> None:
        """A card has no channel: it only answers CONTROL frames."""
        if name not in self._parents:
            raise InputError(f"the tree has no switch {name!r}: it has {', '.join(self._parents)}")
        if name in self.switches:
            raise InputError(f"switch {name} is already connected")
        self.switches[name] = site
        if has_channel:
            self._with_channel.add(name)
            self.messages.append((name, messages.Reign(self.job_id)))
        self.installer.add_switch(name, site)
        for child, parent in self._parents.items():
            if name in (child, parent) and child in self._with_channel and parent in self.switches:
                above = self.switches[parent]
                self.messages.append((child, messages.Parent(above.mac.hex(), above.hop.address)))

    def add_rank(
        self,
        name: str,
        members: Iterable[int] | None,
        rank: int,
        site: Site,
        has_history: bool,
        now: float,
    ) -> Group:
        """Seats a rank in a group of some of the tree's ranks, or by default all of them."""
        every = self.tree.switch_of.keys()
        ranks = set(every if members is None else members)
        if not every >= ranks | {rank}:
            strange = min((ranks | {rank}) - every)
            raise InputError(f"there is no rank {strange}: the tree has {len(every)}, from 0")
        if rank not in ranks:
            raise InputError(f"rank {rank} is not in its own group, {sorted(ranks)}")
        group = self.groups.get(name) or self._new_group(name, ranks)
        if group.seats.keys() != ranks:
            raise InputError(f"group {name!r} has ranks {list(group.seats)}, not {sorted(ranks)}")
        group.join(rank, site, has_history, now)
        return group

    def lose(self, member: Member, now: float) -> None:
        """The member's channel has closed."""
        if isinstance(member, tuple):
            if member[0] in self.groups:
                self.groups[member[0]].lose(member[1], now)
            return
        del self.switches[member]
        self._with_channel.discard(member)
        self.installer.remove_switch(member, now)
        for group in self.groups.values():
            if member in group.switches:
                group.reset(f"switch {member} was lost", now)

    def handle(self, member: Member, message: Message, now: float) -> None:
        if isinstance(message, messages.Testify):
            if inquiry := self._inquiries.get(message.number):
                inquiry.answers[member[1] if isinstance(member, tuple) else member] = message
        elif isinstance(message, messages.Fault):
            self._fault(message, now)
        elif isinstance(member, tuple) and member[0] in self.groups:
            if isinstance(message, messages.Ask):
                self._inquire(*member, message, now)
            else:
                self.groups[member[0]].handle(member[1], message, now)

    def poll(self, now: float) -> None:
        for name, group in list(self.groups.items()):
            group.poll(now)
            if group.is_empty:
                self.groups.pop(name).schedule.restart(0, now)
        for number, inquiry in list(self._inquiries.items()):
            if now >= inquiry.deadline or inquiry.asked <= inquiry.answers.keys():
                del self._inquiries[number]
                explanation = messages.Explain(inquiry.call, inquiry.verdict(self.installer))
                for rank in inquiry.askers:
                    inquiry.group.send(rank, explanation)
        self.installer.changed = False
        self.installer.poll(now)
        deadlines = [group.schedule.deadline for group in self.groups.values()]
        deadlines += [inquiry.deadline for inquiry in self._inquiries.values()]
        self.deadline = (
            now if self.installer.changed else min([self.installer.deadline, *deadlines])
        )

    def _receive_control(self, frame: bytes, hop: Hop, now: float) -> None:
        self.installer.receive(frame, now)

    def _new_group(self, name: str, ranks: set[int]) -> Group:
        if len(self.groups) >= _MOST_GROUPS:
            raise InputError(f"the manager is at its limit of {_MOST_GROUPS} groups")
        taken = {group.id for group in self.groups.values()}
        group = self.groups[name] = Group(
            next(number for number in count(1) if number not in taken),
            *(self.tree.spanning(ranks), self.installer, self.settings),
            lambda rank, message: self.messages.append(((name, rank), message)),
            partial(self._ended, name),
        )
        return group

    def _ended(self, name: str, call: int, entry: Entry) -> None:
        self.counts["failed" if entry.failure else "completed"] += 1
        signatures = entry.plan.signatures if entry.plan else entry.signatures
        signature = next(iter(signatures.values()), None)
        self.recent.append(Ending(name, call, signature, entry.failure and entry.failure.text))

    def _fault(self, fault: messages.Fault, now: float) -> None:
        for group in self.groups.values():
            for call, entry in group.schedule.entries.items():
                if entry.installation and entry.installation.key.hex() == fault.key:
                    group.schedule.fail(messages.Fail(call, fault.kind, fault.text), now)
                    return

    def _inquire(self, name: str, rank: int, ask: messages.Ask, now: float) -> None:
        group, deadline = self.groups[name], now + min(ask.patience, _LONGEST_INQUIRY)
        for inquiry in self._inquiries.values():
            if inquiry.group is group and inquiry.call == ask.call and inquiry.deadline <= deadline:
                inquiry.askers.append(rank)
                return
        self.inquire(name, ask.call, deadline).askers.append(rank)

    def inquire(self, name: str, call: int, deadline: float) -> Inquiry:
        """Asks the members of a group how far a call has come."""
        group = self.groups[name]
        entry, number = group.schedule.entries.get(call), next(self._inquiry_numbers)
        key = entry.installation.key.hex() if entry and entry.installation else ""
        ranks = [each for each, seat in group.seats.items() if seat.site]
        switches = sorted(group.switches & self._with_channel)
        self._inquiries[number] = Inquiry(group, call, deadline, {*ranks, *switches})
        members: list[Member] = [*((name, each) for each in ranks), *switches]
        self.messages += [(member, messages.Inquire(number, key)) for member in members]
        return self._inquiries[number]
