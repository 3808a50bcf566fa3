"""Routing in NumPy."""

import numpy as np

from cudrv.core.dtypes import F32
from cudrv.ops.common.rounding import HostArray
from cudrv.ops.fp8.group_spec import Routing, to_alignment
from cudrv.ops.fp8.spec import TILE
from cudrv.ops.moe.spec import DROPPED_ID, check_route_operands, make_routing_specs, to_expert_offset


def route(
    expert_ids: HostArray,
    num_experts: int,
    *,
    weights: HostArray | None = None,
    alignment: int = TILE,
    expert_offset: int | None = None,
) -> Routing[HostArray]:
    """`cudrv.route` on NumPy arrays.

    Args:
        expert_ids: int32 or int64 [tokens, top_k]. An id of -1 drops that copy of the token.
        num_experts: From 1 to 1024.
        weights: [tokens, top_k] in bfloat16, float16 or float32.
        alignment: The multiple of rows to which each expert is padded.
        expert_offset: The global id of the first expert. If given, the ids are global, and those of other ranks are
            dropped.

    Returns:
        A Routing of NumPy arrays.

    Raises:
        TypeError: As in the op.
        ValueError: As in the op, and for an id that the op reports as a device-side error.
    """
    check_route_operands(expert_ids, weights)
    specs = make_routing_specs(expert_ids.shape, num_experts, alignment, weights is not None)
    alignment = to_alignment(alignment)
    expert_count = specs["sizes"].size
    ids = _to_local_ids(expert_ids.ravel(), expert_count, to_expert_offset(expert_offset))

    # The flat index in expert_ids of each packed row.
    order = np.argsort(ids, kind="stable")[np.count_nonzero(ids == DROPPED_ID) :]
    sizes = np.bincount(ids[order], minlength=expert_count)
    padding_before = np.r_[0, np.cumsum(-sizes % alignment)]
    padded_rows = np.arange(len(order)) + padding_before[ids[order]]

    buffers = {name: np.full(spec.shape, -1, spec.dtype) for name, spec in specs.items()}
    buffers["sizes"][:] = sizes
    buffers["starts"][:] = np.r_[0, np.cumsum(sizes)] + padding_before
    buffers["source_rows"][: len(order)] = order // max(expert_ids.shape[1], 1)
    buffers["destinations"].reshape(-1)[order] = padded_rows
    row_weights = buffers.pop("row_weights", None)
    if weights is not None and row_weights is not None:
        row_weights[:] = 0
        row_weights[padded_rows] = weights.ravel()[order].astype(F32)
    return Routing(**buffers, row_weights=row_weights, alignment=alignment)


def _to_local_ids(ids: HostArray, expert_count: int, expert_offset: int | None) -> HostArray:
    if expert_offset is not None:
        is_local = (ids >= expert_offset) & (ids < expert_offset + expert_count)
        ids = np.where(is_local, ids - expert_offset, np.minimum(ids, DROPPED_ID))
    invalid_ids = ids[(ids < DROPPED_ID) | (ids >= expert_count)]
    if invalid_ids.size:
        rule = f"-1 or below {expert_count}" if expert_offset is None else "at least -1"
        raise ValueError(f"expert_ids holds {invalid_ids[0]}; an id must be {rule}")
    return ids
