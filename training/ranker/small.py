"""The small form of a model, learned from the timings that it trained on and from its own order around them."""

from collections.abc import Mapping
from dataclasses import fields, replace
from itertools import pairwise

import lightgbm
import numpy as np

from kernelrank.core.expr.expressions import KERNEL, Expr, references
from kernelrank.core.expr.program import Floats
from kernelrank.core.records.trees import Ensemble
from kernelrank.features.definitions import guarded
from kernelrank.models.export.small import SmallModel
from kernelrank.models.model import Model
from kernelrank.training.data.dataset import Dataset, Singles
from kernelrank.training.ranker import boosting, calibration, teacher
from kernelrank.training.ranker.neighbours import Neighbourhood
from kernelrank.training.ranker.screen import fit_screen

# The most features that read the problem alone, the knobs alone, and both. The last cost the most time.
_MOST_SHARED, _MOST_KNOWN, _MOST_PAIRED = 32, 14, 14
_MOST_CUTS = 47
_NEIGHBOURS, _DRAW = 50_000, 10_000
_TRUST = 0.6  # the full model's share in the label of a timed row
_UNIT = 64  # of score, for e times the odds of being the best. Leaves are rounded to whole numbers
_SOFTNESS = 0.02
_ROUNDS, _TRIAL_ROUNDS = 140, 12
_TREES = {
    "num_leaves": 32,
    "max_depth": 5,
    "learning_rate": 0.45,
    "feature_fraction": 0.5,
    "lambda_l2": 3,
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
}


def _examples(model: Model, data: Dataset, random: np.random.Generator) -> Dataset:
    scores = data.scores(model)
    slope = calibration.slope(data, scores) or 1.0

    def log_speed(rows: Dataset) -> Floats:
        scores = slope * rows.scores(model)
        behind: Floats = np.maximum(scores - np.maximum.reduceat(scores, rows.starts)[rows.case], -50)
        return behind

    examples, around = teacher.smoothed(data, log_speed, _TRUST), Neighbourhood(data, random)
    wanted = min(_NEIGHBOURS, 50 * len(data))
    for done in range(0, wanted, _DRAW):
        examples = examples.followed_by(teacher.labelled(around.draw(min(_DRAW, wanted - done)), log_speed))
    return examples


def _never_null(expr: Expr) -> Expr:
    """A sum is never text, which as a feature is null too."""
    if isinstance(expr, dict) and expr == guarded(inner := expr.get("value_or_default", [0])[0]):
        expr = inner
    return guarded({"+": [expr]})


def _cuts(values: Singles) -> Floats:
    """Between the quantiles, each with as few digits as lie there."""
    points = np.unique(values)
    if len(points) > _MOST_CUTS + 1:
        points = np.unique(np.quantile(values, np.linspace(0, 1, _MOST_CUTS + 1), method="lower"))
    rounded = (
        next(cut for digits in range(1, 18) if low <= (cut := float(f"{(low + high) / 2:.{digits}g}")) < high)
        for low, high in pairwise(points.tolist())
    )
    return np.fromiter(rounded, dtype=np.float64)


def _ranked(matrix: Singles, cuts: list[Floats]) -> Singles:
    """`cuts` is extended to every column that it lacks."""
    cuts += map(_cuts, matrix.T[len(cuts) :])
    return np.column_stack([*map(np.searchsorted, cuts, matrix.T)]).astype(np.float32)


def _boost(data: Dataset, ranks: Singles, start: Floats, rounds: int, seed: int) -> lightgbm.Booster:
    """By the same cross-entropy as the screen's, among the candidates that it keeps, from its log-odds `start`."""
    shares = data.speed ** (1 / _SOFTNESS)
    shares /= np.bincount(data.case, shares)[data.case]

    def objective(added: Floats, _: object) -> tuple[Floats, Floats]:
        odds = np.exp(np.clip(start + added, -40, 40))
        odds /= np.bincount(data.case, odds)[data.case]
        return odds - shares, np.maximum(odds * (1 - odds), 1e-3)

    parameters = boosting.parameters(len(ranks), seed) | _TREES
    parameters["min_data_in_leaf"] = min(20, len(ranks) // 200 + 1)
    rows = lightgbm.Dataset(ranks, params=parameters)
    return lightgbm.train(parameters | {"objective": objective}, rows, rounds)


def _with_real_cuts(trees: Ensemble, cuts: list[Floats]) -> Ensemble:
    """From trees that split ranks and give log-odds."""
    value = np.rint(trees.value * _UNIT) + 0.0
    for node in np.flatnonzero(trees.feature >= 0):
        value[node] = cuts[trees.feature[node]][int(trees.value[node])]
    return replace(trees, value=value)


def _groups(features: Mapping[str, Expr]) -> list[list[str]]:
    groups: list[list[str]] = [[], [], []]
    for name, expr in features.items():
        knobs = [read.startswith(KERNEL) for read in references(expr)]
        groups[any(knobs) * (1 + (not all(knobs)))].append(name)
    return groups


def fit_small(model: Model, data: Dataset, unseen: Dataset | None, seed: int = 0) -> SmallModel:
    """Both datasets have the model's catalog. `unseen` sets the shortlist, and changes no order."""
    examples = _examples(model, data, np.random.default_rng([seed, 3]))
    exprs = {name: _never_null(expr) for name, expr in model.features.items()}
    uses = dict(zip(exprs, np.bincount(model.trees.feature + 1, minlength=len(exprs) + 1)[1:], strict=True))
    shared, known, paired = _groups(exprs)
    features = {name: exprs[name] for name in sorted(shared, key=lambda name: -uses[name])[:_MOST_SHARED]}
    features = features or {"(constant)": guarded(0)}

    cuts: list[Floats] = []
    firsts = examples.rows(np.isin(np.arange(len(examples.case)), examples.starts, kind="table"))
    ranks = _ranked(firsts.matrix(list(features.values())), cuts)
    # Half of the screen's log-odds is the best start for the trees, which see the knobs and so know more.
    screen = fit_screen(examples, list(cuts), ranks, _UNIT / 2, seed)
    small = SmallModel(**{part.name: getattr(model, part.name) for part in fields(model)}, screen=screen)
    small = replace(
        small, features=features, trees=boosting.constant(0), transform="identity", calibrated=False
    )

    parts = [small.screened(part.problems, part.case, part.instance) for part in examples.chunks(200_000)]
    scores, leading = map(np.concatenate, zip(*parts, strict=True))
    # A failure that the screen keeps must be learned, but a case of nothing else teaches nothing.
    leading &= np.bincount(examples.case, leading * examples.speed)[examples.case] > 0
    leaders, others = examples.rows(leading), known + paired
    start = (scores[leading] - np.maximum.reduceat(scores[leading], leaders.starts)[leaders.case]) / _UNIT
    ranks = _ranked(leaders.matrix([*features.values(), *(exprs[name] for name in others)]), cuts)
    if np.ptp(ranks, axis=0).any():
        gains = _boost(leaders, ranks, start, _TRIAL_ROUNDS, seed).feature_importance("gain")
        column = {name: len(features) + i for i, name in enumerate(others)}
        best = [sorted(names, key=lambda name: -gains[column[name]]) for names in (known, paired)]
        chosen = best[0][:_MOST_KNOWN] + best[1][:_MOST_PAIRED]
        columns = [*range(len(features)), *(column[name] for name in chosen)]
        rounds = min(_ROUNDS, 20 + len(leaders) // 100)
        trees = boosting.to_ensemble(_boost(leaders, ranks[:, columns], start, rounds, seed))
        features |= {name: exprs[name] for name in chosen}
        small = replace(small, features=features, trees=_with_real_cuts(trees, [cuts[c] for c in columns]))
    return replace(
        small, shortlist_gap=calibration.shortlist_gap(unseen, unseen.scores(small)) if unseen else None
    )
