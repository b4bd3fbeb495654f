"""`prism fabric`: Paint programs and reductions on the emulated mesh."""

import json
import re
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from prism.cli._paths import keep_apart
from prism.errors import InputError
from prism.files import replacing
lazy from prism import fabric
lazy from prism.fabric import Diagnostic, Mesh, Run, comparison
lazy from prism.fabric.diagnostics import render
lazy from prism.fabric.drawing import check_drawable, draw
lazy from prism.fabric.paint.evaluate import unused_parameter
lazy from prism.fabric.traffic import feed
lazy from prism.plots import figure_for

app = typer.Typer(help="Check and run Paint programs on a wafer mesh.", no_args_is_help=True)

_MAX_CYCLES = 1_000_000

PaintFile = Annotated[Path, Argument(metavar="FILE", help="A Paint program.")]
Defines = Annotated[
    list[str] | None, Option("-D", "--define", metavar="NAME=VALUE", help="Set a parameter.")
]
Chip = Annotated[str, Option(metavar="wse2|wse3", help="The chip's timing and switching colors.")]
AsOriginal = Annotated[
    bool, Option("--as-original", help="Build Q1 and Q3 to Q5 as the original tool silently does.")
]
MaxCycles = Annotated[int, Option(min=1, max=1 << 28, help="Give up after this many cycles.")]
Json = Annotated[bool, Option("--json", help="Print the results as JSON.")]


@app.command()
def check(
    file: PaintFile,
    define: Defines = None,
    profile: Chip = "wse3",
    as_original: AsOriginal = False,
    sends: Annotated[
        Path | None, Option(metavar="FILE.yaml", help="Also run this traffic, for Q10 to Q13.")
    ] = None,
    svg: Annotated[Path | None, Option(metavar="FILE.svg", help="Draw the routes.")] = None,
    show: Annotated[
        bool, Option("--print", help="Print the layout as plain Paint. Implied by --as-original.")
    ] = False,
    max_cycles: MaxCycles = _MAX_CYCLES,
) -> None:
    """Report a program's mistakes. The exit status is 1 if any is an error."""
    parameters = _parameters(define)
    keep_apart(svg, file, sends)
    try:
        layout = fabric.load(file, parameters, profile=profile, as_original=as_original)
    except fabric.PaintError as error:
        _report(error.diagnostics)
        print(_tally(error.diagnostics) + (f"; {svg} is not drawn" if svg else ""))
        raise typer.Exit(1) from None
    if svg:
        check_drawable(layout)
    found, stall = list(layout.diagnostics), None
    if sends:
        mesh = fabric.Mesh(layout)
        found = _feed(mesh, sends, parameters)
        try:
            mesh.run(max_cycles)
        except fabric.StallError as error:
            stall = error
        except fabric.RunError as error:
            found += error.diagnostics
        found += mesh.diagnostics
    # Standard output then holds the program and nothing else.
    show = show or as_original
    _report(found, to_stderr=show)
    colors = ", ".join(f"{layout.name(n)}={n}" for n in sorted(layout.numbers.values()))
    lines = [f"{layout.box.width} by {layout.box.height} PEs; colors: {colors or 'none'}"]
    if not sends and any(stroke.rule.switches for stroke in layout.strokes):
        lines.append("Q10 to Q13 depend on the traffic: give it with --sends")
    lines.append(f"{stall}\n\n{_tally(found, stalls=1)}" if stall else _tally(found))
    print("\n".join(lines), file=sys.stderr if show else sys.stdout)
    if show:
        print(fabric.dumps(layout), end="")
    if svg:
        with replacing(svg) as scratch:
            scratch.write_text(draw(layout), encoding="utf-8")
    if stall or any(diagnostic.severity == "error" for diagnostic in found):
        raise typer.Exit(1)


@app.command()
def run(
    file: PaintFile,
    sends: Annotated[Path, Argument(metavar="SENDS", help="What each PE sends, in YAML.")],
    define: Defines = None,
    profile: Chip = "wse3",
    as_original: AsOriginal = False,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write every event; - is standard output.")
    ] = None,
    max_cycles: MaxCycles = _MAX_CYCLES,
    as_json: Json = False,
) -> None:
    """Emulate a program. Prints what each PE received, and the cycle count."""
    parameters = _parameters(define)
    keep_apart(trace, file, sends)
    if as_json and trace == Path("-"):
        raise InputError("--json needs standard output to itself; give --trace a file")
    layout = fabric.load(file, parameters, profile=profile, as_original=as_original)
    failure: fabric.RunError | None = None
    with ExitStack() as stack:
        log = sys.stdout
        if trace and trace != Path("-"):
            scratch = stack.enter_context(replacing(trace))
            log = stack.enter_context(scratch.open("w", encoding="utf-8"))
        mesh = fabric.Mesh(layout, trace=(lambda event: print(event, file=log)) if trace else None)
        found = _feed(mesh, sends, parameters)
        try:
            _print_run(mesh.run(max_cycles), as_json)
        except fabric.RunError as error:
            failure = error  # The trace of a failed run is worth keeping.
    if isinstance(failure, fabric.StallError):
        _print_run(failure.run, as_json, stalled=True)
    # The run itself shows whether a suspect route matters.
    found = [d for d in found if d.code not in ("edge", "Q8", "Q9")]
    _report([d for d in found + mesh.diagnostics if d.severity == "warning"], to_stderr=True)
    if failure:
        raise failure


@app.command()
def reduce(
    pes: Annotated[str, Option(metavar="P|WxH", help="A row of PEs, or a mesh.")] = "16",
    words: Annotated[str, Option(metavar="B,...", help="Wavelets a PE.")] = "1,16,256",
    algorithm: Annotated[
        str, Option(metavar="NAME,...", help="Of star, chain, tree, two-phase, auto and snake.")
    ] = "star,chain,tree,two-phase,auto",
    operation: Annotated[str, Option(help="reduce, broadcast or allreduce.")] = "reduce",
    profile: Chip = "wse3",
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Plot the comparison: .svg, .png or .pdf.")
    ] = None,
    paint: Annotated[
        Path | None, Option(metavar="FILE", help="Write the Paint of one algorithm and size.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Emulate reductions. Prints their cycles beside the cost model's."""
    size = re.fullmatch(r"([0-9]{1,9})(?:[x×]([0-9]{1,9}))?", pes.replace(" ", "").lower())
    if not size:
        raise InputError(f"--pes takes a number such as 16 or a size such as 8x4, not {pes!r}")
    if not re.fullmatch(r"[1-9][0-9]{0,8}(,[1-9][0-9]{0,8})*", words.replace(", ", ",")):
        raise InputError(f"--words takes positive numbers such as 1,16,256, not {words!r}")
    width, height = int(size[1]), int(size[2] or 1)
    names = [name.strip().lower() for name in algorithm.split(",")]
    jobs = [
        fabric.Collective(width, height, int(count), name, operation, profile)
        for count in words.split(",")
        for name in names
    ][:: len(names) if operation == "broadcast" else 1]
    keep_apart(paint, plot)
    if paint and len(jobs) > 1:
        raise InputError("--paint writes one program: give one --algorithm and one --words")
    with ExitStack() as stack:
        figure = stack.enter_context(figure_for(plot, (7, 4.2))) if plot else None
        if paint:
            stack.enter_context(replacing(paint)).write_text(fabric.dumps(jobs[0].layout))
        title = f"{operation} on {width} by {height} PEs, {profile}"
        row = "{:>8}  {:10} {:>9} {:>10} {:>10} {:>11}".format
        if not as_json:
            print(f"{title}\n{row('words', 'algorithm', 'emulated', 'model', 'bound', 'hops')}")
        found = []
        for job in jobs:
            found.append(one := comparison.measure(job))
            model, bound = f"{one.model:.1f}", f"{one.bound:.1f}"
            text = row(one.words, one.algorithm, one.emulated, model, bound, one.hops)
            print(json.dumps(one._asdict()) if as_json else text, flush=True)
        if plot:
            comparison.plot(found, title, figure)


def _parameters(defines: list[str] | None) -> dict[str, int]:
    parameters: dict[str, int] = {}
    for text in defines or []:
        match = re.fullmatch(
            r"\s*(\w+)\s*=\s*([-+]?(?:[0-9]{1,18}|(0x)[0-9a-fA-F]{1,15}))\s*", text
        )
        if not match:
            raise InputError(f"-D takes NAME=INTEGER, such as NX=8, not {text!r}")
        value = int(match[2], 16 if match[3] else 10)
        if parameters.setdefault(match[1], value) != value:
            raise InputError(f"-D gives {match[1]} two values")
    return parameters


def _feed(mesh: Mesh, sends: Path, parameters: dict[str, int]) -> list[Diagnostic]:
    """Gives the mesh its traffic. Returns the layout's diagnostics that still hold."""
    mistaken = [unused_parameter(name) for name in feed(mesh, sends, parameters)]
    return [diagnostic for diagnostic in mesh.layout.diagnostics if diagnostic not in mistaken]


def _report(diagnostics: Sequence[Diagnostic], to_stderr: bool = False) -> None:
    if diagnostics:
        print(render(diagnostics), end="\n\n", file=sys.stderr if to_stderr else sys.stdout)


def _tally(diagnostics: Sequence[Diagnostic], stalls: int = 0) -> str:
    counts = Counter({"error": stalls, "warning": 0, "note": 0})
    counts.update(diagnostic.severity for diagnostic in diagnostics)
    return ", ".join(f"{count} {kind}{'s' * (count != 1)}" for kind, count in counts.items())


def _print_run(result: Run, as_json: bool, stalled: bool = False) -> None:
    received = [
        (pe, color, words)
        for pe, colors in result.received.items()
        for color, words in colors.items()
    ]
    if as_json:
        entries = [
            {"pe": pe, "color": color, "words": words, "cycles": result.arrivals[pe][color]}
            for pe, color, words in received
        ]
        report = {"cycles": result.cycles, "hops": result.hops, "stalled": stalled}
        print(json.dumps({**report, "received": entries}, default=lambda c: {"control": c.word}))
        return
    for pe, color, words in received:
        print(f"{pe} {color}: {' '.join(map(str, words))}")
    if not stalled:
        print(f"{result.cycles} cycles; {result.hops} hops over {result.links_used} links")
