"""A model from a dataset.

A teacher model learns the timings and labels untimed neighbours. The trees are boosted on both, with early
stopping on validation problems, and then for a few more stages on every problem. Last, the score is calibrated.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from kernelrank.core.expr.expressions import Expr
from kernelrank.core.expr.program import Floats
from kernelrank.core.progress import Progress
from kernelrank.core.records.trees import Ensemble, concatenate
from kernelrank.features.roles import recognise
from kernelrank.models.model import Model
from kernelrank.training.data import preparation, splits
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.ranker import boosting, calibration, cost, parallel, teacher, warm
from kernelrank.training.ranker.hyperparameters import Hyperparameters, hyperparameters_for
from kernelrank.training.ranker.neighbours import Neighbourhood
from kernelrank.training.ranker.roofline import fit_roofline
from kernelrank.training.ranker.search import choose_features
from kernelrank.training.ranker.student import ODDS_PER_LOG_SPEED, Student
from kernelrank.training.ranker.teacher import Networks
from kernelrank.training.ranker.validation import Validation, clearly_worse

_FEWEST_VALIDATING = 4
_SHARES = (0.0, 0.4, 0.8, 1.0)


def _validating(data: Dataset) -> np.typing.NDArray[np.bool_]:
    """A tenth of the cases, or up to a quarter of few.

    Where most are partial, the complete ones are few and seldom typical, so partial ones validate too.
    """
    count = min(len(data) // 4, max(60, len(data) // 10), 2000)
    among = data.testable if data.complete.mean() > 0.5 else data.sizes > 1
    count = min(count, int(among.sum()) // 3)
    chosen = splits.sample(data, count if count >= _FEWEST_VALIDATING else 0, "validation", among)
    return chosen if not chosen.all() else ~chosen


class _Fit:
    """The ranking trees. `record` collects what was measured and chosen on the way.

    `alone` has the hyperparameters of trees that have no teacher. The trees read only the features `kept`.
    """

    def __init__(
        self,
        data: Dataset,
        features: Mapping[str, Expr],
        hyper: Hyperparameters,
        alone: Hyperparameters,
        seed: int,
        older: Ensemble | None,
        kept: Mapping[str, Expr],
    ) -> None:
        validating = _validating(data)
        self.data, self.early = data, data.cases(~validating)
        self.validation = Validation(data.cases(validating)) if validating.any() else None
        self.random = np.random.default_rng([seed, 0])
        self.student, self.plain = Student(kept, hyper, seed), Student(features, alone, seed)
        self.record: dict[str, Any] = {"validation_problems": int(validating.sum())}
        self.networks = (
            Networks(self.early, features, hyper.networks, seed, hyper.neurons) if hyper.networks else None
        )
        # Networks win where time is smooth in the features, and plain trees where it jumps or data is scant.
        self.share = hyper.networks_share if older is None and self.networks else 0.0
        if older is not None:
            # The older trees are scaled by how well they predict these timings, which may be not at all.
            factor = calibration.slope(self.early, self.student.scores(self.early, older))
            for learner in (self.student, self.plain):
                learner.adopt(boosting.scaled(older, factor * ODDS_PER_LOG_SPEED))

    def _teacher(self, data: Dataset, share: float | None = None) -> Floats:
        share = self.share if share is None else share
        plain = self.plain.scores(data) / ODDS_PER_LOG_SPEED if share < 1 else np.zeros(len(data.case))
        return (1 - share) * plain + share * self.networks(data) if share and self.networks else plain

    def _boost_plain(self, data: Dataset, stages: int) -> None:
        if not self.plain.parts:
            self.plain.open(data)
        scores = self.plain.scores(data)
        for _ in range(stages):
            self.plain.stage(data, scores)
            scores = self.plain.rescored(data, scores)

    def _tune(self, validation: Validation) -> None:
        """The networks' share of the teacher stays as it is, unless another is clearly better."""
        losses = {share: validation.losses(self._teacher(validation.data, share)) for share in _SHARES}
        best = min(losses, key=lambda share: losses[share].mean())
        self.share = best if clearly_worse(losses[self.share], losses[best], 0.5) else self.share
        self.record["networks_share"] = self.share

    def _stages(self, data: Dataset, count: int, label: str) -> Iterator[None]:
        """Boost `count` stages, with a pause before the first and after each. Each has new neighbours."""
        student, hyper = self.student, self.student.hyper
        around = Neighbourhood(data, self.random.spawn(1)[0]) if self.share and hyper.neighbours else None
        if around and hyper.timed_rows:
            data = data.thinned(hyper.timed_rows, hyper.timed_rows // 4, self.random)
        if self.share:
            data = teacher.smoothed(data, self._teacher, hyper.trust)
        with Progress(label, count, "stages") as bar:
            if not student.parts and around:
                some = around.draw(hyper.neighbours // 3 + 1).thinned(2, 30, self.random)
                student.open(data.followed_by(teacher.labelled(some, self._teacher)))
            elif not student.parts:
                student.open(data)
            scores = student.scores(data)
            yield
            for nearby in parallel.ahead(lambda: around and around.draw(hyper.neighbours), count):
                examples, predicted = data, scores
                if nearby:
                    guesses = student.scores(nearby)
                    wanted = teacher.rows_to_label(nearby, guesses, hyper.labelled_rows, self.random)
                    examples = data.followed_by(teacher.labelled(nearby.rows(wanted), self._teacher))
                    predicted = np.concatenate([scores, guesses[wanted]])
                student.stage(examples, predicted)
                scores = student.rescored(data, scores)
                bar.advance()
                yield

    def validated_stages(self) -> None:
        """Boost until a stage makes validation regret clearly worse, and take that stage back."""
        student, validation = self.student, self.validation
        if self.networks:
            self.networks.learn(self.early, student.hyper.steps, student.hyper.batch)
            self._boost_plain(self.early, 3 if self.share < 1 else 1)
        if self.networks and validation:
            self._tune(validation)
        if not self.share:  # without networks there is nothing to distil
            student.hyper = self.plain.hyper
        curve, least = [], None
        for _ in self._stages(self.early, student.hyper.stages, "boosting"):
            if validation:
                predicted = student.scores(validation.data)
                losses = validation.losses(predicted)
                curve.append([student.trees, float(validation.data.regret(predicted).mean())])
                if least is not None and clearly_worse(losses, least, 2):
                    student.keep(len(student.parts) - 1)
                    student.hyper = replace(student.hyper, closing_stages=1)
                    break
                least = losses if least is None or losses.mean() < least.mean() else least
        self.record["curve"] = curve

    def closing_stages(self) -> None:
        """The same again with the validation problems, so that the model has learned from every one."""
        hyper = self.student.hyper
        if self.networks and self.share:
            self.networks.learn(self.data, hyper.steps // 3, hyper.batch)
        if 0 < self.share < 1:
            self._boost_plain(self.data, 2)
        for _ in self._stages(self.data, hyper.closing_stages, "boosting on every problem"):
            pass


def without_unread(features: Mapping[str, Expr], trees: Ensemble) -> tuple[dict[str, Expr], Ensemble]:
    read = np.isin(np.arange(len(features)), trees.feature)
    read[0] |= not read.any()  # hipDNN wants at least one
    kept = {name: expr for (name, expr), wanted in zip(features.items(), read, strict=True) if wanted}
    return kept, boosting.renumbered(trees, (np.cumsum(read) - 1).tolist())


def _hyperparameters(
    data: Dataset, quick: bool, max_nodes: int | None, older: Ensemble | None, limits: cost.Limits | None
) -> Hyperparameters:
    hyper = hyperparameters_for(len(data), len(data.case), quick)
    if older is not None:  # short steps, so that a few problems do not undo what was learned from many
        hyper = replace(hyper, learning_rate=hyper.learning_rate / 3)
    if max_nodes is not None:
        hyper = hyper.within(max_nodes - (len(older.feature) if older else 0))
    if limits and limits.trees:
        hyper = cost.within_trees(hyper, limits.trees - (len(older.roots) if older else 0), max_nodes is None)
    return hyper


def fit(
    data: Dataset,
    seed: int = 0,
    quick: bool = False,
    max_nodes: int | None = None,
    warm_from: Model | None = None,
    limits: cost.Limits | None = None,
) -> Model:
    """Learn from every case of `data`, partial ones included. The same arguments give the same model.

    `quick` leaves out the teacher, which takes most of the time. `limits` are on what the model costs hipDNN.
    """
    seen, limits = data.provenance(), cost.limits_for(data.catalog, limits or cost.Limits())
    data = preparation.within_memory(preparation.with_twins(data), np.random.default_rng(seed))
    roles, roofline, older = recognise(data.catalog), fit_roofline(data), None
    if warm_from is not None:
        warm.check(warm_from, data)
        roofline = warm.roofline(warm_from) or roofline
    features, roles, launch = choose_features(data, roles, roofline, seed)
    kept, warm_from = cost.within_terms(data, features, warm_from, limits, seed)
    if warm_from is not None:
        kept, older = warm.inherit(warm_from, kept)
        features = dict(kept)
        seen["trained_on"] = (
            None if warm_from.trained_on is None else seen["trained_on"] | warm_from.trained_on
        )
    hyper, alone = (_hyperparameters(data, plain, max_nodes, older, limits) for plain in (quick, True))
    run = _Fit(data, features, hyper, alone, seed, older, kept)
    features = dict(kept)
    run.validated_stages()
    gap, scale = None, 1 / ODDS_PER_LOG_SPEED
    calibrated = bool((data.variable("flops") > 0).all())
    if run.validation:
        validating = run.validation.data
        scores = run.student.scores(validating)
        gap = calibration.shortlist_gap(validating, scores)
        scale = calibration.slope(validating, scores) or scale
        if calibrated:
            pairs = (run.early, run.student.scores(run.early)), (validating, scores)
            scale = calibration.reduce_scale(*pairs, features, scale, hyper, seed)
    run.closing_stages()

    trees = boosting.scaled(concatenate(run.student.parts), scale)
    ranking_trees, gains = len(trees.roots), np.sum(run.student.gains, axis=0)
    if calibrated:
        level = calibration.level_trees(data, run.student.scores(data, trees), features, hyper, seed)
        trees = concatenate([trees, level])
    trees = trees.rounded()
    importance = {n: round(float(g / gains.sum()), 5) for n, g in zip(features, gains, strict=True) if g > 0}
    features, trees = without_unread(features, cost.in_single_precision(trees) if limits else trees)
    return Model(
        data.catalog,
        features,
        trees,
        data.revisions,
        data.devices,
        transform="log",
        calibrated=calibrated,
        shortlist_gap=None if gap is None else gap * scale,
        training={
            "recipe": "quick" if quick else "default",
            "seed": seed,
            "problems": len(data),
            "partial_problems": int((~data.complete).sum()),
            "runs": list(data.runs),
            "warm_from": warm_from and warm_from.id,
            "roles": roles,
            "launch": launch,
            "roofline": roofline and list(roofline),
            "plan": asdict(run.student.hyper),
            "ranking_trees": ranking_trees,
            "importance": importance,
            **({"limits": limits._asdict()} if limits else {}),
            **run.record,
        },
        **seen,
    )
