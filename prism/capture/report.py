"""The text that `prism verify` prints."""

from collections.abc import Iterator
from typing import Any

from prism.capture.findings import Finding
from prism.capture.names import counted
from prism.capture.verify import Verification

_COLUMNS = ("frames", "bytes", "retransmissions", "progress_frames")


def operation_lines(summary: dict[str, Any]) -> Iterator[str]:
    frames = f"frames {summary['first_frame']} to {summary['last_frame']}"
    yield f"operation {summary['key']}: {summary['outcome']}, {frames}"
    if parameters := summary["parameters"]:
        yield (
            "  {collective} of {elements:,} elements, {accumulator}, partial {partial_policy}, "
            "output {output_policy}, W {kulisch_bits}, MTU {mtu}"
        ).format_map(parameters)
    if summary["tree"]:
        yield f"  tree: {summary['tree']}"
    for node, status in summary["refusals"].items():
        yield f"  {node} answered STAGE with {status}"
    yield "  bytes: " + ", ".join(f"{name} {size:,}" for name, size in summary["bytes"].items())
    if summary["links"]:
        row = "  {:<6}  {:<17}  {:<17}  {:>8}  {:>13}  {:>6}  {:>8}"
        yield row.format("class", "from", "to", "frames", "bytes", "resent", "PROGRESS")
        for link in sorted(summary["links"], key=lambda link: link["class"]):
            counts = (f"{link[name]:,}" for name in _COLUMNS)
            yield row.format(link["class"], link["from"], link["to"], *counts)
        line = f"  {counted(summary['retransmissions'], 'retransmission')}"
        if goodput := summary["goodput_bits_per_second"]:
            line += f", goodput {goodput / 1e6:,.1f} Mbit/s over {summary['seconds'] * 1e3:,.3f} ms"
        yield line


def finding_line(finding: Finding) -> str:
    place = f"frame {finding.frame}: " if finding.frame else ""
    return f"{place}{finding.rule}: {finding.message}"


def closing_lines(verification: Verification, most_findings: int | None) -> Iterator[str]:
    findings = verification.findings
    for artefact, count in verification.capture.notes.items():
        yield f"note: {artefact}: {count:,}"
    listed = findings.listed()[:most_findings]
    several = verification.outcomes.total() > 1
    for finding in listed:
        yield finding_line(finding) + (f" [{finding.key}]" if several and finding.key else "")
    if left_out := findings.counts.total() - len(listed):
        totals = ", ".join(f"{rule} {count:,}" for rule, count in findings.counts.items())
        yield f"... and {left_out:,} more; in all: {totals}"
    outcomes = ", ".join(f"{count:,} {name}" for name, count in verification.outcomes.items())
    parts = [
        *([counted(findings.faults, "fault")] if findings.faults else []),
        counted(verification.frames, "frame"),
        counted(verification.outcomes.total(), "operation")
        + (f" ({outcomes})" if outcomes else ""),
        f"{counted(verification.values_checked, 'value')} recomputed",
    ]
    yield f"{verification.verdict.upper()}: {', '.join(parts)}"
