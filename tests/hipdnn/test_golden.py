"""Against values from hipDNN's own C++."""

import base64
import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from kernelrank.core.expr.program import Program
from kernelrank.hipdnn.descriptors.tree import describe
from kernelrank.hipdnn.descriptors.uhd import parse_uhd
from kernelrank.hipdnn.graphs.graph import graph_to_problem
from kernelrank.hipdnn.rankers import gbdt
from kernelrank.hipdnn.rankers.scoring import Scorer
from kernelrank.hipdnn.shipping import ship
from kernelrank.models import load

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("compact", [None, False, True])
def test_a_ranker_written_by_flatc_scores_as_in_hipdnn_also_once_we_have_written_it(shared, compact):
    golden = json.loads((shared / "hipdnn/golden/tiny_ranker.json").read_text())
    model = gbdt.decode(base64.b64decode(golden["model_bin_base64"]))
    if compact is not None:
        model = gbdt.decode(gbdt.encode(model.trees, 3, model.features_hash, model.arches, compact))
    scorer = Scorer(parse_uhd(describe("uhd", Path("tiny.uhd.json"), golden["uhd"]), 0), model)
    knobs = [{f"kernel.{name}": value for name, value in k["vars"].items()} for k in golden["kernels"]]
    for case in golden["cases"]:
        kernels = np.array(case["candidates"])
        rows = Program(scorer.features).run([case["vars"]], knobs, 0 * kernels, kernels)
        scores = scorer.scores(rows, 0 * kernels, kernels)
        assert scores.fell_back.all() == ("error" in case)
        if "error" not in case:
            assert (rows.tolist(), scores.raw.tolist()) == (case["rows"], case["raw"])
            assert scores.result == pytest.approx(case["score"], rel=1e-15)


def test_the_example_model_still_gives_the_scores_that_hipdnn_gave_its_longer_signature(shared, tmp_path):
    golden = json.loads((shared / "hipdnn/golden/example_model_scores.json").read_text())
    model = load(EXAMPLES / "models/conv_dgrad-h100.krm")
    if model.id != golden["model"]:
        pytest.skip("the example model has been trained again")
    runpy.run_path(EXAMPLES / "hipdnn/describe.py")["describe"](model.catalog, tmp_path)
    problems = [graph_to_problem(case["graph"]) for case in golden["cases"]]
    ship.prepare(model, tmp_path, problems=problems[:1], compact=True).write()
    shipped = load(tmp_path)
    for problem, case in zip(problems, golden["cases"], strict=True):
        labels, scores = zip(*case["ranked"], strict=True)
        ranked = shipped.sort(problem, labels)
        assert tuple(entry.instance for entry in ranked) == labels
        assert [entry.score for entry in ranked] == pytest.approx(scores, rel=1e-15)
