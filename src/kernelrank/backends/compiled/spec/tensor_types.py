"""The element types that a catalog file's kernels take and its references write."""

import json
from collections.abc import Iterable, Mapping

from kernelrank.backends.compiled.spec.catalog_kernels import Source, pointer_types
from kernelrank.core.errors import InputError
from kernelrank.core.expr.expressions import evaluate
from kernelrank.core.records.catalog import Instance
from kernelrank.core.records.dtypes import ELEMENT_BITS
from kernelrank.core.records.plan import EXPECTED, Plan, Tensor, expected_buffers

_FLOATS, _INTEGERS = ("fp32", "fp64"), ("int32", "int64")
_EXPECTED_TYPES = {"fp64": ("fp64",), "int64": ("int64",), "int32": _INTEGERS} | dict.fromkeys(
    ("int8", "int4"), _FLOATS + _INTEGERS
)


def check_expected_type(output: str, dtype: str, expected: str) -> None:
    if expected not in (allowed := _EXPECTED_TYPES.get(dtype, _FLOATS)):
        raise InputError(
            f"{output} is {dtype}, which cannot be checked against {expected} values: "
            f"make the reference write them as {' or '.join(allowed)}"
        )


def expected_types(
    plan: Plan, sources: Mapping[str, Source], tensors: Mapping[str, Tensor]
) -> dict[str, str]:
    """The type in which a reference writes each output, where that is not fp32."""
    outputs, stated = expected_buffers(tensors), dict[str, set[str]]()
    for buffer, dtype in pointer_types(plan, sources):
        if buffer in outputs:
            # `expected` was once fp32 whatever its pointer said, and such catalogs keep their meaning.
            as_before = buffer == EXPECTED and dtype in ("fp16", "bf16")
            stated.setdefault(outputs[buffer], set()).add("fp32" if as_before else dtype)
    found = {output: types for output, types in stated.items() if "fp32" not in types}
    for output, types in found.items():
        if len(types) > 1 or types.isdisjoint(_FLOATS + _INTEGERS):
            raise InputError(
                f"it writes the expected values of {output} as {' and '.join(sorted(types))}: "
                f"write them unrounded, as one of {', '.join(_FLOATS + _INTEGERS)}"
            )
    return {output: min(types) for output, types in found.items()}


def uses_other_types(
    known: Iterable[str],
    tensors: Mapping[str, Tensor],
    instances: Iterable[tuple[Instance, Plan]],
    sources: Mapping[str, Source],
) -> bool:
    """Whether a tensor can have a type besides the `known` ones: by its `dtype`, or else by a kernel's pointer."""
    others = ELEMENT_BITS.keys() - set(known)
    if any(json.dumps(dtype) in tensor.dtype for tensor in tensors.values() for dtype in others):
        return True
    varying = {name for name, tensor in tensors.items() if "$" in tensor.dtype}
    return any(
        all(evaluate(rule.require, {"dtype": dtype}) is not False for rule in instance.rules)
        or tensors[buffer].dtype != '"$dtype"'
        for instance, plan in instances
        for buffer, dtype in pointer_types(plan, sources)
        if dtype in others and buffer in varying
    )
