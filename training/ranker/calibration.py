"""From ranking scores to predicted TFLOPS and to a shortlist, with the order left as it is."""

from collections.abc import Mapping

import lightgbm
import numpy as np
from scipy.stats import binom

from kernelrank.core.expr.expressions import KERNEL, Expr, references
from kernelrank.core.expr.program import Floats
from kernelrank.core.records.trees import Ensemble
from kernelrank.training.data.dataset import Dataset, Singles
from kernelrank.training.evaluation import metrics
from kernelrank.training.ranker import boosting
from kernelrank.training.ranker.hyperparameters import Hyperparameters
from kernelrank.training.ranker.network import log_speed

COVERAGE = 0.95
_CONFIDENCE = 0.9  # that the true coverage is at least COVERAGE, given the luck of the validation set
_GOOD_ERROR = 0.06
_LEVEL_TREES = {
    "objective": "l2",
    "feature_fraction": 0.7,
    "min_data_in_leaf": 3,
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
}


def slope(data: Dataset, scores: Floats) -> float:
    """Log speed for each unit of score, within a problem and mostly among its leaders."""
    weight = data.speed**2
    totals = np.bincount(data.case, weight)

    def centred(values: Floats) -> Floats:
        return values - (np.bincount(data.case, weight * values) / totals)[data.case]

    x, y = centred(scores), centred(log_speed(data))
    return max(float((weight * x * y).sum() / max((weight * x * x).sum(), 1e-12)), 0.0)


def shortlist_gap(data: Dataset, scores: Floats) -> float | None:
    """The gap in score that covers `COVERAGE` of new problems. `data` is problems that the scores did not see.

    The widest of n gaps covers n / (n + 1) of new ones on average, so fewer than 19 problems cannot say.
    """
    needed = np.sort(metrics.needed_gap(data, scores)[data.testable])
    if len(needed) / (len(needed) + 1) < COVERAGE:
        return None
    return float(needed[min(int(binom.ppf(_CONFIDENCE, len(needed), COVERAGE)), len(needed) - 1)])


def _residuals(
    data: Dataset, scores: Floats, features: Mapping[str, Expr]
) -> tuple[list[int], Singles, Floats]:
    """The problem-only columns, their values for each case, and the pick's ln(TFLOPS) less its score."""
    exprs = list(features.values())
    columns = [i for i, expr in enumerate(exprs) if not any(n.startswith(KERNEL) for n in references(expr))]
    picks = data.picks(np.where(data.speed > 0, scores, -np.inf))
    matrix = data.rows(np.isin(np.arange(len(scores)), picks)).matrix([exprs[i] for i in columns])
    return columns, matrix, np.log(data.variable("flops") / data.time_us[picks] / 1e6) - scores[picks]


def regress(matrix: Singles, target: Floats, hyper: Hyperparameters, seed: int) -> Ensemble:
    if not matrix.shape[1] or len(target) < 2:
        return boosting.constant(float(np.median(target)))
    parameters = boosting.parameters(0, seed) | _LEVEL_TREES
    parameters |= {"num_leaves": hyper.level_leaves, "learning_rate": min(0.7, 15 / hyper.level_rounds)}
    rows = lightgbm.Dataset(matrix, target, params=parameters)
    return boosting.to_ensemble(lightgbm.train(parameters, rows, hyper.level_rounds))


def level_trees(
    data: Dataset, scores: Floats, features: Mapping[str, Expr], hyper: Hyperparameters, seed: int
) -> Ensemble:
    """Trees that, added to `scores`, make the top pick's score its ln(TFLOPS).

    They read only the problem and the device, so they move all of a problem's candidates alike.
    """
    columns, matrix, target = _residuals(data, scores, features)
    return boosting.renumbered(regress(matrix, target, hyper, seed), columns)


def reduce_scale(
    training: tuple[Dataset, Floats],
    validation: tuple[Dataset, Floats],
    features: Mapping[str, Expr],
    scale: float,
    hyper: Hyperparameters,
    seed: int,
) -> float:
    """`scale`, halved for as long as that makes the top pick's TFLOPS better on validation problems.

    The top score wanders from problem to problem in a way that the level trees cannot follow. hipDNN compares
    engines by the top pick alone, so that comes before the TFLOPS of the instances behind it.
    """

    def error(factor: float) -> float:
        trees = regress(*_residuals(training[0], factor * training[1], features)[1:], hyper, seed)
        _, matrix, target = _residuals(validation[0], factor * validation[1], features)
        return float(np.median(np.abs(trees.predict(matrix.astype(np.float64)) - target)))

    least = error(scale)
    for _ in range(3):
        if least < _GOOD_ERROR or (halved := error(scale / 2)) > least * 0.95:
            break
        scale, least = scale / 2, halved
    return scale
