"""A service holds descriptors for each rank of each group, and must outlive a shortage of them."""

import asyncio
import errno
import resource
from contextlib import suppress
from typing import Any


def prepare_for_many_members() -> None:
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    loop = asyncio.get_running_loop()
    usual = loop.get_exception_handler() or type(loop).default_exception_handler

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # asyncio reports an `accept` that found no descriptor, and tries again a second later.
        number = getattr(context.get("exception"), "errno", None)
        if not ("socket" in context and number in (errno.EMFILE, errno.ENFILE)):
            usual(loop, context)

    loop.set_exception_handler(handle)
