"""Kernel Tuner's cache, and the T4 results that it and other tuners write. Each file is one problem."""

import re
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from kernelrank.core.records.measurement import Status
from kernelrank.formats.cells import unquoted
from kernelrank.formats.file import File
from kernelrank.formats.problems import scalar_problem
from kernelrank.formats.reading import Reading, expecting
from kernelrank.formats.text import parse_json
from kernelrank.formats.tools.kernel_names import configured, spread

NAME = "Kernel Tuner's cache or T4 results"

# A configuration that breaks a restriction was never run.
_STATUSES = {"InvalidConfig": Status.SKIPPED, "constraints": Status.SKIPPED, "correctness": Status.WRONG}
_STATUSES |= dict.fromkeys(("ErrorConfig", "CompilationFailedConfig", "RuntimeFailedConfig"), Status.FAILED)
_STATUSES |= {"compile": Status.FAILED, "runtime": Status.FAILED, "timeout": Status.TIMEOUT}

Result = tuple[Mapping[str, Any], Any, str | None]  # the settings, the time, and what went wrong


def recognises(file: File) -> bool:
    keys = set(
        re.findall(r'"(tune_params_keys|cache|configuration|invalidity)" ?:', file.head)
        if file.is_json
        else ()
    )
    return keys >= {"tune_params_keys", "cache"} or keys >= {"configuration", "invalidity"}


def _cached(document: Mapping[str, Any]) -> Iterator[Result]:
    for entry in document["cache"].values():
        error = next(
            (value for value in entry.values() if str(value).endswith("Config") and value in _STATUSES), None
        )
        yield {name: entry[name] for name in document["tune_params_keys"]}, entry.get("time"), error


def _t4(document: Mapping[str, Any]) -> Iterator[Result]:
    usual = str(document.get("metadata", {}).get("timeunit", "ms")).replace("milis", "millis")
    for entry in document["results"]:
        runs = entry.get("times", {}).get("runtimes")
        stated = (m for m in entry.get("measurements", ()) if m["name"].lower() in ("time", "duration"))
        measured = next(stated, {"value": statistics.fmean(map(float, runs)) if runs else None})
        error = (
            entry["invalidity"]
            if entry["invalidity"] != "correct"
            else None
            if entry.get("correctness", 1)
            else "correctness"
        )
        value = measured["value"]
        time = statistics.fmean(value) if isinstance(value, list) else unquoted(value)
        yield (
            entry["configuration"],
            f"{time} {measured.get('unit') or usual}" if type(time) in (int, float) else time,
            error,
        )


def read(file: File, reading: Reading) -> None:
    text, reading.unit = file.text.rstrip(), "ms"
    if text.count("{") == text.count("}") + 2:  # a run leaves its cache open till it ends
        text = text.removesuffix(",") + "}}"
    document = parse_json(text)
    with expecting("a `cache` or `results` as Kernel Tuner writes them"):
        stated = document.get("metadata", {}) | document
        size = stated.get("problem_size", "callable")
        fields = spread("size", size) if isinstance(size, list) else {"size": size}
        if size == "callable":
            fields = {"file": file.name.partition(".")[0]}
            reading.defaults.notes["it states no size, so its problem is known only by the file's name"] += 1
        op = reading.defaults.op or stated.get("kernel_name", "custom")
        problem = scalar_problem({**fields, "op": op}, reading.defaults)
        for settings, time, error in _cached(document) if "cache" in document else _t4(document):
            label, knobs = configured(settings)
            status = _STATUSES[error] if error else None
            device = stated.get("device_name")
            reading.time(
                problem, label, None if error else time, knobs, status=status, reason=error, device=device
            )
