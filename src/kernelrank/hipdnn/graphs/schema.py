"""The names and numbers of hipDNN's graph schema."""

from typing import NamedTuple

NODE = "graph.nodes[0]."

# Both count from 1, in the order of hipDNN's DataType enum and NodeAttributes union.
DATA_TYPES = (
    "float", "half", "bfloat16", "double", "uint8", "int32", "int8", "fp8_e4m3", "fp8_e5m2", "fp8_e8m0",
    "fp4_e2m1", "fp6_e2m3", "fp6_e3m2", "int4", "int64", "fp8_e4m3_fnuz", "fp8_e5m2_fnuz",
)  # fmt: skip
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
CONV_MODES = ("CONVOLUTION", "CROSS_CORRELATION")

DTYPE_CODES = {"fp32": 1, "fp16": 2, "bf16": 3, "fp64": 4, "int32": 6, "int8": 7, "fp8": 8, "bf8": 9}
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
