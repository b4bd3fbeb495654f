"""An emulator of AMD AI Engine graphs, with finite buffers and packet switching."""

from prism.aie.emulator import Emulator
from prism.aie.errors import DeadlockError, GraphError, GraphWarning, KernelError, PacketError
from prism.aie.graph import Graph
from prism.aie.header import Header
from prism.aie.ids import read_packet_ids, write_packet_ids
from prism.aie.picture import picture
from prism.aie.pl import mm2s_mp, packet_receiver, packet_sender, s2mm_mp
from prism.aie.plio_reader import read_plio
from prism.aie.plio_writer import write_plio
from prism.aie.ports import input_buffer, input_stream, output_buffer, output_stream, parameter
from prism.aie.samples import Traffic
from prism.aie.usage import usage_table

__all__ = [
    "DeadlockError",
    "Emulator",
    "Graph",
    "GraphError",
    "GraphWarning",
    "Header",
    "KernelError",
    "PacketError",
    "Traffic",
    "input_buffer",
    "input_stream",
    "mm2s_mp",
    "output_buffer",
    "output_stream",
    "packet_receiver",
    "packet_sender",
    "parameter",
    "picture",
    "read_packet_ids",
    "read_plio",
    "s2mm_mp",
    "usage_table",
    "write_packet_ids",
    "write_plio",
]
