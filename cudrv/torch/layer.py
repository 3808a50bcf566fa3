"""The expert layer on tensors.

The training op also takes the unquantized weights. It never reads them, but autograd gives them their gradients.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudrv.core.dtypes import FLOAT_TYPES, FP8_TYPES, DTypeLike
from cudrv.core.validation import check_class
from cudrv.ops.fp8.activation import Activation, ActivationLike, to_activation
from cudrv.ops.fp8.spec import DIRECTIONS, TILE
from cudrv.ops.fp8.tensor import GroupQuantized
from cudrv.ops.moe import layer_api
from cudrv.ops.moe.layer_spec import (
    LayerShape,
    MoeGradients,
    MoeSaved,
    check_backward_options,
    check_layer_gradient,
    infer_layer_shape,
)
from cudrv.ops.moe.spec import make_routing_specs
from cudrv.runtime.dispatch import TensorStream
from cudrv.torch.library import Gradient, define_mutating_op, define_op, get_direct_stream, needs_gradient, register_op
from cudrv.torch.quantized import (
    decode_layout,
    flatten_quantized,
    format_quantized_parameters,
    get_codes,
    unflatten_quantized,
)
from cudrv.torch.routing import flatten_routing, unflatten_routing
from cudrv.torch.tensors import make_fake_result, make_spec, to_torch_dtype


class _Experts(NamedTuple):
    """The weights and the activation, as in the schemas."""

    gate_up: list[Tensor]
    gate_up_layout: list[int]
    down: list[Tensor]
    down_layout: list[int]
    activation: str
    limit: float | None
    slope: float
    up_bias: float


_EXPERT_PARAMETERS = (
    f"{format_quantized_parameters('gate_up', 'down')}, str activation, float? limit, float slope, float up_bias"
)
_EXPERT_ARGUMENT_COUNT = len(_Experts._fields)
_FORWARD_PARAMETERS = f"Tensor x, Tensor expert_ids, Tensor routing_weights, int? expert_offset, {_EXPERT_PARAMETERS}"
_BACKWARD_PARAMETERS = (
    "Tensor grad_y, Tensor x, Tensor routing_weights, Tensor[] routing, Tensor preactivation, ScalarType dtype, "
    f"ScalarType grad_dtype, bool weight_gradients, bool accumulate, {_EXPERT_PARAMETERS}"
)


def moe_forward(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    gate_up: GroupQuantized,
    down: GroupQuantized,
    *,
    activation: ActivationLike = "swiglu",
    expert_offset: int | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`cudrv.moe_forward` on tensors, differentiable in `x` and `routing_weights`.

    Args:
        x: [tokens, H] in bfloat16, float16 or float32.
        expert_ids: int32 or int64 [tokens, top_k]. An id of -1 drops that slot.
        routing_weights: [tokens, top_k] in bfloat16, float16 or float32.
        gate_up: A 2D GroupQuantized of tensors, [experts, 2I, H]. Gradients need its columnwise codes too.
        down: Likewise, [experts, H, I].
        activation: "swiglu", "geglu" or a `cudrv.Activation`.
        expert_offset: As in `route`.
        out: Receives the result, without autograd. Allocated if None.
        workspace: Unused. The workspace comes from PyTorch's allocator.

    Returns:
        A tensor of the shape and type of `x`.

    Raises:
        TypeError: A tensor is not on a GPU, or has an unsupported dtype.
        ValueError: A shape, a layout or an option is invalid.
        InvalidInputError: As for `cudrv.moe_forward`.
    """
    if out is None:
        return apply_layer(x, expert_ids, routing_weights, gate_up, down, activation, expert_offset)
    _forward_out(x, expert_ids, routing_weights, expert_offset, *_flatten_experts(gate_up, down, activation), out)
    return out


def apply_layer(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    gate_up: GroupQuantized,
    down: GroupQuantized,
    activation: ActivationLike,
    expert_offset: int | None,
    parameters: Sequence[Tensor | None] = (None, None),
) -> Tensor:
    """`moe_forward`. `parameters` are the tensors from which `gate_up` and `down` were quantized."""
    inputs = x, expert_ids, routing_weights
    if needs_gradient(x, routing_weights, *parameters):
        return _forward_train(*inputs, expert_offset, *_flatten_experts(gate_up, down, activation), *parameters)[0]
    if (stream := get_direct_stream(*inputs, get_codes("gate_up", gate_up), get_codes("down", down))) is not None:
        return layer_api.moe_forward(
            *inputs, gate_up, down, activation=activation, expert_offset=expert_offset, stream=stream
        )
    return _forward(*inputs, expert_offset, *_flatten_experts(gate_up, down, activation))


def moe_forward_train(
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    gate_up: GroupQuantized,
    down: GroupQuantized,
    *,
    activation: ActivationLike = "swiglu",
    expert_offset: int | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> tuple[Tensor, MoeSaved[Tensor]]:
    """`cudrv.moe_forward_train` on tensors, for a backward pass of your own. It takes the arguments of `moe_forward`.

    Returns:
        The result of `moe_forward`, and a MoeSaved of tensors for `moe_backward`.

    Raises:
        TypeError: A tensor is not on a GPU, or has an unsupported dtype.
        ValueError: A shape, a layout or an option is invalid.
        InvalidInputError: As for `cudrv.moe_forward`.
    """
    inputs = x, expert_ids, routing_weights
    codes = get_codes("gate_up", gate_up), get_codes("down", down)
    if out is None and (stream := get_direct_stream(*inputs, *codes)) is not None:
        return layer_api.moe_forward_train(
            *inputs, gate_up, down, activation=activation, expert_offset=expert_offset, stream=stream
        )
    activation = to_activation(activation)
    arguments = *inputs, expert_offset, *_flatten_experts(gate_up, down, activation)
    if out is None:
        out, preactivation, *routing = _forward_train(*arguments, None, None)
    else:
        preactivation, *routing = _forward_train_out(*arguments, out)
    return out, MoeSaved(x, routing_weights, gate_up, down, activation, unflatten_routing(routing, TILE), preactivation)


def moe_backward(
    grad_y: Tensor,
    saved: MoeSaved[Tensor],
    *,
    dtype: DTypeLike = torch.bfloat16,
    grad_dtype: DTypeLike = torch.float8_e4m3fn,
    weight_gradients: bool = True,
    accumulate: bool = False,
    out: MoeGradients[Tensor] | None = None,
    workspace: Tensor | None = None,
) -> MoeGradients[Tensor]:
    """`cudrv.moe_backward` on tensors. It has no backward pass of its own.

    Args:
        grad_y: [tokens, H] in bfloat16, float16 or float32.
        saved: From `moe_forward_train`.
        dtype: The weight gradients' type: bfloat16, float16 or float32.
        grad_dtype: The FP8 type of the quantized gradients.
        weight_gradients: Whether to compute the gradients of `gate_up` and `down`.
        accumulate: Whether to add into `out.gate_up` and `out.down`. It needs `dtype=torch.float32`.
        out: The tensors to write. Those that are None are allocated.
        workspace: Unused. The workspace comes from PyTorch's allocator.

    Returns:
        A MoeGradients of tensors.

    Raises:
        TypeError: A tensor is not on a GPU, or has an unsupported dtype.
        ValueError: A shape or an option is invalid.
    """
    check_class("saved", saved, MoeSaved)
    tensors = grad_y, saved.x, saved.routing_weights
    if out is None and (stream := get_direct_stream(*tensors, saved.preactivation)) is not None:
        return layer_api.moe_backward(
            grad_y, saved, dtype=dtype, grad_dtype=grad_dtype, weight_gradients=weight_gradients,
            accumulate=accumulate, stream=stream,
        )  # fmt: skip
    arguments = (
        *tensors, flatten_routing(saved.routing), saved.preactivation, to_torch_dtype(dtype, FLOAT_TYPES),
        to_torch_dtype(grad_dtype, FP8_TYPES), weight_gradients, accumulate,
        *_flatten_experts(saved.gate_up, saved.down, saved.activation),
    )  # fmt: skip
    if out is None:
        return MoeGradients(*_backward(*arguments))
    check_class("out", out, MoeGradients)
    outputs = [_provide_output(out.x, saved.x), _provide_output(out.routing_weights, saved.routing_weights)]
    for output, weight in (out.gate_up, saved.gate_up), (out.down, saved.down):
        if output is None and weight_gradients and not accumulate:
            output = saved.x.new_empty(weight.layout.shape, dtype=to_torch_dtype(dtype, FLOAT_TYPES))
        outputs.append(output if weight_gradients else None)
    _backward_out(*arguments, *outputs)
    return MoeGradients(*outputs)


def _provide_output(output: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(like.shape) if output is None else output


def _flatten_experts(gate_up: GroupQuantized, down: GroupQuantized, activation: ActivationLike) -> _Experts:
    get_codes("gate_up", gate_up)
    get_codes("down", down)
    activation = to_activation(activation)
    activation_fields = activation.name, activation.limit, activation.slope, activation.up_bias
    return _Experts._make((*flatten_quantized(gate_up), *flatten_quantized(down), *activation_fields))


def _unflatten_experts(values: Sequence[Any]) -> tuple[GroupQuantized, GroupQuantized, Activation]:
    """`values` start with the fields of _Experts."""
    activation = _get_cached_activation(*values[4:_EXPERT_ARGUMENT_COUNT])
    return unflatten_quantized(*values[:2]), unflatten_quantized(*values[2:4]), activation


_get_cached_activation = functools.lru_cache(maxsize=64)(Activation)


def _call_forward(function: Callable[..., Any], stream: TensorStream, values: Sequence[Any], out: Tensor | None) -> Any:
    """`values` start with the arguments of _FORWARD_PARAMETERS."""
    x, expert_ids, routing_weights, expert_offset, *experts = values
    gate_up, down, activation = _unflatten_experts(experts)
    options = {"activation": activation, "expert_offset": expert_offset, "out": out}
    return function(x, expert_ids, routing_weights, gate_up, down, **options, stream=stream)


def _run_forward(stream: TensorStream, *values: Any) -> Tensor:
    out = values[-1] if isinstance(values[-1], Tensor) else None
    return _call_forward(layer_api.moe_forward, stream, values, out)


def _run_forward_train(stream: TensorStream, *values: Any) -> list[Tensor]:
    y, saved = _call_forward(layer_api.moe_forward_train, stream, values, None)
    return [y, saved.preactivation, *flatten_routing(saved.routing)]


def _run_forward_train_out(stream: TensorStream, *values: Any) -> tuple[Tensor, ...]:
    _, saved = _call_forward(layer_api.moe_forward_train, stream, values, values[-1])
    return saved.preactivation, *flatten_routing(saved.routing)


def _run_backward(stream: TensorStream, *values: Any) -> list[Tensor]:
    grad_y, x, routing_weights, routing, preactivation, dtype, grad_dtype, weight_gradients, accumulate, *rest = values
    saved = MoeSaved(x, routing_weights, *_unflatten_experts(rest), unflatten_routing(routing, TILE), preactivation)
    outputs = rest[_EXPERT_ARGUMENT_COUNT:]
    gradients = layer_api.moe_backward(
        grad_y, saved, dtype=dtype, grad_dtype=grad_dtype, weight_gradients=weight_gradients, accumulate=accumulate,
        out=MoeGradients(*outputs) if outputs else None, stream=stream,
    )  # fmt: skip
    weight_results = [gradients.gate_up, gradients.down] if weight_gradients else []
    return [gradients.x, gradients.routing_weights, *weight_results]


def _infer_shape(inputs: Sequence[Tensor], values: Sequence[Any], directions: Sequence[str]) -> LayerShape:
    """`inputs` are `x`, the ids and the routing weights. `values` start with the fields of _Experts."""
    experts = _Experts._make(values[:_EXPERT_ARGUMENT_COUNT])
    x, expert_ids, routing_weights = map(make_spec, inputs)
    layouts = decode_layout(*experts.gate_up_layout), decode_layout(*experts.down_layout)
    return infer_layer_shape(x, expert_ids, routing_weights, *layouts, directions)


def _fake_forward(*values: Any) -> Tensor:
    x = values[0]
    _infer_shape(values[:3], values[4:], ("rowwise",))
    return x.new_empty(x.shape)


def _fake_forward_train(*values: Any) -> list[Tensor]:
    x = values[0]
    shape = _infer_shape(values[:3], values[4:], DIRECTIONS)
    specs = make_routing_specs((shape.token_count, shape.top_k), shape.expert_count, TILE, is_weighted=True)
    preactivation = x.new_empty((*specs["row_weights"].shape, 2 * shape.intermediate_size), dtype=torch.bfloat16)
    return [x.new_empty(x.shape), preactivation, *(make_fake_result(x, spec) for spec in specs.values())]


def _fake_backward(*values: Any) -> list[Tensor]:
    grad_y, x, routing_weights, routing, _, dtype, grad_dtype, weight_gradients, accumulate, *rest = values
    _infer_shape((x, unflatten_routing(routing, TILE).destinations, routing_weights), rest, ("columnwise",))
    check_layer_gradient(make_spec(grad_y), make_spec(x))
    check_backward_options(dtype, grad_dtype, weight_gradients, accumulate, has_out=False)
    experts = _Experts._make(rest)
    layouts = (experts.gate_up_layout, experts.down_layout) if weight_gradients else ()
    weight_results = [x.new_empty(decode_layout(*layout).shape, dtype=dtype) for layout in layouts]
    return [x.new_empty(x.shape), routing_weights.new_empty(routing_weights.shape), *weight_results]


def _save_layer(ctx: Any, results: list[Tensor], *values: Any) -> None:
    x, _, routing_weights, _, *fields, gate_up_parameter, down_parameter = values
    experts = _Experts._make(fields)
    _, preactivation, *routing = results
    ctx.mark_non_differentiable(preactivation, *routing)
    # Otherwise autograd would allocate a gradient of zeros for each of those.
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, routing_weights, preactivation, *routing, *experts.gate_up, *experts.down)
    ctx.list_lengths = len(routing), len(experts.gate_up), len(experts.down)
    ctx.experts = experts._replace(gate_up=[], down=[])
    dtypes = {parameter.dtype for parameter in (gate_up_parameter, down_parameter) if parameter is not None}
    # Autograd casts a gradient to the type of its parameter.
    ctx.weight_dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32


def _compute_layer_gradients(ctx: Any, grad_y: Tensor | None, *unused_grads: Any) -> list[Tensor | None]:
    # The last input is the dispatch keyset.
    *needs_gradients, _ = ctx.needs_input_grad
    gradients: list[Tensor | None] = [None] * len(needs_gradients)
    if grad_y is None:
        return gradients
    saved_tensors = iter(ctx.saved_tensors)
    x, routing_weights, preactivation = itertools.islice(saved_tensors, 3)
    routing, gate_up, down = (list(itertools.islice(saved_tensors, length)) for length in ctx.list_lengths)
    weight_gradients = any(needs_gradients[-2:])
    arguments = (
        grad_y, x, routing_weights, routing, preactivation, ctx.weight_dtype, torch.float8_e4m3fn, weight_gradients,
        False, *ctx.experts._replace(gate_up=gate_up, down=down),
    )  # fmt: skip
    stream = get_direct_stream(grad_y, x, routing_weights, preactivation)
    results = _backward(*arguments) if stream is None else _run_backward(stream, *arguments)
    for index, result in zip((0, 2, -2, -1), results, strict=False):
        gradients[index] = result if needs_gradients[index] else None
    return gradients


_forward, _forward_out = define_op("moe_forward", _FORWARD_PARAMETERS, "Tensor", _run_forward, _fake_forward)
_forward_train = register_op(
    "moe_forward_train",
    f"({_FORWARD_PARAMETERS}, Tensor? gate_up_parameter, Tensor? down_parameter) -> Tensor[]",
    _run_forward_train,
    _fake_forward_train,
    Gradient(_save_layer, _compute_layer_gradients),
)
# PyTorch can functionalize a mutating op only if each of its results is a single tensor.
_forward_train_out = register_op(
    "moe_forward_train_out",
    f"({_FORWARD_PARAMETERS}, Tensor(a!) out) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_forward_train_out,
    lambda *values: tuple(_fake_forward_train(*values)[1:]),
)
_backward = register_op("moe_backward", f"({_BACKWARD_PARAMETERS}) -> Tensor[]", _run_backward, _fake_backward)
_backward_out = define_mutating_op(
    "moe_backward_out",
    f"{_BACKWARD_PARAMETERS}, Tensor(a!)? grad_x, Tensor(b!)? grad_routing_weights, Tensor(c!)? grad_gate_up, "
    "Tensor(d!)? grad_down",
    _run_backward,
)
