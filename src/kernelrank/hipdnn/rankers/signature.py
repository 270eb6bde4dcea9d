"""Our features as a UHD's signature: problem variables become references into hipDNN's graph."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import DEVICE, KERNEL, Expr, literal, reference, split
from kernelrank.core.expr.infix import parse
from kernelrank.core.expr.simplify import NULL, simplified
from kernelrank.core.records.dtypes import ELEMENT_BITS
from kernelrank.core.records.problem import Scalar
from kernelrank.hipdnn.graphs.graph import ALIASES
from kernelrank.hipdnn.graphs.schema import DTYPE_CODES, NODE, OPERATIONS
from kernelrank.ops.conv.problem import CONV_OPS

# What a ranker costs hipDNN at most, unless the user asks for more. It is about what AMD's own rankers cost.
MOST_TERMS, MOST_TREES = 4000, 500

_OTHER_TYPES = {"conv_wgrad": {"dtype_dw": "dw"}, "gemm": {"dtype_b": "a", "dtype_c": "c"}}
_AXES = {
    "{x}.dims[{tensor}]": (("di", "hi", "wi"), 1),
    "{y}.dims[{tensor}]": (("do", "ho", "wo"), 1),
    "{w}.dims[{tensor}]": (("z", "y", "x"), 1),
    NODE + "stride[{node}]": (("stride_d", "stride_h", "stride_w"), 1),
    NODE + "pre_padding[{node}]": (("pad_d", "pad_h", "pad_w"), 0),
    NODE + "post_padding[{node}]": (("pad_end_d", "pad_end_h", "pad_end_w"), 0),
    NODE + "dilation[{node}]": (("dilation_d", "dilation_h", "dilation_w"), 1),
}


def graph_expressions(op: str, spatial_dims: int | None = None) -> dict[str, Expr]:
    """Each problem variable of `op` in hipDNN's terms. A known `spatial_dims` makes them far smaller."""
    roles = [NODE + role for role in OPERATIONS[op].roles]
    code = f"{_typed_role(op)}.data_type"
    sizes = {
        bits / 8: [DTYPE_CODES[name] for name, own in ELEMENT_BITS.items() if own == bits]
        for bits in (16, 32, 64, 4)
    }
    texts = _conv(roles, spatial_dims) if op in CONV_OPS else _gemm(*roles)
    texts |= {
        "op": repr(op),
        "bytes": "graph.logical_bytes",
        "dtype": _type_name(code),
        "element_bytes": _cases({f"{code} in {codes}": f"{size:g}" for size, codes in sizes.items()}, "1"),
    }
    # Our problems state another tensor's type only where it differs.
    for name, role in _OTHER_TYPES.get(op, {}).items():
        other = f"{NODE}{role}.data_type"
        texts[name] = f"1 / 0 if {other} == {code} else ({_type_name(other)})"
    return {name: parse(text) for name, text in texts.items()}


def _typed_role(op: str) -> str:
    """The tensor whose type is a problem's `dtype`. Our a is hipDNN's B."""
    return NODE + OPERATIONS[op].roles[op == "gemm"]


def _type_name(code: str) -> str:
    return _cases({f"{code} == {number}": repr(name) for name, number in DTYPE_CODES.items()}, "''")


def _cases(values: dict[str, str], otherwise: str) -> str:
    return reduce(
        lambda rest, case: f"({case[1]}) if {case[0]} else {rest}", reversed(values.items()), otherwise
    )


def _conv(roles: list[str], spatial_dims: int | None) -> dict[str, str]:
    if spatial_dims is None:
        each = {rank: _conv(roles, rank) for rank in (2, 3, 1)}
        return {
            name: _cases(
                {f"{roles[0]}.rank == {r + 2}": each[r][name] for r in (2, 3) if each[r][name] != text}, text
            )
            for name, text in each[1].items()
        }
    x, w, y = roles
    # An axis of extent 1 may carry any stride. Where both layouts fit, exactly channels-first strides decide.
    last = " and ".join(f"({t}.dims[1] == 1 or {t}.strides[1] == 1)" for t in roles)
    first = " and ".join(
        f"{t}.strides[{spatial_dims + 1}] == 1 and {t}.strides[1] * {t}.dims[1] == {t}.strides[0]"
        for t in roles
    )
    axes = "DHW"[-spatial_dims:]
    texts = {
        "n": f"{x}.dims[0]",
        "c": f"{x}.dims[1]",
        "k": f"{w}.dims[0]",
        "groups": f"{x}.dims[1] / {w}.dims[1]",
        "spatial_dims": str(spatial_dims),
        # Not graph.flops, which integer tensors lack.
        "flops": f"2 * {y}.numel * ({w}.numel / {w}.dims[0])",
        "channels_last": f"{last} and not ({first})",
        "layout": f"'N{axes}C' if {last} and not ({first}) else 'NC{axes}'",
    }
    for template, (names, absent) in _AXES.items():
        for axis, name in enumerate(names, spatial_dims - 3):
            texts[name] = (
                str(absent) if axis < 0 else template.format(x=x, w=w, y=y, node=axis, tensor=axis + 2)
            )
    return texts


def _gemm(a: str, b: str, c: str) -> dict[str, str]:
    """hipDNN's matrices are row-major, so its rows are our n, and its A and B are our b and a."""

    def from_end(tensor: str, part: str, back: int) -> str:
        ranks = {f"{tensor}.rank == {rank}": f"{tensor}.{part}[{rank - back}]" for rank in (3, 2, 4)}
        return f"({_cases(ranks, f'{tensor}.{part}[{5 - back}]')})"

    n, m, k = from_end(c, "dims", 2), from_end(c, "dims", 1), from_end(a, "dims", 1)
    texts = {"m": m, "n": n, "k": k, "batch": f"{c}.numel / ({m} * {n})", "flops": f"2 * {c}.numel * {k}"}
    for name, tensor in (("a", b), ("b", a), ("c", c)):
        rows, columns, down, across = (
            from_end(tensor, part, i) for part in ("dims", "strides") for i in (2, 1)
        )
        transposed = "false" if name == "c" else f"({down} == 1 and ({across} != 1 or {columns} > 1))"
        texts[f"trans_{name}"] = transposed
        # Our problems state a leading dimension only where it is padded.
        texts[f"ld{name}"] = (
            f"({across} if {across} > {rows} and {columns} > 1 else 1 / 0) if {transposed} "
            f"else ({down} if {down} > {columns} and {rows} > 1 else 1 / 0)"
        )
    del texts["trans_c"]
    second = f"('{{0}}T' if {texts['trans_b']} else '{{0}}N')"
    texts["trans"] = f"{second.format('T')} if {texts['trans_a']} else {second.format('N')}"
    return texts


def _shortcuts(op: str, fixed: Mapping[str, Scalar]) -> list[tuple[Expr, Expr]]:
    """Terms of our features that hipDNN has shorter words for."""
    if op not in OPERATIONS:
        return []
    (x, w, y), typed = (NODE + role for role in OPERATIONS[op].roles), _typed_role(op)
    texts = {f"dtype == {name!r}": f"{typed}.data_type == {code}" for name, code in DTYPE_CODES.items()}
    for option, role in _OTHER_TYPES.get(op, {}).items():
        other = f"{NODE}{role}.data_type"
        texts |= {
            f"{option} == {name!r}": f"1 / 0 if {other} == {typed}.data_type else {other} == {code}"
            for name, code in DTYPE_CODES.items()
        }
    if fixed.get("floating"):
        texts["flops"] = "graph.flops"
    if "element_bytes" in fixed:
        texts["element_bytes"] = str(fixed["element_bytes"])
    if op in CONV_OPS:
        texts |= {
            "c / groups": f"{w}.dims[1]",
            "groups == c": f"{w}.dims[1] == 1",
            "groups > 1": f"{x}.dims[1] > {w}.dims[1]",
        }
    if op in CONV_OPS and "spatial_dims" not in fixed:
        texts |= _over_all_axes(x, w, y)
    return [(parse(ours), parse(theirs)) for ours, theirs in texts.items()]


def _over_all_axes(x: str, w: str, y: str) -> dict[str, str]:
    """A product over the spatial axes need not ask how many there are: one that is not there gives 1."""
    ours = {"x": ("di", "hi", "wi"), "y": ("do", "ho", "wo"), "w": ("z", "y", "x")}
    ours["s"] = ("stride_d", "stride_h", "stride_w")
    theirs = {
        key: [f"{tensor}.dims[{i + 2}]" for i in range(3)]
        for key, tensor in zip("xwy", (x, w, y), strict=True)
    }
    theirs["s"] = [f"{NODE}stride[{i}]" for i in range(3)]
    texts: dict[str, str] = {}
    for form in ("{x}", "{y}", "{w}", "{s}", "ceil_div({x}, {s})", "ceil_div({w}, {s})"):
        own, (first, *rest) = (
            [form.format(**{key: axes[i] for key, axes in names.items()}) for i in range(3)]
            for names in (ours, theirs)
        )
        product = " * ".join([first, *(f"value_or_default({factor}, 1)" for factor in rest)])
        texts |= {" * ".join(own): product, " * ".join(["n", *own]): f"{x}.dims[0] * {product}"}
    return texts


def fixed_in_training(
    ranges: Mapping[str, Sequence[float]], choices: Mapping[str, Sequence[str]]
) -> dict[str, Scalar]:
    """What every training problem had in common, of the things that take a signature many terms to work out."""
    ends = {name: ranges[name] for name in ("spatial_dims", "element_bytes") if name in ranges}
    fixed: dict[str, Scalar] = {
        name: int(low) for name, (low, high) in ends.items() if low == high == int(low)
    }
    # Builds before feature semantics revision 2 count no FLOPs for integer tensors.
    types = [kind for name, seen in choices.items() if name.startswith("dtype") for kind in seen]
    floating = types and not any("int" in kind for kind in types)
    return fixed | ({"floating": True} if floating else {})


def bound_in_training(ranges: Collection[str], choices: Collection[str]) -> set[str]:
    """The names that a build bound for the training graphs. Those of an engine's matcher may be of any form."""
    return {*ranges, *choices} if "graph.node_count" in ranges else set()


class Translator:
    """`fixed` is from `fixed_in_training`, or empty for a signature that is right for every problem.

    `device_names` are those that training knew. The others stay null, though hipDNN would bind them.
    `kernels` holds the `kernel.` values of each kernel that will be ranked.
    `absent` gives, by `kernel.` name, the value that descriptors hold where training had none.
    `bound` is from `bound_in_training`.
    """

    def __init__(
        self,
        op: str,
        fixed: Mapping[str, Scalar],
        device_names: Collection[str],
        kernels: Sequence[Mapping[str, Scalar]],
        absent: Mapping[str, Scalar] | None = None,
        bound: Collection[str] = (),
    ) -> None:
        self._op, self._device_names, self._kernels, self._bound = op, device_names, kernels, bound
        self._passed_through = op not in OPERATIONS
        self._shortcuts = _shortcuts(op, fixed)
        self._known: dict[str, Expr] = (
            {alias: f"${name}" for alias, name in ALIASES.items()}
            if self._passed_through
            else graph_expressions(op, int(fixed.get("spatial_dims", 0)) or None)
        )
        for name, value in (absent or {}).items():
            self._known[name] = {
                "if": [{"==": [f"${name}", self._convert(literal(value))]}, NULL, f"${name}"]
            }

    def __call__(self, features: Iterable[Expr]) -> list[Expr]:
        entries = [self._convert(feature) for feature in features]
        return list(map(_entry, entries, simplified(entries, self._kernels, _is_number)))

    def _convert(self, expr: Expr) -> Expr:
        for ours, theirs in self._shortcuts:
            if expr == ours and json.dumps(expr) == json.dumps(ours):  # Python takes True for 1
                return theirs
        if (name := reference(expr)) is not None:
            return self._name(name)
        if isinstance(expr, float):
            return parse(repr(expr))  # as a quotient of integers: hipDNN prints floats its own way
        if isinstance(expr, list):
            return [self._convert(item) for item in expr]
        if not isinstance(expr, dict):
            return expr
        op, args = split(expr)
        return {op: [self._convert(arg) for arg in args]}

    def _name(self, name: str) -> Expr:
        if name in self._known:
            return self._known[name]
        if name.startswith(DEVICE):
            return f"${name}" if name in self._device_names else NULL
        published = name in self._bound or ("." in name and not name.startswith("q."))
        if name.startswith(KERNEL) or (self._passed_through and published):
            return f"${name}"
        if name == "op":
            return literal(self._op)
        raise InputError(
            f"the model reads {brief(name)}, which hipDNN does not give a ranker: "
            "train on hipdnn_bench's output, whose columns name the graph's values"
        )


def _is_number(name: str) -> bool:
    return bool(re.fullmatch(r"device\..*|graph\.(.*\.(dims|strides?)\[\d+\]|.*(numel|flops|bytes))", name))


def _entry(whole: Expr, short: Expr) -> Expr:
    """A feature's outer default stays, since hipDNN goes on using a ranker after kernels have been added."""
    name = reference(short)
    if name is None and not isinstance(short, dict):
        return {"+": [short]}
    always_bound = name is not None and name.startswith(KERNEL) and not name.endswith("]")
    guard = "value_or_default"
    if isinstance(whole, dict) and guard in whole and not always_bound:
        return short if isinstance(short, dict) and guard in short else {guard: [short, whole[guard][1]]}
    return short
