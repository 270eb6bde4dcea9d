"""The recipe of AMD's uhd_gen, as its sources state it: a regression on ln(TFLOPS) with no cross features."""

from collections.abc import Iterable, Mapping

import lightgbm
import numpy as np

from kernelrank.core.expr.expressions import Expr, literal
from kernelrank.core.records.problem import Scalar
from kernelrank.features.definitions import guarded
from kernelrank.features.generate import definitions, problem_values
from kernelrank.models.model import Model
from kernelrank.ops import lookup
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.ranker import boosting

MAX_ROUNDS = 500
_PATIENCE = 50
_FOLDS = 5
_PARAMETERS = {
    "objective": "regression",
    "metric": "rmse",
    "num_leaves": 127,
    "learning_rate": 0.05,
    "feature_fraction": 0.8,
    "bagging_fraction": 0.8,
    "bagging_freq": 5,
}


def _scalars(rows: Iterable[Mapping[str, Scalar]]) -> dict[str, Expr]:
    """Every value that varies. Text is its place in sorted order, which the trees take for a number."""
    rows, features = list(rows), dict[str, Expr]()
    for name in sorted({name for row in rows for name in row}):
        if len(values := {row.get(name) for row in rows}) > 1:
            texts = sorted(value for value in values if isinstance(value, str))
            codes = [
                part for i, text in enumerate(texts) for part in ({"==": [f"${name}", literal(text)]}, i)
            ]
            features[name] = guarded({"if": codes} if codes else f"${name}")
    return features


def _features(data: Dataset) -> dict[str, Expr]:
    rows = problem_values(data.catalog, data.problems)
    formulas = lookup.baseline_features(data.catalog.op) or {"intensity": "flops / bytes"}
    features = _scalars(rows) | _scalars(device.variables for device in data.devices)
    features |= _scalars(instance.variables for instance in data.catalog.instances)
    derived = definitions(data.catalog, rows).define(formulas)
    return features | {name: guarded(expr) for name, expr in derived.items()} or {"constant": guarded(0)}


def shortcut(data: Dataset) -> int | None:
    """The rounds to use without cross-validating, if any.

    With thousands of problems it takes minutes, and overfitting before the cap is unlikely.
    """
    return MAX_ROUNDS if len(data) >= 2000 else None


def fit_baseline(data: Dataset, seed: int = 0, rounds: int | None = None) -> Model:
    """`rounds` replaces the cross-validation that chooses them, which is four fifths of the work."""
    from sklearn.model_selection import GroupKFold

    ran = data.rows(np.isfinite(data.time_us))
    flops = ran.variable("flops")
    calibrated = bool((flops > 0).all())
    labels = np.log((flops[ran.case] / 1e6 if calibrated else 1) / ran.fastest_us)
    features = _features(ran)
    parameters = boosting.parameters(len(labels), seed) | _PARAMETERS
    if len(labels) < 4:  # a bag would be empty
        parameters["bagging_freq"] = 0
    rows = lightgbm.Dataset(
        ran.matrix(list(features.values())), labels, params=parameters, free_raw_data=False
    )
    names, groups = np.unique(ran.ids, return_inverse=True)
    if rounds is None and len(names) > 1:
        folds = GroupKFold(min(_FOLDS, len(names))).split(labels, groups=groups[ran.case])
        with boosting.progress("choosing the baseline's rounds", MAX_ROUNDS) as tick:
            stop = lightgbm.early_stopping(_PATIENCE, verbose=False)
            history = lightgbm.cv(parameters, rows, MAX_ROUNDS, folds=folds, callbacks=[stop, tick])
        rounds = int(np.argmin(np.array(history["valid rmse-mean"]))) + 1
    rounds = rounds or MAX_ROUNDS
    with boosting.progress("fitting the baseline", rounds) as tick:
        booster = lightgbm.train(parameters, rows, rounds, callbacks=[tick])
    return Model(
        data.catalog,
        features,
        boosting.to_ensemble(booster),
        data.revisions,
        data.devices,
        transform="log",
        calibrated=calibrated,
        training={"recipe": "uhd_gen", "seed": seed, "rounds": rounds, **_PARAMETERS},
        **data.provenance(),
    )
