"""`prism run` among pipes, closed streams, hang-ups and its own earlier output."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from prism.cluster.tensor_files import Inputs
from prism.exact import Format
from tests.cluster.support import wait_for
from tests.support import ENVIRONMENT, prism

RUN = [sys.executable, "-m", "prism", "run", "a.npy", "a.npy", "-o", "sum.npy"]


@pytest.fixture
def folder(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(50_000, np.float32))
    return tmp_path


def test_an_earlier_sum_is_not_added_in_and_overwritten(folder):
    error = prism("run", "a.npy", "-o", "./a.npy", status=2, cwd=folder).stderr
    assert "both an input and the output" in error


def test_a_capture_can_go_to_a_pipe(folder):
    reading, writing = os.pipe()
    with ThreadPoolExecutor() as pool, os.fdopen(reading, "rb") as pipe:
        capture = pool.submit(pipe.read)
        with os.fdopen(writing, "wb"):
            prism(*RUN[3:], "--pcap", f"/dev/fd/{writing}", cwd=folder, pass_fds=[writing])
        (folder / "run.pcap").write_bytes(capture.result())
    assert len(capture.result()) > 4 * 200_000
    prism("verify", "run.pcap", cwd=folder)


def test_a_capture_on_standard_output_is_not_mixed_with_the_summary(folder):
    command = [*RUN, "--pcap", "/dev/stdout"]
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, check=True)
    (folder / "run.pcap").write_bytes(done.stdout)
    prism("verify", "run.pcap", cwd=folder)
    assert b"sha256" in done.stderr


def test_standard_input_may_be_closed(folder):
    subprocess.run(["sh", "-c", '"$@" <&-', "sh", *RUN[:-2]], cwd=folder, check=True)


def test_a_hang_up_leaves_no_scratch_file(folder):
    command = ["env", "--default-signal=HUP", *RUN, "--partition", "rank1"]
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT) as process:
        wait_for(lambda: len(list(folder.iterdir())) > 1)
        process.send_signal(signal.SIGHUP)
    assert list(folder.iterdir()) == [folder / "a.npy"]


@pytest.mark.parametrize(("dtype", "sign"), [("<i8", 1), (">i8", -1), ("<u8", 1)])
def test_long_integers_are_cast_with_one_rounding(tmp_path, dtype, sign):
    given = [2**60 + 2**36 + 1, 2**60 + 2**36, 2**60 + 3 * 2**36 - 1, 3]
    np.save(tmp_path / "a.npy", np.array([sign * each for each in given], dtype))
    [cast] = Inputs([tmp_path / "a.npy"], Format.FP32).arrays("sum")
    assert (sign * cast).tolist() == [2**60 + 2**37, 2**60, 2**60 + 2**37, 3]
