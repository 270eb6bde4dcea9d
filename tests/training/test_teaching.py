"""The parts that teach the trees: neighbours and the networks' optimizers."""

import numpy as np

from helpers.ranker import dataset, gemm, gemms, listed, swept, tiled
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.catalog import Catalog, Instance, Rule
from kernelrank.core.records.measurement import Status
from kernelrank.ops.conv.sampling import ConvSampler
from kernelrank.ops.gemm.sampling import GemmSampler
from kernelrank.ops.parse import parse_problem
from kernelrank.training.ranker import neighbours
from kernelrank.training.ranker.neighbours import Neighbourhood, neighbour
from kernelrank.training.ranker.optimizers import Adam, Soap


def conv(**fields):
    base = {"op": "conv_dgrad", "dtype": "bf16", "layout": "NHWC", "n": 8, "input": [7, 7], "filter": [7, 7]}
    return parse_problem(base | fields)


def test_a_neighbour_is_its_parents_kind_of_problem_at_other_sizes():
    random, donor = np.random.default_rng(0), conv(n=256, c=1000, k=30, input=[56, 56], filter=[1, 1])
    found = [neighbour(ConvSampler(), conv(c=96, k=96, groups=96), donor, random).fields for _ in range(50)]
    assert all(f["c"] == f["groups"] and f["c"] % 8 == 0 and list(f["filter"]) == [7, 7] for f in found)
    assert any((f["n"], f["c"], list(f["input"])) == (256, 1000, [56, 56]) for f in found)
    assert len({f["c"] for f in found}) > 5
    found = [neighbour(GemmSampler(), gemm(100, 3, 64), gemm(512, 512, 77), random).fields for _ in range(50)]
    assert all((f["m"] % 8, f["n"], f["k"] % 8) == (4, 3, 0) for f in found)


def test_a_leading_dimension_keeps_its_padding():
    parent = parse_problem(
        {"op": "gemm", "dtype": "fp16", "m": 64, "n": 32, "k": 16, "trans": "TN", "lda": 24}
    )
    random = np.random.default_rng(0)
    found = [neighbour(GemmSampler(), parent, gemm(512, 512, 512), random).fields for _ in range(20)]
    assert {f["lda"] - f["k"] for f in found} == {8} and len({f["k"] for f in found}) > 1


def test_neighbours_obey_the_rules_and_inherit_failures():
    tall = (Rule(parse("m >= 256"), "too few rows"),)
    instances = Instance("any", {"i": 0}), Instance("bad", {"i": 1}), Instance("tall", {"i": 2}, rules=tall)
    catalog = Catalog("ruled", "gemm", (*instances, Instance("untimed", {"i": 3})), checked=True)
    rows = {}
    for problem in gemms(30):
        rows[problem] = {"any": 2, "bad": Status.WRONG} | ({"tall": 1} if problem.fields["m"] >= 256 else {})
    data = dataset(catalog, listed(rows))
    nearby = Neighbourhood(data, np.random.default_rng(0)).draw(200)
    assert len(set(nearby.problems) - set(data.problems)) > 150
    assert (nearby.sizes == 2 + (nearby.variable("m") >= 256)).all()
    assert (np.isinf(nearby.time_us) == (nearby.instance == catalog.index["bad"])).all()


def test_a_draw_stops_at_its_limit_of_rows(monkeypatch):
    monkeypatch.setattr(neighbours, "_MOST_ROWS", 100)
    data = dataset(tiled(), swept(tiled(), gemms(10)))
    assert len(Neighbourhood(data, np.random.default_rng(0)).draw(1000)) == 7


def test_soap_fits_correlated_inputs_sooner_than_adam():
    random = np.random.default_rng(1)
    inputs = (random.normal(size=(200, 1)) + 0.1 * random.normal(size=(200, 12))).astype(np.float32)
    wanted = inputs @ random.normal(size=(12, 5)).astype(np.float32)

    def error(kind):
        weights = np.zeros((12, 5), np.float32)
        optimizer = kind(weights)
        for step in range(1000):
            batch = random.integers(200, size=32)
            gradient = inputs[batch].T @ (inputs[batch] @ weights - wanted[batch]) / 32
            weights -= 0.02 * (1 - step / 1000) * optimizer.step(gradient)
        return np.square(inputs @ weights - wanted).mean()

    assert error(Soap) < error(Adam) / 2 < wanted.var() / 100
