"""A GEMM's fields, and the variables that follow from them."""

from collections.abc import Mapping
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import canonical_json
from kernelrank.core.records.dtypes import ELEMENT_BYTES
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.ops.fields import dtype_of, refuse_oversized, refuse_unknown, required, whole

_LEADING_DIMENSIONS = ("lda", "ldb", "ldc", "ldd")
_GEMM_KEYS = ("op", "dtype", "m", "n", "k", "batch", "trans", *_LEADING_DIMENSIONS)


def parse(raw: Mapping[str, Any]) -> Problem:
    fields = _gemm(raw)
    return Problem(canonical_json(fields), fields, _gemm_variables)


def _gemm(raw: Mapping[str, Any]) -> dict[str, Any]:
    refuse_unknown(raw, _GEMM_KEYS)
    trans = raw.get("trans", "NN")
    if not isinstance(trans, str) or trans.upper() not in ("NN", "NT", "TN", "TT"):
        raise InputError(f"trans must be NN, NT, TN or TT, not {brief(trans)}", "trans")
    m, n, k = (whole(required(raw, name), name) for name in "mnk")
    batch = whole(raw.get("batch", 1), "batch")
    refuse_oversized("m", batch * m * n, batch * m * k, batch * n * k)
    strides = {name: whole(raw[name], name) for name in _LEADING_DIMENSIONS if name in raw}
    gemm = {
        "op": "gemm",
        "dtype": dtype_of(raw),
        "m": m,
        "n": n,
        "k": k,
        "batch": batch,
        "trans": trans.upper(),
    }
    return gemm | strides


def _gemm_variables(gemm: Mapping[str, Any]) -> dict[str, Scalar]:
    m, n, k, batch, size = gemm["m"], gemm["n"], gemm["k"], gemm["batch"], ELEMENT_BYTES[gemm["dtype"]]
    return {
        **gemm,
        "trans_a": gemm["trans"][0] == "T",
        "trans_b": gemm["trans"][1] == "T",
        "element_bytes": size,
        "flops": 2 * batch * m * n * k,
        "bytes": size * batch * (m * k + k * n + m * n),
    }
