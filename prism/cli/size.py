"""`prism size`: widths, storage, frame geometry and throughput for a build."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer
from typer import Option

lazy from prism.protocol import sizing

app = typer.Typer()


@app.command()
def size(
    profile: Annotated[
        str, Option(help="software, fpga, u280, or as in fpga,KULISCH_W=282.")
    ] = "software",
    tree: Annotated[str | None, Option(help="Also size the links of 8, 2x4, 2x2x2...")] = None,
    terms: Annotated[
        int | None, Option(help="T. [default: the tree's ranks, the build's bound, or 2]")
    ] = None,
    contributors: Annotated[
        int | None, Option(help="C, the children of one switch. [default: the root's, or T]")
    ] = None,
    elements: Annotated[int, Option(help="L, the length of the vector.")] = 4096,
    input_format: Annotated[
        str, Option(help="The ranks' format: int8, fp16, bf16 or fp32.")
    ] = "fp32",
    output_format: Annotated[
        str | None, Option(help="The result's format, or kulisch. [default: the input's]")
    ] = None,
    partial: Annotated[str, Option(help="The format between switches.")] = "kulisch",
    root: Annotated[int | None, Option(metavar="RANK", help="REDUCE to this rank alone.")] = None,
    mtu: Annotated[int, Option(help="The MTU of the tree's links.")] = 1500,
    kulisch_bits: Annotated[int | None, Option(help="W. [default: the least for T]")] = None,
    banks: Annotated[
        int | None, Option(help="Accumulator banks. [default: the build's, or 8]")
    ] = None,
    range_contexts: Annotated[int, Option(help="Ranges that a bank holds at once.")] = 1,
    lanes: Annotated[int, Option(help="Lanes a bank.")] = 16,
    data_bits: Annotated[int, Option(help="D, the width of a port.")] = 512,
    mhz: Annotated[float, Option(help="f, the clock.")] = 250,
    interval: Annotated[int, Option(help="II, the cycles from one beat to the next.")] = 1,
    elements_per_cycle: Annotated[
        int | None, Option(help="A. [default: all that a beat holds]")
    ] = None,
    goal: Annotated[float, Option(help="The payload rate wanted, in Gbit/s.")] = 100,
    line_rate: Annotated[float, Option(help="The Ethernet rate, in Gbit/s.")] = 100,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every link.")] = False,
) -> None:
    """Work out widths, storage, port rates, frame geometry and the bytes on each link."""
    design = sizing.Design(
        profile=profile,
        tree=tree,
        terms=terms,
        contributors=contributors,
        elements=elements,
        input=input_format,
        output=output_format,
        partial=partial,
        root=root,
        mtu=mtu,
        kulisch_bits=kulisch_bits,
        banks=banks,
        range_contexts=range_contexts,
        lanes=lanes,
        port=sizing.Port(data_bits, mhz, interval),
        elements_per_cycle=elements_per_cycle,
        goal=goal,
        line_rate=line_rate,
    )
    figures = sizing.size(design)
    print(json.dumps(figures, indent=2) if as_json else "\n\n".join(_sections(figures)))


def _table(title: str, heads: str, rows: Iterable[Sequence[Any]]) -> str:
    cells = [heads.split("|")]
    cells += [[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
        for row in cells
    ]
    return "\n  ".join([title, *lines])


def _sections(figures: dict[str, Any]) -> Iterator[str]:
    port, state = figures["port"], figures["state"]
    yield _table(
        f"Accumulator width in bits, for {figures['terms']:,} terms",
        "Format|Base|With its own unit|As v2.0 demands",
        ((format, *row.values()) for format, row in figures["widths"].items()),
    )
    yield (
        "State\n  {banks:,} banks x {range_contexts:,} range contexts x {lanes:,} lanes "
        "x {width:,} bits = {bits:,} bits ({0:,.1f} KiB)"
    ).format(state["bits"] / 8192, **state)
    yield _table(
        "Port of {data_bits:,} bits at {megahertz:g} MHz, II = {interval}".format(**port),
        f"Format|Most A|Slices|A|Payload Gbit/s|Least A for {port['goal_gbps']:g} Gbit/s",
        (
            (
                format,
                row["most_elements"],
                row["slices"],
                row["elements"],
                f"{row['payload_gbps']:,.2f}",
                f"{row['least_elements']:,}{'' if row['can_reach_goal'] else ' (out of reach)'}",
            )
            for format, row in port["formats"].items()
        ),
    )
    yield (
        "Work for {contributors:,} contributors of {elements:,} elements\n"
        "  {kulisch_deposits:,} Kulisch deposits, against {binary_additions:,} binary additions"
    ).format(**figures["work"])
    yield (
        "End to end, {input} in and {output} out\n"
        "  At most {rate:g} elements a cycle: {input_rate:g} in, {output_rate:g} out. "
        "Bottleneck: {bottleneck}\n"
        "  To keep up, the output needs {output_bits_needed:,g} bits a cycle"
    ).format(**figures["end_to_end"])
    yield _table(
        "Full frames on {line_rate_gbps:g} Gbit/s Ethernet, W = {kulisch_bits}".format(**figures),
        "Format|MTU|Values|Frame bytes|Efficiency|Goodput Gbit/s",
        (
            (
                row["format"],
                str(row["mtu"]),
                row["values"],
                row["frame_bytes"],
                f"{row['efficiency']:.1%}",
                f"{row['goodput_gbps']:,.2f}",
            )
            for row in figures["frames"]
        ),
    )
    if figures["links"]:
        yield _links_table(figures["links"])


def _links_table(links: list[dict[str, Any]]) -> str:
    alike = defaultdict(list)
    for link in sorted(links, key=lambda link: link["level"]):
        traffic = (*link["up"].values(), *link["down"].values())
        alike[link["level"], traffic].append(f"{link['child']} - {link['parent']}")
    return _table(
        "Traffic on each link",
        "Links like|Number|DATA frames|DATA bytes|RESULT frames|RESULT bytes",
        ((names[0], len(names), *traffic) for (_, traffic), names in alike.items()),
    )
