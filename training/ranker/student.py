"""The trees, boosted in stages. Each stage sees only the rows that can still change a pick."""

from collections.abc import Mapping
from typing import Any

import lightgbm
import numpy as np

from kernelrank.core.expr.expressions import Expr
from kernelrank.core.expr.program import Floats
from kernelrank.core.records.trees import Ensemble, concatenate
from kernelrank.models.model import Model
from kernelrank.training.data.dataset import Dataset, Mask
from kernelrank.training.ranker import boosting, parallel
from kernelrank.training.ranker.hyperparameters import Hyperparameters
from kernelrank.training.ranker.leaders import leading
from kernelrank.training.ranker.network import log_speed

# Lambdarank's scores are log-odds. This many of them to one unit of log speed makes a 10% lead 1 in log-odds.
ODDS_PER_LOG_SPEED = 10

_GRADES = 255  # a label is speed cubed in this many steps, so a loss of 0.2% is one step
_OPENING_ROWS = 150_000
_STAGE_CASES = 60_000


class Student:
    def __init__(self, features: Mapping[str, Expr], hyper: Hyperparameters, seed: int) -> None:
        self.features, self.parts = features, list[Ensemble]()
        self.gains: list[Floats] = []
        self.hyper, self._seed = hyper, seed
        self._random = np.random.default_rng([seed, 1])

    @property
    def trees(self) -> int:
        return sum(len(part.roots) for part in self.parts)

    def scores(self, data: Dataset, trees: Ensemble | None = None) -> Floats:
        """By `trees`, or else by all trees so far."""
        model = Model(data.catalog, self.features, trees or concatenate(self.parts), (), data.devices)
        model.scorer  # noqa: B018 (prepared once, before the threads share it)
        return parallel.by_chunk(lambda part: part.scores(model), data)

    def rescored(self, data: Dataset, scores: Floats) -> Floats:
        """`scores` from before the last stage, brought up to date."""
        return scores + self.scores(data, self.parts[-1])

    def adopt(self, trees: Ensemble) -> None:
        self.parts.append(trees)
        self.gains.append(np.zeros(len(self.features)))

    def keep(self, parts: int) -> None:
        del self.parts[parts:], self.gains[parts:]

    def _boost(self, data: Dataset, rounds: int, settings: dict[str, Any], **columns: Any) -> Ensemble:
        parameters = boosting.parameters(len(data.case), self._seed + len(self.parts)) | {
            "num_leaves": self.hyper.leaves,
            "feature_fraction": min(1, self.hyper.tree_features / len(self.features)),
            "min_data_in_leaf": min(20, max(1, len(data.case) // 200)),
            "min_data_in_bin": 1,
            "max_bin": self.hyper.bins,
            "bin_construct_sample_cnt": 120 * self.hyper.bins,
            "feature_pre_filter": False,
            "lambda_l2": self.hyper.leaf_penalty,
        }
        parameters |= settings
        matrix = parallel.by_chunk(lambda part: part.matrix(list(self.features.values())), data)
        rows = lightgbm.Dataset(matrix, params=parameters, **columns)
        booster = lightgbm.train(parameters, rows, rounds)
        self.gains.append(booster.feature_importance("gain"))
        return boosting.to_ensemble(booster)

    def open(self, examples: Dataset) -> None:
        """A regression on log speed over all kinds of row, which ranks the very slow ones last."""
        priority = 0.1 + 0.3 * examples.speed**2
        keep = self._random.random(len(priority)) < priority * _OPENING_ROWS / priority.sum()
        rounds = self.hyper.opening_rounds
        settings = {"objective": "l2", "learning_rate": min(0.7, max(0.2, 4 / rounds))}
        label, weight = log_speed(examples)[keep], 0.1 + examples.speed[keep] ** 2
        trees = self._boost(examples.rows(keep), rounds, settings, label=label, weight=weight)
        self.parts.append(boosting.scaled(trees, ODDS_PER_LOG_SPEED))

    def _easiest(self, examples: Dataset, scores: Floats) -> Mask:
        """The cases whose winner leads by the most already. They cost as much as any, and teach next to nothing."""
        winners, others = examples.picks(examples.speed), scores.copy()
        others[winners] = -np.inf
        lead = scores[winners] - np.maximum.reduceat(others, examples.starts)
        return lead > max(np.quantile(lead, 1 - self.hyper.skipped, method="lower"), 0)

    def stage(self, examples: Dataset, scores: Floats) -> None:
        """Lambdarank among the true leaders and those that `scores`, by the trees so far, put first."""
        width, random = self.hyper.width, self._random
        keep = leading(examples, examples.speed, width) | leading(examples, scores, width + 2)
        keep |= random.random(len(keep)) * examples.sizes[examples.case] < width / 4
        keep &= (random.random(len(examples)) * len(examples) < _STAGE_CASES)[examples.case]
        if self.hyper.skipped:
            keep &= ~self._easiest(examples, scores)[examples.case]
        data = examples.rows(keep)
        settings = {
            "objective": "lambdarank",
            "label_gain": list(range(_GRADES + 1)),
            "lambdarank_truncation_level": width + 2,
            "learning_rate": self.hyper.learning_rate * self.hyper.decay ** (len(self.parts) - 1),
            "metric": "none",
        }
        columns = {"label": np.rint(_GRADES * data.speed**3), "group": data.sizes, "init_score": scores[keep]}
        self.parts.append(self._boost(data, self.hyper.stage_rounds, settings, **columns))
