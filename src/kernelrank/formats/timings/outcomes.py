"""Each row's status and time. Impossible readings and wrong results never become times."""

import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.times import is_possible
from kernelrank.formats.categorical import as_text, categorical, factorized, map_cells, map_rows
from kernelrank.formats.cells import decimal_mark, is_gap, parse_number, squash
from kernelrank.formats.timings import headings
from kernelrank.formats.timings.columns import STATUS_ROLES, Roles, needs_choice
from kernelrank.formats.timings.record import Options

Floats = NDArray[np.float64]
Failure = tuple[Status, str] | None  # None if the cell does not speak against the time

_STATUSES = {
    word: status
    for status, others in {
        Status.OK: "pass passed success succeeded successful valid done complete completed correct good true yes",
        Status.WRONG: "incorrect mismatch wrongresult",
        Status.REFUSED: "",
        Status.CRASHED: "crash segfault",
        Status.TIMEOUT: "timedout hang",
        Status.KILLED: "",
        Status.WINNER: "",
        Status.INVALID: "",
        Status.FAILED: "fail failure error err oom outofmemory compileerror runtimeerror false no",
        Status.SKIPPED: "skip unsupported notsupported notapplicable notrun na",
    }.items()
    for word in (status.value, *others.split())
}
_UNSTATED = ("unknown", "unchecked", "nocheck", "notchecked", "skipped")
_FAILURE = re.compile(
    r"(?i)fail|\berr|error|interrupt|exception|oom\b|out ?of|crash|abort|time[d ]*out|support|invalid|^[-+]?inf|nan\b"
)
_WITH_UNIT = re.compile(r"~?([-+\d.,eE]*\d)\s*([^\d\s]+)")
_REMARK = re.compile(r" ?(±|\+/?-) ?[\d.,]+|(?<=[\ds])\*$")  # a spread, or a star on the best
_NO_ERROR = re.compile("no|false|0|ok|pass(ed)?|noerror|(hip|cuda)?success")
_SIGNS = (
    {"y": "yes", "n": "no", "1": "yes", "0": "no"}
    | dict.fromkeys("✓✔✅", "yes")
    | dict.fromkeys("✗✘❌", "no")
)


def _truth(value: Any, name: str) -> bool | None:
    if value is None or isinstance(value, int | float):
        return None if value is None else bool(value)
    word = _SIGNS.get(str(value).lower()) or squash(str(value))
    if word in _UNSTATED or is_gap(value):
        return None
    if word not in _STATUSES:
        raise needs_choice(
            name, f"holds {brief(value)}, which is neither true nor false. Correct it, or", "ignore"
        )
    return _STATUSES[word] == Status.OK


def _failure(role: str, name: str, value: Any, max_error_pct: float) -> Failure:
    stated = f"{name} is {brief(value)}"
    if role == "status" and value is not None:
        if (status := _STATUSES.get(squash(re.split("[(:]", str(value))[0]))) is None:
            cause = f"holds the unknown status {brief(value)}. Rename it ok, failed, wrong or skipped, or"
            raise needs_choice(name, cause, "correct", "failed", "ignore")
        return None if status == Status.OK else (status, "" if value == status else stated)
    if role in ("ran", "correct") and _truth(value, name) is False:
        return Status.FAILED if role == "ran" else Status.WRONG, stated
    if role == "wrong" and _truth(value, name):
        return Status.WRONG, stated
    if role == "failed" and value and not is_gap(value) and not _NO_ERROR.fullmatch(squash(str(value))):
        if isinstance(value, str) and re.match(r"\W*\d+[.,]\d", value):
            raise needs_choice(
                name, f"holds {brief(value)}, which is no number or message. Correct it, or", "ignore"
            )
        return Status.FAILED, stated
    if role in ("err_pct", "err_ratio") and (not is_gap(value) or str(value).lower() == "nan"):
        percent = value
        if isinstance(value, str):
            text = value.removesuffix("%").strip()
            percent = parse_number(text, decimal_mark([text]) or ".")
        scale = 100 if role == "err_ratio" and not str(value).endswith("%") else 1
        if percent is None and not _FAILURE.search(value):
            raise needs_choice(name, f"holds {brief(value)}, which is no number. Correct it, or", "ignore")
        if not isinstance(percent, int | float) or abs(percent) * scale > max_error_pct:
            return Status.WRONG, stated
    return None


def _reading(value: Any, unit: str) -> tuple[float, str]:
    """A cell as a number and its unit. NaN stands for a gap, or for words that tell of a failure."""
    if type(value) in (int, float):
        return float(value), unit
    text = _REMARK.sub("", str(value).strip())
    number, stated = found.groups() if (found := _WITH_UNIT.fullmatch(text)) else (text, "")
    parsed = parse_number(number, decimal_mark([number]) or ("," if "," in number else "."))
    if parsed is None or (stated and not headings.unit_of(stated)):
        failed = _FAILURE.search(text) or _STATUSES.get(squash(text), Status.OK) != Status.OK
        if not (is_gap(text) or (failed and not re.match(r"\W*\d", text))):
            raise InputError(f"{brief(value)} is not a time")
        return math.nan, unit or "us"
    return float(parsed), headings.unit_of(stated) or unit


def _times(column: pd.Series, name: str, unit: str, flops: Floats) -> Floats:
    codes, values = factorized(column)
    try:
        readings = [_reading(value, unit) for value in values]
    except InputError as error:
        raise InputError(
            f"in column {brief(name)}, {error}: correct it, or leave the cell empty", name
        ) from None
    if not all(unit for _, unit in readings):
        raise needs_choice(name, "does not state its unit", "us", "ms")
    numbers = np.array([number for number, _ in readings])[codes]
    durations = np.array([headings.US_PER_UNIT.get(unit, 0.0) for _, unit in readings])[codes]
    speeds = np.array([headings.FLOPS_PER_US.get(unit, 0.0) for _, unit in readings])[codes]
    if np.isnan(flops[speeds > 0]).any():
        raise InputError(
            f"column {brief(name)} is a speed, but only the built-in operations have a known FLOP count: "
            "add a column of times, or a `flops` column",
            name,
        )
    with np.errstate(all="ignore"):
        return np.asarray(np.where(speeds > 0, flops / (numbers * speeds), numbers * durations), dtype=float)


def _with_unit(row: dict[str, Any]) -> Any:
    time, unit = row.values()
    return f"{time} {unit}" if unit and type(time) in (int, float) else time


def _no_time(value: Any) -> Failure:
    if is_gap(value):
        return Status.FAILED, "the source has no time"
    if isinstance(value, str) and math.isnan(_reading(value, "us")[0]):
        return _STATUSES.get(squash(value), Status.FAILED), f"the source has {brief(value)} for a time"
    return Status.INVALID, f"the source has {brief(value)} for a time"


def outcomes(columns: pd.DataFrame, roles: Roles, flops: Floats, options: Options) -> dict[str, pa.Array]:
    """The `status`, `time_us` and `reason` columns. `flops` is each row's, or NaN."""
    if not roles.of("time"):  # winners need none
        columns, roles = columns.assign(time=None), replace(roles, role={**roles.role, "time": "time"})
    (name,) = roles.of("time")
    for unit in roles.of("unit")[:1] if not (headings.time_heading(name) or [""])[0] else ():
        columns = columns.assign(**{name: map_rows(columns[[name, unit]], _with_unit)})
    times = _times(columns[name], name, roles.unit, flops)
    unusable = ~is_possible(times)
    failures = {
        other: map_cells(columns[other], partial(_failure, role, other, max_error_pct=options.max_error_pct))
        for role in STATUS_ROLES
        for other in roles.of(role)
    }
    codes, values = factorized(columns[name][unusable])
    by_time = np.zeros(len(times), dtype=np.int32)
    by_time[unusable] = codes + 1
    failures[name] = categorical(by_time, [None, *map(_no_time, values)])
    stated = {other: columns[other].array for other in roles.of("reason")[:1]}

    def outcome(row: dict[str, Any]) -> tuple[Status, Any]:
        found = sorted(
            (row[other] for other in failures if row[other] and other != name),
            key=lambda f: f[0] == Status.WINNER,
        )
        status, reason = next(
            iter(found), (Status.WINNER, "") if options.winners else row[name] or (Status.OK, "")
        )
        return status, next((row[other] for other in stated if row[other]), reason)

    codes, found = factorized(map_rows(pd.DataFrame(failures | stated), outcome))
    timed = np.array([status in (Status.OK, Status.WINNER) for status, _ in found])[codes] & ~unusable
    return {
        "status": as_text(categorical(codes, [status.value for status, _ in found])),
        "time_us": pa.array(times, mask=~timed),
        "reason": as_text(categorical(codes, [reason for _, reason in found])),
    }
