"""The FLOPs that hipDNN counts for a node, by the conventions of feature semantics revision 2."""

import math
from collections.abc import Mapping
from typing import Any

from kernelrank.hipdnn.graphs.schema import OPERATIONS

# The tensor whose elements are counted, and the operations on each.
_PER_ELEMENT = {
    "PointwiseAttributes": ("out_0", 1),
    "ReductionAttributes": ("in", 1),
    "BatchnormInferenceAttributes": ("x", 2),
    "BatchnormInferenceAttributesVarianceExt": ("x", 2),
    "BatchnormAttributes": ("x", 5),
    "BatchnormBackwardAttributes": ("x", 8),
    "LayernormAttributes": ("x", 5),
    "LayernormBackwardAttributes": ("x", 8),
    "RMSNormAttributes": ("x", 3),
    "RMSNormBackwardAttributes": ("x", 6),
    "BlockScaleQuantizeAttributes": ("x", 2),
    "BlockScaleDequantizeAttributes": ("x", 2),
    "ResampleFwdAttributes": ("y", 1),
    "ResampleBwdAttributes": ("dy", 1),
}
# The matrix products over the head dimension of Q, and over that of V.
_ATTENTION = {"SdpaAttributes": (1, 1), "SdpaBackwardAttributes": (3, 2)}
_PRODUCTS = {operation.node_type: operation.roles for operation in OPERATIONS.values()}
_MAX_POOL = 1


def node_flops(kind: str, roles: Mapping[str, Any], values: Mapping[str, Any]) -> float | None:
    """None where there is no convention, or the node lacks what it is counted from."""
    try:
        if kind in _PRODUCTS:
            first, second, result = (roles[role] for role in _PRODUCTS[kind])
            depth = first["dims"][-1] if kind == "MatmulAttributes" else math.prod(second["dims"][1:])
            return float(2 * result["numel"] * depth)
        if kind in _ATTENTION and not {"page_table_k", "page_table_v"} & roles.keys():
            (batch, heads, queries, width), (_, _, keys, value_width) = (roles[r]["dims"] for r in "qv")
            over_q, over_v = _ATTENTION[kind]
            pairs = _score_pairs(queries, keys, values)
            return float(2 * batch * heads * pairs * (over_q * width + over_v * value_width))
        role, each = _PER_ELEMENT[kind]
        routed = kind == "ResampleBwdAttributes" and values["resample_mode"] == _MAX_POOL
        return float(roles[role]["numel"] * each * math.prod(() if routed else values.get("window", ())))
    except (LookupError, ValueError, OverflowError):
        return None


def _score_pairs(queries: int, keys: int, values: Mapping[str, Any]) -> int:
    """The pairs of a query and a key that the mask keeps."""
    from_end = values["causal_mask_bottom_right"] or values["diagonal_alignment"]
    shift = keys - queries if from_end else 0
    left, right = values.get("left_bound", -1), values.get("right_bound", -1)
    if right < 0:
        right = 0 if values["causal_mask"] or values["causal_mask_bottom_right"] else keys + queries

    def triangle(side: int) -> int:
        return side * (side + 1) // 2 if side > 0 else 0

    def up_to(offset: int) -> int:
        """The pairs whose key is at most `offset` past its query."""
        far = offset + queries
        return triangle(far) - triangle(far - keys) - triangle(offset) + triangle(offset - keys)

    return up_to(shift + right) - (up_to(shift - left) if left > 0 else 0)
