"""The manager on a real link, with a channel to each member, under asyncio."""

import asyncio
import json
import secrets
import socket
import time
from dataclasses import replace
from itertools import count
from typing import Any

from prism.cluster.channel import Channel, ChannelClosedError
from prism.cluster.member import BACKLOG_PAUSE
from prism.cluster.pump import Alarm
from prism.cluster.spec import ClusterSpec
from prism.cluster.stepping import step
from prism.errors import InputError
from prism.links import Link
from prism.protocol.manager import Manager, Member
from prism.protocol.messages import Leave, Message, Reply, Request
from prism.protocol.planner import Site
from prism.wire.codes import mac_bytes

_HELLO_TIMEOUT = 10.0
# A card cannot tell us of its link. Its profile or its capability pages may narrow these.
_CARD_MTU, _CARD_BUFFER_BYTES = 1500, 1 << 20


class ManagerService:
    def __init__(self, spec: ClusterSpec, link: Link) -> None:
        self.spec, self.link = spec, link
        link.claim(spec.manager_mac)
        self.manager = Manager(spec.tree, spec.settings, secrets.randbits(64))
        self.channels: dict[Member, Channel] = {}
        self._members: dict[Channel, Member | None] = {}  # None until its hello
        self._backlogged: set[Channel] = set()
        self._replies: dict[int, asyncio.Future[Any]] = {}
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

    async def ask(self, switch: str, verb: str, argument: Any = None, timeout: float = 2.0) -> Any:
        """The answer of a switch's service, or None if it is away or silent."""
        if switch not in self.channels:
            return None
        number = next(self._request_numbers)
        reply = self._replies[number] = self._loop.create_future()
        self.manager.messages.append((switch, Request(number, verb, json.dumps(argument))))
        self.turn()
        try:
            return await asyncio.wait_for(reply, timeout)
        except TimeoutError:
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
                self.manager.lose(member, now)
        self.turn(read_link=False)

    def _deliver(self, member: Member, channel: Channel, now: float) -> None:
        for message in channel.receive():
            if isinstance(message, Reply):
                reply = self._replies.get(message.number)
                if reply and not reply.done():
                    reply.set_result(json.loads(message.answer))
                continue
            self.manager.handle(member, message, now)
            if isinstance(message, Leave):
                self._drop(channel)
                return

    def _welcome(self, channel: Channel, hello: Any, now: float) -> None:
        if hello is None:
            return
        try:
            member, welcome = self._seat(hello, now)
        except InputError as error:
            channel.send_json({"error": str(error)})
            raise ChannelClosedError from None
        except (LookupError, TypeError, ValueError, AttributeError):
            raise ChannelClosedError from None
        self._members[channel], self.channels[member] = member, channel
        channel.send_json(welcome)

    def _seat(self, hello: dict[str, Any], now: float) -> tuple[Member, dict[str, Any]]:
        limits = int(hello["mtu"]), int(hello["buffer_bytes"])
        frames = int(hello["buffer_frames"])
        if "switch" in hello:
            name, address = str(hello["switch"]), hello["address"]
            if name not in self.spec.switches:
                raise InputError(f"there is no switch {name!r}: {', '.join(self.spec.switches)}")
            site = self.spec.site(name, address and str(address), *limits)
            self.manager.add_switch(name, replace(site, buffer_frames=frames))
            return name, {}
        name, rank, members = str(hello["group"]), int(hello["rank"]), hello["members"]
        site = Site(
            mac_bytes(hello["mac"]), mtu=limits[0], buffer_bytes=limits[1], buffer_frames=frames
        )
        members = None if members is None else list(map(int, members))
        group = self.manager.add_rank(name, members, rank, site, bool(hello["has_history"]), now)
        return (name, rank), {"ranks": list(group.seats)}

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
