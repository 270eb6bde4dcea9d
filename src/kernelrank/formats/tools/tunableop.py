"""PyTorch's TunableOp: a line for each GEMM, in BLAS's column-major sizes, with the winner once it is tuned."""

import re
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.measurement import Status
from kernelrank.core.records.problem import Problem
from kernelrank.formats.fields import Defaults
from kernelrank.formats.file import File
from kernelrank.formats.gemms import gemm_problem
from kernelrank.formats.reading import Reading
from kernelrank.formats.rows import split_rows

NAME = "TunableOp's CSV"

_START = re.compile(r'(?im)^[ "]*(\w*TunableOp_\w+|Validator)[ "]*([,;\t|])')
_OPERATOR = re.compile(r"(?i)(Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp_(.+)_[NT]{2}")
_TYPE = re.compile(r"(?i)Float[48]_[^_]+(?:_x2)?|[^_]+")
_SIGNATURE = re.compile(
    r"(?i)(?P<trans>[nt]{2})_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)(?:_B_(?P<batch>\d+))?"
    r"(?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?(?:_rw_(?P<rowwise>[01]))?(?:_bias_(?P<bias>\w+))?"
)


def recognises(file: File) -> bool:
    return not file.is_json and bool(_START.search(file.head, 0, 2000))


def problem_of(operator: str, signature: str, defaults: Defaults) -> Problem:
    kind, sizes = _OPERATOR.fullmatch(operator), _SIGNATURE.fullmatch(signature)
    if not kind or not sizes:
        raise InputError(f"{brief(operator)} with {brief(signature)} is not one of TunableOp's GEMMs")
    fields: dict[str, Any] = {name: value for name, value in sizes.groupdict().items() if value}
    fields |= zip(("dtype", "dtype_b", "dtype_c"), _TYPE.findall(kind[2]), strict=False)
    if fields["dtype"].lower() == "tf32":
        defaults.notes["tf32 was taken as fp32, the type of its operands"] += 1
        fields["dtype"] = "fp32"
    fields["bias"] = kind[1].lower() == "gemmandbias" or fields.get("bias", "none").lower() != "none"
    if kind[1].lower() == "scaledgemm":
        fields["scaling"] = "row" if fields.get("rowwise") == "1" else "tensor"
    return gemm_problem(fields, defaults)


def read(file: File, reading: Reading) -> None:
    start = _START.search(file.head)
    assert start
    arch, reading.unit = None, "ms"
    for number, cells in split_rows(file.text, start[2]):
        operator, signature, solution, time, *_ = [*map(str.strip, cells), "", "", ""]
        if operator.lower() == "validator":
            reading.ids[f"Validator,{signature}"] = solution
            arch = solution if signature.upper() == "GCN_ARCH_NAME" else arch
        elif operator and not operator.startswith("#"):
            with reading.at(f"line {number}"):
                problem = problem_of(operator, signature, reading.defaults)
                reading.ids |= {} if "_ld_" in signature else {"signature": "short"}
                if not solution or solution.startswith("-"):  # untuned, perhaps with its call in YAML
                    reading.count([problem])
                    continue
                library = re.sub(r"(?i)^Gemm_|_.*", "", solution)
                knobs, ids = {"library": library}, {"solution": solution}
                reading.time(
                    problem,
                    solution,
                    time.replace(",", ".") or None,
                    knobs,
                    ids,
                    status=Status.WINNER,
                    arch=arch,
                )
