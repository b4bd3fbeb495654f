"""Builds of the FPGA, from its eight parameters."""

import re
from dataclasses import dataclass, fields, replace

from prism.errors import InputError
from prism.exact.formats import Accumulator, Format, minimum_bits
from prism.protocol.profile import EXACT_TUPLES, SOFTWARE, Profile
from prism.wire.codes import CapabilityFlag

LANES_PER_BANK = 16
OUT_OF_ORDER_FRAMES = 16
RESULT_VALUE_BYTES = {576: 512, 1500: 1408}  # of a native RESULT frame, by MTU
_ARRIVAL_TUPLES = tuple(
    (Format.FP32, Accumulator.FP32_ARRIVAL, Format.FP32, output)
    for output in (Format.FP32, Format.AUTO)
)


@dataclass(frozen=True)
class Build:
    """The RTL's parameters, with the default build's values."""

    NUM_PORTS: int = 2
    LINK_MTU: int = 1500
    KULISCH_W: int = 320
    MAX_KULISCH_BITS: int = 4096
    MAX_ORIGINAL_TERMS: int = 16
    MAX_CHILDREN: int = 8
    EXACT_BANKS: int = 8
    ENABLE_FP32_ACCUMULATION: int = 1

    def __post_init__(self) -> None:
        """The elaboration guards."""
        self._require("NUM_PORTS", 1, 8)
        self._require("MAX_CHILDREN", 1, 8)
        self._require("MAX_ORIGINAL_TERMS", self.MAX_CHILDREN, 65535, "MAX_CHILDREN")
        self._require("KULISCH_W", minimum_bits(self.MAX_ORIGINAL_TERMS), 320, "MAX_ORIGINAL_TERMS")
        self._require("MAX_KULISCH_BITS", 278, 4096)
        self._require("ENABLE_FP32_ACCUMULATION", 0, 1)
        if self.KULISCH_W % 2:
            raise InputError(f"KULISCH_W is {self.KULISCH_W}, but must be even")
        if self.EXACT_BANKS not in (4, 8):
            raise InputError(f"EXACT_BANKS is {self.EXACT_BANKS}, but must be 4 or 8")
        if self.ENABLE_FP32_ACCUMULATION and self.NUM_PORTS == 2 and self.EXACT_BANKS != 8:
            raise InputError("EXACT_BANKS must be 8 with ENABLE_FP32_ACCUMULATION and 2 ports")

    def _require(self, name: str, low: int, high: int, cause: str = "") -> None:
        """`cause` is the parameter that sets the lower bound."""
        value = getattr(self, name)
        if not low <= value <= high:
            since = f", since {cause} is {getattr(self, cause)}" if cause and value < low else ""
            raise InputError(f"{name} is {value}, but must be from {low} to {high}{since}")

    def profile(self, name: str) -> Profile:
        return Profile(
            name=name,
            hardware=True,
            tuples=EXACT_TUPLES + _ARRIVAL_TUPLES * self.ENABLE_FP32_ACCUMULATION,
            maximum_terms=self.MAX_ORIGINAL_TERMS,
            maximum_elements=4096,
            maximum_kulisch_bits=self.MAX_KULISCH_BITS,
            mtus=tuple(mtu for mtu in RESULT_VALUE_BYTES if mtu <= self.LINK_MTU),
            window_intervals=16,
            window_bytes=65536,
            maximum_children=self.MAX_CHILDREN,
            maximum_bindings=self.MAX_CHILDREN,
            flags=CapabilityFlag.SHARED_PORT,
            ports=self.NUM_PORTS,
            maximum_contexts=1,
            lease=float("inf"),
            auto_tile=self.EXACT_BANKS * LANES_PER_BANK,
        )


BUILDS = {"fpga": Build(), "u280": Build(1, 1500, 280, 280, 2, 2, 4, 0)}
_EVERY_FRAME = "PROGRESS_EVERY_FRAME"


def _split(text: str) -> tuple[str, dict[str, int]]:
    """A base profile and its settings. Settings alone change `fpga`."""
    words = re.split(r"[\s,]+", re.sub(r"\s*=\s*", "=", text.strip(" ,\t\r\n")))
    base = "fpga" if "=" in words[0] else words.pop(0).lower()
    if base not in (SOFTWARE.name, *BUILDS):
        raise InputError(
            f"there is no profile {base!r}: choose software, fpga or u280, "
            "or change a build, as in fpga,MAX_CHILDREN=4"
        )
    known = [field.name for field in fields(Build)] if base in BUILDS else [_EVERY_FRAME]
    settings: dict[str, int] = {}
    for word in words:
        name, _, value = word.upper().partition("=")
        if name not in known or not re.fullmatch(r"[0-9]{1,9}", value):
            raise InputError(f"{word!r} is not NAME=NUMBER with a name from {', '.join(known)}")
        if settings.setdefault(name, int(value)) != int(value):
            raise InputError(f"{name} is given as both {settings[name]} and {value}")
    return base, settings


def parse_build(text: str) -> Build:
    """`fpga`, `u280`, or either with changes, such as `u280,NUM_PORTS=2`."""
    base, settings = _split(text)
    if base not in BUILDS:
        raise InputError(f"{base} is not a hardware build: choose {' or '.join(BUILDS)}")
    return replace(BUILDS[base], **settings)


def parse_profile(text: str) -> Profile:
    """A build, `software`, or `software,PROGRESS_EVERY_FRAME=1`."""
    base, settings = _split(text)
    name = ",".join([base, *(f"{name}={value}" for name, value in settings.items())])
    if base in BUILDS:
        return parse_build(text).profile(name)
    return replace(SOFTWARE, name=name, answers_every_frame=bool(settings.get(_EVERY_FRAME)))
