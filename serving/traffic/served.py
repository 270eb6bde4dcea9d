"""The problems that were served, with their launches and what those cost."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from os import PathLike
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem
from kernelrank.formats.shapes import read_shapes
from kernelrank.models.targets import differences
from kernelrank.ops.parse import has_parser, problem_from_key
from kernelrank.serving.traffic.journal import DAYS, Journal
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


def device_of(batch: "Batch") -> DeviceInfo:
    return DeviceInfo(**batch["device"])  # type: ignore[arg-type]


def matching(
    journal: Journal, op: str | None, device: DeviceInfo | None, days: int | None
) -> Iterator["Batch"]:
    for batch in journal.read(days):
        if op in (None, batch["op"]) and not (device and differences(device_of(batch), device)):
            yield batch


def read_served(
    file: str | PathLike[str] | None = None,
    store: str | PathLike[str] | None = None,
    *,
    op: str | None = None,
    device: DeviceInfo | None = None,
    fields: Collection[str] = (),
    days: int | None = DAYS,
) -> list[ServedProblem]:
    """From a shape log or any other shape list, and from the reports in a store. The most launched come first.

    `op` and `device` keep only their own; a file names no device. `fields` are the operation's, as for `read_shapes`.
    A problem that is in both gets the larger count, since the same client may be behind both.
    """
    launches: Counter[str] = Counter()
    times: defaultdict[str, dict[str, float]] = defaultdict(dict)
    audits: defaultdict[str, defaultdict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for batch in matching(Journal(store), op, device, days) if store is not None else ():
        for shape in batch["shapes"]:
            launches[key := str(shape["problem"])] += shape["launches"]
            if "time_us" in shape:
                times[key][batch["source"]] = shape["time_us"]
                if "best" in shape:
                    audits[key][shape.get("model", "")][batch["source"]] = regret_of(shape)
    counts = Counter({problem_from_key(key): count for key, count in launches.items()})
    if file is not None and not (
        Path(file).is_file() and Path(file).stat().st_size == 0
    ):  # a new log is empty
        shapes = read_shapes([file], op, fields=fields, own=bool(op and fields and not has_parser(op)))
        shapes.report()
        counts |= Counter({p: count for p, count in shapes.counts.items() if op in (None, p.op)})
    return [
        ServedProblem(
            problem,
            count,
            median(times[problem.key].values()) if problem.key in times else None,
            {model: median(own.values()) for model, own in audits.get(problem.key, {}).items()},
        )
        for problem, count in sorted(counts.items(), key=lambda item: (-item[1], item[0].key))
        if count
    ]
