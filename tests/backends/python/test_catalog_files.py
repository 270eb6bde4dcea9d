"""`FILE.py:NAME` in the commands, catalogs in scripts, and joined catalogs."""

import json
import subprocess
import sys

import numpy as np
import pytest

import kernelrank as kr
from helpers.shapes import conv
from kernelrank.backends.python.launch_log import LaunchLog
from kernelrank.core.records.differences import differences
from kernelrank.core.store.store import Store
from kernelrank.ops.parse import parse_problem
from kernelrank.serving import Dispatcher

CATALOG = """
import numpy as np
import kernelrank as kr
from steps import exponential

print('loading')

def unrelated():
    return 1

def whole(e):
    return e / e.sum(1, keepdims=True)

def by_row(e):
    return np.stack([row / row.sum() for row in e])

sizes = {"rows": "size", "columns": "size"}
operation = kr.Operation("softmax", fields=sizes, vary={"rows": [1, 40], "columns": [2, 99]})
catalog = kr.PythonCatalog(
    operation,
    [{"divide": whole}, {"divide": by_row}],
    inputs=lambda problem: (np.random.randn(problem["rows"], problem["columns"]),),
    run=lambda x, divide, spare=0: divide(exponential(x)),
    reference=lambda x: np.exp(x) / np.exp(x).sum(1)[:, None],
)
"""
STEPS = "import numpy as np\n\ndef exponential(x):\n    return np.exp(x)\n"
NAME = "my+kernels.py:catalog"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my+kernels.py").write_text(CATALOG)
    (tmp_path / "steps.py").write_text(STEPS)
    return tmp_path


@pytest.mark.exhaustive
def test_an_edit_makes_exactly_its_own_rows_stale(kernelrank, folder):
    (folder / "shapes.jsonl").write_text('{"rows": 3, "columns": 9}\n')

    def after(file, old, new):
        (folder / file).write_text((folder / file).read_text().replace(old, new))
        return kernelrank.json("collect", "--catalog", NAME, "--shapes", "shapes.jsonl", "--device", "cpu")

    first = after("steps.py", "", "")
    assert first["timed"] == 2
    same = after("my+kernels.py", "    return 1\n", "    # a comment\n    return 2\n")
    assert (same["revision"], same["timed"]) == (first["revision"], 0)
    store = Store(folder / "kernelrank-store")
    for file, old, new, expected in [
        ("my+kernels.py", "row / row.sum()", "row * (1 / row.sum())", {"rebuilt": ["divide=by_row"]}),
        (
            "my+kernels.py",
            '[{"divide"',
            '[{"divide": whole, "spare": 1}, {"divide"',
            {"added": ["divide=whole,spare=1"]},
        ),
        (
            "steps.py",
            "np.exp(x)",
            "np.exp(x - x.max())",
            {"rebuilt": ["divide=by_row", "divide=whole", "divide=whole,spare=1"]},
        ),
        ("my+kernels.py", "reference=", "tolerance=1e-3, reference=", {}),
    ]:
        before, result = store.revision("latest"), after(file, old, new)
        changes = differences(before, store.revision(result["revision"]))
        assert (changes.instances, list(changes.conditions)) == (expected, [] if expected else ["check"])
        if expected == {"rebuilt": ["divide=by_row"]}:
            # A busy machine may fail the sample that confirms the row, which is then on offer but refused.
            assert result["inheritance"]["rows"] + result["inheritance"]["refused"] == 1


def test_a_file_goes_wherever_a_catalog_does(kernelrank, folder):
    kernelrank("corpus", "--catalog", NAME, "--count", 12, "--out", "shapes.jsonl")
    assert (
        kernelrank.json("collect", "--catalog", NAME, "--shapes", "shapes.jsonl", "--device", "cpu")["timed"]
        == 24
    )
    store = Store(folder / "kernelrank-store")
    row = store.read(store.ids()[-1])["row_id"][0].as_py()
    assert kernelrank.json("collect", "--row", row)["now"]["status"] == "ok"
    name, problem = str(folder / NAME), {"op": "softmax", "rows": 30, "columns": 20}
    frame = kr.collect(name, folder / "shapes.jsonl", store=store.root, device="cpu")
    assert len(frame) == 25
    kr.fit(frame, recipe="quick").save(folder / "model.krm")
    (folder / "requests.jsonl").write_text(json.dumps({"problem": problem}))
    reply = json.loads(kernelrank("sort", "model.krm", "requests.jsonl", "--catalog", NAME).stdout)
    launched = Dispatcher(name, model=folder / "model.krm", device="cpu").launch(problem, x=np.ones((30, 20)))
    assert (launched.instance, launched.source) == (reply["ranked"][0]["instance"], "model")
    assert "write my+kernels.py:catalog" in kernelrank.error("corpus", "--catalog", "my+kernels.py:other")
    (folder / "steps.py").write_text("1 / 0")
    assert "ZeroDivisionError: division by zero (steps.py:1)" in kernelrank.error("corpus", "--catalog", NAME)


def test_numpy_needs_no_pytorch_and_takes_a_budget(kernelrank, folder):
    (folder / "hidden").mkdir()
    (folder / "hidden" / "torch.py").write_text("raise ImportError('no PyTorch here')")
    shapes = [json.dumps({"rows": 20 + n, "columns": 50}) for n in range(20)]
    (folder / "shapes.jsonl").write_text("\n".join(shapes))
    flags = ["--catalog", NAME, "--shapes", "shapes.jsonl", "--device", "cpu", "--budget", "50%"]
    result = kernelrank.json("collect", *flags, env={"PYTHONPATH": str(folder / "hidden")})
    assert result["timed"] > 0 and result["failed"] == 0 and "budget" in result


SCRIPT = """
import functools, torch, triton, triton.language as tl
import kernelrank as kr

@triton.jit
def twice(value):
    return 2 * value

@triton.jit
def double(x, out, count, BLOCK: tl.constexpr, PAST: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, twice(tl.load(x + places, places < count)), places < count + PAST)

@functools.cache
def blocks(count, size):
    return triton.cdiv(count, size)

def run(x, **config):
    out = torch.empty_like(x)
    double[(blocks(len(x), config["BLOCK"]),)](x, out, len(x), **config)
    return out

configs = [triton.Config({"BLOCK": b, "PAST": p}) for b, p in [(32, 0), (64, 0), (64, 1), (64, -1), (48, 0)]]
catalog = kr.PythonCatalog("double", configs, lambda p: (torch.randn(p["count"]).half(),), run, lambda x: 2 * x)
frame = kr.collect(catalog, [{"problem.count": 100}], device="cpu", store="store")
print(frame.sort_values(["BLOCK", "PAST"])["status"].tolist())
more, right = [{"problem.count": n} for n in (33, 130, 200)], [*frame["instance"][frame["status"] == "ok"]]
frame = kr.collect(catalog, more, device="cpu", store="more", instances=right)
print(kr.fit(frame, recipe="quick").training["launch"]["blocks"]["expression"])
"""


@pytest.mark.exhaustive
def test_a_triton_kernel_in_a_script_is_checked_and_its_grid_recorded(tmp_path, monkeypatch):
    pytest.importorskip("torch", reason="needs PyTorch")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (tmp_path / "script.py").write_text(SCRIPT)
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert printed.splitlines() == [str(["ok", "refused", "wrong", "ok", "wrong"]), "ceil_div(count, BLOCK)"]
    store = Store(tmp_path / "store")
    recorded = LaunchLog(store.folder(store.ids()[0])).read_new()
    grids = {label.split(",")[0]: (one.kernel, one.grid) for (_, label), (one,) in recorded.items()}
    assert grids == {"BLOCK=32": ("double", (4,)), "BLOCK=64": ("double", (2,))}


def test_a_module_that_was_edited_after_its_import_is_not_timed_under_its_old_digest(folder):
    script = """
import pathlib, numpy as np, kernelrank as kr, steps
catalog = kr.PythonCatalog("exp", [{}], lambda p: (np.ones(3),), steps.exponential, np.exp)
kr.collect(catalog, [{"n": 1}], device="cpu")
pathlib.Path("steps.py").write_text("def exponential(x):\\n    return x\\n")
kr.collect(catalog, [{"n": 2}], device="cpu")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert "was edited after it was imported" in done.stderr


def test_a_python_catalog_joins_a_compiled_one_whose_rows_are_kept(tmp_path):
    def inputs(p):
        return tuple(
            np.random.randn(1, *shape).astype(np.float32) for shape in [(p["k"], p["m"]), (p["n"], p["k"])]
        )

    def product(a, b, library=""):
        return b @ a

    own = kr.PythonCatalog("gemm", [{"library": "numpy"}], inputs, product, product, serves="trans == 'NN'")
    problem = {"op": "gemm", "dtype": "fp32", "m": 24, "n": 16, "k": 8, "trans": "NN"}
    before = kr.collect("gemm", [problem], store=tmp_path, device="cpu")
    frame = kr.collect(kr.join(own, "gemm"), [problem], store=tmp_path, device="cpu")
    assert set(frame["instance"]) == {*before["instance"], "library=numpy"} and set(frame["status"]) == {"ok"}
    store = Store(tmp_path)
    assert len({str(store.revision(i).conditions) for i in store.ids()}) == 1

    a, b = inputs(problem)
    for label in ("library=numpy", before["instance"][0]):
        (tmp_path / "policy.toml").write_text(f'[[pin]]\ninstance = "{label}"\n')
        with Dispatcher(kr.join("gemm", own), device="cpu", policy=tmp_path / "policy.toml") as dispatcher:
            c = np.zeros((1, 16, 24), np.float32)
            assert dispatcher.launch(problem, a=a, b=b, c=c).instance == label
            for result in (c, dispatcher.call(problem, a, b)):
                np.testing.assert_allclose(result, b @ a, atol=1e-4)
    with pytest.raises(kr.InputError, match="conv_fwd cannot be joined with one for gemm"):
        Dispatcher(kr.join("conv_fwd", own), device="cpu")


@pytest.mark.parametrize("op", ["conv_fwd", "conv_dgrad", "conv_wgrad", "gemm"])
def test_pytorchs_call_computes_what_the_built_in_kernels_do(op, tmp_path):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if op == "gemm":
        sizes = {"op": op, "dtype": "fp32", "m": 24, "n": 16, "k": 8}
        problems = [
            sizes | {"trans": t, "batch": 1 + (t == "TT"), "lda": 32} for t in ("NN", "NT", "TN", "TT")
        ]
    else:
        sizes = {"op": op, "dtype": "fp32", "n": 2, "c": 4, "k": 6, "groups": 2}
        layouts = {1: "NWC", 2: "NHWC", 3: "NDHWC"}
        problems = [
            conv(
                **sizes, layout=layout, input=[7, 8, 9][:r], filter=[3, 2, 1][:r], stride=[2] * r, pad=[1] * r
            ).to_json()
            for r, layout in layouts.items()
        ]
    (tmp_path / "policy.toml").write_text('[[pin]]\ninstance = "library=torch"\n')
    ours, theirs = (
        Dispatcher(op, device="cpu"),
        Dispatcher(f"{op}+torch", device="cpu", policy=tmp_path / "policy.toml"),
    )
    for problem in problems:
        shapes = ours.built.buffers(parse_problem(problem))
        given = {name: torch.randn(shape) for name, (_, shape) in shapes.items()}
        *read, written = given.values()
        record = theirs.launch(problem, **given)
        assert record.instance == "library=torch", record.skipped
        for result in (written, theirs.call(problem, *read)):
            torch.testing.assert_close(result, ours.call(problem, *read), atol=1e-4, rtol=1e-4)
    if op in ("gemm", "conv_dgrad"):
        frame = kr.collect(f"{op}+torch", problems, store=tmp_path, device="cpu", instances=["library=torch"])
        assert frame["status"].tolist() == ["ok"] * len(problems), frame["reason"]
