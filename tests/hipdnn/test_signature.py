import json
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import hipdnn_bench, hipdnn_reader
from helpers.hipdnn_models import MI355X
from helpers.hipdnn_problems import convolutions, gemms
from helpers.hipdnn_tree import dgrad
from kernelrank.core.errors import InputError
from kernelrank.core.expr.expressions import evaluate
from kernelrank.core.expr.infix import parse
from kernelrank.core.expr.program import Program
from kernelrank.core.expr.simplify import term_count
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.features.generate import generate
from kernelrank.hipdnn.descriptors import uhd
from kernelrank.hipdnn.descriptors.tree import describe
from kernelrank.hipdnn.graphs.graph import problem_to_graph, problem_variables
from kernelrank.hipdnn.rankers.signature import Translator, fixed_in_training, graph_expressions

GENERAL = {op: graph_expressions(op) for op in ("conv_fwd", "conv_dgrad", "conv_wgrad", "gemm")}


def test_the_three_real_hashes_reproduce(shared):
    documents = [json.loads(path.read_text()) for path in (shared / "hipdnn").rglob("*.uhd.json")]
    hashes = {
        uhd.features_hash(d["features_signature"], d.get("categorical_encoding"))
        for d in documents
        if "features_signature" in d
    }
    assert hashes == {"sha256:81ac920d93c99810", "sha256:d4a271dcf1c2393b", "sha256:840930f0e36265f7"}


def test_real_rankers_parse_with_or_without_a_slot(shared):
    faults = {}
    for path in (shared / "hipdnn/descriptors/hash_vectors").iterdir():
        descriptor = describe("uhd", path, json.loads(path.read_text()))
        faults[path.name[:6]] = descriptor.fault or uhd.parse_uhd(descriptor, 0).metric
    assert faults["attent"] == "" and faults["flydsl"] == "tflops"


@given(convolutions() | gemms())
def test_every_problem_variable_has_the_same_value_from_the_graph(problem):
    names = problem_variables(problem)
    values = {name: evaluate(expr, names) for name, expr in GENERAL[problem.op].items()}
    assert {name: value for name, value in values.items() if value is not None} == problem.variables


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_known_rank_gives_the_same_values_in_fewer_terms(rank):
    problem = dgrad(input=[9, 8, 7][:rank], filter=[3, 2, 1][:rank], pad=[2, 1, 0][:rank], layout="NCHW")
    known = graph_expressions(problem.op, rank)
    assert {name: evaluate(e, problem_variables(problem)) for name, e in known.items()} == problem.variables
    assert len(json.dumps(known)) < len(json.dumps(GENERAL[problem.op])) / 2


@given(convolutions().filter(lambda problem: problem.fields["dtype"] in ("fp32", "fp16", "bf16", "int8")))
def test_our_names_for_a_graph_are_the_stand_ins(problem):
    assert (
        hipdnn_bench.graph_features(problem_to_graph(problem)).items() <= problem_variables(problem).items()
    )


TERMS = st.sampled_from(
    ["n", "di", "wo", "groups", "0", "3", "0.25", "device.cu_count", "device.lds_size", "kernel.t"]
)
FORMS = (
    "({} + {})",
    "({} / {})",
    "ceil_div({}, {})",
    "value_or_default({}, {})",
    "({} and {})",
    "({} < {})",
    "({} if dtype == 'bf16' else {})",
)
TEXTS = st.recursive(
    TERMS, lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner), max_leaves=8
)
TRANSLATE = Translator(
    "conv_dgrad", {"spatial_dims": 2}, ["device.cu_count"], [{"kernel.t": 0}, {"kernel.t": 3}]
)


@given(TEXTS)
def test_a_translated_feature_keeps_its_value_though_hipdnn_knows_more_of_the_device(text):
    problem, ours = dgrad(groups=4), {"device.cu_count": 256, "kernel.t": 0}
    (entry,) = TRANSLATE([parse(text)])
    assert isinstance(entry, dict) or entry.startswith("$")
    shipped = hipdnn_reader.evaluate(entry, {**problem_variables(problem), **ours, "device.lds_size": 65536})
    assert shipped == evaluate(parse(text), {**problem.variables, **ours})


@cache
def translated(op, fixed):
    tiles = [Instance(str(m), {"tile_m": m, "tile_n": 64, "tile_k": 32}) for m in (0, 128)]
    some = [
        dgrad(
            op=op,
            n=n,
            input=[9] * n,
            filter=[n] * n,
            pad=[1] * n,
            stride=[n] * n,
            groups=4 ** (n - 1),
            layout="NCHW",
        )
        for n in (1, 2, 3)
    ]
    roles = {name: name for name in tiles[0].knobs}
    features = list(generate(Catalog("tiles", op, tuple(tiles)), some, [MI355X], roles).values())
    kernels = [{**tile.variables, **MI355X.variables} for tile in tiles]
    signature = Translator(op, dict(fixed), MI355X.variables, [tile.variables for tile in tiles])(features)
    return Program(features), Program(signature), kernels, sum(map(term_count, signature))


@settings(max_examples=30)
@given(convolutions(), st.booleans())
def test_generated_features_keep_their_values_in_their_short_forms(problem, fold):
    ranges = {name: [value] * 2 for name, value in problem.variables.items()}
    fixed = fixed_in_training(ranges, {"dtype": [problem.fields["dtype"]]}) if fold else {}
    ours, theirs, kernels, terms = translated(problem.op, tuple(fixed.items()))
    pairs = kernels, np.zeros(2, np.intp), np.arange(2)
    wanted = ours.run([{**problem.variables, **MI355X.variables}], *pairs)
    np.testing.assert_allclose(
        theirs.run([{**problem_variables(problem), **MI355X.variables}], *pairs), wanted, 1e-15
    )
    assert not fold or terms < translated(problem.op, ())[3]


def test_a_float_literal_becomes_a_quotient():
    assert TRANSLATE([{"*": ["$kernel.t", 0.000649]}]) == [{"*": ["$kernel.t", {"/": [649, 1_000_000]}]}]


def test_a_value_that_hipdnn_does_not_bind_cannot_be_shipped():
    translate = Translator("SdpaAttributes", {}, [], [{}])
    assert translate([parse("flops / graph.nodes[0].q.dims[1]")]) == [
        {"/": ["$graph.flops", "$graph.nodes[0].q.dims[1]"]}
    ]
    with pytest.raises(InputError, match=r"q\.M"):
        translate(["$q.M"])
