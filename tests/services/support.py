"""A cluster that stays up, its ranks, and its HTTP API, as a user would reach them."""

import http.client
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

import numpy as np

import prism
from tests.support import ENVIRONMENT, ROOT

WORKLOAD = (sys.executable, ROOT / "services/workload.py")


def eventually(condition, seconds=90):
    """The first true value. The limit is for a failure: no test depends on being quick."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return value


def inputs(ranks, elements, seed=0):
    """Float32 arrays and their sum. They span 44 bits, so float64 adds them exactly."""
    random = np.random.default_rng(seed)
    significands = random.integers(-(1 << 24), 1 << 24, (ranks, elements))
    exact = np.ldexp(significands, random.integers(-20, 0, (ranks, elements)))
    return list(exact.astype(np.float32)), exact.sum(axis=0).astype(np.float32)


@contextmanager
def running(*command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        list(map(str, command)), **{**pipes, "env": ENVIRONMENT, **options}
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def first_line(process):
    return process.stdout.readline().strip() or fail_with(process.stderr.read())


def fail_with(text):
    raise AssertionError(text)


class Api:
    def __init__(self, address):
        url = urlsplit(address)
        self.address, self.place = f"http://{url.netloc}", (url.hostname, url.port)
        self.token = url.fragment.removeprefix("token=")

    def request(self, path, method="GET", body=None, **headers):
        """The status and the body. Header names are written with _ for -."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with closing(http.client.HTTPConnection(*self.place, timeout=60)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def read(self, path, method="GET", body=None):
        """The body of a request, with the token, that must succeed."""
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        status, answer = self.request(path, method, body and json.dumps(body), **headers)
        assert status == 200, answer
        return answer

    def __call__(self, path, method="GET", body=None):
        return json.loads(self.read(path, method, body))

    def is_ready(self):
        try:
            return self("/health")["ready"]
        except OSError:
            return False

    def link(self, source, destination):
        links = self("/links")["links"]
        return next(row for row in links if (row["from"], row["to"]) == (source, destination))


def reduce_with(communicators, arrays, timeout=90):
    """One allreduce at every rank. Gives each rank's own result."""
    with ThreadPoolExecutor(len(arrays)) as pool:
        return list(pool.map(lambda c, x: c.allreduce(x, timeout=timeout), communicators, arrays))


def check_sum(communicators, elements, seed=0, timeout=90):
    arrays, expected = inputs(len(communicators), elements, seed)
    for result in reduce_with(communicators, arrays, timeout):
        assert result.tobytes() == expected.tobytes()
    return expected


@contextmanager
def seated(address, count, **options):
    with ExitStack() as stack:
        yield [stack.enter_context(prism.connect(address, r, **options)) for r in range(count)]
