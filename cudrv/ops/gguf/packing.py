"""Packs weights on the device: from host blocks, device blocks or device floats. Each function waits once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cudrv.core.dtypes import F32, I32, U8
from cudrv.ops.common.rounding import HostArray
from cudrv.ops.copy.api import copy_array
from cudrv.ops.gguf import reference
from cudrv.ops.gguf.block_decoding import FLOAT_DTYPES
from cudrv.ops.gguf.block_encoding import make_scale_error
from cudrv.ops.gguf.expert_axis import add_expert_axis
from cudrv.ops.gguf.quantize_plan import plan_quantize_blocks
from cudrv.ops.gguf.spec import ROW_TILE_ROWS, WeightLayout
from cudrv.ops.gguf.weight_plan import plan_pack_weight
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.creation import empty, zeros
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.protocols import Operand, StreamLike
from cudrv.runtime.scope import StreamScope

# Host blocks pass through one device buffer of at most this size, unless a single row tile is larger.
STAGING_BYTES = 64 << 20


class PackedWeight(NamedTuple):
    """The fields of a QuantizedWeight."""

    layout: WeightLayout
    exceeds_fp16: bool
    packed: DeviceArray
    expert_count: int | None


class _Segment(NamedTuple):
    """Whole row tiles or whole experts, which are contiguous both in the file's order and in the packed layout."""

    source: reference.QuantizedWeight
    packed: DeviceArray


def check_can_wait(stream: StreamLike) -> None:
    with StreamScope(stream) as scope:
        scope.check_not_capturing("building a QuantizedWeight")


def pack_host_weights(
    weights: Sequence[reference.QuantizedWeight],
    stream: StreamLike,
    report_progress: Callable[[int], object] = lambda byte_count: None,
) -> list[PackedWeight]:
    """`report_progress` receives the size of each copy. Every allocation precedes the first copy."""
    check_can_wait(stream)
    packed_shapes = [add_expert_axis(weight.layout.packed_shape, weight.expert_count) for weight in weights]
    packed_arrays = [empty(shape, U8, stream=stream) for shape in packed_shapes]
    segments = [
        (index, segment)
        for index, weight in enumerate(weights)
        for segment in _split_segment(_Segment(weight, packed_arrays[index]))
    ]
    staging_bytes = max((segment.source.blocks.nbytes for _, segment in segments), default=0)
    staging = empty(staging_bytes, U8, stream=stream)
    exceeds_fp16 = zeros((len(weights), 1), I32, stream=stream)
    for index, (source, packed) in segments:
        blocks = staging[: source.blocks.nbytes]
        blocks.copy_from(source.blocks.reshape(-1), stream=stream)
        operands = {"blocks": blocks, "weight": packed, "exceeds_fp16": exceeds_fp16[index]}
        dispatch_op(plan_pack_weight, stream, operands, source.layout, source.expert_count)
        report_progress(blocks.nbytes)
    flags = exceeds_fp16.numpy(stream=stream)[:, 0]
    return [
        PackedWeight(weight.layout, bool(flag), packed, weight.expert_count)
        for weight, flag, packed in zip(weights, flags, packed_arrays, strict=True)
    ]


def pack_device_blocks(
    blocks: Operand, layout: WeightLayout, expert_count: int | None, stream: StreamLike
) -> PackedWeight:
    check_can_wait(stream)
    exceeds_fp16 = zeros(1, I32, stream=stream)
    packed = enqueue_packing(blocks, layout, expert_count, exceeds_fp16, stream)
    return PackedWeight(layout, bool(exceeds_fp16.numpy(stream=stream)[0]), packed, expert_count)


def pack_device_floats(
    matrix: DeviceArray, layout: WeightLayout, expert_count: int | None, stream: StreamLike
) -> PackedWeight:
    """Raises ValueError if a block's scale is not finite in float16."""
    check_can_wait(stream)
    if layout.format.is_float:
        values = copy_array(matrix, dtype=FLOAT_DTYPES[layout.quant], stream=stream)
        return pack_device_blocks(values, layout, expert_count, stream)
    # The two kernels' flags share an array, so that one copy reads both.
    flags = zeros(2, I32, stream=stream)
    operands = {"matrix": _to_rows(matrix, stream), "invalid_magnitude": flags[1:]}
    _, allocated = dispatch_op(plan_quantize_blocks, stream, operands, layout.quant)
    packed = enqueue_packing(allocated["blocks"], layout, expert_count, flags[:1], stream)
    exceeds_fp16, invalid_magnitude = flags.numpy(stream=stream)
    if invalid_magnitude:
        raise make_scale_error(invalid_magnitude.view(F32))
    return PackedWeight(layout, bool(exceeds_fp16), packed, expert_count)


def enqueue_packing(
    blocks: Operand,
    layout: WeightLayout,
    expert_count: int | None,
    exceeds_fp16: DeviceArray | None,
    stream: StreamLike,
) -> DeviceArray:
    """Returns the packed array, without waiting for it."""
    operands = {"blocks": blocks, "exceeds_fp16": exceeds_fp16}
    _, allocated = dispatch_op(plan_pack_weight, stream, operands, layout, expert_count)
    packed: DeviceArray = allocated["weight"]
    return packed


def _to_rows(matrix: DeviceArray, stream: StreamLike) -> DeviceArray:
    """A 2-D array whose innermost stride is 1. It is a copy only if no view will do."""
    if matrix.ndim == 2 and matrix.strides[1] == 1:
        return matrix
    dense = matrix if matrix.spec.is_contiguous else copy_array(matrix, stream=stream)
    return dense.reshape(-1, matrix.shape[-1])


def _split_segment(segment: _Segment) -> Iterator[_Segment]:
    """Halves the first axis until the blocks fit in STAGING_BYTES."""
    source, packed = segment
    has_experts = source.expert_count is not None
    if source.blocks.nbytes <= STAGING_BYTES or (len(packed) == 1 and not has_experts):
        yield segment
    elif len(packed) == 1:
        yield from _split_segment(_Segment(source[0], packed[0]))
    else:
        middle = len(packed) // 2
        source_middle = middle if has_experts else middle * ROW_TILE_ROWS
        yield from _split_segment(_make_segment(source.layout, source.blocks[:source_middle], packed[:middle]))
        yield from _split_segment(_make_segment(source.layout, source.blocks[source_middle:], packed[middle:]))


def _make_segment(layout: WeightLayout, blocks: HostArray, packed: DeviceArray) -> _Segment:
    segment_layout = layout._replace(shape=(blocks.shape[-3], layout.shape[1]))
    return _Segment(reference.QuantizedWeight(segment_layout, blocks), packed)
