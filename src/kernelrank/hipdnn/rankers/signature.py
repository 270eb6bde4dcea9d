"""Our features as a UHD's signature: problem variables become references into hipDNN's graph."""

from collections.abc import Collection, Mapping
from functools import reduce

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import DEVICE, KERNEL, Expr, evaluate, literal, reference, split
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.dtypes import ELEMENT_BITS
from kernelrank.core.records.problem import Scalar
from kernelrank.hipdnn.graphs.graph import ALIASES
from kernelrank.hipdnn.graphs.schema import DTYPE_CODES, NODE, OPERATIONS
from kernelrank.ops.conv.problem import CONV_OPS

_NULL: Expr = {"/": [1, 0]}  # the language has no literal for it
_TAKES_NULL = ("if", "and", "or", "value_or_default", "present", "not_present")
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
    code = f"{roles[0]}.data_type"
    sizes = {
        size: [DTYPE_CODES[n] for n, bits in ELEMENT_BITS.items() if bits == 8 * size and n in DTYPE_CODES]
        for size in (2, 4, 1, 8)
    }
    texts = _conv(roles, spatial_dims) if op in CONV_OPS else _gemm(*roles)
    texts |= {
        "op": repr(op),
        "bytes": "graph.logical_bytes",
        "dtype": _cases({f"{code} == {number}": repr(name) for name, number in DTYPE_CODES.items()}, "''"),
        "element_bytes": _cases({f"{code} in {codes}": str(size) for size, codes in sizes.items()}, "1"),
    }
    return {name: parse(text) for name, text in texts.items()}


def _cases(values: dict[str, str], otherwise: str) -> str:
    return reduce(
        lambda rest, case: f"({case[1]}) if {case[0]} else {rest}", reversed(values.items()), otherwise
    )


def _conv(roles: list[str], spatial_dims: int | None) -> dict[str, str]:
    if spatial_dims is None:
        each = {rank: _conv(roles, rank) for rank in (2, 3, 1)}
        return {
            name: text
            if text == each[2][name] == each[3][name]
            else _cases({f"{roles[0]}.rank == {rank + 2}": each[rank][name] for rank in (2, 3)}, text)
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
    def from_end(tensor: str, part: str, back: int) -> str:
        ranks = {f"{tensor}.rank == {rank}": f"{tensor}.{part}[{rank - back}]" for rank in (3, 2, 4)}
        return f"({_cases(ranks, f'{tensor}.{part}[{5 - back}]')})"

    m, n, k = from_end(c, "dims", 2), from_end(c, "dims", 1), from_end(a, "dims", 1)
    texts = {"m": m, "n": n, "k": k, "batch": f"{c}.numel / ({m} * {n})", "flops": f"2 * {c}.numel * {k}"}
    for name, tensor in (("a", a), ("b", b), ("c", c)):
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


class Translator:
    """`device_names` are those that training knew. The others stay null, though hipDNN would bind them.

    `absent` gives, by `kernel.` name, the value that descriptors hold where training had none.
    """

    def __init__(
        self,
        op: str,
        spatial_dims: int | None,
        device_names: Collection[str],
        absent: Mapping[str, Scalar] | None = None,
    ) -> None:
        self._op, self._device_names = op, device_names
        self._passed_through = op not in OPERATIONS
        self._known: dict[str, Expr] = (
            {alias: f"${name}" for alias, name in ALIASES.items()}
            if self._passed_through
            else graph_expressions(op, spatial_dims)
        )
        for name, value in (absent or {}).items():
            self._known[name] = {
                "if": [{"==": [f"${name}", self._convert(literal(value))]}, _NULL, f"${name}"]
            }

    def __call__(self, feature: Expr) -> Expr:
        entry = self._convert(feature)
        return entry if isinstance(entry, dict) or reference(entry) else {"+": [entry]}

    def _convert(self, expr: Expr) -> Expr:
        if (name := reference(expr)) is not None:
            return self._name(name)
        if isinstance(expr, float):
            return parse(repr(expr))  # as a quotient of integers: hipDNN prints floats its own way
        if isinstance(expr, list):
            return [self._convert(item) for item in expr]
        if not isinstance(expr, dict):
            return expr
        op, args = split(expr)
        if (
            op == "=="
            and args[0] == "$dtype"
            and isinstance(args[1], str)
            and args[1] in DTYPE_CODES
            and not self._passed_through
        ):
            return {op: [f"${NODE}{OPERATIONS[self._op].roles[0]}.data_type", DTYPE_CODES[args[1]]]}
        return _folded(op, [self._convert(arg) for arg in args])

    def _name(self, name: str) -> Expr:
        if name in self._known:
            return self._known[name]
        if name.startswith(DEVICE):
            return f"${name}" if name in self._device_names else _NULL
        if name.startswith(KERNEL) or (self._passed_through and "." in name and not name.startswith("q.")):
            return f"${name}"
        if name == "op":
            return literal(self._op)
        raise InputError(
            f"the model reads {brief(name)}, which hipDNN does not give a ranker: "
            "train on hipdnn_bench's output, whose columns name the graph's values"
        )


def _folded(op: str, args: list[Expr]) -> Expr:
    """The call, or what it comes to if that is known already. hipDNN would work it out for every kernel."""
    constant = [isinstance(arg, int) for arg in args]
    if op == "value_or_default" and (constant[0] or args[0] == _NULL):
        return args[0] if constant[0] else args[1]
    if op not in _TAKES_NULL and _NULL in args:
        return _NULL
    if all(constant):
        value = evaluate({op: args}, {})
        if isinstance(value, bool):
            return value
        if isinstance(value, int | float) and value == int(value) and abs(value) < 2**49:
            return int(value)
    return {op: args}
