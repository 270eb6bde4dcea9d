"""Users' own kernels: the examples, and the mistakes that a catalog file can hold."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from helpers.shapes import conv
from kernelrank.backends.compiled.built import load_built
from kernelrank.backends.compiled.compilers.code_objects import for_arch, read_facts

EXAMPLES = Path(__file__).parents[2] / "examples" / "catalogs"


@pytest.fixture
def examples(tmp_path):
    return Path(shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=shutil.ignore_patterns("objects")))


def needs(*tools):
    pytest.importorskip("triton", reason="needs the build extra")
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    return path


def pointwise_shapes(folder, dtype):
    sizes = [(32, 40, [7, 9]), (96, 7, [5, 5])]
    shapes = [conv(dtype=dtype, n=3, c=c, k=k, input=extents, filter=[1, 1]) for c, k, extents in sizes]
    (folder / "shapes.jsonl").write_text("\n".join(problem.key for problem in shapes))
    return "shapes.jsonl"


def test_c_kernels_are_checked_against_the_built_in_reference(kernelrank, examples):
    collect = [
        "collect",
        "--catalog",
        examples / "c.toml",
        "--shapes",
        pointwise_shapes(kernelrank.folder, "fp32"),
    ]
    right = kernelrank.json(*collect, "--device", "cpu")
    assert (right["rows"], right["failed"]) == (22, 0)
    edit(examples / "pointwise.c", "i < k; i++", "i < k - (TILE_N == 8); i++")
    wrong = kernelrank.json(*collect, "--device", "cpu")
    assert wrong["failed"] == 8
    assert wrong["revision"] != right["revision"]


def test_an_operation_of_the_users_own(kernelrank, examples):
    shapes = examples / "softmax.jsonl"
    summary = kernelrank.json(
        "collect", "--catalog", examples / "softmax.toml", "--shapes", shapes, "--device", "cpu"
    )
    assert (summary["problems"], summary["rows"], summary["failed"]) == (4, 16, 0)


def test_a_build_compiles_only_what_changed_and_outlives_a_failed_compile(kernelrank, examples, tmp_path):
    env, command = {"KERNELRANK_CACHE": str(tmp_path / "cache")}, ["build", examples / "softmax.toml"]
    command += ["--arch", "cpu", "--out", "built"]
    assert kernelrank.json(*command, env=env)["compiled"] == 10
    before = load_built(tmp_path / "built").catalog
    edit(examples / "softmax.c", "/* Softmax", "#if LANES == 32\n#error too wide\n#endif\n/* Softmax")
    edit(examples / "softmax.toml", "[1, 8, 32]", "[32, 8, 2, 1]")
    (tmp_path / "pruned.json").write_text(json.dumps([{"label": "l8_keep0", "reason": "slow"}]))
    result = kernelrank.json(*command, "--exclude", "pruned.json", env=env, code=1)
    assert (result["compiled"], result["failed"], result["instances"]) == (2, ["l32_keep1"], 5)
    assert "too wide" in result["dropped"]["l32_keep1"]
    assert result["dropped"]["l8_keep0"] == "slow"
    assert load_built(tmp_path / "built").catalog["l8_keep1"].digest == before["l8_keep1"].digest


@pytest.mark.parametrize(
    ("name", "arch", "tools", "count"),
    [
        ("triton", "gfx942", [], 4),
        ("triton_amd", "gfx950", [], 4),
        ("triton_amd", "sm_90", [], 2),
        ("hip", "gfx950", ["clang-22"], 8),
        ("cuda", "sm_90", ["nvcc"], 8),
        ("prebuilt", "gfx950", ["clang-22"], 4),
    ],
)
def test_gpu_examples_build_without_a_gpu(kernelrank, examples, name, arch, tools, count):
    needs(*tools)
    if name == "prebuilt":
        subprocess.run([examples / "prebuilt.sh", arch], check=True)
    kernelrank("build", examples / f"{name}.toml", "--arch", arch, "--out", "built")
    instances = load_built(kernelrank.folder / "built").catalog.instances
    assert len(instances) == count
    assert all(instance.knobs["registers"] > 0 for instance in instances)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", "source", "prebuilt"])
def test_gpu_examples_pass_the_check(kernelrank, examples, gpu, name):
    if name == "prebuilt":
        subprocess.run([examples / "prebuilt.sh", gpu.info.arch], check=True)
    catalog = examples / f"{gpu.kind if name == 'source' else name}.toml"
    summary = kernelrank.json(
        "collect", "--catalog", catalog, "--shapes", pointwise_shapes(kernelrank.folder, "fp16")
    )
    assert summary["requested"]["measured"] == summary["rows"] >= 8


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (', "i32 k"]', "]", "it takes 6 arguments and the catalog file lists 5"),
        ('"i32 c"', '"i64 c"', "argument 5 is 4 bytes at offset 28 in the code object"),
        ('"*fp16 w"', '"i64 k"', "argument 2 is a pointer in only one"),
        (":pointwise", ":pointless", "no such kernel (it has pointwise)"),
        ("objects/{arch}", "objects/gfx942", "it was compiled for gfx942, not gfx950"),
        ("objects/{arch}/pointwise_r{rows}.{suffix}", "pointwise.c", "it is not an .hsaco"),
        ("threads = 256", "threads = 2048", "2048 threads is over the code object's limit"),
        ("threads = 256", "threads = 100", "block_y comes to 6.25: make it a whole number from 1"),
        ("block_y", "blocky", "unknown option blocky: did you mean block_y"),
        ('block = "tile_n", ', "", "options.block is missing"),
    ],
)
def test_a_file_that_disagrees_with_its_code_object_is_refused(kernelrank, examples, old, new, message):
    needs("clang-22")
    subprocess.run([examples / "prebuilt.sh", "gfx942" if "gfx942" in new else "gfx950"], check=True)
    catalog = edit(examples / "prebuilt.toml", old, new)
    assert message in kernelrank.error("build", catalog, "--arch", "gfx950", "--out", "built")
    assert not (kernelrank.folder / "built").exists()


def test_argument_lists_are_held_against_triton_and_c_functions(kernelrank, examples):
    needs()
    for name, arch, code, message in (
        ("triton", "sm_90", 2, "takes 6 arguments"),
        ("c", "cpu", 1, "too few"),
    ):
        catalog = edit(examples / f"{name}.toml", ', "i32 k"]', "]")
        assert message in kernelrank.error("build", catalog, "--arch", arch, "--out", "built", code=code)
    assert "a c kernel runs on cpu" in kernelrank.error(
        "build", catalog, "--arch", "gfx950", "--out", "built"
    )


def test_an_offload_bundle_gives_the_object_for_the_arch(examples):
    needs("clang-22", "clang-offload-bundler-22")
    arches = ["--offload-arch=gfx942", "--offload-arch=gfx950"]
    flags = ["-x", "hip", "--cuda-device-only", "-nogpulib", "-nogpuinc", "-DROWS=1", "-o", "both.co"]
    subprocess.run(["clang-22", *arches, *flags, "pointwise.hip"], cwd=examples, check=True)
    bundle = (examples / "both.co").read_bytes()
    for arch in ("gfx942", "gfx950"):
        image = for_arch(bundle, arch)
        assert f"amdhsa--{arch}".encode() in image
        assert read_facts(image, "pointwise").pointers == [True] * 3 + [False] * 3


def test_a_c_error_names_the_users_line_once_for_all_its_instances(kernelrank, examples):
    edit(examples / "pointwise.c", "int rows =", "\n#if TILE_N == 8\noops;\n#endif\nint rows =")
    build = ("build", examples / "c.toml", "--arch", "cpu", "--out", "built")
    (warning,) = [line for line in kernelrank(*build, code=1).stderr.splitlines() if "warning" in line]
    assert "m1_n8 and 3 more" in warning and "pointwise.c:8:" in warning
    edit(examples / "c.toml", ', "i32 k"]', "]")
    edit(examples / "pointwise.c", "oops;", "")
    assert "the call that the catalog file describes" in kernelrank.error(*build, code=1)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("c", "*fp32 dx", "*fp32 dy", "no kernel is given dx"),
        ("softmax", "*fp32 expected", "*fp32 x", "reference: no kernel is given expected"),
        (
            "c",
            "dtype == 'fp32'",
            "dtype in ('float32', 'fp16')",
            "'float32', which no problem has: write 'fp32'",
        ),
        ("c", "i32 k", "i64 k", "pointwise takes other types of number than its args state"),
        ("c", "i32 k", "f32 k", "pointwise takes other types of number than its args state"),
        ("c", "i32 k", "u32 k", None),
        ("softmax", "dtype == 'fp32'", "dtype == 'float32'", None),
    ],
)
def test_the_build_warns_of_likely_mistakes(kernelrank, examples, name, old, new, message):
    catalog = edit(examples / f"{name}.toml", old, new)
    lines = kernelrank("build", catalog, "--arch", "cpu", "--out", "built").stderr.splitlines()
    assert [message in line for line in lines if line.startswith("warning")] == [True] * bool(message)


def test_a_misspelt_triton_option_gets_a_warning(kernelrank, examples):
    needs()
    catalog = edit(examples / "triton.toml", "num_stages = 2", "num_stages = 2, buffer_load = 1")
    done = kernelrank("build", catalog, "--arch", "gfx942", "--out", "built")
    assert "unknown Triton option 'buffer_load': did you mean buffer_loads?" in done.stderr


def test_build_tells_files_from_folders(kernelrank, examples):
    assert "is a folder" in kernelrank.error("build", examples, "--arch", "cpu", "--out", "built")
    catalog = examples / "c.toml"
    assert "is a file" in kernelrank.error("build", catalog, "--arch", "cpu", "--out", catalog)


def test_the_summary_says_why_a_problem_could_not_be_set_up(kernelrank, examples):
    edit(examples / "softmax.toml", "x.shape =", "x.dtype = \"'fp23'\"\nx.shape =")
    flags = (
        "--catalog",
        examples / "softmax.toml",
        "--shapes",
        examples / "softmax.jsonl",
        "--device",
        "cpu",
    )
    assert (
        "could not be set up (for example: the type of x is fp23"
        in kernelrank("collect", *flags, code=1).stdout
    )
