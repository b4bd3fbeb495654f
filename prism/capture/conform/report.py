"""The outcomes of a run as a table, as JUnit XML, and as captures."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from prism.capture.conform.runner import Outcome
from prism.errors import InputError
from prism.files import replacing
from prism.wire import pcap

_VERDICTS = ("passed", "failed", "skipped")


def capture_path(folder: Path, outcome: Outcome) -> Path:
    return folder / f"{outcome.case.name}.pcap"


def save_capture(folder: Path, outcome: Outcome) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the directory {folder}: {error.strerror}") from None
    records = [pcap.records([frame], time) for time, frame in outcome.frames]
    with replacing(capture_path(folder, outcome)) as scratch:
        scratch.write_bytes(b"".join([pcap.FILE_HEADER, *records]))


def table(outcomes: Sequence[Outcome], folder: Path, every_case: bool) -> Iterator[str]:
    """The cases that failed, or all of them, and then the counts of each group."""
    listed = [each for each in outcomes if every_case or each.verdict == "failed"]
    if listed:
        width = max(len(each.case.name) for each in listed)
        row = f"{{:<{width}}}  {{:<9}} {{:<8}} {{}}".format
        yield row("case", "section", "verdict", "why")
        for each in listed:
            verdict = each.verdict.upper() if each.verdict == "failed" else each.verdict
            yield row(each.case.name, each.case.section, verdict, each.detail).rstrip()
        yield ""
    groups: dict[str, Counter[str]] = {}
    for each in outcomes:
        groups.setdefault(each.case.name.partition(".")[0], Counter())[each.verdict] += 1
    groups["total"] = sum(groups.values(), Counter())
    row = "{:<10}{:>8}{:>8}{:>9}".format
    yield row("group", *_VERDICTS)
    for name, counts in groups.items():
        yield row(name, *(counts[verdict] for verdict in _VERDICTS))
    if groups["total"]["skipped"] and not every_case:
        yield "--all tells why each case was skipped."
    if groups["total"]["failed"]:
        yield f"Each failure's frames are in {folder / 'CASE.pcap'}"


def junit(outcomes: Sequence[Outcome], profile: str, folder: Path) -> bytes:
    counts = Counter(each.verdict for each in outcomes)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=f"prism conform {profile}",
        tests=str(len(outcomes)),
        failures=str(counts["failed"]),
        errors="0",
        skipped=str(counts["skipped"]),
        time=f"{sum(each.seconds for each in outcomes):.3f}",
    )
    for each in outcomes:
        group, _, name = each.case.name.partition(".")
        seconds = f"{each.seconds:.3f}"
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=name, time=seconds)
        if each.verdict == "skipped":
            ElementTree.SubElement(case, "skipped", message=each.detail)
        elif each.verdict == "failed":
            failure = ElementTree.SubElement(case, "failure", message=each.detail)
            place = str(capture_path(folder, each))
            failure.text = f"Section {each.case.section}. The frames are in {place!r}."
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document
