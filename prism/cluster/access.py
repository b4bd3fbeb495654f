"""Where a manager listens, and who may use it: anyone on loopback, elsewhere its token's holder."""

import hmac
import ipaddress
import os
import re
import secrets
import socket
from collections.abc import Mapping

from prism.cluster.channel import Address, token_from_environment
from prism.errors import InputError, LinkError

EVERYWHERE = "0.0.0.0"
USUAL_PORT = 8080
_LISTEN = re.compile(
    r"(?:http://)?([A-Za-z0-9_-]{1,63}(?:\.[A-Za-z0-9_-]{1,63})*)?(?::([0-9]{1,5}))?/?"
)


def is_loopback(host: str) -> bool:
    """No name but `localhost` counts, since whoever owns a name decides where it leads."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def new_token() -> str:
    return secrets.token_hex(16)


def parse_listen(text: str, port: int = USUAL_PORT) -> tuple[str, int]:
    """`host:port`, or either alone. With no host it is loopback."""
    text = text.strip()
    found = _LISTEN.fullmatch(f":{text}" if text.isdecimal() else text)
    if not text or not found or int(found[2] or 0) > 0xFFFF:
        raise InputError(f"{text!r:.80} is not an address; write it as 127.0.0.1:{USUAL_PORT}")
    return (found[1] or "127.0.0.1").lower(), int(found[2] or port)


def own_address(listen: tuple[str, int]) -> Address:
    """How this host reaches a manager that will listen there, with a token if it needs one."""
    host, port = listen
    token = token_from_environment() or (None if is_loopback(host) else new_token())
    return Address("127.0.0.1" if host == EVERYWHERE else host, port, token)


def open_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), backlog=1024)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise LinkError(f"the manager cannot listen on {host}:{port}: {cause}") from None


def is_authorised(authorization: str | None, token: str | None) -> bool:
    given = (authorization or "").encode(errors="replace")
    return not token or hmac.compare_digest(given, f"Bearer {token}".encode())


def foreign_page(headers: Mapping[str, str], has_token: bool) -> str | None:
    """Why a request seems to come from someone else's web page, if it does."""
    host = headers.get("Host", "localhost").lower()
    # A page's owner can point its own name at 127.0.0.1, and so be of the same origin as we are.
    if not has_token and not is_loopback(re.sub(r":[0-9]*$", "", host).strip("[]")):
        return "without a token, the manager answers only to localhost and loopback addresses"
    origin = headers.get("Origin", f"http://{host}").lower()
    is_ours = headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
    if not is_ours or origin not in (f"http://{host}", f"https://{host}"):
        return "pages from other origins cannot use the manager"
    return None
