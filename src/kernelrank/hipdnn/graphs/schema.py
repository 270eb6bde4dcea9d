"""The names and numbers of hipDNN's graph schema."""

from typing import NamedTuple

from kernelrank.core.records.dtypes import canonical_dtype

NODE = "graph.nodes[0]."
ANY_GRAPH = "graph"  # the operation of an engine that serves graphs of several kinds
MAX_PARTS = 256  # tensors, or nodes

# Both count from 1, in the order of hipDNN's DataType enum and NodeAttributes union. A type has its bits.
DATA_TYPES = {
    "float": 32, "half": 16, "bfloat16": 16, "double": 64, "uint8": 8, "int32": 32, "int8": 8, "fp8_e4m3": 8,
    "fp8_e5m2": 8, "fp8_e8m0": 8, "fp4_e2m1": 4, "fp6_e2m3": 6, "fp6_e3m2": 6, "int4": 4, "int64": 64,
    "fp8_e4m3_fnuz": 8, "fp8_e5m2_fnuz": 8, "boolean": 8,
}  # fmt: skip
NODE_TYPES = (
    "BatchnormInferenceAttributes", "PointwiseAttributes", "BatchnormBackwardAttributes",
    "BatchnormAttributes", "ConvolutionFwdAttributes", "ConvolutionBwdAttributes", "ConvolutionWrwAttributes",
    "BatchnormInferenceAttributesVarianceExt", "MatmulAttributes", "RMSNormAttributes", "LayernormAttributes",
    "SdpaAttributes", "BlockScaleDequantizeAttributes", "BlockScaleQuantizeAttributes",
    "SdpaBackwardAttributes", "CustomOpAttributes", "RMSNormBackwardAttributes", "ReductionAttributes",
    "ResampleFwdAttributes", "LayernormBackwardAttributes", "ResampleBwdAttributes",
    "MoeGroupedMatmulAttributes", "MoeGroupedMatmulBwdAttributes", "GdnAttributes", "KdaAttributes",
    "RopeAttributes", "SoftmaxAttributes",
)  # fmt: skip

# By our name for each type that we have one for: hipDNN's name, and its number.
DTYPE_SPELLINGS = {ours: name for name in DATA_TYPES if (ours := canonical_dtype(name))}
DTYPE_CODES = {ours: list(DATA_TYPES).index(name) + 1 for ours, name in DTYPE_SPELLINGS.items()}
DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}
CONV_PARAMETERS = {
    "pad": "pre_padding",
    "pad_end": "post_padding",
    "stride": "stride",
    "dilation": "dilation",
}


class Operation(NamedTuple):
    """For a convolution, `roles` names the forward input, the filter and the forward output.

    `order` lists the inputs and then the output, as uhd_gen's graphs do: its models read tensors by position.
    """

    node_type: str
    roles: tuple[str, str, str]
    order: tuple[str, str, str]


OPERATIONS = {
    "conv_fwd": Operation("ConvolutionFwdAttributes", ("x", "w", "y"), ("x", "w", "y")),
    "conv_dgrad": Operation("ConvolutionBwdAttributes", ("dx", "w", "dy"), ("dy", "w", "dx")),
    "conv_wgrad": Operation("ConvolutionWrwAttributes", ("x", "dw", "dy"), ("x", "dy", "dw")),
    "gemm": Operation("MatmulAttributes", ("a", "b", "c"), ("a", "b", "c")),
}
