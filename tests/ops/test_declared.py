"""Declared operations: the user's own, the built-in ones, and a built-in name with other fields."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.collector.corpus import Recipe, generate
from kernelrank.core.errors import InputError
from kernelrank.core.files import canonical_json
from kernelrank.core.records.operation import Operation
from kernelrank.models import load
from kernelrank.ops import language_models, lookup
from kernelrank.ops.parse import parse_problem

SOFTMAX = Path(__file__).parents[2] / "examples/catalogs/softmax.toml"
SCAN = {
    "fields": {"dtype": "type", "rows": "size", "length": "size", "reverse": "flag"},
    "derived": {"items": "rows * length", "flops": "2 * items", "bytes": "2 * items * element_bytes"},
    "features": {"blocks": "rows * ceil_div(length, kernel.chunk)"},
    "regimes": {"long": "length >= 1024"},
    "vary": {
        "rows": [1, 64],
        "length": {"min": 20, "max": 4096, "multiple": 16},
        "reverse": {"values": [0, 1]},
    },
    "require": ["items >= 64"],
}


def anything(problems):
    return [True] * len(problems)


def derived(operation, **fields):
    return operation.bind(parse_problem({"op": operation.name, **fields})).variables


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        ("bf16", 2),
        ("torch.float32", 4),
        ("fp8_fnuz", 1),
        ("fp4", 0.5),
        ("half", 2),
        ("BF16", 2),
        ("fp8_e4m3", 1),
        ("f32", 4),
    ],
)
def test_derived_values_follow_from_the_fields_and_the_type(dtype, size):
    values = derived(Operation("scan", **SCAN), dtype=dtype, rows=3, length=100, reverse=True)
    assert (values["flops"], values["bytes"]) == (600, 600 * size)


@pytest.mark.parametrize(
    "operation", [Operation("scan", **SCAN), *map(language_models.declared, language_models.NAMES)]
)
def test_a_declaration_survives_stored_json_and_a_worker_s_pipe(operation):
    stored = Operation.from_json(json.loads(canonical_json(operation.to_json())))
    assert stored == operation == pickle.loads(pickle.dumps(operation))
    assert (list(stored.derived), list(stored.vary)) == (list(operation.derived), list(operation.vary))


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("fields", {"rows": "integer"}, "not a kind of field"),
        ("fields", {"row count": "size"}, "use a plain word"),
        ("derived", {"flops": "2 * row"}, "flops: .*did you mean rows"),
        ("derived", {"rows": "1"}, "is a field already"),
        ("derived", {"flops": "flops + 1"}, "unknown name flops"),
        ("derived", {"flops": "__import__('os')"}, "unknown operator"),
        ("features", {"steps": "length / chunk"}, "a knob is kernel.chunk"),
        ("regimes", {"wide": "kernel.chunk > 4"}, "unknown name"),
        ("vary", {"rows": [1, 2, 4]}, "list its choices"),
        ("vary", {"rows": [64, 1]}, "no multiple of 1"),
        ("vary", {"row": [1, 2]}, "did you mean rows"),
        ("vary", {"dtype": {"values": ["bf17"]}}, "dtype must be one of"),
        ("layers", [{"rows": 0}], "rows must be a whole number"),
    ],
)
def test_a_mistake_names_its_part_and_its_fix(part, value, message):
    with pytest.raises(InputError, match=f"^{part} of scan: .*{message}") as caught:
        Operation("scan", **{"fields": SCAN["fields"], part: value})
    assert caught.value.field == part


WORDS = st.sampled_from(["rows", "length", "size", "flag", "min", "max", "values", "often", "rows + 1", ""])
VALUES = st.recursive(
    WORDS | st.integers(-2, 2**40) | st.floats() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@given(st.sampled_from([*SCAN, "layers"]), VALUES)
def test_any_declaration_is_refused_or_can_be_stored(part, value):
    try:
        operation = Operation("scan", **{"fields": SCAN["fields"], part: value})
    except InputError:
        return
    assert Operation.from_json(json.loads(canonical_json(operation.to_json()))) == operation


def test_a_corpus_keeps_to_the_declaration():
    problems = generate(Recipe(Operation("scan", **SCAN), 200), anything).counts
    frame = pd.DataFrame([problem.fields for problem in problems])
    assert len(frame) == 200 and set(frame.reverse) == {0, 1} and frame.dtype.nunique() == 3
    assert frame.rows.between(1, 64).all() and frame.length.between(32, 4096).all()
    assert (frame.length % 16 == 0).all() and (frame.rows * frame.length >= 64).all()


def test_a_field_that_cannot_be_drawn_is_named():
    with pytest.raises(InputError, match="give length under `vary` or `layers`"):
        generate(Recipe(Operation("scan", ["rows", "length"], vary={"rows": [1, 9]}), 5), anything)


@pytest.mark.parametrize("name", language_models.NAMES)
def test_each_built_in_operation_has_a_corpus_of_real_layers(name):
    operation = language_models.declared(name)
    corpus = generate(Recipe(operation, 300, max_bytes=2**28), anything)
    assert len(corpus.counts) == 300 and corpus.sources["networks"] >= 60
    assert lookup.settle(name, None, list(corpus.counts)) is operation
    for values in (operation.bind(problem).variables for problem in corpus.counts):
        assert values["flops"] > 0 < values["bytes"] <= values.get("memory", values["bytes"]) <= 2**28
        assert values.get("heads", 1) % values.get("kv_heads", 1) == 0
        assert not values.get("causal") or values["seq_q"] <= values["seq_k"]


@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (5, 5), (4, 11), (7, 3)])
def test_causal_attention_counts_the_scores_that_its_mask_leaves(queries, keys):
    sizes = {"batch": 2, "heads": 6, "kv_heads": 3, "seq_q": queries, "seq_k": keys, "head_dim": 64}
    values = derived(language_models.declared("attention_prefill"), dtype="bf16", causal=1, **sizes)
    assert values["flops"] == 4 * 2 * 6 * 64 * np.tri(queries, keys, keys - queries).sum()


@pytest.mark.parametrize(
    ("fields", "built_in"),
    [
        ({"dtype": "bf16", "rows": 4, "columns": 64}, True),
        ({"rows": 4, "columns": 64}, True),
        ({"dtype": "bf16", "tokens": 4, "hidden": 64}, False),
        ({"dtype": "bf16", "rows": 4, "columns": 64, "eps": 1e-5}, False),
        ({"dtype": "mixed", "rows": 4, "columns": 64}, False),
        ({"dtype": "bf16", "rows": "few", "columns": 64}, False),
    ],
)
def test_a_built_in_name_with_other_fields_is_the_user_s_own(fields, built_in):
    problem = parse_problem({"op": "rmsnorm", **fields})
    assert problem.key == canonical_json({"op": "rmsnorm", **fields})
    assert (lookup.settle("rmsnorm", None, [problem]) is not None) == built_in


def test_a_catalog_s_own_names_go_before_the_built_in_ones(tmp_path):
    text = (
        SOFTMAX.read_text()
        .replace('op = "softmax"', 'op = "rmsnorm"')
        .replace(' = "softmax', f' = "{SOFTMAX.parent}/softmax')
    )
    head, _, rest = text.partition("[operation]")
    body = rest[rest.index("[tensors]") :].replace("divisible(columns, lanes)", "flops < 100")

    def served(top):
        (tmp_path / "c.toml").write_text(head + top + "\n" + body)
        problem = parse_problem({"op": "rmsnorm", "dtype": "fp32", "rows": 4, "columns": 8})
        return read_catalog_file(tmp_path / "c.toml").catalog.serves([problem]).all()

    assert not served("")
    assert served('variables = ["dtype", "rows", "columns"]\ndefine.flops = "rows"')
    with pytest.raises(InputError, match="unknown name flops"):
        served('variables = ["dtype", "rows", "columns", "eps"]')


def test_a_catalog_s_declaration_gives_a_corpus_regimes_and_tflops(kernelrank):
    catalog = ("--catalog", SOFTMAX)
    kernelrank("corpus", *catalog, "--arch", "cpu", "--count", 40, "--memory", "64KiB", "--out", "s.jsonl")
    kernelrank("collect", *catalog, "--device", "cpu", "--shapes", "s.jsonl")
    kernelrank(
        "train",
        "--revision",
        "latest",
        "--recipe",
        "quick",
        "--no-mlflow",
        "--holdout",
        0.5,
        "--out",
        "m.krm",
    )
    assert "short rows" in kernelrank("evaluate", "m.krm", "--revision", "latest").stdout
    model = load(kernelrank.folder / "m.krm")
    assert model.calibrated and model.catalog.operation == read_catalog_file(SOFTMAX).catalog.operation
    timed = next(
        p
        for p in map(json.loads, (kernelrank.folder / "s.jsonl").open())
        if p.pop("count") and parse_problem(p).id in model.trained_on
    )
    assert not model.sort(timed).warnings


def test_an_import_can_be_given_a_declaration(kernelrank):
    rows = [
        {
            "rows": r,
            "length": n,
            "kernel": f"c{chunk}",
            "chunk": chunk,
            "time_us": r * (n / chunk + chunk) / 100,
        }
        for r in (1, 3, 9, 27)
        for n in (64, 256, 1024, 4096, 16384)
        for chunk in (8, 32, 128)
    ]
    pd.DataFrame(rows).to_csv(kernelrank.folder / "t.csv", index=False)
    declaration = '[operation]\nfields = { rows = "size", %s = "size" }\nderived = { flops = "rows * 1e6" }\n'
    command = ("import", "t.csv", "--op", "scan", "--device", "MI355X", "--rules", "op.toml")
    (kernelrank.folder / "op.toml").write_text(declaration % "width")
    assert "it has no width" in kernelrank.error(*command)
    (kernelrank.folder / "op.toml").write_text(declaration % "length")
    kernelrank(*command)
    kernelrank(
        "train", "--revision", "latest", "--recipe", "quick", "--no-mlflow", "--holdout", 0, "--out", "m.krm"
    )
    best = load(kernelrank.folder / "m.krm").sort({"op": "scan", "rows": 9, "length": 1024})[0]
    assert (best.instance, best.score) == ("c32", pytest.approx(9 / 5.76, rel=0.2))


@pytest.mark.parametrize("field", ["count", "calls", "samples"])
def test_a_declaration_says_which_columns_of_an_import_are_fields(kernelrank, field):
    rows = [f"{length},{length // 8},c{chunk},{chunk}" for length in (64, 128) for chunk in (1, 2)]
    (kernelrank.folder / "t.csv").write_text("\n".join([f"length,{field},instance,time_us", *rows]))
    (kernelrank.folder / "op.toml").write_text(
        f'[operation]\nfields = {{ dtype = "type", length = "size", {field} = "size" }}\n'
    )
    kernelrank(
        "import", "t.csv", "--op", "scan", "--dtype", "bf16", "--device", "MI355X", "--rules", "op.toml"
    )
    kernelrank("export", "--revision", "latest", "--out", "back.csv")
    back = pd.read_csv(kernelrank.folder / "back.csv")
    assert set(zip(back["dtype"], back[f"problem.{field}"], strict=True)) == {("bf16", 8), ("bf16", 16)}
