"""The argument checks and result types of the expert layer. An array here is anything with a shape and a dtype."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from cudrv.core.dtypes import FLOAT_TYPES, FP8_TYPES, INDEX_TYPES, DTypeLike
from cudrv.core.validation import check_flags, to_dtype
from cudrv.ops.fp8.activation import Activation
from cudrv.ops.fp8.group_spec import Routing
from cudrv.ops.fp8.spec import Fp8Layout
from cudrv.ops.gemm.spec import check_accumulate, check_has_direction, get_weight_shape
from cudrv.ops.moe.spec import MAX_EXPERTS


@dataclasses.dataclass(frozen=True, eq=False)
class MoeSaved[Array]:
    """What `moe_backward` needs from `moe_forward_train`.

    The first four attributes are the forward call's own arguments and not copies, so do not modify them in between.

    Attributes:
        x: The tokens, [tokens, H].
        routing_weights: [tokens, top_k].
        gate_up: The GroupQuantized of [experts, 2I, H].
        down: The GroupQuantized of [experts, H, I].
        activation: The Activation.
        routing: A Routing of alignment 128, with `row_weights`.
        preactivation: The first GEMM's output, bfloat16 [padded rows, 2I].
    """

    x: Array
    routing_weights: Array
    gate_up: Any
    down: Any
    activation: Activation
    routing: Routing[Array]
    preactivation: Array


@dataclasses.dataclass(frozen=True, eq=False)
class MoeGradients[Array]:
    """The result of `moe_backward`. The weight gradients are None without `weight_gradients`.

    Attributes:
        x: In the shape and type of `x`.
        routing_weights: In the shape and type of `routing_weights`.
        gate_up: In the unquantized shape of `gate_up`.
        down: In the unquantized shape of `down`.
    """

    x: Array
    routing_weights: Array
    gate_up: Array | None = None
    down: Array | None = None


class LayerShape(NamedTuple):
    token_count: int
    top_k: int
    expert_count: int
    hidden_size: int
    intermediate_size: int


def infer_layer_shape(
    x: Any,
    expert_ids: Any,
    routing_weights: Any,
    gate_up_layout: Fp8Layout,
    down_layout: Fp8Layout,
    directions: Iterable[str],
) -> LayerShape:
    """Both weights must have `directions`. In the backward pass, `expert_ids` is the Routing's `destinations`."""
    expert_count, hidden_size, intermediate_size = get_expert_shape(gate_up_layout, down_layout)
    for direction in directions:
        check_has_direction("gate_up", gate_up_layout, direction)
        check_has_direction("down", down_layout, direction)
    to_dtype("x.dtype", x.dtype, FLOAT_TYPES)
    to_dtype("expert_ids.dtype", expert_ids.dtype, INDEX_TYPES)
    to_dtype("routing_weights.dtype", routing_weights.dtype, FLOAT_TYPES)
    if len(x.shape) != 2 or x.shape[1] != hidden_size:
        raise ValueError(f"x has shape {x.shape}; it must be [tokens, H], with H = {hidden_size} as in gate_up")
    if len(expert_ids.shape) != 2 or expert_ids.shape[0] != x.shape[0]:
        raise ValueError(
            f"expert_ids has shape {expert_ids.shape}; it must be [tokens, top_k], with x's {x.shape[0]} tokens"
        )
    if routing_weights.shape != expert_ids.shape:
        raise ValueError(
            f"routing_weights has shape {routing_weights.shape}; it must be that of expert_ids, {expert_ids.shape}"
        )
    return LayerShape(x.shape[0], expert_ids.shape[1], expert_count, hidden_size, intermediate_size)


def get_expert_shape(gate_up_layout: Fp8Layout, down_layout: Fp8Layout) -> tuple[int, int, int]:
    """Checks the weights against each other, and returns the expert count, H and I."""
    gate_up_shape = get_weight_shape("gate_up", gate_up_layout)
    expert_count, hidden_size, intermediate_size = get_weight_shape("down", down_layout)
    if gate_up_shape != (expert_count, 2 * intermediate_size, hidden_size):
        raise ValueError(
            f"gate_up has shape {gate_up_layout.shape} and down has {down_layout.shape}; "
            "they must be [experts, 2I, H] and [experts, H, I]"
        )
    if not (1 <= expert_count <= MAX_EXPERTS and hidden_size and intermediate_size):
        raise ValueError(
            f"down has shape {down_layout.shape}; it must have from 1 to {MAX_EXPERTS} experts, and positive H and I"
        )
    return expert_count, hidden_size, intermediate_size


def check_layer_gradient(grad_y: Any, x: Any) -> None:
    to_dtype("grad_y.dtype", grad_y.dtype, FLOAT_TYPES)
    if grad_y.shape != x.shape:
        raise ValueError(f"grad_y has shape {grad_y.shape}; it must be that of saved.x, {x.shape}")


def check_backward_options(
    dtype: DTypeLike, grad_dtype: DTypeLike, weight_gradients: bool, accumulate: bool, has_out: bool
) -> None:
    to_dtype("grad_dtype", grad_dtype, FP8_TYPES)
    check_flags(weight_gradients=weight_gradients)
    check_accumulate(accumulate, dtype, has_out=True)
    if accumulate and not has_out:
        raise ValueError("accumulate is True and out is None or lacks gate_up or down; accumulation adds into both")
    if accumulate and not weight_gradients:
        raise ValueError("accumulate is True and weight_gradients is False; only the weight gradients accumulate")
