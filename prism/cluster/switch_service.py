"""One switch on a real link, under asyncio."""

import asyncio
import fcntl
import json
import logging
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from prism.cluster.access import is_loopback
from prism.cluster.channel import Address, Channel, describe, open_channel, token_from_environment
from prism.cluster.descriptors import prepare_for_many_members
from prism.cluster.heap import keep_freed_memory
from prism.cluster.member import Member
from prism.cluster.pump import Pump
from prism.cluster.recording import Recording
from prism.cluster.spec import ClusterSpec
from prism.cluster.stepping import switch_report
from prism.errors import InputError
from prism.links.faults import Faults
from prism.protocol.messages import Message, Reply, Request
from prism.wire import pcap
from prism.wire.train import Parcel

_JOIN_TIMEOUT = 2.0
_LOOKUP_PAUSE = 0.25
log = logging.getLogger("prism")


class SwitchService:
    """With no manager's address it stands alone, and serves whoever has the manager's MAC."""

    def __init__(
        self, spec: ClusterSpec, name: str, manager: Address | None, capture: Path | None = None
    ) -> None:
        self.spec, self.name, self._manager = spec, name, manager
        toward = manager.host if manager else "127.0.0.1"
        beside_manager = spec.manager_interface if is_loopback(toward) else None
        self.link = spec.open_link(spec.switches[name].listen or beside_manager or "", toward)
        self.switch, self.tap = spec.create_switch(name, self.link), spec.create_tap(name)
        if capture:
            self.tap.recorders.append(partial(_append, capture))
        self._member = Member(self.switch, self.link, self.tap)
        self._member.handle = self._handle
        # What the manager can ask for, beyond the protocol. Arguments and answers are JSON data.
        self.verbs: dict[str, Callable[[Any], Any]] = {
            "report": lambda _: switch_report(self.switch, self.tap, self.link.count_drops()),
            "settings": self._take_settings,
            "faults": lambda data: self._set_faults(Faults.from_data(data)),
            "capture": self._capture,
            "capture only": self._capture_only,
        }
        self._faults = spec.switches[name].faults
        self._recording: Recording | None = None

    @classmethod
    async def open(
        cls, spec: ClusterSpec, name: str, manager: Address | None, capture: Path | None = None
    ) -> SwitchService:
        """Waits until the manager's name leads somewhere, since the link follows that route."""
        has_complained = False
        while manager:
            try:
                await asyncio.to_thread(socket.gethostbyname, manager.host)
                break
            except OSError, UnicodeError:
                if not has_complained:
                    log.info("waiting for the name %s to resolve", manager.host)
                has_complained = True
                await asyncio.sleep(_LOOKUP_PAUSE)
        return cls(spec, name, manager, capture)

    async def serve(self) -> None:
        """Runs until it is cancelled."""
        prepare_for_many_members()
        keep_freed_memory()
        pump = Pump(self._member)
        try:
            if self._manager:
                await pump.stay_joined(partial(self._join, self._manager), log.info)
            await asyncio.Event().wait()
        finally:
            pump.close()

    def _join(self, manager: Address) -> Channel:
        # The manager may write its token's file after we have started.
        manager = manager._replace(token=manager.token or token_from_environment())
        channel = open_channel(manager, self._hello, _JOIN_TIMEOUT)[0]
        log.info("switch %s has joined the manager at %s", self.name, manager)
        return channel

    def _hello(self, link: str) -> dict[str, Any]:
        if link.split()[0] != self.spec.link:
            raise InputError(f"the manager's link is {link}, but this switch's is {self.spec.link}")
        return {
            "switch": self.name,
            "outline": self.spec.outline(self.name),
            "address": self.link.address,
            **describe(self.link),
        }

    def _handle(self, message: Message, now: float) -> None:
        if isinstance(message, Request):
            answer = self.verbs[message.verb](json.loads(message.argument))
            self.switch.messages.append(Reply(message.number, json.dumps(answer)))
        else:
            self.switch.handle(message, now)

    def _take_settings(self, settings: dict[str, Any]) -> None:
        """What the manager knows better than the cluster file: ranks' MACs, and the faults."""
        self.spec.macs.update({name: bytes.fromhex(m) for name, m in settings["macs"].items()})
        if (faults := Faults.from_data(settings["faults"])) != self._faults:
            self._set_faults(faults)

    def _set_faults(self, faults: Faults) -> None:
        self._faults = faults
        self.tap.set_faults(faults)

    def _capture_only(self, keys: list[str]) -> None:
        if self._recording:
            self._recording.keep_only(keys)

    def _capture(self, action: str) -> dict[str, Any] | None:
        if self._recording and action != "fetch":
            self._recording.end()
            self._recording = None
        if action in ("start", "start raw"):
            self._recording = Recording(self.switch, self.tap, raw=action == "start raw")
        return self._recording.fetch() if self._recording else None


def _append(path: Path, parcels: Sequence[Parcel]) -> None:
    """All switches add to one file, before they act on the frames, so it is in causal order."""
    with path.open("ab") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        file.write(pcap.records(parcels, time.time()))
