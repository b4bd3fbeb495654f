"""A rank's seat at a manager: what the blocking and the asyncio communicators share."""

import operator
import os
import time
from collections.abc import Iterable
from typing import Any

from prism.cluster.calls import seconds
from prism.cluster.channel import Channel, ManagerAwayError, describe, open_channel, parse_address
from prism.cluster.member import RECONNECT_PAUSE, Member
from prism.cluster.spec import rank_mac
from prism.cluster.witness import Witness
from prism.errors import InputError
from prism.links import open_link
from prism.protocol.rank import Rank

_JOIN_TIMEOUT = 5.0


class Session:
    def __init__(
        self,
        address: str,
        rank: int,
        ranks: Iterable[int] | None,
        group: str | None,
        token: str | None,
        listen: str | None,
    ) -> None:
        self.address = parse_address(address, token)
        try:
            self.rank = operator.index(rank)
            self._members = None if ranks is None else sorted({*map(operator.index, ranks)})
        except TypeError:
            raise InputError(
                f"ranks are integers, not {rank if ranks is None else ranks!r}"
            ) from None
        if not 0 <= self.rank < 0xFFFF:
            raise InputError(f"there is no rank {rank}: ranks count from 0")
        self._group = group or ",".join(map(str, self._members or ())) or "world"
        self._listen = listen or os.environ.get("PRISM_INTERFACE")
        self.ranks: tuple[int, ...] = ()
        self.member: Member[Rank]

    def open(self, timeout: float) -> Channel:
        """The first join. It waits for a manager that is not up yet."""
        deadline = time.monotonic() + (0 if timeout == 0 else seconds(timeout))
        while True:
            try:
                return self.join(max(0.1, min(_JOIN_TIMEOUT, deadline - time.monotonic())))
            except BaseException as error:
                is_late = time.monotonic() + RECONNECT_PAUSE >= deadline
                if is_late or not isinstance(error, ManagerAwayError):
                    if hasattr(self, "member"):
                        self.member.close()
                    raise
            time.sleep(RECONNECT_PAUSE)

    def join(self, timeout: float = _JOIN_TIMEOUT) -> Channel:
        channel, welcome = open_channel(self.address, self._hello, timeout)
        self.ranks = tuple(welcome["ranks"])
        return channel

    def _hello(self, link_kind: str) -> dict[str, Any]:
        if not hasattr(self, "member"):
            link_kind, _, interface = link_kind.partition(" ")
            link = open_link(link_kind, self._listen or interface or None, self.address.host)
            self._mac = link.claim(link.mac or rank_mac(self.rank), or_another=True)
            name = f"the manager at {self.address}"
            self.member = Member(Rank(self.rank, self._mac, link.allocate, name), link)
            self.member.handle = Witness(self.member.machine).handle
        return {
            "rank": self.rank,
            "group": self._group,
            "members": self._members,
            "mac": self._mac.hex(":"),
            "has_history": self.member.machine.has_history,
            **describe(self.member.link),
        }
