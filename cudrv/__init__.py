"""Hopper kernels for LLM work, driven from plain Python."""

from cudrv import reference, timing
from cudrv._version import __version__ as __version__
from cudrv.core.errors import BundleError, CompileError, DriverError, GpuUnavailableError, InvalidInputError
from cudrv.export.load import Bundle, load_bundle
from cudrv.export.write import export_bundle
from cudrv.formats.safetensors import read_checkpoint
from cudrv.ops.attention.api import repeat_kv, repeat_kv_backward
from cudrv.ops.copy.api import copy_array
from cudrv.ops.embedding.api import embed, embed_backward, embed_backward_workspace_bytes
from cudrv.ops.fp8.activation import Activation
from cudrv.ops.fp8.api import group_dequantize, group_quantize, group_quantize_layout
from cudrv.ops.fp8.buffer_spec import GroupView
from cudrv.ops.fp8.group_spec import Groups, Routing
from cudrv.ops.fp8.spec import Fp8Layout
from cudrv.ops.fp8.tensor import GroupQuantized
from cudrv.ops.gemm.api import group_gemm, group_gemm_dgrad, group_gemm_wgrad, group_gemm_workspace_bytes
from cudrv.ops.gguf.api import linear, project_heads, project_heads_workspace_bytes
from cudrv.ops.gguf.model import GgufModel, load_gguf
from cudrv.ops.gguf.weight import QuantizedWeight, dequantize_rows
from cudrv.ops.moe.api import route, route_buffers
from cudrv.ops.moe.combine_api import combine_rows, combine_rows_backward
from cudrv.ops.moe.layer_api import moe_backward, moe_forward, moe_forward_train, moe_workspace_bytes
from cudrv.ops.moe.layer_spec import MoeGradients, MoeSaved
from cudrv.ops.user_kernel.api import Kernel, launch_kernel
from cudrv.ops.user_kernel.tensor_map import TensorMap
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.context import require_gpu
from cudrv.runtime.creation import asarray, empty, to_device, zeros
from cudrv.runtime.graph import Graph, capture, synchronize
from cudrv.runtime.memory import empty_cache
from cudrv.runtime.protocols import Operand, StreamLike

__all__ = [
    "Activation",
    "Bundle",
    "BundleError",
    "CompileError",
    "DeviceArray",
    "DriverError",
    "Fp8Layout",
    "GgufModel",
    "GpuUnavailableError",
    "Graph",
    "GroupQuantized",
    "GroupView",
    "Groups",
    "InvalidInputError",
    "Kernel",
    "MoeGradients",
    "MoeSaved",
    "Operand",
    "QuantizedWeight",
    "Routing",
    "StreamLike",
    "TensorMap",
    "asarray",
    "capture",
    "combine_rows",
    "combine_rows_backward",
    "copy_array",
    "dequantize_rows",
    "embed",
    "embed_backward",
    "embed_backward_workspace_bytes",
    "empty",
    "empty_cache",
    "export_bundle",
    "group_dequantize",
    "group_gemm",
    "group_gemm_dgrad",
    "group_gemm_wgrad",
    "group_gemm_workspace_bytes",
    "group_quantize",
    "group_quantize_layout",
    "launch_kernel",
    "linear",
    "load_bundle",
    "load_gguf",
    "moe_backward",
    "moe_forward",
    "moe_forward_train",
    "moe_workspace_bytes",
    "project_heads",
    "project_heads_workspace_bytes",
    "read_checkpoint",
    "reference",
    "repeat_kv",
    "repeat_kv_backward",
    "require_gpu",
    "route",
    "route_buffers",
    "synchronize",
    "timing",
    "to_device",
    "zeros",
]
