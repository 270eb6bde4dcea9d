"""Finding the features of a catalog whose knob names, or whose operation, are unknown."""

import logging
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any, NamedTuple

import lightgbm
import numpy as np

from kernelrank.core.expr.expressions import Expr
from kernelrank.core.progress import Progress
from kernelrank.core.records.problem import Problem
from kernelrank.features import unnamed
from kernelrank.features.generate import Roofline, cross_features, generate, unknown_knobs
from kernelrank.features.text import show
from kernelrank.ops import lookup, tiling
from kernelrank.training.data import splits
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.ranker import boosting
from kernelrank.training.ranker.network import log_speed
from kernelrank.training.ranker.validation import Validation
from kernelrank.training.ranker.views import View, choose_view

_FEWEST_CASES = 12
_MOST_CASES = 2400
_LEADERS, _OTHERS = 12, 8
_MOST_TILE_KNOBS = 5
_TRIAL = {"objective": "l2", "num_leaves": 15, "learning_rate": 0.25, "max_bin": 63, "min_data_in_leaf": 10}
_TRIAL_ROUNDS = 40
_GAIN = 0.995  # a trial must lower the loss to this share of the best so far
# Most roles only correct stand-in values, so one that does no harm is as likely right as not. Tiles and a split
# decide the grid, and a wrong one costs more. Trials differ by 3 to 5% by chance.
_TOLERATED = 1.1
_THRESHOLDS = {"tile_m": _GAIN, "split_k": 1.03}
_COUNTS = {"blocks": "blocks", "k_steps": "steps a block"}

log = logging.getLogger(__name__)


class _Trials:
    """Small fits on half of a sample of the problems, tested on the other half."""

    def __init__(self, data: Dataset, seed: int) -> None:
        data = data.cases(splits.sample(data, _MOST_CASES, "search"))
        data = data.thinned(_LEADERS, _OTHERS, np.random.default_rng(seed))
        half = splits.sample(data, len(data) // 2, "search half")
        self._train, self._validation = data.cases(half), Validation(data.cases(~half))
        self._parameters = boosting.parameters(0, seed) | _TRIAL

    def fit(self, features: Mapping[str, Expr]) -> lightgbm.Booster:
        matrix, weight = self._train.matrix(list(features.values())), 0.1 + self._train.speed**2
        rows = lightgbm.Dataset(matrix, log_speed(self._train), weight=weight, params=self._parameters)
        return lightgbm.train(self._parameters, rows, _TRIAL_ROUNDS)

    def loss(self, features: Mapping[str, Expr]) -> float:
        matrix = self._validation.data.matrix(list(features.values()))
        scores = np.asarray(self.fit(features).predict(matrix, num_threads=1))
        return float(self._validation.losses(scores).mean())


def _search_roles(
    data: Dataset, roles: Mapping[str, str], roofline: Roofline | None, trials: _Trials, bar: Progress
) -> dict[str, str]:
    """Greedy: the two tile sizes together, since neither means anything alone, then one role at a time."""
    sample, plausible = data.problems[:: len(data) // 200 + 1], unnamed.plausible_knobs(data.catalog)

    def loss(tried: Mapping[str, str]) -> float:
        return trials.loss(generate(data.catalog, sample, data.devices, tried, roofline))

    best, least = dict(roles), loss(roles)
    for wanted in [("tile_m", "tile_n"), *((role,) for role in unnamed.SEARCHED_ROLES[2:])]:
        open_ = [role for role in wanted if role not in best]
        free = [knob for knob in plausible[wanted[0]] if knob not in best.values()]
        free = unnamed.typical(data.catalog, wanted[0], free)[:_MOST_TILE_KNOBS]
        options = [best | dict(zip(open_, knobs, strict=True)) for knobs in permutations(free, len(open_))]
        losses = [loss(option) for option in options] if open_ else []
        if losses and min(losses) < least * _THRESHOLDS.get(wanted[0], _TOLERATED):
            best, least = options[int(np.argmin(losses))], min(losses)
        bar.advance()
        if not {"tile_m", "tile_n"} <= best.keys():
            break
    return best


def _search_quotients(
    features: Mapping[str, Expr], groups: list[dict[str, Expr]], trials: _Trials
) -> dict[str, Expr]:
    """One fit with every group ranks them by gain. Then the best few are kept, if they lower the loss."""
    everything = {name: expr for group in (features, *groups) for name, expr in group.items()}
    gain = dict(zip(everything, trials.fit(everything).feature_importance("gain"), strict=True))
    groups = sorted(groups, key=lambda group: -sum(gain[name] for name in group))
    best, least = dict(features), trials.loss(features)
    for count in sorted({min(count, len(groups)) for count in (2, 4, 8)}):
        tried = {name: expr for group in (features, *groups[:count]) for name, expr in group.items()}
        if (loss := trials.loss(tried)) < least * _GAIN:
            best, least = tried, loss
    return best


class Choice(NamedTuple):
    """The features of a fit, the roles that they assume, and in words the launch that they count."""

    features: dict[str, Expr]
    roles: dict[str, str]
    launch: dict[str, Any]


def _described(data: Dataset, features: Mapping[str, Expr], view: View) -> dict[str, Any]:
    found: dict[str, Any] = {"source": "times", "error": round(view.error or 0, 2)}
    sources = (
        {"blocks": {"source": "declaration"}} if view.error is None else {"blocks": found, "k_steps": found}
    )
    if any(instance.blocks is not None for instance in data.catalog.instances):
        sources["blocks"] = {"source": "grids"}
    return {
        _COUNTS[name]: {"expression": show(features[name]), **source}
        for name, source in sources.items()
        if name in features
    }


def choose_features(
    data: Dataset,
    roles: Mapping[str, str],
    roofline: Roofline | None,
    seed: int,
    problems: Sequence[Problem] = (),
) -> Choice:
    """They also suit the untimed `problems`. Nothing is searched where the names of a built-in operation suffice."""
    catalog, everything = data.catalog, [*data.problems, *problems]
    for feature, knob in unknown_knobs(catalog).items():
        log.warning("the feature %s is left out, because the catalog has no %s", feature, knob)
    view = choose_view(data, roles, seed)
    roles, sides = view.roles, unnamed.extents(catalog, data.problems)
    has_view = tuple(sides) == tiling.SIDES and view.error is None
    has_tiles = {"tile_m", "tile_n"} <= {*roles, *lookup.feature_formulas(catalog)}
    groups = (
        []
        if (has_view and has_tiles) or len(set(data.ids)) < _FEWEST_CASES
        else unnamed.quotients(catalog, sides)
    )
    trials = _Trials(data, seed) if groups else None
    with Progress("searching for features", len(unnamed.SEARCHED_ROLES), "steps") as bar:
        if trials and has_view:
            roles = _search_roles(data, roles, roofline, trials, bar)
        features = generate(catalog, everything, data.devices, roles, roofline, view.names)
        counted = cross_features(catalog, data.problems[:200], data.devices, roles, roofline, view.names)
        if trials:
            features = _search_quotients(features, groups, trials)
    return Choice(features, roles, _described(data, counted, view))
