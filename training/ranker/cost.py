"""Training within what a ranker may cost hipDNN, which evaluates every term and walks every tree for each kernel."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import lightgbm
import numpy as np

from kernelrank.core.errors import InputError
from kernelrank.core.expr.expressions import KERNEL, Expr, references
from kernelrank.core.expr.program import Floats, Indices
from kernelrank.core.expr.simplify import term_count
from kernelrank.core.files import canonical_json
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.trees import Ensemble
from kernelrank.features.definitions import guarded
from kernelrank.hipdnn.rankers.metric import CLOCK_TERMS, CLOCK_TREES
from kernelrank.hipdnn.rankers.signature import (
    MOST_TERMS,
    MOST_TREES,
    Translator,
    bound_in_training,
    fixed_in_training,
)
from kernelrank.models.model import Model
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset, Singles
from kernelrank.training.ranker import boosting
from kernelrank.training.ranker.hyperparameters import Hyperparameters
from kernelrank.training.ranker.network import log_speed
from kernelrank.training.ranker.validation import Validation

FEWEST_TERMS, FEWEST_TREES = 100, 20

_MOST_CASES, _LEADERS, _OTHERS = 2400, 12, 8
_TRIAL = {"objective": "l2", "num_leaves": 31, "learning_rate": 0.15, "max_bin": 63, "feature_fraction": 0.5}
_TRIAL_ROUNDS = 100
_KEPT = (
    0.7  # of the terms, from one trial to the next. A feature can only show its worth once its twin has gone
)
_ONCE = 0.25  # the price of a term that reads only the graph or only the kernel, which hipDNN need not repeat
_INHERITED = 0.7  # of each limit, at most
_BY_GAIN = 0.01
_MOST_LEAVES = 127
_LEVEL, _OPENING = 0.12, 0.08  # shares of the trees


class Limits(NamedTuple):
    """Of the shipped ranker: the operators and leaves of its features, and its trees."""

    terms: int | None = None
    trees: int | None = None


def limits_for(catalog: Catalog, asked: Limits) -> Limits | None:
    """What the user `asked` for. A catalog that came from hipDNN's descriptors has a default for each."""
    for flag, value, least in (
        ("--max-terms", asked.terms, FEWEST_TERMS),
        ("--max-trees", asked.trees, FEWEST_TREES),
    ):
        if value is not None and value < least:
            raise InputError(f"{value} is too few for a model: raise {flag} to {least} or more")
    if catalog.engine:
        return Limits(asked.terms or MOST_TERMS, asked.trees or MOST_TREES)
    return asked if any(asked) else None


def shipped_terms(data: Dataset, features: Sequence[Expr]) -> Floats:
    """Each feature's terms as `ship` writes it, or as it stands if the model cannot be shipped."""
    seen, cards = data.provenance(), {name for device in data.devices for name in device.variables}
    kernels = [instance.variables for instance in data.catalog.instances]
    values = seen["ranges"], seen["choices"]
    translate = Translator(
        data.catalog.op, fixed_in_training(*values), cards, kernels, bound=bound_in_training(*values)
    )
    with suppress(InputError):
        features = translate(features)
    return np.array([term_count(feature) for feature in features], dtype=np.float64)


def within_terms(
    data: Dataset, features: Mapping[str, Expr], older: Model | None, limits: Limits | None, seed: int
) -> tuple[Mapping[str, Expr], Model | None]:
    """The features that new trees may read, and as much of the `older` model as they can continue from."""
    if limits and older:
        older = _inheritable(older, data, limits)
    return affordable(
        data, features, limits.terms, seed, older
    ) if limits and limits.terms else features, older


def _inheritable(source: Model, data: Dataset, limits: Limits) -> Model:
    """`source` with as many of its first trees as leave room for new ones. Boosting can stop after any tree."""
    terms, trees = shipped_terms(data, list(source.features.values())), source.trees
    count = source.training.get("ranking_trees", len(trees.roots))
    count = (
        min(count, int(_INHERITED * limits.trees), limits.trees - FEWEST_TREES // 2)
        if limits.trees
        else count
    )
    while (
        count
        and limits.terms
        and terms[_read(boosting.leading(trees, count))].sum() > _INHERITED * limits.terms
    ):
        count = count * 3 // 4
    kept = boosting.leading(trees, count) if count else boosting.constant(0)
    return replace(source, trees=kept, training={**source.training, "ranking_trees": len(kept.roots)})


def _read(trees: Ensemble) -> list[int]:
    return sorted(set(trees.feature.tolist()) - {-1})


def affordable(
    data: Dataset, features: Mapping[str, Expr], limit: int, seed: int, older: Model | None = None
) -> dict[str, Expr]:
    """The features that save the most regret for their price, within `limit` terms.

    The features that the trees of `older` read are paid for first.
    """
    exprs = list(features.values())
    inherited = [list(older.features.values())[i] for i in _read(older.trees)] if older else []
    terms, paid = np.split(shipped_terms(data, exprs + inherited), [len(exprs)])
    terms[np.isin([*map(canonical_json, exprs)], [*map(canonical_json, inherited)])] = 0
    room = limit - paid.sum() - CLOCK_TERMS
    kept = np.flatnonzero(terms <= room)
    mixed = np.array([len({name.startswith(KERNEL) for name in references(e)}) > 1 for e in exprs])
    price = np.maximum(terms * np.where(mixed, 1, _ONCE), 1)
    if terms[kept].sum() > room:
        sample = data.cases(splits.sample(data, _MOST_CASES, "cost"))
        sample = sample.thinned(_LEADERS, _OTHERS, np.random.default_rng(seed))
        matrix = sample.matrix(exprs)
        while (total := terms[kept].sum()) > room:
            ranked = kept[np.argsort(-_worth(sample, matrix[:, kept], seed) / price[kept], kind="stable")]
            kept = np.sort(_filled(ranked, terms, max(room, _KEPT * total)))
    names = list(features)
    return {names[i]: exprs[i] for i in kept} or {"constant": guarded(0)}


def _filled(ranked: Indices, terms: Floats, room: float) -> Indices:
    chosen = []
    for index in ranked.tolist():
        if terms[index] <= room:
            chosen.append(index)
            room -= terms[index]
    return np.array(chosen, dtype=np.intp)


def _worth(sample: Dataset, matrix: Singles, seed: int) -> Floats:
    """Each feature's share of the regret that shuffling it adds to a small fit. LightGBM's gain breaks ties."""
    testing = splits.sample(sample, len(sample) // 3, "cost test")
    if testing.all() or not testing.any():
        return np.ones(matrix.shape[1])
    train, test, random = sample.cases(~testing), sample.cases(testing), np.random.default_rng(seed)
    parameters = boosting.parameters(0, seed) | _TRIAL
    label, weight, rows = log_speed(train), 0.1 + train.speed**2, matrix[testing[sample.case]]
    examples = lightgbm.Dataset(matrix[~testing[sample.case]], label, weight=weight, params=parameters)
    booster, validation = lightgbm.train(parameters, examples, _TRIAL_ROUNDS), Validation(test)

    def loss() -> float:
        return float(validation.losses(np.asarray(booster.predict(rows, num_threads=1))).mean())

    gain, least, added = np.asarray(booster.feature_importance("gain")), loss(), np.zeros(rows.shape[1])
    for index in np.flatnonzero(gain):
        column = rows[:, index].copy()
        by_case = column[test.starts]
        of_problem = (column == by_case[test.case]).all()  # then it stays the same for a problem's kernels
        rows[:, index] = random.permutation(by_case)[test.case] if of_problem else random.permutation(column)
        added[index], rows[:, index] = max(loss() - least, 0), column
    return np.asarray(added / (added.sum() or 1) + _BY_GAIN * gain / (gain.sum() or 1))


def within_trees(hyper: Hyperparameters, trees: int, grow: bool) -> Hyperparameters:
    """Fewer trees, each taking a longer step. They may `grow` leaves, since a walk's length is their logarithm."""
    stages, trees = hyper.stages + hyper.closing_stages, trees - CLOCK_TREES
    if hyper.opening_rounds + stages * hyper.stage_rounds + hyper.level_rounds <= trees:
        return hyper
    level = min(hyper.level_rounds, math.ceil(_LEVEL * trees))
    rounds = max(
        1, min(hyper.stage_rounds, int(trees - level - min(hyper.opening_rounds, _OPENING * trees)) // stages)
    )
    fewer = hyper.stage_rounds / rounds
    if hyper.networks and fewer > 1.5:  # the time that fewer trees save goes into better examples for each
        hyper = replace(
            hyper, networks=max(hyper.networks, 4), neighbours=hyper.neighbours * 3 // 2, skipped=0
        )
    return replace(
        hyper,
        leaves=min(_MOST_LEAVES, int(hyper.leaves * fewer)) if grow else hyper.leaves,
        learning_rate=min(0.4, hyper.learning_rate * fewer**0.4),
        opening_rounds=min(hyper.opening_rounds, trees - level - stages * rounds),
        stage_rounds=rounds,
        level_rounds=level,
        level_leaves=min(63, hyper.level_leaves * hyper.level_rounds // level)
        if grow
        else hyper.level_leaves,
    )


def in_single_precision(trees: Ensemble) -> Ensemble:
    """Compact trees then store each value in half the bytes. The features were float32 in training anyway."""
    return replace(trees, value=np.clip(trees.value, -3e38, 3e38).astype(np.float32).astype(np.float64))
