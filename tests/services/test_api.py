"""The HTTP API of a running cluster."""

import hashlib
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest
from prometheus_client.parser import text_string_to_metric_families

import prism
from prism.capture.verify import Verification
from prism.cluster.access import foreign_page
from prism.cluster.live_capture import skew
from tests import support
from tests.services.support import Api, check_sum, eventually, inputs, running, seated


@pytest.fixture(scope="module")
def cluster():
    with prism.Cluster("2x2") as cluster:
        yield cluster


@pytest.fixture
def api(cluster):
    api = Api(cluster.address)
    yield api
    api.request("/faults", "PUT", "{}")


@pytest.fixture
def ranks(cluster, request):
    with seated(cluster.address, 4, group=request.node.name) as ranks:
        yield ranks


@contextmanager
def kept_busy(ranks, elements=3000):
    stop = Event()

    def work():
        while not stop.wait(0.01):
            check_sum(ranks, elements)

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        try:
            yield
        finally:
            stop.set()
        working.result()


def samples(api):
    families = text_string_to_metric_families(api.read("/metrics").decode())
    return {
        (each.name, *sorted(each.labels.values())): each.value
        for family in families
        for each in family.samples
    }


def test_health_and_topology(api, cluster):
    assert api("/health")["missing"] == []
    with prism.connect(cluster.address, 2):
        topology = api("/topology")
        assert api("/health/rank2")["groups"] == ["world"]
        assert [api.request(f"/health/{n}")[0] for n in ("root", "rank1", "rank4")] == [
            200,
            503,
            404,
        ]
    assert {each["name"]: each["children"] for each in topology["switches"]} == {
        "root": ["leaf0", "leaf1"],
        "leaf0": ["rank0", "rank1"],
        "leaf1": ["rank2", "rank3"],
    }


def test_counters_follow_the_work(api, ranks):
    before = samples(api)
    for seed in range(3):
        check_sum(ranks, 10_000, seed)

    def growth(*key):
        return samples(api).get(key, 0) - before.get(key, 0)

    eventually(lambda: growth("prism_operations_completed_total") == 3)
    assert growth("prism_switch_events_total", "elements", "root") == 30_000
    assert growth("prism_link_bytes_total", "leaf0", "rank1") >= 3 * 40_000
    assert api.link("rank1", "leaf0")["bytes"] >= 3 * 40_000


def test_results_are_hashed_only_while_someone_watches(api, ranks):
    check_sum(ranks, 100)
    api.read("/metrics")
    assert not any(rank._member.machine.on_end for rank in ranks)

    def hashed():
        api("/operations")
        check_sum(ranks, 1000)
        return [row for row in api("/operations")["recent"] if row["sha256"]]

    newest = eventually(hashed)[0]
    assert newest["sha256"] == hashlib.sha256(inputs(4, 1000)[1]).hexdigest()[:16]
    assert newest["what"] == "allreduce of float32 (1000,)"


def test_status_names_the_rank_that_is_waited_for(api, cluster):
    arrays, _ = inputs(4, 10)
    with seated(cluster.address, 4, group="[red]\x1b[2J") as ranks, ThreadPoolExecutor(3) as pool:
        for rank in (0, 2, 3):
            pool.submit(ranks[rank].allreduce, arrays[rank])
        try:
            eventually(lambda: [w["members"] for w in api("/operations")["waiting"]] == [["rank1"]])
            shown = support.prism("status", cluster.address).stdout
        finally:
            ranks[1].allreduce(arrays[1])
    assert "rank 1 under leaf0 has sent 0 of 10 elements, and has not made this call" in shown
    assert r"[red]\x1b[2J" in shown and "\x1b" not in shown


def test_faults_are_set_counted_by_link_and_outlast_a_switch(api, cluster, ranks):
    api("/faults", "PUT", {"duplicate": 0.1})
    assert api("/faults/leaf1", "PATCH", {"loss": "10%"})["leaf1"]["duplicate"] == 0.1
    cluster.restart("leaf1")
    eventually(lambda: all(rank._member.machine._resumed for rank in ranks))
    eventually(lambda: len(check_sum(ranks, 100_000)) and api.link("rank3", "leaf1")["resent"])
    lost = api.link("rank3", "leaf1")["lost"]
    assert lost > 0 == api.link("rank0", "leaf0")["lost"]
    assert api("/links")["drops"]["leaf0"]["duplicate"] > 0
    assert api("/faults", "PUT", {"delay": 0})["leaf1"]["loss"] == 0
    assert api.link("rank3", "leaf1")["lost"] >= lost


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("PUT", "/faults", '{"loss": 5}', 400, "5% is 0.05"),
        ("PUT", "/faults", '{"los": 0.1}', 400, "did you mean loss"),
        ("PUT", "/faults", '{"loss": NaN}', 400, "loss"),
        ("PUT", "/faults", '{"partitions": ["rank9"]}', 400, "cannot cut off 'rank9'"),
        ("PUT", "/faults", "[" * 5000, 400, "the body, line 1"),
        ("PUT", "/faults", b"\xff\x00", 400, "the body"),
        ("PUT", "/faults", "", 400, "empty"),
        ("PUT", "/faults", " " * 70_000, 413, "size"),
        ("PUT", "/faults/nobody", "{}", 404, "root, leaf0, leaf1"),
        ("POST", "/faults", "{}", 405, "Not Allowed"),
        ("GET", "/capture?seconds=inf", None, 400, "from 0 to 3600"),
        ("GET", "/capture?second=1", None, 400, "no option 'second'"),
        ("GET", "/join", None, 426, "only members"),
        ("GET", "/dashboard/../api.py", None, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_change_nothing(api, method, path, body, status, cause):
    before = api("/faults")
    answer = api.request(path, method, body)
    assert answer[0] == status and cause in json.loads(answer[1])["error"]
    assert api("/faults") == before


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
    ],
    ids=str,
)
def test_other_origins_are_refused(api, headers):
    assert api.request("/faults", "PUT", "loss: 1", **headers)[0] == 403
    assert api.request("/capture", **headers)[0] == api.request("/status", **headers)[0] == 403
    assert api("/faults")["root"]["loss"] == 0


def test_any_name_will_do_once_there_is_a_token():
    assert foreign_page({"Host": "head:8080", "Origin": "http://head:8080"}, True) is None
    assert foreign_page({"Host": "[::1]:8080"}, False) is None


def test_nonsense_does_not_stop_the_manager(api):
    upgrade = b"GET /join HTTP/1.1\r\nHost: localhost\r\nUpgrade: prism-channel/1\r\n\r\n"
    for hello in (None, b"[]\n", b'{"mtu": 1e999}\n', b"\xff\n"):
        with socket.create_connection(api.place) as connection:
            connection.sendall(upgrade if hello else b"\x16\x03\x01 hello\r\n\r\n")
            assert connection.recv(4096).startswith(b"HTTP/")
            connection.sendall(hello or b"")
            while connection.recv(4096):
                pass
    assert api("/health")["ready"]


def capture(api, query, path):
    # The capture before this one ends a moment after its reader has gone.
    answer = eventually(lambda: (a := api.request(f"/capture?{query}"))[0] != 409 and a)
    path.write_bytes(answer[1])
    return Verification(path).run()


def test_a_capture_of_a_busy_cluster_verifies(api, ranks, tmp_path):
    api("/faults", "PUT", {"loss": 0.02})
    with kept_busy(ranks):
        # By then, keys are installed ahead of their calls.
        completed = api("/operations")["completed"]
        eventually(lambda: api("/operations")["completed"] > completed + 5)
        checked = eventually(
            lambda: (
                (v := capture(api, "seconds=0.5", tmp_path / "a.pcap")).outcomes["completed"] and v
            )
        )
    assert checked.verdict == "pass", checked.totals()


def test_a_short_capture_of_long_operations_waits_for_a_whole_one(api, ranks, tmp_path):
    api("/faults", "PUT", {"delay": 0.05})
    with kept_busy(ranks):
        eventually(lambda: capture(api, "seconds=0.01", tmp_path / "a.pcap").verdict == "pass")


def test_clocks_are_corrected_only_as_far_as_they_are_known_to_differ():
    assert [skew(theirs, 10, 11) for theirs in (4, 10.5, 3611)] == [-6, 0, 3600]


def test_a_capture_stays_within_its_size(api, ranks, tmp_path):
    with kept_busy(ranks, 30_000):
        checked = capture(api, "seconds=3600&megabytes=0.5&raw=1", tmp_path / "a.pcap")
    assert 480_000 < (tmp_path / "a.pcap").stat().st_size <= 500_000
    assert not checked.capture.damage and checked.verdict != "fail"


def test_tshark_reads_a_capture_live_from_a_pipe(api, ranks):
    tshark = support.program("tshark"), "-l", "-i", "-", "-T", "fields", "-e", "eth.type"
    eventually(lambda: api.request("/capture?seconds=0")[0] == 200)
    fetch = support.program("curl"), "-sN", "--noproxy", "*", f"{api.address}/capture?seconds=3600"
    with kept_busy(ranks), running(*fetch) as curl, running(*tshark, stdin=curl.stdout) as shark:
        assert shark.stdout.readline() == "0x88b5\n"
        assert curl.poll() is None and api.request("/capture")[0] == 409
        shark.terminate()
    eventually(lambda: api.request("/capture?seconds=0")[0] == 200)


def test_mixed_back_ends_give_the_exact_sum_and_their_metrics():
    arrays, expected = inputs(4, 200)
    with prism.Cluster(support.ROOT / "services/mixed-backends.yaml") as cluster:
        assert cluster.allreduce(arrays).tobytes() == expected.tobytes()
        metrics = samples(Api(cluster.address))
    assert {each.backend for each in cluster.spec.switches.values()} == {"numpy", "fabric", "aie"}
    assert metrics["prism_backend_events_total", "cycles", "fabric", "wafer"] > 0
    assert metrics["prism_backend_events_total", "aie", "array", "packets_sent"] > 0


def test_members_start_without_the_heavy_libraries():
    modules = "prism.cluster.api, prism.cluster.switch_service, prism.cluster.local"
    program = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"pydantic", "yaml", "prometheus_client", "scapy"} & set(loaded)
