"""A convolution's fields, and the variables that follow from them."""

import math
from collections.abc import Mapping
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import canonical_json
from kernelrank.core.records.dtypes import element_bytes
from kernelrank.core.records.problem import MAX_EXTENT, Problem, Scalar
from kernelrank.ops.fields import dtype_of, refuse_oversized, refuse_unknown, required, text, whole

CONV_OPS = ("conv_fwd", "conv_dgrad", "conv_wgrad")

_CONV_KEYS = ("op", "dtype", "layout", "n", "c", "k", "input", "filter")
_CONV_OPTIONS = ("groups", "stride", "pad", "pad_end", "dilation")
_CONV_KNOWN = frozenset(_CONV_KEYS + _CONV_OPTIONS)
_SEQUENCES = (list, tuple)
CHANNELS_LAST = ("NWC", "NHWC", "NDHWC")
CHANNELS_FIRST = ("NCW", "NCHW", "NCDHW")


def parse(raw: Mapping[str, Any]) -> Problem:
    if "dtype_dw" in raw:
        return _with_gradient_type(raw)
    fields = _conv(raw)
    return Problem(_conv_key(fields), fields, _conv_variables)


def _with_gradient_type(raw: Mapping[str, Any]) -> Problem:
    """A wgrad may accumulate dW in fp32 whatever its inputs. A problem says so only where they differ."""
    plain = parse({name: value for name, value in raw.items() if name != "dtype_dw"})
    if raw["dtype_dw"] is None or dtype_of(raw, "dtype_dw") == plain.fields["dtype"]:
        return plain
    if plain.op != "conv_wgrad" or dtype_of(raw, "dtype_dw") != "fp32":
        raise InputError(
            "dtype_dw must be fp32, and is only for conv_wgrad: correct or remove it", "dtype_dw"
        )
    fields = {**plain.fields, "dtype_dw": "fp32"}
    return Problem(canonical_json(fields), fields, _with_gradient_variables, ("dtype_dw",))


def _with_gradient_variables(conv: Mapping[str, Any]) -> dict[str, Scalar]:
    values = _conv_variables(conv)
    weights = conv["k"] * conv["c"] // conv["groups"] * math.prod(conv["filter"])
    more = math.ceil(weights * (4 - element_bytes(conv["dtype"])))
    return values | {"dtype_dw": conv["dtype_dw"], "bytes": int(values["bytes"]) + more}


def _per_axis(value: Any, name: str, rank: int, least: int = 1) -> list[int]:
    if not isinstance(value, _SEQUENCES) or len(value) != rank:
        raise InputError(
            f"{name} must list {rank} numbers, one for each extent of input, not {brief(value)}", name
        )
    for item in value:
        if type(item) is not int or not least <= item <= MAX_EXTENT:
            return [whole(item, name, least) for item in value]
    return list(value)


def _layout(raw: Mapping[str, Any], rank: int) -> str:
    layout = text(raw, "layout").upper()
    for family in (CHANNELS_LAST, CHANNELS_FIRST):
        if layout in family:
            return family[rank - 1]
    if sorted(layout) != sorted(CHANNELS_FIRST[rank - 1]):
        usual = f"{CHANNELS_LAST[rank - 1]} or {CHANNELS_FIRST[rank - 1]}"
        raise InputError(f"unknown layout {brief(layout)}: use {usual}", "layout")
    return layout


def _outputs(conv: Mapping[str, Any]) -> list[int]:
    taps = conv["filter"], conv["stride"], conv["pad"], conv["pad_end"], conv["dilation"]
    return list(map(_output, conv["input"], *taps))


def _output(extent: int, taps: int, stride: int, pad: int, pad_end: int, dilation: int) -> int:
    return (extent + pad + pad_end - dilation * (taps - 1) - 1) // stride + 1


def _conv_key(conv: Mapping[str, Any]) -> str:
    """What `canonical_json` gives, in half the time: parsing a convolution is a part of every sort."""
    return (
        f'{{"c":{conv["c"]},"dilation":{conv["dilation"]},"dtype":"{conv["dtype"]}","filter":{conv["filter"]},'
        f'"groups":{conv["groups"]},"input":{conv["input"]},"k":{conv["k"]},"layout":"{conv["layout"]}",'
        f'"n":{conv["n"]},"op":"{conv["op"]}","pad":{conv["pad"]},"pad_end":{conv["pad_end"]},'
        f'"stride":{conv["stride"]}}}'
    ).replace(" ", "")


def _conv(raw: Mapping[str, Any]) -> dict[str, Any]:
    if not _CONV_KNOWN.issuperset(raw):
        refuse_unknown(raw, _CONV_KEYS + _CONV_OPTIONS)
    extents = required(raw, "input")
    if not isinstance(extents, _SEQUENCES) or not 1 <= len(extents) <= 3:
        raise InputError(
            f"input must list 1 to 3 spatial extents, such as [56, 56], not {brief(extents)}", "input"
        )
    rank = len(extents)
    pad = _per_axis(raw.get("pad", [0] * rank), "pad", rank, 0)
    conv: dict[str, Any] = {
        "op": CONV_OPS[CONV_OPS.index(raw["op"])],  # plain text, where the caller's may be an enum
        "dtype": dtype_of(raw),
        "layout": _layout(raw, rank),
        "n": whole(required(raw, "n"), "n"),
        "c": whole(required(raw, "c"), "c"),
        "k": whole(required(raw, "k"), "k"),
        "input": _per_axis(extents, "input", rank),
        "filter": _per_axis(required(raw, "filter"), "filter", rank),
        "groups": whole(raw.get("groups", 1), "groups"),
        "stride": _per_axis(raw.get("stride", [1] * rank), "stride", rank),
        "pad": pad,
        "pad_end": _per_axis(raw.get("pad_end", pad), "pad_end", rank, 0),
        "dilation": _per_axis(raw.get("dilation", [1] * rank), "dilation", rank),
    }
    n, c, k, groups = conv["n"], conv["c"], conv["k"], conv["groups"]
    if c % groups or k % groups:
        raise InputError(
            f"groups ({groups}) must divide both c ({c}) and k ({k}), which are totals", "groups"
        )
    outputs = _outputs(conv)
    if min(outputs) < 1:
        padded = [sum(axis) for axis in zip(conv["input"], pad, conv["pad_end"], strict=True)]
        raise InputError(
            f"filter {conv['filter']} with dilation {conv['dilation']} is larger than the padded input "
            f"{padded}: add padding or use a smaller filter",
            "filter",
        )
    weights = k * (c // groups) * math.prod(conv["filter"])
    refuse_oversized("input", n * c * math.prod(conv["input"]), n * k * math.prod(outputs), weights)
    return conv


def _conv_variables(conv: Mapping[str, Any]) -> dict[str, Scalar]:
    """Every convolution reads as 3-D: the axes that it lacks come first and have extent 1."""
    n, c, k, groups, rank = conv["n"], conv["c"], conv["k"], conv["groups"], len(conv["input"])
    ones, zeros = [1] * (3 - rank), [0] * (3 - rank)
    di, hi, wi = ones + conv["input"]
    do, ho, wo = ones + _outputs(conv)
    z, y, x = ones + conv["filter"]
    stride, dilation = ones + conv["stride"], ones + conv["dilation"]
    pad, pad_end = zeros + conv["pad"], zeros + conv["pad_end"]
    outputs, per_output, size = n * k * do * ho * wo, c // groups * z * y * x, element_bytes(conv["dtype"])
    return {
        "op": conv["op"], "dtype": conv["dtype"], "layout": conv["layout"],
        "n": n, "c": c, "k": k, "groups": groups,
        "di": di, "hi": hi, "wi": wi,
        "do": do, "ho": ho, "wo": wo,
        "z": z, "y": y, "x": x,
        "stride_d": stride[0], "stride_h": stride[1], "stride_w": stride[2],
        "pad_d": pad[0], "pad_h": pad[1], "pad_w": pad[2],
        "pad_end_d": pad_end[0], "pad_end_h": pad_end[1], "pad_end_w": pad_end[2],
        "dilation_d": dilation[0], "dilation_h": dilation[1], "dilation_w": dilation[2],
        "spatial_dims": rank,
        "channels_last": conv["layout"] in CHANNELS_LAST,
        "element_bytes": size,
        "flops": 2 * outputs * per_output,
        "bytes": math.ceil(size * (n * c * di * hi * wi + outputs + k * per_output)),
    }  # fmt: skip
