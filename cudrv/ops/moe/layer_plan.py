"""The plans of the expert layer. Each joins the plans of the ops that it consists of."""

import dataclasses
from collections.abc import Iterable

from cudrv.core.array_spec import ArraySpec, Shape
from cudrv.core.dtypes import BF16, E4M3, F32, FLOAT_TYPES, I32, DTypeLike
from cudrv.core.kernel_source import read_constant
from cudrv.core.plan import DeviceProperties, Launch, Plan
from cudrv.core.plan_builder import PlanBuilder, Planner
from cudrv.core.plan_composer import Buffer, PlanComposer, select_buffers
from cudrv.core.symbolic import maximum
from cudrv.core.validation import to_dtype
from cudrv.ops.fp8.activation import Activation, ActivationLike, to_activation
from cudrv.ops.fp8.group_spec import ALIGNMENTS, HostGroups
from cudrv.ops.fp8.quantize_plan import plan_group_quantize
from cudrv.ops.fp8.spec import DEFAULT_SCALE_LAYOUT, DIRECTIONS, TILE, Fp8Layout
from cudrv.ops.gemm.heuristics import select_activated_config
from cudrv.ops.gemm.launches import Factor, ProductHints, check_factor
from cudrv.ops.gemm.plan import (
    plan_activated_gemm,
    plan_group_gemm,
    plan_group_gemm_dgrad,
    plan_group_gemm_wgrad,
)
from cudrv.ops.moe.activation_plan import plan_activation_backward
from cudrv.ops.moe.combine_plan import plan_combine_rows
from cudrv.ops.moe.layer_spec import LayerShape, check_backward_options, check_layer_gradient, infer_layer_shape
from cudrv.ops.moe.plan import plan_route
from cudrv.ops.moe.route_tokens_plan import can_route_tokens, plan_route_tokens
from cudrv.ops.moe.spec import make_routing_specs, to_expert_offset

INVALID_DESTINATION = read_constant("moe/slots.cuh", "kInvalidDestination")
# The routed rows take 3 bytes an element, as the first GEMM's input and the second's output. So many fit in L2.
MAX_RETAINED_ROW_ELEMENTS = 4 << 20


@dataclasses.dataclass(frozen=True)
class _Quantized:
    """A quantized tensor of the joined plan. `buffers` has the keys of `layout.buffers`."""

    layout: Fp8Layout
    buffers: dict[str, Buffer]

    def to_operands(self, name: str) -> dict[str, Buffer]:
        return {f"{name}.{key}": buffer for key, buffer in self.buffers.items()}

    def with_rows_of(self, other: "_Quantized") -> "_Quantized":
        """A tensor from padded input has lost its real row count, from which a GEMM selects its tiles."""
        shape = other.layout.row_count, self.layout.column_count
        return _Quantized(dataclasses.replace(self.layout, shape=shape, input_is_padded=False), self.buffers)


def plan_moe_forward(
    builder: PlanBuilder, gate_up: Fp8Layout, down: Fp8Layout, activation: ActivationLike, expert_offset: int | None
) -> list[Launch]:
    _declare_forward(builder, gate_up, down, ["rowwise"])
    return _compose_forward(builder, gate_up, down, to_activation(activation), expert_offset, is_training=False)


def plan_moe_forward_train(
    builder: PlanBuilder, gate_up: Fp8Layout, down: Fp8Layout, activation: ActivationLike, expert_offset: int | None
) -> list[Launch]:
    shape = _declare_forward(builder, gate_up, down, DIRECTIONS)
    for name, spec in make_saved_specs(shape).items():
        builder.declare_written(f"saved.{name}", spec)
    return _compose_forward(builder, gate_up, down, to_activation(activation), expert_offset, is_training=True)


def plan_moe_backward(
    builder: PlanBuilder,
    gate_up: Fp8Layout,
    down: Fp8Layout,
    activation: ActivationLike,
    dtype: DTypeLike,
    grad_dtype: DTypeLike,
    weight_gradients: bool,
    accumulate: bool,
) -> list[Launch]:
    has_weight_outputs = builder.has_operand("out.gate_up") and builder.has_operand("out.down")
    check_backward_options(dtype, grad_dtype, weight_gradients, accumulate, has_weight_outputs)
    _declare_backward(builder, gate_up, down, dtype, weight_gradients, accumulate)
    composer = PlanComposer(builder)
    sizes = composer.get_operand("saved.sizes")
    gather = {"group_sizes": sizes, "gather": composer.get_operand("saved.source_rows")}
    destinations = composer.get_operand("saved.destinations")

    operands = {"x": composer.get_operand("grad_y"), **gather}
    if not weight_gradients:
        operands |= {"group_starts": composer.get_operand("saved.starts"), "destinations": destinations}
    grad_rows = _add_quantize(composer, operands, HostGroups(), grad_dtype, columnwise=weight_gradients)
    grad_activation = _add_dgrad(composer, grad_rows, _Quantized(down, composer.get_operands("down")))

    operands = {
        "preactivation": composer.get_operand("saved.preactivation"),
        "grad": grad_activation,
        "row_weights": composer.get_operand("saved.row_weights"),
        "group_sizes": sizes,
        "destinations": destinations,
        "grad_weights": composer.get_operand("out.routing_weights"),
    }
    weight_dtype = builder.get_input("out.routing_weights").dtype
    options = to_activation(activation), grad_dtype, weight_gradients, weight_dtype
    layouts, allocated = composer.add_step(plan_activation_backward, operands, *options)
    grad_preactivation = _Quantized(layouts[0], select_buffers(allocated, "grad_preactivation") | {"sizes": sizes})
    grad_preactivation = grad_preactivation.with_rows_of(grad_rows)

    rows = _add_dgrad(composer, grad_preactivation, _Quantized(gate_up, composer.get_operands("gate_up")))
    _add_combine(composer, rows, destinations, None, composer.get_operand("out.x"))
    if weight_gradients:
        activations = _Quantized(layouts[1], select_buffers(allocated, "activation") | {"sizes": sizes})
        _add_wgrad(composer, grad_rows, activations, composer.get_operand("out.down"), accumulate)
        operands = {"x": composer.get_operand("saved.x"), **gather}
        tokens = _add_quantize(composer, operands, HostGroups(), rowwise=False, columnwise=True)
        _add_wgrad(composer, grad_preactivation, tokens, composer.get_operand("out.gate_up"), accumulate)
    return composer.finish()


def count_workspace_bytes(routing_shape: Shape, gate_up: Fp8Layout, down: Fp8Layout) -> int:
    """The largest workspace of the plans that these weights allow, for any dtypes and any alignment of `x`."""
    x = ArraySpec.dense((routing_shape[0], gate_up.column_count), BF16)
    expert_ids, routing_weights = (ArraySpec.dense(routing_shape, dtype) for dtype in (I32, F32))
    operands = {"x": x, "expert_ids": expert_ids, "routing_weights": routing_weights}
    for name, layout in ("gate_up", gate_up), ("down", down):
        operands |= {f"{name}.{key}": spec for key, spec in layout.buffers.items()}

    def build_plan(planner: Planner, *options: object) -> Plan:
        return PlanBuilder(operands, DeviceProperties()).build(planner, (gate_up, down, "swiglu", *options))

    plans = [build_plan(plan_moe_forward, None)]
    operands["x"] = x._replace(aligned=False)
    plans.append(build_plan(plan_moe_forward, None))
    operands["x"] = x
    if gate_up.directions == down.directions == DIRECTIONS:
        plans.append(build_plan(plan_moe_forward_train, None))
        operands |= {name: spec for name, spec in plans[-1].operands.items() if name.startswith("saved.")}
        operands |= {"grad_y": x, "saved.x": x, "saved.routing_weights": routing_weights}
        plans += [build_plan(plan_moe_backward, BF16, E4M3, has_weights, False) for has_weights in (False, True)]
    return maximum(*(plan.operands["workspace"].nbytes for plan in plans))


def make_saved_specs(shape: LayerShape) -> dict[str, ArraySpec]:
    """The arrays that `moe_forward_train` writes for the backward pass: those of a Routing, and the preactivation."""
    specs = make_routing_specs((shape.token_count, shape.top_k), shape.expert_count, TILE, is_weighted=True)
    preactivation_shape = specs["row_weights"].size, 2 * shape.intermediate_size
    return specs | {"preactivation": ArraySpec.dense(preactivation_shape, BF16)}


def _declare_forward(
    builder: PlanBuilder, gate_up: Fp8Layout, down: Fp8Layout, directions: Iterable[str]
) -> LayerShape:
    x, expert_ids, routing_weights = map(builder.get_input, ("x", "expert_ids", "routing_weights"))
    shape = infer_layer_shape(x, expert_ids, routing_weights, gate_up, down, directions)
    check_factor(builder, Factor("gate_up", gate_up, "rowwise"))
    check_factor(builder, Factor("down", down, "rowwise"))
    builder.declare_output("out", x.shape, x.dtype)
    return shape


def _declare_backward(
    builder: PlanBuilder,
    gate_up: Fp8Layout,
    down: Fp8Layout,
    dtype: DTypeLike,
    weight_gradients: bool,
    accumulate: bool,
) -> None:
    x, destinations, routing_weights = map(
        builder.get_input, ("saved.x", "saved.destinations", "saved.routing_weights")
    )
    shape = infer_layer_shape(x, destinations, routing_weights, gate_up, down, ["columnwise"])
    check_layer_gradient(builder.get_input("grad_y"), x)
    for name, expected in make_saved_specs(shape).items():
        builder.get_stored_buffer(f"saved.{name}", expected)
    builder.declare_output("out.x", x.shape, x.dtype)
    builder.declare_output("out.routing_weights", routing_weights.shape, routing_weights.dtype)
    for name, layout in ("gate_up", gate_up), ("down", down):
        check_factor(builder, Factor(name, layout, "columnwise"))
        if weight_gradients:
            builder.declare_output(f"out.{name}", layout.shape, to_dtype("dtype", dtype, FLOAT_TYPES), accumulate)


def _compose_forward(
    builder: PlanBuilder,
    gate_up: Fp8Layout,
    down: Fp8Layout,
    activation: Activation,
    expert_offset: int | None,
    is_training: bool,
) -> list[Launch]:
    composer = PlanComposer(builder)
    routes_in_one_launch = not is_training and can_route_tokens(builder.get_input("x"), builder.get_input("expert_ids"))
    if routes_in_one_launch:
        tokens, destinations = _add_route_tokens(composer, gate_up.num_groups, expert_offset)
    else:
        tokens, destinations = _add_route_and_quantize(composer, gate_up.num_groups, expert_offset, is_training)

    retains_rows = tokens.layout.row_count * tokens.layout.column_count <= MAX_RETAINED_ROW_ELEMENTS
    early_hints = ProductHints(True, retains_rows, to_expert_offset(expert_offset) or 0)
    # Reading the sizes early needs a launch between the GEMM and the one that writes them.
    first_hints = early_hints._replace(reads_weights_early=not routes_in_one_launch)
    sizes = tokens.buffers["sizes"]
    preactivation = composer.get_operand("saved.preactivation") if is_training else None
    gate_up_weight = _Quantized(gate_up, composer.get_operands("gate_up"))
    if config := select_activated_config(tokens.layout, gate_up.shape[-2], builder.properties):
        operands = {**tokens.to_operands("a"), **gate_up_weight.to_operands("w"), "out": preactivation}
        expert_ids = composer.get_operand("expert_ids")
        counts_sizes = routes_in_one_launch and config.counts_sizes and expert_ids.spec.is_contiguous
        operands["group_ids"] = expert_ids if counts_sizes else None
        hints = early_hints if counts_sizes else first_hints
        options = tokens.layout, gate_up, activation, config, hints
        layout, allocated = composer.add_step(plan_activated_gemm, operands, *options)
        activations = _Quantized(layout, select_buffers(allocated, "activation") | {"sizes": sizes})
    else:
        preactivation = _add_gemm(composer, tokens, gate_up_weight, preactivation, first_hints)
        groups = HostGroups(None, True, tokens.layout.alignment)
        activations = _add_quantize(composer, {"x": preactivation, "group_sizes": sizes}, groups, activation=activation)
        activations = activations.with_rows_of(tokens)
    rows = _add_gemm(composer, activations, _Quantized(down, composer.get_operands("down")), None, early_hints)
    _add_combine(composer, rows, destinations, composer.get_operand("routing_weights"), composer.get_operand("out"))
    return composer.finish()


def _add_route_tokens(
    composer: PlanComposer, expert_count: int, expert_offset: int | None
) -> tuple[_Quantized, Buffer]:
    """Returns the quantized rows and the destinations."""
    operands = {name: composer.get_operand(name) for name in ("x", "expert_ids")}
    layout, allocated = composer.add_step(plan_route_tokens, operands, expert_count, expert_offset)
    return _Quantized(layout, select_buffers(allocated, "out")), allocated["destinations"]


def _add_route_and_quantize(
    composer: PlanComposer, expert_count: int, expert_offset: int | None, is_training: bool
) -> tuple[_Quantized, Buffer]:
    """The same results from the separate ops. In training, `route` writes the saved Routing."""
    operands = {"expert_ids": composer.get_operand("expert_ids")}
    routing = composer.get_operands("saved")
    routing.pop("preactivation", None)
    if is_training:
        operands["weights"] = composer.get_operand("routing_weights")
        operands |= {f"out.{name}": buffer for name, buffer in routing.items()}
    # The backward pass quantizes columnwise, in whole tiles.
    alignment = TILE if is_training else min(ALIGNMENTS)
    options = expert_count, alignment, alignment if is_training else None, expert_offset, INVALID_DESTINATION
    _, allocated = composer.add_step(plan_route, operands, *options)
    routing |= select_buffers(allocated, "out")

    operands = {
        "x": composer.get_operand("x"),
        "group_sizes": routing["sizes"],
        "group_starts": routing["starts"],
        "gather": routing["source_rows"],
        "destinations": routing["destinations"],
    }
    return _add_quantize(composer, operands, HostGroups(alignment=alignment)), routing["destinations"]


def _add_quantize(
    composer: PlanComposer,
    operands: dict[str, Buffer],
    host_groups: HostGroups,
    dtype: DTypeLike = E4M3,
    rowwise: bool = True,
    columnwise: bool = False,
    activation: Activation | None = None,
) -> _Quantized:
    """The result has the input's sizes and not its own copy, so a GEMM can read them before this step has ended."""
    options = host_groups, "1d", rowwise, columnwise, dtype, False, 0.0, False, activation, None, DEFAULT_SCALE_LAYOUT
    layout, allocated = composer.add_step(plan_group_quantize, operands, *options, None)
    return _Quantized(layout, select_buffers(allocated, "out") | {"sizes": operands["group_sizes"]})


def _add_gemm(
    composer: PlanComposer, rows: _Quantized, weight: _Quantized, out: Buffer | None, hints: ProductHints
) -> Buffer:
    operands = {**rows.to_operands("a"), **weight.to_operands("w"), "out": out}
    _, allocated = composer.add_step(plan_group_gemm, operands, rows.layout, weight.layout, BF16, hints)
    return out or allocated["out"]


def _add_dgrad(composer: PlanComposer, grad: _Quantized, weight: _Quantized) -> Buffer:
    operands = grad.to_operands("g") | weight.to_operands("w")
    _, allocated = composer.add_step(plan_group_gemm_dgrad, operands, grad.layout, weight.layout, BF16)
    return allocated["out"]


def _add_wgrad(composer: PlanComposer, grad: _Quantized, rows: _Quantized, out: Buffer, accumulate: bool) -> None:
    # The gradient of a 2-D weight has no expert axis.
    operands = {**grad.to_operands("g"), **rows.to_operands("a"), "out": out._replace(spec=out.spec.with_rank(3))}
    composer.add_step(plan_group_gemm_wgrad, operands, grad.layout, rows.layout, out.spec.dtype, accumulate)


def _add_combine(
    composer: PlanComposer, rows: Buffer, destinations: Buffer, weights: Buffer | None, out: Buffer
) -> None:
    operands = {"rows": rows, "destinations": destinations, "weights": weights, "out": out}
    composer.add_step(plan_combine_rows, operands, out.spec.dtype, True)
