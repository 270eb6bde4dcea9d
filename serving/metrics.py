"""Prometheus metrics. Every label has few values, whatever clients send."""

import logging
import os
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kernelrank.core.errors import KernelrankError
from kernelrank.core.files import canonical_json
from kernelrank.serving.protocol import SortReply
from kernelrank.serving.registry import Registry
from kernelrank.serving.traffic.journal import Journal
from kernelrank.serving.traffic.production import Monitor

_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.1, 1)
_PRODUCTION_DAYS = 1  # before today
_PRODUCTION_MODELS = 32
_PRODUCTION = {
    "launches": "Reported launches, today and yesterday",
    "out_of_range_ratio": "The share of those launches outside the model's training range",
    "audited_shapes": "Shapes on which more candidates were timed",
    "regret": "The estimated mean regret of a launch",
    "regret_low": "The lower end of its 95% interval",
    "regret_high": "The upper end of its 95% interval",
}

log = logging.getLogger(__name__)


class _Models(Collector):
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["model", "op", "device", "revision", "scorer"]
        info = GaugeMetricFamily("kernelrank_model_info", "The models being served", labels=labels)
        for m in self._registry.models:
            info.add_metric([m.id, m.catalog.op, m.devices[0].name, m.revisions[0], m.scorer], 1)
        yield info
        text = "Model and policy files whose newest version could not be loaded"
        yield GaugeMetricFamily("kernelrank_unloadable_files", text, len(self._registry.errors))
        text = "Since MLflow's registry last confirmed the model"
        age = GaugeMetricFamily("kernelrank_alias_age_seconds", text, labels=["alias"])
        for alias in self._registry.aliases.values():
            age.add_metric([alias.name], alias.age_s)
        yield age


class _Production(Collector):
    """Read from the store, so that every worker gives the same figures, and a restart loses none."""

    def __init__(self, journal: Journal) -> None:
        self._monitor = Monitor(journal, _PRODUCTION_DAYS)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["op", "device", "model"]
        gauges = [
            GaugeMetricFamily(f"kernelrank_production_{x}", _PRODUCTION[x], labels=labels)
            for x in _PRODUCTION
        ]
        lost = GaugeMetricFamily(
            "kernelrank_production_lost_seconds",
            "Device time lost against the fastest candidate, on the audited shapes that lose most",
            labels=[*labels, "problem"],
        )
        unreadable = False
        try:
            figures = self._monitor.figures()[:_PRODUCTION_MODELS]
        except (KernelrankError, OSError) as error:
            log.warning("/metrics lacks the production figures: %s", error)
            figures, unreadable = [], True
        for one in figures:
            names = [one.op, one.device, one.model]
            values = one.launches, one.out_of_range, one.audited_shapes, one.regret, *(one.interval or ())
            for gauge, value in zip(gauges, values, strict=False):
                if value is not None:
                    gauge.add_metric(names, value)
            for loss in one.worst:
                lost.add_metric([*names, canonical_json(loss.problem)], loss.lost_us / 1e6)
        yield from (*gauges, lost)
        yield GaugeMetricFamily(
            "kernelrank_unreadable_reports", "1 if the stored reports cannot be read", unreadable
        )


class Metrics:
    def __init__(self, registry: Registry, journal: Journal | None) -> None:
        own = CollectorRegistry()
        self._requests = Counter("kernelrank_requests", "Calls", ["route", "status"], registry=own)
        self._seconds = Histogram(
            "kernelrank_request_seconds", "From body to reply", ["route"], buckets=_BUCKETS_S, registry=own
        )
        self._sorts = Counter("kernelrank_sorts", "Problems sorted", ["model"], registry=own)
        self._warnings = Counter("kernelrank_warnings", "Warnings in replies", ["code"], registry=own)
        self._unranked = Counter("kernelrank_no_model", "Sorts of an operation with no model", registry=own)
        self._children: dict[tuple[object, ...], Any] = {}  # labels() takes longer than the count itself
        self._exposed = own
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            self._exposed = CollectorRegistry()
            multiprocess.MultiProcessCollector(self._exposed)  # type: ignore[no-untyped-call]
        self._exposed.register(_Models(registry))
        if journal is not None:
            self._exposed.register(_Production(journal))

    def _child(self, metric: Counter | Histogram, *labels: object) -> Any:
        key = (id(metric), *labels)
        if key not in self._children:
            self._children[key] = metric.labels(*labels)
        return self._children[key]

    def request(self, route: str, status: int, seconds: float) -> None:
        self._child(self._requests, route, status).inc()
        self._child(self._seconds, route).observe(seconds)

    def sorted(self, reply: SortReply) -> None:
        self._child(self._sorts, reply["model"]).inc()
        for warning in reply["warnings"]:
            self._child(self._warnings, warning["code"]).inc()

    def unranked(self) -> None:
        self._unranked.inc()

    def render(self) -> bytes:
        """One thread may call it at a time."""
        return generate_latest(self._exposed)
