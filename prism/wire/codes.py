"""The code points and constants of PRISM v2.0. Formats and accumulators are in `prism.exact`."""

from enum import IntEnum
from functools import lru_cache

from prism.errors import InputError
from prism.exact.formats import Format

ETHERTYPE = 0x88B5
VERSION = 0x20
ETHERNET_HEADER_BYTES = 14
SHORTEST_FRAME = 60
CONTROL_ENDPOINT = 0xFFFE
NO_ID = 0xFFFF  # for a parent endpoint or a rank ID
MTUS = range(576, 9217)
MOST_GROUPS = 255
MOST_HOLES = 32
MOST_ELEMENTS = 2**32 - 1


class Opcode(IntEnum):
    """The frame class."""

    CONTROL = 1
    DATA = 2
    RESULT = 3
    PROGRESS = 4


class Command(IntEnum):
    STAGE = 1
    COMMIT = 2
    COMPLETE = 3
    RELEASE = 4
    ACK = 5
    ABORT = 6
    CAPS_QUERY = 7
    CAPS_RESPONSE = 8


class ControlStatus(IntEnum):
    OK = 0
    INVALID = 1
    UNSUPPORTED = 2
    NO_RESOURCE = 3
    BAD_STATE = 4
    STALE_GENERATION = 5
    TRANSACTION_CONFLICT = 6
    BINDING_INVALID = 7


class ProgressStatus(IntEnum):
    ACCEPTED = 0
    DUPLICATE = 1
    RETRY = 2
    OUT_OF_WINDOW = 3
    REJECTED = 4


class Role(IntEnum):
    SINGLE = 1
    LEAF = 2
    INTERNAL = 3
    ROOT = 4


class PeerKind(IntEnum):
    RANK = 1
    PRISM = 2


class Collective(IntEnum):
    REDUCE = 1
    ALLREDUCE = 2


# Bits are IntEnum and not IntFlag, whose operators run in Python on every frame.


class StreamFlag(IntEnum):
    LAST = 0x01
    ACCUMULATION_INEXACT = 0x02


class ProgressFlag(IntEnum):
    COMPLETE = 0x01


class BindingFlag(IntEnum):
    RESULT = 0x01


class CapabilityFlag(IntEnum):
    SHARED_PORT = 0x1
    TREE_ROLES = 0x2


class FormatBit(IntEnum):
    INT8 = 0x01
    FP16 = 0x02
    BF16 = 0x04
    FP32 = 0x08
    KULISCH = 0x10


class MtuBit(IntEnum):
    MTU_576 = 0x1
    MTU_1500 = 0x2
    MTU_9000 = 0x4


ANY_FORMAT = sum(FormatBit)
NATIVE_MASK = ANY_FORMAT - FormatBit.KULISCH
FORMAT_MASKS: dict[int, int] = {Format[bit.name]: int(bit) for bit in FormatBit}
FORMAT_MASKS[Format.AUTO] = ANY_FORMAT
MTU_MASKS = {int(bit.name.removeprefix("MTU_")): int(bit) for bit in MtuBit}

# Our default addresses; the first two are the U280 build's.
NODE_MAC = "02:50:52:49:53:00"
MANAGER_MAC = "02:50:52:49:53:ff"


@lru_cache(256)
def formats_in(mask: int) -> tuple[Format, ...]:
    return tuple(Format[bit.name] for bit in FormatBit if mask & bit)


def mac_bytes(text: str) -> bytes:
    try:
        mac = bytes.fromhex(text.replace(":", " ").replace("-", " "))
    except ValueError:
        mac = b""
    if len(mac) != 6:
        raise InputError(f"{text!r} is not a MAC address, such as {NODE_MAC}")
    return mac
