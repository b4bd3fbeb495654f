"""Paint, the routing language of a wafer-scale mesh, and a cycle-level emulator of that mesh."""

from prism.fabric.collectives import Collective, Outcome
from prism.fabric.diagnostics import Diagnostic, FabricError, PaintError, RunError
from prism.fabric.emulator.events import Event
from prism.fabric.emulator.mesh import Mesh
from prism.fabric.emulator.operations import Receive, Resume, Send, Wait
from prism.fabric.emulator.results import Run, StallError
from prism.fabric.machine import PROFILES, Profile
from prism.fabric.paint.build import build
from prism.fabric.paint.colors import Color
from prism.fabric.paint.evaluate import load, loads
from prism.fabric.paint.layout import Layout
from prism.fabric.paint.printing import dumps
from prism.fabric.paint.regions import Region, hstack, rect, tile, union, vstack
from prism.fabric.schedule import Schedule
from prism.fabric.wavelets import ADVANCE, RESET, TEARDOWN, Control

__all__ = [
    "ADVANCE",
    "PROFILES",
    "RESET",
    "TEARDOWN",
    "Collective",
    "Color",
    "Control",
    "Diagnostic",
    "Event",
    "FabricError",
    "Layout",
    "Mesh",
    "Outcome",
    "PaintError",
    "Profile",
    "Receive",
    "Region",
    "Resume",
    "Run",
    "RunError",
    "Schedule",
    "Send",
    "StallError",
    "Wait",
    "build",
    "dumps",
    "hstack",
    "load",
    "loads",
    "rect",
    "tile",
    "union",
    "vstack",
]
