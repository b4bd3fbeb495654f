"""How a group's ranks find each other through torch's store.

A store outlives a group and even a restart of the job, so nothing in it is believed unless it
quotes a fresh random word. The first rank publishes one as the meeting's name; each other rank
signs in under that name with its own; and the first rank's answer quotes them all.
"""

import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from prism.cluster.access import is_loopback
from prism.errors import InputError, LinkError, OperationTimeoutError, PrismError
from prism.torch.errors import have_not

LOOPBACK = "127.0.0.1"
_PAUSE = 0.005
_LONGEST_PAUSE = 0.1


class Guest(NamedTuple):
    word: str
    host: str
    address: str  # its own on the way to the store


class Meeting(NamedTuple):
    name: str
    address: str  # where the other ranks reach this one
    manager: str
    token: str | None


def meet(
    store: dist.Store,
    ranks: Sequence[int],
    index: int,
    timeout: float,
    open_cluster: Callable[[str], tuple[str, str | None]],
) -> Meeting:
    """The first rank calls `open_cluster` with its address, for the manager's and its token."""
    guest = Guest(secrets.token_hex(8), _host_identity(), _own_address(store))
    patience = _Patience(store, ranks, timeout)
    if index == 0:
        return _lead(store, ranks, guest, patience, open_cluster)
    name = None
    while True:
        if store.check(["meeting"]) and name != (latest := store.get("meeting").decode()):
            name = latest
            store.set(f"{name}/{index}", json.dumps(guest))
        if name and store.check([f"{name}/answer"]):
            answer = json.loads(store.get(f"{name}/answer"))
            if guest.word in answer["words"]:
                break
        patience.wait(name)
    if "error" in answer:
        raise InputError(f"rank {ranks[0]} could not start the group: {answer['error']}")
    address = guest.address
    if is_loopback(address) or is_loopback(answer["address"]):
        address = _address_toward(answer["address"])
    return Meeting(name, address, answer["manager"], answer["token"])


def _lead(
    store: dist.Store,
    ranks: Sequence[int],
    own: Guest,
    patience: _Patience,
    open_cluster: Callable[[str], tuple[str, str | None]],
) -> Meeting:
    name = own.word
    keys = [f"{name}/{index}" for index in range(len(ranks))]
    store.set(keys[0], json.dumps(own))
    store.set("meeting", name)
    while not store.check(keys):
        patience.wait(name)
    guests = [Guest(*json.loads(store.get(key))) for key in keys]
    words = [guest.word for guest in guests]
    try:
        address = _reachable_address(own, guests)
        meeting = Meeting(name, address, *open_cluster(address))
    except PrismError as error:
        store.set(f"{name}/answer", json.dumps({"words": words, "error": str(error)}))
        raise
    store.set(f"{name}/answer", json.dumps({"words": words, **meeting._asdict()}))
    return meeting


class _Patience:
    def __init__(self, store: dist.Store, ranks: Sequence[int], timeout: float) -> None:
        self._store, self._ranks, self._timeout = store, ranks, timeout
        self._start = time.monotonic()

    def wait(self, name: str | None) -> None:
        waited = time.monotonic() - self._start
        if waited < self._timeout:
            time.sleep(min(_PAUSE + waited / 20, _LONGEST_PAUSE, self._timeout - waited))
            return
        keys = {rank: f"{name}/{index}" for index, rank in enumerate(self._ranks)}
        missing = [rank for rank, key in keys.items() if name and not self._store.check([key])]
        raise OperationTimeoutError(
            f"the group was not complete after {self._timeout:g} s: "
            + have_not(missing or self._ranks[:1], "joined")
        )


def _host_identity() -> str:
    """The same for processes that can share memory and a loopback interface."""
    parts = [socket.gethostname(), os.geteuid()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(Path("/proc/self/ns/net").stat().st_ino)
    return repr(parts)


def _own_address(store: dist.Store) -> str:
    if chosen := os.environ.get("PRISM_INTERFACE", "").partition(":")[0]:
        with suppress(OSError):  # on the ethernet link it names an interface instead
            socket.inet_aton(chosen)
            return chosen
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    try:
        return _address_toward(getattr(store, "host", None) or socket.gethostname())
    except LinkError:
        return LOOPBACK


def _reachable_address(own: Guest, guests: Sequence[Guest]) -> str:
    """On the store's own host, its name often stands for a loopback address."""
    remote = [guest.address for guest in guests if guest.host != own.host]
    if not remote:
        return LOOPBACK
    if not is_loopback(own.address):
        return own.address
    for address in remote:
        if not is_loopback(address):
            return _address_toward(address)
    raise InputError(
        "the ranks are on several hosts, but none knows an IPv4 address beyond loopback; "
        "set PRISM_INTERFACE to each host's address"
    )


def _address_toward(host: str) -> str:
    """Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 9))
        except OSError as error:
            raise LinkError(f"there is no route to {host}: {error.strerror}") from None
        return str(probe.getsockname()[0])
