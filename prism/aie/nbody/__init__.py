"""The N-body design of AMD's Vitis Tutorials, on the emulated array."""

from prism.aie.nbody.design import DESIGNS, Design, build_graph
from prism.aie.nbody.host import NBody
from prism.aie.nbody.particles import initial_state, read_particles, write_particles

__all__ = [
    "DESIGNS",
    "Design",
    "NBody",
    "build_graph",
    "initial_state",
    "read_particles",
    "write_particles",
]
