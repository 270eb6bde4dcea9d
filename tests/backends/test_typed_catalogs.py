"""Catalogs with several outputs and with 8-bit, 4-bit and integer types, from the file to the dispatcher."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from helpers.faults import Bench
from helpers.typed_rig import FLOAT8, decode
from kernelrank.backends.compiled.build import _checks, _with_references, build
from kernelrank.backends.compiled.built import TYPED_CHECK, load_built
from kernelrank.backends.compiled.builtin import builtin_names, builtin_path
from kernelrank.backends.compiled.check_identity import check_cases
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.backends.compiled.targets import find_target
from kernelrank.core.errors import InputError
from kernelrank.core.records.dtypes import ELEMENT_BITS
from kernelrank.core.records.plan import Values
from kernelrank.core.records.revision import check_digest
from kernelrank.ops.parse import parse_problem
from kernelrank.serving import Dispatcher

EXAMPLES = Path(__file__).parents[2] / "examples" / "catalogs"
PROBLEM = {"op": "rmsnorm", "dtype": "fp32", "rows": 5, "columns": 64}


def edited(folder, *changes, name="rmsnorm"):
    """A copy of an example, with each (suffix, old, new) applied."""
    shutil.copytree(EXAMPLES, folder / "catalogs", dirs_exist_ok=True)
    for suffix, old, new in changes:
        path = folder / "catalogs" / (name + suffix)
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    return folder / "catalogs" / f"{name}.toml"


def built(path, arch="cpu"):
    return load_built(build(read_catalog_file(path), find_target(arch), path.parent / "built").built.folder)


def collected(kernelrank, catalog, shapes, device="cpu"):
    bench = Bench(kernelrank, device)
    bench.run("collect", "--catalog", catalog, "--shapes", shapes, "--device", device)
    return bench.rows()


def test_the_example_collects(kernelrank):
    rows = collected(kernelrank, EXAMPLES / "rmsnorm.toml", EXAMPLES / "rmsnorm.jsonl")
    assert [row["status"] for row in rows] == ["ok"] * 7


SCALE, ROW = "scales[row] = peak", "y[i] = to_fp8("


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (SCALE, "scales[row] = (LANES == 8 ? 1.001f : 1) * peak", "reference: 5 of 5 elements of scales"),
        (SCALE, f"if (LANES != 8 || row) {SCALE}", "unwritten: 1 of 5 elements of scales"),
        (SCALE, f"if (LANES != 8 || isnan(scales[row])) {SCALE}", "had used its result differs"),
        (SCALE, f"if (LANES == 8) scales[rows] = 0; {SCALE}", "outside its output scales"),
        ("(int)rintf(", "(int)(LANES == 8 ? floorf : rintf)(", "of 320 elements of y"),
        (ROW, f"if (LANES != 8 || y[i] == 255) {ROW}", "had used its result differs"),
    ],
)
def test_a_fault_in_either_output_is_found(kernelrank, tmp_path, old, new, reason):
    (tmp_path / "s.jsonl").write_text(json.dumps(PROBLEM))
    rows = collected(kernelrank, edited(tmp_path, (".c", old, new)), tmp_path / "s.jsonl")
    assert {row["instance"]: row["status"] for row in rows} == {"l1": "ok", "l8": "wrong", "l32": "ok"}
    assert reason in next(row["reason"] for row in rows if row["reason"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("*fp32 expected_y", "*fp32 expected", "unknown buffer 'expected'"),
        ("*fp32 expected_y", "*fp8 expected_y", "expected values of y as fp8: write them unrounded"),
        ("[0.5, 1.5]", "[0.5]", "least and its greatest"),
        ("range = [0.5, 1.5]", "tolerance = {}", "tolerance is for an output"),
        ("relative = 1e-4", "relative = 2", "from 0 to below 1"),
        ("x.shape", "expected_y.shape = []\nx.shape", "rename that tensor"),
    ],
)
def test_mistakes_in_the_file_are_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_catalog_file(edited(tmp_path, (".toml", old, new)))


def test_likely_mistakes_in_types_are_warned_of(tmp_path, caplog):
    built(edited(tmp_path, (".toml", "'fp8'", "'int64'")))
    assert "y is int64, which cannot be checked against fp32 values" in caplog.text
    assert "y is int64, and a kernel takes it as *fp8" in caplog.text


def test_ranges_types_and_each_tolerance_are_part_of_the_check(tmp_path):
    changes = [("", ""), ("1.5]", "2]"), ("1e-4", "1e-5"), ("fp8", "bf8")]
    catalogs = [built(edited(tmp_path, (".toml", *change))) for change in changes]
    assert len({check_digest(check_cases(catalog)) for catalog in catalogs}) == len(changes)


def test_a_built_catalog_of_version_2_keeps_its_tensors_and_its_check():
    stored = load_built(Path(__file__).parents[1] / "pipeline" / "stored" / "v2" / "built")
    assert [Values({})[end] for end in stored.tensors["weight"].range] == [0.5, 1.5]
    assert stored.tensors["scales"].tolerance == {"relative": 1e-4, "absolute": 0}
    assert check_digest(check_cases(stored)) == "443cc55422de014a", "every stored row would go stale"


def test_an_output_without_elements_is_no_fault(kernelrank, tmp_path):
    spare = (".toml", "x.shape", 'spare = { shape = ["rows - 5"], output = true }\nx.shape')
    (tmp_path / "s.jsonl").write_text(json.dumps(PROBLEM))
    rows = collected(kernelrank, edited(tmp_path, spare), tmp_path / "s.jsonl")
    assert [row["status"] for row in rows] == ["ok"] * 3


@pytest.mark.parametrize(("arch", "names"), [("cpu", builtin_names()), ("gfx950", ["gemm"])])
def test_catalogs_of_the_common_types_compile_no_further_kernels(tmp_path, arch, names):
    target = find_target(arch)
    raw = edited(tmp_path, (".toml", '"*fp32 x", "*fp32 y"', '"*int32 x", "*fp32 y"'), name="softmax")
    others = [raw, EXAMPLES / "c.toml"] if arch == "cpu" else []
    for path in [*(builtin_path(name, target) for name in names), *others]:
        file = _with_references(read_catalog_file(path).for_arch(target.arch), target)
        assert "typed_compare" not in _checks(file, False, target).plans
    assert TYPED_CHECK in built(edited(tmp_path)).helpers


COPY = """
format = "kernelrank-catalog"
version = 1
op = "copy"
operation.fields = {{ dtype = "type", rows = "size", columns = "size" }}
tensors = {{ x.shape = ["rows", "columns"], y = {{ shape = ["rows", "columns"], output = true }} }}
references = [{{ label = "reference", steps = ["reference"] }}]

[kernels.copy]
{source}
args = ["*element x", "*element y", "i32 ceil_div(rows * columns * element_bytes, 1)"]

[kernels.reference]
{source}
args = ["*int8 x", "*fp32 expected", "i32 0"]

[[families]]
label = "{{element}}"
knobs.element = {types}
rules = [{{ require = "dtype == element", reason = "another type" }}]
steps = ["copy"]
"""
TRITON_COPY = """
import triton
import triton.language as tl

@triton.jit
def copy(x, y, count):
    tl.store(y, tl.load(x).to(y.dtype.element_ty), count > 0)
"""


def copy_catalog(folder, gpu=False, types=ELEMENT_BITS):
    (folder / "copy.c").write_text("void copy(void *x, void *y, int n) { __builtin_memcpy(y, x, n); }")
    (folder / "copy.py").write_text(TRITON_COPY)
    source = 'triton = "copy.py:copy"\ngrid = [1]\noptions.buffer_loads = 1' if gpu else 'c = "copy.c:copy"'
    (folder / "copy.toml").write_text(COPY.format(source=source, types=json.dumps(list(types))))
    return folder / "copy.toml"


@pytest.mark.parametrize(
    ("arch", "lacking"), [("gfx950", []), ("gfx942", []), ("sm_90", ["fp8_fnuz", "bf8_fnuz"])]
)
def test_triton_takes_each_type_or_says_that_the_architecture_lacks_it(tmp_path, arch, lacking):
    pytest.importorskip("triton", reason="needs the build extra")
    catalog = built(copy_catalog(tmp_path, True, [*FLOAT8, "fp4", "int4", "int64"]), arch)
    assert TYPED_CHECK in catalog.helpers and sorted(catalog.dropped) == sorted(lacking)
    assert all(f"Triton has no {dtype} on {arch}" in catalog.dropped[dtype] for dtype in lacking)


@pytest.mark.parametrize("dtype", ELEMENT_BITS)
def test_buffer_loads_stop_at_2_gib_in_each_type(tmp_path, dtype):
    instance = read_catalog_file(copy_catalog(tmp_path, True)).catalog[dtype]
    most = (2**31 - 2) * 8 // ELEMENT_BITS[dtype]
    fits, over = (
        parse_problem({"op": "copy", "dtype": dtype, "rows": 1, "columns": n}) for n in (most, most + 1)
    )
    assert instance.refusal(fits) is None and "2 GiB" in instance.refusal(over)


def as_dlpack(tensor):
    return SimpleNamespace(__dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__)


@pytest.fixture(scope="module")
def copier(tmp_path_factory):
    with Dispatcher(copy_catalog(tmp_path_factory.mktemp("copy")), device="cpu") as dispatcher:
        yield lambda dtype, x, y, columns=6: dispatcher.launch(
            {"op": "copy", "dtype": dtype, "rows": 3, "columns": columns}, x=x, y=y
        )


@pytest.mark.parametrize("form", [lambda t: t, as_dlpack], ids=["torch", "dlpack"])
def test_each_8_bit_and_packed_type_is_told_from_the_others(copier, form):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    names = FLOAT8 | {"int8": "int8", "fp4": "float4_e2m1fn_x2", "int4": "uint8"}
    for dtype in names:
        for given, name in names.items():
            x = torch.arange(3 * 6 * ELEMENT_BITS[dtype] // 8, dtype=torch.uint8).reshape(3, -1)
            y = torch.zeros_like(x)
            tensors = [form(t.view(getattr(torch, name))) for t in (x, y)]
            if given == dtype or (dtype, name) == ("fp4", "uint8"):
                copier(dtype, *tensors)
                assert torch.equal(x, y)
            else:
                with pytest.raises(InputError, match=f"x has type .* needs {dtype}"):
                    copier(dtype, *tensors)


def test_numpy_holds_the_types_that_it_lacks_as_unsigned_integers(copier):
    for dtype, storage, shape, columns in [
        ("fp8_fnuz", np.uint8, (3, 6), 6),
        ("bf16", np.uint16, (3, 6), 6),
        ("int64", np.int64, (3, 6), 6),
        ("int4", np.uint8, (3, 3), 6),
        ("fp4", np.uint8, (8,), 5),
    ]:
        x, y = np.ones(shape, storage), np.zeros(shape, storage)
        copier(dtype, x, y, columns)
        assert y.all()
    with pytest.raises(InputError, match="x has shape"):
        copier("fp4", np.ones((3, 6), np.uint8), np.ones((3, 6), np.uint8))
    with pytest.raises(InputError, match="x has type uint8"):
        copier("int8", np.ones((3, 6), np.uint8), np.ones((3, 6), np.uint8))


def test_a_shortlist_is_timed_without_the_callers_outputs_and_a_skipped_one_loses(tmp_path):
    x, weight = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32), np.ones(64, np.float32)
    y, scales = np.zeros((5, 64), np.uint8), np.zeros(5, np.float32)
    catalog = edited(tmp_path, (".c", SCALE, f"if (LANES != 1) {SCALE}"))
    with Dispatcher(catalog, device="cpu", tune=True, cache=tmp_path / "winners") as dispatcher:
        run, dispatcher._run = dispatcher._run, lambda *args: None
        record = dispatcher.launch(PROBLEM, x=x, weight=weight, y=y, scales=scales)
        assert record.timed and record.skipped == (("l1", "it left its output scales unwritten"),)
        assert not y.any() and not scales.any()
        dispatcher._run = run
        dispatcher.launch(PROBLEM, x=x, weight=weight, y=y, scales=scales)
        with pytest.raises(InputError, match="y overlaps scales"):
            dispatcher.launch(PROBLEM, x=x, weight=weight, y=y, scales=y.ravel().view(np.float32)[:5])
    got = decode("fp8", y.tobytes(), y.size).reshape(y.shape) * scales[:, None]
    assert got == pytest.approx(x / np.sqrt((x * x).mean(1, keepdims=True)), rel=2**-4, abs=1e-4)


QUANTISE = """
format = "kernelrank-catalog"
version = 1
op = "quantise"
variables = ["dtype", "n"]
references = [{ label = "reference", steps = ["reference"] }]

[tensors]
x = { shape = ["n"], dtype = "'fp32'" }
index = { shape = ["n"], dtype = "'int64'", range = [0, "n - 1"] }
y = { shape = ["n"], output = true }
tags = { shape = ["n"], dtype = "'int64'", output = true }

[kernels.quantise]
triton = "quantise.py:quantise"
args = ["*fp32 x", "*int64 index", "*element y", "*int64 tags", "i32 n", "f32 gain", "i32 shift"]
grid = ["ceil_div(n, 1024)"]

[kernels.reference]
triton = "quantise.py:quantise"
args = ["*fp32 x", "*int64 index", "*fp32 expected_y", "*int64 expected_tags", "i32 n", "f32 200", "i32 0"]
grid = ["ceil_div(n, 1024)"]

[[families]]
label = "{element}_{gain}_{shift}"
knobs = { element = ["fp8", "bf8"], "gain, shift" = [[200, 0], [210, 0], [200, 1]] }
rules = [{ require = "dtype == element", reason = "another type" }]
priority = "-gain - shift"
steps = ["quantise"]
"""
TRITON_QUANTISE = """
import triton
import triton.language as tl

@triton.jit
def quantise(x, index, y, tags, n, gain, shift):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    source = tl.load(index + at, at < n, 0)
    tl.store(y + at, (tl.load(x + source) * gain).to(y.dtype.element_ty), at < n)
    tl.store(tags + at, (source << 40) + shift, at < n)
"""


@pytest.mark.gpu
def test_triton_kernels_with_float8_outputs_collect_and_match_pytorch(kernelrank, gpu, tmp_path):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    (tmp_path / "quantise.toml").write_text(QUANTISE)
    (tmp_path / "quantise.py").write_text(TRITON_QUANTISE)
    problems = [
        {"op": "quantise", "dtype": dtype, "n": n} for dtype in ("fp8", "bf8") for n in (999, 2**22 + 1)
    ]
    (tmp_path / "s.jsonl").write_text("\n".join(map(json.dumps, problems)))
    rows = collected(kernelrank, tmp_path / "quantise.toml", tmp_path / "s.jsonl", f"{gpu.kind}:0")
    assert sorted((row["instance"][4:], (row["reason"] or "ok").split()[-1]) for row in rows) == sorted(
        [("200_0", "ok"), ("210_0", "y"), ("200_1", "tags")] * 4
    )
    x, index = torch.randn(999, device="cuda"), torch.randperm(999, device="cuda")
    with Dispatcher(tmp_path / "quantise.toml") as dispatcher:
        for problem, form in zip(problems[::2], (lambda t: t, as_dlpack), strict=True):
            kind = getattr(torch, FLOAT8[problem["dtype"]])
            y, tags = torch.zeros(999, device="cuda").to(kind), torch.zeros_like(index)
            dispatcher.launch(problem, x=x, index=index, y=form(y), tags=tags)
            wanted = (200 * x[index]).clamp(-torch.finfo(kind).max, torch.finfo(kind).max).to(kind)
            assert torch.equal(y.float(), wanted.float()) and torch.equal(tags, index << 40)


CUDA_QUANTISE = """
#include <cuda_fp8.h>
extern "C" __global__ void quantise(float *x, long *index, OUTPUT *y, long *tags, int n, float gain, int shift) {
    int at = blockIdx.x * 1024 + threadIdx.x;
    if (at < n) y[at] = OUTPUT(x[index[at]] * gain), tags[at] = (index[at] << 40) + shift;
}
"""


@pytest.mark.gpu
def test_cuda_kernels_with_float8_outputs_collect(kernelrank, gpu, tmp_path):
    if gpu.kind != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    source = 'cuda = "quantise.cu:quantise"\noptions.block = 1024\nconstants.OUTPUT = "\'__nv_fp8_e4m3\'"'
    (tmp_path / "quantise.toml").write_text(QUANTISE.replace('triton = "quantise.py:quantise"', source, 1))
    (tmp_path / "quantise.py").write_text(TRITON_QUANTISE)
    (tmp_path / "quantise.cu").write_text(CUDA_QUANTISE)
    (tmp_path / "s.jsonl").write_text(json.dumps({"op": "quantise", "dtype": "fp8", "n": 99_999}))
    rows = collected(kernelrank, tmp_path / "quantise.toml", tmp_path / "s.jsonl", "cuda:0")
    assert {row["instance"]: row["status"] for row in rows} == {
        "fp8_200_0": "ok",
        "fp8_210_0": "wrong",
        "fp8_200_1": "wrong",
    }
