"""AITER's CSVs for GEMM and fused MoE: untuned shapes, tuned winners, and the tuners' profiles of every kernel."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.dtypes import ELEMENT_BITS
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.problem import Problem
from kernelrank.formats.cells import is_gap, squash
from kernelrank.formats.fields import Defaults, is_true
from kernelrank.formats.file import File
from kernelrank.formats.gemms import gemm_problem
from kernelrank.formats.layouts import AITER_ARCH_BY_CUS, AITER_MOE_TABLE
from kernelrank.formats.problems import family_of, scalar_problem
from kernelrank.formats.reading import Reading, Row
from kernelrank.formats.spellings import may_change, parse_dtype
from kernelrank.formats.timings.headings import is_known, leaning, role_of
from kernelrank.formats.tools.kernel_names import knobs_in_name

NAME = "AITER's CSV"
MOE_OP = "fused_moe"

_MOE = (*AITER_MOE_TABLE.key, "shared_expert_id", "hidden_pad", "intermediate_pad", "gate_mode", "stage")
_GEMM = ("B", "M", "N", "K", "bias", "dtype", "outdtype", "q_dtype_w", "scaleAB", "bpreshuffle")
_SETTINGS = ("libtype", "splitK", "block_m", "ksplit")
_SWITCHES = ("flat", "v2")  # in the label only where they are on
_NUMBERS = ("kernelId", "solidx")
_ERRORS = ("errRatio", "err_ratio", "err")
_ROLES = {
    **dict.fromkeys((*_MOE, *_GEMM), "problem"),
    **dict.fromkeys((*_SETTINGS, *_SWITCHES), "knob"),
    **dict.fromkeys(_NUMBERS, "id"),
    **dict.fromkeys(("kernelName", "kernelName1", "kernelName2"), "instance"),
    **dict.fromkeys(("us", "us1", "us2"), "time_us"),
    **dict.fromkeys((*_ERRORS, "err1", "err2"), "err_ratio"),
    "gfx": "arch",
    "cu_num": "cu_count",
    **dict.fromkeys(("run_1stage", "xbf16"), "problem (stage)"),
    "_tag": "status",
    "soltimes": "time",
    **dict.fromkeys(("tflops", "bw"), "ignore (outcome)"),
}
_OWN = set(map(squash, _ROLES))
_GEMM_MARKS = {"qdtypew", "scaleab", "solidx", "bpreshuffle"}
_FILE_NAME = re.compile(r"(?i)(?=.*a[48]w[48]).*gemm|.*(?<![a-z])(un)?tuned_(batched_)?gemm")
# The type and scaling of each family of kernels, whose name starts a kernel's and is part of a file's.
_FAMILIES = (
    (r"a4w4|f4gemm", "fp4", "1x32"),
    (r"a8w8\w*mxscale|mxfp8_128", "fp8", "1x128/128x128"),
    (r"(a8w8|fp8gemm)\w*blockscale", "fp8", "1x128/128x128"),
    (r"a8w8\w*bpreshuffle", "fp8", "row"),
    (r"a8w8|i8gemm", "int8", "row"),
    (r"bf16_(batched|(un)?tuned)|bf16gemm|gemm_bf16\b", "bf16", "none"),
)


def recognises(file: File) -> bool:
    """A table with other headings that we know, such as `transA` or `status`, is somebody's own."""
    gemm = file.header_with("m", "n", "k")
    marked = gemm & _GEMM_MARKS or gemm >= {"kernelid", "splitk"} or (gemm and _FILE_NAME.match(file.name))
    header = gemm if marked else file.header_with("token", "modeldim", "interdim", "expert", "topk", "qtype")
    others = (name for name in header - _OWN if role_of(name) not in ("outcome", "bookkeeping"))
    return bool(header) and not any(
        is_known(n) or role_of(n) or (marked and may_change("gemm", n, 1)) for n in others
    )


def _text(cell: Any) -> str:
    return "" if is_gap(cell) else str(cell)


def _family(*names: str) -> tuple[str, str] | None:
    found = (
        (dtype, scaling) for n in names for start, dtype, scaling in _FAMILIES if re.search(start, n.lower())
    )
    return next(found, None)


def _gemm(row: Row, family: tuple[str, str] | None, defaults: Defaults) -> Problem:
    """X(M, K) times W(N, K) transposed, both row-major. Quantised kernels write bf16 unless a column says not."""
    usual, scaling = family or ("", "row" if "q_dtype_w" in row else "none")
    if not (dtype := row.get("q_dtype_w") or row.get("dtype")):
        dtype = defaults.dtype or usual or defaults.need_dtype()
        if not defaults.dtype:
            defaults.notes[
                f"{dtype} was taken from the name of the file or its kernels: --dtype names another"
            ] += 1
        if dtype == "fp8" and row.get("gfx", AITER_ARCH_BY_CUS.get(row.get("cu_num", 0))) == "gfx942":
            dtype = "fp8_fnuz"
    if not (known := parse_dtype(str(dtype))):
        raise InputError(f"unknown type {brief(dtype)}")
    quantised = ELEMENT_BITS[known] <= 8
    if "scaleAB" in row or not quantised:
        scaling = "tensor" if is_true(row.get("scaleAB", False), "scaleAB") else "none"
    fields = {name: row.get(name.upper()) for name in "mnk"} | {"batch": row.get("B", 1), "trans": "TN"}
    output = row.get("outdtype", row.get("dtype", "bf16" if quantised else known))
    fields |= {"dtype": known, "dtype_c": output, "scaling": scaling, "bias": row.get("bias")}
    return gemm_problem(fields, defaults)


def _stages(row: Row) -> Iterator[Row]:
    """A tuned MoE row names a kernel for each stage, and a profile has a row for each."""
    if "kernelName1" not in row:
        yield row
        return
    single = is_true(row.get("run_1stage", False), "run_1stage")
    for number, stage in (
        [(1, "asm_1stage" + "_xbf16" * bool(row.get("xbf16")))] if single else [(1, "stage1"), (2, "stage2")]
    ):
        if _text(row.get(f"kernelName{number}")):
            yield (
                row
                | {name: row.get(f"{name}{number}") for name in ("kernelName", "us", "err")}
                | {"stage": stage}
            )


def _instance(row: Row, settings: list[str]) -> tuple[str, dict[str, Any], dict[str, str]]:
    """The label, the knobs and the ids. One kernel may run with several splits, so those are in the label."""
    ids = {name: text for name in ("kernelName", *_NUMBERS, *settings) if (text := _text(row.get(name)))}
    name = ids.get("kernelName", "")
    knobs = knobs_in_name(name)
    evident = {
        "kernelName",
        *(key for key in _SWITCHES if not row.get(key)),
        *(("libtype", *_NUMBERS) if knobs else ()),
    }
    label = ",".join(
        filter(None, [name, *(f"{key}={text}" for key, text in ids.items() if key not in evident)])
    )
    return label, knobs | {key: row[key] for key in settings if key in ids}, ids


def read(file: File, reading: Reading) -> None:
    defaults, moe = reading.defaults, bool(file.header_with("token", "modeldim"))
    scalars = _MOE if moe else () if family_of(("m", "n", "k"), None, defaults) else _GEMM  # as --op may ask
    timed = any(map(file.header_with, ("us", "kernelname", "kernelname1", "solidx")))
    unknown = [name for name in file.sheet.names if squash(name) not in _OWN and not role_of(name)]
    knobs = dict.fromkeys((name for name in unknown if leaning(name) == "knob"), "knob")
    # A MoE's key gains columns from release to release. They come before those of the kernel.
    key = takewhile(
        lambda name: squash(name) not in ("blockm", "kernelname") and name not in knobs, file.sheet.names
    )
    added = dict.fromkeys((name for name in key if name in unknown and moe), "problem")
    for name in (name for name in unknown if name not in knobs | added):
        if name not in reading.chosen and any(may_change("gemm", name, v) for v in file.sheet.values(name)):
            raise InputError(
                f"{brief(name)} may change the problem, but is not known: rename or remove it", name
            )
        defaults.ignored[name] += 1
    rows = list(reading.rows(file, _ROLES | knobs | added))
    reading.unit = reading.unit if file.header_with("soltimes") else "us"
    kernels = Counter(_family(str(row.get("kernelName"))) for _, row in rows[:1000])
    family = next(filter(None, (*(found for found, _ in kernels.most_common()), _family(file.name))), None)
    for place, whole in rows:
        with reading.at(place):
            if "fallback" in str(whole.get("_tag")):
                raise InputError("it is a fallback, and no winner")
            for row in _stages(whole):
                fields = {name: row[name] for name in (*scalars, *added) if row.get(name) is not None}
                op = {"op": defaults.op or MOE_OP}
                problem = scalar_problem(op | fields, defaults) if scalars else _gemm(row, family, defaults)
                if shuffled := is_true(row.get("bpreshuffle", False), "bpreshuffle"):
                    defaults.notes[
                        "preshuffled weights are no part of a problem, but their timings are kept apart"
                    ] += 1
                if not timed:
                    reading.count([problem])
                    continue
                label, values, ids = _instance(row, [*_SETTINGS, *_SWITCHES, *knobs])
                time = row.get("us", row.get("soltimes"))
                stated = {
                    "arch": row.get("gfx"),
                    "cu_count": row.get("cu_num"),
                    "inputs": "preshuffled weights" * shuffled,
                }
                stated["err_ratio"] = next((row[name] for name in _ERRORS if _text(row.get(name))), None)
                reading.time(
                    problem, label, time, values, ids, status=Status.FAILED if time == -1 else None, **stated
                )
    if not scalars:
        defaults.notes[
            "AITER's GEMM is X(M, K) by W(N, K) transposed, so it was taken as TN, with m = M"
        ] += 1
    reading.take_as_winners(1.5 if "tuned" in file.name.lower() else 1)  # a tuned file may repeat a few keys
