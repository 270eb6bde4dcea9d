"""Starting from an older model, usually another GPU's."""

from collections.abc import Mapping
from typing import NamedTuple

from kernelrank.core.errors import InputError
from kernelrank.core.expr.expressions import Expr
from kernelrank.core.files import canonical_json
from kernelrank.core.records.trees import Ensemble
from kernelrank.features.generate import Roofline
from kernelrank.models.model import Model
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.ranker import boosting


class Inherited(NamedTuple):
    """The older trees, over features that include theirs."""

    features: dict[str, Expr]
    trees: Ensemble


def check(source: Model, data: Dataset) -> None:
    if source.catalog.op != data.catalog.op:
        raise InputError(f"--warm-from ranks {source.catalog.op}, and these timings are of {data.catalog.op}")
    if not set(source.catalog.knob_names) & set(data.catalog.knob_names):
        raise InputError(
            "--warm-from shares no knob with this catalog, so its trees cannot help: leave it out"
        )


def roofline(source: Model) -> Roofline | None:
    """With the older model's unit of time, most features are the same and are computed once."""
    stored = source.training.get("roofline")
    return Roofline(*stored) if stored else None


def inherit(source: Model, features: Mapping[str, Expr]) -> Inherited:
    trees = boosting.leading(source.trees, source.training.get("ranking_trees", len(source.trees.roots)))
    merged, read = dict(features), set(trees.feature.tolist())
    place = {canonical_json(expr): i for i, expr in enumerate(merged.values())}
    columns = []
    for column, (name, expr) in enumerate(source.features.items()):
        if column in read and (key := canonical_json(expr)) not in place:
            while name in merged:
                name += " (inherited)"
            place[key], merged[name] = len(merged), expr
        columns.append(place.get(canonical_json(expr), 0))
    return Inherited(merged, boosting.renumbered(trees, columns))
