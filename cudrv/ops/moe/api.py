"""Groups a mixture-of-experts batch by expert, on the device. docs/moe.md has the details."""

import math
from typing import overload

from cudrv.core.array_spec import ArraySpec, ShapeLike
from cudrv.core.dtypes import U8
from cudrv.core.validation import check_class, to_shape
from cudrv.ops.common.bucket_sort import BucketSort
from cudrv.ops.fp8.group_spec import Routing
from cudrv.ops.fp8.spec import TILE
from cudrv.ops.moe.plan import plan_route
from cudrv.ops.moe.spec import make_routing_specs
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.protocols import Operand, StreamLike


@overload
def route(
    expert_ids: Operand,
    num_experts: int,
    *,
    weights: Operand | None = ...,
    alignment: int = ...,
    expert_offset: int | None = ...,
    out: None = ...,
    workspace: Operand | None = ...,
    stream: StreamLike,
) -> Routing[DeviceArray]: ...
@overload
def route[Array: Operand](
    expert_ids: Operand,
    num_experts: int,
    *,
    weights: Operand | None = ...,
    alignment: int = ...,
    expert_offset: int | None = ...,
    out: Routing[Array],
    workspace: Operand | None = ...,
    stream: StreamLike,
) -> Routing[Array]: ...
def route(
    expert_ids: Operand,
    num_experts: int,
    *,
    weights: Operand | None = None,
    alignment: int = TILE,
    expert_offset: int | None = None,
    out: Routing[Operand] | None = None,
    workspace: Operand | None = None,
    stream: StreamLike,
) -> Routing[Operand]:
    """Sorts a router's choices by expert, in stable order. Pass the result to `group_quantize` as `group_sizes`.

    Args:
        expert_ids: int32 or int64 [tokens, top_k]. An id of -1 drops that copy of the token.
        num_experts: From 1 to 1024.
        weights: [tokens, top_k] in bfloat16, float16 or float32. They become the float32 `row_weights`.
        alignment: The multiple of rows to which each expert is padded: 8, 16, 32, 64 or 128.
        expert_offset: If given, the ids are global, and these experts start at this id. Other ranks' ids are dropped.
        out: The Routing to write, with this alignment and the arrays that `route_buffers` describes.
        workspace: At least the bytes that `route_buffers` gives.
        stream: The stream to launch on.

    Returns:
        `out`, or a new Routing of DeviceArrays.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: A shape, stride or option is invalid, or an output overlaps another operand.
        InvalidInputError: From a later `numpy()`, `synchronize` or op, if an id is neither an expert nor -1. That copy
            of the token is dropped.
    """
    operands = {"expert_ids": expert_ids, "weights": weights, "workspace": workspace}
    if out is None:
        _, allocated = dispatch_op(plan_route, stream, operands, num_experts, alignment, None, expert_offset)
        return Routing(
            allocated["out.sizes"],
            allocated["out.starts"],
            allocated["out.source_rows"],
            allocated["out.destinations"],
            allocated.get("out.row_weights"),
            alignment,
        )
    check_class("out", out, Routing)
    operands["out.sizes"] = out.sizes
    operands["out.starts"] = out.starts
    operands["out.row_weights"] = out.row_weights
    operands["out.source_rows"] = out.source_rows
    operands["out.destinations"] = out.destinations
    dispatch_op(plan_route, stream, operands, num_experts, alignment, out.alignment, expert_offset)
    return out


def route_buffers(
    shape: ShapeLike, num_experts: int, *, weighted: bool = False, alignment: int = TILE
) -> dict[str, ArraySpec]:
    """Computes the arrays that `route` needs. Needs no GPU.

    Args:
        shape: The shape of `expert_ids`, [tokens, top_k].
        num_experts: As in `route`.
        weighted: Whether the call has `weights`.
        alignment: As in `route`.

    Returns:
        The shape and dtype of each array of the Routing, by attribute name, and those of "workspace".

    Raises:
        TypeError: `num_experts` or a length is not an integer.
        ValueError: The shape, `num_experts` or `alignment` is invalid.
    """
    shape = to_shape(shape)
    specs = make_routing_specs(shape, num_experts, alignment, weighted)
    sort = BucketSort(math.prod(shape), specs["sizes"].size)
    return specs | {"workspace": ArraySpec.dense((sort.histogram_bytes,), U8)}
