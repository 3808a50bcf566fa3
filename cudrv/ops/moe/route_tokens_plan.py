"""The plan of the step of `moe_forward` that routes and quantizes a small batch in one launch."""

from cudrv.core.arithmetic import ceil_div
from cudrv.core.array_spec import ArraySpec
from cudrv.core.dtypes import E4M3, I32
from cudrv.core.kernel_source import read_constant
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import TYPE_NAMES, Launch, Pointer, Variant
from cudrv.core.plan_builder import PlanBuilder
from cudrv.core.symbolic import minimum
from cudrv.ops.common.bucket_sort import THREADS
from cudrv.ops.fp8.group_spec import Grouping
from cudrv.ops.fp8.input_spec import make_layout
from cudrv.ops.moe.plan import make_router_fields

ALIGNMENT = read_constant("moe/route_tokens.cu", "kRowAlignment")
MAX_SLOTS = read_constant("moe/route_tokens.cu", "kMaxSlots")
MAX_BLOCK_SLOTS = 32


def can_route_tokens(x: ArraySpec, expert_ids: ArraySpec) -> bool:
    return x.is_vectorizable and 0 < expert_ids.size <= MAX_SLOTS and expert_ids.shape[1] <= MAX_BLOCK_SLOTS


def plan_route_tokens(builder: PlanBuilder, expert_count: int, expert_offset: int | None) -> list[Launch]:
    """Writes "destinations" and the quantized rows of `builder.layout`."""
    x, expert_ids = builder.get_input("x"), builder.get_input("expert_ids")
    token_count, top_k = expert_ids.shape
    grouping = Grouping(expert_count, alignment=ALIGNMENT)
    shape = expert_ids.size, x.shape[1]
    builder.layout = layout = make_layout(shape, x.dtype, grouping, "1d", True, False, E4M3, False, "deepgemm")
    for name in "rowwise", "rowwise_scale_inv", "sizes":
        builder.declare_written(f"out.{name}", layout.buffers[name])
    builder.declare_written("destinations", ArraySpec.dense(expert_ids.shape, I32))

    tokens_per_block = minimum(ceil_div(token_count, builder.properties.sm_count), MAX_BLOCK_SLOTS // top_k)
    block_count = ceil_div(token_count, tokens_per_block)
    variant = Variant.from_defines("route_tokens", DTYPE=TYPE_NAMES[x.dtype])
    parameters = build_parameters(
        variant.kernel,
        router=make_router_fields(builder, expert_count, expert_offset),
        token_count=token_count,
        tokens_per_block=tokens_per_block,
        x=Pointer("x"),
        row_stride=x.strides[0],
        column_count=layout.column_count,
        row_capacity=layout.padded_rows,
        codes=Pointer("out.rowwise"),
        scales=Pointer("out.rowwise_scale_inv"),
        sizes=Pointer("out.sizes"),
        destinations=Pointer("destinations"),
    )
    return [Launch(variant, (block_count,), (THREADS,), (parameters,))]
