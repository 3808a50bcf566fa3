"""Routing on tensors."""

from typing import Any

from torch import Tensor

from cudrv.core.validation import check_class
from cudrv.ops.fp8.group_spec import Routing
from cudrv.ops.fp8.spec import TILE
from cudrv.ops.moe import api
from cudrv.ops.moe.spec import check_route_operands, make_routing_specs
from cudrv.runtime.dispatch import TensorStream
from cudrv.torch.library import define_op, get_direct_stream
from cudrv.torch.tensors import make_fake_result, make_optional_spec, make_spec


def route(
    expert_ids: Tensor,
    num_experts: int,
    *,
    weights: Tensor | None = None,
    alignment: int = TILE,
    expert_offset: int | None = None,
    out: Routing[Tensor] | None = None,
    workspace: Tensor | None = None,
) -> Routing[Tensor]:
    """`cudrv.route` on tensors. It has no backward pass.

    Args:
        expert_ids: int32 or int64 [tokens, top_k]. An id of -1 drops that copy of the token.
        num_experts: From 1 to 1024.
        weights: [tokens, top_k] in bfloat16, float16 or float32. They become the float32 `row_weights`.
        alignment: The multiple of rows to which each expert is padded: 8, 16, 32, 64 or 128.
        expert_offset: The global id of this rank's first expert. If given, the ids of other ranks are dropped.
        out: The Routing of tensors to write. Allocated if None.
        workspace: Unused. The workspace comes from PyTorch's allocator.

    Returns:
        A Routing of tensors.

    Raises:
        TypeError: A tensor is not on a GPU, or has an unsupported dtype.
        ValueError: A shape or an option is invalid.
        InvalidInputError: As for `cudrv.route`.
    """
    arguments = expert_ids, weights, num_experts, alignment, expert_offset
    if out is None:
        if (stream := get_direct_stream(expert_ids, weights)) is not None:
            return api.route(
                expert_ids,
                num_experts,
                weights=weights,
                alignment=alignment,
                expert_offset=expert_offset,
                stream=stream,
            )
        return unflatten_routing(_route(*arguments), alignment)
    check_class("out", out, Routing)
    if out.alignment != alignment:
        raise ValueError(f"out.alignment is {out.alignment}; this call needs {alignment}")
    _route_out(*arguments, flatten_routing(out))
    return out


def flatten_routing(routing: Routing[Any]) -> list[Tensor]:
    """In the order of `make_routing_specs`."""
    tensors = [routing.sizes, routing.starts, routing.source_rows, routing.destinations]
    return tensors if routing.row_weights is None else [*tensors, routing.row_weights]


def unflatten_routing(tensors: list[Tensor], alignment: int) -> Routing[Tensor]:
    sizes, starts, source_rows, destinations, row_weights = (*tensors, None)[:5]
    return Routing(sizes, starts, source_rows, destinations, row_weights, alignment)


def _run_route(
    stream: TensorStream,
    expert_ids: Tensor,
    weights: Tensor | None,
    num_experts: int,
    alignment: int,
    expert_offset: int | None,
    out: list[Tensor] | None = None,
) -> list[Tensor]:
    target: Any = None if out is None else unflatten_routing(out, alignment)
    routing = api.route(
        expert_ids,
        num_experts,
        weights=weights,
        alignment=alignment,
        expert_offset=expert_offset,
        out=target,
        stream=stream,
    )
    return flatten_routing(routing)


def _fake_route(
    expert_ids: Tensor, weights: Tensor | None, num_experts: int, alignment: int, expert_offset: int | None
) -> list[Tensor]:
    check_route_operands(make_spec(expert_ids), make_optional_spec(weights))
    specs = make_routing_specs(tuple(expert_ids.shape), num_experts, alignment, weights is not None)
    return [make_fake_result(expert_ids, spec) for spec in specs.values()]


_route, _route_out = define_op(
    "route",
    "Tensor expert_ids, Tensor? weights, int num_experts, int alignment, int? expert_offset",
    "Tensor[]",
    _run_route,
    _fake_route,
)
