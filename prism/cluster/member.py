"""A switch or a rank, with its link and its channel to the manager. It does not wait by itself."""

import time
from collections.abc import Callable

from prism.cluster.channel import Channel, ChannelClosedError
from prism.cluster.stepping import step
from prism.links import Link
from prism.links.tap import Tap
from prism.protocol.machine import NEVER
from prism.protocol.messages import Message
from prism.protocol.rank import Rank
from prism.protocol.switch import Switch

BACKLOG_PAUSE = 0.01
RECONNECT_PAUSE = 0.1


class Member[M: (Rank, Switch)]:
    def __init__(self, machine: M, link: Link, tap: Tap | None = None) -> None:
        self.machine: M = machine
        self.link, self.tap = link, tap
        self.channel: Channel | None = None
        self.deadline = NEVER
        self.handle: Callable[[Message, float], None] = machine.handle
        self.on_hang_up: Callable[[Channel], None] = lambda channel: None

    def turn(self, read_link: bool = False, read_channel: bool = False) -> None:
        machine, now = self.machine, time.monotonic()
        if read_channel and self.channel:
            try:
                for message in self.channel.receive():
                    self.handle(message, now)
            except ChannelClosedError:
                self.hang_up()
        arrivals = self.link.receive() if read_link else []
        self.deadline = step(machine, self.tap, arrivals, self.link.send, now)
        if self.channel and (machine.messages or self.channel.backlog):
            self.channel.send(machine.messages)
            if self.channel.backlog:
                self.deadline = min(self.deadline, now + BACKLOG_PAUSE)
        machine.messages.clear()

    def hang_up(self) -> None:
        channel, self.channel = self.channel, None
        if channel:
            self.on_hang_up(channel)
            channel.close()
            self.machine.disconnect()

    def close(self) -> None:
        self.hang_up()
        self.link.close()
