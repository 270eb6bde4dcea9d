"""Which knob plays which part in a tiled kernel, from its name or from the catalog's declaration."""

import re

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.operation import KNOB_ROLES
from kernelrank.ops.tiling import KNOB_SPELLINGS


def numeric_knobs(catalog: Catalog) -> list[str]:
    """The knobs that are a number wherever they are stated."""
    other = {name for i in catalog.instances for name, v in i.knobs.items() if isinstance(v, str | bool)}
    return [name for name in catalog.knob_names if name not in other]


def recognise(catalog: Catalog) -> dict[str, str]:
    """The knob for each role that has one. The catalog's declared roles come before any guess."""
    numeric = numeric_knobs(catalog)
    for role, knob in catalog.roles.items():
        if role not in KNOB_ROLES:
            raise InputError(f"unknown knob role {brief(role)}: the roles are {', '.join(KNOB_ROLES)}")
        if knob not in numeric:
            raise InputError(
                f"the role {role} needs a numeric knob, and {brief(knob)} is not one: "
                f"choose from {', '.join(numeric) or 'none'}"
            )
    free = {re.sub("[^a-z0-9]", "", k.lower()): k for k in numeric if k not in catalog.roles.values()}
    guessed = {
        role: free[spelling]
        for role, spellings in KNOB_SPELLINGS.items()
        for spelling in reversed(spellings.split())
        if spelling in free
    }
    if "matrices" in catalog.engine:  # hipDNN's are row-major, so what its kernels call M is our n
        other = {"m": "n", "n": "m"}
        guessed = {role[:-1] + other.get(role[-1], role[-1]): knob for role, knob in guessed.items()}
    return guessed | dict(catalog.roles)
