"""Guards for the files that a command is given."""

from pathlib import Path

from prism.errors import InputError


def keep_apart(output: Path | None, *others: Path | None) -> None:
    """Refuses an output that would replace another of the command's files."""
    if output is None or output == Path("-") or output.is_char_device():
        return
    if output.resolve() in [other.resolve() for other in others if other]:
        raise InputError(f"{output} is named twice, and would be overwritten")
