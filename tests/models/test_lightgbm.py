"""The order is LightGBM's own, on every path."""

from dataclasses import replace

import lightgbm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.serving import MI355X, ensemble
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.models.model import Model
from kernelrank.models.native.scorer import PATH_VARIABLE, available_paths
from kernelrank.ops.parse import parse_problem
from kernelrank.training.ranker.boosting import to_ensemble

BIG = 2**24
FEATURES = {"x": "x", "tile": "kernel.tile", "sum": "x + kernel.tile", "share": "y / kernel.tile"}


@pytest.fixture(scope="module", params=[31, 400], ids="{} leaves".format)
def trained(request):
    """Neighbouring whole numbers above 2^24 have different labels, and float32 cannot tell them apart."""
    catalog = Catalog("c", "any", tuple(Instance(f"i{i:03}", {"tile": 1 + i % 90}) for i in range(150)), True)
    blank = Model(catalog, {n: parse(text) for n, text in FEATURES.items()}, ensemble([]), ("r",), (MI355X,))
    problems = [parse_problem({"op": "any", "x": BIG + i, "y": 1 + i % 7}) for i in range(60)]
    rows = blank.feature_rows(problems, *np.divmod(np.arange(60 * 150), 150))
    target = np.sin(rows[:, 0] * 2) + np.cos(rows[:, 2]) + np.sin(rows[:, 1] * rows[:, 3] + rows[:, 3] * 40)
    options = {
        "num_leaves": request.param,
        "min_data_in_leaf": 2,
        "max_bin": 1023,
        "verbose": -1,
        "num_threads": 1,
    }
    booster = lightgbm.train(options, lightgbm.Dataset(rows, target), 12)
    models = []
    for path in available_paths():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(PATH_VARIABLE, path)
            models.append(replace(blank, trees=to_ensemble(booster)))
            assert models[-1].scorer == path
    return booster, models


@settings(max_examples=25)
@given(data=st.data())
def test_scores_and_order_equal_lightgbms(trained, data):
    booster, models = trained
    trees, catalog = models[0].trees, models[0].catalog
    on_threshold = [st.sampled_from(sorted(set(trees.value[trees.feature == i].tolist()))) for i in (0, 3)]
    x = data.draw(on_threshold[0] | st.integers(BIG - 5, BIG + 70))
    problem = parse_problem({"op": "any", "x": x, "y": data.draw(on_threshold[1] | st.integers(0, 9))})
    rows = models[0].feature_rows([problem], np.zeros(150, np.intp), np.arange(150))
    scores = booster.predict(rows, raw_score=True, num_threads=1)
    wanted = [(catalog.labels[i], scores[i]) for i in np.lexsort((catalog.tie_rank, -scores))]
    for model in models:
        assert model.sort(problem) == wanted
