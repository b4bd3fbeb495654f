"""A whole cluster on the `sim` link: the real state machines, repeatable from a seed."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, BinaryIO

from prism.backends.numpy import NumpyBackend
from prism.cluster.spec import ClusterSpec, rank_mac
from prism.cluster.stepping import step, switch_report
from prism.links.sim import Network
from prism.links.tap import Tap
from prism.protocol.machine import NEVER, Machine, Outbox
from prism.protocol.manager import Manager, Member
from prism.protocol.messages import Leave, Message
from prism.protocol.planner import Site
from prism.protocol.rank import Rank
from prism.protocol.switch import Switch
from prism.protocol.transfer import Call
from prism.wire import pcap
from prism.wire.codes import MTUS
from prism.wire.train import Parcel

GROUP = "world"
_CHANNEL_LATENCY = 50e-6


class Process:
    """One life of one member."""

    def __init__(self, machine: Machine, tap: Tap | None, address: str, member: Member) -> None:
        self.machine, self.tap, self.address, self.member = machine, tap, address, member
        self.alive = True
        self.manager: Process | None = None  # the one that it has a channel to
        self.wake_at = NEVER
        self.channel_free_at = 0.0


class Simulation:
    """Members are named "manager", by their switch name, or as "rank3"."""

    def __init__(self, spec: ClusterSpec, capture: BinaryIO | None = None) -> None:
        self.spec, self.network = spec, Network()
        self.processes: dict[str, Process] = {}
        self.channel_jitter = 0.0
        self.buffer_bytes: dict[str, int] = {}  # what a switch claims for its link, if limited
        self._random = random.Random(spec.seed)
        self._lives = count()
        self._capture = capture
        self._channels: dict[Member, Process] = {}  # as the manager sees them
        if capture:
            capture.write(pcap.FILE_HEADER)
        for name in spec.macs:
            self.start(name)

    @property
    def manager(self) -> Manager:
        return self._machine("manager", Manager)

    def switch(self, name: str) -> Switch:
        return self._machine(name, Switch)

    def rank(self, number: int) -> Rank:
        return self._machine(f"rank{number}", Rank)

    def _machine[M: Machine](self, name: str, kind: type[M]) -> M:
        machine = self.processes[name].machine
        assert isinstance(machine, kind)
        return machine

    def start(self, name: str) -> None:
        """Starts a member, or a new life of one that was killed."""
        spec, address = self.spec, f"{name}/{next(self._lives)}"
        if name == "manager":
            manager = Manager(spec.tree, spec.settings, self._random.getrandbits(64))
            process = Process(manager, None, address, name)
        elif name in spec.switches:
            tap = spec.create_tap(name)
            tap.recorders += [self._record] * bool(self._capture)
            switch = spec.create_switch(name)
            # Virtual time stands still while a back end works, so all can take the same steps.
            switch.fix_step(NumpyBackend.lanes_per_step)
            process = Process(switch, tap, address, name)
        else:
            number = int(name.removeprefix("rank"))
            process = Process(Rank(number, rank_mac(number)), None, address, (GROUP, number))
        self.processes[name] = process
        self.network.receivers[address] = partial(self._turn, process)
        manager_process = self.processes["manager"]
        for each in self.processes.values() if name == "manager" else [process]:
            if each.alive and manager_process.alive and each is not manager_process:
                each.manager = manager_process
                self._over_channel(each, partial(self._join, each, manager_process))

    def kill(self, name: str) -> None:
        process = self.processes[name]
        process.alive = False
        del self.network.receivers[process.address]
        if process.manager:
            self._over_channel(process, partial(self._lose, process, process.manager))
        if name == "manager":
            self._channels = {}
            for each in self.processes.values():
                if each.manager is process:
                    each.manager = None
                    self._over_channel(each, partial(self._disconnect, each))

    def begin(self, rank: int, call: Call) -> None:
        self.rank(rank).start(call, self.network.now)
        self._turn(self.processes[f"rank{rank}"], [])

    def leave(self, rank: int) -> None:
        self.rank(rank).leave()
        self._turn(self.processes[f"rank{rank}"], [])
        self.kill(f"rank{rank}")

    def run_calls(self, calls: Sequence[Call], on_turn: Callable[[], None]) -> None:
        """Makes one call at each rank, and runs until all have ended."""
        for rank, call in enumerate(calls):
            self.begin(rank, call)
        waiting = list(calls)

        def ended() -> bool:
            on_turn()
            while waiting and waiting[-1].ended:
                waiting.pop()
            return not waiting

        self.network.run(ended)

    def report(self) -> dict[str, Any]:
        reports = {}
        for name in self.spec.switches:
            tap = self.processes[name].tap
            assert tap is not None
            reports[name] = switch_report(self.switch(name), tap, {})
        return reports

    def close(self) -> None:
        """Lets the ranks leave and the manager release everything, so that a capture is whole."""
        for rank in self.spec.tree.ranks:
            if self.processes[f"rank{rank}"].alive:
                self.leave(rank)
        manager = self.manager
        self.network.run(
            lambda: not (manager.groups or manager.installer.installations), self.network.now + 5
        )

    def _record(self, parcels: Sequence[Parcel]) -> None:
        assert self._capture is not None
        self._capture.write(pcap.records(parcels, self.network.now))

    def _turn(self, process: Process, arrivals: Outbox) -> None:
        if not process.alive:
            return
        network, machine = self.network, process.machine
        send = partial(network.send, process.address)
        deadline = step(machine, process.tap, arrivals, send, network.now)
        if deadline < process.wake_at:
            process.wake_at = deadline
            network.at(deadline, partial(self._wake, process, deadline))
        if isinstance(machine, Manager):
            for member, message in machine.messages:
                if peer := self._channels.get(member):
                    self._over_channel(peer, partial(self._to_member, peer, process, message))
            machine.messages.clear()
        elif isinstance(machine, Rank | Switch):
            for message in machine.messages if process.manager else ():
                self._over_channel(process, partial(self._to_manager, process, message))
            machine.messages.clear()

    def _wake(self, process: Process, time: float) -> None:
        if process.wake_at == time:
            process.wake_at = NEVER
            self._turn(process, [])

    def _over_channel(self, process: Process, action: Callable[[], None]) -> None:
        """Channels may be slow, but keep their order."""
        delay = _CHANNEL_LATENCY + self.channel_jitter * self._random.random()
        process.channel_free_at = max(process.channel_free_at, self.network.now + delay)
        self.network.at(process.channel_free_at, action)

    def _join(self, process: Process, manager_process: Process) -> None:
        if not (process.alive and manager_process.alive):
            return
        if process.member in self._channels:  # the end of its last life has yet to arrive
            self._over_channel(process, partial(self._join, process, manager_process))
            return
        self._channels[process.member] = process
        machine, now = process.machine, self.network.now
        if isinstance(machine, Rank):
            site = Site(rank_mac(machine.number))
            self.manager.add_rank(GROUP, None, machine.number, site, machine.has_history, now)
        else:
            name = str(process.member)
            self.manager.add_switch(
                name,
                self.spec.site(
                    name, process.address, MTUS[-1], self.buffer_bytes.get(name, 1 << 40)
                ),
            )
        self._turn(manager_process, [])

    def _lose(self, process: Process, manager_process: Process) -> None:
        if self._channels.get(process.member) is process:
            del self._channels[process.member]
            self.manager.lose(process.member, self.network.now)
            self._turn(manager_process, [])

    def _disconnect(self, process: Process) -> None:
        if isinstance(process.machine, Rank | Switch):
            process.machine.disconnect()
        self._turn(process, [])

    def _to_manager(self, process: Process, message: Message) -> None:
        if self._channels.get(process.member) is process:
            if isinstance(message, Leave):
                del self._channels[process.member]
            self.manager.handle(process.member, message, self.network.now)
            self._turn(self.processes["manager"], [])

    def _to_member(self, process: Process, manager_process: Process, message: Message) -> None:
        if process.manager is manager_process and isinstance(process.machine, Rank | Switch):
            process.machine.handle(message, self.network.now)
            self._turn(process, [])
