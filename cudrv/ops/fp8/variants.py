"""The family's ops, export samples and kernel variants."""

import itertools
from typing import Any

from cudrv.core.dtypes import FLOAT_TYPES, FP8_TYPES, DType
from cudrv.core.plan import DeviceProperties, Variant
from cudrv.ops.common.family import BOOLEANS, Family, get_launched_variants, make_placeholder
from cudrv.ops.fp8.api import group_dequantize, group_quantize
from cudrv.ops.fp8.tensor import GroupQuantized
from cudrv.runtime.dry_run import DryRun

# Small and large, each too narrow for TMA and wide enough.
FP8_SHAPES = ((128, 32), (128, 256), (1 << 20, 32), (1 << 20, 256))


def list_variants() -> set[Variant]:
    stream = DryRun(DeviceProperties())
    for float_type, aligned in itertools.product(FLOAT_TYPES, BOOLEANS):
        _call_ops(stream, float_type, aligned)
    return get_launched_variants(stream)


def _call_ops(stream: DryRun, float_type: DType, aligned: bool) -> None:
    directions = (True, False), (False, True), (True, True)
    modes = ("1d", None), ("2d", None), ("1d", "swiglu"), ("1d", "swiglu_backward")
    for shape, fp8_type, (block, activation), (rowwise, columnwise), dbias in itertools.product(
        FP8_SHAPES, FP8_TYPES, modes, directions, BOOLEANS
    ):
        x = make_placeholder(stream, shape, float_type, aligned)
        grad = None
        if activation == "swiglu_backward":
            grad = make_placeholder(stream, (shape[0], shape[1] // 2), float_type)
        options: dict[str, Any] = {"block": block, "rowwise": rowwise, "columnwise": columnwise, "dtype": fp8_type}
        layout = group_quantize(x, dbias=dbias, activation=activation, grad=grad, stream=stream, **options).layout
        if activation is None:
            specs = layout.buffers.items()
            buffers = {name: make_placeholder(stream, spec.shape, spec.dtype, aligned) for name, spec in specs}
            out = GroupQuantized.of(layout, buffers)
            group_quantize(x, dbias=dbias, out=out, stream=stream, **options)
            group_dequantize(out, dtype=float_type, direction=layout.directions[0], stream=stream)


FAMILY = Family(
    name="fp8",
    ops=(group_quantize, group_dequantize),
    export_samples={
        "fp8": """group_quantize x=bfloat16:8192x2048 group_sizes=int32:32 columnwise=true
        group_dequantize q=@1"""
    },
    list_variants=list_variants,
)
