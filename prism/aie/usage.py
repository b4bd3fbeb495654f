"""A table of how full a graph's buffers and streams became."""

from prism.aie.emulator import Emulator


def usage_table(emulator: Emulator) -> str:
    """Each buffer's and stream's capacity, high-water mark and stalls, as text."""
    rows = [("channel", "capacity", "high water", "now", "writer stalls", "reader stalls")]
    for use in emulator.usage():
        figures = (use.high_water, use.level, use.full_stalls, use.empty_stalls)
        high, now, full, empty = map(str, figures)
        rows.append((use.name, f"{use.capacity} {use.unit}", high, now, full, empty))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)])
        for name, *cells in rows
    )
