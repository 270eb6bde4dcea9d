"""Readers that know one tool's file each: its layouts, its units, and what marks a wrong result.

A tool's module has a `NAME`, `recognises(file)`, and `read(file, reading)`, which gives the reading problems
or timings. `shapes` and `import` both use it. A file that no tool recognises is read as a plain table or list.
"""

from typing import Protocol

from kernelrank.formats.file import File
from kernelrank.formats.reading import Reading
from kernelrank.formats.tools import (
    aiter,
    autoheuristic,
    ck_profiler,
    cutlass,
    find_db,
    hipblaslt,
    inductor,
    kernel_tuner,
    rocke,
    tensile,
    torch_trace,
    tracelens,
    triton_cache,
    tunableop,
    vllm,
)


class Tool(Protocol):
    NAME: str

    def recognises(self, file: File) -> bool: ...

    def read(self, file: File, reading: Reading) -> None: ...


TOOLS: tuple[Tool, ...] = (
    vllm,
    torch_trace,
    triton_cache,
    kernel_tuner,
    autoheuristic,
    tunableop,
    find_db,
    rocke,  # whose log may hold ckProfiler's
    ck_profiler,
    cutlass,
    hipblaslt,
    inductor,
    tracelens,
    tensile,
    aiter,
)


def tool_of(file: File) -> Tool | None:
    return next((tool for tool in TOOLS if tool.recognises(file)), None)
