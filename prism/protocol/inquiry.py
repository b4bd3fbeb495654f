"""Finds out whom a call is waiting for, from what each member says of it or fails to say."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from prism.exact.formats import Format
from prism.protocol.group import Group
from prism.protocol.installer import Installer
from prism.protocol.messages import Testify
from prism.protocol.planner import FIRST_CHILD_ENDPOINT, UPWARD_ENDPOINT
from prism.protocol.schedule import Entry
from prism.protocol.tree import Node

_MOST_FINDINGS = 4


@dataclass
class Inquiry:
    """About one call. Members are rank numbers and switch names."""

    group: Group
    call: int
    deadline: float
    asked: set[int | str]
    askers: list[int] = field(default_factory=list)
    answers: dict[int | str, Testify] = field(default_factory=dict)

    def verdict(self, installer: Installer) -> str:
        entry = self.group.schedule.entries.get(self.call) or Entry()
        findings = list(self._absent(entry, installer))
        findings = findings or list(self._hardware(entry)) or list(self._unanswered_control(entry))
        findings = findings or list(self._links(entry))
        if len(findings) > _MOST_FINDINGS:
            findings[_MOST_FINDINGS:] = [f"and {len(findings) - _MOST_FINDINGS} more"]
        return "; ".join(findings) or self.group.schedule.obstacle or "it is behind earlier calls"

    def _length(self, entry: Entry) -> int:
        shapes = [each.shape for each in entry.signatures.values() if each.shape is not None]
        return entry.plan.length if entry.plan else math.prod(shapes[0]) if shapes else 0

    def _stream(self, switch: str, endpoint: int) -> tuple[int, int | None]:
        """The elements that a switch has received on a binding, and those acknowledged to it."""
        streams = self.answers[switch].streams if switch in self.answers else ()
        return next((row[1:] for row in streams if row[0] == endpoint), (0, None))

    def _edges(self) -> Iterator[tuple[Node, int, Node | int, str]]:
        for node, _ in self.group.tree.walk():
            for endpoint, child in enumerate(node.children, FIRST_CHILD_ENDPOINT):
                name = f"switch {child.name}" if isinstance(child, Node) else f"rank {child}"
                yield node, endpoint, child, f"{name} under {node.name}"

    def _absent(self, entry: Entry, installer: Installer) -> Iterator[str]:
        for name in sorted(self.group.switches):
            if name in installer.queries:
                yield f"switch {name} does not answer the manager's frames"
            elif name not in installer.sites:
                yield f"switch {name} is not connected"
            elif name in self.asked and name not in self.answers:
                yield f"switch {name} does not answer"
        for node, endpoint, rank, subject in self._edges():
            if isinstance(rank, Node):
                continue
            seat = self.group.seats[rank]
            if not seat.site:
                why = "has left" if seat.was_taken else "has not joined"
            elif rank not in self.answers:
                why = "does not answer"
            elif self.answers[rank].next_call <= self.call:
                why = "has not made this call"
            else:
                continue
            sent = entry.first + self._stream(node.name, endpoint)[0]
            yield f"{subject} has sent {sent:,} of {self._length(entry):,} elements, and {why}"

    def _hardware(self, entry: Entry) -> Iterator[str]:
        """It reports nothing, and each attempt starts afresh, so its streams tell nothing."""
        if entry.plan and not entry.plan.reliable and not self.group.schedule.obstacle:
            unfit = ", or a sum there does not fit int8" * (entry.plan.output == Format.INT8)
            place = f"elements {entry.first:,} to {entry.first + entry.count - 1:,}"
            yield f"the switch gives no whole result for {place}: frames are being lost{unfit}"

    def _unanswered_control(self, entry: Entry) -> Iterator[str]:
        if entry.installation and not entry.installation.active:
            for name in sorted(entry.installation.waiting):
                yield f"switch {name} has not acknowledged {entry.installation.command.name}"

    def _links(self, entry: Entry) -> Iterator[str]:
        """Everyone is there, so frames are not getting through."""
        if not entry.installation:
            return
        sent: dict[str, int] = {}
        stuck = []
        for node, endpoint, child, subject in self._edges():
            received, acknowledged = self._stream(node.name, endpoint)
            if acknowledged is not None and acknowledged < entry.count:
                stuck.append(f"{subject} has acknowledged {acknowledged:,} result elements")
            if isinstance(child, int):
                sent[subject] = received
            elif self._stream(child.name, UPWARD_ENDPOINT)[1] not in (None, entry.count):
                stuck.append(f"{subject} has got only {received:,} elements through")
        least, total = min(sent.values()), self._length(entry)
        yield from stuck
        for subject, count in sent.items():
            if count == least < entry.count and not stuck:
                yield f"{subject} has sent {entry.first + count:,} of {total:,} elements"
