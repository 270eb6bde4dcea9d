"""Convolutions from fields under our own flat names, and back to flat columns."""

import re
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem, Scalar
from kernelrank.formats import spellings
from kernelrank.formats.cells import squash
from kernelrank.formats.fields import Defaults, Record, dtype_of, field_value, is_true, whole
from kernelrank.formats.spellings import AXES, DGRAD, FWD, WGRAD
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.parse import parse_problem

# A transposed convolution's forward pass is the data gradient of the plain one with input and output swapped.
_TRANSPOSED = {FWD: DGRAD, DGRAD: FWD, WGRAD: WGRAD}
_LAYOUTS = {
    **dict.fromkeys(("NLC", "NWGC", "NHWGC", "NDHWGC", "CHANNELSLAST", "CHANNELSLAST3D"), "NHWC"),
    **dict.fromkeys(("NCL", "NGCW", "NGCHW", "NGCDHW", "CHANNELSFIRST", "CONTIGUOUSFORMAT"), "NCHW"),
}
_DEFAULTS = {"stride": 1, "pad": 0, "dilation": 1, "output_pad": 0}


def conv_ops(fields: Record, defaults: Defaults) -> tuple[tuple[str, ...], bool]:
    """The operations that the fields ask for, and whether they describe a transposed convolution."""
    variant = str(fields.get("variant", ""))
    _, named, transposed = spellings.parse_op(str(fields.get("op", variant)))
    transposed = transposed or squash(variant) == "trans" or spellings.parse_op(variant)[2]
    transposed = transposed or ("transposed" in fields and is_true(fields["transposed"], "transposed"))
    if "grads" in fields:
        grads = fields["grads"]
        wanted = grads if isinstance(grads, list | tuple) else re.findall(r"\w+", str(grads))
        ops = tuple(
            op for grad in wanted if squash(str(grad)) != "dbias" for op in spellings.parse_direction(grad)
        )
    elif "forw" in fields:
        ops = spellings.parse_mask(whole(fields["forw"]))
    elif named or "direction" in fields:
        ops = spellings.parse_direction(named or fields["direction"])
        if (
            named
            and "direction" in fields
            and not set(ops) & {*spellings.parse_direction(fields["direction"])}
        ):
            raise InputError(f"op {brief(named)} and direction {brief(fields['direction'])} disagree", "op")
    elif defaults.op and (asked := spellings.parse_op(defaults.op)[1]):
        return spellings.parse_direction(asked), transposed
    else:
        defaults.notes["no direction is stated, so it was taken as forward: --op names another"] += 1
        ops = (FWD,)
    if not ops:
        raise InputError("grads names no gradient of the input or the weights", "grads")
    return tuple(_TRANSPOSED[op] for op in ops) if transposed else ops, transposed


def _listed(value: Any, name: str) -> list[int]:
    """`3`, `[3, 3]`, `3x3` or `(3, 3)`."""
    items = re.split(r"[\sxX×,;]+", value.strip("[]() ,")) if isinstance(value, str) else value
    numbers = [whole(item) for item in (items if isinstance(items, list | tuple) else [items])]
    if not numbers or any(type(number) is not int for number in numbers):
        raise InputError(f"{name} must be whole numbers, not {brief(value)}", name)
    return numbers


def _from_tensors(fields: Record) -> Record:
    """Whole shapes, as frameworks print them: N, C, H, W with K, C/g, R, S, or both with the channels last."""
    x, w = _listed(fields.get("input"), "input"), _listed(fields["weight"], "weight")
    groups, readings = whole(fields.get("groups", 1)), []
    if len(x) == len(w) > 2 and type(groups) is int and not conv_ops(fields, Defaults())[1]:
        for channels, spatial in ((1, slice(2, None)), (-1, slice(1, -1))):
            if x[channels] == w[channels] * groups:
                readings.append(
                    {"n": x[0], "c": x[channels], "k": w[0], "input": x[spatial], "filter": w[spatial]}
                )
    if not readings:
        raise InputError(
            f"input {brief(x)} and weight {brief(w)} are not the tensors of a plain convolution", "weight"
        )
    if readings[0] != readings[-1]:
        raise InputError(
            "input and weight read with the channels first or last: give n, c, k and filter", "weight"
        )
    return {name: value for name, value in fields.items() if name != "output"} | readings[0]


def _rank(fields: Record) -> int:
    if "spatial_dims" in fields:
        if (rank := whole(fields["spatial_dims"])) not in (1, 2, 3):
            raise InputError(f"spatial_dims must be 1, 2 or 3, not {brief(rank)}", "spatial_dims")
        return int(rank)
    if named := re.search("([123])d", str(fields.get("op", "")).lower()):
        return int(named[1])
    if "input" in fields:
        extents = _listed(fields["input"], "input")
        return len(extents) if len(extents) > 1 or isinstance(fields["input"], list | tuple) else 2
    # Tables that mix 2-D and 3-D give 2-D rows a depth of 1, or of 0.
    deep = any(whole(fields.get(name, 1)) not in (0, 1) for name in ("di", "z"))
    if deep or ("di" in fields and "D" in str(fields.get("layout")).upper()):
        return 3
    return 2 if "hi" in fields else 1


def _axes(fields: Record, name: str, rank: int, default: list[int] | None) -> list[int] | None:
    """One list of a convolution, from the list, from one number for all axes, or from a column for each."""
    values: list[Any] = [None] * rank
    if name in fields:
        values = _listed(fields[name], name)
        if len(values) == 1 and not (name == "input" and isinstance(fields[name], list | tuple)):
            values = values * rank
        if len(values) != rank:
            fix = ": give the two sides as pad and pad_end" if name == "pad" else ""
            raise InputError(f"{name} must list {rank} numbers, not {brief(fields[name])}{fix}", name)
    for axis, flat in enumerate(AXES[name][-rank:]):
        if (value := fields.get(flat)) is not None:
            value = value if type(value) is int else whole(value)
            if type(value) is not int:
                raise InputError(f"{flat} must be a whole number, not {brief(fields[flat])}", flat)
            if values[axis] not in (None, value):
                raise InputError(f"{name} and {flat} differ: remove one", flat)
            values[axis] = value
    if None not in values:
        return values
    if default is None and name != "output":
        raise InputError(f"it has no {AXES[name][values.index(None) - rank]} (an extent of the {name})", name)
    return default and [fill if value is None else value for value, fill in zip(values, default, strict=True)]


def _spans(conv: Record) -> list[int]:
    return [d * (f - 1) + 1 for f, d in zip(conv["filter"], conv["dilation"], strict=True)]


def _padding(fields: Record, conv: Record, defaults: Defaults) -> tuple[Any, Any]:
    rank = len(conv["input"])
    named = squash(fields["pad"]) if isinstance(fields.get("pad"), str) else ""
    mode = named if named.isalpha() else squash(str(fields.get("pad_mode", "default")))
    if mode == "valid":
        return [0] * rank, [0] * rank
    if mode in ("same", "sameupper", "samelower"):
        axes = zip(conv["input"], _spans(conv), conv["stride"], strict=True)
        totals = [max(span - (i % max(s, 1) or s), 0) for i, span, s in axes]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return (more, less) if mode == "samelower" else (less, more)
    if mode not in ("default", "notset", "explicit", "zeros"):
        raise InputError(f"unknown padding {brief(mode)}: give pad and pad_end as numbers", "pad")
    pad = _axes(fields, "pad", rank, [0] * rank)
    pad_end = _axes(fields, "pad_end", rank, pad)
    ends = ("pad_end", *AXES["pad_end"])
    if (
        "causal" in fields
        and is_true(fields["causal"], "causal")
        and not any(name in fields for name in ends)
    ):
        assert pad is not None
        if rank > 1 or pad[0] not in (0, _spans(conv)[0] - 1):
            raise InputError(
                "it is causal, but does not say how each side is padded: give pad and pad_end", "pad"
            )
        defaults.notes["a causal 1-D convolution was padded only before its input"] += 1
        return [_spans(conv)[0] - 1], [0]
    return pad, pad_end


def _layout(fields: Record, defaults: Defaults) -> str:
    if "layout" not in fields and defaults.layout is None:
        defaults.notes["no layout is stated, so it was taken as channels-last: --layout names another"] += 1
    layout = str(fields.get("layout", defaults.layout or "NHWC"))
    return _LAYOUTS.get(squash(layout).upper().removeprefix("TORCH"), layout)


def conv_problems(fields: Record, defaults: Defaults) -> list[Problem]:
    """From fields under our own flat names, lists, or both."""
    fields = _from_tensors(fields) if "weight" in fields else fields
    rank = _rank(fields)
    conv: dict[str, Any] = {name: whole(fields[name]) for name in ("n", "c", "k", "groups") if name in fields}
    for name in ("input", "filter", "stride", "dilation"):
        conv[name] = _axes(fields, name, rank, [_DEFAULTS[name]] * rank if name in _DEFAULTS else None)
    conv["pad"], conv["pad_end"] = _padding(fields, conv, defaults)
    ops, transposed = conv_ops(fields, defaults)
    if transposed:
        extra = _axes(fields, "output_pad", rank, [0] * rank) or []
        axes = zip(
            conv["input"], conv["stride"], conv["pad"], conv["pad_end"], _spans(conv), extra, strict=True
        )
        output, conv["input"] = conv["input"], [(i - 1) * s - p - e + f + o for i, s, p, e, f, o in axes]
        conv["c"], conv["k"] = conv.get("k"), conv.get("c")
    else:
        output = _axes(fields, "output", rank, None)
    conv |= {"layout": _layout(fields, defaults), "dtype": dtype_of(fields, defaults)}
    gradient = {"dtype_dw": field_value("dtype_dw", fields["dtype_dw"])} if "dtype_dw" in fields else {}
    problems = [parse_problem({"op": op, **conv, **(gradient if op == WGRAD else {})}) for op in ops]
    if output:
        axes = zip(conv["input"], conv["pad"], conv["pad_end"], _spans(conv), conv["stride"], strict=True)
        if output != (outputs := [(i + p + e - f) // s + 1 for i, p, e, f, s in axes]):
            fix = "check its output padding" if transposed else "if the padding is asymmetric, give pad_end"
            raise InputError(
                f"it states an output of {output}, but its extents give {outputs}: {fix}", "output"
            )
    return problems


def flatten(problem: Problem) -> dict[str, Scalar]:
    """A column for each number. A convolution has only the axes of its rank."""
    if problem.op not in CONV_OPS:
        return dict(problem.fields)
    rank = len(problem.fields["input"])
    flat: dict[str, Scalar] = {}
    for name, value in problem.fields.items():
        if name == "n":
            flat["spatial_dims"] = rank
        flat.update(zip(AXES[name][-rank:], value, strict=True) if name in AXES else [(name, value)])
    return flat
