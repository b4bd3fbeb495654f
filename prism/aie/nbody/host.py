"""The host program: lays particles out in memory, starts the PL kernels and reads the result."""

import numpy as np
from numpy.typing import ArrayLike

from prism.aie import pl
from prism.aie.emulator import Emulator
from prism.aie.ids import Tables
from prism.aie.nbody.design import Design, build_graph
from prism.aie.nbody.kernels import J_FIELDS
from prism.aie.samples import Array, Words, as_words
from prism.errors import InputError


class NBody:
    """A design, loaded and running. The keywords are those of `Emulator`."""

    def __init__(
        self,
        design: Design,
        *,
        packet_ids: Tables | None = None,
        id_seed: int | None = None,
        merge_seed: int | None = None,
    ) -> None:
        self.design = design
        self.emulator = emulator = Emulator(
            build_graph(design), packet_ids=packet_ids, id_seed=id_seed, merge_seed=merge_seed
        )
        emulator.init()
        self._inputs = [f"in_i{index}" for index in range(design.instances)]
        self._outputs = [f"out_i{index}" for index in range(design.instances)]
        self._source = emulator.link("mm2s_mp.s0 -> packet_sender")
        self._channels = [
            emulator.link(f"packet_receiver -> s2mm_mp.s{index}") for index in range(design.engines)
        ]

    def exchange(self, i_buffer: ArrayLike, j_buffer: ArrayLike) -> Words:
        """One iteration of the graph, from the host's two buffers to one for each kernel index."""
        design, emulator, words = self.design, self.emulator, self.design.packet_words
        # A few words too many would wait in the FIFOs, and shift all the data of the next step.
        i_buffer = _whole("i", i_buffer, design.capacity * design.i_fields)
        j_buffer = _whole("j", j_buffer, design.particles * design.j_fields)
        emulator.run(1)
        outputs = pl.s2mm_mp(emulator, self._channels, design.instances * words)
        pl.packet_receiver(emulator, self._outputs, self._channels, words)
        in_j = emulator.stream("in_j", "input")
        pl.mm2s_mp(emulator, [(i_buffer, self._source), (j_buffer, in_j)])
        pl.packet_sender(emulator, self._source, self._inputs, words)
        emulator.wait()
        return outputs

    def step(
        self,
        particles: ArrayLike,
        *,
        sources: ArrayLike | None = None,
        batch_order: ArrayLike | None = None,
    ) -> Array:
        """The particles one step later. A row is x, y, z, vx, vy, vz, m.

        `sources`, with rows of x, y, z, m, are the particles that pull; by default the same ones.
        More particles than the kernels hold take several iterations of the graph.
        """
        design = self.design
        targets = np.asarray(particles, np.float32)
        if targets.ndim != 2 or targets.shape[1] != design.i_fields:
            raise InputError(f"particles have {design.i_fields} columns, not shape {targets.shape}")
        pulling = targets[:, [0, 1, 2, -1]] if sources is None else np.asarray(sources, np.float32)
        if pulling.shape != (design.particles, design.j_fields):
            hint = "" if design.j_fields == J_FIELDS else ", and give `sources`"
            raise InputError(
                f"the design takes {design.particles:,} j particles of {design.j_fields} fields, "
                f"not shape {pulling.shape}; set num_particles to their number{hint}"
            )
        j_buffer = _in_runs(pulling, design.num_j)
        if batch_order is not None:
            order = np.asarray(batch_order)
            if not np.array_equal(np.sort(order), np.arange(design.batches)):
                raise InputError(f"batch_order must hold 0 to {design.batches - 1}, once each")
            j_buffer = j_buffer[order]
        passes = -(-len(targets) // design.capacity)
        state = np.zeros((passes, design.capacity, design.i_fields), np.float32)
        state.reshape(-1, design.i_fields)[: len(targets)] = targets
        for group in state:
            outputs = self.exchange(_in_runs(group, design.num_i), j_buffer).view(np.float32)
            packets = outputs.reshape(design.engines, design.instances, -1, design.num_i)
            group[:] = packets.transpose(1, 0, 3, 2).reshape(group.shape)
        return state.reshape(-1, design.i_fields)[: len(targets)]


def _whole(name: str, buffer: ArrayLike, size: int) -> Words:
    if len(words := as_words(buffer)) != size:
        raise InputError(f"the design's {name} buffer has {size:,} words, not {len(words):,}")
    return words


def _in_runs(rows: Array, run: int) -> Array:
    """Field by field, in runs of `run` particles."""
    return rows.reshape(-1, run, rows.shape[1]).swapaxes(1, 2)
