"""The argument checks of `combine_rows` and its backward pass. An array is anything with a shape and a dtype."""

from typing import Any

from cudrv.core.array_spec import ArraySpec
from cudrv.core.dtypes import FLOAT_TYPES, I32, DTypeLike
from cudrv.core.validation import to_dtype
from cudrv.ops.fp8.spec import MAX_COLUMNS, MAX_ROWS

DROPPED_DESTINATION = -1


def check_destinations(destinations: Any) -> None:
    to_dtype("routing.destinations.dtype", destinations.dtype, [I32])
    shape = destinations.shape
    if len(shape) != 2 or shape[0] > MAX_ROWS or shape[0] * shape[1] > MAX_ROWS:
        raise ValueError(
            f"routing.destinations has shape {shape}; it must be [tokens, top_k], with at most {MAX_ROWS} entries"
        )


def infer_combined_spec(rows: Any, destinations: Any, weights: Any, dtype: DTypeLike | None) -> ArraySpec:
    """Checks the operands of `combine_rows`, and returns the shape and type of its result. `weights` may be None."""
    row_dtype = to_dtype("rows.dtype", rows.dtype, FLOAT_TYPES)
    if len(rows.shape) != 2 or rows.shape[0] > MAX_ROWS or rows.shape[1] > MAX_COLUMNS:
        raise ValueError(f"rows has shape {rows.shape}; it must be [padded rows, N], at most {(MAX_ROWS, MAX_COLUMNS)}")
    check_destinations(destinations)
    if weights is not None:
        to_dtype("weights.dtype", weights.dtype, FLOAT_TYPES)
        if weights.shape != destinations.shape:
            raise ValueError(
                f"weights has shape {weights.shape}; it must be that of routing.destinations, {destinations.shape}"
            )
    result_dtype = row_dtype if dtype is None else to_dtype("dtype", dtype, FLOAT_TYPES)
    return ArraySpec.dense((destinations.shape[0], rows.shape[1]), result_dtype)


def check_combine_backward_operands(grad_y: Any, rows: Any, destinations: Any, weights: Any) -> None:
    """`weights` may be None."""
    to_dtype("grad_y.dtype", grad_y.dtype, FLOAT_TYPES)
    expected_shape = infer_combined_spec(rows, destinations, weights, None).shape
    if grad_y.shape != expected_shape:
        raise ValueError(f"grad_y has shape {grad_y.shape}; it must be [tokens, N], which is {expected_shape}")
