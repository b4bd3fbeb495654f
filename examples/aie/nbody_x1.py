"""The x1 N-body graph alone, for the simulator files of AMD's tutorial."""

from prism.aie.nbody import DESIGNS, build_graph

graph = build_graph(DESIGNS["x1"])
