"""Reads a tensor's description out of a DLPack capsule. The structures are those of dlpack.h, version 1."""

import ctypes
from typing import Any

_READ_ONLY, _COPIED = 1, 2
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_EIGHT_BIT_FLOATS = {10: "fp8", 12: "bf8"}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def type_name(self) -> str:
        name = _EIGHT_BIT_FLOATS.get(self.code) or f"{_TYPE_NAMES.get(self.code, 'unknown')}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(source: Any, stream: int | None) -> tuple[Tensor, bool, object]:
    """The description, whether it may be written, and the capsule, which owns the description's memory.

    The capsule is never marked as consumed, so dropping it releases the export.
    """
    try:
        capsule = source.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:  # a producer from before version 1
        capsule = source.__dlpack__(stream=stream)
    name = _name(capsule)
    if name == b"dltensor":
        return Tensor.from_address(_pointer(capsule, name)), True, capsule
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.version[0] != 1 or managed.flags & _COPIED:
        raise BufferError("it gave a copy, or a DLPack version other than 1")
    return managed.tensor, not managed.flags & _READ_ONLY, capsule
