"""A cluster's state as JSON data, gathered from its members when someone asks."""

import asyncio
import re
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from prism.cluster.manager_service import ManagerService
from prism.cluster.witness import MOST_ROWS
from prism.protocol.planner import describe

Json = dict[str, Any]
_PATIENCE = 0.5  # for a member's answer
_WORTH_ASKING = 0.5  # seconds that a call is open before we find out whom it waits for
_MEMBER = re.compile(r"(?:^|; )(?:switch (\S+)|rank ([0-9]+))")
_LINK_FIELDS = ("frames", "bytes", "lost", "resent")


def switch_state(service: ManagerService, name: str) -> str:
    """`silent` is a switch that has joined, or a card, and has yet to answer a frame."""
    if name in service.manager.installer.sites:
        return "ready"
    return "silent" if name in service.manager.switches else "absent"


def seated_ranks(service: ManagerService) -> list[tuple[str, int]]:
    return [member for member in service.channels if isinstance(member, tuple)]


def health(service: ManagerService) -> Json:
    return {
        "ready": service.is_ready,
        "missing": [n for n in service.spec.switches if switch_state(service, n) != "ready"],
        "installed": len(service.manager.installer.installations),
    }


def topology(service: ManagerService) -> Json:
    spec, groups = service.spec, defaultdict(list)
    for group, rank in seated_ranks(service):
        groups[rank].append(group)
    switches = []
    for node, parent in spec.tree.walk():
        switch, site = spec.switches[node.name], service.manager.switches.get(node.name)
        switches.append(
            {
                "name": node.name,
                "parent": parent and parent.name,
                "children": [f"rank{c}" if isinstance(c, int) else c.name for c in node.children],
                "state": switch_state(service, node.name),
                "backend": None if switch.is_card else switch.backend,
                "profile": switch.profile,
                "mac": switch.mac.hex(":"),
                "address": site and site.hop.address,
            }
        )
    ranks = [
        {"name": f"rank{rank}", "parent": switch, "groups": groups[rank]}
        | {"state": "ready" if groups[rank] else "absent"}
        for rank, switch in sorted(spec.tree.switch_of.items())
    ]
    return {"link": spec.link, "switches": switches, "ranks": ranks}


async def switch_reports(service: ManagerService, patience: float = 2.0) -> Json:
    """None for a card, and for a switch that is away."""
    names = list(service.spec.switches)
    reports = await asyncio.gather(*(service.ask(n, "report", None, patience) for n in names))
    return dict(zip(names, reports, strict=True))


class Survey:
    """One round of questions to every member."""

    def __init__(self, service: ManagerService) -> None:
        self._service = service
        self.switches: Json = {}
        self.ranks: dict[tuple[str, int], Json] = {}

    @classmethod
    async def of(cls, service: ManagerService, *, watching: bool = False) -> Survey:
        """With `watching`, ranks hash their results for the next few seconds."""
        survey, seated = cls(service), seated_ranks(service)
        lowest = dict(sorted(seated, reverse=True))
        verb = "watch" if watching else "report"
        questions = [service.ask(m, verb, lowest[m[0]] == m[1], _PATIENCE) for m in seated]
        survey.switches, answers = await asyncio.gather(
            switch_reports(service, _PATIENCE), asyncio.gather(*questions)
        )
        survey.ranks = {m: answer for m, answer in zip(seated, answers, strict=True) if answer}
        return survey

    def links(self) -> list[Json]:
        """Totals for each direction of each link."""
        names = self._service.names
        totals: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for switch, report in self.switches.items():
            for row in report["traffic"] if report else ():
                ends = names.get(row["from"], "unknown"), names.get(row["to"], "unknown")
                # Both ends count a frame between two switches, and the sender sees the most.
                if ends[0] == switch or not self.switches.get(ends[0]):
                    totals[ends].update({field: row[field] for field in _LINK_FIELDS})
        for (_, rank), answer in self.ranks.items():
            ends = f"rank{rank}", self._service.spec.tree.switch_of[rank]
            totals[ends]["resent"] += answer["resent"]
        return [
            {"from": source, "to": destination} | {field: counts[field] for field in _LINK_FIELDS}
            for (source, destination), counts in sorted(totals.items())
        ]

    def drops(self) -> dict[str, Mapping[str, int]]:
        """The frames that each member discarded, by reason."""
        service = self._service
        drops: defaultdict[str, Counter[str]] = defaultdict(Counter)
        drops["manager"] = service.manager.drops + Counter(service.link.count_drops())
        for name, report in self.switches.items():
            drops[name].update(report["drops"] if report else {})
        for (_, rank), answer in self.ranks.items():
            drops[f"rank{rank}"].update(answer["drops"])
        return {name: counts for name, counts in drops.items() if counts}

    def operations(self) -> list[Json]:
        """Newest first: the calls that ranks have reported on, or else the manager's latest."""
        reported = [
            {"group": group, **row}
            for (group, _), answer in self.ranks.items()
            for row in answer["operations"]
        ]
        if reported:
            return sorted(reported, key=lambda row: -row["ended"])[:MOST_ROWS]
        return [
            {"group": each.group, "call": each.call, "error": each.error}
            | {"what": describe(each.signature) if each.signature else "a call"}
            | dict.fromkeys(("sha256", "seconds", "ended"))
            for each in reversed(self._service.manager.recent)
        ][:MOST_ROWS]

    async def waiting(self) -> list[Json]:
        """For each group with a call that has been open for a while, who holds it up."""
        oldest: dict[str, Json] = {}
        for (group, _), answer in sorted(self.ranks.items(), key=lambda item: item[1]["seconds"]):
            if answer["seconds"] > _WORTH_ASKING and group in self._service.manager.groups:
                oldest[group] = answer
        found = []
        for group, answer in oldest.items():
            if reason := await self._service.inquire(group, answer["call"], _PATIENCE):
                members = [switch or f"rank{rank}" for switch, rank in _MEMBER.findall(reason)]
                found.append(
                    {"group": group, "call": answer["call"], "seconds": answer["seconds"]}
                    | {"members": members, "reason": reason}
                )
        return found


async def operations(service: ManagerService, survey: Survey) -> Json:
    counts = service.manager.counts
    return {
        "completed": counts["completed"],
        "failed": counts["failed"],
        "recent": survey.operations(),
        "waiting": await survey.waiting(),
    }


def faults(service: ManagerService) -> Json:
    return {name: each.as_data() for name, each in service.faults.items()}


async def status(service: ManagerService) -> Json:
    """All that the dashboard and `prism status` show."""
    uptime = time.monotonic() - service.started
    survey = await Survey.of(service, watching=True)
    return {
        "uptime": uptime,
        "health": health(service),
        "topology": topology(service),
        "links": survey.links(),
        "drops": survey.drops(),
        "faults": faults(service),
        "operations": await operations(service, survey),
    }
