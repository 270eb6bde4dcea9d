"""A model from winners: trees that give each instance its chance to win, by a softmax over a problem's instances.

Where some problems are also timed, the trees continue from the model of those, and keep learning from them too.
"""

import math
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import lightgbm
import numpy as np
from scipy.optimize import minimize_scalar

from kernelrank.core.errors import InputError
from kernelrank.core.expr.expressions import Expr
from kernelrank.core.expr.program import Floats
from kernelrank.core.records.trees import Ensemble, concatenate
from kernelrank.features import unnamed
from kernelrank.features.definitions import guarded
from kernelrank.features.generate import generate
from kernelrank.features.roles import recognise
from kernelrank.models.model import Model
from kernelrank.training.data.contests import contests
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.data.preparation import with_twins
from kernelrank.training.ranker import boosting, cost, warm
from kernelrank.training.ranker.fit import without_unread
from kernelrank.training.ranker.hyperparameters import FEWEST_NODES

# Chosen on the winners of the attention prefill table.
_ROUNDS, _QUICK_ROUNDS, _FEWEST_ROUNDS = 400, 200, 20
_LEARNING_RATE = 0.1
_NEAR = 0.02  # a timed instance this far behind the best is a third as likely to be taken for the winner
_MOST_ROWS, _FEWEST_RIVALS = 600_000, 16
_MOST_EXTENTS = 6


def _chances(data: Dataset, scores: Floats) -> Floats:
    odds = np.exp(scores - np.maximum.reduceat(scores, data.starts)[data.case])
    return np.asarray(odds / np.add.reduceat(odds, data.starts)[data.case])


def _features(data: Dataset) -> dict[str, Expr]:
    """No time shows which sizes make up the launch, so where the operation does not say, products are offered."""
    features = generate(data.catalog, data.problems, data.devices, recognise(data.catalog))
    if "blocks" not in features:
        extents = dict(list(unnamed.extents(data.catalog, data.problems).items())[:_MOST_EXTENTS])
        for names in (names for count in (2, 3) for names in combinations(extents, count)):
            features[" * ".join(names)] = guarded({"*": [extents[name] for name in names]})
        for group in unnamed.quotients(data.catalog, extents):
            features |= group
    return features


def _boost(
    data: Dataset,
    features: Mapping[str, Expr],
    wanted: Floats,
    start: Floats,
    rounds: int,
    settings: dict[str, Any],
) -> Ensemble:
    def objective(scores: Floats, _: object) -> tuple[Floats, Floats]:
        chances = _chances(data, scores + start)
        return chances - wanted, np.maximum(chances * (1 - chances), 1e-6)

    matrix = data.matrix(list(features.values()))
    if not np.ptp(matrix, axis=0).any():
        return boosting.constant(0)
    rows = lightgbm.Dataset(matrix, wanted, params=settings)
    with boosting.progress("learning from the winners", rounds) as tick:
        return boosting.to_ensemble(
            lightgbm.train(settings | {"objective": objective}, rows, rounds, callbacks=[tick])
        )


def fit_winners(
    data: Dataset,
    seed: int = 0,
    quick: bool = False,
    max_nodes: int | None = None,
    start: Model | None = None,
    limits: cost.Limits | None = None,
) -> Model:
    """Learn from `data.winners` and from every case of `data`. `start` is a model to continue from."""
    if start is not None:
        data = data.with_catalog(start.with_catalog(data.catalog).catalog)
    assert data.winners is not None
    seen, count = data.everything.provenance(), len(data) + len(data.winners)
    rivals, random = max(_FEWEST_RIVALS, _MOST_ROWS // count), np.random.default_rng(seed)
    timed = data.thinned(rivals // 2, rivals // 2, random) if len(data) else data
    examples = with_twins(timed.followed_by(contests(data.winners, data.catalog, rivals)))
    wanted = _chances(examples, np.log(examples.speed.clip(1e-9)) / _NEAR)

    limits, parts, scores = cost.limits_for(data.catalog, limits or cost.Limits()), [], np.zeros(len(wanted))
    features, start = cost.within_terms(examples, _features(examples), start, limits, seed)
    if start is not None:
        features, older = warm.inherit(start, features)
        scores = examples.scores(Model(examples.catalog, features, older, (), examples.devices))
        won = np.flatnonzero(wanted[len(timed.case) :] > 0.5) + len(timed.case)
        spread = max(
            float(np.std(scores - np.maximum.reduceat(scores, examples.starts)[examples.case])), 1e-9
        )
        surprise = minimize_scalar(
            lambda factor: -np.log(_chances(examples, scores * factor / spread)[won] + 1e-4).sum(),
            bounds=(0, 100),
            options={"xatol": 0.01},
        )
        parts, scores = [boosting.scaled(older, surprise.x / spread)], scores * surprise.x / spread
        seen["trained_on"] = None if start.trained_on is None else seen["trained_on"] | start.trained_on

    leaves = int(np.clip(math.sqrt(count) / 2, 6, 31))
    share = len(data.winners) / count  # the more problems are timed, the less there is to add
    rounds = wanted_rounds = max(_FEWEST_ROUNDS, int((_QUICK_ROUNDS if quick else _ROUNDS) * share**2))
    if limits and limits.trees:
        rounds = min(rounds, limits.trees - sum(len(part.roots) for part in parts))
    if max_nodes is not None:
        if (room := max_nodes - sum(len(part.feature) for part in parts)) < FEWEST_NODES // 4:
            raise InputError(f"{max_nodes} nodes leave no room to learn from the winners: raise --max-nodes")
        leaves = int(np.clip(math.sqrt(room) / 4, 3, leaves))
        rounds = min(rounds, room // (2 * leaves - 1))
    settings = boosting.parameters(len(wanted), seed) | {
        "num_leaves": leaves,
        "learning_rate": min(0.5, _LEARNING_RATE * math.sqrt(share * wanted_rounds / max(rounds, 1))),
        "lambda_l2": min(5, 1 + count / 250),
        "min_sum_hessian_in_leaf": min(1, count / 500),
        "min_data_in_leaf": 1,
        "min_data_in_bin": 1,
        "max_bin": 127,
        "feature_fraction": 0.4 if len(features) > 20 else 1,
        "feature_pre_filter": False,
        "metric": "none",
    }
    trees = concatenate([*parts, _boost(examples, features, wanted, scores, rounds, settings)])
    features, trees = without_unread(features, trees)
    record = {
        "recipe": "quick" if quick else "default",
        "seed": seed,
        "problems": count,
        "winners": len(data.winners),
        **({"limits": limits._asdict()} if limits else {}),
    }
    kept = {
        key: start.training[key]
        for key in ("roles", "launch")
        if start and len(data) and key in start.training
    }
    warm_from = start and (start.training.get("warm_from") if len(data) else start.id)
    return Model(
        examples.catalog,
        features,
        trees,
        data.revisions,
        data.devices,
        training=record | kept | {"warm_from": warm_from},
        **seen,
    )
