"""What pruning must respect: instances to keep, instances that go together, and kinds of which one must stay."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.program import Indices
from kernelrank.core.files import canonical_json
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.dtypes import canonical_dtype
from kernelrank.core.toml_table import suggestion
from kernelrank.training.data.dataset import Mask

EVERY_KNOB, GEOMETRY = "knob", "geometry"

_HALVES = ("bf16", "fp16")
_HALF_IN_LABEL = re.compile(
    r"bfloat16|float16|bfp16|bf16|fp16|(?<![a-z])(?:f16|half)(?![a-z])", re.IGNORECASE
)
_READ_FROM_BINARY = ("registers", "shared_bytes", "spill_bytes")


def _baked(catalog: Catalog, label: str) -> dict[str, object]:
    """What a hipDNN kernel's descriptor says besides its knobs."""
    return dict(catalog.engine.get("kernels", {}).get(label, {}).get("metadata", {}))


def _values(catalog: Catalog) -> list[dict[str, object]]:
    return [_baked(catalog, instance.label) | dict(instance.knobs) for instance in catalog.instances]


def _is_half(value: object) -> bool:
    return isinstance(value, str) and canonical_dtype(value) in _HALVES


def _alike(keys: Iterable[Hashable]) -> list[list[int]]:
    """The places that share each key. None is no key."""
    groups = defaultdict(list)
    for place, key in enumerate(keys):
        if key is not None:
            groups[key].append(place)
    return list(groups.values())


def units(catalog: Catalog, names: Mapping[str, str]) -> Indices:
    """A number for each instance, which fp16 and bf16 twins share, as do instances with one name in `names`.

    Twins differ only in the type: in their labels, or else in their knobs and baked values.
    """
    shown, values = [names.get(label, label) for label in catalog.labels], _values(catalog)
    groups = _alike(_HALF_IN_LABEL.sub("\n", name) for name in shown)
    types = [sorted(canonical_dtype(str(v)) or "" for v in each.values() if _is_half(v)) for each in values]
    rest = (
        canonical_json({k: v for k, v in each.items() if not _is_half(v) and k not in _READ_FROM_BINARY})
        for each in values
    )
    by_values = _alike(key if typed else None for key, typed in zip(rest, types, strict=True))
    groups += [group for group in by_values if len(group) == 2 and types[group[0]] != types[group[1]]]
    first, other = np.array([(group[0], place) for group in groups for place in group]).T
    links = coo_array((np.ones(len(first)), (first, other)), shape=(len(shown), len(shown)))
    return np.asarray(connected_components(links, directed=False)[1], dtype=np.intp)


def matching(catalog: Catalog, patterns: Iterable[str], names: Mapping[str, str]) -> Mask:
    """The instances whose label, kernel id or name in `names` is one of `patterns`, or matches it as a glob."""
    places = defaultdict(list)
    for place, instance in enumerate(catalog.instances):
        for name in {instance.label, instance.kernel_id, names.get(instance.label, "")} - {""}:
            places[name].append(place)
    found = np.zeros(len(catalog.instances), bool)
    for pattern in patterns:
        if not (matches := [pattern] if pattern in places else fnmatch.filter(places, pattern)):
            raise InputError(f"no instance matches {brief(pattern)}: {suggestion(pattern, catalog.labels)}")
        found[[place for name in matches for place in places[name]]] = True
    return found


def kinds(catalog: Catalog, wanted: Sequence[str]) -> list[list[int]]:
    """Sets of instances, of each of which one must stay. Each of `wanted` is names with commas between."""
    values = _values(catalog)
    known = sorted({name for each in values for name in each})
    groups: list[list[int]] = []
    for entry in wanted:
        if entry == GEOMETRY and entry not in known:
            groups += _alike(_geometries(catalog))
            continue
        choices = [[name.strip() for name in entry.split(",")]]
        if entry == EVERY_KNOB and entry not in known:
            choices = [[name] for name in catalog.knob_names if name not in _READ_FROM_BINARY]
        for choice in choices:
            if unknown := [name for name in choice if name not in known]:
                options = [*known, EVERY_KNOB, GEOMETRY]
                raise InputError(
                    f"no instance has a knob {brief(unknown[0])}: {suggestion(unknown[0], options)}"
                )
            groups += _alike(canonical_json([each.get(name) for name in choice]) for each in values)
    return groups


def _geometries(catalog: Catalog) -> list[str]:
    """What each instance has baked in: a hipDNN kernel's other metadata, or else the knobs named so."""
    if catalog.engine:
        return [canonical_json(_baked(catalog, label)) for label in catalog.labels]
    if not (names := [name for name in catalog.knob_names if name.startswith("baked")]):
        raise InputError(
            f"catalog {catalog.name} has no knob that starts with `baked`: name the knobs of a geometry, "
            "as in --keep-each filter_h,filter_w"
        )
    return [canonical_json([instance.knobs.get(name) for name in names]) for instance in catalog.instances]
