"""The strided copy on tensors."""

from typing import Any

import torch
from torch import Tensor

from cudrv.core.dtypes import DTypeLike, to_numpy_dtype
from cudrv.ops.copy import api
from cudrv.ops.copy.spec import infer_out_dtype
from cudrv.runtime.dispatch import TensorStream
from cudrv.torch.library import Gradient, define_op
from cudrv.torch.tensors import get_torch_dtype

__all__ = ["copy_array"]


def copy_array(source: Tensor, *, dtype: DTypeLike | None = None, out: Tensor | None = None) -> Tensor:
    """`cudrv.copy_array` on tensors, differentiable in `source`.

    Args:
        source: A tensor of any strides, and of any type that NumPy or ml-dtypes has.
        dtype: The type of the result. By default that of `out`, or else of `source`.
        out: Receives the result, without autograd. If None, a contiguous tensor is allocated.

    Returns:
        A tensor in the shape of `source`.

    Raises:
        TypeError: A tensor is not on a GPU, or the cast is not supported.
        ValueError: The shapes differ, or `out` overlaps itself or `source`.
    """
    if dtype is not None and not isinstance(dtype, torch.dtype):
        dtype = _infer_dtype(source, dtype)
    if out is None:
        return _copy_array(source, dtype)
    _copy_array_out(source, dtype, out)
    return out


def _infer_dtype(source: Tensor, dtype: DTypeLike | None) -> torch.dtype:
    return get_torch_dtype(infer_out_dtype(to_numpy_dtype(source.dtype), "dtype", dtype))


def _run_copy_array(
    stream: TensorStream, source: Tensor, dtype: torch.dtype | None, out: Tensor | None = None
) -> Tensor:
    return api.copy_array(source, dtype=dtype, out=out, stream=stream)


def _fake_copy_array(source: Tensor, dtype: torch.dtype | None) -> Tensor:
    return source.new_empty(source.shape, dtype=_infer_dtype(source, dtype))


def _save_dtype(ctx: Any, result: Tensor, source: Tensor, dtype: torch.dtype | None) -> None:
    ctx.source_dtype = source.dtype


_copy_array, _copy_array_out = define_op(
    "copy_array",
    "Tensor source, ScalarType? dtype",
    "Tensor",
    _run_copy_array,
    _fake_copy_array,
    Gradient(_save_dtype, lambda ctx, grad: (grad.to(ctx.source_dtype), None)),
    accepts_any_strides=True,
)
