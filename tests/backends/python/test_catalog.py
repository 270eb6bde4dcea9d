"""Python catalogs through `kr.collect`, with real workers and functions that really misbehave."""

import functools
import os
import threading
import time

import numpy as np
import pytest

import kernelrank as kr
from kernelrank.serving import Dispatcher

PROBLEMS = [{"rows": 8, "columns": 48}, {"rows": 5, "columns": 64}]


def inputs(problem):
    return (np.random.default_rng(0).standard_normal((problem["rows"], problem["columns"]), np.float32),)


def reference(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


def softmax(x, chunk):
    out = np.empty_like(x)
    for start in range(0, len(x), chunk):
        out[start : start + chunk] = reference(x[start : start + chunk])
    return out


@pytest.fixture
def collect(tmp_path):
    def rows(catalog, problems=PROBLEMS[:1], **options):
        return kr.collect(catalog, problems, store=tmp_path / "store", device="cpu", **options)

    return rows


def outcomes(frame, knob="kind"):
    return {row[knob]: f"{row['status']} {row['reason'] or ''}" for row in frame.to_dict("records")}


def test_each_fault_is_blamed_on_its_own_config(collect):
    kept = {}

    def run(x, kind):
        out = np.empty_like(x)
        if kind == "nothing":
            return out
        if kind == "first result":
            return kept.setdefault(kind, reference(x)).copy()
        if kind == "remembers":
            if x.tobytes() not in kept:
                time.sleep(0.2)
            return kept.setdefault(x.tobytes(), reference(x)).copy()
        out[:] = reference(x)
        kept[kind] = kept.get(kind, 0) + 1
        match kind:
            case "one nan":
                out[3, 7] = np.nan
            case "tail":
                out[:, -1] = 0
            case "input":
                x[0, 0] += 1
            case "overrun":
                np.lib.stride_tricks.as_strided(out, (out.size + 1,), (4,))[-1] = 0
            case "later" if kept[kind] > 2:
                out *= 2
            case "half":
                return out.astype(np.float16)
            case "two":
                return out, out
            case "raises":
                raise ValueError("no such tile")
            case "aborts":
                os.abort()
            case "hangs":
                time.sleep(600)
        return out

    expected = {
        "right": "ok",
        "nothing": "wrong it left output unwritten",
        "first result": "wrong",
        "one nan": "wrong its result differs from the reference: result: 1 of 384",
        "tail": "wrong its result differs",
        "input": "wrong it wrote into an input: x",
        "overrun": "wrong it wrote outside its output",
        "later": "wrong on",
        "half": "wrong its type is narrower",
        "two": "wrong its result differs from the reference: only one",
        "raises": "refused it raised an exception: ValueError: no such tile",
        "aborts": "crashed",
        "hangs": "timeout",
        "also right": "ok",
    }

    def statuses(kinds):
        catalog = kr.PythonCatalog("softmax", [{"kind": kind} for kind in kinds], inputs, run, reference)
        return outcomes(collect(catalog, timeout=4))

    found = statuses(expected)
    assert {kind: found[kind][: len(start)] for kind, start in expected.items()} == expected
    assert statuses(["remembers"])["remembers"].startswith(
        "invalid it is quick only on inputs that it has seen"
    )


def test_a_remembered_result_is_caught_where_the_inputs_are_not_random(collect):
    kept = {}

    def run(x, mean, kind):
        return (kept.setdefault("first", x - mean) if kind == "remembers" else x - mean).copy()

    def fixed(problem):
        return np.arange(
            1.0, 9.0
        ), 4.5  # the second follows from the first, and the reference does not read it

    configs = [{"kind": "right"}, {"kind": "remembers"}]
    uses_mean = kr.PythonCatalog("centre", configs[:1], fixed, run, lambda x, mean: x - x.mean())
    assert collect(uses_mean)["status"].tolist() == ["ok"]
    found = outcomes(collect(kr.PythonCatalog("centre", configs, fixed, run, lambda x, mean: x - mean)))
    assert found["right"] == "ok " and found["remembers"].startswith("wrong on buffers")


@pytest.mark.parametrize("allocate", [np.empty_like, np.zeros_like])
def test_an_argument_that_the_reference_does_not_read_is_an_output(collect, allocate):
    name = allocate.__name__

    def run(x, out, kind):
        if kind == "skips written":
            if not np.isfinite(out).all() or not out.any():
                out[:] = reference(x)
        elif kind != "nothing":
            out[:] = reference(x)
        return out if kind == "returns it" else None

    kinds = ["writes", "returns it", "nothing", "skips written"]
    catalog = kr.PythonCatalog(
        "softmax",
        [{"kind": kind} for kind in kinds],
        lambda problem: (x := inputs(problem)[0], getattr(np, name)(x)),
        run,
        lambda x, out: reference(x),
    )
    found = outcomes(collect(catalog))
    # Zeros are what the caller gives each call. Uninitialised memory may hold an earlier result.
    last = "wrong" if allocate is np.empty_like else "ok"
    assert [found[kind].split()[0] for kind in kinds] == ["ok", "ok", "wrong", last]


def test_nested_outputs_and_an_argument_that_is_updated(collect):
    def fused(x, residual, kind="right"):
        total = x + residual
        if kind != "forgets":
            residual[:] = total
        return {"norm": total * 2, "more": [total.argmax(1) + (kind == "index"), len(x)]}

    configs = [{"kind": kind} for kind in ("forgets", "right", "index")]
    found = outcomes(collect(kr.PythonCatalog("add", configs, lambda p: inputs(p) + inputs(p), fused, fused)))
    assert found["right"] == "ok "
    assert "residual" in found["forgets"] and "result['more'][0]" in found["index"]


def test_an_input_may_be_overwritten_where_the_catalog_says_so(collect):
    def run(x, kind):
        x[:] = reference(x)

    make = functools.partial(kr.PythonCatalog, "softmax", [{"kind": "in place"}], inputs, run, reference)
    assert collect(make())["status"].tolist() == ["wrong"]
    assert collect(make(outputs=["x"]))["status"].tolist() == ["ok"]


@pytest.mark.parametrize("as_rule", [True, False])
def test_only_the_configs_that_serve_are_timed_and_launched(collect, as_rule):
    serves = ["rows % chunk == 0"] if as_rule else lambda problem, chunk: problem["rows"] % chunk == 0
    catalog = kr.PythonCatalog(
        "softmax", [{"chunk": n} for n in (4, 5, 2)], inputs, softmax, reference, serves=serves
    )
    frame = collect(catalog, PROBLEMS)
    assert sorted(zip(frame["rows"], frame["chunk"], strict=True)) == [(5, 5), (8, 2), (8, 4)]
    assert len(collect(catalog, PROBLEMS)) == 3
    with Dispatcher(catalog, device="cpu") as dispatcher:
        problem, (x,) = {"op": "softmax", **PROBLEMS[1]}, inputs(PROBLEMS[1])
        assert dispatcher.launch(problem, x=x).instance == "chunk=5"
        np.testing.assert_allclose(dispatcher.call(problem, x), reference(x))
        with pytest.raises(kr.InputError, match="cannot launch"):
            dispatcher.call(problem | {"rows": 7}, x)


def test_the_dispatcher_tunes_without_changing_the_callers_data_and_skips_what_raises(tmp_path):
    def accumulate(x, total, kind):
        if kind == "raises":
            raise ValueError("no such tile")
        time.sleep(0.1 * (kind == "slow"))
        total += x

    configs = [{"kind": kind} for kind in ("raises", "slow", "quick")]
    catalog, problem = kr.PythonCatalog("add", configs, inputs, accumulate, accumulate), {"op": "add", "n": 4}
    x, total = np.ones(4), np.zeros(4)
    plain = Dispatcher(catalog, device="cpu").launch(problem, x=x, total=total)
    assert plain.instance == "kind=slow" and "no such tile" in plain.skipped[0][1]
    tuned = Dispatcher(catalog, device="cpu", tune=True, cache=tmp_path)
    assert tuned.launch(problem, total=total, x=x).instance == "kind=quick"
    assert total.tolist() == [2] * 4
    with pytest.raises(kr.InputError, match="run takes x, total, not y"):
        tuned.launch(problem, y=x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"configs": []}, "configs is empty"),
        ({"configs": [{"chunk": 1}] * 2}, "two configs are chunk=1"),
        ({"configs": [4]}, "a config must be a dictionary"),
        ({"run": None}, "run must be a function"),
        ({"restore": ["y"]}, "run has no argument 'y'"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"serves": "rows %"}, "in the expression"),
        ({"serves": lambda problem, chunk: problem["depth"]}, "raised KeyError: 'depth'"),
        ({"run": functools.partial(softmax, threading.Lock())}, "cannot be sent to a worker"),
        ({"inputs": lambda problem: problem["depth"]}, "inputs raised KeyError: 'depth'"),
        ({"inputs": lambda problem: problem["ROWS"]}, "The shape has op, "),
        ({"reference": lambda x: None}, "reference returned no array"),
    ],
)
def test_bad_catalogs_are_refused(collect, changes, message):
    usual = {
        "op": "softmax",
        "configs": [{"chunk": 1}],
        "inputs": inputs,
        "run": softmax,
        "reference": reference,
    }
    with pytest.raises(kr.InputError, match=message):
        frame = collect(kr.PythonCatalog(**usual | changes))
        assert frame["status"].tolist() == ["skipped"]
        raise kr.InputError(frame["reason"][0])


def test_a_config_that_rearranges_its_arguments_spoils_no_other(collect):
    def run(held, kind):
        result = held["x"] * 2
        if kind == "replaces":
            held["x"] = held["x"] + 1
        if kind == "reshapes":
            held["x"].resize(held["x"].size)
        return result

    configs = [{"kind": kind} for kind in ("replaces", "reshapes", "a", "b")]
    catalog = kr.PythonCatalog("twice", configs, lambda p: ({"x": inputs(p)[0]},), run, lambda h: h["x"] * 2)
    found = outcomes(collect(catalog))
    assert found["a"] == found["b"] == "ok "
    assert all(
        found[kind].startswith("wrong it wrote into an input: held") for kind in ("replaces", "reshapes")
    )
