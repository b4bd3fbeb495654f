"""The N-body graph, and the constants that can be changed in it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from prism.aie import device
from prism.aie.errors import GraphError
from prism.aie.graph import Graph, Plio
from prism.aie.kulisch import NATIVE_LIMBS
from prism.aie.nbody import kernels
from prism.aie.nbody.forces import LANES
from prism.aie.nbody.kernels import I_FIELDS, J_FIELDS
from prism.aie.ports import Declaration, Pins, input_buffer, output_buffer, parameter

MAX_PARTICLES = 1 << 20
PLIO_MHZ = 400
STACK_BYTES = 2000


@dataclass(frozen=True)
class Design:
    """The defaults are those of x10. Comments give the names in AMD's source."""

    instances: int = 10  # NUM_INSTANCES
    engines: int = 4  # NUM_ENGINES_PER_COL
    num_i: int = 32  # NUM_I
    num_j: int = 32  # NUM_J
    num_particles: int | None = None  # NUM_PARTICLES; by default, as many as the kernels hold.
    column_offset: int | None = None  # COL_OFFSET; by default the graph is centred.
    pin_buffers: bool = False  # ABS_BUFFER_CONSTRAINTS
    bypass: bool = False  # KERNEL_BYPASS
    exact: bool = False
    # Another kernel, called as kernel(i, j, out, batches=...), and its words a particle.
    kernel: Callable[..., Any] | None = None
    i_fields: int = I_FIELDS
    j_fields: int = J_FIELDS

    def __post_init__(self) -> None:
        if not 1 <= self.engines <= device.ROWS:
            raise GraphError(f"a subsystem has 1 to {device.ROWS} kernels, not {self.engines}")
        if not 1 <= self.instances <= (most := device.COLUMNS * self.per_column):
            raise GraphError(
                f"the array holds 1 to {most} subsystems of {self.engines} kernels, "
                f"not {self.instances}"
            )
        for name, size in (("NUM_I", self.num_i), ("NUM_J", self.num_j)):
            if size % LANES or not 0 < size <= device.MEMORY_BYTES // 4:
                raise GraphError(f"{name} is {size}; choose a multiple of {LANES} that fits a tile")
        if self.particles % self.num_j or not 0 < self.particles <= MAX_PARTICLES:
            raise GraphError(
                f"NUM_PARTICLES is {self.particles:,}; choose a multiple of NUM_J "
                f"({self.num_j}) up to {MAX_PARTICLES:,}"
            )
        if self.bypass + self.exact + (self.kernel is not None) > 1:
            raise GraphError("bypass, exact and another kernel exclude each other; choose one")
        if self.kernel is None and (self.i_fields, self.j_fields) != (I_FIELDS, J_FIELDS):
            raise GraphError("other numbers of fields need another kernel; give one")

    @property
    def per_column(self) -> int:
        """Subsystems in a column. Each has an output stream, of which a column has few."""
        return min(device.ROWS // self.engines, device.COLUMN_STREAMS["output"])

    @property
    def capacity(self) -> int:
        """The i particles that one iteration of the graph moves."""
        return self.instances * self.engines * self.num_i

    @property
    def particles(self) -> int:
        return self.capacity if self.num_particles is None else self.num_particles

    @property
    def batches(self) -> int:
        return self.particles // self.num_j

    @property
    def packet_words(self) -> int:
        return self.i_fields * self.num_i


DESIGNS = {"x1": Design(instances=1), "x10": Design(instances=10), "x100": Design(instances=100)}


def build_graph(design: Design) -> Graph:
    graph = Graph()
    columns = -(-design.instances // design.per_column)
    offset = design.column_offset
    offset = (device.COLUMNS - columns) // 2 if offset is None else offset
    builtin = kernels.bypass if design.bypass else kernels.nbody_exact if design.exact else None
    function = partial(design.kernel or builtin or kernels.nbody, batches=design.batches)
    in_j = graph.input_plio("in_j", mhz=PLIO_MHZ)
    for index in range(design.instances):
        level, column = divmod(index, columns)
        subsystem = graph.subgraph(f"cu{index}", column=offset + column, row=level * design.engines)
        in_i = graph.input_plio(f"in_i{index}", mhz=PLIO_MHZ)
        out_i = graph.output_plio(f"out_i{index}", mhz=PLIO_MHZ)
        _build_subsystem(subsystem, design, function, in_i, in_j, out_i)
    return graph


def _build_subsystem(
    graph: Graph, design: Design, function: Callable[..., Any], in_i: Plio, in_j: Plio, out_i: Plio
) -> None:
    split, merge = graph.pktsplit("split", design.engines), graph.pktmerge("merge", design.engines)
    graph.connect(in_i, split)
    graph.connect(merge, out_i)
    halves: Pins = {"banks": (0, 3)} if design.pin_buffers else {}
    words, batch_words = design.packet_words, design.j_fields * design.num_j
    scratch = _scratch(design)
    for index in range(design.engines):
        compute = graph.kernel(
            f"nbody{index}",
            function,
            tile=(0, index),
            ratio=0.7,
            vectorized=design.kernel is None,
            stack=STACK_BYTES,
            heap=0,
            i=input_buffer(words, np.float32, **halves),
            j=input_buffer(batch_words, np.float32, asynchronous=True, **halves),
            out=output_buffer(words, np.float32, **halves),
            **scratch,
        )
        transmit = graph.kernel(
            f"transmit_new_i{index}",
            kernels.transmit_new_i,
            tile=(0, index),
            ratio=0.1,
            vectorized=True,
            heap=0,
            i=input_buffer(words, np.float32),
            out=output_buffer(words, np.float32),
        )
        graph.connect(split[index], compute["i"])
        graph.connect(in_j, compute["j"])
        graph.connect(compute["out"], transmit["i"])
        graph.connect(transmit["out"], merge[index])


def _scratch(design: Design) -> dict[str, Declaration]:
    if design.kernel is not None:
        return {}
    pins: Pins = {"banks": (0,)} if design.pin_buffers else {}
    sizes = {"own": design.packet_words, "pull": 3 * design.num_i, "batch": J_FIELDS * design.num_j}
    scratch = {name: parameter(np.zeros(size, np.float32), **pins) for name, size in sizes.items()}
    if design.exact:
        scratch["limbs"] = parameter(np.zeros((NATIVE_LIMBS, 3 * design.num_i), np.int64))
    return scratch
