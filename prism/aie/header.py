"""The 32-bit header that leads every packet."""

from typing import NamedTuple

from prism.aie.errors import GraphError

# Name and width of each field, from bit 31 down. The Scapy layer is built from this table too.
FIELDS = (
    ("parity", 1),
    ("reserved_high", 3),
    ("column", 7),
    ("row", 5),
    ("reserved_middle", 1),
    ("type", 3),
    ("reserved_low", 7),
    ("id", 5),
)
MASKS = {name: (1 << width) - 1 for name, width in FIELDS}
SHIFTS = {name: sum(width for _, width in FIELDS[n + 1 :]) for n, (name, _) in enumerate(FIELDS)}
RESERVED_BITS = sum(MASKS[name] << SHIFTS[name] for name in MASKS if name.startswith("reserved"))
ID_MASK = MASKS["id"]


def has_odd_parity(word: int) -> bool:
    return word.bit_count() % 2 == 1


class Header(NamedTuple):
    """A header's fields. Row and column are the sender's tile, or -1 for the PL."""

    id: int
    type: int = 0
    row: int = -1
    column: int = -1

    @property
    def word(self) -> int:
        word = 0
        for name, value in zip(self._fields, self, strict=True):
            lowest = -1 if name in ("row", "column") else 0
            if not lowest <= value <= MASKS[name]:
                raise GraphError(f"a header's {name} is {lowest} to {MASKS[name]}, not {value}")
            word |= (int(value) & MASKS[name]) << SHIFTS[name]
        return word if has_odd_parity(word) else word | 1 << SHIFTS["parity"]

    @classmethod
    def parse(cls, word: int) -> Header:
        """The fields of a word, whatever its parity and reserved bits."""
        id_, type_, row, column = (int(word) >> SHIFTS[name] & MASKS[name] for name in cls._fields)
        return cls(
            id_,
            type_,
            -1 if row == MASKS["row"] else row,
            -1 if column == MASKS["column"] else column,
        )
