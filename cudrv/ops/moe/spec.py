"""The argument checks of `route`, and the buffers of its Routing."""

import math
from typing import Any

from cudrv.core.array_spec import ArraySpec, Shape
from cudrv.core.dtypes import F32, FLOAT_TYPES, I32, INDEX_TYPES
from cudrv.core.validation import to_count, to_dtype
from cudrv.ops.common.bucket_sort import MAX_BUCKETS
from cudrv.ops.fp8.group_spec import Grouping, compute_row_capacity, to_alignment
from cudrv.ops.fp8.spec import MAX_ROWS

MAX_EXPERTS = MAX_BUCKETS
DROPPED_ID = -1
# The last global id of a rank then fits an int32.
MAX_EXPERT_OFFSET = 2**31 - 1 - MAX_EXPERTS


def make_routing_specs(shape: Shape, num_experts: int, alignment: int, is_weighted: bool) -> dict[str, ArraySpec]:
    """The arrays of a Routing for expert ids of this shape."""
    row_count = math.prod(shape)
    if len(shape) != 2 or row_count > MAX_ROWS:
        raise ValueError(f"expert_ids has shape {shape}; it must be [tokens, k], with at most {MAX_ROWS} entries")
    expert_count = to_count("num_experts", num_experts, MAX_EXPERTS)
    row_capacity = compute_row_capacity(row_count, Grouping(expert_count, alignment=to_alignment(alignment)))
    specs = {
        "sizes": ArraySpec.dense((expert_count,), I32),
        "starts": ArraySpec.dense((expert_count + 1,), I32),
        "source_rows": ArraySpec.dense((row_count,), I32),
        "destinations": ArraySpec.dense(shape, I32),
    }
    if is_weighted:
        specs["row_weights"] = ArraySpec.dense((row_capacity,), F32)
    return specs


def check_route_operands(expert_ids: Any, weights: Any) -> None:
    """Each is anything with a shape and a dtype. `weights` may be None."""
    to_dtype("expert_ids.dtype", expert_ids.dtype, INDEX_TYPES)
    if weights is not None:
        to_dtype("weights.dtype", weights.dtype, FLOAT_TYPES)
        if weights.shape != expert_ids.shape:
            raise ValueError(f"weights has shape {weights.shape}; it must be that of expert_ids, {expert_ids.shape}")


def to_expert_offset(value: int | None) -> int | None:
    """The global id of this rank's first expert as a Python integer, or None if the ids are local."""
    return None if value is None else int(to_count("expert_offset", value, MAX_EXPERT_OFFSET, minimum=0))
