"""Reported timings as rows with the store's columns, and those of them that training may trust."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from os import PathLike
from statistics import median
from typing import Any

import pyarrow as pa

from kernelrank.core.records.measurement import Status
from kernelrank.core.records.revision import Revision
from kernelrank.core.store.rows import conform
from kernelrank.serving.traffic.journal import Journal, device_of
from kernelrank.serving.traffic.served import matching

AGREEMENT = 1.1  # two times agree if the longer is at most this many times the shorter
FLAG = "reported"
DAYS = 30


def run_of(source: str) -> str:
    """The `run` of a source's rows, by which a model remembers that it was trained on them."""
    return f"reported-{source}"


def all_rows(journal: Journal, days: int | None, source: str | None = None) -> Iterator[dict[str, Any]]:
    """Every timing of the sources that are not withdrawn, or of `source` whether it is or not."""
    for batch in journal.read(days, source and journal.known(source)):
        shared = {"source": batch["source"], "protocol": f"{FLAG}-{batch['protocol']}"}
        shared |= {"device": str(device_of(batch)), "toolchain": batch.get("toolchain", "")}
        for shape in batch["shapes"]:
            for label, time_us in shape.get("timings", {}).items():
                row = {
                    "instance": label,
                    "digest": batch.get("digests", {}).get(label, ""),
                    "time_us": time_us,
                }
                yield {"problem": json.loads(str(shape["problem"])), **row, **shared}


def _agreeing(times: Mapping[str, float]) -> list[str]:
    """The largest set of sources whose times agree, if that is two or more and over half of them."""
    groups = [[s for s, t in times.items() if low <= t <= low * AGREEMENT] for low in sorted(times.values())]
    largest = max(groups, key=len)
    return largest if len(largest) >= 2 and 2 * len(largest) > len(times) else []


def _trusted(by_label: Mapping[str, Mapping[str, list[float]]]) -> Iterator[tuple[str, str, float]]:
    """The label, source and time of one problem's rows. A source has one vote, however often it reports.

    A problem whose fastest instance is disputed gives none: the rest would teach that a slower one wins.
    """
    kept, disputed_us = [], []
    for label, by_source in by_label.items():
        times = {source: median(own) for source, own in by_source.items()}
        if sources := _agreeing(times):
            kept += [(label, source, times[source]) for source in sources]
        elif len(times) > 1:
            disputed_us.append(max(times.values()))
    if len({label for label, *_ in kept}) > 1 and min(row[2] for row in kept) <= min(
        disputed_us, default=1e300
    ):
        yield from kept


def trusted_rows(
    store: str | PathLike[str], revision: Revision, days: int | None = DAYS
) -> list[tuple[Revision, pa.Table]]:
    """The reported timings of this revision's very kernels and device that several sources agree on.

    Each protocol and toolchain gets a revision of its own, which is in no store. The pairs are what
    `training.data.loading.from_rows` takes, after the collected ones and with `pool`.
    """
    catalog, conditions = revision.catalog, revision.conditions
    digests = {instance.label: instance.digest for instance in catalog.instances}
    found: defaultdict[tuple[str, str], defaultdict[str, defaultdict[str, defaultdict[str, list[float]]]]]
    found = defaultdict(lambda: defaultdict(lambda: defaultdict(lambda: defaultdict(list))))
    for batch in matching(Journal(store), catalog.op, conditions.device, days):
        problems = found[batch["protocol"], batch.get("toolchain", "")]
        for shape in batch["shapes"]:
            for label, time_us in shape.get("timings", {}).items():
                if label in digests and digests[label] in ("", batch.get("digests", {}).get(label)):
                    problems[str(shape["problem"])][label][batch["source"]].append(time_us)
    sources = []
    for (protocol, toolchain), problems in sorted(found.items()):
        rows = [
            {"problem": key, "instance": label, "status": str(Status.OK), "time_us": time_us, "samples": 1}
            | {"candidates": len(digests), "flags": FLAG, "run": run_of(source), "host": source}
            | {"toolchain": toolchain}
            for key in sorted(problems)
            for label, source, time_us in _trusted(problems[key])
        ]
        if rows:
            own = replace(
                conditions, compiler=toolchain, runtime="", cache="", inputs="the caller's", check=""
            )
            table = conform(pa.Table.from_pylist(rows))
            sources.append((Revision(catalog, replace(own, protocol=f"{FLAG}-{protocol}")), table))
    return sources
