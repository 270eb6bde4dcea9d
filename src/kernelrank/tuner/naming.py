"""A call's problem and a config's instance, as the store knows them."""

from collections.abc import Iterator
from typing import Any

from kernelrank.backends.python.arrays import arrays, dtype_name, is_array
from kernelrank.backends.python.configs import scalar, short_text
from kernelrank.core.records.problem import Scalar
from kernelrank.tuner.call import Call

_MOST_PARTS = 8  # of a sequence that become fields of their own


def _fields(name: str, value: Any) -> Iterator[tuple[str, Scalar]]:
    """An array stands for its shape, and a shape gives a field for each extent."""
    value = tuple(value.shape) if is_array(value) and value.ndim else value
    if isinstance(value, tuple | list) and 0 < len(value) <= _MOST_PARTS:
        for number, part in enumerate(value):
            yield from _fields(f"{name}_{number}", part)
    else:
        yield name + "_" * (name == "op"), scalar(value)


def problem_fields(call: Call) -> dict[str, Scalar]:
    """The key's values, the whole numbers among `sizes`, and the arrays' types.

    `dtype` is the first array's. `dtypes` lists the arrays of another type, and the arguments that are None.
    """
    named = call.named
    fields = {n: v for name in call.owner.keys if name in named for n, v in _fields(name, named[name])}
    sizes = (name for name in call.sizes if isinstance(named.get(name), int))
    fields = {n: v for name in sorted(sizes) for n, v in _fields(name, named[name])} | fields
    ordered = {name: named[name] for name in [*call.owner.arg_names, *sorted(named)] if name in named}
    types = {path: dtype_name(array.dtype) for path, array in arrays(ordered).items()}
    if types:
        fields.setdefault("dtype", next(iter(types.values())))
    types |= {name: "none" for name in call.sizes if name in named and named[name] is None}
    if others := [f"{path}:{name}" for path, name in sorted(types.items()) if name != fields.get("dtype")]:
        fields.setdefault("dtypes", short_text(" ".join(others)))
    return fields
