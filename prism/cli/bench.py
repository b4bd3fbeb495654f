import json
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from prism.errors import InputError, PrismError
lazy from prism.cluster.bench import Case, measure
lazy from prism.cluster.local import Cluster
lazy from prism.cluster.spec import DEFAULT_LINK, ClusterSpec
lazy from prism.exact.formats import DTYPES, result_format, type_name
lazy from prism.plots import figure_for

app = typer.Typer()

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_LARGEST_SIZE = 1 << 30
_ROW = "{:<7}{:<6}{:<10}{:>14}{:>14}{:>12}  {}".format


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+\.?[0-9]*)\s*([kmg]?)(?:i?b)?", text.lower())
    size = int(float(match[1]) * _UNITS[match[2]]) if match else 0
    if not 0 < size <= _LARGEST_SIZE:
        raise InputError(f"{text!r} is not a size from 1 byte to 1 GiB, such as 256K or 25MiB")
    return size


def _listed(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


@app.command()
def bench(
    sizes: Annotated[str, Option(help="Bytes at each rank; K is 1,024.")] = "1K,16K,256K,4M,25M",
    dtype: Annotated[str, Option(help="Such as float32,bfloat16.")] = "float32",
    tree: Annotated[str, Option(help="Such as 4,8,2x4.")] = "4",
    link: Annotated[str | None, Option(help="Such as shm,udp.  [default: the fastest]")] = None,
    rounds: Annotated[int, Option(min=1, help="Timed rounds; the median is shown.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print the rows as JSON.")] = False,
    plot: Annotated[Path | None, Option(help="Draw bandwidth by size (.png or .svg).")] = None,
) -> None:
    """Time allreduce from rank processes, and check each result.

    Sizes, types, trees and links are lists with commas; every combination is run.
    """
    formats = list(map(result_format, _listed(dtype)))
    links = _listed(link or DEFAULT_LINK)
    if not DTYPES.keys() >= set(formats) or not {"shm", "udp"} >= set(links):
        raise InputError("bench runs int8, float16, bfloat16 and float32, on shm and udp")
    cases = [Case(_size(size), format) for format in formats for size in _listed(sizes)]
    specs = [(shape, ClusterSpec.uniform(shape, each)) for shape in _listed(tree) for each in links]
    rows: list[dict[str, Any]] = []
    with figure_for(plot) if plot else nullcontext() as figure:
        if not as_json:
            print(_ROW("tree", "link", "type", "bytes", "time (us)", "algbw GB/s", "result"))
        for shape, spec in specs:
            with Cluster(spec) as cluster:
                for row in measure(cluster, cases, rounds):
                    names = {"tree": shape, "link": spec.link, "type": type_name(row.case.format)}
                    figures = {"bytes": row.case.size, "seconds": row.seconds}
                    rows.append(
                        {
                            **names,
                            **figures,
                            "bytes_per_second": row.bandwidth,
                            "exact": row.is_exact,
                        }
                    )
                    if not as_json:
                        shown = f"{row.case.size:,}", f"{row.seconds * 1e6:,.0f}"
                        verdict = "exact" if row.is_exact else "WRONG"
                        line = _ROW(*names.values(), *shown, f"{row.bandwidth / 1e9:.3f}", verdict)
                        print(line, flush=True)
        if figure:
            _draw(figure.subplots(), rows)
    if as_json:
        print(json.dumps(rows, indent=2))
    if not all(row["exact"] for row in rows):
        raise PrismError("some results are not the exact sum")


def _draw(axes: Any, rows: list[dict[str, Any]]) -> None:
    lines: dict[str, list[tuple[int, float]]] = {}
    for row in rows:
        label = f"tree {row['tree']}, {row['link']}, {row['type']}"
        lines.setdefault(label, []).append((row["bytes"], row["bytes_per_second"] / 1e9))
    for label, points in lines.items():
        axes.loglog(*zip(*sorted(points), strict=True), marker="o", label=label)
    axes.set(
        xlabel="bytes at each rank", ylabel="algorithm bandwidth (GB/s)", title="Exact allreduce"
    )
    axes.grid(alpha=0.3)
    axes.legend()
