"""The errors that PRISM raises. Each message is complete: the command line prints it as it is."""


def printable(text: str) -> str:
    """Text from outside, with terminal controls and invisible characters written as escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class PrismError(Exception):
    """The base of every error of ours."""

    exit_status = 1


class InputError(PrismError, ValueError):
    """The caller's arguments or files are unusable."""

    exit_status = 2


class FrameError(PrismError):
    """A frame breaks a validity rule."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(rule, detail)
        self.rule = rule
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.rule}: {self.detail}"


class LinkError(PrismError):
    """A link cannot be opened or used on this machine."""


class OperationError(PrismError):
    """A collective operation failed. No rank may use its output."""


class NotRepresentableError(OperationError):
    """An exact sum does not fit a result type that never rounds: INT8 or a Kulisch element."""


class MismatchError(OperationError):
    """Ranks disagree on the shape, type or kind of one call."""


class OperationTimeoutError(OperationError, TimeoutError):
    """An operation did not finish in time. The message names who was missing."""


class MemberLostError(OperationError):
    """A rank, a switch or the manager left or restarted."""
