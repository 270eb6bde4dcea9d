"""A slotted engine's candidates. Each is one kernel from every slot, and has one time for them all."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from kernelrank.core.records.catalog import Instance
from kernelrank.core.records.problem import Scalar
from kernelrank.formats.timings.record import Imported
from kernelrank.hipdnn.descriptors.tree import is_uuid


def kernels_of(candidate: str) -> dict[str, str]:
    """By slot, from an id such as `prep=<id>|main=<id>`. Empty for an engine without slots."""
    parts = [part.partition("=") for part in candidate.lower().split("|")]
    return {slot: kernel for slot, _, kernel in parts} if all(is_uuid(kernel) for *_, kernel in parts) else {}


def of_slot(values: Mapping[str, Scalar], slot: str) -> dict[str, Scalar]:
    """A slot's own knobs, which a candidate names `<slot>.<field>`. All of them if there is no slot."""
    prefix = f"{slot}." if slot else ""
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


def by_slot(imported: Imported) -> list[Imported]:
    """A sweep of every combination, as an import for each slot that offers a choice. Any other is left as it is.

    A slot keeps the rows in which every other slot has its reference kernel: the graph's first, by id.
    """
    catalog = imported.revision.catalog
    if not all(programs := [kernels_of(label) for label in catalog.labels]):
        return [imported]
    timed = imported.rows.select(["problem", "instance"]).to_pandas()
    places = pd.Index(catalog.labels).get_indexer(timed["instance"])
    kernels = (
        pd.DataFrame(programs).fillna("").apply(lambda ids: pd.Categorical(ids, ordered=True)).iloc[places]
    )
    codes = kernels.apply(lambda ids: ids.cat.codes).reset_index(drop=True)
    varied = codes != codes.groupby(timed["problem"], observed=True).transform("min")
    imports = []
    for slot in [str(slot) for slot in varied if varied[slot].any()] or map(str, varied):
        kept = np.flatnonzero(~varied.drop(columns=slot).any(axis=1))
        ids = kernels[slot].iloc[kept].tolist()
        instances = {
            kernel: Instance(kernel, of_slot(catalog.instances[place].knobs, slot), kernel_id=kernel)
            for kernel, place in dict(zip(ids, places[kept], strict=True)).items()
        }
        engine = {**catalog.engine, "name": catalog.name, "slot": slot}
        own = replace(catalog, instances=tuple(instances.values()), engine=engine)
        rows = imported.rows.take(kept)
        rows = rows.set_column(
            rows.column_names.index("instance"), "instance", pa.array(ids).dictionary_encode()
        )
        imports.append(
            replace(imported, revision=replace(imported.revision, catalog=own), rows=rows, name=slot)
        )
    return [imports[0], *(replace(other, unread=()) for other in imports[1:])]
