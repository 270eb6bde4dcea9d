"""What decides whether a compiled kernel's result passes, as digests for the revision."""

import json

from kernelrank.backends.compiled.built import CHECK, TYPED_CHECK, BuiltCatalog
from kernelrank.core.files import digest
from kernelrank.core.records.catalog import Catalog, Instance, Rule

# Stands for the checking kernels, whose binaries are not hashed, so that new ones for further types make no row
# stale. Raise it with any change to them that could alter the verdict on a result that they can check today.
_COMPARISON = "elementwise-1"
_TYPED_COMPARISON = "typed-1"

# An element may be off by relative * |itself| + absolute * the output's root mean square. The first is twice
# the type's rounding. The second covers any order of fp32 sums, and is under what one dropped term of a
# million-term sum would change.
TOLERANCES = {
    "bf16": {"relative": 2**-7, "absolute": 2**-10},
    "fp16": {"relative": 2**-10, "absolute": 2**-10},
    "fp32": {"relative": 2**-16, "absolute": 2**-12},
    "fp64": {"relative": 2**-45, "absolute": 2**-40},
    # These come on top of the rounding to the nearest value. The floats allow for a bf16 result before it.
    **{
        name: {"relative": 2**-7, "absolute": 2**-10}
        for name in ("fp8", "bf8", "fp8_fnuz", "bf8_fnuz", "fp4")
    },
    **{name: {"relative": 2**-10, "absolute": 2**-10} for name in ("int8", "int4")},
}


def tolerance(built: BuiltCatalog, output: str, dtype: str) -> dict[str, float]:
    limits = {**TOLERANCES.get(dtype, {}), **built.tolerance, **built.tensors[output].tolerance}
    return {name: float(limit) for name, limit in limits.items()}


def check_cases(built: BuiltCatalog) -> Catalog:
    """The cases of each reference, in the order in which references are tried.

    A lone output has a case for each type with checking kernels of its own. One more case covers all the rest.
    """
    tensors = {name: [t.shape, t.dtype, t.output, *t.range] for name, t in built.tensors.items()}
    outputs = [name for name, t in built.tensors.items() if t.output]
    output_type = json.loads(built.tensors[outputs[0]].dtype)
    types = sorted(dtype for dtype in TOLERANCES if f"{CHECK}compare_{dtype}" in built.helpers)
    cases = []
    for place, reference in enumerate(built.references.instances):
        common = [built.helpers[reference.label], reference.workspace, tensors]
        expected = built.expected.get(reference.label)
        own: list[tuple[str, tuple[Rule, ...], list[object]]] = [
            (
                dtype,
                (Rule({"==": [output_type, dtype]}, f"the output is not {dtype}"),),
                [_COMPARISON, *common, tolerance(built, outputs[0], dtype)],
            )
            for dtype in ([] if expected or outputs[1:] else types)
        ]
        if TYPED_CHECK in built.helpers:
            limits = {
                name: {dtype: tolerance(built, name, dtype) for dtype in TOLERANCES} for name in outputs
            }
            own.append(("typed", (), [_COMPARISON, _TYPED_COMPARISON, *common, expected, limits]))
        cases += [
            Instance(f"{place:06} {name}", reference.knobs, (*reference.rules, *rules), digest=digest(parts))
            for name, rules, parts in own
        ]
    return Catalog("checks", built.catalog.op, tuple(cases), checked=True)
