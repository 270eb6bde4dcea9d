"""Prometheus metrics. Every label has few values, whatever clients send."""

import os
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kernelrank.serving.protocol import SortReply
from kernelrank.serving.registry import Registry

_BUCKETS_S = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.1, 1)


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


class Metrics:
    def __init__(self, registry: Registry) -> None:
        own = CollectorRegistry()
        self._requests = Counter("kernelrank_requests", "Sort calls", ["route", "status"], registry=own)
        self._seconds = Histogram(
            "kernelrank_request_seconds", "From body to reply", ["route"], buckets=_BUCKETS_S, registry=own
        )
        self._sorts = Counter("kernelrank_sorts", "Problems sorted", ["model"], registry=own)
        self._warnings = Counter("kernelrank_warnings", "Warnings in replies", ["code"], registry=own)
        self._children: dict[tuple[object, ...], Any] = {}  # labels() takes longer than the count itself
        self._exposed = own
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            self._exposed = CollectorRegistry()
            multiprocess.MultiProcessCollector(self._exposed)  # type: ignore[no-untyped-call]
        self._exposed.register(_Models(registry))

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

    def render(self) -> bytes:
        return generate_latest(self._exposed)
