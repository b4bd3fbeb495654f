"""Plays a range of seeds, or one seed with a capture."""

import argparse
import sys
import traceback

from tests.simulation.checker import check_seed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("first", type=int)
parser.add_argument("end", type=int, nargs="?")
parser.add_argument("--pcap", type=argparse.FileType("wb"))
arguments = parser.parse_args()
if arguments.pcap and arguments.end:
    parser.error("--pcap records one seed")
seeds, failures = range(arguments.first, arguments.end or arguments.first + 1), 0
for seed in seeds:
    try:
        check_seed(seed, arguments.pcap)
    except Exception as error:
        failures += 1
        print(f"seed {seed}: {error!r}" if arguments.end else traceback.format_exc(), flush=True)
print(f"{len(seeds) - failures} seeds held, {failures} did not")
sys.exit(bool(failures))
