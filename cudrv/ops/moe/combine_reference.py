"""`combine_rows` and its backward pass in NumPy."""

import numpy as np

from cudrv.core.dtypes import F32, DTypeLike
from cudrv.core.validation import check_class
from cudrv.ops.common.indices import check_row_range
from cudrv.ops.common.rounding import HostArray, round_to
from cudrv.ops.fp8.group_spec import Routing
from cudrv.ops.moe.combine_spec import DROPPED_DESTINATION, check_combine_backward_operands, infer_combined_spec


def combine_rows(
    rows: HostArray, routing: Routing[HostArray], weights: HostArray | None = None, *, dtype: DTypeLike | None = None
) -> HostArray:
    """`cudrv.combine_rows` on NumPy arrays, bit for bit.

    Args:
        rows: [padded rows, N] in the routing's padded order.
        routing: A Routing of NumPy arrays.
        weights: [tokens, top_k]. The default is 1.
        dtype: The result's type. The default is that of `rows`.

    Returns:
        [tokens, N].

    Raises:
        TypeError: As in the op.
        ValueError: As in the op, and if a destination is neither a row nor -1.
    """
    check_class("routing", routing, Routing)
    result = infer_combined_spec(rows, routing.destinations, weights, dtype)
    sums = np.zeros(result.shape, F32)
    for slot in range(routing.destinations.shape[1]):
        tokens, row_indices = _find_slot_rows(routing, slot, len(rows))
        with np.errstate(all="ignore"):
            sums[tokens] += _multiply_by_weights(rows[row_indices], weights, tokens, slot)
    return round_to(sums, result.dtype)


def combine_rows_backward(
    grad_y: HostArray, rows: HostArray, routing: Routing[HostArray], weights: HostArray | None = None
) -> tuple[HostArray, HostArray | None]:
    """`cudrv.combine_rows_backward` on NumPy arrays.

    Args:
        grad_y: [tokens, N].
        rows: As in `combine_rows`.
        routing: As in `combine_rows`.
        weights: As in `combine_rows`.

    Returns:
        `grad_rows`, bit for bit, with zeros in the rows that the op leaves unwritten; and `grad_weights`, summed in
        float64, or None without `weights`.

    Raises:
        TypeError: As in the op.
        ValueError: As in the op, and if a destination is neither a row nor -1.
    """
    check_class("routing", routing, Routing)
    check_combine_backward_operands(grad_y, rows, routing.destinations, weights)
    grad_rows = np.zeros(rows.shape, rows.dtype)
    dot_products = np.zeros(routing.destinations.shape)
    for slot in range(routing.destinations.shape[1]):
        tokens, row_indices = _find_slot_rows(routing, slot, len(rows))
        with np.errstate(all="ignore"):
            products = _multiply_by_weights(grad_y[tokens], weights, tokens, slot)
            grad_rows[row_indices] = round_to(products, rows.dtype)
            dot_products[tokens, slot] = np.vecdot(rows[row_indices].astype(float), grad_y[tokens].astype(float))
    return grad_rows, None if weights is None else round_to(dot_products, weights.dtype)


def _find_slot_rows(routing: Routing[HostArray], slot: int, row_count: int) -> tuple[HostArray, HostArray]:
    """The tokens for which this slot is not dropped, and their destinations."""
    destinations = routing.destinations[:, slot]
    tokens = np.flatnonzero(destinations != DROPPED_DESTINATION)
    return tokens, check_row_range("routing.destinations", destinations[tokens], "rows", row_count)


def _multiply_by_weights(values: HostArray, weights: HostArray | None, tokens: HostArray, slot: int) -> HostArray:
    """In float32. `values` has a row for each of `tokens`."""
    values = values.astype(F32)
    return values if weights is None else values * weights[tokens, slot, None].astype(F32)
