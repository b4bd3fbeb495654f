"""Rebuilds the sample captures, byte for byte: `python pcaps/rebuild.py [FOLDER]`."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

import prism
from prism.capture.craft import craft_file, write_pcap
from prism.exact.formats import DTYPES, Format
from prism.exact.rounding import nearest
from prism.files import replacing
from prism.links.faults import Faults

HERE = Path(__file__).resolve().parent
SPECS = HERE.parent / "examples" / "craft"
CRAFTED = ("abort", "bad_frames", "wrong_sum")
LOSSY = Faults(loss=0.1, duplicate=0.05, reorder=0.05)

# For each sample: the ranks' formats, the elements, the cluster's settings and the call's.
SIMULATED: dict[str, tuple[list[Format], int, dict[str, Any], dict[str, Any]]] = {
    "int8": ([Format.INT8] * 2, 2000, {}, {}),
    "fp16": ([Format.FP16] * 2, 1000, {}, {}),
    "bf16": ([Format.BF16] * 2, 1000, {}, {}),
    "fp32": ([Format.FP32] * 4, 500, {}, {}),
    "kulisch": ([Format.FP32] * 2, 60, {}, {"dtype": "kulisch"}),
    "auto": ([Format.BF16, Format.FP32], 200, {}, {"dtype": "auto", "root": 0}),
    "tree": ([Format.FP32] * 4, 100, {"tree": "2x2"}, {}),
    "arrival": ([Format.FP32] * 4, 200, {}, {"accumulator": "fp32_arrival"}),
    "loss": ([Format.FP32] * 2, 1500, {"mtu": 576, "faults": LOSSY, "window_frames": 4}, {}),
    "u280": ([Format.FP32] * 2, 800, {"profile": "u280"}, {"root": 1}),
    "fabric": ([Format.FP32] * 4, 64, {"backend": "fabric"}, {}),
    "aie": ([Format.BF16] * 4, 64, {"backend": "aie"}, {}),
}


def vector(format: Format, elements: int, rank: int) -> np.ndarray:
    generator = np.random.RandomState(rank)  # NumPy keeps this one the same in every release
    if format == Format.INT8:
        return generator.randint(-60, 61, elements, np.int8)
    return nearest(generator.standard_normal(elements), DTYPES[format])


def rebuild(folder: Path) -> None:
    for name, (formats, elements, settings, call) in SIMULATED.items():
        settings = {"tree": len(formats), "mtu": 1500, "seed": 1, **settings}
        with prism.Cluster(link="sim", pcap=folder / f"{name}.pcap", **settings) as cluster:
            inputs = [vector(format, elements, rank) for rank, format in enumerate(formats)]
            cluster.allreduce(inputs, **call)
    for name in CRAFTED:
        with replacing(folder / f"{name}.pcap") as scratch, scratch.open("wb") as file:
            write_pcap(craft_file(SPECS / f"{name}.yaml"), file)


if __name__ == "__main__":
    rebuild(Path(sys.argv[1]) if len(sys.argv) > 1 else HERE)
