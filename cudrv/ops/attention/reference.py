"""Grouped-query attention's head repetition in NumPy."""

import functools

import numpy as np

from cudrv.core.dtypes import F32
from cudrv.ops.attention.spec import infer_repeat_kv_backward_shape, infer_repeat_kv_shape
from cudrv.ops.common.rounding import HostArray, round_to


def repeat_kv(kv: HostArray, num_heads: int) -> HostArray:
    """`cudrv.repeat_kv` on NumPy arrays.

    Args:
        kv: [batch, kv_heads, seq, head_dim] in bfloat16, float16 or float32.
        num_heads: The number of query heads, a multiple of kv_heads.

    Returns:
        [batch, num_heads, seq, head_dim] in the dtype of `kv`.

    Raises:
        TypeError: `kv` has another dtype, or `num_heads` is not an integer.
        ValueError: The shape of `kv` or `num_heads` is invalid.
    """
    out_shape = infer_repeat_kv_shape(kv.shape, kv.dtype, num_heads)
    return kv.repeat(out_shape[1] // kv.shape[1], axis=1)


def repeat_kv_backward(grad: HostArray, num_kv_heads: int) -> HostArray:
    """`cudrv.repeat_kv_backward` on NumPy arrays, with the same summation order.

    Args:
        grad: [batch, heads, seq, head_dim] in bfloat16, float16 or float32.
        num_kv_heads: The number of KV heads, a divisor of heads.

    Returns:
        [batch, num_kv_heads, seq, head_dim] in the dtype of `grad`.

    Raises:
        TypeError: `grad` has another dtype, or `num_kv_heads` is not an integer.
        ValueError: The shape of `grad` or `num_kv_heads` is invalid.
    """
    out_shape = infer_repeat_kv_backward_shape(grad.shape, grad.dtype, num_kv_heads)
    group_size = grad.shape[1] // out_shape[1]
    if group_size == 1:
        return grad.copy()
    terms = (grad[:, head::group_size].astype(F32) for head in range(group_size))
    with np.errstate(all="ignore"):
        return round_to(functools.reduce(np.add, terms), grad.dtype)
