"""What `sort` offers when a request names no candidates, which may be an instance that has no row."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from kernelrank.core.expr.program import Floats
from kernelrank.core.records.catalog import Catalog
from kernelrank.models.model import Model
from kernelrank.models.policy import Policy
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.evaluation import metrics
from kernelrank.training.rules.attaching import with_inferred
from kernelrank.training.rules.inference import infer

_CASES_AT_ONCE = 2**21  # divided by the catalog's size


def decides_alone(model: Model, data: Dataset) -> bool:
    """Whether nothing but inferred rules says which instances serve. hipDNN always names the candidates."""
    return not any(catalog.checked or catalog.engine for catalog in (model.catalog, data.catalog))


def _as_trained(model: Model, test: Dataset) -> Dataset:
    """`sort` applies the rules to a problem in the model's own spelling of its types."""
    return replace(test, problems=tuple(map(model._as_trained, test.problems)))


def scores(model: Model, test: Dataset, policy: Policy | None = None) -> Floats:
    """Minus infinity for the rows that the model's inferred rules exclude."""
    raw = test.scores(model, policy)
    if not model.catalog.inferred:
        return raw
    test = _as_trained(model, test)
    return np.where(test.served_by(model.with_catalog(test.catalog).catalog), raw, -np.inf)


def among(rows: Dataset, others: Dataset) -> Mask:
    """Which of `rows` are also among `others`, which has the same cases."""
    width = len(rows.catalog.instances)
    return np.isin(rows.case * width + rows.instance, others.case * width + others.instance)


def _rules_if_gaps_are_untimed(model: Model, data: Dataset) -> Catalog | None:
    """None if a missing row means that the instance cannot run. Training may have settled that already."""
    if model.revisions == data.revisions and model.training.get("rules", {}).get("verdict") == "cannot_run":
        return None
    return None if infer(data).verdict == "cannot_run" else with_inferred(data)[0].catalog


def with_offered(test: Dataset, data: Dataset, models: Iterable[Model]) -> tuple[Dataset, int]:
    """`test` with a failed row for each instance that a model puts near the top although it cannot run there.

    All of `data` decides which gaps mean that. The number is how many of the first model's picks are merely untimed.
    """
    count, whole, untimed = len(test.catalog.instances), test, list[int]()
    tried = np.isin(np.arange(count), data.instance)
    for model in models if (test.sizes < count).any() else ():
        usable = tried & np.array([label in model.catalog.index for label in test.catalog.labels])
        ranker, step, picks = model.with_catalog(test.catalog), max(1, _CASES_AT_ONCE // count), 0
        for start in range(0, len(test), step):
            timed = every = test.take(np.arange(start, min(start + step, len(test))))
            for case, instance in _as_trained(model, timed).allowed(ranker.catalog):
                every = every.with_failures(case[usable[instance]], instance[usable[instance]])
            if len(every.case) == len(timed.case):
                continue
            places = every.places(scores(model, every))
            gaps = (places < max(metrics.TOP_K)) & ~among(every, timed)
            if gaps.any() and (rules := _rules_if_gaps_are_untimed(model, data)):
                harmless = gaps & every.served_by(rules)
                gaps, picks = gaps & ~harmless, picks + int((harmless & (places == 0)).sum())
            whole = whole.with_failures(every.case[gaps] + start, every.instance[gaps])
        untimed.append(picks)
    return whole, untimed[0] if untimed else 0
