"""What a code object says about one of its kernels: arguments, registers and spills."""

import io
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernelrank.core.errors import InputError, require

_AMDGPU_METADATA_NOTE = 32
_AMD_MACHINE = "EM_AMDGPU"

# Records of a cubin's .nv.info sections, as `cuobjdump -elf` names them.
_EIATTR_FRAME_SIZE = 0x11
_EIATTR_KPARAM_INFO = 0x17
_EIATTR_REGCOUNT = 0x2F
_EIFMT_SIZED = 4


class Facts(NamedTuple):
    """`arguments` has the offset and size of each one that the caller passes. `spill_bytes` is per thread."""

    arguments: list[tuple[int, int]]
    registers: int
    spill_bytes: int


def read_facts(image: bytes, symbol: str) -> Facts:
    elf = require("elftools.elf.elffile", "build").ELFFile(io.BytesIO(image))
    facts = _hsaco(elf, symbol) if elf["e_machine"] == _AMD_MACHINE else _cubin(elf, symbol)
    if facts is None:
        raise InputError(f"the code object has no kernel named {symbol}")
    return facts


def _hsaco(elf: Any, symbol: str) -> Facts | None:
    notes = (note for section in elf.iter_sections("SHT_NOTE") for note in section.iter_notes())
    metadata = next(note["n_descdata"] for note in notes if note["n_type"] == _AMDGPU_METADATA_NOTE)
    for kernel in require("msgpack", "build").unpackb(metadata)["amdhsa.kernels"]:
        if kernel[".name"] == symbol:
            passed = [arg for arg in kernel.get(".args", []) if not arg[".value_kind"].startswith("hidden_")]
            places = [(arg[".offset"], arg[".size"]) for arg in passed]
            # The vector count includes the accumulation registers.
            return Facts(places, kernel[".vgpr_count"], kernel[".private_segment_fixed_size"])
    return None


def _cubin(elf: Any, symbol: str) -> Facts | None:
    own = elf.get_section_by_name(f".nv.info.{symbol}")
    if own is None:
        return None
    arguments = sorted(
        struct.unpack("<4xHHI", data) for kind, data in _records(own.data()) if kind == _EIATTR_KPARAM_INFO
    )
    index = [entry.name for entry in elf.get_section_by_name(".symtab").iter_symbols()].index(symbol)
    totals = {
        kind: struct.unpack("<II", data)[1]
        for kind, data in _records(elf.get_section_by_name(".nv.info").data())
        if kind in (_EIATTR_REGCOUNT, _EIATTR_FRAME_SIZE) and struct.unpack("<II", data)[0] == index
    }
    places = [(offset, flags >> 18) for _, offset, flags in arguments]
    return Facts(places, totals[_EIATTR_REGCOUNT], totals.get(_EIATTR_FRAME_SIZE, 0))


def _records(section: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(section):
        form, kind, size = struct.unpack_from("<BBH", section, at)
        size = size if form == _EIFMT_SIZED else 0
        yield kind, section[at + 4 : at + 4 + size]
        at += 4 + size
