"""The family's ops, export samples and kernel variants."""

import itertools

from cudrv.core.dtypes import BF16, FP8_TYPES
from cudrv.core.plan import DeviceProperties, Variant
from cudrv.ops.common.family import Family, get_launched_variants, make_placeholder
from cudrv.ops.fp8.api import group_quantize
from cudrv.ops.gemm.api import group_gemm, group_gemm_dgrad, group_gemm_wgrad
from cudrv.runtime.dry_run import DryRun

# Groups, rows per group and K, one for each kernel config.
ROW_SHAPES = (1, 1, 512), (256, 1, 512), (256, 1, 2048), (1, 32, 512), (1, 64, 512), (1, 1024, 512)


def list_variants() -> set[Variant]:
    stream = DryRun(DeviceProperties())
    for (group_count, group_size, k), row_type, weight_type in itertools.product(ROW_SHAPES, FP8_TYPES, FP8_TYPES):
        x = make_placeholder(stream, (group_count, group_size, k), BF16)
        g, a = (group_quantize(x, columnwise=True, dtype=dtype, stream=stream) for dtype in (row_type, weight_type))
        w = group_quantize(
            make_placeholder(stream, (group_count, 256, k), BF16), block="2d", dtype=weight_type, stream=stream
        )
        group_gemm(g, w, stream=stream)
        group_gemm_wgrad(g, a, stream=stream)
    return get_launched_variants(stream)


FAMILY = Family(
    name="gemm",
    ops=(group_gemm, group_gemm_dgrad, group_gemm_wgrad),
    export_samples={
        "gemm": """group_quantize x=bfloat16:8x1536x2048 block=2d columnwise=true
        group_quantize x=bfloat16:4096x2048 group_sizes=int32:8 columnwise=true
        group_gemm a=@2 w=@1
        group_quantize x=@3 group_sizes=@2.groups columnwise=true
        group_gemm_dgrad g=@4 w=@1
        group_gemm_wgrad g=@4 a=@2"""
    },
    list_variants=list_variants,
)
