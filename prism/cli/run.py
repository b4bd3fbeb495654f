from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from prism.errors import InputError
lazy from prism.cli import _reduce
lazy from prism.cluster.calls import Options
lazy from prism.cluster.spec import ClusterSpec
lazy from prism.exact.formats import result_format
lazy from prism.links.faults import NO_FAULTS, Faults, Partition

app = typer.Typer()


@app.command()
def run(
    inputs: Annotated[
        list[Path] | None, Argument(help="One .npy or .safetensors file for each rank.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Where to write the sum.")] = None,
    tree: Annotated[
        str | None, Option(help="Such as 8, 2x4 or 2x2x2.  [default: one switch]")
    ] = None,
    cluster: Annotated[
        Path | None, Option(metavar="FILE", help="A cluster file. Other options override it.")
    ] = None,
    link: Annotated[
        str | None, Option(help="shm, udp, ethernet or sim.  [default: shm on Linux, else udp]")
    ] = None,
    backend: Annotated[
        str | None, Option(help="What adds the numbers: numpy (the default), fabric or aie.")
    ] = None,
    profile: Annotated[
        str | None,
        Option(help="software (the default), fpga, u280, or a build such as fpga,MAX_CHILDREN=4."),
    ] = None,
    mtu: Annotated[int | None, Option(help="576, 1500 or 9000.  [default: the largest]")] = None,
    dtype: Annotated[
        str | None,
        Option(help="Of the result: int8, float16, bfloat16, float32, kulisch or auto."),
    ] = None,
    cast: Annotated[
        str | None, Option(metavar="TYPE", help="Round the inputs to this type first.")
    ] = None,
    accumulator: Annotated[
        str | None, Option(help="kulisch_fixed, the default, or the inexact fp32_arrival.")
    ] = None,
    partial: Annotated[
        str | None, Option(help="How sums travel between switches: kulisch, auto or fp32.")
    ] = None,
    kulisch_bits: Annotated[
        int | None, Option(help="The width W.  [default: the least that is exact]")
    ] = None,
    root: Annotated[int | None, Option(metavar="RANK", help="REDUCE to this rank.")] = None,
    pcap: Annotated[Path | None, Option(help="Record every frame in this file.")] = None,
    timeout: Annotated[
        float | None, Option(help="Seconds for each tensor.  [default: 60 without progress]")
    ] = None,
    loss: Annotated[float, Option(help="The share of frames lost on each link, 0 to 1.")] = 0.0,
    burst: Annotated[float, Option(help="The mean number of frames lost in a row.")] = 1.0,
    duplicate: Annotated[float, Option(help="The share of frames that come twice.")] = 0.0,
    reorder: Annotated[float, Option(help="The share of frames that come late.")] = 0.0,
    truncate: Annotated[float, Option(help="The share of frames that are cut short.")] = 0.0,
    delay: Annotated[float, Option(help="Seconds added to every frame.")] = 0.0,
    partition: Annotated[
        list[str] | None,
        Option(metavar="MEMBER[:FROM[-TO]]", help="Cut off a member, as in rank3 or leaf1:0-0.5."),
    ] = None,
    seed: Annotated[
        int | None, Option(help="For faults, the sim link and the demonstration.  [default: 0]")
    ] = None,
) -> None:
    """Sum one file from each rank exactly, through real switches.

    With no input, show that exact sums are the same in any tree and float32 sums are not.
    """
    partitions = tuple(map(Partition.parse, partition or ()))
    faults = Faults(loss, burst, duplicate, reorder, truncate, delay, partitions)

    def make_spec(shape: str) -> ClusterSpec:
        spec = ClusterSpec.of(cluster) if cluster else ClusterSpec.uniform(shape)
        given = None if faults == NO_FAULTS else faults
        return spec.changed(link, backend, profile, given, mtu, seed=seed)

    if cluster and tree:
        raise InputError("give --tree or --cluster, not both")
    if not inputs:
        needing_input: dict[str, object] = {"output": output, "pcap": pcap, "tree": tree}
        needing_input |= {"dtype": dtype, "root": root, "cast": cast, "timeout": timeout}
        needing_input |= {"cluster": cluster, "backend": backend, "profile": profile}
        needing_input |= {"partial": partial, "kulisch-bits": kulisch_bits}
        needing_input |= {"accumulator": accumulator}
        for name, value in needing_input.items():
            if value is not None:
                raise InputError(f"--{name} needs input files, one for each rank")
        _reduce.demonstrate(make_spec, seed or 0)
        return
    policy = accumulator or "kulisch_fixed"
    options = Options(accumulator=policy, partial=partial, kulisch_bits=kulisch_bits)
    job = _reduce.Job(output, pcap, result_format(dtype) if dtype else None, root, timeout, options)
    spec = make_spec(tree or str(len(inputs)))
    _reduce.reduce_files(spec, inputs, result_format(cast) if cast else None, job)
