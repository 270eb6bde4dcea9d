"""What decides whether a compiled kernel's result passes, as digests for the revision."""

import json
from itertools import product

from kernelrank.backends.compiled.built import CHECK, BuiltCatalog
from kernelrank.core.files import digest
from kernelrank.core.records.catalog import Catalog, Instance, Rule

# Stands for the checking kernels, whose binaries are not hashed, so that new ones for further types make no row
# stale. Raise it with any change to them that could alter the verdict on a result that they can check today.
_COMPARISON = "elementwise-1"

# An element may be off by relative * |itself| + absolute * the output's root mean square. The first is twice
# the type's rounding. The second covers any order of fp32 sums, and is under what one dropped term of a
# million-term sum would change.
TOLERANCES = {
    "bf16": {"relative": 2**-7, "absolute": 2**-10},
    "fp16": {"relative": 2**-10, "absolute": 2**-10},
    "fp32": {"relative": 2**-16, "absolute": 2**-12},
}


def tolerance(built: BuiltCatalog, dtype: str) -> dict[str, float]:
    return {name: float(limit) for name, limit in {**TOLERANCES.get(dtype, {}), **built.tolerance}.items()}


def check_cases(built: BuiltCatalog) -> Catalog:
    """One case for each reference and type of output, in the order in which references are tried."""
    tensors = {name: [t.shape, t.dtype, t.output] for name, t in built.tensors.items()}
    output_type = next(json.loads(t.dtype) for t in built.tensors.values() if t.output)
    types = sorted(dtype for dtype in TOLERANCES if f"{CHECK}compare_{dtype}" in built.helpers)
    cases = []
    for (place, reference), dtype in product(enumerate(built.references.instances), types):
        plan = built.helpers[reference.label]
        cases.append(
            Instance(
                label=f"{place:06} {dtype}",
                knobs=reference.knobs,
                rules=(*reference.rules, Rule({"==": [output_type, dtype]}, f"the output is not {dtype}")),
                digest=digest([_COMPARISON, plan, reference.workspace, tensors, tolerance(built, dtype)]),
            )
        )
    return Catalog("checks", built.catalog.op, tuple(cases), checked=True)
