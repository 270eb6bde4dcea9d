"""What hipdnn_bench says of a run and of its device, in our terms. Importing and collecting share it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kernelrank.core.expr.expressions import DEVICE
from kernelrank.core.records.device import DeviceInfo, is_generic, name_from_memory
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.revision import Conditions

PROTOCOL = "hipdnn_bench/1"
UNCHECKED = "unchecked"

# The JSON's names for what the CSV and uhd_gen's stores call otherwise.
CSV_NAMES = {"avg_time_ms": "avgTimeMs", "stddev_ms": "stddevMs", "iterations": "iters"}
DEVICE_FIELDS = (
    "cu_count",
    "warp_size",
    "lds_size",
    "total_global_mem",
    "memory_bus_width",
    "memory_clock_rate",
)
MAD_PER_STDDEV = 0.6745  # for normal noise; rows store the median absolute deviation


def truth(value: object) -> bool | None:
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(
        str(value).lower()
    )


def number(value: object) -> float:
    """NaN for anything else."""
    usable = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300
    return float(value) if usable else math.nan  # type: ignore[arg-type]


def status_of(result: Mapping[str, Any]) -> tuple[Status, str, str]:
    """The status, reason and flags of a result, whatever its time."""
    agrees = truth(result.get("numerically_valid"))
    skipped, error = str(result.get("skip_reason") or ""), str(result.get("error") or "")
    if agrees is False:
        return Status.WRONG, str(result.get("validation") or error or "its output is disputed"), ""
    if truth(result.get("succeeded")) is False or "config_not_applicable" in skipped + error:
        return Status.REFUSED, skipped or error or "the engine declined it", ""
    if "not_timed" in skipped + error:
        return Status.SKIPPED, skipped or error, ""
    if error or truth(result.get("is_valid")) is False:
        return Status.FAILED, error or skipped or "it was not timed", ""
    flags = [UNCHECKED] * (agrees is None) + ["unconverged"] * (truth(result.get("converged")) is False)
    return Status.OK, "", ",".join(flags)


def device(values: Mapping[str, Any], stated: DeviceInfo | None = None) -> DeviceInfo:
    """The bench prints no product name, so memory and its clock stand in for one, unless one is `stated`."""
    values = {DEVICE + "cu_count": values.get(DEVICE + "multi_processor_count"), **values}
    read = {name: number(values.get(DEVICE + name)) for name in DEVICE_FIELDS}
    numbers: dict[str, Any] = {
        name: int(v) if v > 0 else getattr(stated, name, 0) for name, v in read.items()
    }
    arch = str(values.get("device_arch") or values.get("arch") or "").partition(":")[0]
    stated = stated or DeviceInfo("")
    found = DeviceInfo(stated.name, arch or stated.arch, partition=stated.partition, **numbers)
    return (
        found if found.name and not is_generic(found.name) else replace(found, name=name_from_memory(found))
    )


def conditions(on: DeviceInfo, op: str, runtime: str = "") -> Conditions:
    """The bench reruns one launch on zero-filled tensors, which is not our own protocol."""
    # Rows of an earlier release have a GEMM's m and n the other way round, and must not mix with these.
    protocol = PROTOCOL + " column-major" * (op == "gemm")
    return Conditions(on, runtime=runtime, protocol=protocol, cache="warm", inputs="zeros")
