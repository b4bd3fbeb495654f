import os
from contextlib import closing

import pytest

from prism.links.arena import Arena


def test_an_arena_is_sealed_even_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with closing(Arena()) as arena:
        assert not os.get_inheritable(arena.descriptor)
        with pytest.raises(PermissionError):
            os.ftruncate(arena.descriptor, 0)
