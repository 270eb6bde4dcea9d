"""vLLM's, SGLang's and AITER's JSON files, read back as each library reads them."""

import json
import math

import pandas as pd
import pytest

import kernelrank as kr
from helpers import libraries
from kernelrank.cli import ship_tables
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.catalog import Instance, Rule
from kernelrank.core.records.device import DeviceInfo
from kernelrank.tables.ship import FORMATS

GPU = "AMD Instinct MI355X"
SIZES = (1, 7, 24, 100, 700, 3000)
FILE = "N=512,K=256,device_name=AMD_Instinct_MI355X,dtype=fp8_w8a8,block_shape=[128,128].json"


def tile(m, n=64, k=128, rules=(), **more):
    """With the knobs of the kernels in examples/triton."""
    knobs = {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "GROUP_M": 8, "num_warps": 4, "registers": 90} | more
    return Instance("_".join(map(str, knobs.values())), knobs, rules)


def config(m, n=64):
    return {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 8, "num_warps": 4}


TILES = [tile(m) for m in (16, 64, 256)]
GEMMS = [{"op": "block_scale_gemm", "m": m, "n": 512, "k": 256} for m in SIZES]
WINNERS = dict(zip(SIZES, (16, 16, 16, 64, 256, 256), strict=True))


def by_rows(problem, instance):
    return 10 + abs(math.log(problem.get("m", problem.get("tokens")) / instance.knobs["BLOCK_M"]))


def picked(site, m, library="vllm"):
    return libraries.block_gemm(library, site.out, GPU, m, 512, 256)


def regret(result, shapes="timed shapes"):
    return next(row for row in result["regret"] if row["shapes"] == shapes)


def test_the_command_offers_every_format():
    assert set(ship_tables.TARGETS) == set(FORMATS)


@pytest.mark.parametrize("library", ["vllm", "sglang"])
def test_each_timed_size_gets_its_winner_and_the_change_falls_where_the_times_cross(site, library):
    site.record(TILES, GEMMS, by_rows)
    result = site.ship(f"{library}-gemm")
    assert {m: picked(site, m, library) for m in SIZES} == {m: config(best) for m, best in WINNERS.items()}
    assert [picked(site, m, library)["BLOCK_SIZE_M"] for m in (25, 45, 400)] == [16, 64, 256]
    assert regret(result)["new"]["max"] == 0
    assert [entry["key"] for entry in result["entries"] if entry["basis"] == "measured"] == [*SIZES]
    assert site.ship(f"{library}-gemm", "--check")["changed"] == []


def test_a_workload_decides_a_key_that_sizes_must_share_and_adds_layers_that_were_not_timed(site):
    site.record(TILES, GEMMS, by_rows)
    for heavy, best in ((7, 16), (3000, 256)):
        listed = [{**gemm, "count": 1000 if gemm["m"] == heavy else 1} for gemm in GEMMS]
        result = site.ship("vllm-gemm", *site.workload(*listed), "--max-keys", 1, "--replace")
        assert picked(site, 100) == config(best)
        losses = [1 - by_rows(g, tile(WINNERS[g["m"]])) / by_rows(g, tile(best)) for g in GEMMS]
        assert regret(result, "workload")["new"]["mean"] == pytest.approx(sum(losses) / 1005)
    result = site.ship("vllm-gemm", *site.workload({"m": 5, "n": 1024}))
    assert {entry["basis"] for entry in result["entries"]} == {"predicted"}
    assert libraries.block_gemm("vllm", site.out, GPU, 5, 1024, 256)


def test_a_kernel_is_never_reached_from_a_size_that_its_rules_refuse(site):
    few = tile(16, rules=(Rule(parse("m <= 27"), "too many rows"),))
    aligned = tile(32, rules=(Rule(parse("m % 4 == 0"), "not aligned"),))

    def outcome(problem, instance):
        speedup = 2 if instance is few or (instance is aligned and problem["m"] == 100) else 1
        return by_rows(problem, instance) / speedup

    site.record([few, aligned, tile(64)], GEMMS, outcome, checked=True)
    site.ship("vllm-gemm")
    heights = {m: picked(site, m)["BLOCK_SIZE_M"] for m in range(1, 400)}
    assert heights[24] == 16 and heights[100] == 32
    assert all(m <= 27 if height == 16 else m % 4 == 0 for m, height in heights.items() if height < 64)


def test_a_kernel_that_was_wrong_serves_only_the_sizes_at_which_it_was_right(site):
    def outcome(problem, instance):
        return by_rows(problem, instance) if instance != TILES[0] else "wrong" if problem["m"] == 7 else 1.0

    site.record(TILES, GEMMS, outcome)
    site.ship("vllm-gemm")
    assert [m for m in range(1, 800) if picked(site, m) == config(16)] == [1, 24, 100, 700]


def test_no_file_is_written_for_a_layer_on_which_every_kernel_was_wrong_once(site):
    site.record(TILES, GEMMS, lambda problem, instance: "wrong" if problem["m"] == 7 else 1.0)
    with pytest.raises(InputError, match="no kernel is known to be right"):
        site.ship("vllm-gemm")
    assert not site.out.exists()


def test_merging_keeps_foreign_entries_and_reports_the_old_regret(site):
    site.record(TILES, GEMMS, by_rows)
    foreign = config(32) | {"kpack": 2}
    site.out.mkdir()
    old = json.dumps({"1": config(256), "3000": foreign, "8192": foreign}, indent=2)
    (site.out / FILE).write_text(old)
    assert '+    "BLOCK_SIZE_M": 16,' in site.ship("vllm-gemm", "--dry-run")["diff"]
    with pytest.raises(KernelrankError, match="is not what this model gives"):
        site.ship("vllm-gemm", "--check")
    assert (site.out / FILE).read_text() == old

    result = site.ship("vllm-gemm")
    assert [picked(site, m) for m in (1, 3000, 8192)] == [config(16), config(256), foreign]
    assert (site.out / FILE).read_text().startswith('{\n  "1": {')
    losses = [1 - by_rows(g, tile(WINNERS[g["m"]])) / by_rows(g, tile(256)) for g in GEMMS[:-1]]
    before = regret(result)["old"]
    assert (before["judged"], before["unknown"], before["mean"]) == (5, 1, pytest.approx(sum(losses) / 5))
    assert site.ship("vllm-gemm")["changed"] == []
    site.ship("vllm-gemm", "--replace")
    assert picked(site, 8192) == config(256)


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        (FILE, '{"1": C, "1": C}', "is repeated"),
        (FILE, '{"1": C, "triton_version": "3.4.0"}', "is not a whole number"),
        (FILE, '{"1": {"num_warps": 4}}', "holds no config"),
        (FILE, '{"1": C,}', "not valid JSON"),
        (FILE, "{}", "no key serves"),
        (FILE.replace("128,", "128, "), '{"1": C}', "no file of this name"),
    ],
)
def test_a_check_without_a_model_finds_what_the_library_would_refuse_or_miss(site, name, text, fault):
    (site.folder / name).write_text(text.replace("C", json.dumps(config(16))))
    with pytest.raises(KernelrankError, match=fault):
        site.run("--to", "vllm-gemm", "--check", site.folder / name)


def test_a_check_says_which_key_serves_each_shape(site):
    (site.folder / FILE).write_text(json.dumps({"8": config(16), "2": config(64)}))
    shapes = site.workload(*({**GEMMS[0], "m": m} for m in (4, 5)), {**GEMMS[0], "n": 128})
    flags = "--set", f"device_name={GPU}", "--json", *shapes
    result = json.loads(site.run("--to", "vllm-gemm", "--check", site.folder, *flags))
    assert [shape["key"] for shape in result["shapes"]] == [2, 8, None]


def test_what_cannot_be_named_or_told_apart_is_refused_with_the_flag_that_settles_it(site, caplog):
    twins = [tile(16, unroll=1), tile(16, unroll=2), tile(16, k=256, unroll=2)]
    site.record(twins, GEMMS, lambda p, i: 1000 / i.knobs["BLOCK_K"], DeviceInfo("gfx950", "gfx950"))
    with pytest.raises(InputError, match="--set unroll=1"):
        site.ship("vllm-gemm")
    with pytest.raises(InputError, match="--set device_name="):
        site.ship("vllm-gemm", "--set", "unroll=2")
    with pytest.raises(InputError, match="cannot state 'devise'"):
        site.ship("vllm-gemm", "--set", "devise=x")
    site.ship("vllm-gemm", "--set", "unroll=2", "--set", f"device_name={GPU}")
    assert picked(site, 1) == config(16)  # the faster one steps over two blocks of scales
    assert "BLOCK_SIZE_K = 256 are left out" in caplog.text
    with pytest.raises(InputError, match="is a file: give --out a folder"):
        site.ship("vllm-gemm", "--set", "unroll=2", "--set", f"device_name={GPU}", out=site.model)


def test_a_timed_winner_is_called_measured_though_the_workload_has_only_its_neighbour(site):
    site.record(TILES, GEMMS, by_rows)
    workload = site.workload({**GEMMS[0], "m": 99})
    with pytest.raises(KernelrankError, match="is missing"):
        site.ship("vllm-gemm", *workload, "--check")
    entries = site.ship("vllm-gemm", *workload)["entries"]
    assert [entry["key"] for entry in entries if entry["basis"] == "measured"] == [*SIZES]


def test_a_list_of_bare_sizes_serves_a_check_without_a_model_and_generated_code(site):
    site.record(TILES, [gemm | {"op": "gemm", "dtype": "fp8"} for gemm in GEMMS], by_rows)
    site.ship("vllm-gemm")
    (shapes := site.folder / "shapes.csv").write_text("M,N,K\n7,512,256\n")
    check = "--to", "vllm-gemm", "--check", site.out, "--shapes", shapes, "--set", f"device_name={GPU}"
    with pytest.raises(InputError, match="pass --set dtype="):
        site.run(*check)
    assert "key 7 of" in site.run(*check, "--set", "dtype=fp8_w8a8")
    assert site.ship("python", "--shapes", shapes, out=site.folder / "pick.py")["compared"] == 1


# Each product has its own favourite, with different heights. Together they do best at height 32.
PRODUCT_US = {(16, 64): (10, 40), (64, 64): (40, 10), (32, 64): (13, 20), (32, 128): (21, 13)}
MOE = {"op": "moe_gemm", "dtype": "fp8", "experts": 6, "topk": 2}
PRODUCTS = [{**MOE, "tokens": t, "n": n, "k": k} for t in (4, 2000) for n, k in ((768, 1024), (1024, 384))]


def record_products(site, products=PRODUCTS, **options):
    def outcome(problem, instance):
        return float(PRODUCT_US[instance.knobs["BLOCK_M"], instance.knobs["BLOCK_N"]][problem["n"] == 1024])

    site.record([tile(*shape) for shape in PRODUCT_US], products, outcome, **options)


def test_vllm_gets_the_one_config_that_is_best_for_both_products(site):
    record_products(site, device=DeviceInfo("NVIDIA H200 NVL"))
    site.out.mkdir()
    path = site.out / "E=6,N=384,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json"
    path.write_text(json.dumps({"triton_version": "3.4.0", "4": config(16)}))
    result = site.ship("vllm-moe", "--set", "block_shape=128x128")
    assert libraries.vllm_moe(site.out, 6, 384, "NVIDIA H200 NVL", 4, "fp8_w8a8", (128, 128)) == config(32)
    assert json.loads(path.read_text())["triton_version"] == "3.4.0"
    assert regret(result)["old"]["mean"] == pytest.approx(1 - 33 / 50)


def test_sglang_gets_a_config_for_each_product_with_one_height(site):
    record_products(site)
    flags = "--set", "triton_version=3.4.0", "--set", "block_shape=128x128"
    up, down = site.ship("sglang-moe", *flags)["files"]
    for m in (1, 100, 5000):
        found = libraries.sglang_moe(site.out, "3.4.0", 6, 384, GPU, m, "fp8_w8a8", (128, 128))
        assert found == (config(32), config(32, 128))
    site.ship("sglang-moe", *flags, "--check")
    (site.folder / down).write_text(json.dumps({"1": config(32), "64": config(16)}))
    with pytest.raises(KernelrankError, match="at M = 33 its _down file has another BLOCK_SIZE_M"):
        site.run("--to", "sglang-moe", "--check", up)
    site.ship("sglang-moe", *flags, "--set", "down=no")
    found = libraries.sglang_moe(site.out, "3.4.0", 6, 384, GPU, 64, "fp8_w8a8", (128, 128))
    assert found == (config(32), config(32))


def test_one_product_alone_needs_the_hidden_size(site):
    record_products(site, PRODUCTS[::2])
    with pytest.raises(InputError, match="--set hidden="):
        site.ship("vllm-moe")
    result = site.ship("vllm-moe", "--set", "hidden=1024")
    assert libraries.vllm_moe(site.out, 6, 384, GPU, 4, "fp8_w8a8")
    assert {entry["basis"] for entry in result["entries"]} == {"partly measured"}


def test_timings_of_whole_layers_go_to_vllm_and_to_aiters_three_sizes(site):
    layer = {"op": "fused_moe", "experts": 8, "topk": 2, "hidden": 1024, "width": 128}
    site.record(TILES, [{**layer, "tokens": tokens} for tokens in (8, 20, 300, 2000)], by_rows)
    site.ship("vllm-moe")
    assert libraries.vllm_moe(site.out, 8, 128, GPU, 20) == config(16)
    (site.out / "moe").mkdir()
    site.ship("aiter-triton-moe")
    found = [libraries.aiter_triton_moe(site.out, "gfx950", "DEFAULT", m) for m in (255, 256, 9000)]
    assert found == [config(16), config(256), config(256)]


@pytest.mark.parametrize(
    "default",
    ["gemm/gfx950-GEMM-A8W8_BLOCKSCALE.json", "gfx950/triton/gemm/gemm_a8w8_blockscale/DEFAULT.json"],
)
def test_aiters_triton_file_goes_beside_the_default_and_is_compared_with_it(site, default):
    site.record([*TILES, tile(16, k=64)], GEMMS, lambda p, i: by_rows(p, i) * i.knobs["BLOCK_K"])
    (site.out / default).parent.mkdir(parents=True)
    (site.out / default).write_text(json.dumps({"any": config(64) | {"GROUP_K": 128}}))
    result = site.ship("aiter-triton-gemm")
    assert regret(result)["old"]["judged"] == 6 and regret(result)["old"]["mean"] > 0.03

    def found(m):
        return libraries.aiter_triton_gemm(site.out, "gfx950", "GEMM-A8W8_BLOCKSCALE", m, 512, 256)

    extra = {"NUM_KSPLIT": 1, "cache_modifier": None}
    assert {m: found(m) for m in SIZES} == {m: config(best) | extra for m, best in WINNERS.items()}
    path = site.folder / result["files"][0]
    path.write_text(json.dumps({"M_LEQ_2": config(16), "M_GEQ_64": config(32)}))
    with pytest.raises(KernelrankError, match="no key serves M = 1"):
        site.run("--to", "aiter-triton-gemm", "--check", site.out)
    site.ship("aiter-triton-gemm")
    unused = json.loads(site.run("--to", "aiter-triton-gemm", "--check", site.out, "--json"))["unused"]
    assert unused == [f"{path}: the key M_LEQ_2 is never tried"]
    assert [found(m)["BLOCK_SIZE_M"] for m in (*SIZES, 10**5)] == [*WINNERS.values(), 32]


def test_without_its_timings_a_model_is_shipped_only_if_none_of_them_was_wrong(site):
    frame = pd.DataFrame(
        {**gemm, "instance": one.label, **one.knobs, "time_us": by_rows(gemm, one), "status": "ok"}
        for gemm in GEMMS
        for one in TILES
    )
    options = {"recipe": "uhd_gen", "device": "MI355X", "problem": ["m", "n", "k"]}
    kr.fit(frame, **options).save(site.model)
    entries = site.ship("vllm-gemm", *site.workload(GEMMS[0]))["entries"]
    assert picked(site, 1) and {(entry["basis"], entry["unproven"]) for entry in entries} == {
        ("predicted", True)
    }
    frame.loc[0, "status"] = "wrong"
    kr.fit(frame, **options).save(site.model)
    with pytest.raises(InputError, match="which kernels gave wrong results"):
        site.ship("vllm-gemm", *site.workload(GEMMS[0]))


def test_a_tuned_file_that_was_imported_as_winners_is_left_as_it_is(site):
    site.out.mkdir()
    (site.out / FILE).write_text(json.dumps({m: config(16 * n) for n, m in enumerate((1, 16, 64, 512), 1)}))
    site.imported(site.out / FILE)
    result = site.ship("vllm-gemm")
    assert result["changed"] == [] and not any(entry["unproven"] for entry in result["entries"])
    (shapes := site.folder / "shapes.csv").write_text("M,N,K\n7,128,256\n")
    assert "Regret is not known" in site.run(
        site.model, "--to", "vllm-gemm", "--out", site.out, "--shapes", shapes
    )


@pytest.mark.parametrize(
    ("sizes", "values"),
    [("M,E,N,K", "8,128,1024"), ("batch_size,num_experts,shard_intermediate_size,hidden_size", "8,256,1024")],
)
def test_a_plain_table_of_a_moe_layer_keeps_its_experts_and_the_settings_that_never_vary(site, sizes, values):
    knobs = "BLOCK_SIZE_M,BLOCK_SIZE_N,BLOCK_SIZE_K,GROUP_SIZE_M,num_warps,matrix_instr_nonkdim"
    header = f"{sizes},dtype,device,{knobs},us"
    rows = [
        f"{m},{values},bf16,{GPU},{height},64,128,8,4,16,{1 + abs(m - height)}"
        for m in (16, 64)
        for height in (16, 32, 64)
    ]
    (table := site.folder / "moe.csv").write_text("\n".join([header, *rows]))
    site.imported(table)
    site.ship("vllm-moe")
    for m in (16, 64):
        assert libraries.vllm_moe(site.out, 8, 128, GPU, m) == config(m) | {"matrix_instr_nonkdim": 16}
