"""What tests of every part share: outside data, outside programs and the command line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
# Commands run as they do for a user who has activated the virtual environment.
ENVIRONMENT = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def shared(relative):
    """A path in the outside test data; skips the test if the data is not there."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/{relative}")
    return path


def shared_lines(relative):
    return [json.loads(line) for line in shared(relative).read_text().splitlines()]


def program(name):
    """The path of an outside program; skips the test if it is not installed."""
    return shutil.which(name, path=ENVIRONMENT["PATH"]) or pytest.skip(f"needs {name}")


def prism(*arguments, status=0, **options):
    """Runs the real command, and checks its exit status and that it left no traceback."""
    done = subprocess.run(
        [sys.executable, "-m", "prism", *map(str, arguments)],
        **{"capture_output": True, "text": True, "timeout": 150, "env": ENVIRONMENT, **options},
    )
    assert "Traceback" not in str(done.stderr), done.stderr
    assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
    return done
