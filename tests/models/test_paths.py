"""Every native path gives the very bits of the NumPy oracle. This file needs only NumPy, pytest and hypothesis."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from helpers.serving import MI355X, ensemble, gemm, labels, tile_model
from kernelrank.core.expr.expressions import evaluate
from kernelrank.core.expr.infix import parse
from kernelrank.core.expr.operators import OPERATORS
from kernelrank.core.records.catalog import Catalog, Instance, Rule
from kernelrank.models.model import Model
from kernelrank.models.native.scorer import PATH_VARIABLE, available_paths
from kernelrank.ops.parse import parse_problem

with_fixture = settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])


@pytest.fixture(params=available_paths()[:-1])
def path(request, monkeypatch):
    monkeypatch.setenv(PATH_VARIABLE, request.param)
    return request.param


def test_every_path_that_this_cpu_has_is_tested():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512": {"avx512bw", "avx512dq", "avx512vl"}, "avx2": {"avx2", "bmi2"}}
    vector = [name for name, needed in needs.items() if needed <= flags]
    assert available_paths() == (*vector, "portable", "avx512-emulated", "numpy")


def oracle(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(PATH_VARIABLE, "numpy")
        twin = replace(model)
        assert twin.scorer == "numpy"
    return twin


def make_model(instances, features, trees, **more):
    catalog = Catalog("random", "any", tuple(instances), checked=True)
    return Model(catalog, {str(i): e for i, e in enumerate(features)}, trees, ("r",), (MI355X,), **more)


def all_pairs(problems, model):
    return problems, *np.divmod(
        np.arange(len(problems) * len(model.catalog.labels)), len(model.catalog.labels)
    )


def random_tree(rng, leaves, cuts, lean):
    """`lean` near 1 gives a chain."""
    if leaves == 1:
        return rng.choice([0.1, 0.25, rng.gauss(0, 1), rng.gauss(0, 1e-9)])
    left = rng.choice([1, leaves - 1]) if rng.random() < lean else rng.randint(1, leaves - 1)
    feature = rng.randrange(len(cuts))
    sides = [random_tree(rng, count, cuts, lean) for count in (left, leaves - left)]
    return (feature, rng.choice(cuts[feature]), *sides)


@settings(with_fixture, max_examples=30)
@given(
    seed=st.integers(0, 2**32),
    count=st.sampled_from([1, 7, 16, 33, 64, 65, 100, 129, 170, 200, 256, 257, 600]),
    features=st.sampled_from([1, 3, 17, 40, 140, 300]),
    leaves=st.lists(st.sampled_from([1, 2, 5, 33, 34, 65, 66, 127, 254, 255, 700]), min_size=3, max_size=19),
    lean=st.sampled_from([0, 0.9]),
    on_grid=st.booleans(),
)
def test_trees_on_thresholds_and_above_2_to_the_24(path, seed, count, features, leaves, lean, on_grid):
    rng, big = random.Random(seed), 2**24
    instances = [
        Instance(f"i{i}", {"a": rng.randint(1, 900), "b": rng.choice([1, 2, 3])}, priority=rng.randint(0, 2))
        for i in range(count)
    ]
    forms = [
        "x + {0}",
        "kernel.a + {0}",
        "x + kernel.a * {0}",
        "y / (kernel.a + {0})",
        "x % (kernel.b + {0})",
    ]
    exprs = [parse(rng.choice(forms).format(rng.randint(0, 9))) for _ in range(features)]
    problems = [
        parse_problem({"op": "any", "x": big + rng.randint(-3, 40), "y": rng.random()}) for _ in range(4)
    ]
    model = make_model(instances, exprs, ensemble([]), shortlist_gap=0.1)
    pairs = all_pairs(problems, model)
    rows = model.feature_rows(*pairs)
    cuts = [[*column, *np.nextafter(column, -np.inf), *np.nextafter(column, np.inf)] for column in rows.T]
    model = replace(model, trees=ensemble([random_tree(rng, n, cuts, lean) for n in leaves], base=0.3))
    model = replace(model, trees=model.trees.rounded()) if on_grid else model

    assert model.scorer == path
    assert model.raw_scores(*pairs).tobytes() == model.trees.predict(rows).tobytes()
    some = rng.sample(model.catalog.labels, rng.randint(1, count))
    for candidates, limit in ((None, None), (some, rng.randint(1, 20))):
        got, wanted = (m.sort(problems[0], candidates, limit) for m in (model, oracle(model)))
        assert got == wanted and got.shortlist == wanted.shortlist


SCALARS = [0, 1, 2, 3, -3, 7, 0.5, -0.5, 2**24 + 1, 10**14, True, False, "", "a", "ab"]
VALUES = st.sampled_from([*SCALARS, None, 1e200, "unseen", "other"])
NAMES = ["$p", "$q", "$kernel.u", "$kernel.v", "$device.cu_count", "$unbound"]


@st.composite
def expressions(draw, depth=3):
    if depth == 0 or draw(st.integers(0, 5)) == 0:
        return draw(st.sampled_from(NAMES[:4] * 5 + NAMES + SCALARS))
    op = draw(st.sampled_from(sorted(OPERATORS)))
    count = draw(st.integers(OPERATORS[op].fewest, min(OPERATORS[op].most, 4)))
    args = [draw(expressions(depth - 1)) for _ in range(count)]
    if op == "in" and draw(st.booleans()):
        args[1] = draw(st.lists(expressions(0), max_size=3))
    return {op: args}


def bound(**values):
    return {name: value for name, value in values.items() if value is not None}


def exact_tree(feature, values):
    """Each of `values` gets a leaf of its own, which the next float either way misses."""
    tree = -1.0
    for i, value in reversed(list(enumerate(sorted(values)))):
        tree = (feature, np.nextafter(value, -np.inf), -2.0 - i, (feature, value, 1.0 + i, tree))
    return tree


def check_expression(path, expr, knobs, values):
    """As a feature, as a rule and as a workspace, against `evaluate`, which defines the language."""
    instances = [Instance(f"i{i:03}", bound(u=u, v=v)) for i, (u, v) in enumerate(knobs)]
    problems = [parse_problem({"op": "any", **bound(p=p, q=q)}) for p, q in values]
    results = [
        evaluate(expr, {**p.variables, **i.variables, **MI355X.variables})
        for p in problems
        for i in instances
    ]
    rows = np.array([[r if isinstance(r, int | float) else None] for r in results], dtype=float)
    model = make_model(instances, [expr], ensemble([exact_tree(0, set(rows[~np.isnan(rows)]))]))
    assert model.scorer == path
    assert model.raw_scores(*all_pairs(problems, model)).tolist() == model.trees.predict(rows).tolist()

    ruled = [replace(i, rules=(Rule(expr, "no"),)) for i in instances]
    by_rule = make_model(ruled, [], ensemble([]))
    by_size = make_model([replace(i, workspace=expr) for i in instances], [], ensemble([]))
    for problem, own_rows in zip(problems, rows.reshape(len(problems), -1), strict=True):
        warned = [code for code, _ in model.sort(problem).warnings]
        assert warned == ["declared_order"] * bool(np.isnan(own_rows).any())
        assert labels(by_rule.sort(problem)) == [i.label for i in ruled if i.refusal(problem) is None]
        assert by_size.sort(problem, workspace_limit=2) == oracle(by_size).sort(problem, workspace_limit=2)


@settings(with_fixture, max_examples=80)
@given(
    expr=expressions(),
    knobs=st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=11),
    values=st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=3),
)
def test_nested_expressions(path, expr, knobs, values):
    check_expression(path, expr, knobs, values)


@pytest.mark.parametrize("op", sorted(OPERATORS))
def test_each_operator_on_every_kind_of_value(path, op):
    values = [0, 1, -3, 0.5, 2**24 + 1, 1e200, True, False, "", "a", "unseen", None]
    fewest, most = OPERATORS[op].fewest, OPERATORS[op].most
    args = ["$p", "$kernel.u", "$q"][: max(fewest, min(most, 2 + (op in ("if", "<"))))]
    if len(args) == 1:
        args = [{"if": ["$kernel.v", "$p", "$kernel.u"]}]
    knobs = [(value, i % 2) for i, value in enumerate(values)]
    check_expression(path, {op: args}, knobs, [(value, 2) for value in values])


def test_a_feature_with_more_thresholds_than_a_byte_tells_apart(path):
    instances = [Instance(f"i{i}", {"a": i}) for i in range(700)]
    trees = ensemble([(0, cut, 0.0, 1.0) for cut in range(800)])
    model = make_model(instances, [parse("x + kernel.a")], trees)
    assert dict(model.sort({"op": "any", "x": 5})) == {f"i{i}": i + 5 for i in range(700)}


@pytest.mark.parametrize("seed", range(6))
def test_a_limit_drops_candidates_and_changes_nothing(path, seed):
    """The leaves shrink from tree to tree, as in boosting, so that candidates fall out of reach."""
    rng = random.Random(seed)
    instances = [Instance(f"i{i}", {"a": rng.randint(1, 60)}) for i in range([200, 700][seed % 2])]
    cuts = [range(20), range(60), range(80)]
    model = make_model(instances, map(parse, ["x", "kernel.a", "x + kernel.a"]), ensemble([]))
    trees = ensemble([random_tree(rng, rng.choice([1, 9, 20, 20, 90]), cuts, 0) for _ in range(100)])
    tree = np.searchsorted(trees.roots, np.arange(len(trees.value)), side="right")
    trees = replace(trees, value=np.where(trees.feature < 0, trees.value * 0.93**tree, trees.value))
    model = replace(model, trees=trees.rounded() if seed > 2 else trees, shortlist_gap=[0, 0.3, 1][seed % 3])
    pairs = all_pairs([parse_problem({"op": "any", "x": 7})], model)
    assert model.raw_scores(*pairs).tolist() == model.trees.predict(model.feature_rows(*pairs)).tolist()
    for x in range(0, 20, 3):
        whole = model.sort({"op": "any", "x": x})
        for limit in (1, 2, 8, 40):
            first = model.sort({"op": "any", "x": x}, limit=limit)
            assert (first, first.shortlist) == (whole[:limit], whole.shortlist)


def test_a_candidate_that_can_just_tie_is_not_dropped(path):
    instances = [Instance(f"i{i:03}", {"a": i}) for i in range(100)]
    lead, catch_up = (0, 0, 0.0, (0, 98, -9.0, 1.0)), (0, 0, 1.0, 0.0)
    model = make_model(instances, ["$kernel.a"], ensemble([lead, *[0.0] * 63, catch_up]))
    assert model.sort({"op": "any"}, limit=1) == [("i000", 1.0)]


def test_threads_share_a_model(path):
    model, shapes = tile_model(), [gemm(m) for m in range(1, 400)]
    wanted = [*map(model.sort, shapes)]
    with ThreadPoolExecutor(12) as pool:
        assert all(got == wanted for got in pool.map(lambda _: [*map(model.sort, shapes)], range(12)))


def test_a_sort_releases_the_gil(path):
    instances = [Instance(f"i{i}", {"a": i}) for i in range(3000)]
    model = make_model(instances, [parse("x + kernel.a")], ensemble([(0, c, 0.0, 1.0) for c in range(2000)]))
    problem, go, ran = parse_problem({"op": "any", "x": 1}), threading.Event(), []
    model.sort(problem, limit=1)
    thread = threading.Thread(target=lambda: (go.wait(), ran.append(True)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the other thread now runs only if this one lets go
    try:
        thread.start()
        go.set()
        assert any(model.sort(problem, limit=1) and ran for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        thread.join()
