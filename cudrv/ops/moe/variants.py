"""The family's ops, export samples and kernel variants."""

import itertools

from cudrv.core.dtypes import BF16, FLOAT_TYPES, FP8_TYPES, I32, DType
from cudrv.core.plan import DeviceProperties, Variant
from cudrv.ops.common.family import BOOLEANS, Family, get_launched_variants, make_placeholder
from cudrv.ops.fp8.api import group_quantize
from cudrv.ops.moe.api import route
from cudrv.ops.moe.combine_api import combine_rows, combine_rows_backward
from cudrv.ops.moe.combine_plan import SLOTS_PER_PASS
from cudrv.ops.moe.layer_api import moe_backward, moe_forward, moe_forward_train
from cudrv.runtime.dry_run import DryRun


def list_variants() -> set[Variant]:
    stream = DryRun(DeviceProperties())
    for float_type, aligned in itertools.product(FLOAT_TYPES, BOOLEANS):
        _call_ops(stream, float_type, aligned)
        _call_combine_ops(stream, float_type, aligned)
        _call_inference(stream, float_type)
    for token_count, intermediate_size, fp8_type in itertools.product((1, 64, 1024), (128, 192), FP8_TYPES):
        _call_layer(stream, token_count, intermediate_size, fp8_type)
    return get_launched_variants(stream)


def _call_ops(stream: DryRun, float_type: DType, aligned: bool) -> None:
    routing = route(make_placeholder(stream, (4096, 8), I32), 32, stream=stream)
    for fp8 in FP8_TYPES:
        group_quantize(make_placeholder(stream, (4096, 4096), float_type, aligned), routing, dtype=fp8, stream=stream)


def _call_combine_ops(stream: DryRun, float_type: DType, aligned: bool) -> None:
    for top_k, grad_type in itertools.product(SLOTS_PER_PASS, FLOAT_TYPES):
        routing = route(make_placeholder(stream, (16, top_k), I32), 1, stream=stream)
        rows = make_placeholder(stream, (128, 256), float_type, aligned)
        combine_rows(rows, routing, stream=stream)
        combine_rows_backward(make_placeholder(stream, (16, 256), grad_type), rows, routing, stream=stream)


def _call_inference(stream: DryRun, float_type: DType) -> None:
    shapes = (256, 128), (128, 128)
    gate_up, down = (
        group_quantize(make_placeholder(stream, shape, BF16), block="2d", stream=stream) for shape in shapes
    )
    expert_ids, weights = (make_placeholder(stream, (1, 1), dtype) for dtype in (I32, BF16))
    moe_forward(make_placeholder(stream, (1, 128), float_type), expert_ids, weights, gate_up, down, stream=stream)


def _call_layer(stream: DryRun, token_count: int, intermediate_size: int, fp8_type: DType) -> None:
    for weight_gradients in BOOLEANS:
        shapes = (256, 2 * intermediate_size, 256), (256, 256, intermediate_size)
        gate_up, down = (
            group_quantize(
                make_placeholder(stream, shape, BF16), block="2d", columnwise=True, dtype=fp8_type, stream=stream
            )
            for shape in shapes
        )
        x = make_placeholder(stream, (token_count, 256), BF16)
        expert_ids, weights = (make_placeholder(stream, (token_count, 256), dtype) for dtype in (I32, BF16))
        _, saved = moe_forward_train(x, expert_ids, weights, gate_up, down, stream=stream)
        moe_backward(x, saved, grad_dtype=fp8_type, weight_gradients=weight_gradients, stream=stream)


FAMILY = Family(
    name="moe",
    ops=(route, combine_rows, combine_rows_backward, moe_forward, moe_forward_train, moe_backward),
    export_samples={
        "moe": """route expert_ids=int32:1024x8 num_experts=32 weights=float32:1024x8
        group_quantize x=bfloat16:1024x2048 group_sizes=@1
        group_quantize x=bfloat16:12160x1536 group_sizes=@2.groups activation=swiglu row_weights=@1.row_weights
        combine_rows rows=bfloat16:12160x2048 routing=@1 weights=float32:1024x8
        combine_rows_backward grad_y=bfloat16:1024x2048 rows=bfloat16:12160x2048 routing=@1 weights=float32:1024x8""",
        "moe_layer": """group_quantize x=bfloat16:32x1536x2048 block=2d columnwise=true
        group_quantize x=bfloat16:32x2048x768 block=2d columnwise=true
        moe_forward_train x=bfloat16:1024x2048 expert_ids=int32:1024x8 routing_weights=float32:1024x8 gate_up=@1 down=@2
        moe_backward grad_y=bfloat16:1024x2048 saved=@3.1
        moe_forward x=bfloat16:16x2048 expert_ids=int32:16x8 routing_weights=float32:16x8 gate_up=@1 down=@2""",
    },
    list_variants=list_variants,
)
