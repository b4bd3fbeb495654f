"""The manager on a real link, with a channel to each member, under asyncio."""

import asyncio
import json
import secrets
import socket
import time
from collections.abc import Mapping
from dataclasses import replace
from itertools import count, islice
from typing import Any

from prism.cluster.access import EVERYWHERE, is_loopback
from prism.cluster.channel import Channel, ChannelClosedError, require_one_dialect
from prism.cluster.member import BACKLOG_PAUSE
from prism.cluster.pump import Alarm
from prism.cluster.spec import ClusterSpec
from prism.cluster.stepping import step
from prism.errors import InputError
from prism.links.faults import Faults
from prism.protocol.manager import Manager, Member
from prism.protocol.messages import Leave, Message, Reply, Request
from prism.protocol.planner import Site
from prism.wire.codes import mac_bytes

_HELLO_TIMEOUT = 10.0
# A card cannot tell us of its link. Its profile or its capability pages may narrow these.
_CARD_MTU, _CARD_BUFFER_BYTES = 1500, 1 << 20
_MOST_OWN_MACS = 1 << 17


def _is_from_afar(connection: socket.socket) -> bool:
    peer = connection.getpeername()[0]
    return not is_loopback(peer) and peer != connection.getsockname()[0]


class ManagerService:
    def __init__(self, spec: ClusterSpec, host: str) -> None:
        """`host` is the address of ours that members reach."""
        if spec.link == "udp":
            # A card does not join, so it may well be elsewhere.
            is_far = any(not is_loopback(spec.switches[n].listen.split(":")[0]) for n in spec.cards)
            link = spec.open_link(EVERYWHERE if is_far else host, host)
        else:
            link = spec.open_link(spec.manager_interface, host)
        link.claim(spec.manager_mac)
        self.spec, self.link, self.started = spec, link, time.monotonic()
        self.faults = {name: spec.switches[name].faults for name in spec.services}
        self.names = {mac.hex(":"): name for name, mac in spec.macs.items()}
        self.members_lost = 0
        self._own_macs: dict[int, str] = {}  # of ranks whose link gave them one
        self._is_local = spec.link == "shm" or (is_loopback(host) and not spec.manager_interface)
        self.manager = Manager(spec.tree, spec.settings, secrets.randbits(64))
        self.channels: dict[Member, Channel] = {}
        self._members: dict[Channel, Member | None] = {}  # None until its hello
        self._backlogged: set[Channel] = set()
        self._replies: dict[int, asyncio.Future[str]] = {}
        self._request_numbers = count()
        self._loop = asyncio.get_running_loop()
        self._alarm = Alarm(self.turn)
        self._loop.add_reader(link.fileno(), self.turn)
        for name in spec.cards:
            address = spec.switches[name].listen if spec.link == "udp" else None
            site = spec.site(name, address, spec.mtu or _CARD_MTU, _CARD_BUFFER_BYTES)
            self.manager.add_switch(name, site, has_channel=False)
        self._loop.call_soon(self.turn)

    @property
    def is_ready(self) -> bool:
        return len(self.manager.installer.sites) == len(self.spec.switches)

    def accept(self, connection: socket.socket) -> None:
        """Takes over a connection that has been upgraded."""
        channel = Channel(connection)
        self._members[channel] = None
        self._loop.add_reader(channel.fileno(), self._read, channel)
        self._loop.call_later(_HELLO_TIMEOUT, self._drop_if_silent, channel)

    def tell(self, member: Member, verb: str, argument: Any, number: int = -1) -> None:
        """Asks without waiting for the answer."""
        self.manager.messages.append((member, Request(number, verb, json.dumps(argument))))
        self._alarm.set(0)

    async def set_faults(self, faults: Mapping[str, Faults]) -> None:
        """A switch that is away gets its faults when it joins."""
        self.faults.update(faults)
        await asyncio.gather(*(self.ask(n, "faults", each.as_data()) for n, each in faults.items()))

    async def inquire(self, group: str, call: int, patience: float) -> str | None:
        """Whom a call is waiting for; None if it has ended since."""
        if group not in self.manager.groups:
            return None
        inquiry = self.manager.inquire(group, call, time.monotonic() + patience)
        self.turn()
        while inquiry.answers.keys() < inquiry.asked and time.monotonic() < inquiry.deadline:
            await asyncio.sleep(patience / 20)
        is_open = call >= inquiry.group.schedule.floor
        return inquiry.verdict(self.manager.installer) if is_open else None

    async def ask(self, member: Member, verb: str, argument: Any = None, timeout: float = 2) -> Any:
        """The answer of a switch's service or a rank's witness; None if it is away or silent."""
        if member not in self.channels:
            return None
        number = next(self._request_numbers)
        reply = self._replies[number] = self._loop.create_future()
        self.tell(member, verb, argument, number)
        try:
            return json.loads(await asyncio.wait_for(reply, timeout))
        except TimeoutError, ValueError:
            return None
        finally:
            del self._replies[number]

    def turn(self, read_link: bool = True) -> None:
        manager, now = self.manager, time.monotonic()
        arrivals = self.link.receive() if read_link else []
        self._alarm.set(step(manager, None, arrivals, self.link.send, now))
        batches: dict[Channel, list[Message]] = {channel: [] for channel in self._backlogged}
        for member, message in manager.messages:
            if member in self.channels:
                batches.setdefault(self.channels[member], []).append(message)
        manager.messages.clear()
        for channel, batch in batches.items():
            channel.send(batch)
        self._backlogged = {channel for channel in batches if channel.backlog}
        if self._backlogged:
            self._alarm.set(now + BACKLOG_PAUSE)

    def close(self) -> None:
        self._alarm.cancel()
        self._loop.remove_reader(self.link.fileno())
        for channel in list(self._members):
            self._drop(channel)
        self.link.close()

    def _read(self, channel: Channel) -> None:
        member, now = self._members[channel], time.monotonic()
        try:
            if member is None:
                self._welcome(channel, channel.receive_json(), now)
            else:
                self._deliver(member, channel, now)
        except ChannelClosedError:
            self._drop(channel)
            if member is not None:
                self.members_lost += 1
                self.manager.lose(member, now)
        self.turn(read_link=False)

    def _deliver(self, member: Member, channel: Channel, now: float) -> None:
        for message in channel.receive():
            if isinstance(message, Reply):
                reply = self._replies.get(message.number)
                if reply and not reply.done():
                    reply.set_result(message.answer)
                continue
            self.manager.handle(member, message, now)
            if isinstance(message, Leave):
                self._drop(channel)
                return

    def _welcome(self, channel: Channel, hello: Any, now: float) -> None:
        if hello is None:
            return
        try:
            if self._is_local and _is_from_afar(channel.socket):
                raise InputError(
                    f"this cluster's {self.spec.link} link does not leave its host; for other "
                    "hosts, use udp or ethernet and listen on an address that they reach"
                )
            welcome = {"dialect": self.link.dialect}
            require_one_dialect(hello, welcome)
            member, seating = self._seat(hello, now)
        except InputError as error:
            channel.send_json({"error": str(error)})
            raise ChannelClosedError from None
        except LookupError, TypeError, ValueError, AttributeError, OverflowError, OSError:
            raise ChannelClosedError from None
        self._members[channel], self.channels[member] = member, channel
        # It leaves with this turn's messages, so that a rank has its numbering when it connects.
        channel.queue_json(welcome | seating)
        self._backlogged.add(channel)

    def _seat(self, hello: dict[str, Any], now: float) -> tuple[Member, dict[str, Any]]:
        limits = int(hello["mtu"]), int(hello["buffer_bytes"])
        frames = int(hello["buffer_frames"])
        if "switch" in hello:
            name, address = str(hello["switch"]), hello["address"]
            if name not in self.spec.switches:
                raise InputError(f"there is no switch {name!r}: {', '.join(self.spec.switches)}")
            if hello["outline"] != self.spec.outline(name):
                raise InputError(f"switch {name} and the manager have different cluster files")
            site = self.spec.site(name, address and str(address), *limits)
            self.manager.add_switch(name, replace(site, buffer_frames=frames))
            self._send_settings(name)
            return name, {}
        name, rank, members = str(hello["group"]), int(hello["rank"]), hello["members"]
        site = Site(
            mac_bytes(hello["mac"]), mtu=limits[0], buffer_bytes=limits[1], buffer_frames=frames
        )
        members = None if members is None else list(map(int, members))
        if name == ",".join(map(str, sorted(self.spec.tree.ranks))):
            name = "world"  # to list every rank is to ask for the default group
        group = self.manager.add_rank(name, members, rank, site, bool(hello["has_history"]), now)
        if site.mac != self.spec.macs[f"rank{rank}"] or rank in self._own_macs:
            self._own_macs[rank] = site.mac.hex()
            self.names[site.mac.hex(":")] = f"rank{rank}"
            if len(self.names) > len(self.spec.macs) + _MOST_OWN_MACS:
                del self.names[next(islice(self.names, len(self.spec.macs), None))]
            self._send_settings(self.spec.tree.switch_of[rank])
        return (name, rank), {"ranks": list(group.seats)}

    def _send_settings(self, name: str) -> None:
        if name in self.faults:
            switch_of = self.spec.tree.switch_of
            macs = {f"rank{r}": mac for r, mac in self._own_macs.items() if switch_of[r] == name}
            self.tell(name, "settings", {"macs": macs, "faults": self.faults[name].as_data()})

    def _drop_if_silent(self, channel: Channel) -> None:
        if channel in self._members and self._members[channel] is None:
            self._drop(channel)

    def _drop(self, channel: Channel) -> None:
        member = self._members.pop(channel)
        if member is not None:
            del self.channels[member]
        self._backlogged.discard(channel)
        self._loop.remove_reader(channel.fileno())
        channel.close()
