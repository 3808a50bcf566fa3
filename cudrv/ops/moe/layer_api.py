"""A whole layer of experts on FP8 weights, forward and backward. docs/experts.md has the details."""

from typing import Any

from cudrv.core.dtypes import BF16, E4M3, DTypeLike
from cudrv.core.validation import check_class, to_count
from cudrv.ops.fp8.activation import ActivationLike, to_activation
from cudrv.ops.fp8.group_spec import Routing
from cudrv.ops.fp8.spec import MAX_ROWS, TILE, Fp8Layout
from cudrv.ops.fp8.tensor import GroupQuantized
from cudrv.ops.gemm.api import add_columnwise_operands, add_rowwise_operands
from cudrv.ops.moe.layer_plan import count_workspace_bytes, plan_moe_backward, plan_moe_forward, plan_moe_forward_train
from cudrv.ops.moe.layer_spec import MoeGradients, MoeSaved
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.protocols import Operand, StreamLike

_ROUTING_FIELDS = "sizes", "starts", "source_rows", "destinations", "row_weights"
_GRADIENT_FIELDS = "x", "routing_weights", "gate_up", "down"


def moe_forward(
    x: Operand,
    expert_ids: Operand,
    routing_weights: Operand,
    gate_up: GroupQuantized,
    down: GroupQuantized,
    *,
    activation: ActivationLike = "swiglu",
    expert_offset: int | None = None,
    out: Operand | None = None,
    workspace: Operand | None = None,
    stream: StreamLike,
) -> Any:
    """Computes each token's weighted sum of `activation(x @ gate_up[e].T) @ down[e].T` over its experts `e`.

    Args:
        x: [tokens, H] in bfloat16, float16 or float32.
        expert_ids: int32 or int64 [tokens, top_k]. An id of -1 drops that slot.
        routing_weights: [tokens, top_k] in bfloat16, float16 or float32.
        gate_up: [experts, 2I, H] in 2D rowwise blocks, with the gate rows first.
        down: [experts, H, I] in 2D rowwise blocks.
        activation: "swiglu", "geglu" or an Activation.
        expert_offset: If given, the ids are global, and these experts start at this id. Other ranks' ids are dropped.
        out: The array to write, with any row stride.
        workspace: At least `moe_workspace_bytes`.
        stream: The stream to launch on.

    Returns:
        `out`, or a new DeviceArray, in the shape and type of `x`.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: A shape, stride or option is invalid, or an output overlaps another operand.
        InvalidInputError: From a later `numpy()`, `synchronize` or op, if an id is invalid. That token is then NaN.
    """
    operands = _collect_forward_operands(x, expert_ids, routing_weights, gate_up, down, out, workspace)
    options = gate_up.layout, down.layout, activation, expert_offset
    _, allocated = dispatch_op(plan_moe_forward, stream, operands, *options)
    return allocated["out"] if out is None else out


def moe_forward_train(
    x: Operand,
    expert_ids: Operand,
    routing_weights: Operand,
    gate_up: GroupQuantized,
    down: GroupQuantized,
    *,
    activation: ActivationLike = "swiglu",
    expert_offset: int | None = None,
    out: Operand | None = None,
    workspace: Operand | None = None,
    stream: StreamLike,
) -> tuple[Any, MoeSaved[Any]]:
    """`moe_forward`, with the same arguments and the same bits, which also saves what `moe_backward` needs.

    Args:
        x: [tokens, H].
        expert_ids: [tokens, top_k].
        routing_weights: [tokens, top_k].
        gate_up: [experts, 2I, H] in 2D blocks, rowwise and columnwise.
        down: [experts, H, I] in 2D blocks, rowwise and columnwise.

    Returns:
        The result of `moe_forward`, and a MoeSaved.

    Raises:
        TypeError: As for `moe_forward`.
        ValueError: As for `moe_forward`.
        InvalidInputError: As for `moe_forward`.
    """
    operands = _collect_forward_operands(x, expert_ids, routing_weights, gate_up, down, out, workspace)
    options = gate_up.layout, down.layout, activation, expert_offset
    _, allocated = dispatch_op(plan_moe_forward_train, stream, operands, *options)
    routing = Routing(**{name: allocated[f"saved.{name}"] for name in _ROUTING_FIELDS}, alignment=TILE)
    preactivation = allocated["saved.preactivation"]
    saved = MoeSaved(x, routing_weights, gate_up, down, to_activation(activation), routing, preactivation)
    return allocated["out"] if out is None else out, saved


def moe_backward(
    grad_y: Operand,
    saved: MoeSaved[Any],
    *,
    dtype: DTypeLike = BF16,
    grad_dtype: DTypeLike = E4M3,
    weight_gradients: bool = True,
    accumulate: bool = False,
    out: MoeGradients[Any] | None = None,
    workspace: Operand | None = None,
    stream: StreamLike,
) -> MoeGradients[Any]:
    """Computes the gradients of `moe_forward_train`.

    Args:
        grad_y: The gradient of its result: [tokens, H] in bfloat16, float16 or float32.
        saved: Its second result.
        dtype: The type of the weight gradients: bfloat16, float16 or float32.
        grad_dtype: The type to which gradients are quantized: float8_e4m3fn or float8_e5m2.
        weight_gradients: False for frozen experts, which omits the gradients of `gate_up` and `down`.
        accumulate: Whether to add to `out.gate_up` and `out.down`. Requires `dtype=float32`.
        out: The arrays to write, with any outer strides. Those that are None are allocated.
        workspace: At least `moe_workspace_bytes`.
        stream: The stream to launch on.

    Returns:
        A MoeGradients of the arrays in `out` and new DeviceArrays.

    Raises:
        TypeError: An argument has an unsupported type or dtype.
        ValueError: A shape, stride or option is invalid, or an output overlaps another operand.
    """
    check_class("saved", saved, MoeSaved)
    operands = {
        "grad_y": grad_y,
        "saved.x": saved.x,
        "saved.routing_weights": saved.routing_weights,
        "saved.preactivation": saved.preactivation,
        "workspace": workspace,
    }
    operands |= {f"saved.{name}": getattr(saved.routing, name) for name in _ROUTING_FIELDS}
    add_columnwise_operands(operands, "gate_up", saved.gate_up)
    add_columnwise_operands(operands, "down", saved.down)
    if out is not None:
        check_class("out", out, MoeGradients)
        operands |= {f"out.{name}": getattr(out, name) for name in _GRADIENT_FIELDS[: 4 if weight_gradients else 2]}
    options = saved.gate_up.layout, saved.down.layout, saved.activation, dtype, grad_dtype, weight_gradients, accumulate
    _, allocated = dispatch_op(plan_moe_backward, stream, operands, *options)
    results = operands | allocated
    return MoeGradients(*(results.get(f"out.{name}") for name in _GRADIENT_FIELDS))


def moe_workspace_bytes(
    tokens: int, top_k: int, gate_up: GroupQuantized | Fp8Layout, down: GroupQuantized | Fp8Layout
) -> int:
    """Computes the workspace of the layer for up to this many tokens. Needs no GPU.

    Args:
        tokens: The most rows of `x`.
        top_k: The experts per token.
        gate_up: The weights, or their layout. If both weights have columnwise codes, the size covers training too.
        down: Likewise.

    Returns:
        A size in bytes.

    Raises:
        TypeError: A count is not an integer, or a weight is not quantized.
        ValueError: A count or a shape is invalid.
    """
    routing_shape = to_count("tokens", tokens, MAX_ROWS, minimum=0), to_count("top_k", top_k, MAX_ROWS, minimum=0)
    return count_workspace_bytes(routing_shape, _get_layout("gate_up", gate_up), _get_layout("down", down))


def _get_layout(name: str, weight: GroupQuantized | Fp8Layout) -> Fp8Layout:
    if isinstance(weight, Fp8Layout):
        return weight
    check_class(name, weight, GroupQuantized)
    return weight.layout


def _collect_forward_operands(
    x: Operand,
    expert_ids: Operand,
    routing_weights: Operand,
    gate_up: GroupQuantized,
    down: GroupQuantized,
    out: Operand | None,
    workspace: Operand | None,
) -> dict[str, Any]:
    operands = {
        "x": x,
        "expert_ids": expert_ids,
        "routing_weights": routing_weights,
        "out": out,
        "workspace": workspace,
    }
    add_rowwise_operands(operands, "gate_up", gate_up)
    add_rowwise_operands(operands, "down", down)
    return operands
