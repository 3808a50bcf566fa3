"""Token + position embedding in NumPy."""

import numpy as np
from numpy.typing import ArrayLike

from cudrv.core.dtypes import F32
from cudrv.ops.common.indices import check_row_range
from cudrv.ops.common.rounding import HostArray, round_to
from cudrv.ops.embedding.spec import check_backward_operands, infer_embed_shape, normalize_start, to_host_start


def embed(ids: HostArray, wte: HostArray, wpe: HostArray | None = None, *, start: ArrayLike = 0) -> HostArray:
    """`cudrv.embed` on NumPy arrays.

    Args:
        ids: [batch, seq] in int32 or int64.
        wte: The token table, [vocab, channels] in bfloat16, float16 or float32.
        wpe: The position table, [positions, channels] in the dtype of `wte`. If None, nothing is added.
        start: The position of each sequence's first token: one integer for all, or [batch] integers.

    Returns:
        [batch, seq, channels] in the dtype of `wte`.

    Raises:
        TypeError: An array has another dtype, or `start` does not consist of integers.
        ValueError: A shape is invalid, or an id or a position is outside its table.
    """
    infer_embed_shape(ids, wte, wpe)
    positions = _make_positions(ids, start, "wpe", wpe)
    token_rows: HostArray = wte[check_row_range("ids", ids, "the table", len(wte))]
    if wpe is None:
        return token_rows
    with np.errstate(all="ignore"):
        return round_to(token_rows.astype(F32) + wpe[positions].astype(F32), wte.dtype)


def embed_backward(
    grad: HostArray, ids: HostArray, dwte: HostArray | None, dwpe: HostArray | None = None, *, start: ArrayLike = 0
) -> None:
    """`cudrv.embed_backward` on NumPy arrays, with the sums in float64. Updates `dwte` and `dwpe` in place.

    Args:
        grad: [batch, seq, channels] in bfloat16, float16 or float32.
        ids: [batch, seq] in int32 or int64.
        dwte: The token table's gradient, [vocab, channels] in float32 or the dtype of `grad`. Skipped if None.
        dwpe: The position table's gradient, [positions, channels] in float32 or the dtype of `grad`. Skipped if None.
        start: As for `embed`.

    Raises:
        TypeError: An array has another dtype, or `start` does not consist of integers.
        ValueError: A shape is invalid, or an id or a position is outside its table.
    """
    check_backward_operands(grad, ids, dwte, dwpe)
    positions = _make_positions(ids, start, "dwpe", dwpe)
    if dwte is not None:
        _add_rows(dwte, check_row_range("ids", ids, "the table", len(dwte)), grad)
    if dwpe is not None:
        _add_rows(dwpe, positions, grad)


def _add_rows(table: HostArray, keys: HostArray, grad: HostArray) -> None:
    """Rounds each updated row once, and leaves the bits of the other rows unchanged."""
    used_rows, total_indices = np.unique(keys.ravel(), return_inverse=True)
    with np.errstate(all="ignore"):
        totals = table[used_rows].astype(np.float64)
        np.add.at(totals, total_indices, grad.reshape(keys.size, grad.shape[2]).astype(np.float64))
    table[used_rows] = round_to(totals, table.dtype)


def _make_positions(ids: HostArray, start: ArrayLike, table_name: str, table: HostArray | None) -> HostArray:
    starts = normalize_start(to_host_start(start), ids.shape, table_name, table)
    return np.broadcast_to(np.reshape(starts, (-1, 1)) + np.arange(ids.shape[1]), ids.shape)
