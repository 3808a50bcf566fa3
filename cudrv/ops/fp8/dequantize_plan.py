"""The plan of `group_dequantize`."""

from cudrv.core.dtypes import FLOAT_TYPES, DTypeLike
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import TYPE_NAMES, Launch, Pointer, TensorMap, Variant
from cudrv.core.plan_builder import PlanBuilder, with_variable_options
from cudrv.core.validation import to_dtype
from cudrv.ops.fp8 import heuristics
from cudrv.ops.fp8.launch_fields import can_tile_with_tma, make_batched_view, make_group_fields, make_rowwise_map
from cudrv.ops.fp8.spec import Fp8Layout


@with_variable_options("layout")
def plan_group_dequantize(builder: PlanBuilder, layout: Fp8Layout, direction: str, dtype: DTypeLike) -> list[Launch]:
    layout.check_direction(direction)
    codes = builder.get_stored_buffer(f"q.{direction}", layout.buffers[direction])
    scales = builder.get_stored_buffer(f"q.{direction}_scale_inv", layout.buffers[f"{direction}_scale_inv"])
    sizes = builder.get_stored_buffer("q.sizes", layout.buffers["sizes"])
    y = builder.declare_output("out", layout.shape, to_dtype("dtype", dtype, FLOAT_TYPES))
    if y.size == 0:
        return []

    properties = builder.properties
    is_uniform = len(layout.shape) == 3
    is_aligned = codes.aligned and scales.aligned and y.is_vectorizable
    config = heuristics.select_dequantize_config(layout, direction, y.dtype, is_aligned, properties)
    y_view = make_batched_view(y, layout.num_groups if is_uniform else 1)
    uses_tma = is_aligned and can_tile_with_tma(y_view, layout, config)
    variant = Variant.from_defines(
        "fp8_dequantize",
        DTYPE=TYPE_NAMES[y.dtype],
        FP8=TYPE_NAMES[layout.dtype],
        BLOCK_2D=layout.block == "2d",
        COLUMNWISE=direction == "columnwise",
        ALIGNED=is_aligned,
        TMA=uses_tma,
        **config.defines,
    )
    parameters = build_parameters(
        variant.kernel,
        y_map=TensorMap("out", y_view, config.box_shape) if uses_tma else None,
        codes_map=make_rowwise_map("q.rowwise", layout, config) if uses_tma and direction == "rowwise" else None,
        groups=make_group_fields("group_dequantize", layout, "q.sizes", None if is_uniform else sizes),
        column_count=layout.column_count,
        speculative_tile_count=0 if is_uniform else heuristics.count_speculative_tiles(layout, properties),
        y=Pointer("out"),
        batch_stride=y_view.strides[0],
        row_stride=y_view.strides[1],
        codes=Pointer(f"q.{direction}"),
        scales=Pointer(f"q.{direction}_scale_inv"),
    )

    width = heuristics.select_dequantize_grid_width(layout, direction, y.dtype, config, properties)
    # The kernel also writes the rows past the last group, so in padded order it uses every tile.
    height = heuristics.select_grid_height(layout, is_uniform or layout.input_is_padded, width, config, properties)
    shared_bytes = config.block_element_count * y.dtype.itemsize
    return [Launch(variant, (width, height), (config.thread_count,), (parameters,), shared_bytes)]
