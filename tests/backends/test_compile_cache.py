"""What may and may not change a compiled kernel, and when the cache serves one."""

import json
import os
import shutil
from dataclasses import replace

import pytest

from kernelrank.backends.compiled.compilers import code_objects, triton_settings
from kernelrank.backends.compiled.compilers.compile_pool import compile_all
from kernelrank.backends.compiled.compilers.object_cache import (
    CompileError,
    RepeatableCompileError,
    cached,
    keep,
    object_path,
)
from kernelrank.backends.compiled.lookup import _builtin_key, catalog_file, open_built
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.backends.compiled.spec.catalog_kernels import Source
from kernelrank.backends.compiled.targets import find_target

KERNEL = """
import settings
import triton
import triton.language as tl
from settings import TYPE


@triton.jit
def scale(x, y, N: tl.constexpr):
    at = tl.arange(0, N)
    value = tl.load(x + at)
    tl.store(y + at, (value * settings.FACTOR + value * value).to(TYPE))
"""
SETTINGS = "import triton.language as tl\nFACTOR = tl.constexpr(3)\nTYPE = tl.float32\n"
SET_VARIABLE = 'import os\nos.environ["DISABLE_LLVM_OPT"] = "1"\n'


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELRANK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def triton_source(folder, kernel=KERNEL, settings=SETTINGS, name="kernel.py", size=64, **options):
    pytest.importorskip("triton", reason="needs the build extra")
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(kernel)
    (folder / "settings.py").write_text(settings)
    return Source("triton", str(folder / name), "scale", ("*fp32", "*fp32"), {"N": size}, options)


def files(arch, *sources):
    """The name of each one's code object, which is a hash of it, and how many had to be compiled."""
    compiled = compile_all(sources, find_target(arch), jobs=1)
    assert compiled.failures == {}
    return [compiled.kernels[source.key].file for source in sources], compiled.fresh


@pytest.mark.parametrize(
    ("arch", "variable", "option"),
    [
        ("gfx950", "DISABLE_LLVM_OPT", "disable_llvm_opt"),
        ("sm_90", "DISABLE_PTXAS_OPT", "disable_ptxas_opt"),
    ],
)
def test_options_change_a_kernel_and_the_shells_variables_do_not(
    tmp_path, monkeypatch, caplog, empty_cache, arch, variable, option
):
    plain, tuned = triton_source(tmp_path), triton_source(tmp_path, **{option: 1})
    (first, second), _ = files(arch, plain, tuned)
    assert first != second
    shutil.rmtree(empty_cache)
    for name, value in {variable: "1", "TRITON_DEFAULT_FP_FUSION": "0", "TRITON_INTERPRET": "1"}.items():
        monkeypatch.setenv(name, value)
    assert files(arch, tuned, plain) == ([second, first], 2)
    assert f"{variable} is ignored when kernels are built: set the option {option}" in caplog.text


def test_async_copy_comes_from_the_catalog_and_not_from_the_shell(monkeypatch):
    pytest.importorskip("triton", reason="needs the build extra")
    file = read_catalog_file(catalog_file("gemm", "gfx950"))
    plain = file.sources[file.plans["gemm_bf16_t10_m64_n64_k64_w4_s2_v8x8_b1_i16_o0"][0].kernel]
    on, off = (replace(plain, options={**plain.options, "async_copy": value}) for value in (True, False))
    monkeypatch.setenv("TRITON_HIP_USE_ASYNC_COPY", "1")
    (with_it, default, without), _ = files("gfx950", on, plain, off)
    assert with_it != default == without


def test_another_folder_and_options_without_effect_compile_nothing(tmp_path):
    (file,), fresh = files("gfx950", triton_source(tmp_path / "a"))
    assert fresh == 1
    assert files("gfx950", triton_source(tmp_path / "b", waves_per_eu=0, maxnreg=64)) == ([file], 0)


def test_globals_that_tritons_own_key_misses_count(tmp_path):
    edits = [SETTINGS, SETTINGS.replace("(3)", "(5)"), SETTINGS.replace("float32", "float16")]
    sources = [triton_source(tmp_path / str(i), settings=text) for i, text in enumerate(edits)]
    assert len(set(files("gfx950", *sources)[0])) == 3


def test_a_variable_that_a_source_file_sets_reaches_only_its_own_kernels(tmp_path):
    setter = triton_source(tmp_path, SET_VARIABLE + KERNEL, name="a.py")
    plain, tuned = (
        triton_source(tmp_path, name="b.py"),
        triton_source(tmp_path, name="b.py", disable_llvm_opt=1),
    )
    (own, later, wanted), _ = files("gfx950", setter, plain, tuned)
    assert own == wanted != later


def test_a_kernel_that_triton_refuses_is_cached_as_a_failure(tmp_path, empty_cache):
    source = triton_source(tmp_path, size=48)
    (message,) = compile_all([source], find_target("gfx950")).failures.values()
    (record,) = (empty_cache / "kernels").iterdir()
    assert "power of 2" in message and message.endswith(json.loads(record.read_text())[0]["error"])


@pytest.mark.parametrize(("kind", "attempts"), [(RepeatableCompileError, 1), (CompileError, 2)])
def test_only_a_failure_that_would_repeat_is_kept(kind, attempts):
    calls = []

    def fail():
        calls.append(1)
        raise kind("no good")

    for _ in range(2):
        with pytest.raises(CompileError, match="no good"):
            cached("key", fail)
    assert len(calls) == attempts


def test_a_damaged_entry_is_compiled_again(empty_cache):
    def compile_it():
        return keep(b"image", ".so", shared=128)

    binary, _ = cached("key", compile_it)
    (record,) = (empty_cache / "kernels").iterdir()
    for path, damaged in [
        (object_path(binary.file), b"imago"),
        (record, record.read_bytes().replace(b"128", b"120")),
        (record, b"[]"),
        (record, b""),
    ]:
        assert cached("key", compile_it) == (binary, False)
        path.write_bytes(damaged)
        assert cached("key", compile_it) == (binary, True)


def test_a_new_reader_of_code_objects_reads_them_again_without_a_compile(tmp_path, monkeypatch):
    (file,), _ = files("gfx950", triton_source(tmp_path))
    image, symbol = object_path(file).read_bytes(), "scale__fp32__N_64"
    facts = code_objects._parse(image, symbol)
    monkeypatch.setattr(code_objects, "_parse", lambda *_: facts._replace(registers=999))
    assert code_objects.read_facts(image, symbol) == facts
    monkeypatch.setattr(code_objects, "_READER", "edited")
    assert code_objects.read_facts(image, symbol).registers == 999


def test_flags_in_the_compilers_command_count(tmp_path, monkeypatch):
    (tmp_path / "add.c").write_text("void add(float *x) { for (int i = 1; i < 99; i++) x[0] += x[i] / 3; }")
    source = Source("c", str(tmp_path / "add.c"), "add", ("*fp32",), {}, {})
    monkeypatch.setenv("CC", "cc")
    plain, key = files("cpu", source)[0], _builtin_key(find_target("cpu"))
    monkeypatch.setenv("CC", "cc -freciprocal-math")
    assert files("cpu", source)[0] != plain
    assert _builtin_key(find_target("cpu")) != key


def test_another_ptxas_counts_and_a_tuning_variable_does_not(tmp_path, monkeypatch):
    pytest.importorskip("triton", reason="needs the build extra")
    target, ptxas = find_target("sm_90"), tmp_path / "ptxas"
    keys = {_builtin_key(target)}
    monkeypatch.setenv("TRITON_HIP_USE_ASYNC_COPY", "1")
    assert _builtin_key(target) in keys
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    for content in ("one", "two"):
        ptxas.write_text(content)
        keys.add(_builtin_key(target))
    assert len(keys) == 3


def test_every_variable_that_triton_compiles_with_is_hidden_from_it(monkeypatch):
    knobs = pytest.importorskip("triton.knobs", reason="needs the build extra")
    groups = (knobs.amd, knobs.nvidia, knobs.compilation, knobs.language, knobs.runtime, knobs.cache)
    names = {knob.key for group in groups for knob in group.knob_descriptors.values()}
    monkeypatch.setattr(os, "environ", dict.fromkeys(names, "1"))
    triton_settings.set_variables({})
    assert set(os.environ) == {"TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH"}


def test_a_damaged_built_in_catalog_is_built_again():
    built = open_built("gemm", "cpu")
    path = built.code_object(next(iter(built.kernels.values())))
    image = path.read_bytes()
    path.write_bytes(image[:100])
    assert open_built("gemm", "cpu").catalog == built.catalog
    assert path.read_bytes() == image
