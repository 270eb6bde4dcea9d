"""A GEMM's fields, and the variables that follow from them."""

import re
from collections.abc import Mapping
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import Expr
from kernelrank.core.files import canonical_json
from kernelrank.core.records.dtypes import element_bytes, size_in_bytes
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.ops.fields import dtype_of, refuse_oversized, refuse_unknown, required, text, whole

# A problem holds each of these only where it differs from its default, so a plain GEMM has one key.
OPTION_DEFAULTS: dict[str, Expr] = {
    "dtype_b": "$dtype",
    "dtype_c": "$dtype",
    "scaling": "none",
    "bias": False,
    "activation": "none",
}
ACTIVATIONS = ("none", "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "clamp")
SCALE = re.compile(r"none|tensor|row|[1-9]\d{0,5}x[1-9]\d{0,5}")
LEADING_DIMENSIONS = ("lda", "ldb", "ldc", "ldd")
_PLAIN_KEYS = ("op", "dtype", "m", "n", "k", "batch", "trans", *LEADING_DIMENSIONS)
_PLAIN = frozenset(_PLAIN_KEYS)


def parse(raw: Mapping[str, Any]) -> Problem:
    plain = _PLAIN.issuperset(raw)
    if not plain:
        refuse_unknown(raw, (*_PLAIN_KEYS, "dtype_a", *OPTION_DEFAULTS))
    trans = raw.get("trans", "NN")
    if not isinstance(trans, str) or trans.upper() not in ("NN", "NT", "TN", "TT"):
        raise InputError(f"trans must be NN, NT, TN or TT, not {brief(trans)}", "trans")
    m, n, k = (whole(required(raw, name), name) for name in "mnk")
    batch = whole(raw.get("batch", 1), "batch")
    refuse_oversized("m", batch * m * n, batch * m * k, batch * n * k)
    strides = {name: whole(raw[name], name) for name in LEADING_DIMENSIONS if name in raw}
    dtype = dtype_of(raw, "dtype" if raw.get("dtype_a") is None else "dtype_a")
    options = {} if plain else _options({name: v for name, v in raw.items() if v is not None}, dtype)
    fields = {"op": "gemm", "dtype": dtype, "m": m, "n": n, "k": k, "batch": batch, "trans": trans.upper()}
    fields |= strides | options
    return Problem(canonical_json(fields), fields, _variables, tuple(options))


def _options(raw: Mapping[str, Any], dtype_a: str) -> dict[str, Scalar]:
    """`dtype` is the type of each operand that states none of its own."""
    options: dict[str, Scalar] = {}
    for name in ("dtype_b", "dtype_c"):
        if (dtype := dtype_of(raw, next(key for key in (name, "dtype", "dtype_a") if key in raw))) != dtype_a:
            options[name] = dtype
    if "scaling" in raw and (scaling := _scaling(text(raw, "scaling"))) != "none":
        options["scaling"] = scaling
    if raw.get("bias", False) not in (False, True):
        raise InputError(f"bias must be true or false, not {brief(raw['bias'])}", "bias")
    if raw.get("bias"):
        options["bias"] = True
    if "activation" in raw:
        activation = text(raw, "activation").lower().replace("swish", "silu")
        if activation not in ACTIVATIONS:
            known = ", ".join(ACTIVATIONS)
            raise InputError(f"unknown activation {brief(activation)}: use one of {known}", "activation")
        if activation != "none":
            options["activation"] = activation
    return options


def _scaling(spelling: str) -> str:
    """What shares one scale in A, then a slash and the same for B, unless they agree."""
    sides = spelling.lower().replace(" ", "").split("/")
    if len(sides) > 2 or not all(map(SCALE.fullmatch, sides)):
        raise InputError(
            f"unknown scaling {brief(spelling)}: use none, tensor, row or a block such as 1x128, "
            "or one for A and one for B, as in 1x128/128x128",
            "scaling",
        )
    return "/".join(dict.fromkeys(sides))


def _variables(gemm: Mapping[str, Any]) -> dict[str, Scalar]:
    """`bytes` leaves out scales and the bias, which are small."""
    m, n, k, batch, dtype = gemm["m"], gemm["n"], gemm["k"], gemm["batch"], gemm["dtype"]
    return {
        **gemm,
        "trans_a": gemm["trans"][0] == "T",
        "trans_b": gemm["trans"][1] == "T",
        "element_bytes": element_bytes(dtype),
        "flops": 2 * batch * m * n * k,
        "bytes": size_in_bytes(dtype, batch * m * k)
        + size_in_bytes(gemm.get("dtype_b", dtype), batch * k * n)
        + size_in_bytes(gemm.get("dtype_c", dtype), batch * m * n),
    }
