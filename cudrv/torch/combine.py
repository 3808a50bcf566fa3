"""combine_rows and its backward pass on tensors. Of a Routing, the ops take only `destinations`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cudrv.core.dtypes import FLOAT_TYPES, DTypeLike
from cudrv.core.validation import check_class
from cudrv.ops.fp8.group_spec import Routing
from cudrv.ops.fp8.spec import TILE
from cudrv.ops.moe import combine_api
from cudrv.ops.moe.combine_spec import check_combine_backward_operands, infer_combined_spec
from cudrv.runtime.dispatch import TensorStream
from cudrv.torch.library import Gradient, define_op
from cudrv.torch.tensors import make_fake_result, make_optional_spec, make_spec, to_torch_dtype


def combine_rows(
    rows: Tensor,
    routing: Routing[Tensor],
    weights: Tensor | None = None,
    *,
    dtype: DTypeLike | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`cudrv.combine_rows` on tensors, differentiable in `rows` and `weights`. A padding row's gradient is 0.

    Args:
        rows: [padded rows, N] in the routing's padded order. bfloat16, float16 or float32.
        routing: A Routing of tensors.
        weights: [tokens, top_k] in bfloat16, float16 or float32. The default is 1.
        dtype: The result's type: bfloat16, float16 or float32. The default is that of `rows`.
        out: Receives the result, without autograd. Allocated if None.

    Returns:
        [tokens, N].

    Raises:
        TypeError: A tensor is not on a GPU, or has an unsupported dtype.
        ValueError: A shape is invalid.
        InvalidInputError: As for `cudrv.combine_rows`.
    """
    check_class("routing", routing, Routing)
    arguments = rows, routing.destinations, weights, None if dtype is None else to_torch_dtype(dtype, FLOAT_TYPES)
    if out is None:
        return _combine(*arguments)
    _combine_out(*arguments, out)
    return out


def combine_rows_backward(
    grad_y: Tensor,
    rows: Tensor,
    routing: Routing[Tensor],
    weights: Tensor | None = None,
    *,
    out: tuple[Tensor, Tensor | None] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`cudrv.combine_rows_backward` on tensors. It has no backward pass of its own.

    Args:
        grad_y: [tokens, N] in bfloat16, float16 or float32.
        rows: As in `combine_rows`.
        routing: As in `combine_rows`.
        weights: As in `combine_rows`.
        out: The pair of tensors to write. The second is None if and only if `weights` is. Allocated if None.

    Returns:
        `grad_rows`, in which a row that is no slot's destination is not written, and `grad_weights` or None.

    Raises:
        TypeError: A tensor is not on a GPU, or has an unsupported dtype.
        ValueError: A shape is invalid.
        InvalidInputError: As for `cudrv.combine_rows_backward`.
    """
    check_class("routing", routing, Routing)
    if out is None:
        gradients = _combine_backward(grad_y, rows, routing.destinations, weights)
        return gradients[0], None if weights is None else gradients[1]
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"out is a {type(out).__name__}; it must be the pair (grad_rows, grad_weights)")
    _combine_backward_out(grad_y, rows, routing.destinations, weights, _list_present(out))
    return out


def _list_present(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    return list(gradients[:1] if gradients[1] is None else gradients)


def _make_routing(destinations: Tensor) -> Routing[Any]:
    return Routing(None, None, None, destinations, None, TILE)


def _run_combine(
    stream: TensorStream,
    rows: Tensor,
    destinations: Tensor,
    weights: Tensor | None,
    dtype: torch.dtype | None,
    out: Tensor | None = None,
) -> Tensor:
    return combine_api.combine_rows(rows, _make_routing(destinations), weights, dtype=dtype, out=out, stream=stream)


def _run_combine_backward(
    stream: TensorStream,
    grad_y: Tensor,
    rows: Tensor,
    destinations: Tensor,
    weights: Tensor | None,
    out: list[Tensor] | None = None,
) -> list[Tensor]:
    pair: Any = None if out is None else (*out, None)[:2]
    routing = _make_routing(destinations)
    return _list_present(combine_api.combine_rows_backward(grad_y, rows, routing, weights, out=pair, stream=stream))


def _fake_combine(rows: Tensor, destinations: Tensor, weights: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    spec = infer_combined_spec(make_spec(rows), make_spec(destinations), make_optional_spec(weights), dtype)
    return make_fake_result(rows, spec)


def _fake_combine_backward(grad_y: Tensor, rows: Tensor, destinations: Tensor, weights: Tensor | None) -> list[Tensor]:
    check_combine_backward_operands(*map(make_optional_spec, (grad_y, rows, destinations, weights)))
    return [tensor.new_empty(tensor.shape) for tensor in _list_present((rows, weights))]


def _save_operands(
    ctx: Any, result: Tensor, rows: Tensor, destinations: Tensor, weights: Tensor | None, dtype: torch.dtype | None
) -> None:
    # Only the gradient of the weights reads the rows.
    ctx.save_for_backward(None if weights is None else rows, destinations, weights)
    ctx.row_shape, ctx.row_dtype = rows.shape, rows.dtype


def _compute_gradients(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    """The producer of `rows` may be any PyTorch op, which would read the padding rows of their gradient."""
    rows, destinations, weights = ctx.saved_tensors
    if rows is None:
        rows = grad_y.new_empty(ctx.row_shape, dtype=ctx.row_dtype)
    grad_rows = rows.new_zeros(rows.shape)
    grad_weights = None if weights is None else weights.new_empty(weights.shape)
    _combine_backward_out(grad_y, rows, destinations, weights, _list_present((grad_rows, grad_weights)))
    return grad_rows, None, grad_weights, None


_OPERANDS = "Tensor rows, Tensor destinations, Tensor? weights"
_combine, _combine_out = define_op(
    "combine_rows",
    f"{_OPERANDS}, ScalarType? dtype",
    "Tensor",
    _run_combine,
    _fake_combine,
    Gradient(_save_operands, _compute_gradients),
)
_combine_backward, _combine_backward_out = define_op(
    "combine_rows_backward", f"Tensor grad_y, {_OPERANDS}", "Tensor[]", _run_combine_backward, _fake_combine_backward
)
