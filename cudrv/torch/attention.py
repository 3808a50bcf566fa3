"""repeat_kv and its backward pass on tensors. Each is the other's gradient."""

from typing import Any

from torch import Tensor

from cudrv.ops.attention import api
from cudrv.ops.attention.spec import infer_repeat_kv_backward_shape, infer_repeat_kv_shape
from cudrv.runtime.dispatch import TensorStream
from cudrv.torch.library import Gradient, define_op

__all__ = ["repeat_kv", "repeat_kv_backward"]


def repeat_kv(kv: Tensor, num_heads: int, *, out: Tensor | None = None) -> Tensor:
    """`cudrv.repeat_kv` on tensors, differentiable in `kv`.

    Args:
        kv: [batch, kv_heads, seq, head_dim] in bfloat16, float16 or float32.
        num_heads: The number of query heads, a multiple of kv_heads.
        out: Receives the result, without autograd. Allocated if None.

    Returns:
        [batch, num_heads, seq, head_dim] in the dtype of `kv`.

    Raises:
        TypeError: A tensor is not on a GPU, or has an unsupported dtype.
        ValueError: A shape or `num_heads` is invalid.
    """
    if out is None:
        return _repeat_kv(kv, num_heads)
    _repeat_kv_out(kv, num_heads, out)
    return out


def repeat_kv_backward(grad: Tensor, num_kv_heads: int, *, out: Tensor | None = None) -> Tensor:
    """`cudrv.repeat_kv_backward` on tensors, differentiable in `grad`.

    Args:
        grad: [batch, heads, seq, head_dim] in bfloat16, float16 or float32.
        num_kv_heads: The number of KV heads, a divisor of heads.
        out: Receives the result, without autograd. Allocated if None.

    Returns:
        [batch, num_kv_heads, seq, head_dim] in the dtype of `grad`.

    Raises:
        TypeError: A tensor is not on a GPU, or has an unsupported dtype.
        ValueError: A shape or `num_kv_heads` is invalid.
    """
    if out is None:
        return _repeat_kv_backward(grad, num_kv_heads)
    _repeat_kv_backward_out(grad, num_kv_heads, out)
    return out


def _run_repeat_kv(stream: TensorStream, kv: Tensor, num_heads: int, out: Tensor | None = None) -> Tensor:
    return api.repeat_kv(kv, num_heads, out=out, stream=stream)


def _run_repeat_kv_backward(stream: TensorStream, grad: Tensor, num_kv_heads: int, out: Tensor | None = None) -> Tensor:
    return api.repeat_kv_backward(grad, num_kv_heads, out=out, stream=stream)


def _fake_repeat_kv(kv: Tensor, num_heads: int) -> Tensor:
    return kv.new_empty(infer_repeat_kv_shape(tuple(kv.shape), kv.dtype, num_heads))


def _fake_repeat_kv_backward(grad: Tensor, num_kv_heads: int) -> Tensor:
    return grad.new_empty(infer_repeat_kv_backward_shape(tuple(grad.shape), grad.dtype, num_kv_heads))


def _save_head_count(ctx: Any, result: Tensor, heads: Tensor, result_head_count: int) -> None:
    ctx.head_count = int(heads.shape[1])


_repeat_kv, _repeat_kv_out = define_op(
    "repeat_kv",
    "Tensor kv, int num_heads",
    "Tensor",
    _run_repeat_kv,
    _fake_repeat_kv,
    Gradient(_save_head_count, lambda ctx, grad: (repeat_kv_backward(grad, ctx.head_count), None)),
)
_repeat_kv_backward, _repeat_kv_backward_out = define_op(
    "repeat_kv_backward",
    "Tensor grad, int num_kv_heads",
    "Tensor",
    _run_repeat_kv_backward,
    _fake_repeat_kv_backward,
    Gradient(_save_head_count, lambda ctx, grad: (repeat_kv(grad, ctx.head_count), None)),
)
