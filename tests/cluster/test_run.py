"""`prism run` and `prism bench`, as users type them."""

import json
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.cluster.support import wait_for
from tests.oracle import TYPES, assert_same_bits, expected_sum, random_values
from tests.support import ENVIRONMENT, prism, shared


def write(folder, *arrays):
    for rank, array in enumerate(arrays):
        np.save(folder / f"rank{rank}.npy", array)
    return [f"rank{rank}.npy" for rank in range(len(arrays))]


def test_real_gradients_give_the_correctly_rounded_sum_in_every_tree(tmp_path):
    paths = sorted(shared("gradients").glob("rank*.npy"))
    expected = expected_sum([np.load(path) for path in paths])
    for options in (
        "--tree 2x4 --pcap run.pcap",
        "--link udp --root 5 --mtu 1500 --loss 0.05 --duplicate 0.05 --reorder 0.05",
        "--tree 2x2x2 --link sim --mtu 576 --partial auto",
    ):
        prism("run", *paths, "--output", "sum.npy", *options.split(), cwd=tmp_path)
        assert_same_bits(np.load(tmp_path / "sum.npy"), expected)
    assert prism("verify", "run.pcap", cwd=tmp_path).stdout


def test_the_demonstration_has_one_exact_hash_and_several_inexact_ones():
    rows = [line.split() for line in prism("run").stdout.splitlines() if "%)" in line]
    assert [row[0] for row in rows] == ["8", "2x4", "2x2x2"]
    assert len({row[2] for row in rows}) == 1 and len({row[3] for row in rows}) == 3


def test_every_tensor_of_safetensors_files_is_summed(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"BF16": (3, 5), "FP16": (0,), "FP32": ()}
    ranks = [
        {
            name: random_values(rng, TYPES[name], int(np.prod(s))).reshape(s)
            for name, s in shapes.items()
        }
        for _ in range(3)
    ]
    for rank, tensors in enumerate(ranks):
        save_file(tensors, tmp_path / f"{rank}.safetensors")
    prism("run", *sorted(tmp_path.iterdir()), "-o", tmp_path / "sum.safetensors")
    result = load_file(tmp_path / "sum.safetensors")
    assert result.keys() == shapes.keys()
    for name in shapes:
        assert_same_bits(result[name], expected_sum([tensors[name] for tensors in ranks]))


def test_any_layout_works_and_float64_is_rounded_once_on_request(tmp_path):
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    trap = np.full((2, 3), 1 + 2.0**-8 + 2.0**-40)
    files = write(tmp_path, a.astype(">f4"), np.asfortranarray(-a), trap)
    options = ["--link", "sim", "--cast", "bfloat16", "--dtype", "float32", "-o", "sum.npy"]
    prism("run", *files, *options, cwd=tmp_path)
    assert_same_bits(np.load(tmp_path / "sum.npy"), np.full((2, 3), 1 + 2.0**-7, np.float32))
    prism("run", *files[:2], "--link", "sim", "-o", "sum.npy", cwd=tmp_path)
    assert_same_bits(np.load(tmp_path / "sum.npy"), np.zeros((2, 3), np.float32))


def damage(path, how):
    if how == "cut":
        path.write_bytes(path.read_bytes()[:-3])
    elif how == "pickle":
        path.write_bytes(pickle.dumps([1.0]))
    elif how == "missing":
        path.unlink()


ONES = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("second", "how", "options", "message"),
    [
        (ONES[:3], "", "", "rank1.npy has shape (3,), but rank0.npy has (4,)"),
        (ONES, "", "--tree 2x4", "the tree has 8 ranks, but there are 2 input files"),
        (ONES, "", "--tree 2x0", "'2x0' is not a tree"),
        (ONES.astype(float), "", "", "rank1.npy is float64, but PRISM sums"),
        (ONES.astype(float), "", "", "add --cast float32"),
        (np.full(4, 1e300), "", "--cast float32", "element 0 of rank1.npy is 1e+300"),
        (ONES.astype(complex), "", "", "rank1.npy is complex128"),
        (ONES.astype(TYPES["BF16"]), "", "", "use a .safetensors file"),
        (ONES.astype(object), "", "", "rank1.npy holds pickled objects"),
        (ONES, "cut", "", "rank1.npy is cut short"),
        (ONES, "pickle", "", "rank1.npy is not a .npy array"),
        (ONES, "missing", "", "cannot read rank1.npy"),
        (ONES, "", "--dtype bfloat16", "would lose the bfloat16 type"),
        (ONES, "", "--root 2", "the root is 2"),
        (ONES, "", "--loss 5", "5% is 0.05"),
        (ONES, "", "--mtu 1400", "the MTU is 1400"),
        (ONES, "", "--partition leaf9", "cannot cut off 'leaf9'"),
        (ONES, "", "--kulisch-bits 278", "2 terms need 279 Kulisch bits"),
        (ONES, "", "--pcap rank0.npy", "would overwrite"),
        (ONES, "", "--output nowhere/sum.npy", "cannot write nowhere/sum.npy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, second, how, options, message):
    files = write(tmp_path, ONES, second)
    damage(tmp_path / files[1], how)
    before = set(tmp_path.iterdir())
    arguments = ["-o", "sum.npy", "--pcap", "run.pcap", *options.split()]
    [line] = prism("run", *files, *arguments, status=2, cwd=tmp_path).stderr.splitlines()
    assert message in line and set(tmp_path.iterdir()) == before


def test_an_int8_sum_that_does_not_fit_suggests_a_wider_type(tmp_path):
    files = write(tmp_path, *[np.full(3, 100, np.int8)] * 2)
    error = prism("run", *files, "-o", "sum.npy", status=1, cwd=tmp_path).stderr
    assert "a sum is 200" in error and "--dtype float32" in error
    assert not (tmp_path / "sum.npy").exists()


def test_a_partition_that_never_heals_names_the_member(tmp_path):
    files = write(tmp_path, *[ONES] * 4)
    options = ["--tree", "2x2", "--link", "sim", "--partition", "rank3"]
    error = prism("run", *files, *options, status=1, cwd=tmp_path).stderr
    assert "rank 3 under leaf1 has sent 0 of 4 elements" in error


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGTERM])
def test_a_long_run_shows_progress_and_stops_cleanly(tmp_path, blow):
    files = write(tmp_path, ONES, ONES)
    command = [
        sys.executable,
        "-m",
        "prism",
        "run",
        *files,
        "-o",
        "sum.npy",
        "--partition",
        "rank1",
    ]
    with subprocess.Popen(
        command, cwd=tmp_path, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True
    ) as process:
        assert "0 of 4 elements" in process.stderr.readline()
        process.send_signal(blow)
        assert "Traceback" not in process.stderr.read()
        wait_for(lambda: process.poll() == 128 + blow)
    assert sorted(path.name for path in tmp_path.iterdir()) == files


def test_bench_reports_checked_rows_and_draws_them(tmp_path):
    options = [
        "--sizes",
        "1MiB,1.5m",
        "--dtype",
        "int8",
        "--tree",
        "2",
        "--link",
        "shm,udp",
        "--rounds",
        "1",
        "--json",
    ]
    rows = json.loads(prism("bench", *options, "--plot", tmp_path / "b.png").stdout)
    assert [(row["link"], row["bytes"], row["exact"]) for row in rows] == [
        (link, size, True) for link in ("shm", "udp") for size in (1 << 20, 3 << 19)
    ]
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")
    assert "is not a size" in prism("bench", "--sizes", "big", status=2).stderr
