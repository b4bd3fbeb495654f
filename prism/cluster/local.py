"""A cluster on this host for the length of a `with` block."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Self, Unpack, cast

from prism.cluster.calls import Options, one_for_each_rank
from prism.cluster.channel import fetch
from prism.cluster.communicator import Communicator, connect, run_together
from prism.cluster.launcher import Launcher
from prism.cluster.simulation import Simulation
from prism.cluster.spec import ClusterSpec
from prism.errors import InputError, MemberLostError
from prism.exact import Array
from prism.files import replacing
from prism.links.faults import Faults
from prism.protocol.hardware import parse_profile
from prism.protocol.transfer import Call
from prism.wire.pcap import FILE_HEADER

_OWN_GROUP = "launcher"  # apart from ranks in other processes
_MOST_OWN_RANKS = 128  # each takes several descriptors, of which a process often has only 1,024


class Cluster:
    """A manager and switches, as processes or, on the `sim` link, as a simulation in this one.

    `tree` is a shape such as "2x4", or a cluster file, which the other arguments override.
    `backend` may map switch names to back ends. `pcap` records every frame.
    """

    def __init__(
        self,
        tree: str | int | os.PathLike[str] | ClusterSpec = "4",
        link: str | None = None,
        backend: str | Mapping[str, str] | None = None,
        *,
        profile: str | None = None,
        mtu: int | None = None,
        faults: Faults | None = None,
        seed: int | None = None,
        window_frames: int | None = None,
        pcap: str | os.PathLike[str] | None = None,
    ) -> None:
        changes = link, backend, profile, faults, mtu, window_frames, seed
        self.spec = ClusterSpec.of(tree).changed(*changes)
        for name, switch in self.spec.switches.items():
            if not parse_profile(switch.profile).mtus:
                raise InputError(f"switch {name} has a LINK_MTU below 576, so it drops all CONTROL")
        self.size = len(self.spec.tree.ranks)
        self._pcap = None if pcap is None else Path(pcap)
        self._running: Launcher | Simulation | None = None
        self._communicators: list[Communicator] = []
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            capture = self._pcap and stack.enter_context(replacing(self._pcap))
            file = stack.enter_context(capture.open("wb")) if capture else None
            if self.spec.link == "sim":
                self._running = Simulation(self.spec, file)
            else:
                if file:
                    file.write(FILE_HEADER)
                    file.flush()
                self._running = Launcher(self.spec, file)
                self._running.start()
                stack.callback(self._running.stop)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        running, self._running = self._running, None
        # The capture of a failed operation is the one most worth having.
        is_whole = error is None or (
            isinstance(error, Exception) and not isinstance(error, InputError)
        )
        try:
            self._disconnect()
            if isinstance(running, Simulation) and is_whole:
                running.close()
            elif isinstance(running, Launcher) and is_whole and self._pcap:
                running.settle()
        finally:
            self._cleanup.__exit__(*((None, None, None) if is_whole else (kind, error, traceback)))

    @property
    def launcher(self) -> Launcher:
        running = self._require_running()
        if not isinstance(running, Launcher):
            raise InputError("a cluster on the sim link has no processes to connect to")
        return running

    @property
    def address(self) -> str:
        """The manager's, for `prism.connect`."""
        return str(self.launcher.address)

    @property
    def pids(self) -> dict[str, int]:
        """The process of the manager and of each switch."""
        return {name: process.pid for name, process in self.launcher.processes.items()}

    def restart(self, name: str) -> None:
        """Replaces the process of a switch or of "manager", and waits until it has rejoined."""
        if name not in self.launcher.processes:
            raise InputError(f"there is no {name!r}: choose from {', '.join(self.pids)}")
        self.launcher.spawn(name)
        self.launcher.wait_until_ready()

    def counters(self) -> dict[str, Any]:
        """Each switch's counts, drops, injected faults, back-end figures and traffic."""
        running = self._require_running()
        if isinstance(running, Simulation):
            return running.report()
        return dict(fetch(running.address, "/counters"))

    def allreduce(
        self,
        arrays: Iterable[Any],
        dtype: Any = None,
        timeout: float | None = None,
        *,
        root: int | None = None,
        progress: Callable[[int], None] | None = None,
        **options: Unpack[Options],
    ) -> Array:
        """Plays every rank, one array each, and returns the sum. With a `root` it is a REDUCE.

        `progress` is told now and then how many elements of the result are in.
        """
        running = self._require_running()
        requests = one_for_each_rank(arrays, self.size, root, dtype, timeout, **options)
        calls = [request.call for request in requests]
        recipient = requests[root or 0]

        def on_turn() -> None:
            if progress:
                progress(recipient.call.progress)

        if isinstance(running, Simulation):
            running.run_calls(calls, on_turn)
        else:
            self._run_on(running, calls, on_turn)
        for request in requests:
            request.result()
        return cast(Array, recipient.result())

    def _run_on(self, launcher: Launcher, calls: list[Call], on_turn: Callable[[], None]) -> None:
        if self.size > _MOST_OWN_RANKS:
            raise InputError(
                f"one process plays at most {_MOST_OWN_RANKS} ranks on a real link, "
                f"not {self.size}; use the sim link"
            )
        launcher.check()
        try:
            for rank in range(len(self._communicators), self.size):
                token, port = launcher.address.token, self.spec.manager_interface
                self._communicators.append(
                    connect(self.address, rank, group=_OWN_GROUP, token=token, interface=port)
                )
            run_together(self._communicators, calls, on_turn)
        except BaseException:
            self._disconnect(orderly=False)
            raise
        if any(isinstance(call.error, MemberLostError) for call in calls):
            launcher.check()

    def _disconnect(self, orderly: bool = True) -> None:
        while self._communicators:
            self._communicators.pop().close(orderly=orderly)

    def _require_running(self) -> Launcher | Simulation:
        if self._running is None:
            raise InputError("the cluster is not running; use it in a with block")
        return self._running
