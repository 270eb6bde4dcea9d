"""How the collector fills one input, and how it poisons and compares one output, whatever the element type.

The common types have checking kernels of their own. The others share those of typed_checks.py.
"""

import math
import struct
import sys
from typing import NamedTuple

from kernelrank.backends.compiled.built import CHECK
from kernelrank.backends.compiled.check_identity import tolerance
from kernelrank.backends.compiled.launcher import Launch, Launcher
from kernelrank.backends.compiled.spec.tensor_types import check_expected_type
from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.dtypes import ELEMENT_BITS, canonical_dtype, size_in_bytes
from kernelrank.core.records.plan import Values

GUARD_BYTES = 32_768  # one block of the checksum kernel
POISON = 0xFF

# Where all ones is an ordinary value, such as an index of -1, a stray write of it would not show in such a guard.
_OTHER_GUARD = 0xA5
_FNUZ_NAN = 0x80
# In the element after each input, this byte makes another NaN. Without it, a kernel that overruns both an input
# and its output could copy one guard onto the other unseen.
_MARKS = {"fp64": 0xF9, "fp32": 0xC1, "fp16": 0xC1, "bf16": 0xC1, "fp8": 0x7F, "bf8": 0x7F}

_SEED_ARGUMENT = _UNSET_ARGUMENT = 2  # of the fill kernels, and of typed_energy
_DEFAULT_RANGES = {"fp4": (-6, 6), "int4": (-8, 7), "int8": (-128, 127), "int32": (0, 127), "int64": (0, 127)}
_LARGEST_END = 2**53  # of a range: expressions hold no greater whole number exactly


class Encoding(NamedTuple):
    """An integer has a `bias` of 0."""

    bits: int
    mantissa: int
    bias: int
    largest: float

    def at_least(self, value: float) -> float:
        """The least value of the type that is not below `value`."""
        exponent = max(math.frexp(value)[1] - 1, 1 - self.bias)
        step = math.ldexp(1, exponent - self.mantissa) if self.bias else 1
        return math.ceil(value / step) * step


_FLOATS = {
    "fp64": (52, 1023, sys.float_info.max),
    "fp32": (23, 127, (2 - 2**-23) * 2**127),
    "fp16": (10, 15, 65504),
    "bf16": (7, 127, (2 - 2**-7) * 2**127),
    "fp8": (3, 7, 448),
    "bf8": (2, 15, 57344),
    "fp8_fnuz": (3, 8, 240),
    "bf8_fnuz": (2, 16, 57344),
    "fp4": (1, 1, 6),
}


def _encoding(name: str, dtype: str) -> Encoding:
    if dtype not in ELEMENT_BITS:
        ours = canonical_dtype(dtype)
        fix = f"spell it {ours}" if ours else "give the shapes a dtype, or fix the tensor's"
        raise InputError(f"the type of {name} is {dtype}: {fix}")
    return Encoding(ELEMENT_BITS[dtype], *_FLOATS.get(dtype, (0, 0, 2 ** (ELEMENT_BITS[dtype] - 1) - 1)))


def checking_kernel(launcher: Launcher, name: str, **variables: float) -> Launch:
    return launcher.prepare(launcher.built.check(name), Values(variables))


def _narrowed(name: str, dtype: str, ends: list[object]) -> tuple[float, float]:
    """The least and the greatest value of the type within a stated range."""
    encoding, (low, high) = _encoding(name, dtype), ends
    largest = min(encoding.largest, _LARGEST_END)
    least = max(-encoding.largest - (not encoding.bias), -_LARGEST_END)
    if isinstance(low, int | float) and isinstance(high, int | float) and least <= low <= high <= largest:
        first, last = encoding.at_least(low), -encoding.at_least(-high)
        if first <= last:
            return first, last
    raise InputError(
        f"the range of {name} comes to {brief(ends)}: make it hold a value of {dtype}, "
        f"and keep it within {least:.16g} to {largest:.16g}"
    )


class Input:
    def __init__(self, launcher: Launcher, name: str, dtype: str, count: int, values: Values) -> None:
        encoding, stated = _encoding(name, dtype), launcher.built.tensors[name].range
        self._dtype, self.size = dtype, size_in_bytes(dtype, count)
        if not stated and f"{CHECK}fill_{dtype}" in launcher.built.helpers:
            self._fill = checking_kernel(launcher, f"fill_{dtype}", count=count, seed=0)
            return
        ends = (
            _narrowed(name, dtype, [values[end] for end in stated]) if stated else _DEFAULT_RANGES.get(dtype)
        )
        low, high = ends or (0, 0)
        spread = {"uniform": bool(ends), "low": low, "high": high}
        self._fill = checking_kernel(
            launcher, "typed_fill", count=count, seed=0, **spread, **encoding._asdict()
        )

    def fill(self, address: int, seed: int, stream: int) -> None:
        self._fill.set_argument(_SEED_ARGUMENT, seed)
        self._fill.run({"data": address}, stream)

    def marks(self, address: int) -> list[tuple[int, int, int]]:
        """The address, byte and size of each part of the guards that is not all ones."""
        end, element = address + self.size, size_in_bytes(self._dtype, 1)
        if self._dtype.endswith("_fnuz"):
            return [(start, _FNUZ_NAN, GUARD_BYTES // 2) for start in (address - GUARD_BYTES // 2, end)]
        return [(end + max(element - 2, 0), _MARKS[self._dtype], 1)] if self._dtype in _MARKS else []


class Output:
    """Set `start`, where its first guard begins, `wanted` and `summary`, a cell of 16 bytes, before any launch.

    `size` includes both guards. `exact` says that the expected values are integers.
    """

    start = wanted = summary = 0

    def __init__(self, launcher: Launcher, name: str, dtype: str, count: int, expected: str) -> None:
        built, encoding = launcher.built, _encoding(name, dtype)
        check_expected_type(name, dtype, expected)
        self.name, self.count, self.exact, self._device = (
            name,
            count,
            expected.startswith("int"),
            launcher.device,
        )
        if self.exact and any(built.tensors[name].tolerance.values()):
            raise InputError(
                f"{name} is compared exactly, since its reference writes integers: remove its tolerance"
            )
        self.expected_size = size_in_bytes(expected, count)
        self.size = size_in_bytes(dtype, count) + 2 * GUARD_BYTES
        limits = {"relative": 0.0, "absolute": 0.0} | tolerance(built, name, dtype)
        self._poison: Launch | None = None
        if expected == "fp32" and f"{CHECK}compare_{dtype}" in built.helpers:
            guard = 8 * GUARD_BYTES // encoding.bits
            self._compare = checking_kernel(launcher, f"compare_{dtype}", count=count, guard=guard, **limits)
            self._energy = checking_kernel(launcher, "energy", count=count)
            return
        self.size += -self.size % 8
        variables = {
            "count": count,
            "guard": GUARD_BYTES // 8,
            "guard_byte": POISON if dtype in _MARKS else _OTHER_GUARD,
            "wide": ELEMENT_BITS[expected] == 64,
            "exact": self.exact,
            **encoding._asdict(),
            **limits,
        }
        self._compare = checking_kernel(launcher, "typed_compare", poison=False, **variables)
        self._poison = checking_kernel(launcher, "typed_compare", poison=True, **variables)
        self._energy = checking_kernel(launcher, "typed_energy", unset=0, **variables)

    def summarize(self, unset: int, stream: int) -> None:
        """`unset` is the byte that filled integer expected values before the reference ran."""
        if self._poison:
            self._energy.set_argument(_UNSET_ARGUMENT, unset)
        self._energy.run({"wanted": self.wanted, "result": self.summary}, stream)

    def reference_missed(self, summary: bytes) -> bool:
        mean_square, missed = struct.unpack_from("<dI" if self._poison else "<f4xI", summary)
        return self.count > 0 and (missed > 0 or not math.isfinite(mean_square))

    def poison(self, stream: int) -> None:
        """Write the guards, and a wrong value into every element."""
        if self._poison:
            self._poison.run(self._buffers(self.summary), stream)
        else:
            self._device.fill(self.start, POISON, self.size, stream)

    def compare(self, result: int, stream: int) -> None:
        """Add the counts of wrong, unwritten and stray elements to `result`."""
        self._compare.run(self._buffers(result), stream)

    def _buffers(self, result: int) -> dict[str, int]:
        return {"data": self.start, "wanted": self.wanted, "mean_square": self.summary, "result": result}
