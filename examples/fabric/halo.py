"""A 3 by 3 box sum on the mesh: each core holds one cell and gets eight more by halo.paint."""

from pathlib import Path

import numpy as np

from prism import fabric


def box_sum(cells):
    """Each cell plus its eight neighbors, where the edge cells repeat outward; and the run."""

    def stencil(pe, row_out, row_in, column_out, column_in):
        x, y = pe
        own = int(cells[y - 1, x - 1])
        yield fabric.Send(row_out, [own, fabric.ADVANCE])
        left, right = yield fabric.Receive(row_in, 2)
        row = [left, own, right]
        yield fabric.Send(column_out, [*row, fabric.ADVANCE])
        below_and_above = yield fabric.Receive(column_in, 6)
        return sum(row + below_and_above)

    height, width = cells.shape
    layout = fabric.load(Path(__file__).with_name("halo.paint"), {"NX": width, "NY": height})
    mesh = fabric.Mesh(layout)
    mesh.load("stencil", stencil)
    run = mesh.run()
    sums = [[run.results[x + 1, y + 1] for x in range(width)] for y in range(height)]
    return np.array(sums), run


if __name__ == "__main__":
    sums, run = box_sum(np.arange(16).reshape(4, 4))
    print(sums)
    print(run.cycles, "cycles")
