"""The problems that were served, with their launches and what those cost, and the sources that said so."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from os import PathLike
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem
from kernelrank.models.targets import differences
from kernelrank.ops.parse import problem_from_key
from kernelrank.serving.traffic.journal import DAYS, Journal, device_of
from kernelrank.serving.traffic.production import regret_of

if TYPE_CHECKING:
    from kernelrank.serving.traffic.schema import Batch


class ServedProblem(NamedTuple):
    """`time_us` is one launch's, or None if no client timed it. `regrets` has the audited regret, by model id.

    Each is the median over the sources that reported one.
    """

    problem: Problem
    launches: int
    time_us: float | None
    regrets: dict[str, float]


def matching(
    journal: Journal, op: str | None, device: DeviceInfo | None, days: int | None
) -> Iterator["Batch"]:
    for batch in journal.read(days):
        if op in (None, batch["op"]) and not (device and differences(device_of(batch), device)):
            yield batch


def read_served(
    store: str | PathLike[str],
    *,
    op: str | None = None,
    device: DeviceInfo | None = None,
    days: int | None = DAYS,
) -> list[ServedProblem]:
    """The problems in a store's reports, with the most launched first. `op` and `device` keep only their own."""
    launches: Counter[str] = Counter()
    times: defaultdict[str, dict[str, float]] = defaultdict(dict)
    audits: defaultdict[str, defaultdict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for batch in matching(Journal(store), op, device, days):
        for shape in batch["shapes"]:
            launches[key := str(shape["problem"])] += shape["launches"]
            if "time_us" in shape:
                times[key][batch["source"]] = shape["time_us"]
                if "best" in shape:
                    audits[key][shape.get("model", "")][batch["source"]] = regret_of(shape)
    return [
        ServedProblem(
            problem_from_key(key),
            count,
            median(times[key].values()) if key in times else None,
            {model: median(own.values()) for model, own in audits.get(key, {}).items()},
        )
        for key, count in sorted(launches.items(), key=lambda item: (-item[1], item[0]))
        if count
    ]


class Source(NamedTuple):
    """`rows` counts its timings. `withdrawn` is the reason, which may be empty, or None if it is not withdrawn."""

    source: str
    protocols: list[str]
    last_day: str
    launches: int
    rows: int
    withdrawn: str | None


def sources(journal: Journal, days: int | None = DAYS) -> list[Source]:
    found = []
    for source in journal.sources():
        protocols, launches, rows = set(), 0, 0
        for batch in journal.read(days, source):
            protocols.add(batch["protocol"])
            launches += sum(shape["launches"] for shape in batch["shapes"])
            rows += sum(len(shape.get("timings", ())) for shape in batch["shapes"])
        last_day = max((path.stem for path in journal.files(source, None)), default="")
        found.append(Source(source, sorted(protocols), last_day, launches, rows, journal.withdrawal(source)))
    return found
