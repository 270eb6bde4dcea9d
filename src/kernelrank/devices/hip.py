"""AMD GPUs, through hip-python."""

import os
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from kernelrank.core.errors import KernelrankError, require
from kernelrank.core.records.device import DeviceInfo
from kernelrank.devices.base import Card, Unavailable
from kernelrank.devices.gpu import Calls, GpuDevice, check

MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")

# HIP reports one chiplet's L2. MI300 and MI350 parts have eight, and 256 MiB of Infinity Cache behind them.
_CHIPLETS = 8
_INFINITY_CACHE_BYTES = 256 * 2**20


def _runtime() -> tuple[ModuleType, int]:
    """The binding, and the number of cards that it sees."""
    no_amd_gpu = not Path("/dev/kfd").exists()
    try:
        hip = require("hip", "hip").hip
    except KernelrankError as error:
        raise Unavailable(str(error), expected=no_amd_gpu) from error
    try:
        failure, count = hip.hipGetDeviceCount()
    except RuntimeError as error:
        message = "no ROCm: libamdhip64.so was not found. Install ROCm or set ROCM_PATH, or use --device cpu"
        raise Unavailable(message, expected=no_amd_gpu) from error
    if failure or not count:
        masks = " and ".join(f"{name}={os.environ[name]!r}" for name in MASKS if name in os.environ)
        fix = f"{masks} leaves no card" if masks else "check rocm-smi, and that you may open /dev/kfd"
        raise Unavailable(f"ROCm finds no GPU: {fix}. Or use --device cpu", expected=no_amd_gpu and not masks)
    return hip, count


def _partition(bus_address: str) -> str:
    """The compute and memory partition modes, such as `SPX/NPS1`."""
    modes = []
    for kind in ("compute", "memory"):
        with suppress(OSError):
            modes.append(
                Path(f"/sys/bus/pci/devices/{bus_address}/current_{kind}_partition").read_text().strip()
            )
    return "/".join(modes)


def _text(value: str | bytes) -> str:
    return (value.decode() if isinstance(value, bytes) else value).partition("\0")[0]


def _card(hip: ModuleType, ordinal: int) -> Card:
    doing = "describing the card"
    properties = check(hip.hipGetDeviceProperties(ordinal), doing)
    address = _text(bytes(check(hip.hipDeviceGetPCIBusId(32, ordinal), doing))).lower()
    arch = _text(properties.gcnArchName).partition(":")[0]
    info = DeviceInfo(
        name=_text(properties.name) or arch,
        arch=arch,
        cu_count=properties.multiProcessorCount,
        partition=_partition(address.rpartition(".")[0] + ".0"),  # partitions are functions of one device
        warp_size=properties.warpSize,
        lds_size=properties.sharedMemPerBlock,
        total_global_mem=properties.totalGlobalMem,
        memory_bus_width=properties.memoryBusWidth,
        memory_clock_rate=properties.memoryClockRate,
    )
    version = check(hip.hipRuntimeGetVersion(), doing)
    runtime = f"HIP {version // 10**7}.{version // 10**5 % 100}.{version % 10**5}"
    return Card(
        "hip", ordinal, address, info, runtime, _CHIPLETS * properties.l2CacheSize + _INFINITY_CACHE_BYTES
    )


def cards() -> list[Card]:
    hip, count = _runtime()
    return [_card(hip, ordinal) for ordinal in range(count)]


def current_ordinal() -> int:
    return int(check(_runtime()[0].hipGetDevice(), "asking for the current card"))


def open_card(card: Card) -> GpuDevice:
    hip, _ = _runtime()
    calls = Calls(
        context=card.ordinal,
        get_context=hip.hipGetDevice,
        set_context=hip.hipSetDevice,
        load_module=hip.hipModuleLoadData,
        get_function=hip.hipModuleGetFunction,
        allow_shared=lambda function, size: (0,),  # HIP grants the whole LDS unasked
        unload_module=hip.hipModuleUnload,
        launch=hip.hipModuleLaunchKernel,
        no_extra=None,
        allocate=hip.hipMalloc,
        free=hip.hipFree,
        allocate_host=lambda size: hip.hipHostMalloc(
            size, hip.hipHostMallocMapped | hip.hipHostMallocCoherent
        ),
        map_host=hip.hipHostGetDevicePointer,
        fill=hip.hipMemsetD8Async,
        write=hip.hipMemcpyHtoD,
        read=hip.hipMemcpyDtoH,
        create_stream=lambda: hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking),
        synchronize=hip.hipStreamSynchronize,
        create_event=hip.hipEventCreate,
        record=hip.hipEventRecord,
        elapsed_ms=hip.hipEventElapsedTime,
    )
    return GpuDevice(card, calls)
