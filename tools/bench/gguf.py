"""The projection benchmarks: ggml's table, float32 activations, and shapes between the table's rows."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from cuda.core import Stream

import cudrv
from cudrv import reference, timing
from cudrv.core.dtypes import BF16, F16, F32, U8, DType
from cudrv.ops.common.rounding import HostArray
from cudrv.ops.gguf.block_encoding import ENCODABLE_TYPES
from cudrv.ops.gguf.spec import WeightLayout
from tools.bench.common import BenchmarkContext, Row, check_result, measure_limit_us
from tools.random_weights import make_centered_weight

# The arithmetic limit: dense cuBLAS at its peak on these cards, plus the minimum duration of a launch.
PEAK_FLOPS_PER_US = 790e6
LAUNCH_US = 1.5
HUMMING_TILE = 128
L2_LIMITS = {F32: 5e-5, F16: 8e-4, BF16: 4e-3}
# A weight's rows repeat after this many, since making them on the host is slow.
DISTINCT_ROW_COUNT = 257
INTERMEDIATE_TYPES = "q5_0", "q8_0"
INTERMEDIATE_LAYERS = (32, 128, 4096), (28, 128, 3584), (64, 128, 5120)
INTERMEDIATE_TOKENS = 1, 3, 9, 17, 33, 65, 100, 129, 257, 600, 1000, 3000


class Case(NamedTuple):
    """The fields are the columns of tools/recorded/ggml_projection.csv."""

    quant: str
    heads: int
    head_dim: int
    out_features: int
    tokens: int

    @property
    def layout(self) -> WeightLayout:
        return WeightLayout.from_shape(self.quant, (self.out_features, self.heads * self.head_dim))

    @property
    def op(self) -> str:
        return "decode" if self.tokens <= 32 else "batch" if self.tokens <= 512 else "prefill"

    def count_traffic_bytes(self, dtype: DType) -> tuple[int, int]:
        """The minimum bytes read and written."""
        feature_count, column_count = self.layout.shape
        read_bytes = self.layout.file_bytes + self.tokens * column_count * dtype.itemsize
        return read_bytes, self.tokens * feature_count * dtype.itemsize


class Operands(NamedTuple):
    attn: cudrv.DeviceArray
    weight: cudrv.QuantizedWeight
    bias: cudrv.DeviceArray
    out: cudrv.DeviceArray


def benchmark_ggml_cases(context: BenchmarkContext) -> Iterator[Row]:
    humming_times = context.read_recorded_times("humming_projection.csv", Case)
    for case, us in context.read_recorded_times("ggml_projection.csv", Case).items():
        if context.is_selected(case):
            yield measure_case(case, context) | {"recorded_ggml_us": us, "recorded_humming_us": humming_times[case]}


def benchmark_float32(context: BenchmarkContext) -> Iterator[Row]:
    for case, us in context.read_recorded_times("ggml_projection.csv", Case).items():
        if context.is_selected(case):
            f32_us, bf16_us = (
                timing.time_us(prepare_calls(case, dtype, context.stream), stream=context.stream)
                for dtype in (F32, BF16)
            )
            yield {"op": case.op, **case._asdict(), "us": f32_us, "bf16_us": bf16_us, "recorded_ggml_us": us}


def benchmark_intermediate_shapes(context: BenchmarkContext) -> Iterator[Row]:
    for layer, quant, tokens in itertools.product(INTERMEDIATE_LAYERS, INTERMEDIATE_TYPES, INTERMEDIATE_TOKENS):
        if context.is_selected(case := Case(quant, *layer, tokens)):
            yield measure_case(case, context)


def measure_case(case: Case, context: BenchmarkContext, dtype: DType = BF16, token_major: bool = False) -> Row:
    calls = prepare_calls(case, dtype, context.stream, token_major)
    return {"op": case.op, **case._asdict(), **measure_calls(calls, case, dtype, context)}


def measure_calls(calls: list[Callable[[], Any]], case: Case, dtype: DType, context: BenchmarkContext) -> Row:
    """The time of `calls`, which compute `case`, with its limit and, if it is installed, Humming's time."""
    read_bytes, written_bytes = case.count_traffic_bytes(dtype)
    us = timing.time_us(calls, stream=context.stream)
    arithmetic_us = LAUNCH_US + 2 * case.tokens * case.heads * case.head_dim * case.out_features / PEAK_FLOPS_PER_US
    limit_us = max(measure_limit_us(read_bytes, written_bytes, context.stream), arithmetic_us)
    row = {"bytes": read_bytes + written_bytes, "us": us, "limit_us": limit_us}
    return row | _measure_humming_us(case, context.stream) if context.has_peer("humming") else row


def prepare_calls(case: Case, dtype: DType, stream: Stream, token_major: bool = False) -> list[Callable[[], Any]]:
    """A call for each operand set. The first call's result is checked."""
    operand_sets = make_operand_sets(case, dtype, stream, token_major)
    calls: list[Callable[[], Any]] = [
        functools.partial(cudrv.project_heads, attn, weight, bias, out=out, stream=stream)
        for attn, weight, bias, out in operand_sets
    ]
    check_product(calls[0](), case, operand_sets[0].attn, operand_sets[0].bias, stream)
    return calls


def check_product(
    out: cudrv.DeviceArray, case: Case, attn: cudrv.DeviceArray, bias: cudrv.DeviceArray | None, stream: Stream
) -> None:
    """Compares a sample of the rows and columns of `out` with the reference."""
    features = np.s_[:: case.out_features // 128 | 1]
    tokens = np.s_[:: -max(case.tokens // 2, 1)]
    actual = out[tokens, features].numpy(stream=stream).astype(F32)
    sampled_attn = attn[:, tokens].numpy(stream=stream).astype(F32)
    sampled_bias = None if bias is None else bias[features].numpy(stream=stream).astype(F32)

    distinct_rows = _make_distinct_rows(case.quant, case.layout.shape[1])
    sampled_blocks = distinct_rows[np.arange(case.out_features)[features] % DISTINCT_ROW_COUNT]
    sampled_shape = len(sampled_blocks), case.layout.shape[1]
    sampled_weight = reference.QuantizedWeight.from_blocks(sampled_blocks, case.quant, sampled_shape)
    expected = reference.project_heads(sampled_attn, sampled_weight, sampled_bias)
    error = np.linalg.norm(actual - expected)
    check_result(error <= L2_LIMITS[out.dtype] * np.linalg.norm(expected), case, "the output")


def make_operand_sets(case: Case, dtype: DType, stream: Stream, token_major: bool = False) -> list[Operands]:
    """Enough sets of random operands that no call finds its data in the L2 cache."""
    inputs = _make_inputs(case, dtype, stream)
    if token_major:
        inputs = inputs.reshape(-1, case.tokens, case.heads, case.head_dim).transpose(0, 2, 1, 3)
    bias = timing.make_normal_array(case.out_features, dtype, stream=stream)
    outputs = cudrv.empty((len(inputs), case.tokens, case.out_features), dtype, stream=stream)
    weights = _make_weights(case.layout, stream)
    return [Operands(inputs[index], weights[index], bias, outputs[index]) for index in range(len(inputs))]


def _make_inputs(case: Case, dtype: DType, stream: Stream) -> cudrv.DeviceArray:
    set_count = timing.count_operand_sets(sum(case.count_traffic_bytes(dtype)))
    return timing.make_normal_array((set_count, case.heads, case.tokens, case.head_dim), dtype, stream=stream)


@functools.lru_cache(maxsize=1)
def _make_weights(layout: WeightLayout, stream: Stream) -> list[cudrv.QuantizedWeight]:
    """A copy of one random weight for each operand set of the case with the fewest tokens."""
    row_count, column_count = layout.shape
    distinct_rows = _make_distinct_rows(layout.quant, column_count)
    blocks = cudrv.empty((row_count, distinct_rows.shape[1]), U8, stream=stream)
    filled_count = min(row_count, DISTINCT_ROW_COUNT)
    blocks[:filled_count].copy_from(distinct_rows[:filled_count], stream=stream)
    while filled_count < row_count:
        copied_count = min(filled_count, row_count - filled_count)
        blocks[filled_count : filled_count + copied_count].copy_from(blocks[:copied_count], stream=stream)
        filled_count += copied_count
    set_count = timing.count_operand_sets(layout.file_bytes)
    return [cudrv.QuantizedWeight.from_blocks(blocks, *layout, stream=stream) for _ in range(set_count)]


@functools.lru_cache(maxsize=2)
def _make_distinct_rows(quant: str, column_count: int) -> HostArray:
    """The bytes of each row: normal weights if cudrv can quantize to the type, and otherwise random codes."""
    shape = DISTINCT_ROW_COUNT, column_count
    if quant in ENCODABLE_TYPES:
        matrix = np.random.default_rng(0).standard_normal(shape, F32) / 50
        weight = reference.QuantizedWeight.from_float(matrix, quant)
    else:
        weight = make_centered_weight(quant, shape)
    return weight.blocks.reshape(DISTINCT_ROW_COUNT, -1)


def _measure_humming_us(case: Case, stream: Stream) -> Row:
    """Integer weights of the same width in groups of 32, with a zero point if the type has an offset.

    It has no bias, and includes the copy to token-major that several heads need.
    """
    from tools.bench import pytorch

    inputs = _make_inputs(case, BF16, stream)
    layers = _make_humming_layers(case.layout)
    operand_sets = [(layers[index], inputs[index]) for index in range(len(inputs))]
    return {
        "humming_us": pytorch.time_us(
            lambda layer, attn: layer(attn.transpose(0, 1).flatten(1).contiguous()), operand_sets, stream
        )
    }


@functools.lru_cache(maxsize=1)
def _make_humming_layers(layout: WeightLayout) -> list[Any]:
    import torch
    from humming.layer import HummingLayer

    config = {"dtype": f"int{layout.format.code_bits}", "group_size": 32, "has_zero_point": layout.format.has_offset}
    padding = {"pad_n_to_multiple": HUMMING_TILE, "pad_k_to_multiple": HUMMING_TILE}
    layer = HummingLayer(*layout.shape, weight_config=config, torch_dtype=torch.bfloat16, **padding).cuda()
    layer.load_from_unquantized(torch.randn(layout.shape, dtype=torch.bfloat16, device="cuda") / 50)
    layer.transform()
    layers = [copy.copy(layer) for _ in range(timing.count_operand_sets(layout.file_bytes))]
    for layer_copy in layers:
        layer_copy._parameters = copy.deepcopy(layer._parameters)
    torch.cuda.synchronize()
    return layers


SUITES = {
    "projection": benchmark_ggml_cases,
    "projection-f32": benchmark_float32,
    "projection-between": benchmark_intermediate_shapes,
}
