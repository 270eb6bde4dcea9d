"""Launch plans: the steps that one instance runs, and the bytes that each kernel is handed."""

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import Evaluator, evaluator
from kernelrank.core.expr.operators import Value

WORKSPACE = "workspace"
EXPECTED = "expected"  # the buffer that a reference writes, where there is one output
POINTER = "pointer"

# struct's code for each type of kernel argument.
ARGUMENT_CODES = {POINTER: "Q", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f", "f64": "d"}

# An expression over the problem alone, as JSON text. Instances share most of theirs, and text is a cheap key.
Formula = str


class Argument(NamedTuple):
    """A pointer is `buffer` plus `value` bytes, or null where it names no buffer."""

    type: str
    value: Formula
    buffer: str = ""


class Step(NamedTuple):
    """One kernel launch. With no `kernel` it is a zero fill, which takes a pointer and a byte count."""

    kernel: str
    args: tuple[Argument, ...]
    grid: tuple[Formula, ...] = ()


Plan = tuple[Step, ...]


@dataclass(frozen=True)
class Tensor:
    """A packed buffer of the caller's. `shape` runs from the slowest axis in memory to the fastest.

    `range` has an input's least and greatest value, if it states them. `tolerance` has an output's own limits.
    """

    shape: tuple[Formula, ...]
    dtype: Formula
    output: bool = False
    range: tuple[Formula, ...] = ()
    tolerance: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Kernel:
    """A compiled function. `file` is named for its content.

    `shared_bytes` is the dynamic LDS to ask for, and `null_pointers` follow the declared arguments: Triton
    adds two for scratch space that our kernels never use.
    """

    file: str
    symbol: str
    block: int = 1
    shared_bytes: int = 0
    registers: int = 0
    spill_bytes: int = 0
    null_pointers: int = 0
    static_shared_bytes: int = 0
    block_y: int = 1
    block_z: int = 1

    @property
    def lds_bytes(self) -> int:
        return self.shared_bytes + self.static_shared_bytes


def expected_buffers(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """The output that each of a reference's buffers stands for. A lone output's buffer has two names."""
    outputs = [name for name, tensor in tensors.items() if tensor.output]
    named = {f"{EXPECTED}_{name}": name for name in outputs if f"{EXPECTED}_{name}" not in tensors}
    return ({EXPECTED: outputs[0]} if len(outputs) == 1 else {}) | named


def layout(types: Sequence[str]) -> list[tuple[int, int]]:
    """The offset and size of each argument, at natural alignment."""
    places, end = [], 0
    for kind in types:
        size = struct.calcsize(ARGUMENT_CODES[kind])
        offset = -(-end // size) * size
        places.append((offset, size))
        end = offset + size
    return places


@lru_cache(maxsize=2**16)
def _evaluator(formula: Formula) -> Evaluator:
    return evaluator(json.loads(formula))


class Values(dict[Formula, Value]):
    """The values of formulas for one problem, each worked out once. Whole numbers come out as int."""

    def __init__(self, variables: Mapping[str, Value]) -> None:
        super().__init__()
        self._variables = variables

    def __missing__(self, formula: Formula) -> Value:
        value = _evaluator(formula)(self._variables)
        whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
        self[formula] = int(value) if whole else value  # type: ignore[arg-type]
        return self[formula]

    def count(self, formula: Formula, what: str) -> int:
        value = self[formula]
        if not isinstance(value, int) or value < 0:
            raise InputError(f"{what} is {brief(value)} here, not a count: fix its expression or add a rule")
        return value
