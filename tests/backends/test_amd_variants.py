"""The built-in catalogs' variants for AMD GPUs, and the plain instances beside them."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from helpers.shapes import NUMPY, conv, covering, gemm
from kernelrank.backends.compiled.build import build
from kernelrank.backends.compiled.lookup import catalog_file, open_built, read_catalog
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.backends.compiled.targets import find_target
from kernelrank.core.expr.expressions import evaluate
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.features.generate import generate
from kernelrank.features.roles import recognise

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
MI355X = DeviceInfo("MI355X", "gfx950", 256)
each_op = pytest.mark.parametrize("op", NUMPY)

# From release 0.1, whose models and timings hold only while these do. The digests are Triton 3.6.0's.
RELEASED_REVISIONS = {
    "conv_fwd": "1e3fd2c3c7dbb13b",
    "conv_dgrad": "d29a69bfc890a2a1",
    "conv_wgrad": "a18a21f1b75af325",
    "gemm": "a2688ba7f7238d7a",
}
RELEASED_DIGESTS = [
    ("gemm", "gfx950", "splitk_bf16_t10_m64_n64_k32_w4_s2_v1x1_sk2", "39a1488da1c28858"),
    ("conv_dgrad", "gfx950", "packed_bf16_m256_n16_k16_w4_s3_d0", "f7fc74e5307d7836"),
    ("conv_fwd", "gfx942", "splitk_bf16_m64_n64_k32_w4_s3_v2x1_d1_sk16", "0781bd61a2b35d5e"),
    ("conv_wgrad", "sm_90", "packed_bf16_m16_n64_k32_w4_s2_v1_d1_sk64", "b03a41bb40f93c8a"),
]


def variants(catalog):
    return np.array([instance.knobs.get("buffer_loads") == 1 for instance in catalog.instances])


@each_op
@pytest.mark.exhaustive
def test_variants_only_add_to_the_released_instances_and_only_on_amd(op):
    nvidia, amd = read_catalog(op, "sm_90"), read_catalog(op, "gfx950")
    assert Revision(nvidia, Conditions(MI355X)).id == RELEASED_REVISIONS[op]
    assert amd.subset(np.array(amd.labels)[~variants(amd)].tolist()) == nvidia
    assert len(amd.labels) <= 1.5 * len(nvidia.labels)
    families = [label.partition("_")[0] for label in amd.labels]
    assert set(np.array(families)[variants(amd)]) == set(families)


@pytest.mark.parametrize(("op", "arch", "label", "digest"), RELEASED_DIGESTS)
def test_released_instances_keep_their_digests(tmp_path, op, arch, label, digest):
    pytest.importorskip("triton", reason="needs the build extra")
    others = dict.fromkeys(set(read_catalog(op, arch).labels) - {label}, "not in the sample")
    built = build(read_catalog_file(catalog_file(op, arch), others), find_target(arch), tmp_path).built
    assert built.catalog[label].digest == digest


@each_op
def test_a_variant_comes_first_under_2_gib_and_none_serves_from_there_on(op):
    catalog = read_catalog(op, "gfx950")
    if op == "gemm":
        under, over = (gemm("bf16", m=2**15, n=n, k=64, trans="TN") for n in (2**15 - 1, 2**15))
    else:
        under, over = (conv(op, "bf16", n=n, c=256, k=64, input=[64, 64], pad=[1, 1]) for n in (1023, 1024))
    order = catalog.declared_order
    small, large = catalog.serves([under, over])[:, order]
    assert variants(catalog)[order][small][0]
    assert large.any() and not variants(catalog)[order][large].any()


@each_op
def test_nearly_all_real_layers_have_a_variant(op):
    catalog, layers = read_catalog(op, "gfx950"), runpy.run_path(BENCHMARKS / "real_layers.py")["real_layers"]
    assert catalog.serves(layers(op, 100))[:, variants(catalog)].any(axis=1).mean() >= 0.98


def test_features_tell_the_variants_apart_and_are_never_null():
    catalog = read_catalog("gemm", "gfx950")
    problem = gemm("bf16", m=512, n=512, k=512, trans="TN")
    features = generate(catalog, covering(catalog, "bf16"), [MI355X], recognise(catalog))
    ends = ("s3_v8x8", "s2_v8x8_b1_i16_o1", "s2_v8x8_b1_i16_o2", "s2_v8x8_b1_i32_o2")
    rows = [
        {**problem.variables, **catalog[f"gemm_bf16_t10_m128_n128_k64_w4_{end}"].variables} for end in ends
    ]
    knobs = ("buffer_loads", "matrix_instr_nonkdim", "waves_per_eu")
    values = [[evaluate(features[f"kernel.{knob}"], row) for knob in knobs] for row in rows]
    assert values == [[-1, -1, -1], [1, 16, 1], [1, 16, 2], [1, 32, 2]]


@pytest.fixture(scope="module")
def disassembly():
    pytest.importorskip("triton", reason="needs the build extra")
    benchmark = runpy.run_path(BENCHMARKS / "buffer_loads.py")
    if benchmark["OBJDUMP"] is None:
        pytest.skip("needs llvm-objdump 20 or newer")
    return benchmark


@pytest.mark.parametrize("op", ["gemm", "conv_dgrad"])
def test_the_disassembly_has_buffer_loads_in_place_of_branches(disassembly, op):
    for label, (plain, variant) in disassembly["pairs"](op).items():
        assert plain.buffer_loads == variant.plain_loads == 0 < variant.buffer_loads, label
        assert variant.exec_branches <= 1 and plain.exec_branches >= 10, label
        shape = "16x16x32" if "_i16" in label else "32x32x16" if "_i32" in label else ""
        assert variant.mfma == (shape and f"v_mfma_f32_{shape}_bf16"), label


@pytest.mark.exhaustive
@each_op
def test_every_variant_fits_gfx950_and_has_only_buffer_loads(disassembly, op):
    built, catalog = open_built(op, "gfx950"), read_catalog(op, "gfx950")
    assert built.dropped == {}
    labels = np.array(catalog.labels)[variants(catalog)]
    for name in {step.kernel for label in labels for step in built.plans[label] if step.kernel}:
        counts = disassembly["count"](built.kernels[name])
        assert built.kernels[name].spill_bytes == counts.plain_loads == 0 < counts.buffer_loads, (
            built.kernels[name]
        )
