"""One switch on a real link, under asyncio."""

import asyncio
import fcntl
import json
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from prism.cluster.channel import Address, Channel, open_channel
from prism.cluster.member import Member
from prism.cluster.pump import Pump
from prism.cluster.spec import ClusterSpec
from prism.cluster.stepping import switch_report
from prism.errors import InputError
from prism.links import open_link
from prism.protocol.messages import Message, Reply, Request
from prism.wire import pcap
from prism.wire.train import Parcel

_JOIN_TIMEOUT = 2.0
log = logging.getLogger("prism")


class SwitchService:
    """With no manager's address it stands alone, and serves whoever has the manager's MAC."""

    def __init__(
        self, spec: ClusterSpec, name: str, manager: Address | None, capture: Path | None = None
    ) -> None:
        self.spec, self.name, self._manager = spec, name, manager
        toward = manager.host if manager else "127.0.0.1"
        self.link = open_link(spec.link, spec.switches[name].listen, toward)
        self.switch, self.tap = spec.create_switch(name, self.link), spec.create_tap(name)
        if capture:
            self.tap.recorders.append(partial(_append, capture))
        self._member = Member(self.switch, self.link, self.tap)
        self._member.handle = self._handle
        # What the manager can ask for, beyond the protocol. Arguments and answers are JSON data.
        self.verbs: dict[str, Callable[[Any], Any]] = {
            "report": lambda _: switch_report(self.switch, self.tap, self.link.count_drops())
        }

    async def serve(self) -> None:
        """Runs until it is cancelled."""
        pump = Pump(self._member)
        try:
            if self._manager:
                await pump.stay_joined(partial(self._join, self._manager), log.info)
            await asyncio.Event().wait()
        finally:
            pump.close()

    def _join(self, manager: Address) -> Channel:
        return open_channel(manager, self._hello, _JOIN_TIMEOUT)[0]

    def _hello(self, link: str) -> dict[str, Any]:
        if link != self.spec.link:
            raise InputError(f"the manager's link is {link}, but this switch's is {self.spec.link}")
        return {
            "switch": self.name,
            "address": self.link.address,
            "mtu": min(self.link.port_mtus),
            "buffer_bytes": self.link.buffer_bytes,
            "buffer_frames": self.link.buffer_frames,
        }

    def _handle(self, message: Message, now: float) -> None:
        if isinstance(message, Request):
            answer = self.verbs[message.verb](json.loads(message.argument))
            self.switch.messages.append(Reply(message.number, json.dumps(answer)))
        else:
            self.switch.handle(message, now)


def _append(path: Path, parcels: Sequence[Parcel]) -> None:
    """All switches add to one file, before they act on the frames, so it is in causal order."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(pcap.records(parcels, time.time()))
