"""The launches that quantize each routed token once, and copy the result to all of its experts."""

from cudrv.core.arithmetic import ceil_div
from cudrv.core.array_spec import ArraySpec
from cudrv.core.dtypes import I32
from cudrv.core.kernel_source import read_constant
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import TYPE_NAMES, Launch, Pointer, Variant
from cudrv.core.plan_builder import PlanBuilder
from cudrv.core.symbolic import maximum, minimum
from cudrv.ops.fp8.launch_fields import INVALID_GATHER_INDEX, Fields, make_group_fields, make_output_fields
from cudrv.ops.fp8.spec import TILE, Fp8Layout

SEGMENT_COLUMNS = read_constant("fp8/fp8_scatter.cu", "kSegmentColumns")
MAX_TOP_K = read_constant("fp8/fp8_scatter.cu", "kMaxTopK")
PADDING_ROWS_PER_STEP = read_constant("fp8/fp8_scatter.cu", "kPaddingRowsPerStep")
GROUP_TABLE_ENTRY_BYTES = read_constant("fp8/fp8_group_table.cuh", "kGroupTableEntryBytes")
# Every block builds a table of all groups in shared memory.
MAX_GROUPS = 1024
WARPS = 4
THREADS = 32 * WARPS
# The float4 vectors of scales that one thread of fp8_spread_scales copies.
SPREAD_QUADS = 4
# From this many codes on, a second launch for the scales costs less than scattering them.
SPREAD_MIN_CODES = 32 << 20

assert SEGMENT_COLUMNS == 4 * TILE, "the workspace has one float4 of scales per token and segment"


def can_scatter(builder: PlanBuilder, layout: Fp8Layout, x: ArraySpec) -> bool:
    """Only a 1D rowwise block lies within one token, and so is the same for every expert."""
    if not (builder.has_operand("destinations") and layout.has_independent_rows and x.size):
        return False
    has_int32_indices = builder.get_input("group_sizes").dtype == builder.get_input("gather").dtype == I32
    top_k = builder.get_input("destinations").shape[1]
    return has_int32_indices and top_k <= MAX_TOP_K and 0 < layout.num_groups <= MAX_GROUPS


def make_scatter_launches(builder: PlanBuilder, layout: Fp8Layout, x: ArraySpec, scale_config: Fields) -> list[Launch]:
    token_count, top_k = builder.get_input("destinations").shape
    segment_count = ceil_div(layout.column_count, SEGMENT_COLUMNS)
    spreads_scales = layout.row_count * layout.column_count >= SPREAD_MIN_CODES
    if spreads_scales:
        builder.declare_workspace(layout.routed_workspace_bytes(token_count))

    padding_split = _select_padding_split(layout)
    row_block_count = ceil_div(layout.row_count, THREADS)
    padding_block_count = ceil_div((layout.num_groups + 1) * padding_split * segment_count, WARPS)
    token_block_count = ceil_div(token_count * segment_count, WARPS)

    variant = Variant.from_defines("fp8_scatter", DTYPE=TYPE_NAMES[x.dtype], FP8=TYPE_NAMES[layout.dtype], WARPS=WARPS)
    groups = make_group_fields("group_quantize", layout, "group_sizes", builder.get_input("group_sizes"))
    parameters = build_parameters(
        variant.kernel,
        groups=groups,
        column_count=layout.column_count,
        segment_count=segment_count,
        token_count=token_count,
        top_k=top_k,
        padding_split=padding_split,
        first_padding_block=row_block_count,
        first_token_block=row_block_count + padding_block_count,
        invalid_index_fault=INVALID_GATHER_INDEX,
        x=Pointer("x"),
        row_stride=x.strides[0],
        source_rows=Pointer("gather"),
        destinations=Pointer("destinations"),
        token_scales=Pointer("workspace") if spreads_scales else None,
        noop=builder.get_pointer("noop"),
        scale_config=scale_config,
        outputs=make_output_fields(builder, layout),
    )
    grid = (row_block_count + padding_block_count + token_block_count,)
    shared_bytes = (layout.num_groups + 1) * GROUP_TABLE_ENTRY_BYTES
    launches = [Launch(variant, grid, (THREADS,), (parameters,), shared_bytes)]
    if spreads_scales:
        launches.append(_make_spread_launch(builder, layout, groups, token_count, segment_count))
    return launches


def _select_padding_split(layout: Fp8Layout) -> int:
    """The warps that share a segment of a group's padding: fewer when most groups must be empty, and so have none."""
    max_nonempty_groups = minimum(layout.row_count, layout.num_groups)
    return maximum(max_nonempty_groups * layout.alignment // (PADDING_ROWS_PER_STEP * layout.num_groups), 1)


def _make_spread_launch(
    builder: PlanBuilder, layout: Fp8Layout, groups: Fields, token_count: int, segment_count: int
) -> Launch:
    variant = Variant.from_defines("fp8_spread_scales", WARPS=WARPS, QUADS=SPREAD_QUADS)
    parameters = build_parameters(
        variant.kernel,
        groups=groups,
        column_count=layout.column_count,
        token_count=token_count,
        quads_per_token=segment_count,
        source_rows=Pointer("gather"),
        token_scales=Pointer("workspace"),
        scales=Pointer("out.rowwise_scale_inv"),
        noop=builder.get_pointer("noop"),
    )
    rows_per_block = WARPS * min(layout.alignment, 32)
    grid = ceil_div(layout.padded_rows, rows_per_block), ceil_div(segment_count, SPREAD_QUADS)
    return Launch(variant, grid, (THREADS,), (parameters,))
