"""A call's problem and a config's instance, as the store knows them."""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np

from kernelrank.backends.python.arrays import arrays, dtype_name, is_array
from kernelrank.backends.python.source import source_digest
from kernelrank.core.files import digest
from kernelrank.core.records.problem import MAX_TEXT, Scalar
from kernelrank.tuner.call import Call, Config, settings

_MOST_PARTS = 8  # of a sequence that become fields of their own


def _text(text: str, most: int = MAX_TEXT) -> str:
    if len(text) <= most and text.isprintable():
        return text
    return f"{text.encode('unicode_escape').decode()[: most - 17]}~{digest(text.encode(errors='replace'))}"


def scalar(value: Any) -> Scalar:
    if isinstance(value, Enum):
        return value.name
    if type(value).__name__ == "constexpr":
        value = value.value
    if isinstance(value, np.generic) or (is_array(value) and not value.ndim):
        value = value.item()
    if isinstance(value, bool) or (isinstance(value, int | float) and -1e300 < value < 1e300):
        return value
    if isinstance(value, np.dtype) or type(value).__name__ == "dtype":
        return dtype_name(value)
    if callable(value) and hasattr(value, "__name__"):  # its text would hold an address
        return _text(f"<lambda {source_digest(value)}>" if value.__name__ == "<lambda>" else value.__name__)
    return _text(str(value))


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
        fields.setdefault("dtypes", _text(" ".join(others)))
    return fields


def knobs(config: Config) -> dict[str, Scalar]:
    return {name: scalar(value) for name, value in settings(config).items()}


def label(config: Config) -> str:
    stated: Mapping[str, Scalar] = knobs(config)
    if hook := getattr(config, "pre_hook", None):
        stated = {**stated, "pre_hook": getattr(hook, "__name__", type(hook).__name__)}
    return _text(",".join(f"{name}={value}" for name, value in stated.items()) or "default")
