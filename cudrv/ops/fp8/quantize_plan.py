"""The plan of `group_quantize`."""

from cudrv.core.arithmetic import ceil_div
from cudrv.core.array_spec import ArraySpec
from cudrv.core.dtypes import F32, I32, INDEX_TYPES, DType, DTypeLike
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import TYPE_NAMES, Launch, Pointer, TensorMap, Variant
from cudrv.core.plan_builder import PlanBuilder, with_variable_options
from cudrv.core.symbolic import maximum, minimum
from cudrv.ops.fp8 import heuristics
from cudrv.ops.fp8.activation import Activation, ActivationLike
from cudrv.ops.fp8.group_spec import Grouping, HostGroups, check_routed_tokens, make_grouping
from cudrv.ops.fp8.input_spec import (
    check_out_layout,
    check_scalar_options,
    infer_quantized_shape,
    make_layout,
    resolve_activation,
)
from cudrv.ops.fp8.launch_fields import (
    INVALID_GATHER_INDEX,
    Fields,
    can_tile_with_tma,
    make_activation_fields,
    make_batched_view,
    make_float_array_fields,
    make_group_fields,
    make_output_fields,
    make_rowwise_map,
    make_scale_config_fields,
)
from cudrv.ops.fp8.scatter_plan import can_scatter, make_scatter_launches
from cudrv.ops.fp8.spec import TILE, Fp8Layout


@with_variable_options("host_groups", "out_layout")
def plan_group_quantize(
    builder: PlanBuilder,
    host_groups: HostGroups,
    block: str,
    rowwise: bool,
    columnwise: bool,
    dtype: DTypeLike,
    pow2_scales: bool,
    epsilon: float,
    dbias: bool,
    activation: ActivationLike | None,
    alignment: int | None,
    scale_layout: str,
    out_layout: Fp8Layout | None,
) -> list[Launch]:
    """`out_layout` is None unless the caller gave `out`."""
    check_scalar_options(pow2_scales, epsilon, dbias, builder.has_operand("noop"))
    if builder.has_operand("noop") and out_layout is None:
        raise ValueError("noop was given without out; skipping the work would leave new buffers uninitialized")
    x = builder.get_input("x")
    gather, row_weights, grad = map(builder.get_optional_input, ("gather", "row_weights", "grad"))
    activation = resolve_activation(activation, grad is not None)
    shape = infer_quantized_shape(x, block, activation, gather, row_weights, grad)
    grouping = make_grouping(shape, host_groups, builder.get_optional_input("group_sizes"), alignment)
    layout = make_layout(shape, x.dtype, grouping, block, rowwise, columnwise, dtype, dbias, scale_layout)
    builder.layout = layout
    if out_layout is not None:
        check_out_layout(out_layout, layout)
    _declare_groups(builder, x, grouping, has_input_stage=activation is not None or gather is not None)
    if builder.has_operand("noop"):
        builder.get_buffer("noop", 1, [F32])
    outputs = builder.declare_results(layout.buffers, out_layout is not None)
    if dbias:
        builder.declare_workspace(layout.workspace_bytes)

    has_aligned_outputs = all(spec.aligned for spec in outputs.values() if spec.dtype != I32)
    is_aligned = has_aligned_outputs and x.is_vectorizable and (grad is None or grad.is_vectorizable)
    scale_config = make_scale_config_fields(epsilon, pow2_scales)
    if is_aligned and activation is None and can_scatter(builder, layout, x):
        return make_scatter_launches(builder, layout, x, scale_config)
    launches = [_make_quantize_launch(builder, layout, x, activation, is_aligned, scale_config)]
    if dbias and layout.buffers["dbias"].size:
        launches.append(_make_dbias_launch(layout, x.dtype, has_aligned_outputs))
    return launches


def _declare_groups(builder: PlanBuilder, x: ArraySpec, grouping: Grouping, has_input_stage: bool) -> None:
    """Equal host sizes need no operand, except with an input stage, which indexes rows through all groups."""
    if builder.has_operand("group_sizes"):
        builder.get_buffer("group_sizes", grouping.num_groups, INDEX_TYPES)
    elif grouping.sizes and (has_input_stage or minimum(*grouping.sizes) != maximum(*grouping.sizes)):
        builder.declare_constant("group_sizes", grouping.sizes)
    if builder.has_operand("destinations"):
        check_routed_tokens(x.shape, builder.get_input("destinations").shape)
        builder.get_buffer("destinations", builder.get_input("gather").size, [I32])
        builder.get_buffer("group_starts", grouping.num_groups + 1, [I32])


def _make_quantize_launch(
    builder: PlanBuilder,
    layout: Fp8Layout,
    x: ArraySpec,
    activation: Activation | None,
    is_aligned: bool,
    scale_config: Fields,
) -> Launch:
    properties = builder.properties
    sizes, gather, grad = map(builder.get_optional_input, ("group_sizes", "gather", "grad"))
    is_uniform = sizes is None
    is_backward = grad is not None
    rowwise = "rowwise" in layout.directions
    columnwise = "columnwise" in layout.directions
    config = heuristics.select_quantize_config(layout, x.dtype, activation is not None, is_aligned, properties)

    x_view = make_batched_view(x, max(layout.num_groups, 1) if is_uniform else 1)
    uses_tma = is_aligned and gather is None and can_tile_with_tma(x_view, layout, config)
    grad_map = None
    if grad is not None:
        grad_view = make_batched_view(grad)
        # A box of the backward pass must lie within one half of the output.
        uses_tma = uses_tma and grad.shape[1] % TILE == 0 and can_tile_with_tma(grad_view, layout, config)
        if uses_tma:
            grad_map = TensorMap("grad", grad_view, config.box_shape)
        else:
            # Gate, up and grad are then all held in registers.
            config = config._replace(blocks_per_sm=max(config.blocks_per_sm // 2, 1))

    # With TMA, the backward pass computes a tile of each half of the output from one load.
    tiles_per_load = 2 if uses_tma and is_backward else 1
    column_tile_count = max(layout.column_tile_count // tiles_per_load, 1)
    split = heuristics.select_column_split(layout, x, gather is not None, config, column_tile_count, properties)
    height = heuristics.select_grid_height(layout, is_uniform, split.grid_width, config, properties)

    activation_pass = "kBackward" if is_backward else "kForward"
    variant = Variant.from_defines(
        "fp8_quantize",
        DTYPE=TYPE_NAMES[x.dtype],
        FP8=TYPE_NAMES[layout.dtype],
        ACTIVATION="kNoActivation" if activation is None else activation_pass,
        BLOCK_2D=layout.block == "2d",
        ROWWISE=rowwise,
        COLUMNWISE=columnwise,
        DBIAS=layout.dbias_dtype is not None,
        ALIGNED=is_aligned,
        TMA=uses_tma,
        **config.defines,
    )
    parameters = build_parameters(
        variant.kernel,
        x_map=TensorMap("x", x_view, config.box_shape) if uses_tma else None,
        grad_map=grad_map,
        rowwise_map=make_rowwise_map("out.rowwise", layout, config) if uses_tma and rowwise else None,
        groups=make_group_fields("group_quantize", layout, "group_sizes", sizes),
        column_count=layout.column_count,
        column_group_tiles=split.group_tiles,
        speculative_tile_count=0 if is_uniform else heuristics.count_speculative_tiles(layout, properties),
        input=_make_input_fields(builder, x, x_view, activation),
        outputs=make_output_fields(builder, layout),
        tile_sums=builder.get_pointer("workspace"),
        noop=builder.get_pointer("noop"),
        scale_config=scale_config,
    )

    if uses_tma:
        part_count = 1 + (activation is not None) + is_backward
        shared_bytes = config.block_element_count * part_count * x.dtype.itemsize
    else:
        shared_bytes = config.block_element_count if columnwise else 0
    grid = split.grid_width, height, split.group_count
    return Launch(variant, grid, (config.thread_count,), (parameters,), shared_bytes)


def _make_input_fields(builder: PlanBuilder, x: ArraySpec, x_view: ArraySpec, activation: Activation | None) -> Fields:
    """Input, in kernels_cu/fp8/fp8_input.cuh."""
    gather, grad = map(builder.get_optional_input, ("gather", "grad"))
    return {
        "x": Pointer("x"),
        "batch_stride": x_view.strides[0],
        "row_stride": x_view.strides[1],
        "gather": {
            "indices": builder.get_pointer("gather"),
            "index_bytes": 0 if gather is None else gather.dtype.itemsize,
            "source_row_count": 0 if gather is None else x.shape[0],
            "invalid_index_fault": INVALID_GATHER_INDEX,
        },
        "row_weights": make_float_array_fields(builder, "row_weights"),
        "grad": builder.get_pointer("grad"),
        "grad_row_stride": 0 if grad is None else grad.strides[0],
        "activation": make_activation_fields(activation or Activation()),
    }


def _make_dbias_launch(layout: Fp8Layout, dtype: DType, is_aligned: bool) -> Launch:
    thread_count = heuristics.DBIAS_THREADS
    variant = Variant.from_defines("fp8_dbias", DTYPE=TYPE_NAMES[dtype], ALIGNED=is_aligned, THREADS=thread_count)
    parameters = build_parameters(
        variant.kernel,
        tile_sums=Pointer("workspace"),
        group_starts=Pointer("out.starts"),
        column_count=layout.column_count,
        dbias=Pointer("out.dbias"),
    )
    block_height = heuristics.select_dbias_thread_rows(layout)
    block_width = thread_count // block_height
    grid = layout.num_groups, ceil_div(layout.column_count, 4 * block_width)
    return Launch(variant, grid, (block_width, block_height), (parameters,))
