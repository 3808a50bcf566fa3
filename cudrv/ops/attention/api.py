"""Repeats the KV heads of grouped-query attention, and sums their gradients."""

from cudrv.ops.attention.plan import plan_repeat_kv, plan_repeat_kv_backward
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.protocols import Operand, StreamLike


def repeat_kv[Out: Operand](
    kv: Operand, num_heads: int, *, out: Out | None = None, stream: StreamLike
) -> Out | DeviceArray:
    """Copies each KV head to its query heads: `out[b, q] = kv[b, q // (num_heads // kv_heads)]`.

    Args:
        kv: [batch, kv_heads, seq, head_dim] in bfloat16, float16 or float32, with any outer strides.
        num_heads: The number of query heads, a multiple of kv_heads.
        out: Receives the result. Allocated if None.
        stream: The stream to launch on.

    Returns:
        `out` or a new DeviceArray: [batch, num_heads, seq, head_dim] in the dtype of `kv`.

    Raises:
        TypeError: An operand is not a device array of the required dtype, or `num_heads` is not an integer.
        ValueError: A shape, a stride or `num_heads` is invalid, or `out` overlaps `kv`.
    """
    _, allocated = dispatch_op(plan_repeat_kv, stream, {"kv": kv, "out": out}, num_heads)
    return allocated["out"] if out is None else out


def repeat_kv_backward[Out: Operand](
    grad: Operand, num_kv_heads: int, *, out: Out | None = None, stream: StreamLike
) -> Out | DeviceArray:
    """Sums the gradients of each KV head's query heads, in head order in float32, and rounds once.

    Args:
        grad: [batch, heads, seq, head_dim] in bfloat16, float16 or float32, with any outer strides.
        num_kv_heads: The number of KV heads, a divisor of heads.
        out: Receives the result. Allocated if None.
        stream: The stream to launch on.

    Returns:
        `out` or a new DeviceArray: [batch, num_kv_heads, seq, head_dim] in the dtype of `grad`.

    Raises:
        TypeError: An operand is not a device array of the required dtype, or `num_kv_heads` is not an integer.
        ValueError: A shape, a stride or `num_kv_heads` is invalid, or `out` overlaps `grad`.
    """
    _, allocated = dispatch_op(plan_repeat_kv_backward, stream, {"grad": grad, "out": out}, num_kv_heads)
    return allocated["out"] if out is None else out
