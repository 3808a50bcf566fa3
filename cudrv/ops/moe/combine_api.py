"""Sums the experts' output rows into their tokens, and the gradients of that. docs/moe.md has the details."""

from typing import overload

from cudrv.core.dtypes import DTypeLike
from cudrv.core.validation import check_class
from cudrv.ops.fp8.group_spec import Routing
from cudrv.ops.moe.combine_plan import plan_combine_rows, plan_combine_rows_backward
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.protocols import Operand, StreamLike


@overload
def combine_rows(
    rows: Operand,
    routing: Routing[Operand],
    weights: Operand | None = ...,
    *,
    dtype: DTypeLike | None = ...,
    out: None = ...,
    stream: StreamLike,
) -> DeviceArray: ...
@overload
def combine_rows[Out: Operand](
    rows: Operand,
    routing: Routing[Operand],
    weights: Operand | None = ...,
    *,
    dtype: DTypeLike | None = ...,
    out: Out,
    stream: StreamLike,
) -> Out: ...
def combine_rows(
    rows: Operand,
    routing: Routing[Operand],
    weights: Operand | None = None,
    *,
    dtype: DTypeLike | None = None,
    out: Operand | None = None,
    stream: StreamLike,
) -> Operand:
    """Computes each token's sum of `weights[token, slot] * rows[routing.destinations[token, slot]]` over its slots.

    The products are rounded to float32 and added in slot order. A destination of -1 is skipped, with its weight.

    Args:
        rows: [padded rows, N] in the routing's padded order. bfloat16, float16 or float32.
        routing: From `route`. Only `destinations` is read.
        weights: [tokens, top_k] in bfloat16, float16 or float32. The default is 1.
        dtype: The result's type: bfloat16, float16 or float32. The default is that of `rows`.
        out: The array to write, [tokens, N] of `dtype`, with any row stride.
        stream: The stream to launch on.

    Returns:
        `out`, or a new DeviceArray.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: A shape or stride is invalid, or `out` overlaps another operand.
        InvalidInputError: From a later `numpy()`, `synchronize` or op, if a destination is neither a row nor -1. Its
            token is then NaN.
    """
    check_class("routing", routing, Routing)
    operands = {"rows": rows, "destinations": routing.destinations, "weights": weights, "out": out}
    _, allocated = dispatch_op(plan_combine_rows, stream, operands, dtype)
    return allocated["out"] if out is None else out


@overload
def combine_rows_backward(
    grad_y: Operand,
    rows: Operand,
    routing: Routing[Operand],
    weights: Operand | None = ...,
    *,
    out: None = ...,
    stream: StreamLike,
) -> tuple[DeviceArray, DeviceArray | None]: ...
@overload
def combine_rows_backward[Out: Operand](
    grad_y: Operand,
    rows: Operand,
    routing: Routing[Operand],
    weights: Operand | None = ...,
    *,
    out: tuple[Out, Out | None],
    stream: StreamLike,
) -> tuple[Out, Out | None]: ...
def combine_rows_backward(
    grad_y: Operand,
    rows: Operand,
    routing: Routing[Operand],
    weights: Operand | None = None,
    *,
    out: tuple[Operand, Operand | None] | None = None,
    stream: StreamLike,
) -> tuple[Operand, Operand | None]:
    """Computes the gradients of `combine_rows` with respect to `rows` and `weights`.

    Args:
        grad_y: [tokens, N], the gradient of the result. bfloat16, float16 or float32.
        rows: As in `combine_rows`. Its values are read only if there are `weights`.
        routing: As in `combine_rows`. No row may be the destination of two slots, which `route` guarantees.
        weights: As in `combine_rows`.
        out: The pair of arrays to write, with any row strides. The second is None if and only if `weights` is.
        stream: The stream to launch on.

    Returns:
        `grad_rows`, like `rows`, in which a row that is no slot's destination is left unwritten; and `grad_weights`,
        like `weights`, which is 0 for a dropped slot.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: A shape or stride is invalid, or an output overlaps another operand.
        InvalidInputError: From a later `numpy()`, `synchronize` or op, if a destination is neither a row nor -1. That
            slot's element of `grad_weights` is then NaN.
    """
    check_class("routing", routing, Routing)
    operands = {"grad_y": grad_y, "rows": rows, "destinations": routing.destinations, "weights": weights}
    if out is None:
        _, allocated = dispatch_op(plan_combine_rows_backward, stream, operands)
        return allocated["grad_rows"], allocated.get("grad_weights")
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise TypeError(f"out is a {type(out).__name__}; it must be the pair (grad_rows, grad_weights)")
    if out[0] is None or (out[1] is None and weights is not None):
        raise TypeError("out holds None; it must have an array for grad_rows, and with weights one for grad_weights")
    operands["grad_rows"], operands["grad_weights"] = out
    dispatch_op(plan_combine_rows_backward, stream, operands)
    return out
