"""Timings from hipdnn_bench's CSV and JSON and from uhd_gen's parquet stores.

The time is `avgTimeMs`, which hipDNN's calibrated scores are defined by.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import DEVICE, KERNEL
from kernelrank.core.files import digest
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Revision
from kernelrank.core.toml_table import within
from kernelrank.formats.categorical import (
    as_text,
    categorical,
    factorized,
    first_rows,
    groups,
    map_cells,
    map_rows,
)
from kernelrank.formats.tables import Sheet, from_arrow, read_parquet
from kernelrank.formats.text import Unread, parse_json, read_data, read_text
from kernelrank.formats.timings.record import Imported, Options
from kernelrank.hipdnn.descriptors.engine import flatten
from kernelrank.hipdnn.descriptors.tree import is_uuid
from kernelrank.hipdnn.graphs.graph import matrix_order, problem_from_variables
from kernelrank.hipdnn.graphs.view import matrix_view
from kernelrank.hipdnn.timings import outcomes
from kernelrank.hipdnn.timings.slots import by_slot
from kernelrank.ops.parse import parse_problem

_DATASET, _MANIFEST = "dataset.parquet", "dataset_manifest.json"
_STATUS_COLUMNS = (
    "succeeded",
    "is_valid",
    "numerically_valid",
    "validation",
    "skip_reason",
    "error",
    "converged",
)
_TEXT = ("problem", "benchmark", "device", "engine", "kernel", "validation", "skip_reason", "error")
_NOT_PROBLEM = (KERNEL, DEVICE, "constraint.", "regime.", "ws.")
_LONGEST_LABEL = 100


def is_table(names: Iterable[str]) -> bool:
    listed = list(names)
    return "avgTimeMs" in listed and any(name == "kernel" or name.startswith(KERNEL) for name in listed)


def is_json(value: object) -> bool:
    """True for one reply of `hipdnn_bench --json`, or a list of them."""
    page = value[0] if isinstance(value, list) and value else value
    return isinstance(page, Mapping) and ("problem_features" in page or {"results", "engine_id"} <= set(page))


def is_store(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file() or (folder / _DATASET).is_file()


def read_store(folder: Path, options: Options) -> list[Imported]:
    path = folder / _DATASET
    if not path.is_file() and path.with_name(_DATASET + ".dvc").is_file():
        raise InputError(f"{path} is kept in DVC and was not pulled: run `dvc pull` there")
    return read_table(read_parquet(read_data(path), path), options)


def read_json(value: Any, source: object, options: Options) -> list[Imported]:
    records = [
        record
        for page in (value if isinstance(value, list) else [value])
        for record in _records(page, source)
    ]
    names = dict.fromkeys(name for record in records for name in record)
    try:
        table = pa.table({name: [record.get(name) for record in records] for name in names})
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"{source} gives one key values of different types ({error}): correct it") from None
    return read_table(Sheet(str(source), from_arrow(table)), options)


def _records(page: Any, source: object) -> list[dict[str, Any]]:
    results = page.get("results") if isinstance(page, Mapping) else None
    if not isinstance(results, list) or not results:
        raise InputError(f"{source} holds no results: time the graph with `hipdnn_bench --sweep --json`")
    try:
        shared = {
            "benchmark": str(page.get("graph_key") or page.get("graph_id")),
            "device": str(page.get("device_id") or ""),
            "device_arch": page.get("device_arch"),
            "engine": str(page.get("engine_name") or ""),
            **page.get("problem_features", {}),
            **page.get("device_features", {}),
        }
        return [
            shared
            | {
                outcomes.CSV_NAMES.get(k, k): v
                for k, v in result.items()
                if k in (*outcomes.CSV_NAMES, *_STATUS_COLUMNS)
            }
            | {"kernel": result["candidate_id"], "avgTimeMs": result.get("avg_time_ms")}
            | {KERNEL + k.removeprefix(KERNEL): v for k, v in result.get("kernel_features", {}).items()}
            for result in results
        ]
    except (TypeError, AttributeError, KeyError):
        raise InputError(
            f"{source} is not as hipdnn_bench writes it: each result needs a candidate_id and features"
        ) from None


def read_table(sheet: Sheet, options: Options) -> list[Imported]:
    """One import for each device, engine, operation and slot in the table."""
    if not len(sheet):
        raise InputError(f"{sheet.source} has a header but no rows")
    manifest = _manifest(Path(sheet.source))
    selector = str(manifest.get("selector_revision") or "")
    problems, unread = _problems(sheet, options.op)
    instances, labels = _instances(sheet)
    described = [n for n in sheet.names if n.startswith(DEVICE) or n in ("arch", "device_arch")]
    devices = _combined(sheet, described, lambda values: outcomes.device(values, options.device))
    named = manifest.get("engine_name")
    engines = _combined(sheet, ["engine"], lambda row: str(named or row.get("engine") or "hipdnn"))
    ops = map_cells(problems, lambda problem: problem and problem.op)
    rows = _outcomes(sheet) | {
        "problem": as_text(map_cells(problems, lambda problem: problem and problem.key)),
        "instance": as_text(labels),
        "card": as_text(_combined(sheet, ["device"], lambda row: row.get("device"))),
    }
    notes = []
    if "kernel" not in sheet.names:
        notes.append("the file names no kernels, so knob values stand for them unless --descriptors is given")
    table, imports = pa.table(rows), list[Imported]()
    kinds = map_cells(devices, lambda device: device.identity)
    keys = pd.DataFrame({"device": kinds, "engine": engines, "op": ops})
    parts = groups(keys)
    for part, first in enumerate(first_rows(keys, parts)):
        if first["op"] is None:
            continue
        chosen = np.flatnonzero(parts == part)
        device, timed = devices[chosen[0]], labels[chosen].remove_unused_categories().categories
        view = matrix_view(first["op"], problems[chosen[0]])
        own = tuple(instances[label] for label in timed)
        catalog = Catalog(first["engine"], first["op"], own, engine=matrix_order(first["op"]), operation=view)
        revision = Revision(
            catalog, outcomes.conditions(device, first["op"], selector and f"selector {selector}")
        )
        left_out = [] if imports else [*sheet.unread, *unread]
        imports += by_slot(
            Imported(revision, table.take(chosen), sheet.source, selector, {}, notes, left_out)
        )
    if not imports:
        raise InputError(str(unread[0]))
    return imports


def _manifest(table: Path) -> Mapping[str, Any]:
    path = table.with_name(_MANIFEST) if table.name in (_DATASET, "training.parquet") else None
    if path is None or not path.is_file():
        return {}
    with within(path):
        manifest = parse_json(read_text(path))
    if not isinstance(manifest, dict):
        raise InputError(f"{path} must hold a JSON object: restore it")
    if manifest.get("role") == "predict_engine":
        raise InputError(f"{path} times whole engines, not their kernels: import a sort_kernel_catalog store")
    return manifest


def _combined(sheet: Sheet, names: Sequence[str], make: Callable[[dict[str, Any]], Any]) -> pd.Categorical:
    """`make` of the named cells of each row. Gaps are left out."""
    frame = sheet.frame([name for name in names if name in sheet.names], _TEXT)
    return map_rows(frame, lambda row: make(flatten({name: v for name, v in row.items() if v is not None})))


def _problems(sheet: Sheet, op: str | None) -> tuple[pd.Categorical, list[Unread]]:
    """None stands for a graph that cannot be read."""
    names = [name for name in sheet.names if "." in name and not name.startswith(_NOT_PROBLEM)]
    published = [name for name in names if not name.startswith("q.")]
    if not names:
        raise InputError(
            f"{sheet.source} does not describe its graphs: use a newer hipdnn_bench, or give it --query"
        )

    def make(values: dict[str, Any]) -> Problem | str:
        if not values:
            return "it does not describe a graph"
        try:
            if published:
                return problem_from_variables(values, op)
            return parse_problem({**values, "op": "graph"})
        except InputError as error:
            return str(error)

    problems = _combined(sheet, published or names, make)
    readable = map_cells(problems, lambda problem: None if isinstance(problem, str) else problem)
    failed = np.flatnonzero(readable.isna())
    return readable, [Unread(sheet.source, sheet.place(row), problems[row]) for row in failed]


def _instances(sheet: Sheet) -> tuple[dict[str, Instance], pd.Categorical]:
    """The instances by their labels, and each row's label."""
    names = [name for name in sheet.names if name == "kernel" or name.startswith(KERNEL)]
    known: dict[str, Instance] = {}

    def make(values: dict[str, Any]) -> str:
        stated = str(values.pop("kernel", ""))
        # pandas stores whole numbers as floats once a column has a gap.
        whole = {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in values.items()}
        knobs = {k.removeprefix(KERNEL): v for k, v in sorted(whole.items()) if k != KERNEL + "priority"}
        if not all(isinstance(v, str | bool) or np.isfinite(outcomes.number(v)) for v in knobs.values()):
            raise InputError(f"{sheet.source}: the knobs {brief(knobs)} must be text or finite numbers")
        label = stated or ",".join(f"{name}={value}" for name, value in knobs.items())
        if not stated and not 0 < len(label) <= _LONGEST_LABEL:
            label = f"knobs-{digest(knobs)}"
        priority = whole.get(KERNEL + "priority")
        instance = Instance(
            label,
            knobs,
            priority=priority if type(priority) is int else 0,
            kernel_id=stated.lower() if is_uuid(stated) else "",
        )
        if known.setdefault(label, instance) != instance:
            raise InputError(
                f"{sheet.source} gives kernel {brief(label)} two sets of knobs: split it by catalog"
            )
        return label

    return known, _combined(sheet, names, make)


def _numbers(sheet: Sheet, name: str) -> Any:
    codes, values = sheet.parsed(name) if name in sheet.names else (np.zeros(len(sheet), int), [None])
    for code, value in enumerate(values):
        if isinstance(value, str) and value.lower() not in ("nan", "inf", "-inf"):
            place = sheet.place(int(np.argmax(codes == code)))
            raise InputError(f"{sheet.source}, {place}: {name} is {brief(value)}, not a number: correct it")
    return np.array([outcomes.number(value) for value in values])[codes]


def _outcomes(sheet: Sheet) -> dict[str, Any]:
    codes, statuses = factorized(_combined(sheet, _STATUS_COLUMNS, outcomes.status_of))
    time_ms, stddev_ms, samples = (_numbers(sheet, name) for name in ("avgTimeMs", "stddevMs", "iters"))
    succeeded = np.array([status == Status.OK for status, _, _ in statuses])[codes]
    timed = succeeded & (time_ms > 0)
    codes = np.where(succeeded & ~timed, len(statuses), codes)
    every = [*statuses, (Status.INVALID, "avgTimeMs is missing or not above 0", "")]
    with np.errstate(all="ignore"):
        spread = outcomes.MAD_PER_STDDEV * stddev_ms / time_ms
    return {
        **{
            name: as_text(categorical(codes, [v[i] for v in every]))
            for i, name in enumerate(("status", "reason", "flags"))
        },
        "time_us": pa.array(time_ms * 1000, mask=~timed),
        "spread": pa.array(spread, mask=~(timed & (spread >= 0))),
        "samples": np.clip(np.nan_to_num(samples), 0, 2**31 - 1).astype(np.int32),
    }
