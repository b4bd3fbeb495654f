import os
import subprocess
from collections import defaultdict
from xml.etree import ElementTree

import pytest

from prism.capture.dissector import PLUGIN
from prism.wire import pcap
from tests.support import program


class Tshark:
    """The real tshark in an empty home. Any Lua error fails the test."""

    def __init__(self, path, home):
        self.path, self.home = path, home
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(home)}

    def run(self, *arguments, plugin=True):
        script = ["-X", f"lua_script:{PLUGIN}"] if plugin else []
        command = [self.path, *map(str, arguments), *script]
        done = subprocess.run(command, capture_output=True, text=True, env=self.environment)
        assert done.returncode == 0, done.stderr
        for sign in ("Lua Error:", "Lua: ", "Dissector bug,"):
            assert sign not in done.stdout + done.stderr
        return done.stdout

    def capture(self, frames):
        path = self.home / "frames.pcap"
        path.write_bytes(pcap.FILE_HEADER + pcap.records(map(bytes, frames), 1))
        return path

    def fields(self, path, *options):
        """For each packet, every occurrence of every field, from the whole tree."""
        packets = []
        for packet in ElementTree.fromstring(self.run("-r", path, "-T", "pdml", *options)):
            packets.append(defaultdict(list))
            for field in packet.iter("field"):
                packets[-1][field.get("name")].append(field.get("show"))
        return packets

    def columns(self, path, names, *options):
        chosen = [word for name in names.split() for word in ("-e", name)]
        text = self.run("-r", path, "-T", "fields", "-e", "_ws.lua.error", *chosen, *options)
        rows = [line.split("\t") for line in text.splitlines()]
        assert not any(row[0] for row in rows)
        return [tuple(row[1:]) for row in rows]

    def matching(self, path, expression, *options):
        return [
            int(row.split()[0])
            for row in self.run("-r", path, "-Y", expression, *options).splitlines()
        ]


@pytest.fixture(params=["installed", "newer"])
def tshark(request, tmp_path):
    if request.param == "installed":
        return Tshark(program("tshark"), tmp_path)
    newer = os.environ.get("PRISM_NEWER_TSHARK") or pytest.skip("needs PRISM_NEWER_TSHARK")
    return Tshark(newer, tmp_path)
