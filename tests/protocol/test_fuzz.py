import ast
import random
import subprocess
import sys
from pathlib import Path

from tests.protocol.fuzz import one_input, seed_inputs
from tests.support import ROOT


def test_damaged_conversations_raise_nothing_and_get_only_valid_frames():
    rng = random.Random(0)
    for blob in list(seed_inputs()) * 30:
        damaged = bytearray(blob)
        for _ in range(rng.randrange(4)):
            damaged[rng.randrange(len(blob))] = rng.choice([0, 1, 0x80, 0xFF, rng.randrange(256)])
        one_input(bytes(damaged))


def test_what_the_fuzzer_loads_is_valid_on_the_python_that_atheris_has():
    program = """
import sys
from prism import *
from tests.protocol.fuzz import one_input, seed_inputs
list(map(one_input, seed_inputs()))
print(*(m.__file__ for name, m in sys.modules.items() if name.startswith("prism")), sep="\\n")
"""
    files = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert "switch.py" in files
    for file in files.splitlines():
        tree = ast.parse(Path(file).read_text(encoding="utf-8"), file, feature_version=(3, 14))
        # `feature_version` lets the `lazy` keyword through.
        assert not any(getattr(node, "is_lazy", False) for node in tree.body), file
