import os
from contextlib import closing

import numpy as np
import pytest

from prism.links.arena import ARENA_BYTES, Arena


def test_an_arena_is_sealed_even_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with closing(Arena()) as arena:
        assert not os.get_inheritable(arena.descriptor)
        with pytest.raises(PermissionError):
            os.ftruncate(arena.descriptor, 0)


def test_arrays_of_any_size_never_overlap_and_leave_no_gaps_behind():
    rng, alive, highest = np.random.default_rng(0), {}, 0
    with closing(Arena()) as arena:
        for step in range(3000):
            slot = int(rng.integers(8))
            if slot in alive:
                mark, array = alive.pop(slot)
                assert (array == mark).all()
            array = arena.allocate(int(2 ** rng.uniform(0, 18)))
            array[...] = step % 251
            alive[slot] = step % 251, array
            highest = max(highest, arena.hold(array)[1])
        assert highest < 8 << 18
        del array, alive
        whole = arena.allocate(ARENA_BYTES)
        assert len(whole) == ARENA_BYTES
        assert arena.allocate(1) is None
