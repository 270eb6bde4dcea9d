"""The rules that keep a kernel with AMD buffer loads to buffers that it can address.

Past the limit a buffer load returns zeros and a buffer store is dropped, both without a fault.
"""

import json
from collections.abc import Iterable

from kernelrank.core.expr.expressions import Expr, references
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.catalog import Rule
from kernelrank.core.records.dtypes import PACKED
from kernelrank.core.records.plan import Tensor, Values

MAX_BYTES = 2**31 - 2  # the size that Triton writes in every buffer descriptor
REASON = "buffer loads need every tensor and the workspace to be under 2 GiB"

# Rules are part of a revision, so this must not follow the table of types as that grows. It counts a packed element
# as a byte, which is corrected only for the kernels that take one.
_ELEMENT_BYTES = (
    "2 if dtype in ['bf16', 'fp16'] else 4 if dtype in ['fp32', 'int32'] "
    "else 1 if dtype in ['fp8', 'bf8', 'fp8_fnuz', 'bf8_fnuz', 'int8', 'fp4', 'int4'] else 8"
)


def _bytes(tensor: Tensor, takes_packed: bool) -> Expr:
    dtype = json.loads(tensor.dtype)
    halves = f"0.5 if dtype in {list(PACKED)} else " if takes_packed or dtype in PACKED else ""
    size = parse(halves + _ELEMENT_BYTES, lambda _: dtype)
    if not references(size):
        size = Values({})[json.dumps(size)]  # type: ignore[assignment]
    return {"*": [size, *map(json.loads, tensor.shape)]} if tensor.shape else size


def limit_rules(tensors: Iterable[Tensor], workspace: Expr, takes_packed: bool = False) -> tuple[Rule, ...]:
    sizes = [*(_bytes(tensor, takes_packed) for tensor in tensors), *([workspace] if workspace else [])]
    return tuple(Rule({"<=": [size, MAX_BYTES]}, REASON) for size in sizes)
