"""GEMMs from fields under our own flat names. Ours are BLAS's, so to them a row-major matrix is a transposed one."""

import re
from collections.abc import Sequence
from typing import Any

from kernelrank.core.errors import InputError
from kernelrank.core.records.problem import Problem
from kernelrank.formats import spellings
from kernelrank.formats.cells import squash
from kernelrank.formats.fields import Defaults, Record, dtype_of, field_value, is_true, whole
from kernelrank.ops.parse import parse_problem

_ORDERS = dict.fromkeys(("r", "row", "rowmajor"), "T") | dict.fromkeys(
    ("col", "column", "colmajor", "columnmajor"), "N"
)
# hipBLASLt's numbers for what shares a scale. PyTorch's log of its calls gives the type of a single one.
_SCALES = {"0": "none", "false": "none", "1": "tensor", "true": "tensor", "f32_r": "tensor", "2": "row"}
_SCALES |= {"3": "1x32", "1001": "1x32"}


def _trans(fields: Record, defaults: Defaults) -> Any:
    """From `TN`, a flag for each operand, or their orders in memory: `rcr`, or RowMajor and ColumnMajor."""
    sides = {name: fields.get(name, "N") for name in ("trans_a", "trans_b")}
    # In a list of convolutions and GEMMs, a layout such as NHWC is for the convolutions.
    if (
        not sides.keys() & fields.keys()
        and defaults.layout
        and not re.search("[WL]", defaults.layout.upper())
    ):
        fields = {"trans": defaults.layout, **fields}
    if "trans" in fields:
        if not re.fullmatch("[rc]{3}", orders := str(fields["trans"]).lower()):
            return fields["trans"]
        sides = {
            name: "row" if order == "r" else "column" for name, order in zip(sides, orders, strict=False)
        }
    elif not sides.keys() & fields.keys():
        defaults.notes["no transposes are stated, so they were taken as NN: --layout TN names others"] += 1
    letters = ""
    for name, value in sides.items():
        if letter := _ORDERS.get(squash(str(value))):
            defaults.notes["a row-major A or B was taken as T, and a column-major one as N"] += 1
        letters += letter or "NT"[is_true(value, name)]
    return letters


def row_major(transposed: bool) -> str:
    """The `trans_a` or `trans_b` of an operand of a tool whose matrices are row-major unless transposed."""
    return "column" if transposed else "row"


def strided_operands(
    sizes: Sequence[Any], strides: Sequence[Sequence[Any]], defaults: Defaults
) -> dict[str, Any]:
    """The fields of A(m, k) times B(k, n), from `sizes` m, n and k and each operand's two strides, if known."""
    fields = dict(zip("mnk", sizes, strict=True))
    if not all(strides):
        defaults.notes["no strides are stated, so A and B were taken as row-major, which may be wrong"] += 1
    for side, (down, across) in zip("ab", (some or (0, 1) for some in strides), strict=True):
        fields |= {f"trans_{side}": row_major(across != 1), f"ld{side}": down if across == 1 else across}
    return fields


def is_option_value(name: str, value: Any) -> bool:
    try:
        return bool(gemm_problem({"dtype": "fp32", "m": 1, "n": 1, "k": 1, name: value}, Defaults()))
    except InputError:
        return False


def leading_dimensions(gemm: Record) -> dict[str, int]:
    """Those that a GEMM states, and otherwise the packed ones."""
    m, n, k, trans = (gemm[name] for name in ("m", "n", "k", "trans"))
    packed = {"lda": k if trans[0] == "T" else m, "ldb": n if trans[1] == "T" else k, "ldc": m, "ldd": m}
    return {name: gemm.get(name, value) for name, value in packed.items()}


def gemm_problem(fields: Record, defaults: Defaults) -> Problem:
    """From fields under our own flat names. Leading dimensions are kept only where they are not packed."""
    gemm = {name: whole(fields[name]) for name in ("m", "n", "k", "batch") if name in fields}
    gemm |= {"op": "gemm", "trans": _trans(fields, defaults), "dtype": dtype_of(fields, defaults)}
    gemm |= {n: field_value(n, fields[n]) for n in spellings.GEMM_OPTIONS if fields.get(n) is not None}
    if "scale_a" in gemm or "scale_b" in gemm:
        sides = (str(whole(gemm.pop(name, 0))).lower() for name in ("scale_a", "scale_b"))
        gemm["scaling"] = "/".join(_SCALES.get(side, side) for side in sides)
    problem = parse_problem(gemm)
    packed = leading_dimensions(problem.fields)
    strides = {name: whole(fields[name]) for name in packed if name in fields}
    strides = {name: value for name, value in strides.items() if value not in (0, -1, packed[name])}
    return parse_problem(gemm | strides) if strides else problem
