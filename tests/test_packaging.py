"""What an installed copy needs, and what it must not load."""

import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT, program


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("prism", "numpy"),
        ("prism.cli.main; prism.cli.main.build_app()", "numpy rich aiohttp"),
        ("prism.cluster.child, prism.cluster.switch_service", "scapy aiohttp pydantic yaml"),
        ("prism.cluster.child, prism.cluster.api", "scapy pydantic yaml"),
        ("prism; prism.connect, prism.Cluster", "scapy aiohttp pydantic yaml torch"),
    ],
)
def test_heavy_libraries_load_only_where_they_are_needed(modules, unwanted):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(loaded) & set(unwanted.split())


def test_the_wheel_holds_the_whole_package(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = set(wheel.namelist())
    sources = (path for path in (ROOT / "prism").rglob("*.*") if path.suffix != ".pyc")
    assert {str(path.relative_to(ROOT)) for path in sources} <= shipped


@pytest.mark.parametrize(("target", "command"), [("demo", "prism run"), ("test", "pytest")])
def test_make_sets_up_and_then_runs(target, command, tmp_path):
    plan = [program("make"), "--dry-run", target, f"VENV={tmp_path}/venv"]
    steps = subprocess.check_output(plan, cwd=ROOT, text=True)
    assert steps.index("-m venv") < steps.index("pip install") < steps.index(f"bin/{command}")
