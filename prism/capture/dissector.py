"""Where the Wireshark plug-in is, and how it gets into Wireshark's personal folders."""

import os
import re
import shutil
import sys
from pathlib import Path

from prism.errors import InputError
from prism.files import replacing

PROTOCOL = "prism_collective"
PROFILE = "PRISM"
_IN_WHEEL = Path(__file__).with_name("plugin")
_FOLDER = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).resolve().parents[2] / "dissector"
PLUGIN = _FOLDER / "prism.lua"
_DECLARATION = re.compile(rb"""Proto(\.new)?\s*\(\s*["']%b["']""" % PROTOCOL.encode())


def personal_plugins() -> Path:
    if sys.platform == "win32":
        return personal_configuration() / "plugins"
    return Path.home() / ".local/lib/wireshark/plugins"


def personal_configuration() -> Path:
    if chosen := os.environ.get("WIRESHARK_CONFIG_DIR"):
        return Path(chosen)
    if sys.platform == "win32":
        return Path(os.environ["APPDATA"]) / "Wireshark"
    current = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "wireshark"
    # Wireshark reads the old folder only until the current one exists, so do not create that.
    old = Path.home() / ".wireshark"
    return old if old.is_dir() and not current.is_dir() else current


def install(plugins: Path | None = None, configuration: Path | None = None) -> tuple[Path, Path]:
    """Copies the plug-in and the profile, and returns where they are.

    An earlier copy of the plug-in is replaced. The profile's files are not, since Wireshark saves
    the user's own settings in them.
    """
    plugin = (plugins or personal_plugins()) / PLUGIN.name
    profile = (configuration or personal_configuration()) / "profiles" / PROFILE
    _refuse_rivals(plugin)
    plugin.parent.mkdir(parents=True, exist_ok=True)
    profile.mkdir(parents=True, exist_ok=True)
    copies = {profile / file.name: file for file in (_FOLDER / "profile").iterdir()}
    missing = {target: file for target, file in copies.items() if not target.exists()}
    for target, file in {**missing, plugin: PLUGIN}.items():
        with replacing(target) as scratch:
            shutil.copyfile(file, scratch)
    return plugin, profile


def _refuse_rivals(plugin: Path) -> None:
    """Wireshark loads only one dissector of a name, and another's file is not ours to replace."""
    opening = PLUGIN.read_bytes().partition(b",")[0]
    for script in filter(Path.is_file, plugin.parent.rglob("*.lua")):
        text = script.read_bytes()
        if not text.startswith(opening) if script == plugin else _DECLARATION.search(text):
            raise InputError(f"{script} is another PRISM dissector; move it out of that folder")
