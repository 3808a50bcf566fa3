"""The family's ops, export samples and kernel variants."""

import itertools

from cudrv.core.dtypes import F32, FLOAT_TYPES, I32, INDEX_TYPES, DType
from cudrv.core.plan import DeviceProperties, Variant
from cudrv.ops.common.family import VECTOR_SIZES, Family, get_launched_variants, make_placeholder
from cudrv.ops.embedding.api import embed, embed_backward
from cudrv.runtime.dry_run import DryRun


def list_variants() -> set[Variant]:
    stream = DryRun(DeviceProperties())
    for dtype, vector_size in itertools.product(FLOAT_TYPES, VECTOR_SIZES):
        _call_ops(stream, dtype, vector_size)
    return get_launched_variants(stream)


def _call_ops(stream: DryRun, dtype: DType, vector_size: int) -> None:
    channel_count = 1024 + vector_size
    for token_count, table_dtype, id_dtype in itertools.product((1, 1 << 20), (dtype, F32), INDEX_TYPES):
        ids = make_placeholder(stream, (1, token_count), id_dtype)
        table = make_placeholder(stream, (1 << 20, channel_count), table_dtype)
        for start in (0, make_placeholder(stream, (1,), I32)):
            embed(ids, table, table, start=start, stream=stream)
        grad = make_placeholder(stream, (1, token_count, channel_count), dtype)
        embed_backward(grad, ids, table, stream=stream)


FAMILY = Family(
    name="embedding",
    ops=(embed, embed_backward),
    export_samples={
        "embedding": """embed ids=int32:8x1024 wte=bfloat16:50257x768 wpe=bfloat16:1024x768
        embed_backward grad=@1 ids=int32:8x1024 dwte=bfloat16:50257x768 dwpe=bfloat16:1024x768"""
    },
    list_variants=list_variants,
)
