"""NVIDIA GPUs, through cuda-bindings."""

import ctypes
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from kernelrank.core.errors import KernelrankError, require
from kernelrank.core.records.device import DeviceInfo
from kernelrank.devices.base import Card, Unavailable
from kernelrank.devices.gpu import Calls, GpuDevice, check


def _driver() -> ModuleType:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        message = "no NVIDIA driver: libcuda.so.1 was not found. Install the driver, or use --device cpu"
        raise Unavailable(message, expected=True) from error
    try:
        cu = require("cuda.bindings.driver", "cuda")
    except KernelrankError as error:
        raise Unavailable(str(error)) from error
    if failure := cu.cuInit(0)[0]:
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        fix = "check nvidia-smi" if mask is None else f"CUDA_VISIBLE_DEVICES={mask!r} may leave no card"
        raise Unavailable(f"CUDA finds no GPU ({failure.name}): {fix}. Or use --device cpu")
    return cu


def _runtime(cu: ModuleType) -> str:
    version = check(cu.cuDriverGetVersion(), "asking for the driver's version")
    release = ""
    with suppress(OSError):
        if found := re.search(r"libcuda\.so\.(\d+\.[\d.]+)", Path("/proc/self/maps").read_text()):
            release = f", driver {found[1]}"
    return f"CUDA {version // 1000}.{version % 1000 // 10}{release}"


def _card(cu: ModuleType, ordinal: int) -> Card:
    doing = "describing the card"
    handle = check(cu.cuDeviceGet(ordinal), doing)

    def attribute(name: str) -> int:
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(which, handle), doing))

    name = check(cu.cuDeviceGetName(256, handle), doing).partition(b"\0")[0].decode()
    info = DeviceInfo(
        name=name,
        arch=f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
        cu_count=attribute("MULTIPROCESSOR_COUNT"),
        partition=name[name.index("MIG") :] if "MIG" in name else "",
        warp_size=attribute("WARP_SIZE"),
        lds_size=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        total_global_mem=int(check(cu.cuDeviceTotalMem(handle), doing)),
        memory_bus_width=attribute("GLOBAL_MEMORY_BUS_WIDTH"),
        memory_clock_rate=attribute("MEMORY_CLOCK_RATE"),
    )
    address = f"GPU-{uuid.UUID(bytes=bytes(check(cu.cuDeviceGetUuid(handle), doing).bytes))}"
    return Card("cuda", ordinal, address, info, _runtime(cu), attribute("L2_CACHE_SIZE"))


def cards() -> list[Card]:
    cu = _driver()
    return [_card(cu, i) for i in range(check(cu.cuDeviceGetCount(), "counting cards"))]


def current_ordinal() -> int:
    """A thread without a context is on card 0, as CUDA's runtime sees it."""
    cu, doing = _driver(), "asking for the current card"
    if not int(check(cu.cuCtxGetCurrent(), doing)):
        return 0
    handles = [int(check(cu.cuDeviceGet(i), doing)) for i in range(check(cu.cuDeviceGetCount(), doing))]
    return handles.index(int(check(cu.cuCtxGetDevice(), doing)))


def open_card(card: Card) -> GpuDevice:
    cu = _driver()
    # The primary context is the one that PyTorch uses, so its pointers and streams are valid here.
    handle = check(cu.cuDeviceGet(card.ordinal), "opening the card")
    context = check(cu.cuDevicePrimaryCtxRetain(handle), "opening the card")
    dynamic_shared = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    calls = Calls(
        context=int(context),
        get_context=cu.cuCtxGetCurrent,
        set_context=cu.cuCtxSetCurrent,
        clear_error=None,  # the driver keeps no last error
        load_module=lambda path: cu.cuModuleLoadData(path.read_bytes()),
        get_function=cu.cuModuleGetFunction,
        allow_shared=lambda function, size: cu.cuFuncSetAttribute(function, dynamic_shared, size),
        unload_module=cu.cuModuleUnload,
        launch=cu.cuLaunchKernel,
        no_extra=0,
        allocate=cu.cuMemAlloc,
        free=cu.cuMemFree,
        allocate_host=lambda size: cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_DEVICEMAP),
        map_host=cu.cuMemHostGetDevicePointer,
        fill=cu.cuMemsetD8Async,
        write=cu.cuMemcpyHtoD,
        read=cu.cuMemcpyDtoH,
        create_stream=lambda: cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value),
        synchronize=cu.cuStreamSynchronize,
        create_event=lambda: cu.cuEventCreate(0),
        record=cu.cuEventRecord,
        elapsed_ms=cu.cuEventElapsedTime,
    )
    return GpuDevice(card, calls)
