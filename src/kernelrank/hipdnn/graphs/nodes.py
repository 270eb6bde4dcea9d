"""The fields of each type of node, in the order of hipDNN's FlatBuffer schemas."""

import re
from functools import cache
from typing import NamedTuple

from kernelrank.hipdnn.graphs.schema import DATA_TYPES

# Each enum's values, from 0.
ENUMS = {
    "type": ("unset", *DATA_TYPES),
    "conv": ("unset", "convolution", "cross_correlation"),
    "phase": ("not_set", "inference", "training"),
    "diagonal": ("top_left", "bottom_right"),
    "attention": ("auto", "composite", "unified"),
    "reduction": ("not_set", "add", "mul", "min", "max", "amax", "avg", "norm1", "norm2", "mul_no_zeros"),
    "resample": ("not_set", "maxpool", "avgpool_exclude_padding", "avgpool_include_padding"),
    "padding": ("padding_not_set", "neg_inf_pad", "zero_pad"),
    "routing": ("none", "gather", "scatter"),
    "gate": ("log", "linear"),
    "pointwise": (
        "unset", "abs", "add", "add_square", "binary_select", "ceil", "cmp_eq", "cmp_ge", "cmp_gt", "cmp_le",
        "cmp_lt", "cmp_neq", "div", "elu_bwd", "elu_fwd", "erf", "exp", "floor", "gelu_approx_tanh_bwd",
        "gelu_approx_tanh_fwd", "gelu_bwd", "gelu_fwd", "gen_index", "identity", "log", "logical_and",
        "logical_not", "logical_or", "max", "min", "mul", "neg", "reciprocal", "relu_bwd", "relu_fwd", "rsqrt",
        "sigmoid_bwd", "sigmoid_fwd", "sin", "softplus_bwd", "softplus_fwd", "sqrt", "sub", "swish_bwd",
        "swish_fwd", "tan", "tanh_bwd", "tanh_fwd",
    ),
}  # fmt: skip

_STEPS = "pre_padding:long[] post_padding:long[] stride:long[]"
_CONV = f"{_STEPS} dilation:long[] conv_mode:conv"
_POOL = f"index? {_STEPS} window:long[] resample_mode:resample padding_mode:padding"
_DROPOUT = "seq_len_q? seq_len_kv? seed? offset? dropout_mask? dropout_scale?"
_MASKS = (
    "alibi_mask:bool padding_mask:bool causal_mask:bool causal_mask_bottom_right:bool "
    "dropout_probability:float? attn_scale_value:float? left_bound:long? right_bound:long?"
)
_RECURRENCE = (
    "q k v g beta cu_seqlens initial_state? a_log? dt_bias? state_indices? o final_state? state_checkpoints? "
    "scale:float? output_final_state:bool use_qk_l2norm:bool checkpoint_every_n_tokens:long "
    "use_beta_sigmoid:bool allow_neg_eigval:bool safe_gate:bool gate_domain:gate"
)
# A bare name is a tensor's role, and `name:type` an attribute. `?` marks what may be absent, and `[]` a list.
_FIELDS = {
    "BatchnormInferenceAttributes": "x mean inv_variance scale bias y",
    "PointwiseAttributes": "operation:pointwise relu_lower_clip:float? relu_upper_clip:float? "
    "relu_lower_clip_slope:float? axis_tensor_uid:long? in_0 in_1? in_2? out_0 swish_beta:float? "
    "elu_alpha:float? softplus_beta:float?",
    "BatchnormBackwardAttributes": "dy x mean? inv_variance? scale peer_stats[] dx dscale dbias",
    "BatchnormAttributes": "x scale bias epsilon peer_stats[] prev_running_mean? prev_running_variance? "
    "momentum? y mean? inv_variance? next_running_mean? next_running_variance?",
    "ConvolutionFwdAttributes": f"x w y {_CONV}",
    "ConvolutionBwdAttributes": f"dy w dx {_CONV}",
    "ConvolutionWrwAttributes": f"x dy dw {_CONV}",
    "BatchnormInferenceAttributesVarianceExt": "x mean variance scale bias y epsilon",
    "MatmulAttributes": "a b c",
    "RMSNormAttributes": "x scale epsilon y bias? inv_rms? forward_phase:phase",
    "LayernormAttributes": "x scale bias epsilon y normalized_dim_count:long mean? inv_variance? "
    "forward_phase:phase",
    "SdpaAttributes": f"q k v o attn_mask? scale? {_DROPOUT} page_table_k? page_table_v? block_mask? "
    "sink_token? descale_q? descale_k? descale_v? descale_s? scale_s? scale_o? stats? max? sum_exp? rng_dump? "
    f"amax_s? amax_o? generate_stats:bool? {_MASKS} max_seq_len_kv:int? diagonal_alignment:diagonal "
    "mma_core_mode:type implementation:attention",
    "BlockScaleDequantizeAttributes": "x scale y block_size:int[] is_negative_scale:bool",
    "BlockScaleQuantizeAttributes": "x y scale block_size:int axis:long? transpose:bool",
    "SdpaBackwardAttributes": f"q k v o do stats dq dk dv scale? attn_mask? {_DROPOUT} dropout_scale_inv? "
    f"dbias? {_MASKS} diagonal_alignment:diagonal",
    "RMSNormBackwardAttributes": "dy x scale inv_rms dx dscale dbias?",
    "ReductionAttributes": "mode:reduction in out is_deterministic:bool",
    "ResampleFwdAttributes": f"x y {_POOL} generate_index:bool?",
    "LayernormBackwardAttributes": "dy x scale mean? inv_variance? epsilon? dx dscale dbias "
    "normalized_dim_count:long",
    "ResampleBwdAttributes": f"dy dx {_POOL}",
    "MoeGroupedMatmulAttributes": "token weight first_token_offset token_index? token_ks? output mode:routing "
    "top_k:int",
    "MoeGroupedMatmulBwdAttributes": "doutput token first_token_offset dweight",
    "GdnAttributes": f"{_RECURRENCE} batch_invariant:bool overwrite_initial_state:bool",
    "KdaAttributes": f"{_RECURRENCE} gate_lower_bound:float? batch_invariant:bool overwrite_initial_state:bool",
    "RopeAttributes": "x freqs y output_scale:float? rope_dim:long rope_offset_ext:long?",
    "SoftmaxAttributes": "p s stats? stats_use_log2:bool",
}
_SCALARS = {"bool": "?", "int": "i", "long": "q", "float": "f"}

UID = "_tensor_uid"
# The contents of these tensors decide how much work a node does.
DATA_DEPENDENT = {
    "seq_len_q",
    "seq_len_kv",
    "page_table_k",
    "page_table_v",
    "block_mask",
    "first_token_offset",
}


class Field(NamedTuple):
    """`key` is its name in JSON. `kind` is a scalar type or one of `ENUMS`, and empty for a tensor's uid."""

    key: str
    kind: str
    optional: bool
    listed: bool

    @property
    def code(self) -> str:
        """Its type, as `struct` names it."""
        return _SCALARS.get(self.kind or "long", "b")


@cache
def fields_of(node_type: str) -> tuple[Field, ...]:
    """Empty for a type whose schema is not known here."""
    return tuple(
        Field(name if kind else name + UID, kind, mark == "?", mark == "[]")
        for name, kind, mark in re.findall(r"(\w+):?(\w*)(\S*)", _FIELDS.get(node_type, ""))
    )
