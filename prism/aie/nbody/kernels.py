"""The N-body kernels. They are vectorized: the first axis of an array runs over tiles.

Every operation rounds to binary32, in the order of AMD's kernel. G and the time step are 1.
`own`, `pull` and `batch` are that kernel's scratch arrays, and take the same room in the tile.
"""

import numpy as np

from prism.aie.handles import InputLock
from prism.aie.kulisch import accumulate
from prism.aie.nbody.forces import Forces
from prism.aie.samples import Array
from prism.exact import Kulisch, Sum

I_FIELDS = 7  # x, y, z, vx, vy, vz, m
J_FIELDS = 4  # x, y, z, m


async def nbody(
    i: Array, j: InputLock, out: Array, own: Array, pull: Array, batch: Array, *, batches: int
) -> None:
    """One step, with the velocity rounded once for each batch."""
    own[:] = i
    state = _by_field(own)
    velocity, forces = state[3:6], Forces(state[:3], batch[0])
    state[:3] += velocity
    velocity += 0  # Lane sums start from +0, and all that this changes is a velocity of -0.
    for _ in range(batches):
        await _take_batch(j, batch)
        forces.add_to(velocity)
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
    forces = Forces(state[:3], batch[0])
    special = np.full_like(state[:3], -0.0)
    digits = np.zeros((limbs.shape[1], *special.shape), np.int64)
    for _ in range(batches):
        await _take_batch(j, batch)
        for targets, terms in forces.terms():
            rows = terms.reshape(len(terms), -1)
            accumulate(digits[..., targets], special[:, targets], list(rows))
    total = Sum([Kulisch(digits.reshape(len(digits), -1), 0, special.reshape(-1))])
    acceleration = total.round(np.empty(special.size, np.float32)).reshape(special.shape)
    state[:3] += state[3:6]
    state[3:6] += acceleration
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


async def _take_batch(j: InputLock, batch: Array) -> None:
    await j.acquire()
    batch[0] = j.data  # The same in every tile, so one copy serves.
    j.release()


def _by_field(packets: Array) -> Array:
    """A row for each field, with the particles of all tiles along it."""
    fields = packets.reshape(len(packets), I_FIELDS, -1).swapaxes(0, 1)
    return np.array(fields, order="C").reshape(I_FIELDS, -1)


def _by_tile(fields: Array, tiles: int) -> Array:
    return fields.reshape(len(fields), tiles, -1).swapaxes(0, 1).reshape(tiles, -1)
