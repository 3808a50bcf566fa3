"""The expert layer in NumPy, composed from the references of its steps."""

import numpy as np

from cudrv.core.dtypes import BF16, E4M3, F32, DTypeLike
from cudrv.core.validation import check_class
from cudrv.ops.common.rounding import HostArray, round_to
from cudrv.ops.fp8.activation import ActivationLike, to_activation
from cudrv.ops.fp8.activation_reference import gated_activation, gated_activation_backward
from cudrv.ops.fp8.group_spec import Groups, Routing
from cudrv.ops.fp8.reference import GroupQuantized, group_quantize
from cudrv.ops.fp8.spec import DIRECTIONS
from cudrv.ops.gemm.reference import group_gemm, group_gemm_dgrad, group_gemm_wgrad
from cudrv.ops.moe.combine_reference import combine_rows
from cudrv.ops.moe.layer_spec import (
    MoeGradients,
    MoeSaved,
    check_backward_options,
    check_layer_gradient,
    infer_layer_shape,
)
from cudrv.ops.moe.reference import route


def moe_forward(
    x: HostArray,
    expert_ids: HostArray,
    routing_weights: HostArray,
    gate_up: GroupQuantized,
    down: GroupQuantized,
    *,
    activation: ActivationLike = "swiglu",
    expert_offset: int | None = None,
) -> HostArray:
    """`cudrv.moe_forward` on NumPy arrays.

    Args:
        x: [tokens, H] in bfloat16, float16 or float32.
        expert_ids: int32 or int64 [tokens, top_k]. An id of -1 drops that slot.
        routing_weights: [tokens, top_k] in bfloat16, float16 or float32.
        gate_up: 2D rowwise, [experts, 2I, H], with the gate rows first.
        down: 2D rowwise, [experts, H, I].
        activation: "swiglu", "geglu" or an Activation.
        expert_offset: As in `route`.

    Returns:
        An array of the shape and type of `x`.

    Raises:
        TypeError: As in the op.
        ValueError: As in the op, and for an id that the op reports as a device-side error.
    """
    return _run_forward(x, expert_ids, routing_weights, gate_up, down, activation, expert_offset, ("rowwise",))[0]


def moe_forward_train(
    x: HostArray,
    expert_ids: HostArray,
    routing_weights: HostArray,
    gate_up: GroupQuantized,
    down: GroupQuantized,
    *,
    activation: ActivationLike = "swiglu",
    expert_offset: int | None = None,
) -> tuple[HostArray, MoeSaved[HostArray]]:
    """`cudrv.moe_forward_train` on NumPy arrays. It takes the arguments of `moe_forward`, with columnwise weights too.

    Returns:
        The result of `moe_forward`, and the MoeSaved for `moe_backward`.

    Raises:
        TypeError: As in the op.
        ValueError: As in the op, and for an id that the op reports as a device-side error.
    """
    return _run_forward(x, expert_ids, routing_weights, gate_up, down, activation, expert_offset, DIRECTIONS)


def moe_backward(
    grad_y: HostArray,
    saved: MoeSaved[HostArray],
    *,
    dtype: DTypeLike = BF16,
    grad_dtype: DTypeLike = E4M3,
    weight_gradients: bool = True,
    accumulate: bool = False,
    out: MoeGradients[HostArray] | None = None,
) -> MoeGradients[HostArray]:
    """`cudrv.moe_backward` on NumPy arrays.

    Args:
        grad_y: [tokens, H] in bfloat16, float16 or float32.
        saved: From `moe_forward_train`.
        dtype: The weight gradients' type: bfloat16, float16 or float32.
        grad_dtype: The FP8 type of the quantized gradients.
        weight_gradients: Whether to compute the gradients of `gate_up` and `down`.
        accumulate: Whether to add into `out.gate_up` and `out.down`. It needs `dtype=float32`.
        out: Its `gate_up` and `down` are written in place. Its other two arrays are not used.

    Returns:
        The gradients.

    Raises:
        TypeError: As in the op.
        ValueError: As in the op.
    """
    check_class("saved", saved, MoeSaved)
    x, routing, preactivation = saved.x, saved.routing, saved.preactivation
    gate_up, down = saved.gate_up, saved.down
    infer_layer_shape(x, routing.destinations, saved.routing_weights, gate_up.layout, down.layout, ("columnwise",))
    check_layer_gradient(grad_y, x)
    check_backward_options(dtype, grad_dtype, weight_gradients, accumulate, out is not None)

    grad_rows = group_quantize(grad_y, routing, columnwise=True, dtype=grad_dtype)
    groups = grad_rows.groups
    grad_activated = group_gemm_dgrad(grad_rows, down)
    activated = gated_activation(preactivation, saved.activation)
    grad_routing_weights = _gather_row_products(grad_activated, activated, routing)
    grad_values = gated_activation_backward(preactivation, grad_activated, saved.activation, routing.row_weights)
    grad_preactivation = group_quantize(round_to(grad_values, F32), groups, columnwise=True, dtype=grad_dtype)
    grad_x = combine_rows(group_gemm_dgrad(grad_preactivation, gate_up), routing, dtype=x.dtype)
    input_gradients = grad_x, round_to(grad_routing_weights, saved.routing_weights.dtype)
    if not weight_gradients:
        return MoeGradients(*input_gradients)

    def compute_weight_gradient(name: str, g: GroupQuantized, a: GroupQuantized) -> HostArray:
        shape = getattr(saved, name).layout.shape
        target = None if out is None else getattr(out, name)
        if target is None and accumulate:
            raise ValueError(f"out.{name} is None; accumulation needs a float32 array of shape {shape}")
        if target is not None and len(shape) == 2:
            target = target[None]
        return group_gemm_wgrad(g, a, dtype=dtype, accumulate=accumulate, out=target).reshape(shape)

    x_columns = group_quantize(x, routing, rowwise=False, columnwise=True)
    weighted = gated_activation(preactivation, saved.activation, routing.row_weights)
    activated_columns = group_quantize(round_to(weighted, F32), groups, rowwise=False, columnwise=True)
    return MoeGradients(
        *input_gradients,
        compute_weight_gradient("gate_up", grad_preactivation, x_columns),
        compute_weight_gradient("down", grad_rows, activated_columns),
    )


def _run_forward(
    x: HostArray,
    expert_ids: HostArray,
    routing_weights: HostArray,
    gate_up: GroupQuantized,
    down: GroupQuantized,
    activation: ActivationLike,
    expert_offset: int | None,
    directions: tuple[str, ...],
) -> tuple[HostArray, MoeSaved[HostArray]]:
    shape = infer_layer_shape(x, expert_ids, routing_weights, gate_up.layout, down.layout, directions)
    activation = to_activation(activation)
    routing = route(expert_ids, shape.expert_count, weights=routing_weights, expert_offset=expert_offset)
    preactivation = group_gemm(group_quantize(x, routing), gate_up)
    activated = round_to(gated_activation(preactivation, activation), F32)
    rows = group_gemm(group_quantize(activated, Groups(routing.sizes, routing.starts)), down)
    y = combine_rows(rows, routing, routing_weights, dtype=x.dtype)
    return y, MoeSaved(x, routing_weights, gate_up, down, activation, routing, preactivation)


def _gather_row_products(left: HostArray, right: HostArray, routing: Routing[HostArray]) -> HostArray:
    """float64 [tokens, top_k]: the dot product of each slot's two rows, and 0 for a dropped slot."""
    products = np.zeros(routing.destinations.shape)
    is_routed = routing.destinations >= 0
    rows = routing.destinations[is_routed]
    with np.errstate(all="ignore"):
        products[is_routed] = np.vecdot(left[rows].astype(np.float64), right[rows])
    return products
