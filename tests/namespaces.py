"""Private network namespaces, joined by veth pairs and bridges, to stand for hosts.

    with Network() as network:
        first, second = network.lan(2, mtu=1500)   # each has eth0, at first.ip and second.ip
        server = first.start(*PRISM, "manager", ...)
        with second.entered():                     # sockets made here belong to `second`
            ...

Namespaces have no names, so tests cannot collide, and none outlives the test. Without the right to
make them, the test is skipped.
"""

import ctypes
import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.support import ENVIRONMENT, program

PRISM = (sys.executable, "-m", "prism")
_CLONE_NEWNET = 0x4000_0000
_OWN = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None)


@contextmanager
def _coming_back():
    home = os.open(_OWN, os.O_RDONLY)
    try:
        yield
    finally:
        _libc.setns(home, _CLONE_NEWNET)
        os.close(home)


class Host:
    ip = "127.0.0.1"

    def __init__(self, cleanup):
        self._cleanup = cleanup
        with _coming_back():
            if _libc.unshare(_CLONE_NEWNET):
                pytest.skip("needs the right to make network namespaces")
            self._descriptor = os.open(_OWN, os.O_RDONLY)
        cleanup.callback(os.close, self._descriptor)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.configure("link set lo up")

    @contextmanager
    def entered(self):
        """Moves this thread here, and so the sockets, threads and processes that it makes."""
        with _coming_back():
            assert _libc.setns(self._descriptor, _CLONE_NEWNET) == 0
            yield self

    def start(self, *command, **options):
        """A process, with its output in pipes, that is killed when the network closes."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with self.entered():
            process = subprocess.Popen(
                list(map(str, command)), **{**pipes, "env": ENVIRONMENT, **options}
            )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def run(self, *command, input=None):
        """The output of a command that must succeed."""
        process = self.start(*command, stdin=subprocess.PIPE)
        output, errors = process.communicate(input, timeout=120)
        assert process.returncode == 0, f"{command}\n{output}\n{errors}"
        return output

    def configure(self, *lines):
        """Runs commands of `ip`."""
        self.run(program("ip"), "-batch", "-", input="\n".join(lines))

    def mac(self, interface="eth0"):
        return json.loads(self.run(program("ip"), "-j", "link", "show", interface))[0]["address"]


class Network(ExitStack):
    hub = None  # the host that holds the bridge of the last `lan`, as br0

    def host(self):
        if sys.platform != "linux":
            pytest.skip("needs Linux")
        return Host(self)

    def cable(self, one, other, name="eth0", other_name="eth0", mtu=9000):
        """A veth pair between two hosts."""
        one.configure(
            f"link add {name} mtu {mtu} type veth "
            f"peer name {other_name} mtu {mtu} netns {other.path}",
            f"link set {name} up",
        )
        other.configure(f"link set {other_name} up")
        for host, interface in ((one, name), (other, other_name)):
            # Asking for a link's state makes the kernel settle it, which can otherwise take 1 s.

            host.mac(interface)

    def lan(self, count, mtu=9000):
        """Hosts on one bridge, with addresses from 10.77.0.1 on."""
        hub = self.hub = self.host()
        hub.configure(f"link add br0 mtu {mtu} type bridge", "link set br0 up")
        hosts = [self.host() for _ in range(count)]
        for number, host in enumerate(hosts, 1):
            host.ip = f"10.77.0.{number}"
            self.cable(host, hub, other_name=f"port{number}", mtu=mtu)
            hub.configure(f"link set port{number} master br0")
            host.configure(f"address add {host.ip}/24 dev eth0")
        return hosts
