from dataclasses import replace

import numpy as np
import pytest

from helpers.ranker import DEVICE, gemm, gemms
from helpers.shapes import covering
from kernelrank.backends.compiled.builtin import builtin_path
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.backends.compiled.targets import find_target
from kernelrank.core.expr.expressions import evaluate
from kernelrank.core.expr.scope import Scope
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.plan import Values
from kernelrank.features.generate import generate
from kernelrank.features.roles import recognise
from kernelrank.ops.conv.problem import CONV_OPS
from kernelrank.ops.parse import parse_problem

USUAL = "ceil_div(m, tile_m) * ceil_div(n, tile_n)"
PREPARE_FILTERS = ("taps_first", "block_diagonal")


def family(name, blocks, **more):
    knobs = [{"tile_m": tile, "tile_n": 32, **more} for tile in (16, 64)]
    expr = blocks and Scope("mnk", knobs[0], {}, {}).parse(blocks)
    return [Instance(f"{name}{k['tile_m']}", k, blocks=expr) for k in knobs]


def features_of(*families):
    catalog = Catalog("mixed", "gemm", tuple(i for some in families for i in some))
    return catalog, generate(catalog, gemms(30), [DEVICE], recognise(catalog))


def value(features, name, problem, instance):
    return evaluate(features[name], {**problem.variables, **instance.variables, **DEVICE.variables})


@pytest.mark.parametrize("op", CONV_OPS)
@pytest.mark.exhaustive
def test_blocks_are_those_that_the_built_in_kernels_launch(op):
    file = read_catalog_file(builtin_path(op, find_target("gfx950")))
    catalog, problems = file.catalog, covering(file.catalog, "bf16")
    features = generate(catalog, problems, [DEVICE], recognise(catalog))
    pairs, kinds = np.argwhere(catalog.serves(problems)), set()
    algorithms = np.array([instance.knobs["algorithm"] for instance in catalog.instances])[pairs[:, 1]]
    for row, column in [*pairs[:: len(pairs) // 400], *pairs[np.unique(algorithms, return_index=True)[1]]]:
        problem, instance = problems[row], catalog.instances[column]
        values = Values(problem.variables)
        steps = (step for step in file.plans[instance.label] if step.kernel)
        step = next(step for step in steps if file.sources[step.kernel].function not in PREPARE_FILTERS)
        main = np.prod([values[x] for x in step.grid])
        assert value(features, "blocks", problem, instance) == main, (problem, instance.label)
        kinds.add(instance.knobs["algorithm"])
    assert kinds == {instance.knobs["algorithm"] for instance in catalog.instances}


def test_waves_follow_a_stated_grid_and_other_families_keep_the_usual_count():
    catalog, features = features_of(
        family("tiled", None, kind="tiled"),
        family("row", "3 * m", kind="row"),
        family("one", "7", kind="one"),
    )
    found = {x: value(features, "blocks", gemm(100, 70), catalog[x]) for x in ("tiled16", "row16", "one64")}
    assert found == {"tiled16": 7 * 3, "row16": 300, "one64": 7}
    assert value(features, "turns", gemm(100, 70), catalog["row16"]) == 5
    later = Instance("later", {"tile_m": 50, "tile_n": 35})
    assert value(features, "blocks", gemm(100, 70), later) == 4


def test_a_grid_that_is_the_usual_one_changes_no_feature():
    assert features_of(family("t", USUAL))[1] == features_of(family("t", None))[1]


def test_a_grid_gives_waves_to_an_operation_without_tiles():
    blocks = Scope(["rows"], ["each"], {}, {}).parse("ceil_div(rows, each)")
    catalog = Catalog("own", "softmax", tuple(Instance(str(n), {"each": n}, blocks=blocks) for n in (1, 8)))
    problems = [parse_problem({"op": "softmax", "rows": rows}) for rows in (10, 1000)]
    features = generate(catalog, problems, [DEVICE], {})
    assert [value(features, "turns", problems[1], i) for i in catalog.instances] == [16, 2]


def test_families_that_no_knob_tells_apart_are_named(caplog):
    catalog, features = features_of(family("plain", USUAL), family("twin", "3 * m"))
    assert value(features, "blocks", gemm(100, 70), catalog["twin16"]) == 7 * 3
    assert "no knob tells 'twin16' and its family" in caplog.text


def test_grids_are_stored_with_the_catalog_and_may_be_absent():
    catalog, _ = features_of(family("tiled", None), family("row", "3 * m"))
    stored = catalog.to_json()
    assert Catalog.from_json(stored) == catalog
    for entry in (stored, *stored["instances"]):
        del entry["blocks"]
    assert Catalog.from_json(stored).instances == tuple(replace(i, blocks=None) for i in catalog.instances)
