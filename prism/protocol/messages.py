"""What members and the manager tell each other out of band, over ordered and reliable channels.

The protocol leaves this barrier undefined. Every field is plain JSON data; keys are in hex.
"""

from typing import Any, NamedTuple

from prism import errors
from prism.errors import OperationError, PrismError


class Signature(NamedTuple):
    """One rank's view of a call. Ranks may differ in `format` and `terms` only."""

    shape: tuple[int, ...] | None  # None from a rank with no terms, which learns it
    format: int  # KULISCH for a rank that sends the exact sum of several terms
    terms: int
    output: int | None
    root: int | None  # None for ALLREDUCE
    accumulator: int
    partial: int | None  # None leaves it to the manager
    kulisch_bits: int | None


class Ticket(NamedTuple):
    """What one rank needs for its part in an operation, the key apart."""

    signature: Signature
    shape: tuple[int, ...]
    output: int
    kulisch_bits: int
    mtu: int
    window: int  # frames, in each direction
    switch_mac: str
    switch_address: str | None
    switch_endpoint: int
    gets_result: bool
    reliable: bool
    # If so, the rank reports its result at once, and the call ends on the manager's `Complete`.
    confirmed: bool
    first: int  # the part of the vector that this operation covers
    length: int


# From a rank.


class Announce(NamedTuple):
    """Sent only for a call that no grant foresaw."""

    call: int
    signature: Signature


class Received(NamedTuple):
    call: int
    key: str


class Done(NamedTuple):
    """Every call below this one has ended at this rank."""

    call: int


class Synced(NamedTuple):
    epoch: int
    call: int


class Ask(NamedTuple):
    """The call is about to time out: who is missing?"""

    call: int
    patience: float


class Leave(NamedTuple):
    call: int


# To a rank.


class Grant(NamedTuple):
    """Committed keys for consecutive calls."""

    call: int
    keys: tuple[str, ...]
    ticket: Ticket


class Revoke(NamedTuple):
    """The grants from this call on were wrong guesses."""

    call: int


class Complete(NamedTuple):
    call: int
    shape: tuple[int, ...]
    output: int
    kulisch_bits: int


class Reset(NamedTuple):
    """Every key is void. With a cause, calls that are still waiting for one fail too."""

    epoch: int
    cause: str | None


class Resume(NamedTuple):
    """Calls go on from this number. Those below it have failed on some rank."""

    call: int
    cause: str | None


class Left(NamedTuple):
    """Another rank has left in good order, without making this call."""

    call: int
    cause: str


class Gathered(NamedTuple):
    """Every seat has been taken, so no rank can still turn up with other call numbers."""


class Explain(NamedTuple):
    call: int
    text: str


# Both ways between a rank and the manager.


class Fail(NamedTuple):
    call: int
    kind: str
    text: str

    @staticmethod
    def of(call: int, error: BaseException) -> Fail:
        return Fail(call, type(error).__name__, str(error))

    def error(self) -> PrismError:
        kind: Any = getattr(errors, self.kind, None)
        known = isinstance(kind, type) and issubclass(kind, OperationError | errors.InputError)
        return (kind if known else OperationError)(self.text)


# Between the manager and a switch, and for an inquiry also a rank.


class Reign(NamedTuple):
    """The manager's job ID, told to each switch that joins."""

    job_id: int


class Parent(NamedTuple):
    mac: str
    address: str | None


class Fault(NamedTuple):
    key: str
    kind: str
    text: str


class Inquire(NamedTuple):
    number: int
    key: str


class Request(NamedTuple):
    """For a switch's service, not its state machine. The argument and the answer are JSON."""

    number: int
    verb: str
    argument: str


class Reply(NamedTuple):
    number: int
    answer: str


class Testify(NamedTuple):
    number: int
    # A switch gives (endpoint, elements received, elements of ours acknowledged) for each binding.
    streams: tuple[tuple[int, int, int], ...]
    next_call: int  # from a rank


type Message = (
    Announce
    | Received
    | Done
    | Synced
    | Ask
    | Leave
    | Grant
    | Revoke
    | Complete
    | Reset
    | Resume
    | Left
    | Gathered
    | Explain
    | Fail
    | Reign
    | Parent
    | Fault
    | Inquire
    | Testify
    | Request
    | Reply
)
