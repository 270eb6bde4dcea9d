"""What is done to a dataset before a ranker learns from it."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from kernelrank.core.files import canonical_json
from kernelrank.core.records.catalog import Catalog
from kernelrank.training.data.dataset import Dataset

TWIN = "twin"

_MOST_ROWS = 2_500_000  # a gigabyte of features


def has_twins(catalog: Catalog) -> bool:
    """Whether two instances have the same knobs, or none."""
    return len({canonical_json(dict(instance.knobs)) for instance in catalog.instances}) < len(
        catalog.instances
    )


def with_twins(data: Dataset) -> Dataset:
    """Instances with equal knobs get one more: their place among their twins, by mean speed.

    Otherwise no feature could tell them apart. A hipDNN engine has no such knob, so its catalog is left alone.
    """
    catalog, families = data.catalog, defaultdict(list)
    for index, instance in enumerate(catalog.instances):
        families[canonical_json(dict(instance.knobs))].append(index)
    count = len(catalog.instances)
    if catalog.engine or len(families) == count or TWIN in catalog.knob_names:
        return data
    mean_speed = np.bincount(data.instance, data.speed, count) / np.bincount(
        data.instance, minlength=count
    ).clip(1)
    places = {
        index: place
        for family in families.values()
        for place, index in enumerate(sorted(family, key=lambda i: (-mean_speed[i], catalog.tie_rank[i])))
    }
    instances = tuple(
        replace(it, knobs={**it.knobs, TWIN: places[i]}) for i, it in enumerate(catalog.instances)
    )
    return replace(data, catalog=replace(catalog, instances=instances))


def within_memory(data: Dataset, random: np.random.Generator) -> Dataset:
    """Every case of a huge table, with only its fastest rows and a sample of the others."""
    if len(data.case) <= _MOST_ROWS:
        return data
    half = max(2, _MOST_ROWS // len(data) // 2)
    return data.thinned(half, half, random)
