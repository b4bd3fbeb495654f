"""Captures made from specs and from lists of frames, and their verdicts."""

import json
import struct

from prism.capture.craft import craft_text
from prism.capture.reader import Capture
from prism.capture.verify import Verification
from tests.support import ROOT, SHARED, shared

SAMPLES = ROOT / "pcaps"
# Without the outside data there is one name, whose tests skip.
REFERENCES = sorted(p.stem for p in SHARED.glob("vectors/captures/*.pcap")) or ["missing"]


def reference(name):
    path = shared(f"vectors/captures/{name}.pcap")
    return path, json.loads(path.with_suffix(".json").read_text())


def frames_in(path):
    return [frame.data for frame in Capture(path)]


def pcap_bytes(frames, link=1, order="<", nanoseconds=False):
    magic, tick = (0xA1B23C4D, 1000) if nanoseconds else (0xA1B2C3D4, 1)
    return struct.pack(f"{order}IHHiIII", magic, 2, 4, 0, 0, 262144, link) + b"".join(
        struct.pack(f"{order}IIII", 1000, index * tick, len(frame), len(frame)) + frame
        for index, frame in enumerate(frames)
    )


def save(folder, frames, name="capture.pcap", **options):
    path = folder / name
    path.write_bytes(pcap_bytes(frames, **options))
    return path


def crafted(*entries):
    """The frames of a spec with these entries."""
    text = "frames:\n" + "".join(f"- {entry}\n" for entry in entries)
    return [frame for _, frame in craft_text(text)]


def operation(settings="elements: 800", *edits):
    return crafted(f"operation: {{{settings}, edits: [{', '.join(edits)}]}}")


def verified(path, **options):
    return Verification(path, **options).run()


def findings(path, **options):
    return [(each.frame, each.rule) for each in verified(path, **options).findings.listed()]
