"""AITER's tuned CSVs, read back as AITER reads them."""

import math
from dataclasses import replace

import pandas as pd
import pytest

from helpers import libraries
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.catalog import Instance, Rule

HEADER = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio"
KEY = {"gfx": "gfx950", "cu_num": 256, "N": 512, "K": 256}
GEMM = {"op": "gemm", "dtype": "fp8", "dtype_c": "bf16", "trans": "TN", "scaling": "1x128/128x128"}
GEMMS = [{**GEMM, "m": m, "n": 512, "k": 256} for m in (4, 16, 40, 256)]
KERNELS = [
    Instance(f"t{m}", {"m": m}, ids={"kernelName": f"a8w8_blockscale_{m}", "kernelId": str(n), "splitK": "2"})
    for n, m in enumerate((4, 32, 256))
]
FILE = "a8w8_blockscale_tuned_gemm.csv"


def by_rows(problem, instance):
    return round(10 + abs(math.log2(problem["m"] / instance.knobs["m"])), 2)


def test_timed_sizes_get_rows_with_their_times_and_predictions_fill_the_rest(site):
    site.record(KERNELS, GEMMS, by_rows)
    result = site.ship("aiter-gemm")
    find = libraries.aiter_gemm(site.out / FILE, **KEY)
    assert [(find(m)["kernelId"], find(m)["us"]) for m in (4, 16, 40, 256)] == [
        (0, 10),
        (1, 11),
        (1, 10.32),
        (2, 10),
    ]
    assert (find(40)["libtype"], find(40)["splitK"], find(40)["kernelName"]) == (
        "ck",
        2,
        "a8w8_blockscale_32",
    )
    assert all(map(find, range(1, 257))) and find(257) is None and find(128)["us"] == math.inf
    assert {e["key"] for e in result["entries"] if e["basis"] == "measured"} == {4, 16, 40, 256}
    assert (site.out / FILE).read_text().startswith(HEADER + "\n")
    assert site.ship("aiter-gemm", "--check")["changed"] == []


def test_merging_replaces_only_what_a_measurement_beats_and_leaves_other_lines_alone(site):
    site.record(KERNELS, GEMMS, by_rows)
    kept = [
        HEADER,
        "gfx942,304,16,512,256,ck,9,0,1.50,another_gpu,1,1,0.0",
        'gfx950,256,128,512,256,ck,9,0,99.0,"not, timed by us",1,1,0.0',
        "",
        "gfx950,256,256,512,256,ck,9,0,5.000,faster,1,1,0.0",
    ]
    beaten = [
        "gfx950,256,16,512,256,ck,9,0,50,slower,1,1,0",
        "gfx950,256.0, 16,512,256,ck,8,0,60,repeat,1,1,0",
    ]
    path = site.folder / "tuned.csv"
    path.write_bytes("\r\n".join([*kept, *beaten]).encode())
    with pytest.raises(KernelrankError, match="line 7 repeats the key of line 6"):
        site.run("--to", "aiter-gemm", "--name", "a8w8_blockscale", "--check", path)
    result = site.ship("aiter-gemm", out=path)
    new, old = (result["regret"][0][side] for side in ("new", "old"))
    assert result["faults"] == [] and new["max"] == 0
    assert (old["judged"], old["max"]) == (2, pytest.approx(1 - 11 / 50))  # from the times in its rows
    lines = path.read_bytes().decode().split("\r\n")
    assert lines[:5] == kept and lines[5].startswith("gfx950,256,16,512,256,ck,1,2,11.0,")
    find = libraries.aiter_gemm(path, **KEY)
    assert [find(m)["kernelName"] for m in (100, 256, 40)] == [
        "not, timed by us",
        "faster",
        "a8w8_blockscale_32",
    ]


def test_a_key_of_a_file_that_aiter_merges_with_this_one_is_not_repeated(site):
    site.record(KERNELS, GEMMS, by_rows)
    (site.out / "model_configs").mkdir(parents=True)
    (site.out / "model_configs" / f"llama_{FILE}").write_text(
        f"{HEADER}\ngfx950,256,16,512,256,ck,9,0,50,x,1,1,0\n"
    )
    (kept,) = [entry for entry in site.ship("aiter-gemm")["entries"] if entry["action"] == "kept"]
    assert kept["key"] == 16 and f"llama_{FILE}" in kept["note"]
    assert 16 not in pd.read_csv(site.out / FILE)["M"].tolist()


def test_a_rounded_key_holds_no_kernel_that_is_wrong_or_absent_on_a_size_that_it_serves(site):
    def outcome(problem, instance):
        if instance is KERNELS[2]:
            return "wrong" if problem["m"] == 40 else 1.0
        return None if (instance, problem["m"]) == (KERNELS[1], 4) else by_rows(problem, instance)

    site.record(KERNELS, GEMMS, outcome)
    site.out.mkdir()
    (site.out / FILE).write_text(f"{HEADER}\ngfx950,256,41,512,256,ck,2,2,1.0,a8w8_blockscale_256,1,1,0\n")
    site.ship("aiter-gemm")
    find = libraries.aiter_gemm(site.out / FILE, **KEY)
    assert [m for m in range(1, 257) if find(m)["kernelId"] == 2] == [4]


def test_the_bf16_table_and_a_batched_one_have_their_own_keys(site):
    kernels = [
        Instance("a", ids={"libtype": "hipblaslt", "solidx": "438"}),
        Instance("b", ids={"kernelId": "7"}),
    ]
    gemm = {"op": "gemm", "dtype": "bf16", "m": 8, "n": 512, "k": 256}
    site.record(kernels, [gemm | {"dtype_c": "fp32", "bias": True}, gemm | {"batch": 16}], lambda p, i: 3.0)
    assert list(site.ship("aiter-gemm")["skipped"]) == ["bf16_tuned_gemm.csv has no batches"]
    types = {"dtype": "torch.bfloat16", "outdtype": "torch.float32", "scaleAB": False, "bpreshuffle": False}
    row = libraries.aiter_gemm(site.out / "bf16_tuned_gemm.csv", **KEY, bias=True, **types)(8)
    assert (row["libtype"], row["solidx"]) == ("hipblaslt", 438)
    site.ship("aiter-gemm", "--name", "bf16_batched")
    find = libraries.aiter_gemm(site.out / "bf16_tuned_batched_gemm.csv", **KEY, B=16)
    assert find(8)["kernelId"] == 7 and find(7) is None


def test_a_file_of_another_kind_is_refused_and_left_as_it_is(site):
    site.record(KERNELS, GEMMS, by_rows)
    (path := site.folder / FILE).write_text(text := HEADER.replace(",", ";") + "\n")
    with pytest.raises(InputError, match="has no column cu_num"):
        site.ship("aiter-gemm", out=path)
    assert path.read_text() == text


LAYER = {
    "model_dim": 7168, "inter_dim": 256, "expert": 384, "topk": 8, "act_type": "ActivationType.Silu",
    "dtype": "torch.bfloat16", "q_dtype_a": "torch.float4_e2m1fn_x2", "q_dtype_w": "torch.float4_e2m1fn_x2",
    "q_type": "QuantType.per_1x32", "use_g1u1": 1, "doweight_stage1": 0,
}  # fmt: skip
# By stage, name, block_m and ksplit. Each stage's fastest has another block_m, and the best pair has neither.
STAGE_US = {
    ("stage1", "a", 32, 0): 10, ("stage1", "b", 64, 0): 14, ("stage1", "b", 64, 2): 12, ("stage1", "c", 128, 0): 40,
    ("stage2", "d", 32, 0): 40, ("stage2", "e", 64, 0): 12, ("stage2", "f", 128, 0): 10, ("stage2", "g", 64, 0): 1,
    ("asm_1stage", "h", 32, 0): 20,
}  # fmt: skip


def test_the_two_stages_are_chosen_together_and_beside_the_one_stage_kernels(site):
    kernels = {
        key: Instance(
            str(key), ids=dict(zip(("kernelName", "block_m", "ksplit"), map(str, key[1:]), strict=True))
        )
        for key in STAGE_US
    }
    keys = {instance.label: key for key, instance in kernels.items()}

    def outcome(problem, instance):
        stage, name, *_ = key = keys[instance.label]
        if stage == problem["stage"]:
            return (
                "wrong"
                if name == "g"
                else STAGE_US[key] * (2.0 if (name, problem["token"]) == ("h", 16) else 1.0)
            )
        return None

    stages = ("stage1", "stage2", "asm_1stage")
    problems = [
        {"op": "fused_moe", **LAYER, "dtype": "bf16", "token": t, "stage": s} for t in (2, 16) for s in stages
    ]
    site.record(list(kernels.values()), problems, outcome)
    site.ship("aiter-moe")
    find = libraries.aiter_moe(site.out / "tuned_fmoe.csv", gfx="gfx950", cu_num=256, **LAYER)
    columns = ("kernelName1", "kernelName2", "block_m", "ksplit", "run_1stage", "us")
    assert [find(9)[name] for name in columns] == ["b", "e", 64, 2, 0, 24]
    assert [find(2)[name] for name in columns] == ["h", "Null", 32, 0, 1, 20]
    assert find(8)["us"] == math.inf and find(17) is None
    assert site.ship("aiter-moe", "--check")["changed"] == []

    # AITER's own list of shapes has no stage, and spells the types as PyTorch does.
    pd.DataFrame([{"token": 16, **LAYER}]).to_csv(shapes := site.folder / "untuned_fmoe.csv", index=False)
    listed = site.ship("aiter-moe", "--shapes", shapes, "--dry-run")["regret"][0]
    assert (listed["shapes"], listed["basis"], listed["new"]["max"]) == ("workload", "measured", 0)

    # Another tuner's row is faster only because its second stage is the wrong kernel.
    path = site.out / "tuned_fmoe.csv"
    path.write_text((good := path.read_text()).replace(",b,,12.0,e,,24.0,", ",new,,1.0,g,,13.0,"))
    with pytest.raises(KernelrankError, match="key 16 gives token = 16 a kernel that was wrong"):
        site.ship("aiter-moe", "--check")
    site.ship("aiter-moe")
    assert path.read_text() == good


def test_a_measured_pair_goes_before_a_one_stage_kernel_that_was_timed_at_another_size(site):
    kernels = [Instance(stage, ids={"block_m": "32"}) for stage in ("asm_1stage", "stage1", "stage2")]
    problems = [
        {"op": "fused_moe", **LAYER, "token": 2 if i is kernels[0] else 512, "stage": i.label}
        for i in kernels
    ]
    site.record(kernels, problems, lambda p, i: 10.0 * p["token"] if i.label == p["stage"] else None)
    site.ship("aiter-moe")
    find = libraries.aiter_moe(site.out / "tuned_fmoe.csv", gfx="gfx950", cu_num=256, **LAYER)
    assert [find(tokens)["run_1stage"] for tokens in (2, 4, 256, 512)] == [1, 1, 0, 0]
    assert find(512)["us"] == 10240


@pytest.mark.parametrize(
    "sweep",
    [
        "integrations/samples/aiter_profile_fmoe.token16.csv",
        "data/timings/aiter_moe_gemm_fp4_gfx950.parquet",
    ],
)
@pytest.mark.exhaustive
def test_aiters_real_sweep_from_import_to_its_tuned_csv(kernelrank, shared, tmp_path, sweep):
    stock = (shared / "integrations/samples/aiter_tuned_fmoe.every10th.csv").read_text()
    (path := tmp_path / "tuned_fmoe.csv").write_text(stock)
    kernelrank("import", shared / sweep)
    kernelrank("train", "--revision", "latest", "--recipe", "quick", "--holdout", 0)
    kernelrank("ship", "latest", "--to", "aiter-moe", "--out", path)
    kernelrank("ship", "latest", "--to", "aiter-moe", "--check", path)
    assert path.read_text().startswith(stock)

    frame = pd.read_csv(shared / sweep) if sweep.endswith("csv") else pd.read_parquet(shared / sweep)
    frame = frame.rename(columns={"kernel_name": "kernelName", "time_us": "us", "err_pct": "err"})
    frame.loc[frame["err"].astype(str).str.rstrip("%").astype(float) > 5, "us"] = math.inf
    for (width, tokens), rows in frame.groupby(["inter_dim", "token"]):
        times = rows.groupby(["block_m", "stage", "kernelName"])["us"].mean()
        row = libraries.aiter_moe(path, gfx="gfx950", cu_num=256, **LAYER | {"inter_dim": width})(tokens)
        ours = sum(times[row["block_m"], f"stage{n}", row[f"kernelName{n}"]] for n in (1, 2))
        best = times.groupby(["block_m", "stage"]).min().groupby("block_m").sum().min()
        assert ours == pytest.approx(best, rel=1e-4) and row["us"] == pytest.approx(ours, abs=1e-3)


def test_a_gemm_profile_keeps_its_ids_through_an_export_and_takes_aiters_own_shape_list(site):
    rows = [
        f"gfx950,256,{m},512,256,{libtype},{number},{split},{us},a8w8_blockscale_1x128x128_256x{tile}x64x128,1,1,{err}"
        for m in (16, 64)
        for libtype, number, split, tile, us, err in [
            ("ck", 3, 0, 16, m, 0), ("ck", 3, 1, 16, m - 1, 0), ("cktile", 3, 0, 64, 40, 0), ("ck", 9, 0, 32, 1, 0.9)
        ]
    ]  # fmt: skip
    (profile := site.folder / "profile.csv").write_text("\n".join([HEADER, *rows]))
    site.imported(profile)
    site.through_an_export()
    (shapes := site.folder / "shapes.csv").write_text("M,N,K\n16, 512, 256\n64, 512, 256\n")
    result = site.ship("aiter-gemm", "--shapes", shapes)
    find = libraries.aiter_gemm(site.out / FILE, **KEY)
    found = [[find(m)[name] for name in ("libtype", "kernelId", "splitK", "us")] for m in (16, 64)]
    assert found == [["ck", 3, 1, 15], ["cktile", 3, 0, 40]]
    assert (result["regret"][0]["shapes"], result["regret"][0]["basis"]) == ("workload", "measured")


def test_a_power_of_two_holds_no_kernel_that_a_rule_keeps_from_a_size_between_the_finer_keys(site):
    tall = replace(KERNELS[2], rules=(Rule(parse("m >= 1722"), "too few rows"),))
    gemms = [{"op": "gemm", "dtype": "fp8", "m": m, "n": 512, "k": 256} for m in (1024, 1800, 2048)]
    site.record([KERNELS[1], tall], gemms, by_rows, checked=True)
    site.ship("aiter-gemm")
    find = libraries.aiter_gemm(site.out / FILE, **KEY)
    assert find(1800)["kernelId"] == 2 and {find(m)["kernelId"] for m in range(1024, 1722)} == {1}


def test_a_type_on_which_no_kernel_ran_gets_no_row(site):
    site.record(KERNELS, GEMMS, by_rows)
    with pytest.raises(InputError, match="no kernel is known to be right for gemm dtype=int8"):
        site.ship("aiter-gemm", *site.workload({**GEMMS[0], "dtype": "int8", "n": 128}))
