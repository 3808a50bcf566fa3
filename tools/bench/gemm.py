"""The grouped GEMMs of three models' expert layers, beside PyTorch's bfloat16 and DeepGEMM."""

import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from cuda.core import Stream
from numpy.typing import NDArray

import cudrv
from cudrv import timing
from cudrv.core.arithmetic import round_up
from cudrv.core.dtypes import BF16, F32, I32
from cudrv.ops.fp8.spec import TILE
from tools.bench import experts, long_calls
from tools.bench.common import BenchmarkContext, Row, check_result
from tools.bench.experts import MODELS, Case

MAX_DECODE_TOKENS = 128
DECODE_ALIGNMENT = 16
SAMPLE_ROWS = 16
SAMPLE_COLUMNS = 256
L2_LIMIT = 2.5e-3


class Problem(NamedTuple):
    """A case's sizes. `product` is "forward", "dgrad" or "wgrad", and the weight is [experts, N, K]."""

    model: experts.Model
    product: str
    weight_name: str
    token_count: int

    @classmethod
    def from_case(cls, case: Case) -> "Problem":
        product, weight_name = ("forward", case.op) if case.op in experts.WEIGHT_NAMES else case.op.split("_", 1)
        return cls(MODELS[case.model], product, weight_name, case.tokens)

    @property
    def row_count(self) -> int:
        return self.token_count * self.model.top_k

    @property
    def weight_shape(self) -> tuple[int, int, int]:
        return self.model.get_weight_shape(self.weight_name)

    @property
    def input_widths(self) -> tuple[int, ...]:
        """Those of the operands that have a row for each routed token."""
        _, output_size, input_size = self.weight_shape
        return {"forward": (input_size,), "dgrad": (output_size,), "wgrad": (output_size, input_size)}[self.product]

    def list_sizes(self) -> list[NDArray[Any]]:
        return [output.sizes for output in experts.make_router_outputs(self.model, self.token_count)]

    def count_traffic_bytes(self) -> tuple[int, int]:
        """The minimum bytes read and written."""
        expert_count, output_size, input_size = self.weight_shape
        read_bytes = self.row_count * sum(self.input_widths) * experts.BYTES_PER_1D_ELEMENT
        if self.product == "wgrad":
            return round(read_bytes), expert_count * output_size * input_size * BF16.itemsize
        active_count = experts.count_active_experts(self.model, self.token_count)
        read_bytes += active_count * output_size * input_size * experts.BYTES_PER_2D_ELEMENT
        output_width = output_size if self.product == "forward" else input_size
        return round(read_bytes), self.row_count * output_width * BF16.itemsize


def run_gemm_suite(context: BenchmarkContext) -> Iterator[Row]:
    for case, us in context.read_recorded_times("fastest_peer_group_gemm.csv", Case).items():
        if context.is_selected(case):
            yield measure_case(case, context) | {"recorded_peer_us": us}


def measure_case(case: Case, context: BenchmarkContext) -> Row:
    problem, stream = Problem.from_case(case), context.stream
    read_bytes, written_bytes = problem.count_traffic_bytes()
    flop_count = 2 * problem.row_count * math.prod(problem.weight_shape[1:])
    row = case._asdict() | {"bytes": read_bytes + written_bytes, "flops": flop_count}
    row["us"] = long_calls.time_us(prepare_calls(case, stream), stream)
    row["limit_us"] = experts.measure_fp8_limit_us(read_bytes, written_bytes, flop_count, stream)
    if context.has_peer("torch"):
        row["torch_bf16_us"] = _time_torch_us(problem, stream)
    if context.has_peer("deep_gemm"):
        row["deepgemm_us"] = _time_deepgemm_us(problem, stream)
    return row


def prepare_calls(case: Case, stream: Stream) -> list[Callable[[], Any]]:
    """A call for each operand set, with the sizes on the device. A sample of the first call's result is checked."""
    problem = Problem.from_case(case)
    op = getattr(cudrv, "group_gemm" if problem.product == "forward" else f"group_gemm_{problem.product}")
    alignment = DECODE_ALIGNMENT if case.tokens <= MAX_DECODE_TOKENS and problem.product != "wgrad" else TILE
    group_sizes = [cudrv.to_device(sizes, stream=stream) for sizes in problem.list_sizes()]
    operand_pairs = _quantize_operands(problem, group_sizes, stream, alignment=alignment)
    workspace = cudrv.empty(cudrv.group_gemm_workspace_bytes(problem.model.expert_count), np.uint8, stream=stream)
    calls = [functools.partial(op, *pair, workspace=workspace, stream=stream) for pair in operand_pairs]
    outputs = [call() for call in calls]
    check_result(_is_sample_correct(problem, operand_pairs[0], outputs[0], stream), case, "the output")
    return [functools.partial(call, out=out) for call, out in zip(calls, outputs, strict=True)]


def _make_inputs(problem: Problem, stream: Stream) -> list[cudrv.DeviceArray]:
    return [timing.make_normal_array((problem.row_count, width), BF16, stream=stream) for width in problem.input_widths]


def _quantize_operands(problem: Problem, group_sizes: list[Any], stream: Stream, **options: Any) -> list[Any]:
    """The two operands of each call. `group_sizes` has an argument for each routing."""
    is_wgrad = problem.product == "wgrad"
    quantize = functools.partial(cudrv.group_quantize, rowwise=not is_wgrad, columnwise=is_wgrad, stream=stream)
    operands = [[quantize(x, sizes, **options) for sizes in group_sizes] for x in _make_inputs(problem, stream)]
    if not is_wgrad:
        scale_layout = operands[0][0].layout.scale_layout
        operands.append(experts.quantize_weights(problem.model, problem.weight_name, stream, scale_layout))
    return experts.zip_cycles(*operands)


def _is_sample_correct(problem: Problem, operands: Any, out: cudrv.DeviceArray, stream: Stream) -> bool:
    """Compares the last rows and columns of the last active expert with float64 on the dequantized operands."""
    expert = np.flatnonzero(problem.list_sizes()[0])[-1]
    first_group, second_group = (operand.split(stream=stream)[expert] for operand in operands)
    is_wgrad = problem.product == "wgrad"
    result = out[int(expert)] if is_wgrad else out[first_group.start : first_group.start + first_group.size]
    rows = slice(max(len(result) - SAMPLE_ROWS, 0), len(result))
    columns = slice(result.shape[1] - SAMPLE_COLUMNS, result.shape[1])
    left = _dequantize_rows(first_group, "columnwise" if is_wgrad else "rowwise", "1d", rows, stream)
    second_direction = "rowwise" if problem.product == "forward" else "columnwise"
    right = _dequantize_rows(second_group, second_direction, operands[1].layout.block, columns, stream)
    actual = result[rows].numpy(stream=stream)[:, columns]
    return experts.is_within_l2_limit(actual, left @ right[:, : left.shape[1]].T, L2_LIMIT)


def _dequantize_rows(group: Any, direction: str, block: str, rows: slice, stream: Stream) -> NDArray[Any]:
    """float64 values of these rows of a group's codes, as they are stored."""
    codes = getattr(group, direction)[rows].numpy(stream=stream).astype(np.float64)
    scales = getattr(group, f"{direction}_scale_inv").numpy(stream=stream)
    row_scales = scales.T[rows] if block == "1d" else scales[np.r_[rows] // TILE]
    values: NDArray[Any] = codes * row_scales.repeat(TILE, axis=1)[:, : codes.shape[1]]
    return values


def _time_torch_us(problem: Problem, stream: Stream) -> float:
    """PyTorch gets the real rows only."""
    import torch

    from tools.bench import pytorch

    def multiply(offsets: Any, first: Any, second: Any) -> Any:
        left = first.T if problem.product == "wgrad" else first
        return torch._grouped_mm(left, second.mT if problem.product == "forward" else second, offsets)

    offsets = [cudrv.to_device(np.cumsum(sizes, dtype=I32), stream=stream) for sizes in problem.list_sizes()]
    operands = [[x] for x in _make_inputs(problem, stream)]
    if problem.product != "wgrad":
        operands.append(experts.make_weights(problem.model, problem.weight_name, stream))
    return pytorch.time_us(multiply, experts.zip_cycles(offsets, *operands), stream, has_long_calls=True)


def _time_deepgemm_us(problem: Problem, stream: Stream) -> float:
    """DeepGEMM at its default alignment of 128, with host sizes. Its wgrad accumulates into float32."""
    from tools.bench import pytorch

    deep_gemm = importlib.import_module("deep_gemm")
    expert_count, output_size, input_size = problem.weight_shape
    host_sizes = [sizes.tolist() for sizes in problem.list_sizes()]
    operand_pairs = _quantize_operands(problem, host_sizes, stream, scale_layout="deepgemm")

    def multiply(codes: Any, scales: Any, other_codes: Any, other_scales: Any, out: Any, *grouping: Any) -> None:
        operands = (codes, scales), (other_codes, other_scales)
        if problem.product == "wgrad":
            deep_gemm.k_grouped_fp8_gemm_nt_contiguous(*operands, out, *grouping, out)
        else:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*operands, out, *grouping)

    def make_wgrad_arguments(g: Any, a: Any, sizes: list[int]) -> tuple[Any, ...]:
        g_scales, a_scales = (q.columnwise_scale_inv.reshape(-1, q.layout.column_count).transpose(1, 0) for q in (g, a))
        out = cudrv.zeros(problem.weight_shape, F32, stream=stream)
        padded_sizes = [round_up(size, TILE) for size in sizes]
        device_sizes = cudrv.to_device(np.array(padded_sizes, I32), stream=stream)
        return g.columnwise, g_scales, a.columnwise, a_scales, out, padded_sizes, device_sizes

    def make_product_arguments(a: Any, w: Any, _: list[int]) -> tuple[Any, ...]:
        direction, width = ("rowwise", output_size) if problem.product == "forward" else ("columnwise", input_size)
        codes = w.get_buffer(direction).reshape(expert_count, width, -1)
        scales = w.get_buffer(f"{direction}_scale_inv").reshape(expert_count, width // TILE, -1)
        out = cudrv.empty((a.layout.padded_rows, width), BF16, stream=stream)
        return a.rowwise, a.rowwise_scale_inv.transpose(1, 0), codes, scales, out, a.row_groups

    make_arguments = make_wgrad_arguments if problem.product == "wgrad" else make_product_arguments
    argument_sets = [
        make_arguments(first, second, sizes) for (first, second), sizes in experts.zip_cycles(operand_pairs, host_sizes)
    ]
    return pytorch.time_us(multiply, argument_sets, stream, has_long_calls=True)


SUITES = {"group_gemm": run_gemm_suite}
