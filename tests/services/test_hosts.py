"""Members that are started one by one, with network namespaces for hosts."""

import json
import runpy
import signal

import numpy as np
import pytest

import prism
from prism.capture.verify import Verification
from prism.errors import InputError, PrismError
from tests import support
from tests.namespaces import PRISM, Network
from tests.services.support import WORKLOAD, Api, check_sum, eventually, first_line, inputs
from tests.support import ENVIRONMENT, program

WITH_TOKEN = ENVIRONMENT | {"PRISM_TOKEN": "open-sesame"}


@pytest.fixture
def network():
    with Network() as network:
        yield network


def seat(network, host, address, rank, **options):
    with host.entered():
        return network.enter_context(prism.connect(address, rank, timeout=90, **options))


def recovers(ranks):
    try:
        return len(check_sum(ranks, 1000))
    except PrismError:
        return False


def test_ethernet_over_a_lossy_bridge_with_tcpdump(network, tmp_path):
    head, top, left, right = network.lan(4)
    file = tmp_path / "cluster.yaml"
    file.write_text(f"tree: 2x2\nlink: ethernet\nmanager: {{listen: {head.ip}:8080}}")
    # The nftables hook comes after tcpdump's, so tcpdump sees frames as they were sent.
    lose = (
        "type filter hook forward priority 0; ether type 0x88b5 numgen random mod 20 0 counter drop"
    )
    network.hub.run(program("nft"), f"table bridge lossy {{ chain lose {{ {lose}; }}; }}")
    network.hub.configure("link set br0 promisc on")
    record = program("tcpdump"), "-Z", "root", "-i", "br0", "-B", "65536", "--immediate-mode", "-U"
    tcpdump = network.hub.start(*record, "-w", tmp_path / "bridge.pcap")
    assert "listening" in tcpdump.stderr.readline()
    for host, name in ((left, "leaf0"), (right, "leaf1"), (top, "root")):
        host.start(*PRISM, "switch", name, "--cluster", file, env=WITH_TOKEN)
    address = first_line(head.start(*PRISM, "manager", file, env=WITH_TOKEN))
    # Ranks 0 and 1 share one interface, and so do ranks 2 and 3.
    ranks = [seat(network, host, address, r) for r, host in enumerate((right, right, left, left))]
    for elements in (1, 2237, 40_001):
        check_sum(ranks, elements)
    for rank in ranks:
        rank.close()
    with head.entered():
        api = Api(address)
        eventually(lambda: not api("/health")["installed"])
        assert api("/topology")["ranks"][0]["state"] == "absent"
        assert sum(link["resent"] for link in api("/links")["links"]) > 0

    def verification():
        checked = Verification(tmp_path / "bridge.pcap").run()
        assert checked.verdict != "fail", checked.totals()
        return checked.verdict == "pass" and checked.outcomes["completed"] == 3

    eventually(verification, 20)
    assert "packets 0 " not in network.hub.run("nft", "list", "ruleset")
    assert "length 9012" in head.run("tcpdump", "-enqr", tmp_path / "bridge.pcap", "greater 9000")


def test_a_switch_with_a_port_for_each_neighbour(network, tmp_path):
    switch, first, second = (network.host() for _ in range(3))
    for number, host in enumerate((first, second)):
        network.cable(switch, host, name=f"port{number}", mtu=9000 if number else 1500)
        switch.configure(f"address add 10.77.{number}.1/24 dev port{number}")
        host.configure(f"address add 10.77.{number}.2/24 dev eth0")
    (tmp_path / "cluster.yaml").write_text(f"""
link: ethernet
manager: {{listen: 0.0.0.0:0, interface: port1}}
switches:
  top:
    children: [0, 1]
    interfaces: [port0, {switch.mac("port1")}]
    ports: {{manager: 1, rank0: port0, rank1: 1}}
""")
    with switch.entered(), prism.Cluster(tmp_path / "cluster.yaml") as cluster:
        _, port, token = cluster.launcher.address
        api = Api(f"{cluster.address}/#token={token}")
        ranks = [
            seat(network, first, f"10.77.0.1:{port}", 0, token=token),
            seat(network, second, f"10.77.1.1:{port}", 1, token=token, interface=second.mac()),
        ]
        check_sum(ranks, 50_000)
        link = api.link("rank1", "top")
        assert link["frames"] > 200_000 / 1514  # the narrowest port decides the MTU
        assert first.mac() in {row["from"] for row in cluster.counters()["top"]["traffic"]}
        api("/faults", "PUT", {"partitions": ["rank1"]})
        with pytest.raises(prism.OperationTimeoutError):
            check_sum(ranks, 10, timeout=1)
        assert api.link("rank1", "top")["lost"] > 0 == api.link("rank0", "top")["lost"]


def test_udp_between_hosts_in_any_order_and_through_restarts(network, tmp_path):
    head, top, left, right = network.lan(4, mtu=1500)
    file, token_file = tmp_path / "cluster.yaml", tmp_path / "token"
    file.write_text(f"""
link: udp
switches:
  top: {{children: [low, 1], address: "{top.ip}:4789"}}
  low: {{children: [0]}}
""")
    environment = ENVIRONMENT | {"PRISM_TOKEN_FILE": str(token_file)}
    where = "--cluster", file, "--manager", f"{head.ip}:8080"
    commands = {
        "low": (left, "switch", "low", *where),
        "top": (top, "switch", "top", *where),
        "manager": (head, "manager", file, "--listen", "0.0.0.0"),
    }

    def start(name):
        host, *words = commands[name]
        process = host.start(*PRISM, *words, env=environment)
        return process, first_line(process)

    members = {name: start(name) for name in commands}
    token = token_file.read_text().strip()
    assert members["manager"][1].endswith(f"#token={token}") and len(token) == 32
    assert token_file.stat().st_mode & 0o077 == 0
    assert members["top"][1] == f"{top.ip}:4789"
    with right.entered():
        api = Api(f"http://{head.ip}:8080/#token={token}")
        for path, method in (("/join", "GET"), ("/capture", "GET"), ("/faults", "PATCH")):
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                assert api.request(path, method, **headers)[0] == 401
        assert api.request("/metrics")[0] == 200
        with pytest.raises(InputError, match="token"):
            prism.connect(api.address, 0)
        # In the namespace, so that their background threads rejoin from there.
        ranks = [seat(network, right, api.address, rank, token=token) for rank in range(2)]
        check_sum(ranks, 100_000)
        for name, number in (("low", signal.SIGKILL), ("manager", signal.SIGTERM)):
            members[name][0].send_signal(number)
            assert members[name][0].wait() == (-9 if name == "low" else 0)
            start(name)
            eventually(lambda: api.is_ready() and api("/topology")["ranks"][1]["groups"])
            eventually(lambda: recovers(ranks))
    for host in (top, left, right):
        names, values = (
            line.split() for line in host.run("head", "-2", "/proc/net/snmp").splitlines()
        )
        assert dict(zip(names, values, strict=True))["FragCreates"] == "0"


def test_a_local_link_turns_away_ranks_from_other_hosts(network):
    here, there = network.lan(2)
    up = here.start(*PRISM, "up", "1", "--listen", "0.0.0.0:8080")
    address = first_line(up).replace("127.0.0.1", here.ip)
    with pytest.raises(InputError, match="does not leave its host"):
        seat(network, there, address, 0)


def test_up_keeps_its_members_running_and_stops_cleanly(network):
    host = network.host()
    up = host.start(*PRISM, "up", "2", "--link", "ethernet")
    assert first_line(up) == "http://127.0.0.1:8080"
    with host.entered():
        assert "Address already in use" in support.prism("up", status=1).stderr
        with pytest.raises(PrismError, match="another cluster"), prism.Cluster(1, "ethernet"):
            pass
    switch = host.run("pgrep", "--ns", up.pid, "--nslist", "net", "-f", "prism:root")
    host.run("kill", "-9", switch.strip())
    eventually(lambda: "starting it again" in up.stderr.readline())
    assert "rank 1: 3 results checked" in host.run(*WORKLOAD, 0, 1, "--rounds", 3, "--pause", 0)
    assert json.loads(host.run(*PRISM, "status", "--json"))["health"]["ready"]
    up.send_signal(signal.SIGTERM)
    assert up.wait() == 0
    with host.entered():
        assert "cannot reach the manager" in support.prism("status", status=1).stderr


def test_the_workload_notices_one_wrong_bit():
    workload = runpy.run_path(str(WORKLOAD[1]))
    total = prism.exact_sum([workload["values"](rank, 5 + rank, 4, 100) for rank in range(4)])
    assert workload["is_right"](total, 4)
    total.view(np.uint32)[50] ^= 1
    assert not workload["is_right"](total, 4)


def test_our_manager_drives_a_card(network, tmp_path):
    host, card = network.host(), network.host()
    network.cable(host, card, mtu=1500)
    words = "--link", "ethernet", "--listen", "eth0", "--profile", "u280"
    assert first_line(card.start(*PRISM, "switch", *words)) == "eth0"
    (tmp_path / "card.yaml").write_text("""
link: ethernet
manager: {interface: eth0}
switches:
  u280: {children: [0, 1], card: true, profile: u280}
""")
    arrays, expected = inputs(2, 10_000)
    with host.entered(), prism.Cluster(tmp_path / "card.yaml") as cluster:
        assert list(cluster.pids) == ["manager"]
        assert cluster.allreduce(arrays).tobytes() == expected.tobytes()
        assert Api(cluster.address)("/status")["topology"]["switches"][0]["state"] == "ready"


def test_a_switch_from_another_cluster_file_is_turned_away(network):
    host = network.host()
    texts = "tree: 1", "tree: 1\nprofile: fpga"
    ours, theirs = (ENVIRONMENT | {"PRISM_CLUSTER": text} for text in texts)
    first_line(host.start(*PRISM, "manager", env=ours))
    switch = host.start(*PRISM, "switch", "root", env=theirs)
    assert "different cluster files" in switch.stderr.readline()


def test_doctor_says_how_to_get_what_is_missing(network):
    bare = ENVIRONMENT | {"PATH": "/nowhere"}
    drop = program("setpriv"), "--bounding-set=-net_raw", "--inh-caps=-net_raw"
    report = network.host().start(*drop, *PRISM, "doctor", "--json", env=bare).stdout.read()
    rows = {row["name"]: row for row in json.loads(report)}
    assert rows["udp link"]["works"] and rows["shm link"]["works"]
    for name, advice in (("ethernet link", "CAP_NET_RAW"), ("tshark", "apt install tshark")):
        assert not rows[name]["works"] and advice in rows[name]["detail"]
