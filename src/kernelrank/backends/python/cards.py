"""The card that a Python kernel runs on, as PyTorch describes it. It needs neither hip-python nor cuda-bindings."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from kernelrank.backends.python.arrays import Array, is_tensor
from kernelrank.core.records.device import DeviceInfo, name_from_memory, name_from_pci_id, names_product
from kernelrank.devices import amdgpu, cpu
from kernelrank.devices.base import Card


def card_of(arrays: Iterable[Array]) -> Card:
    """The GPU of the first tensor that is on one, or else the CPU."""
    ordinal = next((array.device.index for array in arrays if is_tensor(array) and array.is_cuda), None)
    return _cpu_card() if ordinal is None else torch_card(ordinal)


@cache
def _cpu_card() -> Card:
    return cpu.cards()[0]


@cache
def torch_card(ordinal: int) -> Card:
    """Its `info` has the identity that `devices` gives the same card."""
    torch = sys.modules["torch"]
    stated = torch.cuda.get_device_properties(ordinal)
    info = DeviceInfo(
        name=stated.name,
        arch=f"sm_{stated.major}{stated.minor}",
        cu_count=stated.multi_processor_count,
        partition=stated.name[stated.name.index("MIG") :] if "MIG" in stated.name else "",
        warp_size=stated.warp_size,
        lds_size=getattr(stated, "shared_memory_per_block_optin", 0)
        or getattr(stated, "shared_memory_per_block", 0),
        total_global_mem=stated.total_memory,
        memory_bus_width=getattr(stated, "memory_bus_width", 0),
        memory_clock_rate=getattr(stated, "memory_clock_rate", 0),
    )
    if not torch.version.hip:
        return Card(
            "cuda", ordinal, f"GPU-{stated.uuid}", info, f"CUDA {torch.version.cuda}", stated.L2_cache_size
        )
    address = f"{stated.pci_domain_id:04x}:{stated.pci_bus_id:02x}:{stated.pci_device_id:02x}.0"
    name = amdgpu.product(address) or info.name
    if not names_product(name):
        name = name_from_pci_id(pci_id) if (pci_id := amdgpu.pci_id(address)) else name_from_memory(info)
    info = replace(
        info, name=name, arch=stated.gcnArchName.partition(":")[0], partition=amdgpu.partition(address)
    )
    return Card("hip", ordinal, address, info, f"HIP {torch.version.hip}", stated.L2_cache_size)
