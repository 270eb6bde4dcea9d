"""What the ranker and the reports know of a GEMM."""

from functools import cache

from kernelrank.core.expr.expressions import Expr
from kernelrank.core.records.operation import Formulas, Operation
from kernelrank.ops.gemm.problem import OPTION_DEFAULTS, parse
from kernelrank.ops.gemm.sampling import GemmSampler
from kernelrank.ops.sampling import Sampler
from kernelrank.ops.tiling import alignment

TENSORS = {"gemm": ("a", "b", "c")}
OPTIONS: dict[str, Expr] = {
    "dtype_a": "$dtype",
    **{name: {"value_or_default": [f"${name}", default]} for name, default in OPTION_DEFAULTS.items()},
}
UNRANKED = ("trans",)  # `trans_a` and `trans_b` stand for it

_VIEW = {
    "gemm_m": "m",
    "gemm_n": "n",
    "gemm_k": "k",
    "gemm_count": "batch",
    "run_k": "k",
    "align_m": alignment("m"),
}


@cache
def declared(name: str) -> Operation:
    least = parse({"op": name, "dtype": "fp32", "m": 1, "n": 1, "k": 1})
    return Operation(name, list(least.variables), features=_VIEW)


def sampler(name: str) -> Sampler:
    return GemmSampler()


def baseline_features(name: str) -> Formulas:
    return {
        "intensity": "flops / bytes",
        "a_elements": "batch * m * k",
        "b_elements": "batch * n * k",
        "c_elements": "batch * m * n",
    }
