"""FlatBuffer tables, read with the standard verifier's checks. The Python library's accessors make none."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelrank.core.errors import InputError

MAX_TABLES = 1_000_000


class Buffer:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self._tables = 0
        self._bytes_read = 0

    def root(self, identifier: bytes = b"") -> "Table":
        if not self.data[4:8].startswith(identifier):
            raise InputError(f"it does not start as a {identifier.decode()} FlatBuffer does")
        return self.table(self.follow(0))

    def scalar(self, at: int, code: str) -> Any:
        size = struct.calcsize(code)
        if at % size or not 0 <= at <= len(self.data) - size:
            raise InputError(f"a value at byte {at} is misaligned or outside the file")
        return struct.unpack_from("<" + code, self.data, at)[0]

    def follow(self, at: int) -> int:
        offset: int = self.scalar(at, "I")
        if not offset or at + offset >= len(self.data):
            raise InputError(f"the offset at byte {at} leads outside the file")
        return at + offset

    def table(self, at: int) -> "Table":
        self._tables += 1
        if self._tables > MAX_TABLES:
            raise InputError(f"it has more than {MAX_TABLES:,} tables")
        vtable = at - self.scalar(at, "i")
        size = self.scalar(vtable, "H")
        if size % 2 or vtable + size > len(self.data):
            raise InputError(f"the table at byte {at} has a broken layout")
        return Table(self, at, struct.unpack_from(f"<{size // 2}H", self.data, vtable)[2:])

    def vector(self, at: int, dtype: str) -> NDArray[Any]:
        count = self.scalar(at, "I")
        size = count * np.dtype(dtype).itemsize
        if at + 4 + size > len(self.data):
            raise InputError(f"the vector at byte {at} runs past the end of the file")
        # Tables may share a vector, and a small file could then unfold without limit.
        self._bytes_read += size
        if self._bytes_read > 16 * len(self.data):
            raise InputError("its tables share more data than the file could hold")
        return np.frombuffer(self.data, dtype, count, at + 4)

    def text(self, at: int) -> str:
        content = self.vector(at, "u1").tobytes()
        if self.scalar(at + 4 + len(content), "B"):
            raise InputError(f"the text at byte {at} has no end")
        return content.decode(errors="replace")


class Table:
    """Fields are named by slot, from 0."""

    def __init__(self, buffer: Buffer, at: int, offsets: tuple[int, ...]) -> None:
        self._buffer = buffer
        self._fields = {slot: at + offset for slot, offset in enumerate(offsets) if offset}

    def scalar(self, slot: int, code: str, default: Any = 0) -> Any:
        return self._buffer.scalar(self._fields[slot], code) if slot in self._fields else default

    def vector(self, slot: int, dtype: str) -> NDArray[Any] | None:
        return self._buffer.vector(self._target(slot), dtype) if slot in self._fields else None

    def text(self, slot: int) -> str:
        return self._buffer.text(self._target(slot)) if slot in self._fields else ""

    def table(self, slot: int) -> "Table | None":
        return self._buffer.table(self._target(slot)) if slot in self._fields else None

    def tables(self, slot: int) -> list["Table"]:
        return [self._buffer.table(at) for at in self._elements(slot)]

    def texts(self, slot: int) -> list[str]:
        return [self._buffer.text(at) for at in self._elements(slot)]

    def _target(self, slot: int) -> int:
        return self._buffer.follow(self._fields[slot])

    def _elements(self, slot: int) -> list[int]:
        offsets = self.vector(slot, "<u4")
        if offsets is None:
            return []
        return [self._buffer.follow(self._target(slot) + 4 + 4 * i) for i in range(len(offsets))]
