"""Users' own GPU kernels: HIP source, CUDA source and prebuilt code objects."""

import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from kernelrank.backends.compiled.compilers.code_objects import for_arch, read_facts
from kernelrank.backends.compiled.compilers.object_cache import Binary, cached, keep
from kernelrank.backends.compiled.compilers.tools import (
    defines,
    find_tool,
    run_tool,
    tool_identity,
    version_text,
)
from kernelrank.backends.compiled.spec.catalog_kernels import Source
from kernelrank.backends.compiled.targets import Target
from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import digest, read_bytes
from kernelrank.core.records.plan import POINTER, Kernel, layout
from kernelrank.core.toml_table import suggestion, within

_OPTIONS = ("block", "block_y", "block_z", "shared_bytes", "null_pointers")
_MOST_THREADS = 1024


def _compiler(language: str) -> tuple[str, ...]:
    if language == "cuda":
        return find_tool("NVCC", ["nvcc", "/usr/local/cuda/bin/nvcc"], "the CUDA toolkit")
    rocm = os.environ.get("ROCM_PATH") or "/opt/rocm"
    clangs = [f"clang-{release}" for release in range(25, 19, -1)]  # gfx950 came with LLVM 20
    return find_tool("HIPCC", ["hipcc", f"{rocm}/bin/hipcc", *clangs], "ROCm, or clang and lld 20 or newer")


def version(language: str) -> str:
    command = _compiler(language)
    lines = version_text(command).splitlines()
    return next((line for line in lines if re.search(r"\d+\.\d+", line)), command[0]).strip()


def _flags(language: str, target: Target) -> list[str]:
    if language == "cuda":
        arch = target.arch.removeprefix("sm_") + "a"  # the variant that has wgmma
        return ["-x", "cu", "-O3", f"-gencode=arch=compute_{arch},code=sm_{arch}"]
    # clang would otherwise hash the source's path into the binary.
    flags = ["-x", "hip", "-O3", f"--offload-arch={target.arch}", "--cuda-device-only", "-fuse-cuid=none"]
    without_rocm = Path(_compiler(language)[0]).name.startswith("clang")
    return [*flags, "--no-gpu-bundle-output", *(["-nogpulib", "-nogpuinc"] if without_rocm else [])]


def _compiled(source: Source, target: Target) -> tuple[Kernel, bool]:
    flags = _flags(source.language, target)
    command = [*_compiler(source.language), *flags, *defines(source), source.path]
    text = re.sub(r"(?m)^#( \d+ .*)?\n", "", run_tool(*command, "-E"))  # line markers hold paths

    def compile_it() -> Binary:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder) / "kernel"
            run_tool(*command, *(["-cubin"] if source.language == "cuda" else []), "-o", str(output))
            return keep(output.read_bytes(), target.suffix)

    ingredients = [tool_identity(_compiler(source.language)), flags, digest(text.encode())]
    binary, fresh = cached(ingredients, compile_it)
    return _inspected(binary.image, source, target), fresh


def _inspected(image: bytes, source: Source, target: Target) -> Kernel:
    """The kernel, once the code object agrees with what the catalog file says of it."""
    for name, value in source.options.items():
        if name not in _OPTIONS:
            raise InputError(f"unknown option {name}: {suggestion(name, _OPTIONS)}")
        least = int(name.startswith("block"))
        if type(value) is not int or value < least:
            raise InputError(f"option {name} comes to {brief(value)}: make it a whole number from {least}")
    if "block" not in source.options:
        raise InputError("options.block is missing: give the threads of a block")
    image = for_arch(image, target.arch)
    facts = read_facts(image, source.function)
    kernel = Kernel("", source.function, **{name: int(value) for name, value in source.options.items()})
    types = source.argument_types + [POINTER] * kernel.null_pointers
    if len(types) != len(facts.arguments):
        raise InputError(f"it takes {len(facts.arguments)} arguments and the catalog file lists {len(types)}")
    for i, (kind, ours, theirs) in enumerate(zip(types, layout(types), facts.arguments, strict=True)):
        if ours != theirs:
            raise InputError(
                f"argument {i + 1} is {theirs[1]} bytes at offset {theirs[0]} in the code object, "
                f"but the catalog file's {kind} is {ours[1]} bytes at offset {ours[0]}"
            )
        if facts.pointers is not None and facts.pointers[i] != (kind == POINTER):
            raise InputError(
                f"argument {i + 1} is a pointer in only one of the code object and the catalog file"
            )
    threads, most = kernel.block * kernel.block_y * kernel.block_z, facts.most_threads or _MOST_THREADS
    if threads > most:
        raise InputError(f"a block of {threads} threads is over the code object's limit of {most}")
    return replace(
        kernel,
        file=keep(image, target.suffix).file,
        static_shared_bytes=facts.shared_bytes,
        registers=facts.registers,
        spill_bytes=facts.spill_bytes,
    )


def compile_kernel(source: Source, target: Target) -> tuple[Kernel, bool]:
    path = source.path.replace("{arch}", target.arch).replace("{suffix}", target.suffix[1:])
    with within(f"{Path(path).name}:{source.function}"):
        if source.language != "object":
            return _compiled(source, target)
        return _inspected(read_bytes(Path(path)), source, target), False
