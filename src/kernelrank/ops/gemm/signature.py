"""What problem.py does to a GEMM, as expressions."""

from collections.abc import Iterable

from kernelrank.core.records.dtypes import CANONICAL, ELEMENT_BITS
from kernelrank.core.records.problem import MAX_ELEMENTS
from kernelrank.core.records.signature import Field, Signature, bytes_formula, define
from kernelrank.ops.gemm.problem import ACTIVATIONS, LEADING_DIMENSIONS, OPTION_DEFAULTS, SCALE

_TRANS = ("NN", "NT", "TN", "TT")


def signature(texts: Iterable[str]) -> Signature:
    """`texts` hold the scalings that a model tells apart. Their number has no end, so no other is checked."""
    scalings = {
        spelling: text
        for text in ("none", *texts)
        if all(map(SCALE.fullmatch, text.split("/")))
        for spelling in (text, text if "/" in text else f"{text}/{text}")
    }
    activations = {name: name for name in ACTIVATIONS} | {"swish": "silu"}
    fields = (
        Field("dtype", "text", spellings=CANONICAL, usual=tuple(ELEMENT_BITS)),
        *(Field(name, "whole", 1) for name in "mnk"),
        Field("batch", "whole", 1, note="0 stands for 1"),
        Field(
            "trans", "text", spellings={x.lower(): x for x in _TRANS}, usual=_TRANS, note="null stands for NN"
        ),
        *(Field(name, "whole", 1, note="0 if it is not stated") for name in LEADING_DIMENSIONS),
        *(Field(f"dtype_{x}", "text", spellings=CANONICAL, note="null stands for dtype") for x in "abc"),
        Field("scaling", "text", spellings=scalings, open=True, note="null stands for none"),
        Field("bias", "flag"),
        Field("activation", "text", spellings=activations, note="null stands for none"),
    )
    formulas = {name: f"given.{name}" for name in ("m", "n", "k", *LEADING_DIMENSIONS)}
    formulas |= {
        "op": "'gemm'",
        "dtype": "value_or_default(given.dtype_a, given.dtype)",
        "batch": "value_or_default(given.batch, 1)",
        "trans": "value_or_default(given.trans, 'NN')",
        "trans_a": "trans in ['TN', 'TT']",
        "trans_b": "trans in ['NT', 'TT']",
        "element_bytes": bytes_formula("dtype"),
        "flops": "2 * (batch * m * n) * k",
        "bias": "true if given.bias else null",
    }
    formulas |= {x: f"given.{x} if given.{x} != 'none' else null" for x in ("scaling", "activation")}
    sizes = ["ceil_div(element_bytes * (batch * m * k), 1)"]
    for name, elements in (("dtype_b", "batch * k * n"), ("dtype_c", "batch * m * n")):
        stated = f"value_or_default(given.{name}, value_or_default(given.dtype, dtype))"
        formulas[name] = f"{stated} if {stated} != dtype else null"
        sizes.append(f"ceil_div(({bytes_formula(stated)}) * ({elements}), 1)")
    largest = "max(batch * m * n, batch * m * k, batch * n * k)"
    formulas["bytes"] = " + ".join(sizes)
    formulas["valid"] = (
        f"present(dtype) * ({largest} / 1024 <= {MAX_ELEMENTS // 1024})"  # a literal is below 1e15
    )
    variables = define(formulas)
    return Signature("gemm", fields, variables, variables.pop("valid"), tuple(OPTION_DEFAULTS))
