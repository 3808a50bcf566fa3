"""The family's ops, export samples and kernel variants."""

import itertools

from cudrv.core.dtypes import BF16, F16, F32, FLOAT_TYPES, U8, DType
from cudrv.core.plan import DeviceProperties, Variant
from cudrv.ops.common.family import VECTOR_SIZES, Family, get_launched_variants, make_placeholder
from cudrv.ops.gguf import heuristics
from cudrv.ops.gguf.api import linear, project_heads
from cudrv.ops.gguf.kernel_config import Problem
from cudrv.ops.gguf.projection_plan import make_projection_variant
from cudrv.ops.gguf.quantize_variants import list_quantize_variants
from cudrv.ops.gguf.spec import WeightLayout
from cudrv.ops.gguf.weight import QuantizedWeight, dequantize_rows
from cudrv.ops.gguf.weight_formats import FORMATS, SUPER_BLOCK_COLUMNS
from cudrv.runtime.dry_run import DryRun

# The activations' type and exceeds_fp16, which between them select the operand type and the tiles.
INPUT_CLASSES = (BF16, False), (F16, False), (F16, True), (F32, False)
# It shares no factor with a tile count, so the sample takes different tiles from one type to the next.
SAMPLE_STEP = 11


def list_variants() -> set[Variant]:
    """A sample in which every type, tile, activation type and vector size occurs. Their product is thousands."""
    stream = DryRun(DeviceProperties())
    outputs = itertools.cycle(itertools.product(FLOAT_TYPES, VECTOR_SIZES))
    for quant, (dtype, vector_size) in zip(FORMATS, outputs, strict=False):
        _plan_weight_ops(stream, quant, dtype, vector_size)
    sample = list_projection_variants()[::SAMPLE_STEP]
    return {*get_launched_variants(stream), *list_quantize_variants(), *sample}


def list_projection_variants() -> list[Variant]:
    """Every variant of the projection kernel that a plan can choose, without duplicates."""
    variants = []
    for quant, (dtype, exceeds_fp16), has_residual in itertools.product(FORMATS, INPUT_CLASSES, (False, True)):
        layout = WeightLayout.from_shape(quant, (4096, 4096))
        for token_count in 1, 4096:
            problem = Problem(layout, 1, token_count, dtype, exceeds_fp16, has_residual)
            variants += [make_projection_variant(problem, tile) for tile in heuristics.list_tiles(problem)]
    return list(dict.fromkeys(variants))


def _plan_weight_ops(stream: DryRun, quant: str, dtype: DType, vector_size: int) -> None:
    layout = WeightLayout.from_shape(quant, (64, SUPER_BLOCK_COLUMNS))
    weight = QuantizedWeight.from_blocks(make_placeholder(stream, (layout.file_bytes,), U8), *layout, stream=stream)
    out = make_placeholder(stream, (64, SUPER_BLOCK_COLUMNS + vector_size), dtype)[:, :SUPER_BLOCK_COLUMNS]
    dequantize_rows(weight, dtype=dtype, out=out, stream=stream)


FAMILY = Family(
    name="gguf",
    ops=(linear, project_heads, dequantize_rows),
    export_samples={
        "projection": "project_heads attn=bfloat16:32x16x128 weight=q5_0:4096x4096 bias=bfloat16:4096",
        "linear": "linear x=bfloat16:16x4096 weight=q4_k:4096x4096 residual=bfloat16:16x4096",
    },
    list_variants=list_variants,
)
