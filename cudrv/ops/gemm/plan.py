"""The plans of the three grouped GEMMs."""

import dataclasses

from cudrv.core.dtypes import E4M3, FLOAT_TYPES, DTypeLike
from cudrv.core.plan import Launch
from cudrv.core.plan_builder import PlanBuilder, with_variable_options
from cudrv.core.validation import to_dtype
from cudrv.ops.fp8.activation import Activation
from cudrv.ops.fp8.spec import Fp8Layout
from cudrv.ops.gemm import heuristics
from cudrv.ops.gemm.heuristics import KernelConfig
from cudrv.ops.gemm.launches import (
    NO_HINTS,
    Factor,
    ProductHints,
    check_factor,
    count_group_map_bytes,
    make_product_launches,
    make_wgrad_launches,
)
from cudrv.ops.gemm.spec import check_accumulate, infer_dgrad_shape, infer_gemm_shape, infer_wgrad_shape


@with_variable_options("a_layout")
def plan_group_gemm(
    builder: PlanBuilder, a_layout: Fp8Layout, w_layout: Fp8Layout, dtype: DTypeLike, hints: ProductHints = NO_HINTS
) -> list[Launch]:
    shape = infer_gemm_shape(a_layout, w_layout, builder.get_optional_input("bias"))
    rows, weights = Factor("a", a_layout, "rowwise"), Factor("w", w_layout, "rowwise")
    return _plan_product(builder, "group_gemm", rows, weights, shape, dtype, hints)


@with_variable_options("g_layout")
def plan_group_gemm_dgrad(
    builder: PlanBuilder, g_layout: Fp8Layout, w_layout: Fp8Layout, dtype: DTypeLike
) -> list[Launch]:
    shape = infer_dgrad_shape(g_layout, w_layout)
    rows, weights = Factor("g", g_layout, "rowwise"), Factor("w", w_layout, "columnwise")
    return _plan_product(builder, "group_gemm_dgrad", rows, weights, shape, dtype, NO_HINTS)


@with_variable_options("g_layout", "a_layout")
def plan_group_gemm_wgrad(
    builder: PlanBuilder, g_layout: Fp8Layout, a_layout: Fp8Layout, dtype: DTypeLike, accumulate: bool
) -> list[Launch]:
    shape = infer_wgrad_shape(g_layout, a_layout)
    check_accumulate(accumulate, dtype, builder.has_operand("out"))
    rows, columns = Factor("g", g_layout, "columnwise"), Factor("a", a_layout, "columnwise")
    check_factor(builder, rows)
    check_factor(builder, columns)
    out = builder.declare_output("out", shape, to_dtype("dtype", dtype, FLOAT_TYPES), is_accumulated=accumulate)
    if out.size == 0:
        return []
    builder.declare_workspace(count_group_map_bytes(shape[0]))
    return make_wgrad_launches(builder, rows, columns, bool(accumulate))


def plan_activated_gemm(
    builder: PlanBuilder,
    a_layout: Fp8Layout,
    w_layout: Fp8Layout,
    activation: Activation,
    config: KernelConfig,
    hints: ProductHints,
) -> list[Launch]:
    """A step of the layer: `group_gemm` to bfloat16, and `group_quantize` of its activation. `out` is optional.

    With `config.counts_sizes`, the sizes may come from "group_ids", a contiguous array of each row's group.
    """
    column_count = w_layout.shape[-2]
    builder.layout = layout = dataclasses.replace(
        a_layout, shape=(a_layout.row_count, column_count // 2), dtype=E4M3, scale_layout="deepgemm"
    )
    for name in "rowwise", "rowwise_scale_inv":
        builder.declare_written(f"activation.{name}", layout.buffers[name])
    if layout.padded_rows == 0:
        return []
    rows, weights = Factor("a", a_layout, "rowwise"), Factor("w", w_layout, "rowwise")
    return make_product_launches(builder, "group_gemm", rows, weights, config, hints, activation)


def _plan_product(
    builder: PlanBuilder,
    op: str,
    rows: Factor,
    weights: Factor,
    shape: tuple[int, int],
    dtype: DTypeLike,
    hints: ProductHints,
) -> list[Launch]:
    check_factor(builder, rows)
    check_factor(builder, weights)
    out = builder.declare_output("out", shape, to_dtype("dtype", dtype, FLOAT_TYPES))
    layout = rows.layout
    if out.size == 0 or layout.num_groups == 0:
        return []
    config = heuristics.select_config(layout, shape[1], builder.properties)
    return make_product_launches(builder, op, rows, weights, config, hints)
