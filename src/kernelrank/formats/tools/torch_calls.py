"""The convolutions and GEMMs among PyTorch's operator calls, as its profiler records their arguments.

A GEMM is the BLAS call that PyTorch makes, with the operands and so m and n exchanged. It therefore equals the
one in TunableOp's and hipBLASLt's logs of the same run.
"""

import ast
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.problem import Problem
from kernelrank.formats.convolutions import conv_problems
from kernelrank.formats.fields import Defaults
from kernelrank.formats.gemms import gemm_problem
from kernelrank.formats.reading import expecting
from kernelrank.formats.spellings import parse_dtype

_CONV = "x w bias stride pad dilation transposed output_pad groups"
# The arguments of the operators that run a kernel.
_KERNELS = {
    "mm": "a b out_dtype",
    "bmm": "a b out_dtype",
    "_int_mm": "a b",
    "addmm": "added a b",
    "baddbmm": "added a b",
    "_addmm_activation": "added a b beta alpha gelu",
    "_scaled_mm": "a b scale_a scale_b bias scale_out out_dtype",
    "_scaled_mm_v2": "a b scale_a _ _ scale_b _ _ bias out_dtype",
    "convolution": _CONV,
    "_convolution": _CONV,
    "convolution_backward": "dy x w bias stride pad dilation transposed output_pad groups mask",
    "miopen_convolution": "x w bias pad stride dilation groups",
    "miopen_depthwise_convolution": "x w bias pad stride dilation groups",
    "miopen_convolution_transpose": "x w bias pad output_pad stride dilation groups",
    "cudnn_convolution": "x w pad stride dilation groups",
    "cudnn_convolution_transpose": "x w pad output_pad stride dilation groups",
    "_conv_depthwise2d": "x w _ bias stride pad dilation",
}
# And of those that only call one of the above.
_WRAPPERS = {"linear": "a weight bias", "matmul": "a b"}
_WRAPPERS |= {f"conv{rank}d": "x w bias stride pad dilation groups" for rank in (1, 2, 3)}
_WRAPPERS |= {
    f"conv_transpose{rank}d": "x w bias stride pad output_pad groups dilation" for rank in (1, 2, 3)
}
RECORDED = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
_OLDER_SCALED = "a b bias out_dtype scale_a scale_b"  # before PyTorch 2.5
_OTHERS = re.compile(r"\w+::\w*(gemm|grouped_mm|addbmm|convolution)\w*")
_TYPE_CODES = {
    5: "fp16",
    6: "fp32",
    7: "fp64",
    15: "bf16",
    23: "bf8",
    24: "fp8",
    25: "bf8_fnuz",
    26: "fp8_fnuz",
}


class Argument(NamedTuple):
    """`value` is the text of a scalar or of a list of them. `strides` are empty where they were not recorded."""

    sizes: Sequence[Any] = ()
    dtype: str = ""
    strides: Sequence[int] = ()
    value: str = ""


def runs_kernel(name: str) -> bool:
    return name.removeprefix("aten::") in _KERNELS


def matters(name: str) -> bool:
    """Whether the operator is a convolution or a GEMM, even one that `problems_of` does not know."""
    return runs_kernel(name) or name.removeprefix("aten::") in _WRAPPERS or bool(_OTHERS.fullmatch(name))


def literal(text: Any) -> Any:
    """The lists and tuples that Python printed as `text`."""
    try:
        return ast.literal_eval(text) if isinstance(text, str) and text else text or ()
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(f"{brief(text)} is not a list of numbers") from None


def problems_of(name: str, recorded: Sequence[Any], defaults: Defaults) -> list[Problem]:
    """`recorded` holds the profiler's values for `RECORDED`."""
    operator = name.removeprefix("aten::")
    if not (names := (_KERNELS | _WRAPPERS).get(operator)):
        raise InputError(f"the arguments of {brief(name)} are not known")
    if not recorded[0]:
        raise InputError("it has no shapes: profile with record_shapes=True")
    with expecting(f"the arguments of {name}"):
        lists = [literal(some) or [usual] * 20 for some, usual in zip(recorded, Argument(), strict=True)]
        arguments = [Argument(*parts) for parts in zip(*lists, strict=False)]
        if operator == "_scaled_mm" and (arguments[3].dtype in ("", "Scalar")):
            names = _OLDER_SCALED
        call = dict(zip(names.split(), arguments, strict=False))
        return conv(operator, call, defaults) if "x" in call else [gemm(operator, call, defaults)]


def _is_packed(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    return all(
        size == 1 or step == math.prod(sizes[i + 1 :])
        for i, (size, step) in enumerate(zip(sizes, strides, strict=True))
    )


def _operand(matrix: Argument, defaults: Defaults) -> tuple[bool, int]:
    """Whether it is column-major, and its leading dimension. PyTorch packs a copy of one that is neither."""
    if not matrix.strides:
        defaults.notes[
            "no strides are recorded, so tensors were taken as contiguous, and transposes may be wrong"
        ] += 1
        return False, 0
    (rows, columns), (down, across) = matrix.sizes[-2:], matrix.strides[-2:]
    if _is_packed((rows, columns), (down, across)):
        return False, 0
    return (
        (True, across) if down == 1 and across >= rows else (False, down * (across == 1 and down >= columns))
    )


def _scaling(scale: Argument, rows: int, k: int) -> str:
    sizes = scale.sizes[0] if scale.dtype == "TensorList" else scale.sizes
    blocks = {rows * -(-k // size): f"1x{size}" for size in (16, 32, 128)} | {
        -(-rows // 128) * -(-k // 128): "128x128"
    }
    if not (
        found := "1x32"
        if "e8m0" in scale.dtype
        else (blocks | {rows: "row", 1: "tensor"}).get(math.prod(sizes))
    ):
        raise InputError(f"scales of the shape {brief(list(sizes))} are of no kind that we know")
    return found


def gemm(operator: str, call: dict[str, Argument], defaults: Defaults) -> Problem:
    a = call["a"]
    if weight := call.get("weight"):
        call["b"] = Argument(weight.sizes[::-1], weight.dtype, weight.strides[::-1] or (1, weight.sizes[1]))
    b = call["b"]
    if len(b.sizes) == 2 < len(a.sizes):  # the leading extents are folded into the rows
        a = Argument((math.prod(a.sizes[:-1]), a.sizes[-1]), a.dtype, (a.sizes[-1], 1))
    if min(len(a.sizes), len(b.sizes)) < 2 or a.sizes[-1] != b.sizes[-2]:
        raise InputError(f"{brief(list(a.sizes))} by {brief(list(b.sizes))} is not a product of matrices")
    (rows, k), columns, packing = a.sizes[-2:], b.sizes[-1], 1 + (parse_dtype(a.dtype) == "fp4")
    fields: dict[str, Any] = {"m": columns, "n": rows, "k": k * packing, "dtype": b.dtype, "dtype_b": a.dtype}
    fields["batch"] = max(math.prod(a.sizes[:-2]), math.prod(b.sizes[:-2]))
    for side, matrix in (("a", b), ("b", a)):
        fields[f"trans_{side}"], leading = _operand(matrix, defaults)
        fields[f"ld{side}"] = leading * packing
    if "scale_a" in call and call["scale_a"].dtype:
        sides = _scaling(call["scale_b"], columns, k * packing), _scaling(call["scale_a"], rows, k * packing)
        fields["scaling"] = "/".join(sides)
    code = call.get("out_dtype", Argument()).value
    fields["dtype_c"] = "int32" if operator == "_int_mm" else _TYPE_CODES[int(code)] if code else a.dtype
    added = call.get("added") or call.get("bias") or Argument()
    fields["bias"] = len(added.sizes) == 1 or (
        len(added.sizes) == 2 and (added.sizes[0] == 1 or 0 in added.strides[:1])
    )
    if "gelu" in call:
        fields["activation"] = "gelu_tanh" if call["gelu"].value == "True" else "relu"
    return gemm_problem(fields, defaults)


def conv(operator: str, call: dict[str, Argument], defaults: Defaults) -> list[Problem]:
    """Channels-last strides of the input or of the weights make the whole convolution channels-last."""
    x, w = call["x"], call["w"]
    settings = ("stride", "pad", "dilation", "output_pad", "groups", "transposed", "mask")
    if not all(call[name].value for name in settings if name in call):
        raise InputError("its stride and padding were not recorded: profile with PyTorch 2.1 or later")
    fields: dict[str, Any] = {"groups": x.sizes[1] if operator == "_conv_depthwise2d" else 1}
    fields |= {name: literal(call[name].value) for name in settings if name in call}
    transposed = fields.setdefault("transposed", "transpose" in operator)
    fields |= {"n": x.sizes[0], "c": x.sizes[1], "input": list(x.sizes[2:]), "filter": list(w.sizes[2:])}
    fields |= {"k": w.sizes[1] * fields["groups"] if transposed else w.sizes[0], "dtype": x.dtype}
    last = any(t.strides and t.strides[1] == 1 and not _is_packed(t.sizes, t.strides) for t in (x, w))
    fields["layout"] = "NHWC" if last else "NCHW" if x.strides else defaults.layout or "NCHW"
    if not x.strides and not defaults.layout:
        defaults.notes[
            "no strides are recorded, so the layout was taken as NCHW: --layout names another"
        ] += 1
    mask = fields.pop("mask", None)
    fields["grads"] = (
        ["fwd"] if mask is None else [op for op, on in zip(("dgrad", "wgrad"), mask, strict=False) if on]
    )
    return conv_problems(fields, defaults) if fields["grads"] else []
