"""PyTorch's own call for a built-in operation, as a catalog of one instance: MIOpen, hipBLASLt, cuDNN or cuBLAS.

It takes the tensors of the built-in catalogs, in their shapes.
"""

import importlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from kernelrank.backends.python.catalog import PythonCatalog
from kernelrank.core.errors import InputError
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.parse import parse_problem

try:
    torch = importlib.import_module("torch")
except ImportError:
    raise InputError("the catalog `torch` needs PyTorch: install it, or leave `+torch` out") from None

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_CONV_RULES = ["channels_last", *(f"pad_{axis} == pad_end_{axis}" for axis in "dhw")]
_GEMM_RULES = [f"value_or_default({name}, m) == m" for name in ("ldc", "ldd")]
_VERSION = 1  # raise it with any change here that moves times

Sizes = Mapping[str, Any]


def _random(sizes: Sizes, *extents: str) -> Any:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.randn([sizes[name] for name in extents], device=device, dtype=_TYPES[sizes["dtype"]])


def _wide(tensor: Any) -> Any:
    return tensor.double() if tensor.dtype == torch.float32 else tensor.float()


def _sizes(problem: Sizes) -> Sizes:
    return {**parse_problem(problem).variables, **problem, "cg": problem["c"] // problem["groups"]}


def _gemm_inputs(problem: Sizes) -> tuple[Any, ...]:
    first, second = problem["trans"]
    sizes = {
        "lda": problem["k" if first == "T" else "m"],
        "ldb": problem["n" if second == "T" else "k"],
        **problem,
    }
    a = _random(sizes, "batch", "m" if first == "T" else "k", "lda")
    b = _random(sizes, "batch", "k" if second == "T" else "n", "ldb")
    return a, b, a.new_empty(sizes["batch"], sizes["n"], sizes["m"])


def _gemm(a: Any, b: Any, c: Any, *, problem: Sizes, library: str = "") -> Any:
    """PyTorch is row-major, so it computes the transpose of c, in the same memory order."""
    a, b, out = map(torch.as_tensor, (a, b, c))
    (first, second), m, n, k = problem["trans"], problem["m"], problem["n"], problem["k"]
    left, right = (
        b[..., :n].mT if second == "T" else b[..., :k],
        a[..., :k].mT if first == "T" else a[..., :m],
    )
    if len(out) == 1:
        torch.mm(left[0], right[0], out=out[0])
    else:
        torch.bmm(left, right, out=out)
    return c


def _gemm_reference(a: Any, b: Any, c: Any, *, problem: Sizes) -> Any:
    return c.copy_(_gemm(_wide(a), _wide(b), _wide(c), problem=problem))


_SHAPES = {
    "x": ("n", "di", "hi", "wi", "c"),
    "w": ("k", "z", "y", "x", "cg"),
    "y": ("n", "do", "ho", "wo", "k"),
}
_GIVEN = {"conv_fwd": "xw", "conv_dgrad": "yw", "conv_wgrad": "xy"}


def _conv_inputs(problem: Sizes) -> tuple[Any, ...]:
    sizes = _sizes(problem)
    return tuple(_random(sizes, *_SHAPES[name]) for name in _GIVEN[problem["op"]])


def _convolve(first: Any, second: Any, problem: Sizes, search: bool) -> Any:
    """1-D goes in as 2-D, since PyTorch has no channels-last for it."""
    op, rank = problem["op"], max(len(problem["input"]), 2)
    given = dict(zip(_GIVEN[op], map(torch.as_tensor, (first, second)), strict=True))
    (absent,) = _SHAPES.keys() - given.keys()  # the backward call reads only its shape and its layout
    given[absent] = given[_GIVEN[op][0]].new_empty([problem[name] for name in _SHAPES[absent]])
    x, w, y = ((given[name] if rank == 3 else given[name][:, 0]).movedim(-1, 1) for name in "xwy")
    options = [[unit, *problem[name]][-rank:] for name, unit in (("stride", 1), ("pad", 0), ("dilation", 1))]
    options += [False, [0] * rank, problem["groups"]]  # type: ignore[list-item]
    usual, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, search
    try:
        if op == "conv_fwd":
            result = torch.convolution(x, w, None, *options)
        else:
            wanted = [op == "conv_dgrad", op == "conv_wgrad", False]
            result = torch.ops.aten.convolution_backward(y, x, w, None, *options, wanted)[wanted.index(True)]
    finally:
        torch.backends.cudnn.benchmark = usual
    return result.movedim(1, -1).contiguous().view(given[absent].shape)


def _conv(first: Any, second: Any, *, sizes: Sizes, library: str) -> Any:
    """The library searches for its best algorithm in the first call on each shape."""
    return _convolve(first, second, sizes, search=True)


def _conv_keywords(problem: Sizes, library: str) -> Sizes:
    return {"sizes": _sizes(problem)}


def _conv_reference(first: Any, second: Any, *, problem: Sizes) -> Any:
    return _convolve(_wide(first), _wide(second), _sizes(problem), search=False)


def conv_operands(problem: Sizes) -> tuple[Any, ...]:
    """The two inputs and an uninitialised output, for kernels that write into the caller's buffer."""
    first, second = _conv_inputs(problem)
    (absent,) = _SHAPES.keys() - set(_GIVEN[problem["op"]])
    return first, second, first.new_empty([_sizes(problem)[name] for name in _SHAPES[absent]])


def conv_into(first: Any, second: Any, out: Any, *, problem: Sizes) -> Any:
    """The reference that goes with `conv_operands`."""
    return out.copy_(_conv_reference(first, second, problem=problem))


def torch_catalog(op: str) -> PythonCatalog:
    if op != "gemm" and op not in CONV_OPS:
        raise InputError(
            f"there is no built-in PyTorch call for {op}: write it as a kr.PythonCatalog, and join that"
        )
    catalog = partial(
        PythonCatalog,
        op,
        [{"library": "torch"}],
        name="torch",
        synchronises=False,
        deterministic=op == "gemm",
        version=f"{_VERSION} {op} {torch.__version__}",
    )
    types = f"dtype in {list(_TYPES)}"
    if op == "gemm":
        return catalog(_gemm_inputs, _gemm, _gemm_reference, serves=[types, *_GEMM_RULES])
    return catalog(_conv_inputs, _conv, _conv_reference, serves=[types, *_CONV_RULES], prepare=_conv_keywords)
