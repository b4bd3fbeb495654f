"""One seed's cluster, calls, faults and crashes, played on the real state machines."""

import random
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import numpy as np

from prism.cluster.calls import Request
from prism.cluster.simulation import Simulation
from prism.cluster.spec import ClusterSpec
from prism.links.faults import NO_FAULTS, Faults, Partition
from prism.protocol.tree import Node
from tests.oracle import TYPES, random_values

FAULTS_STOP = 2.0  # seconds of virtual time
PATIENCE = 20.0
EVERY_FRAME = "software,PROGRESS_EVERY_FRAME=1"
FLOATS = ["FP16", "BF16", "FP32"]


@dataclass(frozen=True)
class Kind:
    """A shape of call. `terms` has, for each rank, the formats of its terms."""

    length: int
    terms: list
    output: str
    partial: str | None
    root: int | None
    values: str


@dataclass(eq=False)
class Attempt:
    """One rank's call, with a copy of what it gave."""

    rank: int
    kind: Kind
    terms: list
    request: Request
    timeout: float
    may_fail: bool
    ended_at: float | None = None


@dataclass
class Outcome:
    simulation: Simulation
    ranks: int
    attempts: list = field(default_factory=list)
    finished: bool = False


def random_tree(rng):
    names, ranks = count(), count()

    def build(depth):
        name = f"s{next(names)}"
        width = rng.randint(1, 3 if depth else 4)
        deeper = [depth < 2 and rng.random() < 0.3 for _ in range(width)]
        return Node(name, tuple(build(depth + 1) if down else next(ranks) for down in deeper))

    return build(0)


def random_kind(rng, ranks, hardware):
    length = rng.randint(0, rng.choices([1, 40, 300, 1500], [5, 8, 6, 1])[0])
    length = 4097 + length if hardware and rng.random() < 0.1 else length
    formats = list(TYPES) if rng.random() < 0.3 else [rng.choice(list(TYPES))]
    several = not hardware and rng.random() < 0.15
    counts = [rng.randint(rank == 0, 3) if several else 1 for rank in range(ranks)]
    terms = [rng.choices(formats, k=each) for each in counts]
    root = rng.randrange(ranks) if not several and rng.random() < 0.25 else None
    output = rng.choice([*FLOATS, *FLOATS, "KULISCH", "AUTO"])
    values = rng.choice(["normal", "sparse", "bits"])
    return Kind(length, terms, output, rng.choice([None, "auto", "kulisch"]), root, values)


def random_faults(rng, members, hardware):
    def chance(most):
        return rng.choice([0, 0, rng.random() * most / (10 if hardware else 1)])

    start = rng.random() * 0.05
    cut = Partition(rng.choice(members), start, start + rng.choice([0.01, 0.5, 1e9]))
    return Faults(
        loss=chance(0.4),
        burst=rng.choice([1, 1, 5]),
        duplicate=chance(0.3),
        reorder=chance(0.5),
        truncate=chance(0.1),
        delay=rng.choice([0, 0, 0.0005, 0.02]),
        partitions=(cut,) * (rng.random() < 0.15),
    )


class Play:
    def __init__(self, seed, capture=None):
        self.rng = rng = random.Random(seed)
        self.values = np.random.default_rng(seed)
        tree = random_tree(rng)
        self.ranks = len(tree.ranks)
        switches = [node.name for node, _ in tree.walk()]
        self.hardware = len(switches) == 1 and rng.random() < 0.2
        self.members = ["manager", *switches, *(f"rank{rank}" for rank in tree.ranks)]
        self.faults = random_faults(rng, self.members, self.hardware)
        spec = ClusterSpec.uniform(
            tree,
            link="sim",
            profile="fpga" if self.hardware else rng.choice(["software"] * 9 + [EVERY_FRAME]),
            faults=self.faults,
            mtu=rng.choice([576, 576, 1500] + [9000] * (not self.hardware)),
            window_frames=rng.choice([1, 1, 2, 3, 8, None]),
            seed=seed,
        )
        self.simulation = Simulation(spec, capture)
        self.simulation.channel_jitter = rng.choice([0, 0.0002, 0.01])
        for name in switches:  # so that neighbours' windows differ
            self.simulation.buffer_bytes[name] = spec.mtu * rng.choice([1, 10, 40, 10**6, 10**6])
        self.network = self.simulation.network
        kinds = [random_kind(rng, self.ranks, self.hardware) for _ in range(rng.randint(1, 2))]
        pattern = rng.choices(kinds, k=rng.randint(1, 3))
        steps = range(rng.randint(1, 7))
        self.script = [
            pattern[i % len(pattern)] if rng.random() < 0.85 else kinds[0] for i in steps
        ]
        self.overlap = rng.choice([1, 1, 3])
        self.pause = rng.choice([0, 0.0005, 0.03])
        self.crashes = rng.choice([0, 0, 1, 2, 4])
        self.timeout = rng.choice([PATIENCE] * 7 + [rng.random() * 0.1])
        # One rank may get one call wrong.
        self.slip = (rng.randrange(self.ranks), rng.choice(steps)) if rng.random() < 0.1 else None
        self.may_fail = self.crashes or self.slip or self.timeout < PATIENCE
        self.outcome = Outcome(self.simulation, self.ranks)
        self.open = {}  # attempts by process

    def run(self):
        rng, network, simulation = self.rng, self.network, self.simulation
        for _ in range(self.crashes):
            time = rng.random() * rng.choice([0.002, 0.02, 0.2])
            network.at(time, partial(self.crash, rng.choice(self.members)))
        network.at(FAULTS_STOP, self.heal)
        self.play_script()
        network.run(latest=max(network.now, FAULTS_STOP) + 0.5)
        # Whatever happened, the cluster must now be as good as new.
        self.slip, self.timeout = None, PATIENCE
        first = max(simulation.rank(rank).next_call for rank in range(self.ranks))
        self.script = [self.script[0]] * first
        self.play_script()
        self.script += self.script[:1] or [random_kind(rng, self.ranks, self.hardware)]
        self.may_fail = False
        self.outcome.finished = self.play_script()
        self.wind_down()
        return self.outcome

    def play_script(self):
        return self.network.run(self.advance, self.network.now + 10 * PATIENCE)

    def advance(self):
        """Lets each rank make its next call when it can, and tells whether all have made all."""
        busy = False
        for rank in range(self.ranks):
            process = self.simulation.processes[f"rank{rank}"]
            attempts = self.open.setdefault(process, [])
            for attempt in [each for each in attempts if each and each.request.call.ended]:
                attempt.ended_at = attempt.ended_at or self.network.now
                attempts.remove(attempt)
            has_more = process.machine.next_call < len(self.script)
            busy |= bool(attempts) or has_more or not process.alive
            ready = process.alive and process.machine.is_numbered and None not in attempts
            if has_more and ready and len(attempts) < self.overlap:
                attempts.append(None)
                time = self.network.now + self.pause * self.rng.random()
                self.network.at(time, partial(self.call, rank, process))
        return not busy

    def call(self, rank, process):
        self.open[process].remove(None)
        number = process.machine.next_call
        if not process.alive or number >= len(self.script):
            return
        kind = self.script[number]
        if self.slip == (rank, number):
            kind = Kind(**{**vars(kind), "length": kind.length + 1})
        formats = kind.terms[rank]
        terms = [random_values(self.values, TYPES[f], kind.length, kind.values) for f in formats]
        given = [term.copy() for term in terms]
        out = given[0] if formats[:1] == [kind.output] and self.rng.random() < 0.5 else None
        request, options = Request(range(self.ranks)), {"partial": kind.partial}
        if len(given) == 1:
            request.of_array(given[0], kind.root, kind.output, out, self.timeout, options)
        else:
            request.of_terms(given, kind.output, out, self.timeout, options)
        attempt = Attempt(rank, kind, terms, request, self.timeout, self.may_fail)
        self.open[process].append(attempt)
        self.outcome.attempts.append(attempt)
        self.simulation.begin(rank, request.call)

    def crash(self, name):
        if self.simulation.processes[name].alive:
            for attempt in self.open.get(self.simulation.processes[name], ()):
                if attempt:
                    attempt.ended_at = self.network.now
            self.simulation.kill(name)
            back = self.network.now + self.rng.choice([0, 0.001, 0.3])
            self.network.at(back, partial(self.simulation.start, name))

    def heal(self):
        for process in self.simulation.processes.values():
            if process.tap:
                process.tap.set_faults(NO_FAULTS)

    def wind_down(self):
        """Ranks leave or die, or the manager freezes and leaves it to the leases."""
        ending = self.rng.choice(["leave", "die"] + ["freeze"] * (not self.hardware))
        if ending == "freeze":
            self.simulation.processes["manager"].alive = False
        for rank in range(self.ranks):
            self.simulation.leave(rank) if ending == "leave" else self.simulation.kill(
                f"rank{rank}"
            )
        # A STAGE that came after its own ABORT is left to the lease too.
        needs_leases = ending == "freeze" or self.faults != NO_FAULTS
        self.network.run(latest=self.network.now + (60 if needs_leases else 1))
