"""The embedding and its backward pass on tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cudrv.ops.embedding import api
from cudrv.ops.embedding.spec import infer_embed_shape
from cudrv.runtime.dispatch import TensorStream
from cudrv.torch.library import Gradient, define_mutating_op, define_op
from cudrv.torch.tensors import is_operand, make_optional_spec, make_spec, to_host_values

__all__ = ["embed", "embed_backward"]

type Start = int | Sequence[int] | Tensor

_START_PARAMETERS = "Tensor? device_starts, SymInt[]? host_starts, SymInt start"


def embed(
    ids: Tensor, wte: Tensor, wpe: Tensor | None = None, *, start: Start = 0, out: Tensor | None = None
) -> Tensor:
    """`cudrv.embed` on tensors, differentiable in `wte` and `wpe`. The gradients are dense and deterministic.

    Args:
        ids: [batch, seq] in int32 or int64.
        wte: The token table, [vocab, channels] in bfloat16, float16 or float32.
        wpe: The position table, [positions, channels] in the dtype of `wte`. If None, nothing is added.
        start: The position of each sequence's first token: one integer, or [batch] integers on the host or the GPU.
        out: Receives the result, without autograd. Allocated if None.

    Returns:
        [batch, seq, channels] in the dtype of `wte`.

    Raises:
        TypeError: A tensor is not on a GPU, or has an unsupported dtype.
        ValueError: A shape is invalid, or a host position is outside `wpe`.
        InvalidInputError: As for `cudrv.embed`.
    """
    if out is None:
        return _embed(ids, wte, wpe, *_split_start(start, ids))
    _embed_out(ids, wte, wpe, *_split_start(start, ids), out)
    return out


def embed_backward(
    grad: Tensor,
    ids: Tensor,
    dwte: Tensor | None,
    dwpe: Tensor | None = None,
    *,
    start: Start = 0,
    workspace: Tensor | None = None,
) -> None:
    """`cudrv.embed_backward` on tensors: adds into `dwte` and `dwpe` in place, without autograd.

    Args:
        grad: [batch, seq, channels] in bfloat16, float16 or float32.
        ids: [batch, seq] in int32 or int64.
        dwte: The token table's gradient, [vocab, channels] in float32 or the dtype of `grad`. Skipped if None.
        dwpe: The position table's gradient, [positions, channels] in float32 or the dtype of `grad`. Skipped if None.
        start: As for `embed`.
        workspace: Unused. The workspace comes from PyTorch's allocator.

    Raises:
        TypeError: A tensor is not on a GPU, or has an unsupported dtype.
        ValueError: A shape or a table's stride is invalid, or a host position is outside `dwpe`.
        InvalidInputError: As for `cudrv.embed_backward`.
    """
    _embed_backward(grad, ids, dwte, dwpe, *_split_start(start, ids))


def _split_start(start: Start, ids: Tensor) -> tuple[Any, Any, Any]:
    """The arguments for _START_PARAMETERS, of which one is in use."""
    if type(start) is int:
        return None, None, start
    if is_operand(start, ids):
        return start, None, 0
    values = to_host_values(start)
    return (None, list(values), 0) if isinstance(values, Sequence) else (None, None, values)


def _join_start(device_starts: Tensor | None, host_starts: list[int] | None, start: int) -> Start:
    if device_starts is not None:
        return device_starts
    return start if host_starts is None else host_starts


def _run_embed(
    stream: TensorStream,
    ids: Tensor,
    wte: Tensor,
    wpe: Tensor | None,
    device_starts: Tensor | None,
    host_starts: list[int] | None,
    start: int,
    out: Tensor | None = None,
) -> Tensor:
    return api.embed(ids, wte, wpe, start=_join_start(device_starts, host_starts, start), out=out, stream=stream)


def _run_embed_backward(
    stream: TensorStream, grad: Tensor, ids: Tensor, dwte: Tensor | None, dwpe: Tensor | None, *starts: Any
) -> None:
    api.embed_backward(grad, ids, dwte, dwpe, start=_join_start(*starts), stream=stream)


def _fake_embed(ids: Tensor, wte: Tensor, wpe: Tensor | None, *starts: Any) -> Tensor:
    return wte.new_empty(infer_embed_shape(make_spec(ids), make_spec(wte), make_optional_spec(wpe)))


def _save_indices(
    ctx: Any,
    result: Tensor,
    ids: Tensor,
    wte: Tensor,
    wpe: Tensor | None,
    device_starts: Tensor | None,
    *host_arguments: Any,
) -> None:
    ctx.save_for_backward(ids, device_starts)
    ctx.host_arguments = host_arguments
    ctx.table_shapes = wte.shape, None if wpe is None else wpe.shape


def _compute_table_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    ids, device_starts = ctx.saved_tensors
    dwte, dwpe = (
        grad.new_zeros(shape) if is_needed else None
        for shape, is_needed in zip(ctx.table_shapes, ctx.needs_input_grad[1:3], strict=True)
    )
    _embed_backward(grad, ids, dwte, dwpe, device_starts, *ctx.host_arguments)
    return None, dwte, dwpe, None, None, None


_embed, _embed_out = define_op(
    "embed",
    f"Tensor ids, Tensor wte, Tensor? wpe, {_START_PARAMETERS}",
    "Tensor",
    _run_embed,
    _fake_embed,
    Gradient(_save_indices, _compute_table_gradients),
)
_embed_backward = define_mutating_op(
    "embed_backward",
    f"Tensor grad, Tensor ids, Tensor(a!)? dwte, Tensor(b!)? dwpe, {_START_PARAMETERS}",
    _run_embed_backward,
)
