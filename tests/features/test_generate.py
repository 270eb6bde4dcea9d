from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from helpers.ranker import DEVICE, gemm, gemms, tiled
from kernelrank.core.errors import InputError
from kernelrank.core.expr.expressions import evaluate, references, validate
from kernelrank.core.expr.program import Program
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.operation import KNOB_ROLES
from kernelrank.features import unnamed
from kernelrank.features.definitions import node_count
from kernelrank.features.generate import Roofline, generate
from kernelrank.features.roles import recognise
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.parse import parse_problem

ROOFLINE = Roofline(5000, 600_000_000, 2_400_000)


def conv(op="conv_dgrad", **fields):
    base = {
        "op": op,
        "dtype": "bf16",
        "layout": "NHWC",
        "n": 2,
        "c": 48,
        "k": 96,
        "input": [15, 15],
        "filter": [3, 3],
    }
    return parse_problem(base | fields)


def every_role(op):
    """A tiled kernel, a direct one that states zeros, and one that states nothing."""
    knobs = [
        dict.fromkeys(KNOB_ROLES, 32) | {"kind": "$gemm"},
        dict.fromkeys(KNOB_ROLES, 0) | {"kind": "direct"},
        {},
    ]
    catalog = Catalog("all", op, tuple(Instance(str(i), k) for i, k in enumerate(knobs)))
    other = conv(op, dtype="fp16", n=9, c=64, k=64, groups=64, input=[9, 30], filter=[5, 1], stride=[2, 1])
    return catalog, generate(catalog, [conv(op), other], [DEVICE], recognise(catalog), ROOFLINE)


PROGRAMS = {op: (catalog, Program(f.values())) for op in CONV_OPS for catalog, f in [every_role(op)]}


def values(features, problem, instance, device=DEVICE):
    names = {**problem.variables, **instance.variables, **device.variables}
    return {name: evaluate(expr, names) for name, expr in features.items()}


@pytest.mark.parametrize(
    "names",
    [("BLOCK_M", "BLOCK_N"), ("mt0", "mt1"), ("MPerBlock", "NPerBlock"), ("BLOCK_SIZE_M", "BLOCK_SIZE_N")],
)
def test_usual_names_are_recognised(names):
    assert recognise(tiled(names)) == {"tile_m": names[0], "tile_n": names[1]}


def test_declared_roles_beat_names():
    swapped = {"tile_m": "tile_n", "tile_n": "tile_m"}
    assert recognise(replace(tiled(), roles=swapped)) == swapped


@pytest.mark.parametrize(
    ("roles", "cause"), [({"tile_q": "tile_m"}, "unknown knob role"), ({"warps": "x"}, "'x'")]
)
def test_bad_roles_are_refused(roles, cause):
    with pytest.raises(InputError, match=cause):
        recognise(replace(tiled(), roles=roles))


def test_cross_features_of_a_gemm():
    catalog = tiled()
    features = generate(catalog, gemms(10), [DEVICE], recognise(catalog), ROOFLINE)
    found = values(features, gemm(1000, 200, 64), catalog["t128x16"])
    assert (found["tiles_m"], found["tiles_n"], found["blocks"], found["turns"]) == (8, 13, 104, 2)
    assert found["fill"] == pytest.approx(1000 / 1024 * 200 / 208)
    assert (
        values(features, gemm(1000, 200, 64), catalog["t128x16"], DeviceInfo("big", cu_count=256))["turns"]
        == 1
    )


def test_a_strided_dgrad_is_a_product_for_each_phase():
    catalog = replace(tiled(), op="conv_dgrad")
    features = generate(
        catalog, [conv(), conv(n=5, c=8, stride=[2, 2])], [DEVICE], recognise(catalog), ROOFLINE
    )
    found = values(features, conv(stride=[2, 2], groups=3), catalog["t32x16"])
    assert (found["tiles_m"], found["tiles_n"], found["blocks"]) == (2 * 8 * 8 / 32, 1, 4 * 3 * 4)
    assert found["k_steps"] == 2 * 2 * 96 / 3  # the phase that gets four of the nine taps


@pytest.mark.parametrize("op", CONV_OPS)
def test_features_can_be_shipped(op):
    def literals(expr):
        children = expr.values() if isinstance(expr, dict) else expr if isinstance(expr, list) else None
        return [expr] if children is None else [leaf for child in children for leaf in literals(child)]

    _, features = every_role(op)
    assert sum(map(node_count, features.values())) < 15_000
    for expr in features.values():
        validate(expr)
        assert not any(isinstance(leaf, float) for leaf in literals(expr))
    assert {"dtype=fp16", "kernel.kind=$gemm"} <= features.keys()


@settings(max_examples=25)
@given(st.sampled_from(CONV_OPS), st.integers(1, 3), st.lists(st.integers(1, 3000), min_size=6, max_size=6))
def test_no_feature_is_ever_null(op, rank, sizes):
    n, c, groups, extent, size, stride = sizes
    shape = {
        "input": [extent] * rank,
        "filter": [min(size % 9 + 1, extent)] * rank,
        "stride": [stride] * rank,
    }
    assume(n * c * groups * extent**rank < 2**53)
    problem = conv(op, n=n, c=c * groups, k=groups, groups=groups, **shape)
    catalog, program = PROGRAMS[op]
    knobs = [instance.variables for instance in catalog.instances]
    assert np.isfinite(program.run([problem.variables], knobs, np.zeros(3, np.intp), np.arange(3))).all()


def test_an_unknown_operation_offers_its_large_numbers_as_extents():
    problems = [
        parse_problem({"op": "moe", "tokens": t, "top": t % 3 + 1, "kind": "a"}) for t in (7, 64, 500)
    ]
    catalog = replace(tiled(("p", "q")), op="moe")
    groups = unnamed.quotients(catalog, unnamed.extents(catalog, problems))
    assert [references(group["pieces(tokens, p)"]) for group in groups[:1]] == [{"tokens", "kernel.p"}]
    assert list(values(groups[0], problems[2], catalog["t128x16"]).values()) == [4, 500 / 512]
    assert len(groups) == 2


def test_knobs_with_usual_values_go_first_for_the_lesser_roles():
    values = {"a": [32, 64, 32, 16], "b": [4, 4, 8, 2], "c": [2, 3, 3, 4], "d": [8, 8, 8, 1]}
    rows = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
    catalog = Catalog("nameless", "gemm", tuple(Instance(str(i), row) for i, row in enumerate(rows)))
    plausible = unnamed.plausible_knobs(catalog)
    found = {role: unnamed.typical(catalog, role, plausible[role]) for role in ("tile_k", "warps", "stages")}
    assert found == {"tile_k": ["a"], "warps": ["b"], "stages": ["c"]}
    assert unnamed.typical(catalog, "tile_k", ["b", "d"]) == ["b", "d"]
