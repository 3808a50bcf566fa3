"""The operand rules of the embedding and its backward pass, shared by the plans and the reference."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Protocol

from cudrv.core.array_spec import Shape
from cudrv.core.dtypes import F32, FLOAT_TYPES, INDEX_TYPES, DType
from cudrv.core.symbolic import maximum, minimum
from cudrv.core.validation import to_dtype

MAX_TOKENS = 2**30
MAX_TABLE_ROWS = 2**31 - 1
MAX_CHANNELS = 2**20

# The first position of all sequences, or one for each sequence.
type HostStart = int | tuple[int, ...]


class ShapedArray(Protocol):
    """An ArraySpec or a NumPy array."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


def infer_embed_shape(ids: ShapedArray, wte: ShapedArray, wpe: ShapedArray | None) -> Shape:
    """Validates the operands of `embed`, and returns the shape of its output."""
    _check_ids(ids)
    _check_table("wte", wte, FLOAT_TYPES, wte.shape[-1:])
    _check_table("wpe", wpe, [wte.dtype], wte.shape[-1:])
    return (*ids.shape, wte.shape[1])


def check_backward_operands(
    grad: ShapedArray, ids: ShapedArray, dwte: ShapedArray | None, dwpe: ShapedArray | None
) -> None:
    _check_ids(ids)
    grad_dtype = to_dtype("grad.dtype", grad.dtype, FLOAT_TYPES)
    if len(grad.shape) != 3 or grad.shape[:2] != ids.shape:
        raise ValueError(f"grad has shape {grad.shape}; it must be [batch, seq, channels], and ids is {ids.shape}")
    table_dtypes = [F32] if grad_dtype == F32 else [grad_dtype, F32]
    _check_table("dwte", dwte, table_dtypes, grad.shape[2:])
    _check_table("dwpe", dwpe, table_dtypes, grad.shape[2:])


def to_host_start(start: Any) -> HostStart:
    """Converts an integer, a sequence or a host array to a hashable plan option."""
    values = start.tolist() if hasattr(start, "tolist") else start
    try:
        return values if isinstance(values, int) else tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"start is {start!r}; it must be an integer, or one for each sequence") from None


def normalize_start(start: HostStart, ids_shape: Shape, table_name: str, table: ShapedArray | None) -> HostStart:
    """Checks `start` against the position table. Equal starts become one integer, and unused starts become 0."""
    batch_size, sequence_length = ids_shape
    starts = start if isinstance(start, tuple) else (start,)
    if isinstance(start, tuple) and len(starts) != batch_size:
        raise ValueError(f"start has {len(starts)} entries; it must have one for each of the {batch_size} sequences")
    if table is None or batch_size * sequence_length == 0:
        return 0
    lowest_start: int = minimum(*starts)
    highest_start = maximum(*starts)
    for first_position in (lowest_start, highest_start):
        if first_position < 0 or first_position + sequence_length > table.shape[0]:
            raise ValueError(
                f"{sequence_length} tokens from start {first_position} do not fit in the {table.shape[0]} positions "
                f"of {table_name}"
            )
    return lowest_start if lowest_start == highest_start else starts


def _check_ids(ids: ShapedArray) -> None:
    to_dtype("ids.dtype", ids.dtype, INDEX_TYPES)
    if len(ids.shape) != 2 or math.prod(ids.shape) > MAX_TOKENS:
        raise ValueError(f"ids has shape {ids.shape}; it must be [batch, seq], with at most {MAX_TOKENS} tokens")


def _check_table(name: str, table: ShapedArray | None, dtypes: Sequence[DType], row_shape: Shape) -> None:
    if table is None:
        return
    to_dtype(f"{name}.dtype", table.dtype, dtypes)
    if len(table.shape) != 2 or table.shape[0] > MAX_TABLE_ROWS or table.shape[1] > MAX_CHANNELS:
        raise ValueError(
            f"{name} has shape {table.shape}; it must be [rows, channels], at most {MAX_TABLE_ROWS} x {MAX_CHANNELS}"
        )
    if table.shape[1:] != row_shape:
        raise ValueError(f"{name} has shape {table.shape}; it must have {row_shape[0]} channels")
