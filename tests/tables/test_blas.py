"""TunableOp's CSV and hipBLASLt's override file, read back as those libraries read them."""

import pytest

from helpers import libraries
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.records.catalog import Instance

SOLUTIONS = [Instance(f"Cijk_{index}", ids={"solution_index": str(index)}) for index in (0, 11, 22)]
GEMM = {"op": "gemm", "dtype": "fp16", "trans": "TN", "m": 64, "n": 8, "k": 32}
VALIDATORS = {"PT_VERSION": "2.8.0", "GCN_ARCH_NAME": "gfx950:sramecc+:xnack-"}
IDS = {f"Validator,{name}": value for name, value in VALIDATORS.items()}
OPENING = "".join(f"{name},{value}\n" for name, value in IDS.items())


def outcome(problem, instance):
    return {"0": 30.0, "11": 20.0 if problem["n"] < 100 else 50.0, "22": 25.0}[instance.ids["solution_index"]]


def test_each_kind_of_gemm_gets_its_operator_and_signature(site):
    scaled = {"dtype": "fp8", "dtype_c": "bf16", "scaling": "row", "bias": True}
    kinds = [
        {},
        {"lda": 40, "n": 128},
        {"bias": True},
        {"batch": 3, "trans": "NT"},
        scaled,
        {"dtype": "int8"},
    ]
    site.record(SOLUTIONS, [GEMM | kind for kind in kinds], outcome, ids=IDS)
    assert list(site.ship("tunableop")["skipped"]) == ["this file has no name for int8"]
    first = "Gemm_Hipblaslt_11", 0.02
    assert libraries.tunableop(site.out / "tunableop_results0.csv", VALIDATORS) == {
        ("GemmTunableOp_Half_TN", "tn_64_8_32_ld_32_32_64"): first,
        ("GemmTunableOp_Half_TN", "tn_64_128_32_ld_40_32_64"): ("Gemm_Hipblaslt_22", 0.025),
        ("GemmAndBiasTunableOp_Half_TN", "tn_64_8_32_ld_32_32_64"): first,
        ("GemmStridedBatchedTunableOp_Half_NT", "nt_64_8_32_B_3_ld_64_8_64"): first,
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN",
            "tn_64_8_32_ld_32_32_64_rw_1_bias_BFloat16",
        ): first,
    }


def test_an_older_file_gives_its_validators_and_its_style_and_a_prediction_has_no_time(site):
    site.record(SOLUTIONS, [GEMM, GEMM | {"n": 32}], outcome)
    with pytest.raises(InputError, match="without its Validator lines"):
        site.ship("tunableop")
    (path := site.folder / "results0.csv").write_text(
        old := OPENING + "GemmTunableOp_Half_TN,tn_64_12_32,Gemm_Hipblaslt_TN_22,0.5\n"
    )
    shapes = site.workload(*(GEMM | {"n": n} for n in (8, 12, 16)))
    result = site.ship("tunableop", *shapes, out=path)
    assert [(e["action"], e["basis"]) for e in result["entries"]] == [
        ("added", "measured"),
        ("kept", ""),
        ("added", "predicted"),
    ]
    assert path.read_text() == old + (
        "GemmTunableOp_Half_TN,tn_64_8_32,Gemm_Hipblaslt_TN_11,0.02\n"
        "GemmTunableOp_Half_TN,tn_64_16_32,Gemm_Hipblaslt_TN_11\n"
    )
    assert site.ship("tunableop", *shapes, "--check", out=path)["changed"] == []


def test_solutions_of_one_build_are_not_merged_into_the_file_of_another(site):
    site.record(SOLUTIONS, [GEMM], outcome, ids=IDS | {"Git Version": "abc"})
    (path := site.folder / "results0.csv").write_text(OPENING.replace("2.8.0", "2.9.0"))
    with pytest.raises(InputError, match=r"its PT_VERSION is '2\.9\.0'"):
        site.ship("tunableop", out=path)
    path.write_text("Git Version: def\n")
    with pytest.raises(InputError, match="its Git Version is 'def'"):
        site.ship("hipblaslt", out=path)


def test_imported_winners_go_back_as_they_came(site):
    rows = [
        f"GemmTunableOp_Half_TN,tn_64_{n}_32_ld_32_32_64,{s}"
        for n, s in ((8, "Gemm_Rocblas_5,0.01"), (9, "Default,0.25"))
    ]
    (path := site.folder / "results0.csv").write_text(OPENING + "\n".join(rows) + "\n")
    site.imported(path)
    site.ship("tunableop")
    assert (site.out / "tunableop_results0.csv").read_text() == path.read_text()


@pytest.mark.parametrize("by_header", [True, False])
def test_both_of_hipblaslts_parsers_find_one_solution_for_each_key(site, by_header):
    def fastest_is_zero(problem, instance):
        return 1.0 if instance is SOLUTIONS[0] else outcome(problem, instance)

    # The key has no bias, so the last two share one.
    site.record(
        SOLUTIONS, [GEMM | {"n": 128, "dtype_c": "fp32"}, GEMM, GEMM | {"bias": True}], fastest_is_zero
    )
    with pytest.raises(InputError, match="--set git_version="):
        site.ship("hipblaslt")
    site.ship("hipblaslt", "--set", "git_version=abc")
    path = site.out / "hipblaslt_tuning.txt"
    expected = {
        ("T", "N", "1", "64", "8", "32", "f16_r", "f16_r", "f16_r", "f32_r"): [11],
        ("T", "N", "1", "64", "128", "32", "f16_r", "f16_r", "f32_r", "f32_r"): [22],
    }
    assert libraries.hipblaslt(path, "abc", by_header) == expected
    path.write_text((good := path.read_text()).replace(",11,", ",22,"))
    site.ship("hipblaslt")
    assert path.read_text() == good
    path.write_text(good.replace(",11,", ",0,"))
    with pytest.raises(KernelrankError, match="line 3 is passed over"):
        site.run("--to", "hipblaslt", "--check", path)


def test_a_solutions_index_survives_import_export_and_import_and_the_file_that_is_shipped_imports(site):
    header = "transA,transB,batch_count,m,n,k,a_type,b_type,c_type,d_type,compute_type,us"
    blocks = [
        f"[{place}]:{header}\n    T,N,1,64,{n},32,f32_r,f32_r,f32_r,f32_r,xf32_r,{us}\n"
        f"    --Solution index: {index}\n    --Solution name:  Cijk_MT{index}x64\n"
        for n in (8, 128)
        for place, (index, us) in enumerate([(16, n), (32, 50)])
    ]
    (log := site.folder / "bench.log").write_text("hipBLASLt git version: abc\n" + "".join(blocks))
    site.imported(log)
    site.through_an_export()
    site.ship("hipblaslt")
    path = site.out / "hipblaslt_tuning.txt"
    found = libraries.hipblaslt(path, "abc", by_header=True)
    assert {(key[4], key[-1]): indices for key, indices in found.items()} == {
        ("8", "xf32_r"): [16],
        ("128", "xf32_r"): [32],
    }
    site.imported(path)
    site.ship("hipblaslt", out=site.folder / "again.txt")
    assert (site.folder / "again.txt").read_text() == path.read_text()


@pytest.mark.parametrize(
    "header",
    [
        "transA,transB,m,n,k,a_type,us,solution_index,kernel_name",
        "transA,transB,m,n,k,dtype,time_us,solution_index,tile_m",
        "trans_a,trans_b,m,n,k,dtype,time_us,solution_index,kernel_name",
    ],
)
def test_solutions_that_share_a_kernel_stay_apart(site, header):
    rows = [f"T,N,64,{n},32,f16_r,{us},{index},128" for n in (8, 128) for index, us in [(16, n), (32, 50)]]
    (table := site.folder / "sweep.csv").write_text("\n".join([header, *rows]))
    site.imported(table)
    site.through_an_export()
    site.ship("hipblaslt", "--set", "git_version=abc")
    found = libraries.hipblaslt(site.out / "hipblaslt_tuning.txt", "abc", by_header=True)
    assert {key[4]: indices for key, indices in found.items()} == {"8": [16], "128": [32]}


def test_a_status_beside_hipblaslts_own_columns_keeps_a_wrong_solution_out(site):
    header = "transA,transB,batch_count,m,n,k,a_type,b_type,c_type,d_type,compute_type,scaleA,us,solution_index,status"
    rows = [
        f"T,N,1,64,8,32,{'f16_r,' * 4}f32_r,0,{rest}" for rest in ("1.5,16,wrong", "2.5,32,ok", "3.5,48,ok")
    ]
    (table := site.folder / "sweep.csv").write_text("\n".join([header, *rows]))
    site.imported(table)
    site.ship("hipblaslt", "--set", "git_version=abc")
    assert [*libraries.hipblaslt(site.out / "hipblaslt_tuning.txt", "abc", by_header=True).values()] == [[32]]
