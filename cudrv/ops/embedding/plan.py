"""The plan of the embedding's forward pass."""

import math

from cudrv.core.arithmetic import ceil_div
from cudrv.core.array_spec import ArraySpec, get_vector_size
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import TYPE_NAMES, Launch, Pointer, StatusWord, Variant
from cudrv.core.plan_builder import PlanBuilder, with_variable_options
from cudrv.core.symbolic import minimum
from cudrv.ops.embedding.heuristics import FORWARD_THREADS, select_forward_config
from cudrv.ops.embedding.keys import declare_start, make_id_keys, make_position_keys
from cudrv.ops.embedding.spec import HostStart, infer_embed_shape


@with_variable_options("host_start")
def plan_embed(builder: PlanBuilder, host_start: HostStart) -> list[Launch]:
    ids = builder.get_input("ids")
    wte = builder.get_input("wte")
    wpe = builder.get_optional_input("wpe")
    out = builder.declare_output("out", infer_embed_shape(ids, wte, wpe), wte.dtype)
    start = declare_start(builder, host_start, "wpe")
    if out.size == 0:
        return []

    batch_size, sequence_length, channel_count = out.shape
    vector_size = get_vector_size(out, wte, wte if wpe is None else wpe)
    used_row_count = minimum(ids.size, wte.shape[0]) + (0 if wpe is None else sequence_length)
    config = select_forward_config(out, vector_size, used_row_count, builder.properties.sm_count)
    variant = Variant.from_defines(
        "embed",
        DTYPE=TYPE_NAMES[out.dtype],
        VECTOR_SIZE=vector_size,
        TOKENS_PER_THREAD=config.tokens_per_thread,
        THREADS=FORWARD_THREADS,
        ID_BYTES=ids.dtype.itemsize,
        HAS_STARTS=isinstance(start, ArraySpec),
    )
    parameters = build_parameters(
        "embed",
        ids=make_id_keys("embed", ids, wte.shape[0]),
        positions=make_position_keys("embed", start, 0 if wpe is None else wpe.shape[0]),
        status=StatusWord(),
        batch_size=batch_size,
        sequence_length=sequence_length,
        channel_count=channel_count,
        partition_batch_size=config.partition_shape[0],
        partition_sequence_length=config.partition_shape[1],
        wte={"data": Pointer("wte"), "row_stride": wte.strides[0]},
        wpe={"data": builder.get_pointer("wpe"), "row_stride": 0 if wpe is None else wpe.strides[0]},
        out=Pointer("out"),
        out_sequence_stride=out.strides[0],
        out_token_stride=out.strides[1],
    )
    rows_per_block = FORWARD_THREADS // config.threads_per_row
    grid = (
        ceil_div(math.prod(config.partition_shape), rows_per_block),
        ceil_div(channel_count // vector_size, config.threads_per_row),
    )
    return [Launch(variant, grid, (config.threads_per_row, rows_per_block), (parameters,))]
