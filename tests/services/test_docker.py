"""The Compose files, on a real engine."""

import json
import os
import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.services.support import Api, eventually
from tests.support import ROOT, prism, program

pytestmark = [pytest.mark.docker, pytest.mark.timeout(900)]


def docker(*arguments):
    done = subprocess.run(["docker", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def composed(file, name):
    if not shutil.which("docker") or any(
        subprocess.run(["docker", *words], capture_output=True).returncode
        for words in (["compose", "version"], ["info"])
    ):
        pytest.skip("needs a Docker engine with Compose")
    project = f"prism-test-{name}-{os.getpid()}"

    def compose(*arguments):
        return docker("compose", "--project-name", project, "--file", file, *arguments)

    compose.project = project
    try:
        compose("up", "--build", "--detach", "--wait")
        yield compose
    finally:
        print(compose("logs", "--tail", "20"))
        compose("down", "--volumes")


def containers(compose):
    return json.loads(docker("inspect", *compose("ps", "--all", "--quiet").split()))


def completed(api):
    return api("/operations")["completed"]


def wait_for_results(api):
    eventually(api.is_ready)
    before = completed(api)
    eventually(lambda: completed(api) >= before + 5)


def test_the_compose_cluster(tmp_path):
    with composed(ROOT / "docker-compose.yml", "top") as compose:
        api = Api(re.search(r"http://\S+#token=\S+", compose("logs", "manager"))[0])
        assert api.place == ("127.0.0.1", 8080) and len(api.token) == 32
        wait_for_results(api)
        assert api("/topology")["link"] == "ethernet"
        assert b"<title>PRISM" in api.read("/")
        assert api.request("/capture")[0] == api.request("/faults", "PUT", "loss: 1")[0] == 401

        published = []
        assert len(containers(compose)) == 8
        for container in containers(compose):
            host = container["HostConfig"]
            assert container["State"]["Health"]["Status"] == "healthy"
            assert [name.removeprefix("CAP_") for name in host["CapAdd"]] == ["NET_RAW"]
            assert host["CapDrop"] == ["ALL"] and not host["Privileged"]
            published += [each for ports in (host["PortBindings"] or {}).values() for each in ports]
        assert published == [{"HostIp": "127.0.0.1", "HostPort": "8080"}]

        program("curl")
        manual = (ROOT / "docs/docker.md").read_text()
        [one_line] = re.findall(r"^\$ (curl .* -o prism.pcap)$", manual, re.M)
        names = {
            "COMPOSE_PROJECT_NAME": compose.project,
            "COMPOSE_FILE": ROOT / "docker-compose.yml",
        }
        subprocess.run(["bash", "-c", one_line], cwd=tmp_path, env=os.environ | names, check=True)
        assert "PASS" in prism("verify", tmp_path / "prism.pcap").stdout

        for member in ("leaf0", "rank3", "manager"):
            compose("restart", member)
            wait_for_results(api)
        api("/faults", "PUT", {"loss": 0.01})  # the token has outlasted the manager
        assert "WRONG" not in compose("logs")
        assert {container["RestartCount"] for container in containers(compose)} == {0}

        started = time.monotonic()
        compose("stop")
        print(f"stopped in {time.monotonic() - started:.2f} s")
        # Past the grace period of 2 s the engine kills a container, and its status is 137.
        assert {container["State"]["ExitCode"] for container in containers(compose)} == {0}


def test_compose_for_another_cluster_file(tmp_path):
    cluster, file = tmp_path / "cluster.yaml", tmp_path / "compose.yml"
    cluster.write_text("link: udp\nfaults: {loss: 2%}\nswitches: {Top: {children: [0, 1]}}\n")
    prism("up", cluster, "--compose", "--listen", "127.0.0.1:0", "--output", file)
    with composed(file, "other") as compose:
        api = Api("http://" + compose("port", "manager", "8080").strip())
        wait_for_results(api)
        assert api("/faults")["Top"]["loss"] == 0.02
        assert not any(container["HostConfig"]["CapAdd"] for container in containers(compose))
        assert "WRONG" not in compose("logs")
