"""A cluster's counters in Prometheus's text format."""

from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from prism.cluster.manager_service import ManagerService
from prism.cluster.observer import Survey, seated_ranks, switch_state

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_LINK_METRICS = {
    "frames": ("prism_link_frames_total", "Frames sent on a link."),
    "bytes": ("prism_link_bytes_total", "Bytes of the frames sent on a link."),
    "lost": ("prism_link_lost_frames_total", "Frames dropped on a link on purpose."),
    "resent": ("prism_link_resent_frames_total", "Frames sent again, whatever the cause."),
}


def _family(name: str, text: str, labels: str, rows: Iterable[tuple[Any, ...]]) -> Metric:
    """Each row is the labels' values and then the number."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(name, text, labels=labels.split())
    for *values, number in rows:
        family.add_metric(values, number)
    return family


class _Snapshot(Collector):
    def __init__(self, service: ManagerService, survey: Survey) -> None:
        self._service, self._survey = service, survey

    def collect(self) -> Iterator[Metric]:
        service, survey = self._service, self._survey
        counts, switches = service.manager.counts, service.spec.switches
        reports = {name: report for name, report in survey.switches.items() if report}
        for name, text, number in (
            ("operations_completed_total", "Calls that every rank finished.", counts["completed"]),
            ("operations_failed_total", "Calls that failed or timed out.", counts["failed"]),
            ("members_lost_total", "Ranks and switches that vanished.", service.members_lost),
            ("ranks_connected", "Seats taken, in all groups.", len(seated_ranks(service))),
        ):
            yield _family(f"prism_{name}", text, "", [(number,)])
        ready = [(name, switch_state(service, name) == "ready") for name in switches]
        yield _family("prism_switch_ready", "Whether a switch answers.", "switch", ready)
        contexts = [(name, report["contexts"]) for name, report in reports.items()]
        yield _family("prism_switch_contexts", "Contexts installed.", "switch", contexts)
        links = survey.links()
        for field, (name, text) in _LINK_METRICS.items():
            rows = [(link["from"], link["to"], link[field]) for link in links]
            yield _family(name, text, "source destination", rows)
        drops = [(name, *item) for name, each in survey.drops().items() for item in each.items()]
        yield _family("prism_dropped_frames_total", "Frames discarded.", "member reason", drops)
        for part, name, text, label in (
            ("counts", "switch_events", "Elements summed, contexts released, and so on.", "event"),
            ("faults", "injected_faults", "Frames disturbed on purpose.", "fault"),
        ):
            events = [(n, *item) for n, report in reports.items() for item in report[part].items()]
            yield _family(f"prism_{name}_total", text, f"switch {label}", events)
        work = [
            (name, switches[name].backend, *item)
            for name, report in reports.items()
            for item in report["backend"].items()
        ]
        text = "What a back end counts, such as cycles or packets."
        yield _family("prism_backend_events_total", text, "switch backend event", work)


def exposition(service: ManagerService, survey: Survey) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(service, survey))
    return generate_latest(registry)
