"""Finding the launch of an operation that nobody declared. The times come from a formula."""

import math
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.ranker import DEVICE, InProcess, dataset, listed, stored
from kernelrank.backends.python.launch_log import LaunchLog
from kernelrank.backends.python.launches import Launch
from kernelrank.core.expr.expressions import evaluate
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.operation import Operation
from kernelrank.core.store.store import Store
from kernelrank.features.exact_grid import exact_side
from kernelrank.features.text import show
from kernelrank.models import load
from kernelrank.ops.parse import parse_problem
from kernelrank.training.data.loading import load_dataset
from kernelrank.training.ranker.neighbours import Neighbourhood
from kernelrank.training.ranker.recorded import with_launches
from kernelrank.training.ranker.search import choose_features

KNOBS = [dict(zip("pqs", values, strict=True)) for values in product((16, 64), (32, 128), (1, 4))]
CATALOG = Catalog("own", "mix", tuple(Instance(f"i{i}", knobs) for i, knobs in enumerate(KNOBS)))


def problems(count, seed=0):
    random = np.random.default_rng(seed)
    sizes = np.rint(2 ** random.uniform([0, 3, 5], [5, 11, 13], (count, 3))).astype(int).tolist()
    return [parse_problem({"op": "mix", "a": a, "b": b, "c": c, "d": 64 << c % 2}) for a, b, c in sizes]


def timed(blocks, steps, shapes, catalog=CATALOG):
    blocks, steps, random = parse(blocks), parse(steps), np.random.default_rng(0)

    def time_us(values):
        work = math.ceil(evaluate(blocks, values) / DEVICE.cu_count) * (2 + evaluate(steps, values))
        return (4 + work * values["p"] * values["q"] / 5000) * random.lognormal(0, 0.02)

    return listed({p: {i.label: time_us({**p.fields, **i.knobs}) for i in catalog.instances} for p in shapes})


@pytest.mark.parametrize(
    ("blocks", "steps"),
    [
        ("a * ceil_div(b, p) * s", "ceil_div(ceil_div(c, q), s)"),
        ("ceil_div(a * b, q)", "ceil_div(c, p)"),
    ],
)
def test_the_launch_is_found_from_the_times(blocks, steps):
    found = choose_features(dataset(CATALOG, timed(blocks, steps, problems(60))), {}, None, 0).launch
    assert [count["expression"] for count in found.values()] == [blocks, steps]
    assert found["blocks"]["source"] == "times" and 0 < found["blocks"]["error"] < 0.1


def test_no_launch_is_claimed_for_times_that_follow_none():
    assert choose_features(dataset(CATALOG, timed("1", "1", problems(40))), {}, None, 0).launch == {}


@pytest.mark.parametrize(("sides", "source"), [("bc", "declaration"), ("cb", "times")])
def test_a_declared_view_stays_unless_the_times_deny_it(sides, source):
    view = {"gemm_m": sides[0], "gemm_n": "1", "gemm_k": sides[1], "run_k": sides[1], "gemm_count": "a"}
    operation = Operation("mix", dict.fromkeys("abcd", "size"), features=view | {"tile_n": "1"})
    catalog = Catalog("own", "mix", CATALOG.instances, operation=operation)
    data = dataset(catalog, timed("a * ceil_div(b, p)", "ceil_div(c, q)", problems(40)))
    found = choose_features(data, {"tile_m": "p", "tile_k": "q"}, None, 0).launch["blocks"]
    assert found["source"] == source
    assert sorted(found["expression"].split(" * ")) == ["a", "ceil_div(b, p)"]


@pytest.mark.parametrize(
    "grid",
    [
        "ceil_div(b, p) * a",
        "3 * ceil_div(a * b, p * s)",
        "ceil_div(c, 256) * s * d",
        "ceil_div(ceil_div(c, a), p) * a",
        "ceil_div(b * d + a * (p - 1), p) * ceil_div(c, q)",
        "min(ceil_div(b, p) * a, 64 * s)",
        "(a * b // p + min(d, a * b)) * s",
        "7",
        None,
    ],
)
def test_a_recorded_side_is_reproduced_on_other_problems(grid):
    def rows(seed):
        return [{**p.fields, **knobs} for p in problems(30, seed) for knobs in KNOBS]

    seen, true = rows(0), parse(grid or "b + c % 7")
    fields, knobs = (
        {n: np.array([row[n] for row in seen], float) for n in names} for names in ("abcd", "pqs")
    )
    found = exact_side(np.array([evaluate(true, row) for row in seen], float), fields, knobs)
    if grid is None:
        assert found is None
    else:
        assert all(evaluate(parse(show(found)), row) == evaluate(true, row) for row in rows(1))


def recorded(tmp_path, grid):
    store, shapes = Store(tmp_path), problems(30)
    revision = stored(store, CATALOG, timed("a * ceil_div(b, p) * s", "ceil_div(c, q * s)", shapes))
    for problem in shapes:
        launches = {
            label: [
                Launch("fill", (problem.fields["a"] * problem.fields["b"],)),
                Launch(
                    "main", grid(**problem.fields, **knobs), 40 + knobs["p"], knobs["q"] * problem.fields["d"]
                ),
            ]
            for label, knobs in zip(CATALOG.labels, KNOBS, strict=True)
        }
        LaunchLog(store.folder(revision)).append("run", problem.key, launches)
    return store


def test_train_uses_and_prints_the_recorded_launches(tmp_path, capsys):
    store = recorded(tmp_path, lambda a, b, p, s, **_: (-(-b // p), a, s))
    out = InProcess(capsys, store)(
        "train", "--revision", "latest", "--recipe", "quick", "--no-mlflow", "--out", tmp_path / "m.krm"
    ).out
    assert "Blocks: ceil_div(b, p) * a * s (exact, from the stated or recorded grids)." in out
    assert "Steps a block: ceil_div(ceil_div(c, q), s) (found from the times, which" in out
    model = load(tmp_path / "m.krm")
    assert model.catalog["i0"].knobs["registers"] == 56
    assert model.catalog["i0"].knobs["shared_bytes[d=128]"] == 32 * 128
    assert len(model.sort(problems(1, 5)[0])) == len(KNOBS)

    data = with_launches(load_dataset(store, ["latest"]), [store.folder(*store.ids())])
    by_shared = choose_features(data, {"shared_bytes": "shared_bytes"}, None, 0).features["by_shared"]
    for d in (64, 128):
        assert evaluate(by_shared, {"d": d, **data.catalog["i0"].variables}) == 160 * 1024 // (32 * d + 1024)


def test_a_grid_that_no_product_gives_is_said_and_not_guessed(tmp_path, caplog):
    store = recorded(tmp_path, lambda b, c, p, **_: (b + c % p,))
    catalog = with_launches(load_dataset(store, ["latest"]), [store.folder(*store.ids())]).catalog
    assert "recorded grids of 'main'" in caplog.text
    assert catalog.grids[0] == [None] and "registers" in catalog.knob_names


def test_neighbours_of_an_undeclared_operation_vary_its_free_sizes_only():
    random, shapes = np.random.default_rng(0), []
    for kv in range(1, 61):
        queries = 8 * int(random.integers(1, 200))
        keys = queries if kv % 2 else queries + 8 * int(random.integers(1, 200))
        sizes = {"kv": kv, "heads": kv * (1 + kv % 4), "q len": queries, "keys": keys, "width": 64 << kv % 2}
        shapes.append(parse_problem({"op": "mix", **sizes}))
    data = dataset(CATALOG, listed({p: {"i0": 1, "i1": 2} for p in shapes}))
    found = [p.fields for p in {*Neighbourhood(data, random).draw(300).problems} - {*shapes}]
    layers = {(p.fields["kv"], p.fields["heads"], p.fields["width"]) for p in shapes}
    assert len(found) > 150 and {(f["kv"], f["heads"], f["width"]) for f in found} <= layers
    assert all(f["q len"] % 8 == 0 and f["q len"] <= f["keys"] for f in found)
    assert all(f["q len"] == f["keys"] for f in found if f["kv"] % 2)


ARITHMETIC = st.recursive(
    st.sampled_from(["$a", "$b", 1, 2, 7]),
    lambda part: (
        st.builds(
            lambda op, x, y: {op: [x, y]},
            st.sampled_from(["+", "-", "*", "/", "ceil_div", "min"]),
            part,
            part,
        )
        | st.builds(lambda x, y, z: {"if": [{"<": [x, 4]}, y, z]}, part, part, part)
    ),
    max_leaves=8,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(ARITHMETIC)
def test_a_shown_expression_means_the_same(expr):
    values = {"a": 3, "b": 11}
    text, _, part = show(expr).partition(", where X = ")
    if (wanted := evaluate(expr, values)) is not None:
        named = {"X": evaluate(parse(part), values)} if part else {}
        assert evaluate(parse(text), values | named) == pytest.approx(wanted)
