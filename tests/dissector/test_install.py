import shutil
import subprocess
import sys
from pathlib import Path

from prism.capture.dissector import PLUGIN
from tests.dissector.frames import ack, data, progress, result, stage
from tests.support import ROOT, prism


def test_an_installed_plugin_and_profile_are_what_tshark_loads(tshark):
    prism("dissector", "install", env=tshark.environment)
    frames = [stage(), ack(1, "NO_RESOURCE"), data(), data(), progress(0, 1, status="DUPLICATE")]
    path = tshark.capture([*frames, progress(0, 1), result("FP32", [1]), data(reserved=1)])
    options = "-C", "PRISM", "--color", "-Tfields", "-eframe.coloring_rule.name"
    assert tshark.run("-r", path, *options, plugin=False).splitlines() == [
        *("CONTROL", "Refused or void", "DATA", "Retransmission", "Not accepted"),
        *("PROGRESS", "RESULT", "Invalid frame"),
    ]
    assert tshark.matching(path, "prism.opcode == 3") == [7]  # loaded twice, without a clash


def test_installing_again_renews_the_plugin_and_keeps_the_users_settings(tmp_path):
    (tmp_path / ".wireshark").mkdir()
    prism("dissector", "install", env={"HOME": str(tmp_path)})
    plugin = tmp_path / ".local/lib/wireshark/plugins/prism.lua"
    colours = tmp_path / ".wireshark/profiles/PRISM/colorfilters"
    plugin.write_text(plugin.read_text()[:500])
    colours.write_text("# mine")
    prism("dissector", "install", env={"HOME": str(tmp_path)})
    assert (plugin.read_text(), colours.read_text()) == (PLUGIN.read_text(), "# mine")
    assert not (tmp_path / ".config").exists()


def test_another_dissector_of_the_same_name_is_left_alone(tmp_path):
    for name in ("prism.lua", "reference.lua"):
        (tmp_path / name).write_text('local p = Proto("prism_collective", "Another")')
        options = "--plugins", tmp_path, "--configuration", tmp_path
        assert name in prism("dissector", "install", *options, status=2).stderr
        assert [path.name for path in tmp_path.iterdir()] == [name]
        (tmp_path / name).unlink()


def test_a_wheel_carries_the_plugin_and_the_profile(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    place = {"cwd": tmp_path / "site", "env": {"HOME": str(tmp_path)}}
    shipped = Path(prism("dissector", "path", **place).stdout.strip())
    assert shipped.is_relative_to(tmp_path) and shipped.read_text() == PLUGIN.read_text()
    prism("dissector", "install", **place)
    assert (tmp_path / ".config/wireshark/profiles/PRISM/colorfilters").exists()
