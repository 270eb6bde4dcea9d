"""What problem.py does to a convolution, as expressions."""

from functools import cache
from itertools import permutations

from kernelrank.core.records.dtypes import CANONICAL, ELEMENT_BITS
from kernelrank.core.records.problem import MAX_ELEMENTS
from kernelrank.core.records.signature import Field, Signature, bytes_formula, define
from kernelrank.ops.conv.problem import CHANNELS_FIRST, CHANNELS_LAST

# Each list, with its variables from the depth to the width, and the value of an axis that it lacks.
_LISTS = {
    "input": ("di hi wi", 1),
    "filter": ("z y x", 1),
    **{
        name: (f"{name}_d {name}_h {name}_w", int("pad" not in name))
        for name in ("stride", "pad", "pad_end", "dilation")
    },
}
_LAYOUTS = ["".join(order) for layout in CHANNELS_FIRST for order in permutations(layout)]
_FIELDS: tuple[Field, ...] = (
    Field("dtype", "text", spellings=CANONICAL, usual=tuple(ELEMENT_BITS)),
    Field("layout", "text", spellings={x.lower(): x for x in _LAYOUTS}, usual=CHANNELS_LAST + CHANNELS_FIRST),
    *(Field(name, "whole", 1) for name in "nck"),
    Field(
        "input", "whole", 1, 3, note="1 to 3 extents, then zeros. The other lists are read as far as this one"
    ),
    Field("filter", "whole", 1, 3),
    Field("groups", "whole", 1, note="0 stands for 1"),
    Field("stride", "whole", 1, 3, note="all 0 stands for all 1"),
    Field("pad", "whole", 0, 3),
    Field("pad_end", "whole", 0, 3, note="0 is no padding at the end, so repeat pad here if it is symmetric"),
    Field("dilation", "whole", 1, 3, note="all 0 stands for all 1"),
)


def _by_rank(one: object, two: object, three: object) -> str:
    return f"({three} if present(given.input[2]) else {two} if present(given.input[1]) else {one})"


def _item(name: str, axis: int) -> str:
    if name in ("input", "filter"):
        return f"given.{name}[{axis}]"
    default = _item("pad", axis) if name == "pad_end" else _LISTS[name][1]
    return f"value_or_default(given.{name}[{axis}], {default})"


@cache
def signature(op: str) -> Signature:
    formulas = {name: f"given.{name}" for name in ("dtype", "n", "c", "k")}
    formulas["groups"] = "value_or_default(given.groups, 1)"
    checks = ["present(dtype, layout)", "present(given.input[2]) <= present(given.input[1])"]
    for name, (names, lacking) in _LISTS.items():
        items = [lacking, lacking, *(_item(name, axis) for axis in range(3))]
        formulas |= {variable: _by_rank(*items[i : i + 3]) for i, variable in enumerate(names.split())}
        checks += [
            f"present(given.{name}[{i}]) == present(given.input[{i}], given.{name}[0])" for i in (1, 2)
        ]
    for axis, taps in zip("dhw", "zyx", strict=True):
        reach = f"{axis}i + pad_{axis} + pad_end_{axis} - dilation_{axis} * ({taps} - 1)"
        formulas[f"{axis}o"] = f"ceil_div({reach}, stride_{axis})"
    last, first = (
        f"{_by_rank(*map(repr, family))} if given.layout in {list(family)}"
        for family in (CHANNELS_LAST, CHANNELS_FIRST)
    )
    tensors = "n * c * di * hi * wi", "n * k * do * ho * wo", "k * (c / groups * z * y * x)"
    formulas |= {
        "op": repr(op),
        "layout": f"{last} else {first} else given.layout",
        "spatial_dims": _by_rank(1, 2, 3),
        "channels_last": f"given.layout in {list(CHANNELS_LAST)}",
        "element_bytes": bytes_formula("dtype"),
        "flops": f"2 * ({tensors[1]}) * (c / groups * z * y * x)",
        "bytes": f"ceil_div(element_bytes * ({' + '.join(tensors)}), 1)",
    }
    checks += ["divisible(c, groups)", "divisible(k, groups)", "min(do, ho, wo) >= 1"]
    checks.append(f"max({', '.join(tensors)}) / 1024 <= {MAX_ELEMENTS // 1024}")  # a literal is below 1e15
    fields, options = _FIELDS, []
    if op == "conv_wgrad":
        fields += (Field("dtype_dw", "text", spellings=CANONICAL, note="null stands for dtype"),)
        options.append("dtype_dw")
        formulas["dtype_dw"] = "given.dtype_dw if given.dtype_dw != dtype else null"
        wider = f"ceil_div(({tensors[2]}) * (4 - element_bytes), 1) if present(dtype_dw) else 0"
        formulas["bytes"] = f"{formulas.pop('bytes')} + ({wider})"
        checks.append("value_or_default(dtype_dw == 'fp32', true)")
    variables = define(formulas | {"valid": f"min({', '.join(checks)})"})
    return Signature(op, fields, variables, variables.pop("valid"), options)
