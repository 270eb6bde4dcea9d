"""The decorator on plain functions. Times come from a formula through `do_bench`, so no test leans on the clock."""

import gc
import itertools
import math
import multiprocessing
import pickle
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import kernelrank as kr
from helpers.serving import ensemble, eventually, steps
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.store.store import Store
from kernelrank.formats.problems import Defaults, problems_from_record
from kernelrank.models.model import Model
from kernelrank.serving import following
from kernelrank.serving.traffic.audits import REPORT_S
from kernelrank.serving.traffic.journal import Journal
from kernelrank.serving.traffic.production import Monitor
from kernelrank.serving.traffic.reporter import reporter_for
from kernelrank.serving.traffic.served import read_served
from kernelrank.tuner import agreement, history, tuner

CHUNKS = [{"chunk": 2**i} for i in range(6)]
GRID = [{"chunk": 2**i, "lanes": 2**j, "depth": k} for i in range(8) for j in range(5) for k in (1, 2, 3)]
X = np.arange(8.0)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELRANK_STORE", str(tmp_path / "kernelrank-store"))
    return Store()


def cost(rows, chunk, lanes=4, depth=2):
    """The best chunk follows the rows."""
    return (
        1 + 0.1 * math.log2(chunk * 16 / rows) ** 2 + 0.05 * math.log2(lanes / 4) ** 2 + 0.1 * abs(depth - 2)
    )


def tuned(body=lambda x, **config: x * 2, configs=CHUNKS, **options):
    """`work.runs` lists each run's rows and config."""
    runs = []

    def bench(call, quantiles):
        call()
        return [cost(runs[-1][0], **runs[-1][1])] * len(quantiles)

    @kr.autotune(configs, key=["rows"], do_bench=bench, **options)
    def work(rows, x, **config):
        runs.append((rows, config))
        return body(x, **config)

    work.runs = runs
    return work


def stored(store):
    return store.read(store.revision("latest").id).to_pandas()


def test_a_seen_key_runs_once_and_the_arrays_type_is_part_of_it(store):
    work = tuned()
    assert (work(64, X) == X * 2).all() and work.best_config == {"chunk": 4}
    work.runs.clear()
    work(x=X + 1, rows=np.int64(64))
    assert work.runs == [(64, {"chunk": 4})]
    work(64, X.astype(np.float32))
    assert len(work.cache) == stored(store).problem.nunique() == 2


@pytest.mark.exhaustive
def test_it_learns_and_others_find_its_rows(store, kernelrank):
    work, tried, regret = tuned(configs=GRID), [], []
    for rows in np.random.default_rng(0).permutation(np.geomspace(16, 2048, 40).astype(int)).tolist():
        work(rows, X)
        tried.append(len(work.tuning.last.tried))
        regret.append(1 - min(cost(rows, **config) for config in GRID) / cost(rows, **work.best_config))
    assert np.mean(tried[20:]) < 7 < tried[0] < 50 and np.mean(regret) < 0.01

    later = tuned(configs=GRID)
    later(rows, X)
    assert later.runs == [(rows, work.best_config)]
    later(500, X)
    assert len(later.tuning.last.tried) < 10 and later.best_config == {"chunk": 32, "lanes": 4, "depth": 2}
    work(500, X)
    assert work.tuning.last.source == "store"

    kernelrank("export", "--out", "rows.csv")
    frame = pd.read_csv(kernelrank.folder / "rows.csv")
    assert {"rows", "dtype", "chunk", "lanes", "time_us"} < set(frame) and frame.rows.nunique() == 41
    kernelrank("train", "--revision", "latest", "--recipe", "quick", "--out", "work.krm")
    trained = tuned(configs=GRID, model=kernelrank.folder / "work.krm")
    trained(1000, X)
    assert len(trained.runs) == 1 and cost(1000, **trained.best_config) < 1.25


def test_it_times_few_configs_even_where_readings_are_noise():
    random = np.random.default_rng(0)
    work = kr.autotune(GRID[:24], ["rows"], do_bench=lambda call, quantiles: [random.uniform(1, 3)])(
        lambda rows, **config: rows
    )
    for rows in range(32):
        work(rows)
    assert len(work.tuning.last.tried) <= 7


def test_a_model_of_a_table_times_nothing_or_its_shortlist():
    table = [
        {"ROWS": rows, **config, "name": f"c{config['chunk']}", "time_us": cost(rows, **config)}
        for rows, config in itertools.product(range(16, 600, 8), CHUNKS)
    ]
    model = kr.fit(
        pd.DataFrame(table), op="other", problem=["ROWS"], knobs=["chunk"], instance="name", recipe="quick"
    )
    work = tuned(model=model)
    work(130, X)
    assert work.runs == [(130, {"chunk": 8})]
    work = tuned(model=model, shortlist=2)
    work(130, X)
    assert len(work.tuning.last.tried) == 2 and work.best_config == {"chunk": 8}
    with pytest.raises(kr.InputError, match="the model reads ROWS"):
        kr.autotune(CHUNKS, key=["size"], model=model)(lambda size, chunk: 0)(3)


def test_an_edit_to_what_it_calls_starts_a_revision(store):
    for body in (lambda x, chunk: x * 2), (lambda x, chunk: x * 3), (lambda x, chunk: x * 2):
        work = tuned(body)
        work(64, X)
    assert len(store.ids()) == 2 and len(work.runs) == 1


def unwritten(x, chunk):
    out = np.empty_like(x)
    if chunk != 4:
        out[:] = x * 2
    return out


@pytest.mark.parametrize("wrong", [1, 4])
@pytest.mark.parametrize(
    "fault",
    [lambda x: x * 2.001, lambda x: x * math.nan, lambda x: x[:4] * 2, lambda x: None, lambda x: (x, x)],
)
def test_a_wrong_config_is_never_kept_though_it_is_first_or_fastest(fault, wrong, store, caplog):
    work = tuned(lambda x, chunk: fault(x) if chunk == wrong else x * 2)
    assert (work(16 * wrong, X) == X * 2).all()
    assert stored(store).query("status == 'wrong'").instance.tolist() == [f"chunk={wrong}"]
    assert f"chunk={wrong} is not used" in caplog.text


def test_a_config_cannot_pass_on_the_memory_that_the_last_one_freed():
    work = tuned(unwritten)
    assert (work(64, X) == X * 2).all() and work.best_config != {"chunk": 4}


def test_a_shortlist_that_is_wrong_alike_is_outvoted():
    work = tuned(lambda x, chunk, lanes, depth: x * (3 if len(x) == 7 and depth == 2 else 2), GRID)
    for rows in range(40, 60):
        work(rows, X)
    assert (work(60, X[:7]) == X[:7] * 2).all()


def test_neighbours_that_all_drop_a_remainder_are_outvoted():
    work = tuned(lambda x, chunk: x[: len(x) // chunk * chunk].sum(), [{"chunk": 2**i} for i in range(12)])
    for rows in range(16000, 16030):
        work(rows, np.ones(2048))
    assert work(16100, np.ones(128)) == 128 and work.best_config == {"chunk": 128}


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("stale", [True, False])
def test_what_an_output_held_before_neither_narrows_nor_widens_the_tolerance(stale, library, store):
    make = pytest.importorskip(library).asarray
    answer = np.float32([8, 0.5, 1e-6])

    def body(x, chunk):
        x[:3] = make(answer + np.float32([0, 1e-7 * chunk + (chunk == 4), 1e-7 * chunk]))

    out = make(np.float32([*answer, 1] if stale else [0, 0, 0, 1e30]))
    if stale:
        body(out, 1)
    tuned(body)(64, out)
    assert stored(store).query("status != 'ok'").instance.tolist() == ["chunk=4"]


def test_no_argument_is_kept_alive():
    x = X.copy()
    alive = weakref.ref(x)
    gc.disable()
    try:
        tuned(lambda x, chunk: x * (0 / (chunk - 4)))(64, x)
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_arguments_end_up_as_one_call_leaves_them():
    def body(x, chunk):
        x["total"][::2] += X[:4] * (1 if chunk != 4 else 0.5)
        x["draw"][0] = np.random.random()
        if chunk == 8:
            x["input"][:] = 0

    arguments = {"total": np.full(8, math.nan), "input": X.copy(), "draw": np.zeros(1)}
    arguments["total"][:4] = 1
    np.random.seed(0)
    work = tuned(body)
    work(64, arguments)
    assert work.best_config == {"chunk": 2} and (arguments["input"] == X).all()
    np.testing.assert_array_equal(arguments["total"], [1, 1, 2, 1, *[math.nan] * 4])
    assert [arguments["draw"][0], np.random.random()] == np.random.RandomState(0).random(2).tolist()


def test_without_a_majority_the_first_config_is_used_and_nothing_is_stored(store, caplog):
    assert (tuned(lambda x, chunk: x * chunk)(64, X) == X).all()
    assert "no result has a majority" in caplog.text and not store.ids()
    pair = tuned(lambda x, chunk: x * (2 if chunk > 1 else math.nan), CHUNKS[:2])
    assert (pair(16, X) == X * 2).all()


def test_scratch_tolerance_and_random_outputs_are_allowed_for(store, caplog):
    for work in (
        tuned(lambda x, chunk: x.fill(chunk), scratch=["x"]),
        tuned(lambda x, chunk: x * (1 + chunk / 1e4), tolerance=0.01),
        tuned(lambda x, chunk: np.random.default_rng().random(3)),
    ):
        work(64, X.copy())
        assert work.best_config == {"chunk": 4}
    assert set(stored(store)["flags"]) == {"unchecked"} and "differs from call to call" in caplog.text


def test_a_config_that_raises_is_a_status_and_a_call_that_always_does_raises(store):
    def body(x, chunk):
        x += 1
        return 1 / (chunk - 4) * 0 * x[5]

    work, x = tuned(body), X.copy()
    work(64, x)
    assert stored(store).query("status == 'refused'").reason.tolist() == [
        "ZeroDivisionError: division by zero"
    ]
    short = X[:3].copy()
    with pytest.raises(IndexError):
        work(128, short)
    assert (x == X + 1).all() and (short == X[:3]).all() and len(work.cache) == 1


def test_pruning_and_hooks_work_as_tritons():
    hooks = []
    work = tuned(
        prune_configs_by={
            "early_config_prune": lambda configs, named: [*configs[3:], {"chunk": named["rows"] // 8}],
            "perf_model": lambda chunk, **others: chunk,
            "top_k": 2,
        },
        pre_hook=lambda named, reset_only=False: hooks.append("reset" if reset_only else "pre"),
        post_hook=lambda named, exception: hooks.append("post"),
    )
    work(24, X)
    assert {config["chunk"] for _, config in work.runs} == {3, 8} and work.best_config == {"chunk": 3}
    assert hooks == ["pre", "post"] * 6 + ["reset"]  # two checks, two timings, and the winner twice more


def test_nothing_is_timed_or_kept_during_graph_capture(monkeypatch, caplog):
    work = tuned()
    work(64, X)
    work.runs.clear()
    with monkeypatch.context() as patch:
        patch.setattr(tuner, "capturing", lambda: True)
        work(70, X)
    assert work.runs == [(70, {"chunk": 4})] and "graph capture" in caplog.text
    work(70, X)
    assert work.tuning.last.source == "timed"


def test_threads_tune_a_key_once(store):
    work = tuned()
    with ThreadPoolExecutor(6) as pool:
        assert all((y == X * 2).all() for y in pool.map(lambda i: work(32 + i % 2, X), range(12)))
    assert (
        stored(store).problem.nunique() == 2 and not stored(store).duplicated(["problem", "instance"]).any()
    )


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_while_a_thread_is_tuning_can_tune(store):
    entered, release = threading.Event(), threading.Event()

    def body(x, chunk):
        if len(x) == 1:
            entered.set()
            release.wait()
        return x

    work = tuned(body)
    thread = threading.Thread(target=work, args=(16, X[:1]))
    thread.start()
    entered.wait()
    child = multiprocessing.get_context("fork").Process(target=work, args=(64, X), daemon=True)
    child.start()
    child.join(120)
    release.set()
    thread.join()
    assert child.exitcode == 0 and stored(store).run.nunique() == 2


def test_without_room_for_copies_it_times_nothing_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(agreement, "copy", lambda array: np.empty(2**60, np.int8))
    x = X.copy()
    tuned(lambda x, chunk: np.add(x, 1, out=x))(64, x)
    assert (x == X + 1).all() and "no room" in caplog.text


def test_a_store_that_cannot_be_written_only_warns(store, caplog):
    store.root.write_text("a file")
    assert (tuned()(64, X) == X * 2).all() and "in memory only" in caplog.text


def test_a_later_run_merges_many_small_files(store, monkeypatch):
    monkeypatch.setattr(history, "_MOST_FILES", 2)
    work, later = tuned(), tuned()
    for rows in 16, 32, 64:
        work(rows, X)
    later(32, X)
    assert len(later.runs) == 1 and len(list(store.root.rglob("*.parquet"))) == 1


@kr.autotune(CHUNKS, key=["x", "op"])
def gemm(x, op="sum", *, chunk):
    return sum(x[start : start + chunk].sum() for start in range(0, len(x), chunk))


def test_the_wall_clock_times_a_function_and_an_array_in_the_key_stands_for_its_shape(store):
    assert gemm(X) == gemm(X[::-1]) == 28 and len(gemm.cache) == 1
    assert set(stored(store).problem) == {'{"dtype":"fp64","op":"gemm_kernel","op_":"sum","x_0":8}'}
    assert pickle.loads(pickle.dumps(gemm)) is gemm


def test_without_a_store_it_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.delenv("KERNELRANK_STORE")
    monkeypatch.chdir(tmp_path)
    tuned()(64, X)
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("KERNELRANK_CACHE", str(tmp_path))
    for _ in range(2):
        (work := tuned(cache_results=True))(64, X)
    assert len(work.runs) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key": ["size"]}, "key names 'size'"),
        ({"key": "rows"}, "key must be a list"),
        ({"configs": [4]}, "a config must be"),
        ({"shortlist": 3}, "give model="),
        ({"tolerance": -1}, "tolerance must be"),
        ({"model": "absent.krm"}, "absent.krm"),
        ({"configs": [{"rows": 1}, {"rows": 2}]}, "set by a config and by the call"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(kr.InputError, match=message):
        kr.autotune(**{"configs": CHUNKS, "key": ["rows"], **arguments})(lambda rows, chunk=1: 0)(rows=1)


def test_a_winner_that_is_right_only_at_times_is_not_kept(store):
    turns = itertools.cycle([2, 3])
    work = tuned(lambda x, chunk: x * (next(turns) if chunk == 4 else 2))
    assert (work(64, X) == X * 2).all() and work.best_config != {"chunk": 4}
    assert list(stored(store).query("status == 'wrong'").instance) == ["chunk=4"]


@pytest.mark.parametrize("wrap", [lambda y: types.SimpleNamespace(y=y), lambda y: set(y.tolist())])
def test_results_in_objects_and_sets_are_compared(wrap):
    work = tuned(lambda x, chunk: wrap(x * (3 if chunk == 4 else 2)))
    work(64, X)
    assert work.best_config != {"chunk": 4}


def test_a_method_changes_its_object_and_its_generator_once():
    class Layer:
        def __init__(self):
            self.steps = np.zeros(2)

        @kr.autotune(CHUNKS, key=["dtype", "axes"])
        def step(self, dtype, axes, random, chunk):
            self.steps += 1
            return random.random(4, dtype)

        @kr.autotune(CHUNKS, key=["x"])
        @staticmethod
        def twice(x, chunk):
            return x * 2

    layer = Layer()
    drawn = layer.step(np.float32, {0}, np.random.default_rng(0))
    assert (drawn == np.random.default_rng(0).random(4, np.float32)).all() and list(layer.steps) == [1, 1]
    assert (layer.twice(X) == X * 2).all()


@pytest.mark.parametrize("name", ["forward", "f", "matmul"])
def test_a_name_that_readers_know_is_kept_apart(store, name):
    tuned(op=name)(64, X)
    problem = {"op": store.revision("latest").catalog.op, "rows": 64}
    assert problems_from_record(problem, Defaults())[0].op == f"{name}_kernel"


def chunk_model(*order):
    """It ranks the chunks in this order, and the rest after them."""
    instances = tuple(Instance(f"chunk={config['chunk']}", config) for config in CHUNKS)
    scores = [-order.index(n) if n in order else -9 for n in range(33)]
    catalog = Catalog("work", "work", instances, checked=True)
    return Model(catalog, {"chunk": "$kernel.chunk"}, ensemble([steps(0, scores)]), ("r",), (DeviceInfo(""),))


@pytest.fixture
def quick_refresh(monkeypatch):
    monkeypatch.setattr(following, "REFRESH_S", 0.01)


def settles(work, chunk, *arguments):
    eventually(lambda: (work(*arguments), work.best_config)[1] == {"chunk": chunk})


def test_a_promotion_and_a_ban_reach_known_keys_and_zero_nothing(tmp_path, quick_refresh, caplog):
    path, policy, total = tmp_path / "m.krm", tmp_path / "policy.toml", np.zeros(1)
    chunk_model(4, 8).save(path)
    policy.write_text("")
    work = tuned(lambda x, chunk: x.__iadd__(1), model=path, policy=policy, reset_to_zero=["x"])
    settles(work, 4, 64, total)
    chunk_model(2, 16).save(path)
    settles(work, 2, 64, total)
    policy.write_text('[[ban]]\ninstance = "chunk=2"\nwhen = "rows == 64"')
    settles(work, 16, 64, total)
    assert total == len(work.runs)
    settles(work, 2, 128, total)
    stranger = Catalog("other", "other", (Instance("a", {"tile": 1}),))
    replace(chunk_model(), catalog=stranger, features={"tile": "$kernel.tile"}).save(path)
    eventually(lambda: (work(128, total), "the earlier model is still used" in caplog.text)[1])
    assert work.best_config == {"chunk": 2}


def test_a_measured_winner_meets_a_new_models_shortlist(tmp_path, quick_refresh):
    chunk_model(1, 2).save(path := tmp_path / "m.krm")
    settles(work := tuned(model=path, shortlist=2), 2, 128, X)
    chunk_model(8, 32).save(path)
    settles(work, 8, 128, X)
    later = tuned(model=path, shortlist=2)
    later(128, X)
    assert later.runs == [(128, {"chunk": 8})]


def test_calls_times_and_audits_are_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELRANK_SOURCE", "node7")
    monkeypatch.setenv("KERNELRANK_REPORT", str(tmp_path))
    work = tuned(model=chunk_model(1), audit=1)
    for _ in range(5):
        work(128, X)
    assert work.best_config == {"chunk": 1}
    tuned(op="plain")(32, X)
    reporter_for(tmp_path, None, REPORT_S).flush()
    audited, plain = Monitor(Journal(tmp_path)).figures()
    assert (audited.launches, audited.worst[0].best) == (5, "chunk=8")
    assert audited.regret == pytest.approx(1 - cost(128, 8) / cost(128, 1))
    assert (plain.op, plain.launches, plain.regret) == ("plain", 1, None)
    assert read_served(tmp_path, op="plain")[0].time_us == 1000 * cost(32, 2)
    assert Journal(tmp_path).sources() == ["node7"]
