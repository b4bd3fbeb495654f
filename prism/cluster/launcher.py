"""Starts a cluster's manager and switches as processes on this host, and stops them."""

import fcntl
import os
import pickle
import subprocess
import sys
import time
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import prism
from prism.cluster.access import open_listener, own_address
from prism.cluster.channel import fetch
from prism.cluster.child import Job
from prism.cluster.spec import ClusterSpec
from prism.errors import InputError, LinkError, MemberLostError

MOST_PROCESSES = 256
_START_TIMEOUT = 60.0
_SETTLE_TIMEOUT = 2.0
# Children run this very copy of the package, wherever the launcher found it.
_PROGRAM = "import sys; sys.path.append(sys.argv[1]); from prism.cluster.child import main; main()"
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}
_launchers: weakref.WeakSet[Launcher] = weakref.WeakSet()


def _disown_inherited() -> None:
    """A forked child must neither keep its parent's processes alive nor stop them."""
    for launcher in list(_launchers):
        while launcher.processes:
            process = launcher.processes.popitem()[1]
            process.returncode = 0
            with suppress(OSError), process:
                pass


os.register_at_fork(after_in_child=_disown_inherited)


class Launcher:
    def __init__(self, spec: ClusterSpec, capture: IO[bytes] | None = None) -> None:
        if len(spec.switches) >= MOST_PROCESSES:
            raise InputError(
                f"the tree has {len(spec.switches):,} switches, past the limit of "
                f"{MOST_PROCESSES} processes; use the sim link"
            )
        self.spec, self._capture = spec, capture
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.address = own_address(spec.listen)
        _launchers.add(self)

    def start(self) -> None:
        try:
            for name in ("manager", *self.spec.services):
                self.spawn(name)
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def spawn(self, name: str) -> None:
        """Starts one member, in place of an earlier process of that name."""
        self._end(name)
        if name != "manager":
            self._spawn(name, self._capture.fileno() if self._capture else None)
            return
        # Listening starts here, so that members which come up first simply wait in the backlog.
        with open_listener(self.spec.listen[0], self.address.port) as listener:
            self.address = self.address._replace(port=listener.getsockname()[1])
            self._spawn(name, listener.fileno())

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT + len(self.processes)
        while time.monotonic() < deadline:
            self.check()
            with suppress(LinkError):
                if fetch(self.address, "/health", 1)["ready"]:
                    return
            time.sleep(0.005)
        missing = ", ".join(fetch(self.address, "/health")["missing"])
        raise LinkError(f"these switches did not answer the manager's frames in time: {missing}")

    def check(self) -> None:
        """Raises if a process has ended, with its own last words."""
        for name, process in self.processes.items():
            if process.poll() is not None and process.stdout:
                cause = process.stdout.read().decode() or f"exit status {process.returncode}"
                subject = "the manager" if name == "manager" else f"switch {name}"
                raise MemberLostError(f"{subject} stopped: {cause}")

    def settle(self) -> None:
        """Gives the manager time to release the last operation, so that a capture is whole."""
        deadline = time.monotonic() + _SETTLE_TIMEOUT
        with suppress(LinkError):
            while time.monotonic() < deadline and fetch(self.address, "/health", 0.5)["installed"]:
                time.sleep(0.002)

    def stop(self) -> None:
        for process in self.processes.values():
            if process.stdin:
                with suppress(OSError):
                    process.stdin.write(b"\n")  # a fork by C code may hold the pipe open
                    process.stdin.close()
        deadline = time.monotonic() + 1
        for name, process in list(self.processes.items()):
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            self._end(name)

    def _spawn(self, name: str, descriptor: int | None) -> None:
        with ExitStack() as stack:
            if descriptor is not None:
                # If our own standard streams are closed, it may have the number of one.
                descriptor = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
                stack.callback(os.close, descriptor)
            self._start_process(Job(self.spec, name, self.address, descriptor))

    def _start_process(self, job: Job) -> None:
        package_home = str(Path(prism.__file__).parent.parent)
        process = self.processes[job.name] = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, package_home, f"prism:{job.name}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[job.descriptor] if job.descriptor else [],
            env=_ENVIRONMENT | dict(os.environ),
            process_group=0,  # Ctrl-C is for the launcher, which stops them in order
        )
        assert process.stdin is not None
        with suppress(BrokenPipeError):
            pickle.dump(job, process.stdin)
            process.stdin.flush()

    def _end(self, name: str) -> None:
        if process := self.processes.pop(name, None):
            with suppress(OSError), process:
                process.kill()
