"""Plans for packing GGUF blocks and for dequantizing the packed layout."""

from cudrv.core.arithmetic import ceil_div
from cudrv.core.array_spec import get_vector_size
from cudrv.core.dtypes import FLOAT_TYPES, I32, U8, DTypeLike
from cudrv.core.kernel_source import read_constant
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import MAX_GRID_Y, TYPE_NAMES, Fault, Launch, Pointer, StatusWord, Variant
from cudrv.core.plan_builder import PlanBuilder
from cudrv.core.validation import to_dtype
from cudrv.ops.gguf.expert_axis import add_expert_axis
from cudrv.ops.gguf.spec import WeightLayout, check_row_indices

WARPS_PER_BLOCK = 8
THREADS = 32 * WARPS_PER_BLOCK
CHUNKS_PER_WARP = read_constant("gguf/gguf_dequantize.cu", "kChunksPerWarp")


def plan_pack_weight(builder: PlanBuilder, layout: WeightLayout, expert_count: int | None = None) -> list[Launch]:
    """Plans the repacking of `blocks` into `weight`. The optional operand `exceeds_fp16` must start as 0."""
    blocks = builder.get_input("blocks")
    layout.check_byte_count(blocks.nbytes, expert_count)
    builder.get_buffer("blocks", blocks.size, [blocks.dtype])
    weight = builder.declare_output("weight", add_expert_axis(layout.packed_shape, expert_count), U8)
    if builder.has_operand("exceeds_fp16"):
        builder.declare_output("exceeds_fp16", (1,), I32)
    builder.waits = True
    if weight.size == 0:
        return []

    row_count, column_count = layout.shape
    row_tile_count, _, _ = layout.packed_shape
    matrix_count = 1 if expert_count is None else expert_count
    chunk_count = matrix_count * row_tile_count * layout.chunks_per_row_tile
    parameters = build_parameters(
        "gguf_repack",
        blocks=Pointer("blocks"),
        row_count=row_count,
        column_count=column_count,
        row_tiles_per_matrix=row_tile_count,
        chunks_per_row_tile=layout.chunks_per_row_tile,
        chunk_count=chunk_count,
        packed=Pointer("weight"),
        exceeds_fp16=builder.get_pointer("exceeds_fp16"),
    )
    variant = Variant.from_defines("gguf_repack", FORMAT=layout.format.struct_name, THREADS=THREADS)
    return [Launch(variant, (ceil_div(chunk_count, WARPS_PER_BLOCK),), (THREADS,), (parameters,))]


def plan_dequantize_rows(builder: PlanBuilder, layout: WeightLayout, dtype: DTypeLike) -> list[Launch]:
    """Plans `cudrv.dequantize_rows`."""
    row_indices = builder.get_optional_input("rows")
    if row_indices is not None:
        check_row_indices(row_indices)
    row_count, column_count = layout.shape
    out_row_count = row_count if row_indices is None else row_indices.size
    out = builder.declare_output("out", (out_row_count, column_count), to_dtype("dtype", dtype, FLOAT_TYPES))
    if out.size == 0:
        return []

    chunks_per_row_tile = layout.chunks_per_row_tile
    parameters = build_parameters(
        "gguf_dequantize",
        packed=Pointer("weight"),
        row_count=row_count,
        column_count=column_count,
        chunks_per_row_tile=chunks_per_row_tile,
        row_indices=builder.get_pointer("rows"),
        index_bytes=0 if row_indices is None else row_indices.dtype.itemsize,
        out_row_count=out_row_count,
        out=Pointer("out"),
        out_stride=out.strides[0],
        status=StatusWord(),
        fault=Fault("dequantize_rows: a row index must be within the weight; found {value}"),
    )
    variant = Variant.from_defines(
        "gguf_dequantize",
        DTYPE=TYPE_NAMES[out.dtype],
        FORMAT=layout.format.struct_name,
        VECTOR_SIZE=get_vector_size(out),
        THREADS=THREADS,
    )
    grid = ceil_div(out_row_count, WARPS_PER_BLOCK), min(ceil_div(chunks_per_row_tile, CHUNKS_PER_WARP), MAX_GRID_Y)
    return [Launch(variant, grid, (THREADS,), (parameters,))]
