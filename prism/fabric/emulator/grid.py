"""Numbers the PEs row by row, with a border of places for I/O ports."""

import operator

import numpy as np

from prism.errors import InputError
from prism.fabric.machine import PE, PORTS, STEP, neighbor
from prism.fabric.paint.layout import Layout

CORE = PORTS.index("C")


class Grid:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.shape = layout.box.height + 2, layout.box.width + 2
        self.size = self.shape[0] * self.shape[1]
        self.step = np.array([STEP[port][0] + STEP[port][1] * self.shape[1] for port in PORTS])
        outside = np.ones(self.shape, bool)
        outside[1:-1, 1:-1] = False
        self.outside = outside.ravel()
        # The port through which a place's own writes leave: C, or an I/O port's link to the mesh.
        self.ramp = np.full(self.size, CORE, np.uint8)
        self.attached: set[PE] = set()

    def attach(self, place: PE) -> None:
        box = self.layout.box
        inward = [port for port in "RLUD" if box.holds(neighbor(place, port))]
        if box.holds(place) or not inward:
            raise InputError(
                f"an I/O port lies just outside the mesh, which is {self.layout.extent}; "
                f"{place} does not"
            )
        self.attached.add(place)
        self.ramp[self.index(place)] = PORTS.index(inward[0])

    def index(self, pe: PE) -> int:
        x, y = map(operator.index, pe)
        box = self.layout.box
        if not box.holds((x, y)) and (x, y) not in self.attached:
            raise InputError(
                f"PE {x, y} is outside the mesh, which is {self.layout.extent}, "
                "and no I/O port is attached there"
            )
        return (y - box.y + 1) * self.shape[1] + x - box.x + 1

    def pe(self, index: int) -> PE:
        row, column = divmod(int(index), self.shape[1])
        return column + self.layout.box.x - 1, row + self.layout.box.y - 1
