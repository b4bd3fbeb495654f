"""Reading what people type, and writing files whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prism.errors import InputError

_DESCRIPTOR_FOLDERS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))


def read_text(path: Path, limit_bytes: int) -> str:
    """The text of a UTF-8 file, without its byte order mark and with plain line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > limit_bytes:
        raise InputError(f"{path} is larger than the limit of {limit_bytes:,} bytes")
    return text


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file that becomes `path` if the block succeeds, and vanishes if it does not.

    It is created on entry, so an unwritable place is found before any work is done.
    """
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a directory")
    if path.parent in _DESCRIPTOR_FOLDERS or (path.exists() and not path.is_file()):
        yield path  # A pipe, a device or an open descriptor must not be renamed over.
        return
    target = path.resolve()
    owner = os.getpid()
    scratch = target.with_name(f".{owner}.{target.name}")
    try:
        scratch.touch()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        yield scratch
        if os.getpid() == owner:  # a forked child leaves the block too
            scratch.replace(target)
    finally:
        if os.getpid() == owner:
            scratch.unlink(missing_ok=True)
