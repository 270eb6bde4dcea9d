"""What a code object says of itself: its architecture, and a kernel's arguments, registers and spills."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kernelrank.backends.compiled.compilers.object_cache import recall, remember
from kernelrank.core.errors import InputError, require
from kernelrank.core.files import digest

_READER = digest(Path(__file__).read_bytes())
_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
_AMD_MACHINE, _CUDA_MACHINE = 224, 190
_AMD_ARCHES = {0x30: "gfx908", 0x3F: "gfx90a", 0x4C: "gfx942", 0x4F: "gfx950"}
_AMD_METADATA_NOTE = 32

# Records of a cubin's .nv.info sections, as `cuobjdump -elf` names them.
_EIATTR_MAX_THREADS = 0x05
_EIATTR_FRAME_SIZE = 0x11
_EIATTR_KPARAM_INFO = 0x17
_EIATTR_REGCOUNT = 0x2F
_EIFMT_SIZED = 4


class Facts(NamedTuple):
    """`arguments` has the offset and size of each one that the caller passes.

    `pointers` marks those that are, where the format says. `spill_bytes` is per thread, `shared_bytes` is the
    static LDS, and `most_threads` is 0 where no limit is stated.
    """

    arguments: list[tuple[int, int]]
    pointers: list[bool] | None
    registers: int
    spill_bytes: int
    shared_bytes: int
    most_threads: int


def _arch(image: bytes) -> str:
    if len(image) < 64 or not image.startswith(b"\x7fELF"):
        return ""
    (machine,), (flags,) = struct.unpack_from("<H", image, 18), struct.unpack_from("<I", image, 48)
    if machine == _CUDA_MACHINE:  # version 8 of the cubin ABI moved the number up a byte
        return f"sm_{flags >> 8 * (image[8] >= 8) & 0xFF}"
    return _AMD_ARCHES.get(flags & 0xFF, "another AMD GPU") if machine == _AMD_MACHINE else ""


def _bundled(image: bytes) -> Iterator[bytes]:
    (count,), at = struct.unpack_from("<Q", image, len(_BUNDLE)), len(_BUNDLE) + 8
    for _ in range(count):
        start, size, name_size = struct.unpack_from("<3Q", image, at)
        at += 24 + name_size
        yield image[start : start + size]


def for_arch(image: bytes, arch: str) -> bytes:
    """The code object for `arch`: `image` itself, or its part if it is a bundle from `hipcc --genco`."""
    try:
        parts = {_arch(part): part for part in (_bundled(image) if image.startswith(_BUNDLE) else [image])}
    except (struct.error, OverflowError):
        parts = {}
    if arch in parts:
        return parts[arch]
    if others := sorted(filter(None, parts)):
        raise InputError(f"it was compiled for {' and '.join(others)}, not {arch}")
    raise InputError("it is not an .hsaco, a .cubin or an uncompressed offload bundle")


def read_facts(image: bytes, symbol: str) -> Facts:
    """Parsing would take most of a warm build, so the answer is cached until this file changes."""
    ingredients = [_READER, digest(image), symbol]
    if record := recall(ingredients):
        return Facts(**record)._replace(arguments=[(offset, size) for offset, size in record["arguments"]])
    facts = _parse(image, symbol)
    remember(ingredients, **facts._asdict())
    return facts


def _parse(image: bytes, symbol: str) -> Facts:
    elffile, unpack = require("elftools.elf.elffile", "build"), require("msgpack", "build").unpackb
    try:
        elf = elffile.ELFFile(io.BytesIO(image))
        kernels = dict(_cubin(elf) if _arch(image).startswith("sm_") else _hsaco(elf, unpack))
    except Exception as error:  # the parsers raise many kinds, and all mean the same to the user
        raise InputError(f"the code object is damaged ({error!r}): compile it again") from error
    if symbol not in kernels:
        held = ", ".join(list(kernels)[:5]) or "none"
        raise InputError(f'the code object has no such kernel (it has {held}): is it declared extern "C"?')
    return kernels[symbol]


def _hsaco(elf: Any, unpack: Any) -> Iterator[tuple[str, Facts]]:
    notes = (note for section in elf.iter_sections("SHT_NOTE") for note in section.iter_notes())
    for metadata in (unpack(note["n_descdata"]) for note in notes if note["n_type"] == _AMD_METADATA_NOTE):
        for kernel in metadata["amdhsa.kernels"]:
            passed = [arg for arg in kernel.get(".args", []) if not arg[".value_kind"].startswith("hidden_")]
            facts = Facts(
                arguments=[(arg[".offset"], arg[".size"]) for arg in passed],
                pointers=[arg[".value_kind"] == "global_buffer" for arg in passed],
                registers=kernel[".vgpr_count"],  # the accumulation registers are in this count
                spill_bytes=kernel[".private_segment_fixed_size"],
                shared_bytes=kernel[".group_segment_fixed_size"],
                most_threads=kernel[".max_flat_workgroup_size"],
            )
            yield kernel[".name"], facts


def _cubin(elf: Any) -> Iterator[tuple[str, Facts]]:
    names = [entry.name for entry in elf.get_section_by_name(".symtab").iter_symbols()]
    totals = {
        (kind, names[index]): value
        for kind, data in _records(elf.get_section_by_name(".nv.info").data())
        if kind in (_EIATTR_REGCOUNT, _EIATTR_FRAME_SIZE)
        for index, value in [struct.unpack("<II", data)]
    }
    for name in dict.fromkeys(names):
        if (own := elf.get_section_by_name(f".nv.info.{name}")) is None:
            continue
        records, shared = list(_records(own.data())), elf.get_section_by_name(f".nv.shared.{name}")
        listed = sorted(
            struct.unpack("<4xHHI", data) for kind, data in records if kind == _EIATTR_KPARAM_INFO
        )
        limits = [struct.unpack("<3I", data) for kind, data in records if kind == _EIATTR_MAX_THREADS]
        facts = Facts(
            arguments=[(offset, flags >> 18) for _, offset, flags in listed],
            pointers=None,
            registers=totals.get((_EIATTR_REGCOUNT, name), 0),
            spill_bytes=totals.get((_EIATTR_FRAME_SIZE, name), 0),
            shared_bytes=shared["sh_size"] if shared is not None else 0,
            most_threads=max((x * y * z for x, y, z in limits), default=0),
        )
        yield name, facts


def _records(section: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(section):
        form, kind, size = struct.unpack_from("<BBH", section, at)
        size = size if form == _EIFMT_SIZED else 0
        yield kind, section[at + 4 : at + 4 + size]
        at += 4 + size
