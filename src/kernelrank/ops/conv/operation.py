"""What the ranker and the reports know of a convolution."""

from functools import cache

from kernelrank.core.expr.expressions import Expr
from kernelrank.core.records.operation import Formulas, Operation
from kernelrank.ops.conv.problem import parse
from kernelrank.ops.conv.sampling import ConvSampler
from kernelrank.ops.sampling import Sampler
from kernelrank.ops.tiling import alignment

TENSORS = {"conv_fwd": ("x", "w", "y"), "conv_dgrad": ("dy", "w", "dx"), "conv_wgrad": ("x", "dy", "dw")}
OPTIONS: dict[str, Expr] = {}
UNRANKED = ("layout",)  # `channels_last` stands for it

_CONV: Formulas = {
    "group_c": "c / groups",
    "group_k": "k / groups",
    "taps": "z * y * x",
    "phases": "stride_d * stride_h * stride_w",
    "pixels_in": "di * hi * wi",
    "pixels_out": "do * ho * wo",
    "depthwise": "groups > 1 and groups == c",
}

# A depthwise kernel has no product to tile. It tiles pixels by channels, across the groups.
_VIEWS: dict[str, Formulas] = {
    "conv_fwd": {
        "gemm_m": "n * pixels_out",
        "gemm_n": "k if depthwise else group_k",
        "gemm_k": "taps * group_c",
        "gemm_count": "1 if depthwise else groups",
        "run_k": "group_c",
    },
    # A strided dgrad is one product for each stride phase, over the taps that reach that phase.
    "conv_dgrad": {
        "gemm_m": "n * ceil_div(di, stride_d) * ceil_div(hi, stride_h) * ceil_div(wi, stride_w)",
        "gemm_n": "c if depthwise else group_c",
        "gemm_k": "taps * group_k / phases",
        "gemm_count": "phases if depthwise else groups * phases",
        "run_k": "group_k",
        "most_taps": "ceil_div(z, stride_d) * ceil_div(y, stride_h) * ceil_div(x, stride_w)",
    },
    "conv_wgrad": {
        "gemm_m": "k if depthwise else group_k",
        "gemm_n": "taps * group_c",
        "gemm_k": "n * pixels_out",
        "gemm_count": "1 if depthwise else groups",
        "run_k": "gemm_k",
        "align_m": alignment("gemm_m"),
    },
}

_REGIMES = {
    "1x1": "max(z, y, x) == 1",
    "strided": "max(stride_d, stride_h, stride_w) > 1",
    "dilated": "max(dilation_d, dilation_h, dilation_w) > 1",
    "grouped": "groups > 1 and groups != c",
    "depthwise": "groups > 1 and groups == c",
}


@cache
def declared(name: str) -> Operation:
    """Its fields are the flat variables that expressions read, in place of the lists of the JSON form."""
    least = parse(
        {"op": name, "dtype": "fp32", "layout": "NWC", "n": 1, "c": 1, "k": 1, "input": [1], "filter": [1]}
    )
    return Operation(name, list(least.variables), features={**_CONV, **_VIEWS[name]}, regimes=_REGIMES)


def sampler(name: str) -> Sampler:
    return ConvSampler()


_BASELINE_VIEWS = {
    "conv_fwd": ("n * output_area", "group_k", "filter_area * group_c"),
    "conv_dgrad": ("n * input_area", "group_c", "filter_area * group_k"),
    "conv_wgrad": ("group_k", "filter_area * group_c", "n * output_area"),
}


def baseline_features(name: str) -> Formulas:
    def divisors(extent: str) -> str:
        return " + ".join(f"divisible({extent}, {2**i})" for i in range(1, 7))

    return {
        "group_c": "c / groups",
        "group_k": "k / groups",
        "filter_area": "z * y * x",
        "input_area": "di * hi * wi",
        "output_area": "do * ho * wo",
        # hipDNN publishes each tensor's element count.
        "input_elements": "n * c * input_area",
        "filter_elements": "k * group_c * filter_area",
        "output_elements": "n * k * output_area",
        **dict(zip(("gemm_m", "gemm_n", "gemm_k"), _BASELINE_VIEWS[name], strict=True)),
        "tiles_128": "groups * ceil_div(gemm_m, 128) * ceil_div(gemm_n, 128)",
        "outputs_per_k": "gemm_m * gemm_n / gemm_k",
        "divisors_c": divisors("group_c"),
        "divisors_k": divisors("group_k"),
        "depthwise": "groups > 1 and groups == c",
        "plain_3x3": "y == 3 and x == 3 and stride_h * stride_w * dilation_h * dilation_w == 1",
        "intensity": "flops / bytes",
    }
