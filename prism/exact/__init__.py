"""Exact sums: the number formats, the Kulisch accumulator, rounding and lossless narrowing."""

from prism.exact.accumulator import Sum, arrival_sum
from prism.exact.arrays import exact_sum, to_fractions
from prism.exact.formats import Accumulator, Array, Format
from prism.exact.kulisch import Kulisch, Values

__all__ = [
    "Accumulator",
    "Array",
    "Format",
    "Kulisch",
    "Sum",
    "Values",
    "arrival_sum",
    "exact_sum",
    "to_fractions",
]
