"""`prism aie`: the N-body design, and users' graphs on simulator files."""

import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TextIO

import typer
from typer import Argument, Option
lazy import numpy as np

from prism.cli._progress import progress_line
from prism.errors import InputError
from prism.files import replacing
lazy from prism import aie
lazy from prism.aie import Emulator, read_packet_ids, read_plio
lazy from prism.aie.graph import Plio
lazy from prism.aie.nbody import DESIGNS, NBody, initial_state, read_particles
lazy from prism.aie.nbody.animation import Animation
lazy from prism.aie.nbody.particles import print_particles
lazy from prism.aie.plio_writer import format_plio
lazy from prism.aie.script import load_graph, match_files

app = typer.Typer(help="Emulate AI Engine graphs.", no_args_is_help=True)

PacketIds = Annotated[
    Path | None,
    Option(metavar="FILE", help="Take packet IDs from a packet_ids_c.h, and check it."),
]
WriteIds = Annotated[Path | None, Option(metavar="FILE", help="Write the graph's packet_ids_c.h.")]
IdSeed = Annotated[int | None, Option(help="Permute the packet IDs, as another build might.")]
MergeSeed = Annotated[int | None, Option(help="Shuffle the order at every pktmerge.")]
Picture = Annotated[Path | None, Option(metavar="FILE.svg", help="Draw the placed graph.")]
Stats = Annotated[bool, Option("--stats", help="Show each buffer's high-water mark and stalls.")]


@app.command()
def nbody(
    design: Annotated[str, Option(help="x1, x10 or x100: 128, 1,280 or 12,800 particles.")] = "x10",
    input: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Particles: x,y,z,vx,vy,vz,m.")
    ] = None,
    steps: Annotated[int, Option(min=0, max=10**9, help="Time steps.")] = 1,
    output: Annotated[
        Path | None, Option(metavar="FILE.csv", help="The final state.  [default: standard output]")
    ] = None,
    start: Annotated[str, Option(help="The state to make without --input: disc or cube.")] = "disc",
    seed: Annotated[int, Option(min=0, help="For the state that is made.")] = 0,
    exact: Annotated[bool, Option("--exact", help="Sum forces exactly, and round once.")] = False,
    batch_seed: Annotated[int | None, Option(min=0, help="Shuffle the j batches.")] = None,
    animation: Annotated[Path | None, Option(metavar="FILE.gif", help="Draw the run.")] = None,
    instances: Annotated[int | None, Option(help="NUM_INSTANCES: subsystems.")] = None,
    engines: Annotated[int, Option(help="NUM_ENGINES_PER_COL: kernels a subsystem.")] = 4,
    num_i: Annotated[int, Option(help="NUM_I: particles a kernel.")] = 32,
    num_j: Annotated[int, Option(help="NUM_J: particles a batch.")] = 32,
    num_particles: Annotated[
        int | None, Option(help="NUM_PARTICLES.  [default: as many as the kernels hold]")
    ] = None,
    column_offset: Annotated[int | None, Option(help="COL_OFFSET.  [default: centred]")] = None,
    pin_buffers: Annotated[bool, Option("--pin-buffers", help="ABS_BUFFER_CONSTRAINTS.")] = False,
    bypass: Annotated[bool, Option("--bypass", help="KERNEL_BYPASS: output is input.")] = False,
    packet_ids: PacketIds = None,
    write_packet_ids: WriteIds = None,
    id_seed: IdSeed = None,
    merge_seed: MergeSeed = None,
    picture: Picture = None,
    stats: Stats = False,
) -> None:
    """Run AMD's N-body design through the emulated graph."""
    if design not in DESIGNS:
        raise InputError(f"there is no design {design!r}: choose {', '.join(DESIGNS)}")
    _check_suffix(animation, ".gif")
    chosen = replace(
        DESIGNS[design],
        instances=DESIGNS[design].instances if instances is None else instances,
        engines=engines,
        num_i=num_i,
        num_j=num_j,
        num_particles=num_particles,
        column_offset=column_offset,
        pin_buffers=pin_buffers,
        bypass=bypass,
        exact=exact,
    )
    state = read_particles(input) if input else initial_state(chosen.particles, start, seed)
    if len(state) != chosen.particles:
        fits = [f"--design {name}" for name, d in DESIGNS.items() if d.particles == len(state)]
        fix = f"use {fits[0]}" if fits else f"use --num-particles {len(state)}"
        if len(state) % num_j:
            fix = f"pad it to a multiple of {num_j} with rows of mass 0, and set --num-particles"
        raise InputError(
            f"{input} has {len(state):,} particles, not the design's {chosen.particles:,}; {fix}"
        )
    tables = read_packet_ids(packet_ids) if packet_ids else None
    host = NBody(chosen, packet_ids=tables, id_seed=id_seed, merge_seed=merge_seed)
    shuffle = None if batch_seed is None else np.random.default_rng(batch_seed)
    film = Animation(steps) if animation else None
    with _outputs(host.emulator, [output, animation], picture, write_packet_ids, stats) as scratch:
        began = time.perf_counter()
        with progress_line(steps, "steps") as show:
            for step in range(steps + 1):
                if step:
                    order = shuffle.permutation(chosen.batches) if shuffle else None
                    state = host.step(state, batch_order=order)
                if film:
                    film.record(step, state)
                show(step)
        _note(
            f"{len(state):,} particles on {chosen.instances * engines} tiles: "
            f"{steps:,} step{'s' * (steps != 1)} in {time.perf_counter() - began:.2f} s"
        )
        if film and animation:
            film.save(scratch[animation])
        with _opened(scratch[output] if output else None) as file:
            print_particles(state, file)


@app.command()
def run(
    graph: Annotated[Path, Argument(metavar="GRAPH.py", help="A file that defines `graph`.")],
    input: Annotated[
        list[str] | None, Option(metavar="PLIO=FILE", help="Text or CSV, for each input.")
    ] = None,
    output: Annotated[
        list[str] | None,
        Option(metavar="PLIO=FILE", help="For each output: CSV if FILE ends in .csv, or text."),
    ] = None,
    iterations: Annotated[
        int, Option(min=-1, help="Graph iterations; -1 runs until the input is used up.")
    ] = -1,
    allow_bad_parity: Annotated[
        bool, Option("--allow-bad-parity", help="Count such headers, and route their packets.")
    ] = False,
    timestamps: Annotated[
        bool, Option("--timestamps", help="Stamp output beat n with n periods of the PLIO's clock.")
    ] = False,
    packet_ids: PacketIds = None,
    write_packet_ids: WriteIds = None,
    id_seed: IdSeed = None,
    merge_seed: MergeSeed = None,
    picture: Picture = None,
    stats: Stats = False,
) -> None:
    """Run a graph, written in Python, on AMD's simulator files."""
    warnings.showwarning = lambda message, *_, **__: _note(f"prism: warning: {message}")
    loaded = load_graph(graph)
    emulator = Emulator(
        loaded,
        packet_ids=read_packet_ids(packet_ids) if packet_ids else None,
        id_seed=id_seed,
        merge_seed=merge_seed,
        allow_bad_parity=allow_bad_parity,
    )
    # With no iterations the graph is only checked and drawn, and needs no files.
    inputs = match_files(loaded, "input", input or []) if iterations or input else {}
    outputs = match_files(loaded, "output", output or []) if iterations or output else {}
    emulator.init()
    for plio, path in inputs.items():
        traffic = read_plio(path, plio.dtype, plio.bits)
        if not len(traffic.words) and iterations == -1:
            raise InputError(f"{path} holds no data; if that is meant, give --iterations")
        emulator.feed(plio.name, traffic)
    with _outputs(emulator, list(outputs.values()), picture, write_packet_ids, stats) as scratch:
        emulator.run(iterations)
        emulator.end()
        for plio in loaded.all(Plio):
            if plio.direction == "input":
                continue
            target = outputs.get(plio)
            lines = format_plio(
                emulator.output(plio.name),
                plio.dtype,
                plio.bits,
                as_csv=target is not None and target.suffix.lower() == ".csv",
                packets=plio.carries_packets,
                mhz=plio.mhz if timestamps else None,
            )
            with _opened(scratch[target] if target else None) as file:
                file.writelines(lines)
    for name, words in emulator.unread().items():
        _note(f"prism: warning: {words:,} words of {name} were not read")
    if emulator.parity_errors:
        _note(f"prism: warning: packets routed despite bad parity: {emulator.parity_errors:,}")


def _note(text: str) -> None:
    print(text, file=sys.stderr)


def _opened(path: Path | None) -> AbstractContextManager[TextIO]:
    return path.open("w") if path else nullcontext(sys.stdout)


def _check_suffix(path: Path | None, suffix: str) -> None:
    if path and path.suffix.lower() != suffix:
        raise InputError(f"cannot write {path}: the name must end in {suffix}")


@contextmanager
def _outputs(
    emulator: Emulator,
    results: Sequence[Path | None],
    picture: Path | None,
    packet_ids: Path | None,
    stats: bool,
) -> Iterator[dict[Path, Path]]:
    """Scratch files for the results. What describes the graph is kept even if the run fails."""
    _check_suffix(picture, ".svg")
    named = [path.resolve() for path in (*results, picture, packet_ids) if path]
    for path in named:
        if named.count(path) > 1 and not path.is_char_device():
            raise InputError(f"two outputs would both be written to {path}")
    with ExitStack() as stack:
        scratch = {path: stack.enter_context(replacing(path)) for path in results if path}
        if picture:
            with replacing(picture) as drawing:
                drawing.write_text(aie.picture(emulator), encoding="utf-8")
        if packet_ids:
            aie.write_packet_ids(packet_ids, emulator.packet_ids)
        if stats:
            stack.callback(lambda: _note(aie.usage_table(emulator)))
        yield scratch
