"""TraceLens's reports: a row for each distinct call of an operator in a PyTorch trace, with its count."""

import re
from collections.abc import Sequence

from kernelrank.core.records.problem import Problem
from kernelrank.formats.fields import Defaults
from kernelrank.formats.file import File
from kernelrank.formats.gemms import gemm_problem
from kernelrank.formats.reading import Reading, Row, expecting
from kernelrank.formats.tools import torch_calls
from kernelrank.formats.tools.torch_calls import RECORDED, Argument, literal

NAME = "a TraceLens report"

_COUNTS = ("name_count", "operation_count")
_PARAMETERS = (
    "M N K B bias stride_A stride_B dtype_A_B transpose input_shape filter_shape dtype_input_weight input_stride "
    "weight_stride stride padding dilation transposed_conv output_padding groups"
)
_COLUMNS = ("name", *_COUNTS, *RECORDED, *(f"{name}_first" for name in RECORDED))
_ROLES = dict.fromkeys((*_COLUMNS, *(f"param: {name}" for name in _PARAMETERS.split())), "problem")
_SETTINGS = {"stride": "stride", "pad": "padding", "dilation": "dilation", "groups": "groups"}
_SETTINGS |= {"transposed": "transposed_conv", "output_pad": "output_padding"}


def recognises(file: File) -> bool:
    marks = (
        ("name", "inputdims", "inputtype"),
        ("name", "inputdimsfirst"),
        ("paramm", "paramk"),
        ("paraminputshape",),
    )
    return any(file.header_with(*headings) for headings in marks)


def without_repeats(names: Sequence[str]) -> Sequence[str]:
    """A report's files or sheets list the same calls several times over. Those of any other kind all stay."""
    for pattern in ("unified_perf_summary", r"GEMM|CONV(_\w+)?", "ops_unique_args"):
        chosen = [name for name in names if re.search(rf"(^|[/#])({pattern})(\.csv)?$", name)]
        if chosen and any(re.search(r"(ops_summary|gpu_timeline)(\.csv)?$", name) for name in names):
            return chosen
    return names


def _from_parameters(name: str, row: Row, defaults: Defaults) -> list[Problem]:
    """For a report without the recorded arguments, and for the GEMMs of other libraries, such as AITER."""
    stated = {
        key.removeprefix("param: "): literal(v) if isinstance(v, str) else v
        for key, v in row.items()
        if ":" in key
    }
    if "input_shape" in stated:
        dtype = stated["dtype_input_weight"][0]
        call = {ours: Argument(value=str(stated[theirs])) for ours, theirs in _SETTINGS.items()}
        call["x"] = Argument(stated["input_shape"], dtype, stated.get("input_stride", ()))
        call["w"] = Argument(stated["filter_shape"], dtype, stated.get("weight_stride", ()))
        if "backward" in name.lower():
            defaults.notes[
                "a backward convolution does not say which gradients it gave, so both were taken"
            ] += 1
            call["mask"] = Argument(value="[1, 1]")
        return torch_calls.conv(name, call, defaults)
    (m, n, k), batch, (of_a, of_b, *output) = (
        (stated[size] for size in "MNK"),
        stated.get("B", 1),
        stated["dtype_A_B"],
    )
    if "transpose" in stated and not stated.get("stride_A"):  # those of the BLAS kernel that ran
        fields = {
            "m": n,
            "n": m,
            "k": k,
            "batch": batch,
            "dtype": of_b,
            "dtype_b": of_a,
            "bias": stated.get("bias"),
        }
        fields |= zip(("trans_a", "trans_b", "dtype_c"), (*stated["transpose"], *output), strict=False)
        return [gemm_problem(fields, defaults)]
    call = {"a": Argument((batch, m, k), of_a, stated.get("stride_A", ()))}
    call |= {"b": Argument((batch, k, n), of_b, stated.get("stride_B", ()))}
    return [torch_calls.gemm(name, call | ({"bias": Argument((n,))} if stated.get("bias") else {}), defaults)]


def read(file: File, reading: Reading) -> None:
    for place, row in reading.rows(file, _ROLES):
        name, parameters = str(row.get("name")), {"param: K", "param: filter_shape"} & row.keys()
        recorded = [row.get(key, row.get(f"{key}_first")) for key in RECORDED]
        if not parameters and not torch_calls.matters(name):
            continue
        with reading.at(place):
            if not parameters or (torch_calls.runs_kernel(name) and all(recorded)):
                problems = torch_calls.problems_of(name, recorded, reading.defaults)
            else:
                with expecting("`param:` columns for all of the sizes, types and settings"):
                    problems = _from_parameters(name, row, reading.defaults)
            reading.count(problems, next((row[key] for key in _COUNTS if key in row), None))
