"""CUDA's current context, on a real GPU."""

import pytest

from kernelrank.devices.discovery import find_card, open_device


@pytest.mark.gpu
def test_a_device_leaves_the_callers_own_context_current(gpu):
    if gpu.kind != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    from cuda.bindings import driver as cu

    _, handle = cu.cuDeviceGet(gpu.ordinal)
    parameters = [None] if "ctxCreateParams" in cu.cuCtxCreate.__doc__ else []  # from CUDA 13 on
    failure, own = cu.cuCtxCreate(*parameters, 0, handle)
    assert not failure
    try:
        assert find_card() == gpu
        device = open_device(gpu)
        device.write(address := device.allocate(4), b"1234")
        assert device.read(address, 4) == b"1234"
        device.free(address)
        assert int(cu.cuCtxGetCurrent()[1]) == int(own)
    finally:
        cu.cuCtxDestroy(own)
