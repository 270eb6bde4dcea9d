"""AMD GPUs, through hip-python."""

import ctypes
import mmap
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelrank.core.records.device import DeviceInfo, name_from_memory, name_from_pci_id, names_product
from kernelrank.devices import amdgpu
from kernelrank.devices.base import Card, DeviceError
from kernelrank.devices.gpu import Calls, GpuDevice, check
from kernelrank.devices.hip_runtime import is_series_7, start

# A default event writes back and invalidates the caches, inside the reading. hip-python 10 lacks the flag's name.
_DISABLE_SYSTEM_FENCE = 0x20000000
# It ends `Card.runtime`, so that timings and tuned winners taken with default events are in other revisions.
EVENTS = ", unfenced events"

# MI300 and MI350 parts have up to eight chiplets with 4 MiB of L2 each, and Infinity Cache behind them.
# An older ROCr reports one chiplet's L2, and a newer one the sum over the partition.
_L2_BYTES = 32 * 2**20
_INFINITY_CACHE_BYTES = 256 * 2**20


def _text(value: str | bytes) -> str:
    return (value.decode() if isinstance(value, bytes) else value).partition("\0")[0]


def _name(reported: DeviceInfo, address: str) -> str:
    """HIP takes its name from libdrm's list, and says `AMD Radeon Graphics` of any card that the list lacks."""
    if product := amdgpu.product(address):
        return product
    if names_product(reported.name):
        return reported.name
    if pci_id := amdgpu.pci_id(address):
        return name_from_pci_id(pci_id)
    return name_from_memory(reported)


def _card(hip: ModuleType, ordinal: int) -> Card:
    checked = partial(check, doing="describing the card", clear_error=hip.hipGetLastError)
    if is_series_7(hip):
        checked(hip.hipGetDeviceProperties(properties := hip.hipDeviceProp_t(), ordinal))
    else:
        properties = checked(hip.hipGetDeviceProperties(ordinal))
    address = _text(bytes(checked(hip.hipDeviceGetPCIBusId(32, ordinal)))).lower()
    info = DeviceInfo(
        name=_text(properties.name),
        arch=_text(properties.gcnArchName).partition(":")[0],
        cu_count=properties.multiProcessorCount,
        partition=amdgpu.partition(address),
        warp_size=properties.warpSize,
        lds_size=properties.sharedMemPerBlock,
        total_global_mem=properties.totalGlobalMem,
        memory_bus_width=properties.memoryBusWidth,
        memory_clock_rate=properties.memoryClockRate,
    )
    version, driver = checked(hip.hipRuntimeGetVersion()), amdgpu.version()
    runtime = f"HIP {version // 10**7}.{version // 10**5 % 100}.{version % 10**5}"
    runtime += (driver and f", driver {driver}") + EVENTS
    cache_bytes = max(properties.l2CacheSize, _L2_BYTES) + _INFINITY_CACHE_BYTES
    return Card("hip", ordinal, address, replace(info, name=_name(info, address)), runtime, cache_bytes)


def cards() -> list[Card]:
    hip, count = start()
    return [_card(hip, ordinal) for ordinal in range(count)]


def current_ordinal() -> int:
    hip, _ = start()
    return int(check(hip.hipGetDevice(), "asking for the current card", hip.hipGetLastError))


def _load_module(hip: ModuleType, path: Path) -> tuple[Any, ...]:
    """Some builds of HIP refuse an image that lies across two mappings, as one on the heap may.

    The mapping stays while the module does. Python's mmap would keep a file descriptor open for each.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    with path.open("rb") as file:
        size = ctypes.c_size_t(os.fstat(file.fileno()).st_size)
        image = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), ctypes.c_long(0))
    if image == -1:
        raise DeviceError(f"{os.strerror(ctypes.get_errno())} while mapping {path}")
    result: tuple[Any, ...] = hip.hipModuleLoadData(image)
    if result[0]:
        libc.munmap(ctypes.c_void_p(image), size)
    return result


def open_card(card: Card) -> GpuDevice:
    hip, _ = start()
    calls = Calls(
        context=card.ordinal,
        get_context=hip.hipGetDevice,
        set_context=hip.hipSetDevice,
        clear_error=hip.hipGetLastError,
        load_module=partial(_load_module, hip),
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
        create_event=lambda: hip.hipEventCreateWithFlags(_DISABLE_SYSTEM_FENCE),
        record=hip.hipEventRecord,
        elapsed_ms=hip.hipEventElapsedTime,
    )
    return GpuDevice(card, calls)
