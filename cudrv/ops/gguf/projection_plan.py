"""Turns the shapes of a product with a GGUF weight into a launch of kernels_cu/gguf/projection.cu."""

from typing import NamedTuple

import numpy as np

from cudrv.core.arithmetic import ceil_div
from cudrv.core.array_spec import VECTOR_BYTES, ArraySpec, get_vector_size
from cudrv.core.dtypes import BF16, F32
from cudrv.core.kernel_source import read_constant
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import TYPE_NAMES, DeviceProperties, Launch, Pointer, TensorMap, Variant
from cudrv.core.plan_builder import PlanBuilder
from cudrv.core.tma import supports_tma
from cudrv.ops.attention.plan import make_repeat_kv_launch
from cudrv.ops.gguf import heuristics
from cudrv.ops.gguf.input_views import merge_heads, merge_token_axes, view_as_one_head
from cudrv.ops.gguf.kernel_config import (
    MAX_DECODE_TOKENS,
    TILE_HEADER,
    KernelConfig,
    Problem,
    Tile,
)
from cudrv.ops.gguf.spec import CHUNK_COLUMNS, WeightLayout, infer_linear_shape, infer_projection_shape

SWIZZLE_BYTES = read_constant(TILE_HEADER, "kSwizzleBytes")
RECIPROCAL_BITS = read_constant(TILE_HEADER, "kReciprocalBits")
MAX_BOX_ROW_BYTES = read_constant(TILE_HEADER, "kMaxBoxRowBytes")
MIN_BOX_COLUMNS = CHUNK_COLUMNS // 2
U64 = np.dtype(np.uint64)


class _Operand(NamedTuple):
    """An operand's name, and its spec with the rank that the kernel uses."""

    name: str
    spec: ArraySpec


def plan_project_heads(
    builder: PlanBuilder, weight: WeightLayout, exceeds_fp16: bool, config: KernelConfig | None = None
) -> list[Launch]:
    """Plans `cudrv.project_heads`. `config` overrides the heuristics, for tools.tune."""
    attn = builder.get_input("attn")
    bias = builder.get_optional_input("bias")
    out = builder.declare_output("out", infer_projection_shape(attn.shape, attn.dtype, weight, bias), attn.dtype)
    if out.size == 0:
        return []
    heads = _Operand("attn", attn.with_rank(4))
    return _plan_product(builder, weight, exceeds_fp16, heads, out.with_rank(3), None, config)


def plan_linear(builder: PlanBuilder, weight: WeightLayout, exceeds_fp16: bool, adds_to_out: bool) -> list[Launch]:
    """Plans `cudrv.linear`. With `adds_to_out`, `out` is the residual."""
    x = builder.get_input("x")
    bias = builder.get_optional_input("bias")
    residual_name = "out" if adds_to_out else "residual"
    residual = builder.get_optional_input(residual_name)
    shape = infer_linear_shape(x.shape, x.dtype, weight, bias, residual)
    out = builder.declare_output("out", shape, x.dtype, is_accumulated=adds_to_out)
    if out.size == 0:
        return []

    specs = {"x": x, "out": out}
    if residual is not None:
        specs[residual_name] = residual
    specs = merge_token_axes(specs)
    heads = _Operand("x", view_as_one_head(specs["x"]))
    merged_residual = None if residual is None else _Operand(residual_name, specs[residual_name])
    return _plan_product(builder, weight, exceeds_fp16, heads, specs["out"], merged_residual)


def _plan_product(
    builder: PlanBuilder,
    weight: WeightLayout,
    exceeds_fp16: bool,
    heads: _Operand,
    out: ArraySpec,
    residual: _Operand | None,
    config: KernelConfig | None = None,
) -> list[Launch]:
    """`heads` is [batch, heads, tokens, head_dim]. `out` and `residual` are [batch, tokens, out_features]."""
    heads, launches = _prepare_input(builder, heads)
    batch_size, _, token_count, _ = heads.spec.shape
    problem = Problem(weight, batch_size, token_count, heads.spec.dtype, exceeds_fp16, residual is not None)
    if config is None:
        config = heuristics.select_kernel_config(problem, builder.properties)
    bias = builder.get_optional_input("bias")
    return [*launches, _make_launch(problem, config, heads, bias, residual, out, builder.properties)]


def _prepare_input(builder: PlanBuilder, heads: _Operand) -> tuple[_Operand, list[Launch]]:
    """The activations in a layout that the kernel's TMA boxes can read, and the copy that produces it, if any."""
    spec = heads.spec
    _, head_count, token_count, head_dim = spec.shape
    # A box cannot span two heads, unless they are adjacent and so form one.
    boxes_divide_heads = head_dim % MIN_BOX_COLUMNS == 0 or head_count == 1
    if supports_tma(spec):
        if boxes_divide_heads:
            return heads, []
        if spec.strides[1] == head_dim:
            return _Operand(heads.name, merge_heads(spec)), []

    column_count = head_count * head_dim
    token_major = spec._replace(strides=(token_count * column_count, head_dim, column_count, 1), aligned=True)
    builder.declare_workspace(token_major.nbytes)
    copy = make_repeat_kv_launch(heads.name, spec, "workspace", token_major)
    return _Operand("workspace", merge_heads(token_major)), [copy]


def make_projection_variant(problem: Problem, tile: Tile) -> Variant:
    """The variant that computes `problem` with `tile`."""
    consumer_registers, helper_registers = tile.register_limits
    return Variant.from_defines(
        "projection",
        DTYPE=TYPE_NAMES[problem.dtype],
        OPERAND=TYPE_NAMES[BF16 if problem.dtype == F32 else problem.dtype],
        FORMAT=problem.weight.format.struct_name,
        EXACT_WEIGHTS=not tile.rounds_weights,
        RESIDUAL=problem.has_residual,
        WARPGROUPS=tile.warpgroup_count,
        TILE_TOKENS=tile.token_count,
        CHUNKS_PER_STAGE=tile.chunks_per_stage,
        BLOCKS_PER_SM=tile.blocks_per_sm,
        CONSUMER_REGISTERS=consumer_registers,
        HELPER_REGISTERS=helper_registers,
        HELPER_WARPS=problem.count_helper_warps(tile),
    )


def _make_launch(
    problem: Problem,
    config: KernelConfig,
    heads: _Operand,
    bias: ArraySpec | None,
    residual: _Operand | None,
    out: ArraySpec,
    properties: DeviceProperties,
) -> Launch:
    tile = config.tile
    itemsize = problem.dtype.itemsize
    head_dim = heads.spec.shape[-1]
    token_extent = problem.select_token_extent(tile)
    sequence_extent = tile.token_count // token_extent
    swizzle_columns = SWIZZLE_BYTES // itemsize
    box_columns = MIN_BOX_COLUMNS if head_dim % CHUNK_COLUMNS else min(CHUNK_COLUMNS, swizzle_columns)
    attn_map = TensorMap(*heads, (sequence_extent, 1, token_extent, box_columns), box_columns * itemsize)

    out_is_aligned = get_vector_size(out) * itemsize == VECTOR_BYTES
    out_map = None
    if config.split_k == 1 and tile.token_count > MAX_DECODE_TOKENS and out_is_aligned and supports_tma(out):
        out_map = TensorMap("out", out, (sequence_extent, token_extent, swizzle_columns), SWIZZLE_BYTES)

    epilogue_offset, shared_bytes = config.get_shared_layout(problem)
    parameters = build_parameters(
        "projection",
        weight_map=_make_weight_map(problem.weight, tile),
        header_map=_make_header_map(problem.weight, tile),
        attn_map=attn_map,
        out_map=out_map,
        out={
            "data": Pointer("out"),
            "sequence_stride": out.strides[0],
            "token_stride": out.strides[1],
            "feature_count": out.shape[-1],
            "is_aligned": out_is_aligned,
        },
        residual={
            "data": None if residual is None else Pointer(residual.name),
            "sequence_stride": 0 if residual is None else residual.spec.strides[0],
            "token_stride": 0 if residual is None else residual.spec.strides[1],
        },
        bias=None if bias is None else Pointer("bias"),
        bias_is_f32=bias is not None and bias.dtype == F32,
        stores_by_tma=out_map is not None,
        boxes={
            "batch_size": problem.batch_size,
            "token_count": problem.token_count,
            "token_extent": token_extent,
            "boxes_per_sequence": ceil_div(problem.token_count, token_extent),
        },
        head_dim=head_dim,
        box_columns=box_columns,
        scheduler={
            "feature_tile_count": problem.count_feature_tiles(tile),
            "tile_count": problem.count_tiles(tile),
            "k_step_count": problem.count_k_steps(tile),
            "split_k_reciprocal": ceil_div(1 << RECIPROCAL_BITS, config.split_k),
        },
        stage_count=config.stage_count,
        epilogue_offset=epilogue_offset,
    )
    grid = (config.count_clusters(problem, properties) * config.split_k,)
    block = (problem.count_threads(tile),)
    return Launch(make_projection_variant(problem, tile), grid, block, (parameters,), shared_bytes, config.split_k)


def _make_weight_map(weight: WeightLayout, tile: Tile) -> TensorMap:
    """The chunks, as 8-byte elements, since a TMA box is at most 256 elements wide."""
    row_tile_count, record_count, record_bytes = weight.packed_shape
    if weight.header_bytes:
        chunk_elements = weight.chunk_bytes // U64.itemsize
        record_elements = record_bytes // U64.itemsize
        shape = row_tile_count, record_count, weight.chunks_per_record, chunk_elements
        view = ArraySpec(shape, U64, (record_count * record_elements, record_elements, chunk_elements, 1))
        return TensorMap("weight", view, (tile.consumer_warp_count, 1, tile.chunks_per_stage, chunk_elements))
    rows_per_chunk = ceil_div(weight.chunk_bytes, MAX_BOX_ROW_BYTES)
    row_elements = weight.chunk_bytes // rows_per_chunk // U64.itemsize
    view = ArraySpec.dense((row_tile_count, record_count * rows_per_chunk, row_elements), U64)
    return TensorMap("weight", view, (tile.consumer_warp_count, tile.chunks_per_stage * rows_per_chunk, row_elements))


def _make_header_map(weight: WeightLayout, tile: Tile) -> TensorMap | None:
    """The header that ends each record, for a type with super-blocks."""
    if not weight.header_bytes:
        return None
    row_tile_count, record_count, record_bytes = weight.packed_shape
    records = ArraySpec.dense((row_tile_count, record_count, record_bytes // U64.itemsize), U64)
    header_elements = weight.header_bytes // U64.itemsize
    view = records._replace(shape=(row_tile_count, record_count, header_elements))
    box = tile.consumer_warp_count, 1, header_elements
    return TensorMap("weight", view, box, offset=record_bytes - weight.header_bytes)
