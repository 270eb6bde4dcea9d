"""The engine's `predict_engine` model: from the graph alone, the speed of the kernel that its ranker will pick."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kernelrank.core.errors import KernelrankError
from kernelrank.core.expr.expressions import KERNEL, references
from kernelrank.core.expr.program import Floats
from kernelrank.features.definitions import guarded
from kernelrank.hipdnn.descriptors.uhd import TFLOPS
from kernelrank.hipdnn.rankers.metric import per_millisecond
from kernelrank.hipdnn.shipping.ship import Estimator, Shipment
from kernelrank.models.model import Model
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.ranker.calibration import regress
from kernelrank.training.ranker.hyperparameters import hyperparameters_for

_FEWEST_TESTED = 5
# It runs once for each graph, so it can afford more trees than the ranker spends on the same job.
_SIZE = replace(hyperparameters_for(1, 1), level_rounds=300, level_leaves=15)

log = logging.getLogger(__name__)


def _picks(shipment: Shipment, data: Dataset) -> Dataset:
    """One row for each graph on which the ranker's pick ran. Where few kernels were timed, it is the pick of those."""
    if data.complete.mean() > 0.5:
        data = data.cases(data.complete)
    data = data.rows(shipment.offered(data.catalog)[data.instance])
    if not len(data):
        return data
    first = np.isin(np.arange(len(data.case)), data.picks(data.scores(shipment.model)))
    return data.rows(first & np.isfinite(data.time_us))


def _fit(ranker: Model, picks: Dataset, target: Floats) -> tuple[Model, float | None]:
    """The model of every graph, and the median relative error on test graphs of one that did not see them."""
    features = {
        name: expr
        for name, expr in ranker.features.items()
        if not any(read.startswith(KERNEL) for read in references(expr))
    }
    features |= {name: guarded(f"${name}") for name in ("flops", "bytes") if name in ranker.ranges}
    features = features or {"constant": guarded(0)}
    matrix, held, error = picks.matrix(list(features.values())), splits.holdout(picks, splits.HOLDOUT), None
    if _FEWEST_TESTED <= held.sum() < len(held):
        predicted = regress(matrix[~held], target[~held], _SIZE, 0).predict(matrix[held].astype(np.float64))
        error = float(np.median(np.abs(np.expm1(predicted - target[held]))))
    trees = regress(matrix, target, _SIZE, 0)
    return replace(ranker, features=features, trees=trees, transform="log", calibrated=True), error


def with_estimators(
    shipment: Shipment, data: Dataset | None, selector_revision: Callable[[], str | None], wanted: bool | None
) -> Shipment:
    """With a model for each metric that the engine has one for, or if `wanted`, for each metric that is shipped.

    hipDNN uses one only if it names the engine's selector revision, which a build works out from its rankers and
    its compiled kernels. `selector_revision` gives that of the tree with this shipment in it, if it is known.
    """
    metrics = [] if wanted is False else shipment.estimated_metrics(every=bool(wanted))
    if not metrics and not wanted:
        return shipment

    def without(cause: str) -> Shipment:
        if wanted:
            raise KernelrankError(f"not shipped, because no predict_engine model can be made: {cause}")
        log.warning("no predict_engine model is shipped, because %s", cause)
        return shipment

    if shipment.engine.slot:
        return without("one slot's timings do not give the speed of the whole engine: train it with uhd_gen")
    if data is None or not len(picks := _picks(shipment, data)):
        return without("the timings are not at hand: name them with --store or --revision")
    flops = picks.variable("flops")
    counted = bool((flops > 0).all())
    if not (metrics := [metric for metric in metrics if counted or metric != TFLOPS]):
        return without("these graphs have no FLOP count: add --metric time")
    if not (selector := selector_revision()):
        return without(
            "only a hipDNN build knows the selector revision that it must name: ship where hipdnn_bench runs, "
            "or rebuild with this ranker and ship again with --selector-revision"
        )
    model, error = _fit(shipment.model, picks, np.log((flops / 1e6 if counted else 1e3) / picks.time_us))
    estimators = [
        Estimator(
            metric, per_millisecond(model) if counted and metric != TFLOPS else model, len(picks), error
        )
        for metric in metrics
    ]
    return shipment.with_estimators(estimators, selector)
