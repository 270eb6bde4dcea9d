"""Tensors of every type, several outputs among them. The test plays the kernels, and PyTorch encodes their results."""

import json
import subprocess
import sys
from os import environ
from pathlib import Path

import numpy as np
import pytest

from helpers.typed_rig import FLOAT8, NARROW, TypedRig, check_planted_faults, decode, encode, values_of
from kernelrank.core.errors import InputError
from kernelrank.core.records.dtypes import ELEMENT_BITS
from kernelrank.devices.discovery import find_card


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def rig(request, tmp_path_factory):
    card = find_card("cpu") if request.param == "cpu" else request.getfixturevalue("gpu")
    return TypedRig(card, tmp_path_factory.mktemp("typed"))


@pytest.mark.parametrize("dtype", ELEMENT_BITS)
def test_each_fault_is_found_in_each_output(rig, dtype):
    check_planted_faults(rig, dtype)


def test_each_fault_is_found_on_the_hip_stand_in(hip_env, tmp_path):
    command = [sys.executable, "-m", "helpers.typed_rig", "hip", tmp_path]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environ | hip_env)
    assert json.loads(printed) == list(ELEMENT_BITS)


@pytest.mark.exhaustive
def test_the_gpus_kernels_agree_with_the_cpus_bit_for_bit(tmp_path):
    pytest.importorskip("triton", reason="needs the build extra")
    command = [sys.executable, "-m", "helpers.typed_interpreter", tmp_path]
    printed = subprocess.check_output(
        command, cwd=Path(__file__).parents[1], env=environ | {"TRITON_INTERPRET": "1"}
    )
    assert printed.decode().split() == list(ELEMENT_BITS)


@pytest.mark.parametrize("dtype", NARROW)
def test_only_the_nearest_value_passes_and_large_ones_saturate(rig, dtype):
    grid = values_of(dtype)
    gaps = np.diff(grid)
    wanted = np.concatenate([grid, grid[:-1] + 0.3 * gaps, grid[:-1] + 0.7 * gaps, 3 * grid[[0, -1]]])
    rig.stage(dtype, wanted, tolerance=0)
    right = encode(dtype, wanted)
    assert rig.fault(right) == ""
    place = np.searchsorted(grid, decode(dtype, right, len(wanted)))
    neighbours = grid[np.where(place % 2, place - 1, np.where(place + 1 < len(grid), place + 1, place - 1))]
    assert rig.fault(encode(dtype, neighbours)).endswith(f": {len(wanted)} of {len(wanted)} elements of y")
    rig.stage(dtype, grid[:-1] + gaps / 2, tolerance=0)
    assert [rig.fault(encode(dtype, tie)) for tie in (grid[:-1], grid[1:])] == ["", ""]


@pytest.mark.parametrize("dtype", FLOAT8)
def test_no_nan_or_infinity_passes_for_the_largest_value_or_for_zero(rig, dtype):
    codes = np.arange(256, dtype=np.uint8)
    others = codes[~np.isfinite(decode(dtype, codes.tobytes(), 256))]
    for wanted in (0, 1e9, -1e9):
        rig.stage(dtype, np.full(len(others), wanted), tolerance=0.9)
        assert f"{len(others)} of {len(others)}" in rig.fault(others.tobytes())


@pytest.mark.parametrize(("dtype", "large"), [("int32", 2**31 - 2), ("int64", 2**62 + 2)])
def test_integers_compare_exactly_whatever_the_tolerance(rig, dtype, large):
    unset = np.frombuffer(b"\x80" * 8, dtype)[0]
    wanted = np.array([large, -large, unset], dtype)
    rig.stage(dtype, wanted, tolerance=0.5)
    assert rig.fault(wanted.tobytes()) == ""
    assert rig.fault((wanted + 1).tobytes()).endswith("3 of 3 elements of y")


@pytest.mark.parametrize("dtype", ["fp8", "fp64", "int32", "int64"])
def test_a_reference_that_misses_an_element_is_refused(rig, dtype):
    with pytest.raises(InputError, match="left elements of y unwritten"):
        rig.stage(dtype, np.ones(8), count=9)


@pytest.mark.parametrize("dtype", ELEMENT_BITS)
def test_inputs_are_finite_seeded_and_within_their_range(rig, dtype):
    def inputs(**ends):
        rig.stage(dtype, np.ones(4001), **ends)
        return rig.read("x"), rig.read("ranged")

    x, ranged = inputs(low=0.6, high=5.5)
    assert np.isfinite(x).all() and len(set(x)) >= 15 and np.array_equal(x, inputs()[0])
    if not dtype.startswith(("int", "fp4")):
        assert abs(x.mean()) < 0.1 and 0.9 < x.std() < 1.1
    assert 0.6 <= ranged.min() <= 1 and 4 <= ranged.max() <= 5.5
    rig.rig.change_inputs()
    assert not np.array_equal(x, rig.read("x"))
    assert set(inputs(low=-2, high=-2)[1]) == {-2}


@pytest.mark.parametrize(("dtype", "low", "high"), [("int8", 0, 128), ("fp4", 4.5, 5.5), ("fp32", 2, 1)])
def test_a_range_that_the_type_cannot_fill_is_refused(rig, dtype, low, high):
    with pytest.raises(InputError, match=f"range of ranged .* a value of {dtype}"):
        rig.stage(dtype, np.ones(4), low=low, high=high)
