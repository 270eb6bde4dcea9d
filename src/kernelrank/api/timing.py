"""`shapes` and `collect`: problems and their timings, as frames."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from numbers import Real
from os import PathLike, fspath
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kernelrank.api import frames, parameters, runners
from kernelrank.api.collection import Collection, CollectOptions
from kernelrank.api.parameters import naming_parameters, refused
from kernelrank.backends.joining import AnyCatalog, is_catalog
from kernelrank.backends.python.launch_log import LaunchLog
from kernelrank.collector.options import MOST_SECONDS, RunnerOptions
from kernelrank.core.errors import InputError
from kernelrank.core.records.operation import Operation
from kernelrank.core.records.problem import Problem
from kernelrank.core.store.store import Store
from kernelrank.formats import file
from kernelrank.formats.fields import Defaults
from kernelrank.formats.problems import problems_from_record
from kernelrank.formats.reading import Reading
from kernelrank.formats.shapes import read_shapes
from kernelrank.formats.shapes.read import read_file
from kernelrank.formats.shapes.record import Shapes
from kernelrank.formats.tables import plain
from kernelrank.formats.timings.record import Options
from kernelrank.training.budget.amount import Budget, parse_budget

log = logging.getLogger(__name__)

File = str | PathLike[str]


def _read_files(
    paths: Sequence[File], options: Options, fields: Sequence[str], own: bool = False
) -> dict[Problem, int]:
    found = read_shapes(paths, options.op, options.dtype, options.layout, fields=fields, own=own)
    found.report()
    return found.counts


@naming_parameters()
def shapes(
    path: File | Iterable[File],
    *,
    op: str | Operation | None = None,
    dtype: str | None = None,
    layout: str | None = None,
) -> pd.DataFrame:
    """The distinct problems of a shape list, or of several, in any format that `kernelrank shapes` reads.

    A row has a problem's fields, as `Model.sort` takes them, and its `count`.
    `op`, `dtype` and `layout` fill in what a file leaves out.
    """
    paths = [path] if isinstance(path, str | PathLike) or not isinstance(path, Iterable) else list(path)
    if not paths or not all(isinstance(each, str | PathLike) for each in paths):
        raise refused("path", "a file, a folder or a list of them", path)
    stated = parameters.operation(op)
    counts = _read_files(paths, parameters.defaults(op, dtype, layout), [*stated.fields] if stated else [])
    records = [problem.listed(count) for problem, count in counts.items()]
    frame = pd.DataFrame(records, dtype=object)
    # Where operations differ, each leaves gaps in the others' columns, and pandas would make those floats.
    return frame.apply(lambda column: column.convert_dtypes() if column.hasnans else column.infer_objects())


def _problems(given: Any, options: Options, fields: Sequence[str], own: bool) -> list[Problem]:
    """A row that cannot be read is an error here, since the caller can leave it out."""
    if not isinstance(given, Iterable | PathLike):
        raise refused("problems", "a frame, a list of dictionaries or a shape list's file", given)
    reading = Reading("problems", Defaults(options.op, options.dtype, options.layout, fields, own))
    if isinstance(given, pd.DataFrame):
        read_file(file.File("problems", table=frames.to_sheet(given, "problems")), reading)
    else:
        for place, entry in enumerate([given] if isinstance(given, str | PathLike | Mapping) else given):
            try:
                if isinstance(entry, str | PathLike):
                    reading.count(_read_files([entry], options, fields, own))
                elif isinstance(entry, Mapping):
                    reading.count(
                        problems_from_record({str(k): plain(v) for k, v in entry.items()}, reading.defaults)
                    )
                else:
                    raise refused("it", "a dictionary or a file", entry)
            except InputError as error:
                reading.refuse(f"item {place}", error)
    if reading.unread or not reading.counts:
        raise InputError(
            f"cannot read {reading.unread[0]}" if reading.unread else "problems is empty", "problems"
        )
    Shapes(notes=[f"problems: {note}" for note in reading.defaults.remarks()]).report()
    return list(reading.counts)


def _budget(budget: object) -> Budget:
    if isinstance(budget, timedelta) and budget > timedelta(0):
        return Budget(seconds=budget.total_seconds())
    try:
        return parse_budget(f"{budget:.12f}" if isinstance(budget, float) else str(budget))
    except InputError:
        raise refused("budget", "a share, such as '10%' or 0.1, or GPU time, such as '45m'", budget) from None


@naming_parameters()
def collect(
    catalog: AnyCatalog,
    problems: pd.DataFrame | File | Mapping[str, Any] | Iterable[Mapping[str, Any] | File],
    *,
    store: File | None = None,
    device: str = RunnerOptions.device,
    budget: str | float | timedelta | None = None,
    op: str | Operation | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    instances: Sequence[str] | None = None,
    again: bool = False,
    inherit: str = CollectOptions.inherit,
    cache: str = RunnerOptions.cache,
    seed: int = RunnerOptions.seed,
    timeout: float = RunnerOptions.timeout,
) -> pd.DataFrame:
    """Check and time each instance of `catalog` on each of the `problems` that it serves, on this machine.

    `catalog` is a built-in name, a catalog file, a built folder, a `PythonCatalog`, `FILE.py:NAME`, or a `join` of
    those. The timings are kept in `store`, by default
    `$KERNELRANK_STORE` or else `./kernelrank-store`, and a second call times only what is missing. The other
    parameters are the flags of `kernelrank collect`.

    Returns all the stored rows of these problems, with the columns of `kernelrank export`, ready for `fit`.
    """
    if not is_catalog(catalog):
        raise refused(
            "catalog", "a built-in name, a catalog file, a built folder or a kr.PythonCatalog", catalog
        )
    name = fspath(catalog) if isinstance(catalog, str | PathLike) else None
    if not isinstance(store, str | PathLike | None):
        raise refused("store", "a folder", store)
    if not isinstance(timeout, Real) or not 0 < timeout < MOST_SECONDS:
        raise refused("timeout", f"a number of seconds under {MOST_SECONDS:,}", timeout)
    runner = RunnerOptions(
        catalog=name,
        device=str(device),
        cache=parameters.one_of("cache", cache, ("warm", "cold")),
        seed=parameters.whole("seed", seed),
        timeout=float(timeout),
    )
    options = CollectOptions(
        runner,
        budget=None if budget is None else _budget(budget),
        inherit=str(inherit),
        instances=parameters.names("instances", instances),
        again=bool(again),
        catalog=catalog if name is None else None,
    )
    own, place = runners.operation_of(catalog), Store(store and fspath(store))
    stated = parameters.operation(op) or own
    defaults = parameters.defaults(stated, dtype, layout)
    wanted = _problems(problems, defaults, [*own.fields, *stated.fields], stated.name == own.name)
    summary = Collection(place, wanted, options).run().summary
    for reason, count in summary.requested.reasons.items():
        log.warning("%s pairs have no time (%s)", f"{count:,}", reason)
    for reason, count in summary.requested.unserved.items():
        log.warning("no instance serves %s problems: %s", f"{count:,}", reason)
    rows = place.read(summary.revision)
    order = pc.index_in(rows["problem"], value_set=pa.array([problem.key for problem in wanted]))
    keys = pa.table(
        {"problem": order, "instance": rows["instance"].cast(pa.string()), "at": rows["measured_at"]}
    )
    kept = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])[
        : len(rows) - order.null_count
    ]
    revision = place.revision(summary.revision)
    if not stated.only_names:
        revision = replace(revision, catalog=replace(revision.catalog, operation=stated))
    frame, folder = frames.from_rows(revision, rows.take(kept)), place.folder(summary.revision)
    if LaunchLog(folder).files():
        frame.attrs[frames.LAUNCHES] = str(folder.resolve())
    return frame
