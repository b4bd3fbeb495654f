"""What carries frames between members. Every link carries whole, valid PRISM frames."""

import importlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence

from prism.exact import Array
from prism.protocol.machine import Outbox
from prism.wire.codes import MTUS
from prism.wire.packing import new_bytes

REAL_LINKS = ("shm", "udp", "ethernet")


class Link(ABC):
    """Never blocks, and may lose frames: the protocol recovers them."""

    address: str | None = None  # where peers reach this end, if the link has addresses
    mac: bytes | None = None  # if the link dictates one
    port_mtus: Sequence[int] = (MTUS[-1],)
    buffer_bytes: int  # frame bytes that can wait here without being dropped
    buffer_frames = 1 << 30  # and how many frames, however short
    dialect = 1  # of what the link wraps frames in; ends that differ would misread each other

    def __init__(self) -> None:
        self.drops: Counter[str] = Counter()

    @abstractmethod
    def fileno(self) -> int:
        """Readable when `receive` has something."""

    @abstractmethod
    def receive(self) -> Outbox:
        """What has arrived, up to a bounded amount, and where from."""

    @abstractmethod
    def send(self, outbox: Outbox) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @property
    def place(self) -> str:
        """Where this end is, as people would name it."""
        return self.address or ""

    def claim(self, mac: bytes, *, or_another: bool = False) -> bytes:
        """Makes this end the owner of a MAC, on a link that delivers by MAC. Gives the MAC."""
        return mac

    def count_drops(self) -> dict[str, int]:
        """`drops`, with those that the kernel counts."""
        return self.drops

    def allocate(self, size: int) -> Array:
        """Memory for values that are about to be sent, where sending them costs least."""
        return new_bytes(size)


def open_link(kind: str, listen: str | None = None, toward: str = "127.0.0.1") -> Link:
    """`listen` is this end's address or interfaces, in the link's own notation; "" asks for any
    free one, and None for an end that only starts exchanges. `toward` is the manager's host."""
    link: Link = importlib.import_module(f"{__name__}.{kind}").create(listen, toward)
    return link
