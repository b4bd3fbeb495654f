"""The mesh's fixed facts: ports, colors and timing profiles."""

from dataclasses import dataclass

from prism.errors import InputError

PE = tuple[int, int]

# A port's number is its place in this string. The four links come in opposite pairs.
PORTS = "RLUDC"
STEP = {"R": (1, 0), "L": (-1, 0), "U": (0, 1), "D": (0, -1), "C": (0, 0)}
OPPOSITE = {"R": "L", "L": "R", "U": "D", "D": "U", "C": "C"}

COLORS = 24
MAX_POSITIONS = 4
MAX_PES = 1 << 21  # A wafer has about 900,000.


@dataclass(frozen=True)
class Profile:
    """One chip's timing, in cycles, and queue depths, in wavelets."""

    name: str
    hop_latency: int
    ramp_latency: int
    switching_colors: frozenset[int]
    router_queue: int = 4
    core_queue: int = 8

    def __post_init__(self) -> None:
        if min(self.hop_latency, self.ramp_latency, self.router_queue, self.core_queue) < 1:
            raise InputError("a profile's latencies and queue depths must be at least 1")
        if max(self.router_queue, self.core_queue) > 128:
            raise InputError("a profile's queues hold at most 128 wavelets")

    @property
    def stage_latency(self) -> int:
        """The cost model's k: up the ramp, through the sender's router, and down a ramp."""
        return 2 * self.ramp_latency + 1


PROFILES = {
    "wse2": Profile("wse2", 1, 2, frozenset(range(COLORS))),
    "wse3": Profile("wse3", 2, 3, frozenset([*range(10), 12, 13, 16, 17, 20, 21])),
}
DEFAULT_PROFILE = "wse3"


def find_profile(profile: str | Profile) -> Profile:
    if isinstance(profile, Profile):
        return profile
    if profile not in PROFILES:
        raise InputError(f"no fabric profile is called {profile!r}; use {' or '.join(PROFILES)}")
    return PROFILES[profile]


def neighbor(pe: PE, port: str) -> PE:
    return pe[0] + STEP[port][0], pe[1] + STEP[port][1]


def port_bits(ports: str) -> int:
    return sum(1 << PORTS.index(port) for port in ports)
