"""Drives a member from an asyncio event loop."""

import asyncio
from collections.abc import Callable
from typing import Any

from prism.cluster.channel import Channel
from prism.cluster.member import RECONNECT_PAUSE, Member
from prism.errors import InputError, LinkError
from prism.protocol.machine import NEVER


class Alarm:
    """A timer that is only ever moved earlier. An early ring is harmless, and moving is dear."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring, self._loop = ring, asyncio.get_running_loop()
        self._handle: asyncio.TimerHandle | None = None
        self._time = NEVER

    def set(self, time: float) -> None:
        if time < self._time:
            self.cancel()
            self._time, self._handle = time, self._loop.call_at(time, self._fire)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._time, self._handle = NEVER, None

    def _fire(self) -> None:
        self._time, self._handle = NEVER, None
        self._ring()


class Pump:
    def __init__(self, member: Member[Any], after_turn: Callable[[], None] = lambda: None) -> None:
        self._member, self._after_turn = member, after_turn
        self._loop = asyncio.get_running_loop()
        # A timer reads the link first, since what it waits for may be there already.
        self._alarm = Alarm(lambda: self.turn(True))
        self._hung_up = asyncio.Event()
        member.on_hang_up = self._forget
        self._loop.add_reader(member.link.fileno(), self.turn, True)

    def turn(self, read_link: bool = False, read_channel: bool = False) -> None:
        self._member.turn(read_link, read_channel)
        self._alarm.set(self._member.deadline)
        self._after_turn()

    def adopt(self, channel: Channel) -> None:
        self._member.channel = channel
        self._hung_up.clear()
        self._loop.add_reader(channel.fileno(), self.turn, False, True)
        self.turn(read_channel=True)

    async def stay_joined(
        self, join: Callable[[], Channel], complain: Callable[[str], None] = lambda text: None
    ) -> None:
        """Calls the blocking `join` whenever there is no channel, until it is cancelled."""
        last_complaint = None
        while True:
            if self._member.channel:
                await self._hung_up.wait()
            try:
                self.adopt(await asyncio.to_thread(join))
                last_complaint = None
            except (LinkError, InputError) as error:
                if str(error) != last_complaint:
                    complain(last_complaint := str(error))
                await asyncio.sleep(RECONNECT_PAUSE)

    def close(self) -> None:
        self._alarm.cancel()
        self._loop.remove_reader(self._member.link.fileno())
        self._member.close()

    def _forget(self, channel: Channel) -> None:
        self._loop.remove_reader(channel.fileno())
        self._hung_up.set()
