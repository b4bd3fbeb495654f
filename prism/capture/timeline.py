"""Draws when each frame of a capture crossed each link."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from prism.capture.examination import Examination
from prism.capture.verify import Verification
from prism.errors import printable
from prism.exact.formats import Array
from prism.wire.codes import Opcode

_MOST_ROWS = 48
_MOST_POINTS = 2000  # of one kind in one row; more than a picture has columns
_CONTROL_ROW = "CONTROL"
# For each kind: colour, marker, size, and height within the row.
_STYLES = {
    "CONTROL": ("#555555", "|", 90, 0.0),
    "DATA": ("#0072b2", "|", 90, 0.0),
    "RESULT": ("#009e73", "|", 90, 0.0),
    "PROGRESS": ("#999999", ".", 8, 0.33),
    "retransmission": ("#e69f00", "v", 30, -0.25),
    "fault": ("#d50000", "x", 70, 0.0),
}


class Timeline:
    def __init__(self) -> None:
        self._rows: dict[str, int] = {_CONTROL_ROW: 0}
        self._times: defaultdict[tuple[str, str], list[Array]] = defaultdict(list)
        self._faulty: list[int] = []

    def add(self, examination: Examination) -> None:
        self._faulty = examination.faulty_frames()
        controls = [each.mark[:2] for each in examination.operation.controls.values()]
        self._add(_CONTROL_ROW, "CONTROL", np.array(controls, np.int64).reshape(-1, 2))
        for route, reader in examination.readers.items():
            row = " → ".join(examination.topology.link_name(route))
            if row not in self._rows and len(self._rows) >= _MOST_ROWS:
                row = "other links"
            self._rows.setdefault(row, route.opcode)
            for marks, repeated in reader.watch or ():
                self._add(row, "retransmission" if repeated else Opcode(route.opcode).name, marks)
            for answers in examination.answers.get(route, ()):
                for rows in answers.table.chunks():
                    self._add(row, "PROGRESS", rows[:, :2])

    def _add(self, row: str, kind: str, marks: Array) -> None:
        if not len(marks):
            return
        if self._faulty and (faulty := np.isin(marks[:, 0], self._faulty)).any():
            self._times[row, "fault"].append(marks[faulty, 1])
        parts = self._times[row, kind]
        parts.append(marks[:, 1].copy())
        if len(parts) > _MOST_POINTS:
            parts[:] = [_thinned(parts)]

    def draw(self, figure: Any, verification: Verification) -> None:
        rows = sorted(self._rows, key=self._rows.__getitem__)
        figure.set_size_inches(11, 1.6 + 0.32 * len(rows))
        axes = figure.subplots()
        for kind, (colour, marker, size, height) in _STYLES.items():
            label: str | None = kind
            for place, row in enumerate(rows):
                if parts := self._times.get((row, kind)):
                    times = (_thinned(parts) - verification.capture.start_time) / 1e6
                    heights = np.full(len(times), place + height)
                    axes.scatter(times, heights, s=size, c=colour, marker=marker, label=label)
                    label = None
        axes.set_yticks(range(len(rows)), rows, fontfamily="monospace", fontsize=8)
        axes.set_ylim(len(rows) - 0.3, -0.7)
        axes.set_xlabel("milliseconds from the first record")
        title = f"{Path(verification.capture.name).name}: {verification.verdict}"
        axes.set_title(printable(title), loc="left", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        if self._times:
            figure.legend(loc="outside lower center", ncols=len(_STYLES), frameon=False)


def _thinned(parts: list[Array]) -> Array:
    """The times, with no two in one column of the picture."""
    times = np.concatenate(parts)
    column = max(1, int(np.ptp(times)) // _MOST_POINTS)
    return times[np.unique(times // column, return_index=True)[1]]
