"""Training to a limit on terms and trees. The times come from a formula and describe no real device."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.ranker import dataset, formula_us, gemms, revision_of, swept, tiled
from kernelrank.core.errors import InputError
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.core.store.rows import to_table
from kernelrank.hipdnn.shipping import report, ship
from kernelrank.training.data.loading import from_rows
from kernelrank.training.ranker import cost
from kernelrank.training.ranker.cost import Limits
from kernelrank.training.ranker.fit import fit
from kernelrank.training.ranker.hyperparameters import hyperparameters_for
from kernelrank.training.train import Settings, fit_model

DESCRIBE = runpy.run_path(Path(__file__).parents[2] / "examples/hipdnn/describe.py")["describe"]


@pytest.fixture(scope="module")
def data():
    return dataset(tiled(), swept(tiled(), gemms(120)))


def test_only_a_catalog_from_descriptors_has_limits_by_default():
    bound = replace(tiled(), engine={"name": "example:Gemm"})
    assert cost.limits_for(tiled(), Limits()) is None
    assert cost.limits_for(tiled(), Limits(trees=50)) == (None, 50)
    assert (cost.limits_for(bound, Limits()), cost.limits_for(bound, Limits(9000))) == (
        (4000, 500),
        (9000, 500),
    )
    with pytest.raises(InputError, match="raise --max-trees to 20"):
        cost.limits_for(bound, Limits(trees=5))


@given(st.integers(1, 10**5), st.integers(cost.FEWEST_TREES // 2, 2000), st.booleans())
def test_any_fit_keeps_to_its_trees_with_room_for_a_time_ranker(cases, trees, quick):
    hyper = cost.within_trees(hyperparameters_for(cases, 100 * cases, quick), trees, True)
    rounds = (
        hyper.opening_rounds,
        (hyper.stages + hyper.closing_stages) * hyper.stage_rounds,
        hyper.level_rounds,
    )
    assert min(rounds) > 0 and sum(rounds) + 2 <= trees


def test_a_feature_that_saves_regret_goes_before_cheaper_ones_that_do_not(data):
    turns = "ceil_div(ceil_div(m, kernel.tile_m) * ceil_div(n, kernel.tile_n), 64)"
    useful = parse(
        f"{turns} * (kernel.tile_m * kernel.tile_n + 48 * (kernel.tile_m + kernel.tile_n)) / (m * n)"
    )
    idle = {f"idle {i}": parse(f"(k + {i} * kernel.tile_m) % {7 + 2 * i}") for i in range(2, 12)}
    room = int(cost.shipped_terms(data, [useful])[0]) + 50
    kept = cost.affordable(data, idle | {"useful": useful}, room, 0)
    assert "useful" in kept and cost.shipped_terms(data, list(kept.values())).sum() <= room


def test_shipped_rankers_keep_to_the_limits_also_from_a_larger_older_model(data, tmp_path):
    DESCRIBE(data.catalog, tmp_path)
    older, test = fit(data, quick=True), dataset(tiled(), swept(tiled(), gemms(60, seed=1)))
    assert len(older.trees.roots) > 60 and cost.shipped_terms(data, list(older.features.values())).sum() > 600
    for source in (None, older):
        model = fit(data, quick=True, warm_from=source, limits=Limits(600, 60))
        for ranker in ship.prepare(model, tmp_path, metrics=["tflops", "time"]).rankers:
            assert report.cost(ranker)["feature_terms"] <= 600 and report.cost(ranker)["trees"] <= 60
        assert test.regret(test.scores(model)).mean() < 0.03


@pytest.mark.exhaustive
@pytest.mark.parametrize("timed", [0, 20])
def test_a_model_of_winners_keeps_to_the_limits_too(data, timed):
    catalog, listed = tiled(), gemms(100, seed=2)
    rows = swept(catalog, listed[:timed])
    for problem in listed[timed:]:
        best = min(catalog.instances, key=lambda instance: formula_us(problem, instance))
        rows.append(Measurement(problem.key, best.label, Status.WINNER, None))
    winners = from_rows([(revision_of(catalog), to_table(rows))], winners=True)
    model = fit_model(winners, 0, Settings("quick", limits=Limits(600, 40)))
    assert (
        len(model.trees.roots) <= 40 and cost.shipped_terms(data, list(model.features.values())).sum() <= 600
    )
    assert data.regret(data.scores(model)).mean() < 0.06
