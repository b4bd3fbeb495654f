"""One rank of Open MPI under `mpirun`, timed with our own loop. Prints seconds by size."""

import json
import sys

from mpi4py import MPI

from prism.cluster.bench import Case, sample, summarize

world = MPI.COMM_WORLD
for size in map(int, sys.argv[2:]):
    case = Case(size)
    mine = sample(
        case,
        world.rank,
        world.Barrier,
        lambda x: world.Allreduce(MPI.IN_PLACE, x),
        int(sys.argv[1]),
    )
    if samples := world.gather(mine):
        print(json.dumps([size, summarize(case, samples).seconds]), flush=True)
