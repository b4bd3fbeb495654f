from fractions import Fraction

import numpy as np
import pytest

from prism import aie
from prism.aie.nbody import DESIGNS, Design, NBody, build_graph, initial_state, read_particles
from prism.errors import InputError
from tests.support import shared

STILL = [0, 1, 2, 6]  # Positions and mass.


def terms(targets, sources):
    """Each pull, by target, source and axis, straight from the description of the kernel."""
    d = sources[None, :, :3] - targets[:, None, :3]
    q = ((np.float32(1000) + d[..., 0] * d[..., 0]) + d[..., 1] * d[..., 1]) + d[..., 2] * d[..., 2]
    s = (1 / np.sqrt((q * (q * q)).astype(np.float64))).astype(np.float32) * sources[:, 6]
    return s[..., None] * d


def model(targets, sources, num_j=32):
    after = targets.copy()
    after[:, :3] += targets[:, 3:6]
    for batch in sources.reshape(-1, num_j, 7):
        lane = np.zeros((8, len(targets), 3), np.float32)
        for j, term in enumerate(terms(targets, batch).swapaxes(0, 1)):
            lane[j % 8] += term
        h = lane[:4] + lane[4:]
        after[:, 3:6] += (h[0] + h[2]) + (h[1] + h[3])
    return after


def assert_meets_x1_golden(outputs):
    folder = shared("vectors-aie/x1-amd")
    golden = [aie.read_plio(folder / f"s2m_golden_i_k{k}.txt").words for k in range(4)]
    ulps = np.abs(np.array(outputs, np.int64) - golden).reshape(4, 7, 32)
    assert not ulps[:, STILL].any() and ulps.max() == 1 and ulps.sum() == 6


def test_x1_on_amds_host_files():
    folder = shared("vectors-aie/x1-amd")
    i, j = aie.read_plio(folder / "m2s_i.txt"), aie.read_plio(folder / "input_j.txt", "float")
    assert_meets_x1_golden(NBody(DESIGNS["x1"], id_seed=3, merge_seed=3).exchange(i.words, j.words))


def test_x1_on_amds_simulator_files_with_their_bad_parity():
    folder = shared("vectors-aie/x1-amd")
    with aie.Emulator(build_graph(DESIGNS["x1"]), allow_bad_parity=True) as emulator:
        emulator.feed("in_i0", aie.read_plio(folder / "input_i0.txt"))
        emulator.feed("in_j", aie.read_plio(folder / "input_j.txt", "float"))
        emulator.run()
    by_id = {
        aie.Header.parse(w).id: data for w, data in emulator.output("out_i0").packets("uint32")
    }
    assert_meets_x1_golden([by_id[k] for k in range(4)])
    assert emulator.parity_errors == 2


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("case", ["x10-disc", "x10-cube"])
def test_x10_against_amds_python_model(case, exact):
    state, first, tenth = (
        np.loadtxt(shared(f"vectors-aie/{case}/{name}.csv"), "f4", delimiter=",", skiprows=1)
        for name in ("input", "step1", "step10")
    )
    assert read_particles(shared(f"vectors-aie/{case}/input.csv")).tobytes() == state.tobytes()
    host = NBody(Design(exact=exact))
    state = host.step(state)
    assert (state[:, STILL] == first[:, STILL]).all()
    assert np.abs(state - first)[:, 3:6].max() <= 2e-6
    for _ in range(9):
        state = host.step(state)
    assert np.abs(state - tenth)[:, :3].max() <= 1e-3
    assert np.abs(state - tenth)[:, 3:6].max() <= 2e-5


@pytest.mark.parametrize("case", ["x10-disc", "x10-cube"])
def test_shuffled_batches_change_bits_unless_the_sum_is_exact(case):
    state = read_particles(shared(f"vectors-aie/{case}/input.csv"))
    order = np.random.default_rng(1).permutation(40)
    changed = {}
    for exact in (False, True):
        host = NBody(Design(exact=exact))
        a, b = host.step(state), host.step(state, batch_order=order)
        changed[exact] = (a.view("u4") != b.view("u4"))[:, 3:6].mean()
    assert 0.1 < changed[False] < 0.45 and changed[True] == 0


def test_the_exact_sum_is_rounded_once():
    state = initial_state(128, "cube")
    state[:, 3:6] = 0
    state[:, 6] *= np.float32(10) ** np.random.default_rng(0).integers(-15, 15, 128)
    got = NBody(Design(instances=1, exact=True)).step(state)[:, 3:6]
    for row, value in zip(
        terms(state, state).swapaxes(1, 2).reshape(-1, 128), got.flat, strict=True
    ):
        total = sum(map(Fraction, row.tolist()))
        near = np.nextafter(value, np.float32([-np.inf, value, np.inf]))
        assert min(near.tolist(), key=lambda x, total=total: abs(Fraction(x) - total)) == value


@pytest.mark.parametrize(
    "design",
    [
        DESIGNS["x10"],
        Design(instances=3, engines=8, num_i=8, num_j=8),
        Design(instances=9, engines=1, num_i=16, num_j=16),
        Design(instances=2, engines=3, num_i=40, num_j=24),
        Design(instances=2, num_i=96, num_j=192),
        Design(instances=1, num_particles=320),
        Design(instances=1, num_particles=64),
        Design(instances=1, pin_buffers=True),
    ],
    ids=lambda d: f"{d.instances}x{d.engines}x{d.num_i}-{d.num_j}-{d.particles}",
)
def test_every_shape_follows_the_kernels_order_bit_for_bit(design):
    state = initial_state(design.particles, "cube", seed=4)
    host = NBody(design, id_seed=1, merge_seed=2)
    assert host.step(state).tobytes() == model(state, state, design.num_j).tobytes()


def test_signed_zeros_and_overflow_follow_it_too():
    state = np.zeros((128, 7), np.float32)
    state[:, 3:6], state[:, 6] = -0.0, -1
    state[5, 0] = 3e6  # The cube of q overflows, and the force vanishes.
    with np.errstate(over="ignore"):
        assert NBody(DESIGNS["x1"]).step(state).tobytes() == model(state, state).tobytes()


def test_x100_fills_the_array():
    state = initial_state(12800)
    host = NBody(DESIGNS["x100"], merge_seed=1)
    assert host.step(state)[::101].tobytes() == model(state[::101], state).tobytes()
    assert len(host.emulator.placement.kernels) == 400


def test_bypass_passes_every_bit_and_takes_every_batch():
    state = np.random.default_rng(0).integers(0, 2**32, (256, 7), np.uint32).view(np.float32)
    host = NBody(Design(instances=2, bypass=True), id_seed=7)
    assert host.step(state).tobytes() == state.tobytes()
    assert not any(use.level for use in host.emulator.usage())


def test_a_host_buffer_of_the_wrong_size_is_refused_and_shifts_nothing():
    host, state = NBody(DESIGNS["x1"]), initial_state(128)
    with pytest.raises(InputError, match="j buffer has 512 words, not 513"):
        host.exchange(np.ones(896, np.float32), np.ones(513, np.float32))
    with pytest.raises(InputError, match="i buffer has 896 words, not 897"):
        host.exchange(np.ones(897, np.float32), np.ones(512, np.float32))
    assert host.step(state).tobytes() == model(state, state).tobytes()


def test_another_kernel_with_other_buffer_sizes():
    async def count_smaller(i, j, out, batches):
        out[:8] = i[:8]
        for _ in range(batches):
            await j.acquire()
            out[8:] += (j.data < i[:8, None]).sum(axis=1)
            j.release()

    values = np.random.default_rng(0).permutation(64)[:, None]
    design = Design(instances=2, num_i=8, num_j=16, kernel=count_smaller, i_fields=2, j_fields=1)
    ranked = NBody(design).step(np.hstack([values, 0 * values]), sources=values)
    assert (ranked == values).all()


def test_pinned_buffers_lie_in_banks_0_and_3():
    memory = NBody(Design(instances=1, pin_buffers=True)).emulator.memory
    banks = {}
    for block in memory.blocks[24, 0]:
        banks.setdefault(block.name.rpartition(".nbody0.")[2], []).append(block.address // 8192)
    assert [banks[name] for name in ("i", "j", "out")] == [[0, 3]] * 3
    assert [banks[name] for name in ("own", "pull", "batch")] == [[0]] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"instances": 101}, "holds 1 to 100 subsystems"),
        ({"engines": 9}, "1 to 8 kernels"),
        ({"num_i": 12}, "NUM_I is 12; choose a multiple of 8"),
        ({"num_i": 160}, "does not fit the memory of tile"),
        ({"num_particles": 100}, "multiple of NUM_J"),
        ({"column_offset": 46}, "outside the array"),
        ({"exact": True, "bypass": True}, "choose one"),
    ],
)
def test_a_design_that_cannot_be_built(options, message):
    with pytest.raises(aie.GraphError, match=message):
        NBody(Design(**options))


@pytest.mark.parametrize(
    "text",
    [
        "x,y,z,vx,vy,vz,m\n1.5,2,3,4,5,-6,7\n",
        '\ufeffRun 4\r\n\r\n"id", M ,X,Y,Z,VX,VY,VZ,\r\n0,7,1.5e0,2,3,4,5,−6,\r\n,,,,,,,,\r\n',
        "# x y z vx vy vz m\n1.500000000000000000e+00 2 3 4 5 -6 7\n",
        "  x   y z vx vy vz m \n1.5   2 3  4  5 -6 7 \n",
        '# x y z vx vy vz m\nx,y,z,vx,vy,vz,m\n# from,"the disc\n1.5,2,3,4,5,-6,7\n#end',
        "x;y;z;vx;vy;vz;m\n1,5;2;3;4;5;-6;7",
        "# x\ty\tz\tvx\tvy\tvz\tm\n# a note\n1.5\t2\t3\t4\t5\t-6\t7",
    ],
)
def test_particle_files_as_people_save_them(tmp_path, text):
    (tmp_path / "in.csv").write_bytes(text.encode())
    assert read_particles(tmp_path / "in.csv").tolist() == [[1.5, 2, 3, 4, 5, -6, 7]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,z,vx,vy,vz,mass\n", "has no column m;"),
        ("x,y,z,vx,vy,vz,m,x\n", "two columns are called x"),
        ("x,y,z,vx,vy,vz,m\n", "no particles"),
        ("x,y,z,vx,vy,vz,m\n#N/A,2,3,4,5,6,7\n", "line 2: x is '#N/A'"),
        ("x,y,z,vx,vy,vz,m\n1,2,3\n", "line 2: 3 values under 7"),
        ("x,y,z,vx,vy,vz,m\n1,5,2,3,4,5,6,7\n", "line 2: 8 values under 7"),
        ("x,y,z,vx,vy,vz,m\n1,2,3,nan,5,6,7\n", "line 2: vx is 'nan'"),
        ("x,y,z,vx,vy,vz,m\n1,2,3,4,5,6,1e39\n", "m is '1e39'"),
        ('x,y,z,vx,vy,vz,m,note\n1,2,3,4,5,6,7,"a\n1,2,3,4,5,6,7,b\n', "line 2: a quotation mark"),
        ("x;y;z;vx;vy;vz;m\n\N{MINUS SIGN}1,234;2;3;4;5;6;7\n", "decimals or thousands"),
        ("x;y;z;vx;vy;vz;m\n1,234;2;3;4;5;6;7\n", "decimals or thousands"),
    ],
)
def test_bad_particle_files(tmp_path, text, message):
    (tmp_path / "in.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_particles(tmp_path / "in.csv")


def test_the_whole_file_decides_what_a_comma_means(tmp_path):
    path, rows = tmp_path / "in.csv", "x;y;z;vx;vy;vz;m\n" + "1,250;2;3;4;5;6;7\n" * 2000
    path.write_text(rows + "0,5;2;3;4;5;6;7\n")
    assert read_particles(path)[:, 0].tolist() == [1.25] * 2000 + [0.5]
    path.write_text(rows + "0,5;2;3;4;5;6;7\n" + "1;2;3;4;5;6;7\n" * 2000 + "0.5;2;3;4;5;6;7\n")
    with pytest.raises(InputError, match="line 2: the comma"):
        read_particles(path)
