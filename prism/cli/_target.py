"""Options of the commands that talk to a switch. See `prism.capture.target`."""

from typing import Annotated

from typer import Option

TargetAddress = Annotated[
    str | None,
    Option(
        "--target",
        metavar="ADDRESS",
        help="The switch: HOST:PORT on udp, its name on shm, the interface that leads to it on "
        "ethernet.  [default: start one]",
    ),
]
LinkName = Annotated[
    str | None, Option(help="sim, udp, shm or ethernet.  [default: udp with --target, else sim]")
]
ProfileName = Annotated[
    str, Option(help="software, fpga, u280, or a build such as fpga,MAX_CHILDREN=4.")
]
BackendName = Annotated[str, Option(help="For a switch that is started: numpy, fabric or aie.")]
