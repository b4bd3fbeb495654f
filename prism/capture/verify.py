"""Checks a capture at three levels: each frame, each operation's life cycle, and the sums."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prism.capture.examination import Examination, verdict
from prism.capture.findings import UNCHECKED, Finding, Findings
from prism.capture.reader import Capture
from prism.capture.runs import Assumptions
from prism.capture.sorter import Sorter
from prism.errors import PrismError
lazy from prism.capture.wireshark import compare

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}


class Verification:
    """Iterate over `operations()`, or call `run()`. The totals are final after that."""

    def __init__(
        self, path: Path | str, kulisch_bits: int | None = None, mtu: int | None = None
    ) -> None:
        self.capture = Capture(path)
        self.findings = Findings()
        self.outcomes: Counter[str] = Counter()
        self.values_checked = 0
        self.keeps_marks = False  # whether streams remember when each frame came, for a plot
        self._assumed = Assumptions(kulisch_bits, mtu)
        self._sorter = Sorter(self.findings, mtu)

    def run(self) -> Verification:
        for _ in self.operations():
            pass
        return self

    def operations(self) -> Iterator[Examination]:
        capture, findings = self.capture, self.findings
        has_an_end = False
        for operation in self._sorter.operations(capture):
            examination = Examination(operation, self._assumed, findings)
            for reader in examination.readers.values() if self.keeps_marks else ():
                reader.watch = []
            examination.run()
            if not examination.is_query:
                self.outcomes[examination.outcome] += 1
                self.values_checked += examination.checked
                has_an_end |= examination.outcome != "unused" or examination.was_aborted
                yield examination
        if capture.damage:
            findings.add(capture.records + 1, UNCHECKED, capture.damage)
        elif not self.frames:
            message = f"none of the {capture.records:,} records is a PRISM v2.0 frame"
            findings.add(None, UNCHECKED, message if capture.records else "the capture is empty")
        elif self.outcomes and not has_an_end and self.verdict == "pass":
            findings.add(None, UNCHECKED, "the capture has no DATA, so no sum was checked")

    def compare_with_wireshark(self) -> None:
        try:
            for frame, field, ours, theirs in compare(
                self.capture.path, self._assumed.kulisch_bits
            ):
                message = f"{field} is {ours!r:.100} here, but {theirs!r:.100} in Wireshark"
                self.findings.append(Finding(frame, "WIRESHARK", message, None, None, ours, theirs))
        except PrismError as error:
            self.findings.add(None, UNCHECKED, str(error))

    @property
    def frames(self) -> int:
        return self._sorter.frames

    @property
    def verdict(self) -> str:
        return verdict(self.findings.faults, self.findings.unchecked)

    def totals(self) -> dict[str, Any]:
        """Plain data, as `prism verify --json` prints it."""
        return {
            "verdict": self.verdict,
            "records": self.capture.records,
            "frames": self.frames,
            "outcomes": dict(self.outcomes),
            "values_checked": self.values_checked,
            "notes": dict(self.capture.notes),
            "finding_counts": dict(self.findings.counts),
            "findings": [finding._asdict() for finding in self.findings.listed()],
        }
