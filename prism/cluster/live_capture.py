"""One pcap stream from all the switches of a running cluster.

By default it holds whole operations, so that `prism verify` can judge every frame. It leaves out
those that are under way when it starts, and waits for those that are under way when it should end.
Keys are installed ahead of their calls, so an operation's STAGE and COMMIT may have passed before
the start: they are written again, from the manager's record, in front of its first frame.
"""

import asyncio
import base64
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Any, NamedTuple

from prism.cluster.manager_service import ManagerService
from prism.protocol.installer import TRANSACTIONS
from prism.wire import pcap
from prism.wire.codes import Command
from prism.wire.frames import control_frame

_PAUSE = 0.05
_PATIENCE = 5.0
_GRACE_SECONDS = 2.0


class Limits(NamedTuple):
    seconds: float
    size: int  # never passed
    raw: bool  # every frame as it comes, whole operations or not


def skew(theirs: float, asked: float, answered: float) -> float:
    """The least that another clock can be ahead of ours, which on one host is nothing."""
    return theirs - min(max(theirs, asked), answered)


class LiveCapture:
    def __init__(self, service: ManagerService, limits: Limits) -> None:
        self._service, self._limits = service, limits
        self._switches = [name for name in service.spec.services if name in service.channels]
        self._installations = service.manager.installer.installations
        self._earlier: dict[str, dict[str, bytes]] = {}  # STAGE bodies, by key and switch
        self._skews: list[float] = []
        self._left_out: set[str] = set()
        self._begun: set[str] = set()
        self._winding_down = False

    async def chunks(self) -> AsyncGenerator[bytes]:
        try:
            yield pcap.FILE_HEADER
            async for chunk in self._records():
                yield chunk
        finally:
            for name in self._switches:
                self._service.tell(name, "capture", "stop")

    async def _ask(self, action: str) -> list[Any]:
        questions = (self._service.ask(n, "capture", action, _PATIENCE) for n in self._switches)
        asked = time.time()
        answers = await asyncio.gather(*questions)
        if not all(answers):
            return []
        if action != "fetch":
            self._skews = [skew(answer["started"], asked, time.time()) for answer in answers]
        for answer, ahead in zip(answers, self._skews, strict=True):
            answer["started"] -= ahead
            answer["until"] -= ahead
            for entry in answer["entries"]:
                entry[0] -= ahead
        return answers

    async def _records(self) -> AsyncGenerator[bytes]:
        limits, size = self._limits, len(pcap.FILE_HEADER)
        self._note_installations()
        answers = await self._ask("start raw" if limits.raw else "start")
        if not answers:
            return
        self._note_installations()
        started = max(answer["started"] for answer in answers)
        self._left_out = {key for answer in answers for key in answer["under_way"]}
        end = started + limits.seconds
        pending: list[Any] = []
        is_last = False
        while answers:
            until = min(answer["until"] for answer in answers)
            pending += [entry for answer in answers for entry in answer["entries"]]
            pending.sort(key=lambda entry: entry[0])
            due = [entry for entry in pending if entry[0] < until]
            del pending[: len(due)]
            chunk, is_behind = bytearray(), any(answer["is_behind"] for answer in answers)
            for when, key, is_stream, text in due:
                if when >= end and limits.raw:
                    break
                # Half the size is kept for the operations that have begun.
                is_enough = when >= end or is_behind or size + len(chunk) > limits.size // 2
                self._winding_down |= is_enough and bool(self._begun)
                if is_stream and when < started:
                    self._left_out.add(key)
                for record in self._select(when, key, is_stream, base64.b64decode(text)):
                    if size + len(chunk) + len(record) > limits.size:
                        yield bytes(chunk)
                        return
                    chunk += record
            size += len(chunk)
            yield bytes(chunk)
            has_more = any(answer["more"] for answer in answers)
            is_over = until >= end + _GRACE_SECONDS * (not limits.raw) or (is_last and not has_more)
            if is_over or any(a["ended"] and a["until"] == until for a in answers):
                return
            awaits_first = not self._begun and any(map(self._is_installed, self._left_out))
            if not limits.raw and (self._winding_down or until >= end) and not awaits_first:
                # Their last frames were sent before this moment, and so come with the next answers.
                is_last = not any(map(self._is_installed, self._begun))
                self._winding_down = True
                for name in self._switches:
                    self._service.tell(name, "capture only", sorted(self._begun))
            await asyncio.sleep(0 if has_more else _PAUSE)
            answers = await self._ask("fetch")

    def _is_installed(self, key: str) -> bool:
        return bytes.fromhex(key) in self._installations

    def _note_installations(self) -> None:
        self._earlier |= {key.hex(): each.part.bodies for key, each in self._installations.items()}

    def _select(self, when: float, key: str, is_stream: bool, records: bytes) -> Iterator[bytes]:
        if self._limits.raw:
            yield from pcap.split(records)
            return
        if key not in self._begun:
            if key in self._left_out or self._winding_down:
                return
            if is_stream:
                self._begun.add(key)
                yield from pcap.split(pcap.records(self._installation_frames(key), when))
            elif key in self._earlier:
                return
        yield from pcap.split(records)

    def _installation_frames(self, key: str) -> Iterator[bytes]:
        spec = self._service.spec
        for command in (Command.STAGE, Command.COMMIT):
            subject = bytes.fromhex(key), TRANSACTIONS[command]
            for name, body in self._earlier.get(key, {}).items():
                macs = spec.switches[name].mac, spec.manager_mac
                yield control_frame(
                    *macs, *subject, command, body=body * (command == Command.STAGE)
                )
                yield control_frame(macs[1], macs[0], *subject, Command.ACK)
