"""Raw Ethernet against a bare send and receive loop; what idling and an open dashboard cost.

It needs the right to make network namespaces, and for the dashboard Playwright and Chromium.
"""

import multiprocessing
import os
import shutil
import signal
import socket
import statistics
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import prism
from benchmarks.timing import report
from prism.cluster.cluster_file import parse_cluster
from prism.wire.codes import ETHERTYPE
from tests.namespaces import Network

# Each rank is on a host of its own, with a veth pair to one port of the switch.
CLUSTER = """
link: ethernet
manager: {listen: "10.77.0.1:0"}
switches:
  root: {children: [0, 1, 2, 3], interfaces: [p0, p1, p2, p3], ports: {1: 1, 2: 2, 3: 3}}
"""
FRAME = b"\x02" * 12 + ETHERTYPE.to_bytes(2) + bytes(8998)
fork = multiprocessing.get_context("fork")


@contextmanager
def processes(*jobs):
    started = [fork.Process(target=job, args=arguments) for job, *arguments in jobs]
    for process in started:
        process.start()
    try:
        yield started
    finally:
        for process in started:
            os.kill(process.pid, signal.SIGSTOP)  # so that none sees another go
        for process in started:
            process.kill()
            process.join()


def rate(read, seconds):
    before, started = read(), time.perf_counter()
    time.sleep(seconds)
    return (read() - before) / (time.perf_counter() - started)


def raw_socket(host):
    with host.entered():
        raw = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    raw.bind(("eth0", ETHERTYPE))
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 20)
    return raw


def send_forever(host):
    send = raw_socket(host).send
    while True:
        send(FRAME)


def receive_forever(host, count):
    receive, buffer = raw_socket(host).recv_into, bytearray(len(FRAME))
    while True:
        for _ in range(256):
            receive(buffer)
        count.value += 256


def bare_frames(sender, receiver):
    """One process sends and another receives, so that the loop has both cores, as we do."""
    count = fork.RawValue("q")
    with processes((send_forever, sender), (receive_forever, receiver, count)):
        time.sleep(0.15)
        return rate(lambda: count.value, 0.6)


def rank_forever(host, cluster, rank, elements, count, last):
    token, group = cluster.launcher.address.token, str(elements)
    with host.entered():
        communicator = prism.connect(cluster.address, rank, group=group, token=token)
    values = np.random.default_rng(rank).standard_normal(elements, np.float32)
    out, calls = np.empty_like(values), 0
    while True:
        while calls >= last.value:
            time.sleep(0.5)
        communicator.allreduce(values, out=out)
        calls += 1
        if rank == 0:
            count.value = calls


@contextmanager
def reducing(hosts, cluster, elements):
    """Ranks that reduce up to call `last`. Gives the count of calls, `last`, and the processes."""
    count, last = fork.RawValue("q"), fork.RawValue("q", 1 << 60)
    jobs = [(rank_forever, h, cluster, r, elements, count, last) for r, h in enumerate(hosts)]
    with processes(*jobs) as ranks:
        while count.value < 5:
            assert all(rank.is_alive() for rank in ranks)
            time.sleep(0.05)
        yield count, last, ranks


def processor_seconds(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def measure_frames_and_idling(network, hosts, cluster):
    def frames():
        """In full frames, so that PROGRESS and CONTROL add next to nothing."""
        return sum(row["bytes"] for row in cluster.counters()["root"]["traffic"]) / len(FRAME)

    with reducing(hosts, cluster, 25 << 18) as (count, last, ranks):
        ours = max(rate(frames, 0.6) for _ in range(4))
        last.value = count.value + 2
        while count.value < last.value:
            time.sleep(0.05)
        sender, receiver = network.host(), network.host()
        network.cable(sender, receiver)
        bare = max(bare_frames(sender, receiver) for _ in range(4))
        pids = [*cluster.pids.values(), *(rank.pid for rank in ranks)]
        before = {pid: processor_seconds(pid) for pid in pids}
        time.sleep(2)
        idle = max(processor_seconds(pid) - then for pid, then in before.items()) / 2
    figure = f"{ours:,.0f} against {bare:,.0f} a second: {ours / bare:.0%}"
    work = "Frames of 25 MiB allreduces over veth, against a bare loop"
    report(work, figure, "at least 60%", ours >= 0.6 * bare)
    report(
        "The busiest process of an idle cluster", f"{idle:.2%} of a core", "under 1%", idle < 0.01
    )


def measure_dashboard(hosts, cluster):
    """Spells with the page shown and hidden take turns. A hidden page asks for nothing."""
    with reducing(hosts, cluster, 1 << 18) as (count, _, _), sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, devtools = browser.new_page(), browser.new_browser_cdp_session()
        page.goto(cluster.address)
        page.evaluate("void Object.defineProperty(document, 'hidden', {get: () => window.away})")

        def spell(is_shown):
            page.evaluate("away => { window.away = away }", not is_shown)
            time.sleep(1 if is_shown else 3)  # ranks go on hashing for 3 s
            before = browser_seconds()
            return rate(lambda: count.value, 2), (browser_seconds() - before) / 2

        def browser_seconds():
            parts = devtools.send("SystemInfo.getProcessInfo")["processInfo"]
            return sum(part["cpuTime"] for part in parts)

        shown, hidden = zip(*[(spell(True), spell(False)) for _ in range(3)], strict=True)
    cost = 1 - max(shown)[0] / max(hidden)[0]
    load = statistics.median(share for _, share in shown)
    figure = f"{cost:.1%} fewer 1 MiB allreduces; Chromium itself takes {load:.1%} of a core"
    report("An open dashboard, with its browser on the same cores", figure, "under 5%", cost < 0.05)


def main():
    with Network() as network:
        head, hosts = network.host(), [network.host() for _ in range(4)]
        for number, host in enumerate(hosts):
            network.cable(head, host, name=f"p{number}")
            head.configure(f"address add 10.77.{number}.1/24 dev p{number}")
            host.configure(
                f"address add 10.77.{number}.2/24 dev eth0",
                f"route add default via 10.77.{number}.1",
            )
        with head.entered(), prism.Cluster(parse_cluster(CLUSTER, "CLUSTER")) as cluster:
            measure_frames_and_idling(network, hosts, cluster)
            measure_dashboard(hosts, cluster)


if __name__ == "__main__":
    main()
