"""A model from a dataset."""

import lightgbm
import numpy as np

from kernelrank.features.generate import generate
from kernelrank.features.roles import recognise
from kernelrank.models.model import Model
from kernelrank.training.boosting import REPEATABLE, to_ensemble
from kernelrank.training.dataset import Dataset
from kernelrank.training.roofline import fit_roofline


def fit(data: Dataset, seed: int = 0) -> Model:
    """Learn from every case of `data`, partial ones included."""
    features = generate(
        data.catalog, data.problems, data.devices, recognise(data.catalog), fit_roofline(data)
    )
    params = REPEATABLE | {
        "objective": "lambdarank",
        "label_gain": list(range(31)),
        "lambdarank_truncation_level": 8,
        "num_leaves": 127 if len(data) > 2000 else 31,
        "learning_rate": 0.05,
        "feature_fraction": 0.6,
        "num_threads": 1,
        "seed": seed,
    }
    labels = np.rint(30 * data.speed**4)
    rows = lightgbm.Dataset(data.matrix(list(features.values())), labels, group=data.sizes, params=params)
    trees = to_ensemble(lightgbm.train(params, rows, 400))
    return Model(
        data.catalog,
        features,
        trees,
        data.revisions,
        data.devices,
        trained_on=frozenset(data.ids.tolist()),
        training={"runs": list(data.runs)},
    )
