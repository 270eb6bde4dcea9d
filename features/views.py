"""A problem seen as `gemm_count` matrix products of `gemm_m` x `gemm_n` x `gemm_k`, which is what tiles cut up."""

from kernelrank.ops.conv.problem import CONV_OPS

Formulas = dict[str, str | tuple[str, ...]]


def alignment(extent: str) -> str:
    """The largest power of two, up to 128, that divides `extent`."""
    return " ".join(f"{2**i} if divisible({extent}, {2**i}) else" for i in range(7, 0, -1)) + " 1"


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

_NAMED: Formulas = {
    "gemm_m": ("m", "M"),
    "gemm_n": ("n", "N"),
    "gemm_k": ("k", "K"),
    "gemm_count": ("batch", "batch_count", "1"),
    "run_k": "gemm_k",
    "align_m": alignment("gemm_m"),
}


def view(op: str) -> Formulas:
    """`run_k` is the stretch of K that is contiguous in memory, which a K tile cannot cross.

    `align_m` is there where M can run along memory, as pixels never do.
    """
    return _CONV | _VIEWS[op] if op in CONV_OPS else _NAMED
