"""The ops in NumPy: the definition of what the kernels compute. Needs no GPU."""

from cudrv.ops.attention.reference import repeat_kv, repeat_kv_backward
from cudrv.ops.copy.reference import copy_array
from cudrv.ops.embedding.reference import embed, embed_backward
from cudrv.ops.fp8.activation_reference import gated_activation, gated_activation_backward, swiglu, swiglu_backward
from cudrv.ops.fp8.reference import DeviceSizes, GroupQuantized, group_dequantize, group_quantize
from cudrv.ops.gemm.reference import group_gemm, group_gemm_dgrad, group_gemm_wgrad
from cudrv.ops.gguf.reference import QuantizedWeight, dequantize_rows, linear, project_heads
from cudrv.ops.moe.combine_reference import combine_rows, combine_rows_backward
from cudrv.ops.moe.layer_reference import moe_backward, moe_forward, moe_forward_train
from cudrv.ops.moe.reference import route

__all__ = [
    "DeviceSizes",
    "GroupQuantized",
    "QuantizedWeight",
    "combine_rows",
    "combine_rows_backward",
    "copy_array",
    "dequantize_rows",
    "embed",
    "embed_backward",
    "gated_activation",
    "gated_activation_backward",
    "group_dequantize",
    "group_gemm",
    "group_gemm_dgrad",
    "group_gemm_wgrad",
    "group_quantize",
    "linear",
    "moe_backward",
    "moe_forward",
    "moe_forward_train",
    "project_heads",
    "repeat_kv",
    "repeat_kv_backward",
    "route",
    "swiglu",
    "swiglu_backward",
]
