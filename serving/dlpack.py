"""Reads a tensor's description out of a DLPack capsule. The layouts are those of dlpack.h, version 1."""

import ctypes
import struct
import sys
from functools import cache
from typing import Any

CUDA, ROCM, MANAGED = 2, 10, 13
HOSTS = (1, 3, 11)  # plain memory, and memory pinned by CUDA or by ROCm

# The whole address space as one buffer. struct reads from it several times faster than ctypes.Structure does.
MEMORY = (ctypes.c_char * sys.maxsize).from_address(0)

_READ_ONLY, _COPIED = 1, 2
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_NARROW_FLOATS = {10: "fp8", 11: "fp8_fnuz", 12: "bf8", 13: "bf8_fnuz", 17: "fp4"}

_VERSIONED = struct.Struct("=I20xQ")  # major version, flags; the tensor follows
_TENSOR = struct.Struct("=Q8xi4sQQQ")  # data, ndim, type, shape, strides, byte offset

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def _extents(rank: int) -> struct.Struct:
    return struct.Struct(f"={rank}q")


@cache
def _type_name(packed: bytes) -> str:
    code, bits, lanes = struct.unpack("=BBH", packed)
    name = _NARROW_FLOATS.get(code) or f"{_TYPE_NAMES.get(code, 'unknown')}{bits}"
    return name if lanes == 1 else f"{name}x{lanes}"


def describe(
    source: Any, stream: int | None
) -> tuple[int, str, tuple[int, ...], tuple[int, ...] | None, bool]:
    """The address, type, shape and strides of `source`, and whether it may be written.

    The capsule is never marked as consumed, so dropping it releases the export.
    """
    try:
        capsule = source.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:  # a producer from before version 1
        capsule = source.__dlpack__(stream=stream)
    try:
        start = _pointer(capsule, b"dltensor_versioned")
    except ValueError:
        start, flags = _pointer(capsule, b"dltensor"), 0
    else:
        major, flags = _VERSIONED.unpack_from(MEMORY, start)
        start += _VERSIONED.size
        if major != 1 or flags & _COPIED:
            raise BufferError("it gave a copy, or a DLPack version other than 1")
    data, rank, kind, shape, strides, offset = _TENSOR.unpack_from(MEMORY, start)
    read = _extents(rank).unpack_from
    steps = read(MEMORY, strides) if strides else None
    return data + offset, _type_name(kind), read(MEMORY, shape), steps, not flags & _READ_ONLY
