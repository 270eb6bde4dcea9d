import json
import math
from pathlib import Path

import pytest

from helpers.hipdnn_tree import NAME, Bench, Descriptors
from kernelrank.backends.compiled.lookup import read_catalog
from kernelrank.collector.corpus import Recipe, generate
from kernelrank.core.errors import InputError
from kernelrank.formats.shapes import read_shapes
from kernelrank.ops.conv.networks import conv_layers, network_layers
from kernelrank.ops.lookup import describe
from kernelrank.ops.parse import parse_problem


def anything(problems):
    return [True] * len(problems)


def odd(n=8, dtype="bf16", op="conv_dgrad"):
    """A layer whose filter no network has and no free draw makes."""
    conv = {"n": n, "c": 24, "k": 40, "input": [50, 50], "filter": [13, 6], "layout": "NHWC"}
    return parse_problem({"op": op, "dtype": dtype, **conv})


def test_every_layer_is_a_possible_problem():
    assert len({layer.problem("conv_fwd", "bf16", "NHWC", 1) for layer in conv_layers()}) > 600


def test_resnet50_has_its_23_convolutions_at_any_size():
    layers = network_layers("resnet50")
    assert len(layers) == 23
    assert [(x.c, x.k, x.input) for x in layers if x.filter == (3, 3) and x.stride == (2, 2)] == [
        (128, 128, (56, 56)),
        (256, 256, (28, 28)),
        (512, 512, (14, 14)),
    ]
    assert min(math.prod(layer.input) for layer in network_layers("resnet50", 128)) == 16


@pytest.mark.parametrize("op", ["conv_wgrad", "gemm"])
def test_one_seed_gives_one_corpus_of_the_stated_mix_within_the_memory_limit(op):
    first, again, other = (
        generate(Recipe(describe(op, None), 200, seed, 2**26), anything) for seed in (1, 1, 2)
    )
    assert list(first.counts) == list(again.counts)
    assert len(first.counts.keys() & other.counts.keys()) < 20
    assert first.sources == {"networks": 60, "neighbours": 100, "exploration": 40}
    assert all(problem.op == op and problem.variables["bytes"] <= 2**26 for problem in first.counts)


def test_held_out_problems_their_twins_and_timed_problems_never_return():
    recipe = Recipe(describe("conv_dgrad", None), 200, dtypes=["bf16"])
    first = list(generate(recipe, anything).counts)
    twins = [parse_problem(problem.to_json() | {"dtype": "fp16"}) for problem in first[:100]]
    second = generate(recipe, anything, own={first[0]: 9, first[-1]: 9}, held_out=twins, known=first[100:])
    assert len(second.counts) == 200 and second.counts.keys().isdisjoint(first)
    assert second.left_out == {first[0]: "held out", first[-1]: "timed already"}


def test_own_shapes_come_first_with_their_counts_and_draw_neighbours():
    own = {odd(1): 2, odd(2): 500, odd(op="conv_fwd"): 1, odd(2**20): 1}
    corpus = generate(Recipe(describe("conv_dgrad", None), 100), anything, own)
    assert list(corpus.counts.items())[:2] == [(odd(2), 500), (odd(1), 2)]
    assert sorted(corpus.left_out.values()) == ["another operation", "over the memory limit"]
    assert sum(problem.fields["filter"] == [13, 6] for problem in corpus.counts) > 20


def test_a_narrow_engine_is_filled_from_neighbours_with_few_questions():
    asked = []

    def serves(problems):
        asked.extend(problems)
        return [problem.fields["filter"] == [13, 6] for problem in problems]

    corpus = generate(Recipe(describe("conv_dgrad", None), 100), serves, {odd(): 1})
    assert corpus.sources == {"own": 1, "neighbours": 99}
    assert len(asked) == len(set(asked)) < 1500


def test_a_catalog_that_serves_nothing_ends_the_search():
    assert not generate(Recipe(describe("gemm", None), 50), lambda problems: [False] * len(problems)).counts


def test_other_operations_vary_only_between_the_examples():
    own = {parse_problem({"op": "attention", "seq": seq, "heads": 8}): 1 for seq in (128, 1024)}
    corpus = generate(Recipe(describe("attention", None), 50), anything, own)
    assert sorted((p.fields["seq"], p.fields["heads"]) for p in corpus.counts) == [
        (128 * i, 8) for i in range(1, 9)
    ]
    with pytest.raises(InputError, match="examples"):
        generate(Recipe(describe("attention", None), 50), anything)


def test_the_command_keeps_to_a_catalogs_rules(kernelrank, tmp_path):
    served = [{"problem": odd().to_json(), "count": 7}, odd(dtype="fp64").to_json()]
    (tmp_path / "served.jsonl").write_text("\n".join(map(json.dumps, served)))
    (tmp_path / "test.jsonl").write_text(
        kernelrank("corpus", "--catalog", "conv_dgrad", "--count", 50).stdout
    )
    flags = (
        "--catalog",
        "conv_dgrad",
        "--held-out",
        "test.jsonl",
        "--memory",
        "64MiB",
        "--out",
        "next.jsonl",
    )
    result = kernelrank.json("corpus", "served.jsonl", "--count", 150, *flags)
    assert (result["problems"], result["left_out"]) == (150, {"not served by the catalog": 1})
    counts, held_out = (read_shapes([tmp_path / name]).counts for name in ("next.jsonl", "test.jsonl"))
    assert counts[odd()] == 7 and counts.keys().isdisjoint(held_out)
    assert read_catalog("conv_dgrad", "gfx950").serves(list(counts)).any(axis=1).all()
    assert {problem.fields["dtype"] for problem in counts} == {"bf16", "fp16"}
    assert "name the operation" in kernelrank.error("corpus")


def test_the_command_asks_a_hipdnn_engine_and_covers_its_baked_geometries(kernelrank, tmp_path):
    bench = Bench(tmp_path, Descriptors(tmp_path).root)
    result = kernelrank.json("corpus", "--engine", NAME, "--op", "conv_dgrad", "--count", 24, env=bench.env)
    problems = [parse_problem(shape) for shape in result["shapes"]]
    assert len(problems) == 24 and {problem.fields["dtype"] for problem in problems} == {"bf16"}
    depthwise = {p.fields["filter"][0] for p in problems if p.fields["groups"] == p.fields["c"]}
    assert depthwise >= {3, 5}
    assert 24 <= len(bench.log) < 100


def test_a_catalog_built_for_the_cpu_gets_shapes_that_a_cpu_can_time(kernelrank):
    kernelrank(
        "build", Path(__file__).parents[2] / "examples/catalogs/c.toml", "--arch", "cpu", "--out", "built"
    )
    shapes = kernelrank.json("corpus", "--catalog", "built", "--count", 30)["shapes"]
    assert 2**20 < max(parse_problem(shape).variables["bytes"] for shape in shapes) <= 2**23
