"""The plan of the expert layer's backward pass through its activation. It is a step of `moe_backward`, not an op."""

from typing import NamedTuple

from cudrv.core.arithmetic import ceil_div
from cudrv.core.array_spec import ArraySpec
from cudrv.core.dtypes import BF16, E4M3, F32, FLOAT_TYPES, I32, DTypeLike
from cudrv.core.kernel_source import read_constant
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import TYPE_NAMES, Launch, Pointer, TensorMap, Variant
from cudrv.core.plan_builder import PlanBuilder
from cudrv.core.plan_composer import PlanComposer
from cudrv.core.symbolic import maximum, minimum
from cudrv.core.validation import to_dtype
from cudrv.ops.fp8.activation import Activation, ActivationLike, to_activation
from cudrv.ops.fp8.group_spec import Grouping, HostGroups
from cudrv.ops.fp8.input_spec import make_layout
from cudrv.ops.fp8.launch_fields import make_activation_fields, make_group_fields, make_output_fields
from cudrv.ops.fp8.quantize_plan import plan_group_quantize
from cudrv.ops.fp8.spec import COLUMN_MULTIPLE, DEFAULT_SCALE_LAYOUT, TILE, Fp8Layout
from cudrv.ops.moe.combine_plan import make_destination_fields, make_float_output_fields
from cudrv.ops.moe.combine_spec import check_destinations

OP_NAME = "moe_backward"
KERNEL_FILE = "moe/activation_backward.cu"
THREAD_COUNT = 32 * read_constant(KERNEL_FILE, "kBlockWarps")
BOX_SHAPE = read_constant(KERNEL_FILE, "kBoxRows"), TILE
SHARED_BYTES = read_constant(KERNEL_FILE, "kSharedBytes")
SUM_THREADS = 128


class ResultLayouts(NamedTuple):
    """The operand `<field>.<key>` is that result's buffer `key`. `activation` is None without weight gradients."""

    grad_preactivation: Fp8Layout
    activation: Fp8Layout | None


def plan_activation_backward(
    builder: PlanBuilder,
    activation: ActivationLike,
    grad_dtype: DTypeLike,
    with_weight_gradients: bool,
    routing_weight_dtype: DTypeLike,
) -> list[Launch]:
    """Reads "preactivation", "grad", "row_weights", "group_sizes" and "destinations", whose rows are in padded order.

    It writes the quantized results of `builder.layout`, a ResultLayouts, and the routing weights' "grad_weights".
    """
    activation = to_activation(activation)
    layouts = builder.layout = _infer_layouts(builder, grad_dtype, with_weight_gradients)
    _declare_outputs(builder, layouts, routing_weight_dtype)
    composer = PlanComposer(builder)
    operands = {name: composer.get_operand(name) for name in builder.operand_names if name != "workspace"}

    # Otherwise a rowwise block of the gradient has columns of both gate and up, which are in different work items.
    fuses_gradient = builder.get_input("grad").shape[1] % TILE == 0
    _, allocated = composer.add_step(_plan_tiles, operands, activation, layouts, fuses_gradient)
    if not fuses_gradient:
        _add_gradient_quantize(composer, activation, layouts.grad_preactivation)
    composer.add_step(_plan_weight_gradients, operands | allocated)
    return composer.finish()


def _infer_layouts(builder: PlanBuilder, grad_dtype: DTypeLike, with_weight_gradients: bool) -> ResultLayouts:
    preactivation, grad, sizes = map(builder.get_input, ("preactivation", "grad", "group_sizes"))
    if len(grad.shape) != 2 or grad.shape[1] == 0 or grad.shape[1] % COLUMN_MULTIPLE:
        raise ValueError(
            f"grad has shape {grad.shape}; it must be [rows, I], I a positive multiple of {COLUMN_MULTIPLE}"
        )
    row_count, column_count = grad.shape
    if preactivation.shape != (row_count, 2 * column_count):
        raise ValueError(f"preactivation has shape {preactivation.shape}; it must be {(row_count, 2 * column_count)}")
    for name, spec in ("preactivation", preactivation), ("grad", grad):
        _check_aligned(name, builder.get_buffer(name, spec.size, [BF16]))
    builder.get_buffer("row_weights", row_count, [F32])
    builder.get_buffer("group_sizes", sizes.size, [I32])

    grouping = Grouping(sizes.size, input_is_padded=True)

    def make_result_layout(spec: ArraySpec, rowwise: bool, dtype: DTypeLike) -> Fp8Layout:
        return make_layout(
            spec.shape, BF16, grouping, "1d", rowwise, with_weight_gradients, dtype, False, DEFAULT_SCALE_LAYOUT
        )

    activation_layout = make_result_layout(grad, False, E4M3) if with_weight_gradients else None
    return ResultLayouts(make_result_layout(preactivation, True, grad_dtype), activation_layout)


def _declare_outputs(builder: PlanBuilder, layouts: ResultLayouts, routing_weight_dtype: DTypeLike) -> None:
    for result_name, layout in layouts._asdict().items():
        for key, expected in layout.buffers.items() if layout else ():
            name = f"{result_name}.{key}"
            builder.declare_written(name, expected)
            _check_aligned(name, builder.get_stored_buffer(name, expected))
    destinations = builder.get_input("destinations")
    check_destinations(destinations)
    dtype = to_dtype("routing_weight_dtype", routing_weight_dtype, FLOAT_TYPES)
    builder.declare_output("grad_weights", destinations.shape, dtype)


def _check_aligned(name: str, spec: ArraySpec) -> None:
    if not spec.aligned:
        raise ValueError(f"{name} is not 16-byte aligned; it must be")


def _plan_tiles(
    builder: PlanBuilder, activation: Activation, layouts: ResultLayouts, fuses_gradient: bool
) -> list[Launch]:
    """The step that writes the activation, "partial_sums" and, if `fuses_gradient`, the gradient."""
    gradient_layout = layouts.grad_preactivation
    row_count, column_count = builder.get_input("grad").shape
    column_tile_count = ceil_div(column_count, TILE)
    builder.declare_written("partial_sums", ArraySpec.dense((column_tile_count, row_count), F32))

    def make_map(name: str) -> TensorMap | None:
        """The driver rejects an empty tensor."""
        view = ArraySpec.dense(builder.get_input(name).shape, BF16)
        return TensorMap(name, view, BOX_SHAPE) if row_count else None

    variant = Variant.from_defines(
        "activation_backward",
        FP8=TYPE_NAMES[gradient_layout.dtype if fuses_gradient else E4M3],
        GRADIENT=fuses_gradient,
        COLUMNWISE=layouts.activation is not None,
    )
    parameters = build_parameters(
        variant.kernel,
        preactivation_map=make_map("preactivation"),
        grad_map=make_map("grad"),
        groups=make_group_fields(OP_NAME, gradient_layout, "group_sizes", builder.get_input("group_sizes")),
        column_count=column_count,
        row_weights=Pointer("row_weights"),
        activation=make_activation_fields(activation),
        gradient_outputs=make_output_fields(builder, gradient_layout, "grad_preactivation"),
        activation_outputs=make_output_fields(builder, layouts.activation, "activation"),
        partial_sums=Pointer("partial_sums"),
    )
    item_count = gradient_layout.row_tile_count * column_tile_count
    block_count = maximum(minimum(item_count, builder.properties.sm_count), 1)
    return [Launch(variant, (block_count,), (THREAD_COUNT,), (parameters,), SHARED_BYTES)]


def _add_gradient_quantize(composer: PlanComposer, activation: Activation, layout: Fp8Layout) -> None:
    operands = {name: composer.get_operand(name) for name in ("grad", "row_weights", "group_sizes")}
    operands["x"] = composer.get_operand("preactivation")
    operands |= {f"out.{key}": buffer for key, buffer in composer.get_operands("grad_preactivation").items()}
    columnwise = "columnwise" in layout.directions
    options = "1d", True, columnwise, layout.dtype, False, 0.0, False, activation, None, DEFAULT_SCALE_LAYOUT, layout
    composer.add_step(plan_group_quantize, operands, HostGroups(None, True, TILE), *options)


def _plan_weight_gradients(builder: PlanBuilder) -> list[Launch]:
    """The step that adds "partial_sums" into "grad_weights"."""
    slot_count = builder.get_input("destinations").size
    if slot_count == 0:
        return []
    column_tile_count, row_count = builder.get_input("partial_sums").shape
    variant = Variant.from_defines("sum_weight_gradients", THREADS=SUM_THREADS)
    parameters = build_parameters(
        variant.kernel,
        partial_sums=Pointer("partial_sums"),
        column_tile_count=column_tile_count,
        destinations=make_destination_fields(builder, OP_NAME, row_count, reports_invalid=False),
        slot_count=slot_count,
        grad_weights=make_float_output_fields(builder, "grad_weights"),
    )
    return [Launch(variant, (ceil_div(slot_count, SUM_THREADS),), (SUM_THREADS,), (parameters,))]
