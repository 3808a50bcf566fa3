"""The launches of kernels_cu/gemm/, which the three GEMMs and the expert layer share."""

from typing import NamedTuple

from cudrv.core.arithmetic import ceil_div, round_up
from cudrv.core.array_spec import VECTOR_BYTES, ArraySpec
from cudrv.core.dtypes import BF16, I32, U8
from cudrv.core.kernel_source import read_constant
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import TENSOR_MAP_BYTES, TYPE_NAMES, Fault, Launch, Pointer, TensorMap, Variant
from cudrv.core.plan_builder import PlanBuilder
from cudrv.ops.fp8.activation import Activation
from cudrv.ops.fp8.launch_fields import Fields, make_activation_fields, make_float_array_fields, make_group_fields
from cudrv.ops.fp8.spec import TILE, Fp8Layout
from cudrv.ops.gemm import heuristics
from cudrv.ops.gemm.heuristics import KernelConfig
from cudrv.ops.gemm.spec import get_weight_shape

GROUP_MAPS_ALIGNMENT = read_constant("gemm/gemm_group_maps.cuh", "kGroupMapsAlignment")
SWIZZLE_BYTES = 128
COUNTER_BYTES = 4
DIFFERENT_SIZES = Fault("group_gemm_wgrad: g and a must have the same group sizes; they differ in group {value}")


class Factor(NamedTuple):
    """One direction of a quantized argument. Its operands are named `<name>.<buffer>`."""

    name: str
    layout: Fp8Layout
    direction: str

    @property
    def codes(self) -> str:
        return f"{self.name}.{self.direction}"

    @property
    def scales(self) -> str:
        return f"{self.codes}_scale_inv"

    @property
    def sizes(self) -> str:
        return f"{self.name}.sizes"


class ProductHints(NamedTuple):
    """What a plan with several steps knows about the launches round a product.

    Attributes:
        reads_weights_early: The launch before has waited for the weights, and for the sizes or the operand "group_ids".
        retains_rows: The steps' other data would stay in L2 if the weights did not displace it.
        first_id: The value in "group_ids" that stands for group 0.
    """

    reads_weights_early: bool = False
    retains_rows: bool = False
    first_id: int = 0


NO_HINTS = ProductHints()


def check_factor(builder: PlanBuilder, factor: Factor) -> None:
    """A weight's sizes follow from its shape, so they are no operand."""
    buffers = factor.layout.buffers
    for operand in factor.codes, factor.scales:
        spec = builder.get_stored_buffer(operand, buffers[operand.rpartition(".")[2]])
        if spec.size and not spec.aligned:
            raise ValueError(f"{operand} does not start on a multiple of {VECTOR_BYTES} bytes, which TMA requires")
    if factor.layout.block == "1d":
        builder.get_stored_buffer(factor.sizes, buffers["sizes"])


def count_group_map_bytes(group_count: int) -> int:
    """The workspace of a weight gradient. It always exceeds the COUNTER_BYTES that a product may need."""
    return 2 * TENSOR_MAP_BYTES * group_count + GROUP_MAPS_ALIGNMENT


def make_product_launches(
    builder: PlanBuilder,
    op: str,
    rows: Factor,
    weights: Factor,
    config: KernelConfig,
    hints: ProductHints,
    activation: Activation | None = None,
) -> list[Launch]:
    """Writes the operand `out`. With an activation that is optional, and `activation.*` receive the quantized rows."""
    expert_count, weight_rows, weight_columns = get_weight_shape(weights.name, weights.layout)
    padded_weight_rows = round_up(weight_rows, TILE)
    if weights.direction == "rowwise":
        column_count, k, pitch = weight_rows, weight_columns, weight_columns
    else:
        column_count, k, pitch = weight_columns, weight_rows, padded_weight_rows
    row_view = ArraySpec.dense((rows.layout.padded_rows, k), U8)
    weight_view = ArraySpec((expert_count, column_count, k), U8, (padded_weight_rows * weight_columns, pitch, 1))
    bias = builder.get_optional_input("bias")
    has_counter = heuristics.needs_tile_counter(config, rows.layout, column_count)
    if has_counter:
        builder.declare_workspace(COUNTER_BYTES)
    mode = "kProduct" if activation is None else "kActivatedProduct"
    variant = _make_variant(mode, rows, weights, config)
    parameters = build_parameters(
        variant.kernel,
        row_map=_make_row_map(rows.codes, row_view, config) if k else None,
        column_map=_make_column_map(weights.codes, weight_view, config) if k else None,
        group_maps=None,
        claimed_tile_count=Pointer("workspace") if has_counter else None,
        groups=make_group_fields(op, rows.layout, rows.sizes, rows.layout.buffers["sizes"]),
        group_ids=_make_group_id_fields(builder, hints.first_id),
        matching_sizes=None,
        different_sizes_fault=0,
        row_count=0,
        column_count=column_count,
        k_step_count=ceil_div(k, TILE),
        row_scales=Pointer(rows.scales),
        column_scales=Pointer(weights.scales),
        column_scale_pitch=weights.layout.get_scale_shape(weights.direction, padded_weight_rows)[1],
        reads_weights_early=hints.reads_weights_early,
        evicts_weights=hints.retains_rows or config.cluster_size > 1,
        bias=make_float_array_fields(builder, "bias"),
        bias_stride=0 if bias is None else bias.strides[0],
        out=_make_output_fields(builder, accumulates=False),
        activation=_make_activation_output_fields(builder, activation),
    )
    block_count = heuristics.count_blocks(config, rows.layout.row_count, expert_count, column_count, builder.properties)
    shared_bytes = config.count_shared_bytes(mode)
    product = Launch(variant, (block_count,), (config.thread_count,), (parameters,), shared_bytes, config.cluster_size)
    return [_make_counter_launch(block_count // config.cluster_size), product] if has_counter else [product]


def make_wgrad_launches(builder: PlanBuilder, rows: Factor, columns: Factor, accumulates: bool) -> list[Launch]:
    """Writes the operand `out`, and uses `workspace`."""
    group_count, row_count, column_count = builder.get_input("out").shape
    config = heuristics.select_wgrad_config(builder.properties)
    # The groups must fit both operands.
    smaller = rows if rows.layout.padded_rows <= columns.layout.padded_rows else columns
    larger = columns if smaller is rows else rows
    variant = _make_variant("kWeightGradient", rows, columns, config)
    parameters = build_parameters(
        variant.kernel,
        row_map=None,
        column_map=None,
        group_maps=Pointer("workspace"),
        claimed_tile_count=None,
        groups=make_group_fields("group_gemm_wgrad", smaller.layout, smaller.sizes, smaller.layout.buffers["sizes"]),
        group_ids=_make_group_id_fields(builder, 0),
        matching_sizes=Pointer(larger.sizes),
        different_sizes_fault=DIFFERENT_SIZES,
        row_count=row_count,
        column_count=column_count,
        k_step_count=0,
        row_scales=Pointer(rows.scales),
        column_scales=Pointer(columns.scales),
        column_scale_pitch=0,
        reads_weights_early=False,
        evicts_weights=False,
        bias=make_float_array_fields(builder, "bias"),
        bias_stride=0,
        out=_make_output_fields(builder, accumulates),
        activation=_make_activation_output_fields(builder, None),
    )
    total_row_count = group_count * row_count
    block_count = heuristics.count_blocks(config, total_row_count, group_count, column_count, builder.properties)
    shared_bytes = config.count_shared_bytes("kWeightGradient")
    product = Launch(variant, (block_count,), (config.thread_count,), (parameters,), shared_bytes, config.cluster_size)
    return [_make_group_maps_launch(rows, columns, config), product]


def _make_counter_launch(value: int) -> Launch:
    variant = Variant.from_defines("set_counter")
    parameters = build_parameters(variant.kernel, counter=Pointer("workspace"), value=value)
    return Launch(variant, (1,), (1,), (parameters,))


def _make_group_maps_launch(rows: Factor, columns: Factor, config: KernelConfig) -> Launch:
    # The kernel replaces each template's address and lengths, so any valid view will do.
    row_map = _make_row_map("workspace", ArraySpec.dense((1, TILE), U8), config)
    column_map = _make_column_map("workspace", ArraySpec.dense((1, 1, TILE), U8), config)
    operands = [
        {"template_map": template_map, "codes": Pointer(factor.codes), "width": factor.layout.column_count}
        for template_map, factor in ((row_map, rows), (column_map, columns))
    ]
    variant = Variant.from_defines("gemm_group_maps")
    parameters = build_parameters(
        variant.kernel, operands=operands, sizes=Pointer(rows.sizes), workspace=Pointer("workspace")
    )
    return Launch(variant, (rows.layout.num_groups, len(operands)), (32,), (parameters,))


def _make_variant(mode: str, rows: Factor, columns: Factor, config: KernelConfig) -> Variant:
    return Variant.from_defines(
        "group_gemm",
        MODE=mode,
        ROW_FP8=TYPE_NAMES[rows.layout.dtype],
        COLUMN_FP8=TYPE_NAMES[columns.layout.dtype],
        **{name.upper(): value for name, value in config._asdict().items()},
        SHARED_BYTES=config.count_shared_bytes(mode),
    )


def _make_row_map(operand: str, view: ArraySpec, config: KernelConfig) -> TensorMap:
    return TensorMap(operand, view, (config.box_rows, TILE), SWIZZLE_BYTES)


def _make_column_map(operand: str, view: ArraySpec, config: KernelConfig) -> TensorMap:
    return TensorMap(operand, view, (1, config.box_columns, TILE), SWIZZLE_BYTES)


def _make_group_id_fields(builder: PlanBuilder, first_id: int) -> Fields:
    """GroupIds, in kernels_cu/gemm/gemm_parameters.cuh, for the optional operand `group_ids`."""
    ids = builder.get_optional_input("group_ids") or ArraySpec.dense((0,), I32)
    return {
        "data": builder.get_pointer("group_ids"),
        "id_bytes": ids.dtype.itemsize,
        "count": ids.size,
        "first_id": first_id,
    }


def _make_output_fields(builder: PlanBuilder, accumulates: bool) -> Fields:
    """GemmOutput, in the same file."""
    out = builder.get_optional_input("out") or ArraySpec.dense((0, 0), BF16)
    return {
        **make_float_array_fields(builder, "out"),
        "group_stride": out.strides[0] if len(out.shape) == 3 else 0,
        "row_stride": out.strides[-2],
        "is_aligned": out.is_vectorizable,
        "accumulates": accumulates,
    }


def _make_activation_output_fields(builder: PlanBuilder, activation: Activation | None) -> Fields:
    """ActivationOutput, in the same file."""
    return {
        "function": make_activation_fields(activation or Activation()),
        "codes": builder.get_pointer("activation.rowwise"),
        "scales": builder.get_pointer("activation.rowwise_scale_inv"),
    }
