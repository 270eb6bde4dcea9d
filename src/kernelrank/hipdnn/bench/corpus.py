"""What a hipDNN engine's descriptors say about its shapes, which spares most questions to `enumerate`."""

from dataclasses import replace

from kernelrank.collector.corpus import Recipe
from kernelrank.core.records.dtypes import canonical_dtype
from kernelrank.core.records.problem import Problem
from kernelrank.hipdnn.descriptors.engine import Engine
from kernelrank.hipdnn.timings.binding import baked_values, could_serve
from kernelrank.ops import lookup


def for_engine(recipe: Recipe, engine: Engine, arch: str) -> Recipe:
    """The recipe with the engine's types and baked geometries, and without what no kernel is built for."""
    baked = lookup.sampler(recipe.operation).baked_fields
    fields = ("dtype", "layout", *baked)
    kinds = {tuple(str(k.metadata.get(name)) for name in fields): k for k in engine.selectable(arch)}.values()
    dtypes = {canonical_dtype(str(kernel.metadata.get("dtype"))) or "" for kernel in kinds}
    geometries = {
        tuple(
            (name, value) for name in baked if type(value := kernel.metadata.get(name)) is int and value > 0
        )
        for kernel in kinds
    }

    def plausible(problem: Problem) -> bool:
        values = baked_values(problem)
        return any(could_serve(kernel, values) for kernel in kinds)

    return replace(
        recipe,
        dtypes=recipe.dtypes or ([] if "" in dtypes else sorted(dtypes)),
        geometries=[dict(g) for g in sorted(geometries) if g],
        plausible=plausible if kinds else recipe.plausible,
    )
