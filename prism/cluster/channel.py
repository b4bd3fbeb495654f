"""The out-of-band channel between a member and the manager.

A member asks the manager's HTTP service to upgrade `GET /join`. From then on the connection carries
lines of JSON: a hello and its answer, and then messages as `[name, field, ...]`.
"""

import http.client
import json
import os
import socket
import types
import typing
import weakref
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from prism.errors import InputError, LinkError
from prism.files import read_text
from prism.links import Link
from prism.protocol.messages import Message

UPGRADE = "prism-channel/1"
LINK_HEADER = "Prism-Link"
_LONGEST_TOKEN = 1024
_LONGEST_LINE = 16 << 20
_LONGEST_BACKLOG = 64 << 20
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class ChannelClosedError(Exception):
    """The other end has gone, or does not speak this protocol."""


class ManagerAwayError(LinkError):
    """The manager cannot be reached, but may be later."""


class Address(NamedTuple):
    host: str
    port: int
    token: str | None

    def __str__(self) -> str:
        return f"http://{self.host}:{self.port}"

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}


def token_from_environment() -> str | None:
    """PRISM_TOKEN, or else what is in the file that PRISM_TOKEN_FILE names, if that exists."""
    token, file = os.environ.get("PRISM_TOKEN", ""), os.environ.get("PRISM_TOKEN_FILE")
    if file and not token and Path(file).exists():
        token = read_text(Path(file), _LONGEST_TOKEN)
    token = token.strip()
    if len(token) > _LONGEST_TOKEN or not (token.isascii() and token.isprintable()):
        raise InputError(f"the token must be at most {_LONGEST_TOKEN:,} printable ASCII characters")
    return token or None


def parse_address(text: str, token: str | None = None) -> Address:
    """`[http://][token@]host:port[/#token=token]`. The token may also come from PRISM_TOKEN."""
    try:
        url = urlsplit(text.strip() if "//" in text else f"http://{text.strip()}")
        if url.scheme != "http" or not url.hostname or not url.port:
            raise ValueError
    except ValueError, TypeError, AttributeError:
        raise InputError("the manager's address must look like http://127.0.0.1:8080") from None
    in_url = url.username or url.fragment.partition("token=")[2]
    token = token or unquote(in_url) or token_from_environment()
    return Address(url.hostname, url.port, token)


def fetch(address: Address, path: str, timeout: float = 10.0) -> Any:
    """The JSON that the manager answers a GET with."""
    try:
        with closing(http.client.HTTPConnection(*address[:2], timeout=timeout)) as connection:
            connection.request("GET", path, headers=address.headers)
            response = connection.getresponse()
            if response.status == 200:
                return json.load(response)
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "strerror", None) or "no answer"
        raise ManagerAwayError(f"cannot reach the manager at {address}: {cause}") from None
    except ValueError:
        pass
    raise InputError(f"{address} does not answer as a PRISM manager (status {response.status})")


def _converter(kind: Any) -> Callable[[Any], Any]:
    """A function that turns JSON data into a value of this type, or raises."""
    arguments = typing.get_args(kind)
    if isinstance(kind, types.UnionType):
        present = _converter(arguments[0])
        return lambda value: None if value is None else present(value)
    if arguments and arguments[-1] is Ellipsis:
        item = _converter(arguments[0])
        return lambda values: tuple(map(item, values))
    if arguments or issubclass(kind, tuple):
        fields = [_converter(each) for each in arguments or typing.get_type_hints(kind).values()]
        make = tuple if arguments else kind._make
        return lambda values: make([read(v) for read, v in zip(fields, values, strict=True)])

    def plain(value: Any) -> Any:
        if type(value) is not kind:
            raise TypeError(value)
        return value

    return plain


_READERS = {kind.__name__: _converter(kind) for kind in typing.get_args(Message.__value__)}


_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    """A forked child's copies would hide its parent's death, and keep its seat taken."""
    for connection in list(_sockets):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited)


class Channel:
    """Never blocks once it is open."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        _sockets.add(connection)
        self.backlog = bytearray()  # not yet taken by the kernel; `send` tries again
        self._partial = b""
        self._lines: list[bytes] = []
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A host that vanishes sends no reset, and its seat must come free for its successor.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (("TCP_KEEPIDLE", 5), ("TCP_KEEPINTVL", 2), ("TCP_KEEPCNT", 5)):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        with suppress(OSError):
            self.socket.recv(1 << 20)  # unread bytes would turn our last words into a reset
        self.socket.close()

    def queue_json(self, data: Any) -> None:
        self.backlog += _encode(data).encode() + b"\n"

    def send_json(self, data: Any) -> None:
        self.queue_json(data)
        self.send(())

    def send(self, messages: Iterable[Message]) -> None:
        """A failure shows as the end of the stream when the channel is next read."""
        for message in messages:
            self.backlog += _encode((type(message).__name__, *message)).encode() + b"\n"
        try:
            del self.backlog[: self.socket.send(self.backlog)]
        except BlockingIOError:
            if len(self.backlog) > _LONGEST_BACKLOG:
                self.socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            self.backlog.clear()

    def receive_json(self) -> Any:
        """The next line if it has come, otherwise None."""
        if not self._lines:
            self._read()
        try:
            return json.loads(self._lines.pop(0)) if self._lines else None
        except ValueError, RecursionError:
            raise ChannelClosedError from None

    def receive(self) -> list[Message]:
        if not self._lines:
            self._read()
        lines, self._lines = self._lines, []
        try:
            return [
                _READERS[data[0]](data[1:]) for data in map(json.loads, map(bytes.decode, lines))
            ]
        except ValueError, TypeError, LookupError, RecursionError:
            raise ChannelClosedError from None

    def _read(self) -> None:
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            raise ChannelClosedError from None
        if not data or len(self._partial) > _LONGEST_LINE:
            raise ChannelClosedError
        *self._lines, self._partial = (self._partial + data).split(b"\n")


def describe(link: Link) -> dict[str, Any]:
    """The part of a hello that every kind of member has."""
    return {
        "mtu": min(link.port_mtus),
        "buffer_bytes": link.buffer_bytes,
        "buffer_frames": link.buffer_frames,
        "dialect": link.dialect,
    }


def require_one_dialect(hello: dict[str, Any], welcome: dict[str, Any]) -> None:
    """Both ends check, since the older one may not know to."""
    members, managers = (words.get("dialect", Link.dialect) for words in (hello, welcome))
    if members != managers:
        raise InputError(
            f"the manager runs {'an older' if managers < members else 'a newer'} release of prism, "
            "whose link this one would misread; install the same release on both"
        )


def open_channel(
    address: Address, hello: Callable[[str], dict[str, Any]], timeout: float
) -> tuple[Channel, dict[str, Any]]:
    """Joins the manager; `hello` is told the cluster's link. Gives the channel and the welcome.

    Raises `ManagerAwayError`, or `InputError` for a refusal.
    """
    connection = http.client.HTTPConnection(address.host, address.port, timeout=timeout)
    try:
        headers = {"Connection": "Upgrade", "Upgrade": UPGRADE, **address.headers}
        connection.request("GET", "/join", headers=headers)
        response = connection.getresponse()
        if response.status in (401, 403):
            raise InputError(f"the manager at {address} needs its token; set PRISM_TOKEN")
        if response.status != 101 or not (link := response.getheader(LINK_HEADER)):
            raise InputError(f"{address} is not a PRISM manager: it answers {response.status}")
        assert connection.sock is not None
        channel = Channel(connection.sock.dup())
        try:
            channel.send_json(greeting := hello(link))
            channel.socket.settimeout(timeout)
            while (welcome := channel.receive_json()) is None:
                pass
            channel.socket.setblocking(False)
            if "error" in welcome:
                raise InputError(welcome["error"])
            require_one_dialect(greeting, welcome)
        except BaseException:
            channel.socket.close()
            raise
    except (OSError, http.client.HTTPException, ChannelClosedError) as error:
        cause = getattr(error, "strerror", None) or "no answer"
        raise ManagerAwayError(f"cannot reach the manager at {address}: {cause}") from None
    finally:
        connection.close()
    return channel, welcome
