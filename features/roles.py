"""Which knob plays which part in a tiled kernel, from its name or from the catalog's declaration."""

import re

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.catalog import Catalog

# Spellings of Triton, Composable Kernel, rocKE, CUTLASS, Tensile and rocMLIR, in lower case and without
# separators. Earlier ones win.
_SPELLINGS = {
    "tile_m": "tilem blockm blocksizem mperblock gemmmperblock mt0 macrotile0 macrotilem mtile ctam bm tm",
    "tile_n": "tilen blockn blocksizen nperblock gemmnperblock mt1 macrotile1 macrotilen ntile ctan bn tn",
    "tile_k": "tilek blockk blocksizek kperblock gemmkperblock mt2 depthu macrotilek ktile ctak bk tk",
    "split_k": "splitk ksplit numksplit gsu globalsplitu kbatch splitkfactor splitkslices",
    "warps": "warps numwarps nwarps warpcount numwaves wavesperblock",
    "warps_m": "warpm warpsm mwarp mwaves wavesm",
    "warps_n": "warpn warpsn nwarp nwaves wavesn",
    "threads": "threads numthreads blocksize threadsperblock workgroupsize",
    "threads_m": "wg0 workgroup0",
    "threads_n": "wg1 workgroup1",
    "stages": "stages numstages nstages pipelinestages prefetchstages",
    "shared_bytes": "sharedbytes ldsbytes ldssize lds smem smembytes sharedmemory shared",
    "registers": "registers regs nregs numregs vgprs vgprcount vgpr",
}
ROLES = tuple(_SPELLINGS)


def numeric_knobs(catalog: Catalog) -> list[str]:
    """The knobs that are a number wherever they are stated."""
    other = {name for i in catalog.instances for name, v in i.knobs.items() if isinstance(v, str | bool)}
    return [name for name in catalog.knob_names if name not in other]


def recognise(catalog: Catalog) -> dict[str, str]:
    """The knob for each role that has one. The catalog's declared roles come before any guess."""
    numeric = numeric_knobs(catalog)
    for role, knob in catalog.roles.items():
        if role not in ROLES:
            raise InputError(f"unknown knob role {brief(role)}: the roles are {', '.join(ROLES)}")
        if knob not in numeric:
            raise InputError(
                f"the role {role} needs a numeric knob, and {brief(knob)} is not one: "
                f"choose from {', '.join(numeric) or 'none'}"
            )
    free = {re.sub("[^a-z0-9]", "", k.lower()): k for k in numeric if k not in catalog.roles.values()}
    guessed = {
        role: free[spelling]
        for role, spellings in _SPELLINGS.items()
        for spelling in reversed(spellings.split())
        if spelling in free
    }
    return guessed | dict(catalog.roles)
