"""The array of the XCVC1902, as on the VCK190 board."""

from typing import NamedTuple

COLUMNS = 50
ROWS = 8

MEMORY_BYTES = 32 * 1024
BANK_BYTES = 8 * 1024
ALLOCATION_ALIGNMENT = 32
VECTOR_ALIGNMENT = 16
LOCKS = 16
DMA_CHANNELS = 2  # Each way.
CORE_STREAMS = 2  # Each way.

SWITCH_WORDS = 8
PL_FIFO_WORDS = 12
PL_COLUMNS = range(6, 45)
PL_STREAMS = {"input": 8, "output": 6}
COLUMN_STREAMS = {"input": 6, "output": 4}
INTERFACE_ROW = -1
ARRAY_MHZ = 1000
MAX_BRANCHES = 32


class Tile(NamedTuple):
    column: int
    row: int

    def __str__(self) -> str:
        return f"({self.column}, {self.row})"

    @property
    def exists(self) -> bool:
        return 0 <= self.column < COLUMNS and 0 <= self.row < ROWS

    def reach(self) -> list[Tile]:
        """The tiles whose memory this core addresses, its own first."""
        column, row = self
        side = column + 1 if row % 2 else column - 1
        tiles = [self, Tile(column, row + 1), Tile(column, row - 1), Tile(side, row)]
        return [tile for tile in tiles if tile.exists]

    def distance(self, other: Tile) -> int:
        return abs(self.column - other.column) + abs(self.row - other.row)
