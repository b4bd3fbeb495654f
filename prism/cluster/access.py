"""Where a manager listens, and who may use it: anyone on loopback, elsewhere its token's holder."""

import hmac
import ipaddress
import os
import secrets
import socket

from prism.cluster.channel import Address
from prism.errors import LinkError

EVERYWHERE = "0.0.0.0"


def is_loopback(host: str) -> bool:
    """No name but `localhost` counts, since whoever owns a name decides where it leads."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def new_token() -> str:
    return secrets.token_hex(16)


def own_address(listen: tuple[str, int]) -> Address:
    """How this host reaches a manager that will listen there, with a token if it needs one."""
    host, port = listen
    token = None if is_loopback(host) else os.environ.get("PRISM_TOKEN") or new_token()
    return Address("127.0.0.1" if host == EVERYWHERE else host, port, token)


def open_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), backlog=1024)
    except OSError as error:
        cause = os.strerror(error.errno) if (error.errno or 0) > 0 else "no such host"
        raise LinkError(f"the manager cannot listen on {host}:{port}: {cause}") from None


def is_authorised(authorization: str | None, token: str | None) -> bool:
    given = (authorization or "").encode(errors="replace")
    return not token or hmac.compare_digest(given, f"Bearer {token}".encode())
