"""The family's ops, export samples and kernel variants."""

import itertools

from cudrv.core.dtypes import FLOAT_TYPES, DType
from cudrv.core.plan import DeviceProperties, Variant
from cudrv.ops.attention.api import repeat_kv, repeat_kv_backward
from cudrv.ops.common.family import VECTOR_SIZES, Family, get_launched_variants, make_placeholder
from cudrv.runtime.dry_run import DryRun


def list_variants() -> set[Variant]:
    stream = DryRun(DeviceProperties())
    for dtype, vector_size in itertools.product(FLOAT_TYPES, VECTOR_SIZES):
        _call_ops(stream, dtype, vector_size)
    return get_launched_variants(stream)


def _call_ops(stream: DryRun, dtype: DType, vector_size: int) -> None:
    x = make_placeholder(stream, (1, 2, 1, 128 + vector_size), dtype)
    repeat_kv(x, 4, stream=stream)
    repeat_kv_backward(x, 1, stream=stream)


FAMILY = Family(
    name="attention",
    ops=(repeat_kv, repeat_kv_backward),
    export_samples={
        "gqa": """repeat_kv kv=bfloat16:1x8x2048x128 num_heads=32
        repeat_kv_backward grad=@1 num_kv_heads=8"""
    },
    list_variants=list_variants,
)
