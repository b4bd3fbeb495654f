"""The live side of a replay: our end of the link, and any switches that we started."""

import selectors
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from typing import BinaryIO

from prism.capture.target import lone_switch
from prism.cluster.spec import SwitchSpec
from prism.cluster.stepping import step
from prism.links import Link, open_link
from prism.protocol.machine import NEVER, Hop, Outbox
from prism.protocol.switch import Switch
from prism.wire import pcap
from prism.wire.train import Parcel, frame_count, macs_of

_LONGEST_WAIT = 1.0


class Bench:
    """Plays every member but the switches from one address, and so bridges between those."""

    def __init__(self, link: Link, capture: BinaryIO | None, stack: ExitStack) -> None:
        self.link, self.frames_sent = link, 0
        self.addresses: dict[bytes, str | None] = {}  # of each switch, by its live MAC
        self._capture, self._stack = capture, stack
        self._switches: dict[Link, Switch] = {}
        self._selector = stack.enter_context(selectors.DefaultSelector())
        self._selector.register(link, selectors.EVENT_READ, link)
        if capture:
            capture.write(pcap.FILE_HEADER)

    def start_switch(self, kind: str, spec: SwitchSpec, manager_mac: bytes) -> None:
        link = self._stack.enter_context(closing(open_link(kind, "")))
        self._switches[link] = lone_switch(kind, spec, manager_mac)(link)
        self._selector.register(link, selectors.EVENT_READ, link)
        self.addresses[spec.mac] = link.address

    def hop(self, mac: bytes, port: int = 0) -> Hop:
        """A frame for no known switch goes to the first, which is to drop it."""
        return Hop(port, self.addresses.get(mac) or next(iter(self.addresses.values())))

    def send(self, outbox: Outbox) -> None:
        if outbox:
            self._record(parcel for parcel, _ in outbox)
            self.frames_sent += sum([frame_count(parcel) for parcel, _ in outbox])
            self.link.send(outbox)
            outbox.clear()

    def wait(self, deadline: float, receive: Callable[[Parcel, Hop], None]) -> None:
        """One turn, which ends by the deadline. `receive` gets what the switches sent to us."""
        soonest = min([each.deadline for each in self._switches.values()], default=NEVER)
        timeout = min(min(deadline, soonest) - time.monotonic(), _LONGEST_WAIT)
        ready = [key.data for key, _ in self._selector.select(max(0, timeout))]
        now = time.monotonic()
        for link, switch in self._switches.items():
            if link in ready or now >= switch.deadline:
                step(switch, None, link.receive() if link in ready else [], link.send, now)
                switch.messages.clear()
        bridged: Outbox = []
        for parcel, hop in self.link.receive() if self.link in ready else ():
            destination, source = macs_of(parcel)
            if source in self.addresses:
                self._record([parcel])
                if destination not in self.addresses:
                    receive(parcel, hop)
                elif hop.address:
                    bridged.append((parcel, self.hop(destination)))
        if bridged:
            self.link.send(bridged)

    def _record(self, parcels: Iterable[Parcel]) -> None:
        if self._capture:
            self._capture.write(pcap.records(parcels, time.time()))
