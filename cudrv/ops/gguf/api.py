"""Products with a GGUF weight, from plain or head-major activations. docs/projection.md has the details."""

from cudrv.core.array_spec import ArraySpec, ShapeLike
from cudrv.core.dtypes import FLOAT_TYPES, DTypeLike
from cudrv.core.validation import to_dtype, to_shape
from cudrv.ops.gguf.projection_plan import plan_linear, plan_project_heads
from cudrv.ops.gguf.weight import QuantizedWeight, get_packed_array
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.protocols import Operand, StreamLike


def linear[Out: Operand](
    x: Operand,
    weight: QuantizedWeight,
    bias: Operand | None = None,
    residual: Operand | None = None,
    *,
    out: Out | None = None,
    workspace: Operand | None = None,
    stream: StreamLike,
) -> Out | DeviceArray:
    """Computes out[..., n] = residual[..., n] + bias[n] + the sum over k of weight[n, k] * x[..., k].

    The leading axes of `x`, `residual` and `out` may have any strides that let them merge into at most two.

    Args:
        x: [..., in_features]; bfloat16, float16 or float32.
        weight: The [out_features, in_features] matrix.
        bias: [out_features], of `x`'s type or float32.
        residual: [..., out_features], of `x`'s type. It may be the same object as `out`.
        out: An optional result array.
        workspace: An optional buffer of `project_heads_workspace_bytes`, for an `x` that TMA cannot read in place.
        stream: The stream to enqueue on.

    Returns:
        [..., out_features], summed in float32 and rounded once to `x`'s type: `out` if it is given.

    Raises:
        TypeError: `weight` is not a QuantizedWeight, or an operand's type is unsupported.
        ValueError: A shape or stride is invalid, `workspace` is too small, or `out` overlaps another operand.
    """
    adds_to_out = residual is out and out is not None
    operands = {
        "x": x,
        "weight": get_packed_array(weight),
        "bias": bias,
        "residual": None if adds_to_out else residual,
        "out": out,
        "workspace": workspace,
    }
    _, allocated = dispatch_op(plan_linear, stream, operands, weight.layout, weight.exceeds_fp16, adds_to_out)
    return allocated["out"] if out is None else out


def project_heads[Out: Operand](
    attn: Operand,
    weight: QuantizedWeight,
    bias: Operand | None = None,
    *,
    out: Out | None = None,
    workspace: Operand | None = None,
    stream: StreamLike,
) -> Out | DeviceArray:
    """Computes out[t, n] = bias[n] + the sum over h and d of weight[n, h * head_dim + d] * attn[h, t, d].

    Args:
        attn: [heads, tokens, head_dim] or [batch, heads, tokens, head_dim], with any outer strides; bfloat16, float16
            or float32. head_dim is a multiple of 8.
        weight: The [out_features, heads * head_dim] matrix.
        bias: [out_features], of `attn`'s type or float32.
        out: An optional result array, with any outer strides.
        workspace: An optional buffer of `project_heads_workspace_bytes`, for an `attn` that TMA cannot read in place.
        stream: The stream to enqueue on.

    Returns:
        [tokens, out_features] or [batch, tokens, out_features], of `attn`'s type: `out` if it is given.

    Raises:
        TypeError: `weight` is not a QuantizedWeight, or an operand's type is unsupported.
        ValueError: A shape or stride is invalid, `workspace` is too small, or `out` overlaps an input.
    """
    operands = {"attn": attn, "weight": get_packed_array(weight), "bias": bias, "out": out, "workspace": workspace}
    _, allocated = dispatch_op(plan_project_heads, stream, operands, weight.layout, weight.exceeds_fp16)
    return allocated["out"] if out is None else out


def project_heads_workspace_bytes(shape: ShapeLike, dtype: DTypeLike) -> int:
    """Returns the largest workspace that `project_heads` or `linear` can need.

    An input with 16-byte-aligned rows and positive strides needs none, unless it has heads that are neither adjacent
    nor a multiple of 32 wide.

    Args:
        shape: The shape of `attn` or `x`.
        dtype: Its type: bfloat16, float16 or float32.

    Returns:
        The size in bytes.

    Raises:
        TypeError: `dtype` is unsupported.
        ValueError: `shape` has a negative length.
    """
    return ArraySpec.dense(to_shape(shape), to_dtype("dtype", dtype, FLOAT_TYPES)).nbytes
