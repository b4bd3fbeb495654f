"""The N-body kernels. They are vectorized: the first axis of an array runs over tiles.

Every operation rounds to binary32, in the order of AMD's kernel.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from prism.aie.handles import InputLock
from prism.aie.kulisch import accumulate
from prism.aie.samples import Array
from prism.exact import Kulisch, Sum
from prism.exact.environment import DefaultEnvironment

I_FIELDS = 7  # x, y, z, vx, vy, vz, m
J_FIELDS = 4  # x, y, z, m
LANES = 8
TIME_STEP = np.float32(1)
SOFTENING_SQUARED = np.float32(1000)
_BLOCK_PAIRS = 32 * 1280  # Pairs worked on at once, so that their planes stay in cache.


async def nbody(
    i: Array, j: InputLock, out: Array, own: Array, pull: Array, batch: Array, *, batches: int
) -> None:
    """One step, with the velocity rounded once for each batch."""
    own[:] = i
    state = _by_field(own)
    velocity, forces = state[3:6], _Forces(state[:3], batch.shape[1] // J_FIELDS)
    acceleration = np.empty_like(velocity)
    with _arithmetic():
        state[:3] += TIME_STEP * velocity
    for _ in range(batches):
        await j.acquire()
        batch[:] = j.data
        j.release()
        with _arithmetic():
            for targets, terms in forces.terms(batch[0]):
                _sum_as_the_vector_unit_does(terms, acceleration[:, targets])
            velocity += TIME_STEP * acceleration
    pull[:] = _by_tile(acceleration, len(i))
    out[:] = _by_tile(state, len(i))


async def nbody_exact(
    i: Array,
    j: InputLock,
    out: Array,
    own: Array,
    pull: Array,
    batch: Array,
    limbs: Array,
    *,
    batches: int,
) -> None:
    """One step, with each acceleration summed exactly over all batches and rounded once."""
    own[:] = i
    state = _by_field(own)
    forces = _Forces(state[:3], batch.shape[1] // J_FIELDS)
    special = np.full_like(state[:3], -0.0)
    digits = np.zeros((limbs.shape[1], *special.shape), np.int64)
    for _ in range(batches):
        await j.acquire()
        batch[:] = j.data
        j.release()
        with _arithmetic():
            for targets, terms in forces.terms(batch[0]):
                rows = terms.swapaxes(0, 1).reshape(terms.shape[1], -1)
                accumulate(digits[..., targets], special[:, targets], list(rows))
    total = Sum([Kulisch(digits.reshape(len(digits), -1), 0, special.reshape(-1))])
    acceleration = total.round(np.empty(special.size, np.float32)).reshape(special.shape)
    with _arithmetic():
        state[:3] += TIME_STEP * state[3:6]
        state[3:6] += TIME_STEP * acceleration
    limbs[:] = _by_tile(digits.reshape(-1, digits.shape[-1]), len(i)).reshape(limbs.shape)
    pull[:] = _by_tile(acceleration, len(i))
    out[:] = _by_tile(state, len(i))


async def bypass(i: Array, j: InputLock, out: Array, *, batches: int, **scratch: Array) -> None:
    """A test of transport: takes every batch, and passes its particles through."""
    for _ in range(batches):
        await j.acquire()
        j.release()
    out[:] = i


def transmit_new_i(i: Array, out: Array) -> None:
    out[:] = i


def _by_field(packets: Array) -> Array:
    """A row for each field, with the particles of all tiles along it."""
    fields = packets.reshape(len(packets), I_FIELDS, -1).swapaxes(0, 1)
    return np.array(fields, order="C").reshape(I_FIELDS, -1)


def _by_tile(fields: Array, tiles: int) -> Array:
    return fields.reshape(len(fields), tiles, -1).swapaxes(0, 1).reshape(tiles, -1)


@contextmanager
def _arithmetic() -> Iterator[None]:
    """Never held across an `await`, since the settings belong to the whole thread."""
    with DefaultEnvironment():
        # NumPy copies a broadcast operand whose rows are shorter than its buffer, which triples
        # the cost of a subtraction. Leaving the block restores the size.
        np.setbufsize(256)
        yield


def _aligned(shape: tuple[int, ...]) -> Array:
    size = 4 * math.prod(shape)
    memory: Array = np.empty(size + 64, np.uint8)
    start: int = -memory.ctypes.data % 64
    return memory[start : start + size].view(np.float32).reshape(shape)


class _Forces:
    """The pull of each particle of a batch on each target, a block of targets at a time."""

    def __init__(self, positions: Array, batch_size: int) -> None:
        count = positions.shape[1]
        step = min(count, max(LANES, _BLOCK_PAIRS // batch_size))
        self._positions = _aligned(positions.shape)
        self._positions[:] = positions
        self._blocks = [slice(start, start + step) for start in range(0, count, step)]
        self._memory = _aligned((6 * batch_size * step,))

    def terms(self, batch: Array) -> Iterator[tuple[slice, Array]]:
        """Each block, and its terms by axis, source and target, which the next one overwrites."""
        sources = batch.reshape(J_FIELDS, -1, 1)
        for block in self._blocks:
            targets = self._positions[:, None, block]
            shape = (sources.shape[1], targets.shape[2])
            planes = self._memory[: 6 * math.prod(shape)].reshape(6, *shape)
            d, q, square = planes[:3], planes[3], planes[4]
            wide = planes[4:].reshape(-1).view(np.float64).reshape(shape)
            np.subtract(sources[:3], targets, d)
            np.add(np.square(d[0], q), SOFTENING_SQUARED, q)
            np.add(q, np.square(d[1], square), q)
            np.add(q, np.square(d[2], square), q)
            np.multiply(q, np.square(q, square), q)
            wide[...] = q
            q[...] = np.divide(1.0, np.sqrt(wide, wide), wide)
            np.multiply(q, sources[3], q)
            yield block, np.multiply(d, q, d)


def _sum_as_the_vector_unit_does(terms: Array, out: Array) -> None:
    """Eight lane sums from zero, then (h0 + h2) + (h1 + h3) with h[n] = lane[n] + lane[n + 4]."""
    lanes = terms[:, :LANES]
    for start in range(LANES, terms.shape[1], LANES):
        np.add(lanes, terms[:, start : start + LANES], lanes)
    halves = lanes[:, :4] + lanes[:, 4:]
    pairs = halves[:, :2] + halves[:, 2:]
    np.add(pairs[:, 0], pairs[:, 1], out)
    out += 0  # Starting every lane from +0 changes nothing but a total of -0.
