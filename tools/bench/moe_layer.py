"""The whole expert layer, beside the same layer on PyTorch's bfloat16 grouped GEMM."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cuda.core import Stream

import cudrv
from cudrv import timing
from cudrv.core.dtypes import BF16
from cudrv.ops.fp8.spec import DEFAULT_SCALE_LAYOUT
from tools.bench import experts, long_calls
from tools.bench.common import BenchmarkContext, Row, check_result
from tools.bench.experts import MODELS, WEIGHT_NAMES, Case

# The last also quantizes the weights in both directions, as a step after an optimizer update must.
FORWARD, TRAINING, QUANTIZED_TRAINING = "forward", "forward_backward", "quantize_forward_backward"
TRAINING_TOKENS = 8192
EXTRA_CASES = [
    *(Case(model, QUANTIZED_TRAINING, TRAINING_TOKENS) for model in ("deepseek-v3", "mixtral")),
    *(
        Case(model, op, token_count)
        for model in ("hidden-2880", "384-experts", "skewed")
        for op, token_count in ((FORWARD, 16), (FORWARD, TRAINING_TOKENS), (TRAINING, TRAINING_TOKENS))
    ),
    Case("qwen3-30b", QUANTIZED_TRAINING, TRAINING_TOKENS),
]
EAGER_CASES = Case("qwen3-30b", "eager_forward", 1), Case("qwen3-30b", "eager_forward", 4096)
SAVED_BYTES_CASE = Case("qwen3-30b", "saved_bytes", TRAINING_TOKENS)
EAGER_CALLS_PER_ROUND = 40
EAGER_ROUND_COUNT = 5
SAMPLE_ROWS = 4
# The separate ops may round a few intermediate values to a neighbouring FP8 code.
L2_LIMIT = 0.02


def run_layer_suite(context: BenchmarkContext, compiles_torch: bool = False) -> Iterator[Row]:
    torch_times = context.read_recorded_times("pytorch_moe_layer.csv", Case)
    for case, us in context.read_recorded_times("fastest_peer_moe_layer.csv", Case).items():
        if context.is_selected(case):
            recorded = {"recorded_torch_us": torch_times[case], "recorded_peer_us": us}
            yield measure_case(case, context, compiles_torch) | recorded


def run_extra_suite(context: BenchmarkContext) -> Iterator[Row]:
    yield from (measure_case(case, context) for case in EXTRA_CASES if context.is_selected(case))
    yield from (measure_eager_case(case, context) for case in EAGER_CASES if context.is_selected(case))
    if context.is_selected(SAVED_BYTES_CASE):
        yield measure_saved_bytes(SAVED_BYTES_CASE, context)


def measure_case(case: Case, context: BenchmarkContext, compiles_torch: bool = False) -> Row:
    stream = context.stream
    read_bytes, written_bytes, flop_count = count_minimum_work(case)
    row = case._asdict() | {"bytes": read_bytes + written_bytes, "flops": flop_count}
    row["us"] = long_calls.time_us(prepare_calls(case, stream), stream)
    row["limit_us"] = experts.measure_fp8_limit_us(read_bytes, written_bytes, flop_count, stream)
    if context.has_peer("torch"):
        row["torch_eager_us"] = _time_torch_us(case, stream, is_compiled=False)
        if compiles_torch:
            row["torch_compiled_us"] = _time_torch_us(case, stream, is_compiled=True)
    return row


def count_minimum_work(case: Case) -> tuple[int, int, int]:
    """The bytes read, the bytes written and the floating-point operations."""
    model = MODELS[case.model]
    expert_elements = 3 * model.hidden_size * model.intermediate_size
    token_bytes = case.tokens * model.hidden_size * BF16.itemsize
    active_elements = experts.count_active_experts(model, case.tokens) * expert_elements
    quantized_bytes = round(active_elements * experts.BYTES_PER_2D_ELEMENT)
    flop_count = 2 * case.tokens * model.top_k * expert_elements
    if case.op == FORWARD:
        return quantized_bytes + token_bytes, token_bytes, flop_count
    weight_bytes = model.expert_count * expert_elements * BF16.itemsize
    read_bytes, written_bytes = 2 * (quantized_bytes + token_bytes), weight_bytes + 2 * token_bytes
    if case.op == QUANTIZED_TRAINING:
        return read_bytes + weight_bytes, written_bytes + 2 * quantized_bytes, 3 * flop_count
    return read_bytes, written_bytes, 3 * flop_count


def prepare_calls(case: Case, stream: Stream) -> list[Callable[[], Any]]:
    """A call for each operand set. Samples of the first set's results are checked against the separate ops."""
    model = MODELS[case.model]
    operand_sets = make_operand_sets(case, stream)
    x, _, _, gate_up, down = operand_sets[0]
    workspace = cudrv.empty(cudrv.moe_workspace_bytes(case.tokens, model.top_k, gate_up, down), np.uint8, stream=stream)
    options: dict[str, Any] = {"workspace": workspace, "stream": stream}
    if case.op == FORWARD:
        calls = [functools.partial(cudrv.moe_forward, *operands, **options) for operands in operand_sets]
        outputs = [call() for call in calls]
        _check_samples(case, outputs[:1], run_separate_ops(operand_sets[0], None, stream), stream)
        return [functools.partial(call, out=out) for call, out in zip(calls, outputs, strict=True)]

    # Without the offset of one row, it would equal x.
    grad_y = timing.make_normal_array((case.tokens + 1, model.hidden_size), x.dtype, stream=stream)[1:]
    y, saved = cudrv.moe_forward_train(*operand_sets[0], **options)
    gradients = cudrv.moe_backward(grad_y, saved, **options)
    results = [y, gradients.x, gradients.gate_up, gradients.down]
    _check_samples(case, results, run_separate_ops(operand_sets[0], grad_y, stream), stream)

    def run_training_step(operands: tuple[Any, ...], weights: tuple[Any, ...]) -> None:
        if case.op == QUANTIZED_TRAINING:
            for weight, quantized in zip(weights, operands[3:], strict=True):
                cudrv.group_quantize(weight, block="2d", columnwise=True, out=quantized, stream=stream)
        _, saved = cudrv.moe_forward_train(*operands, **options)
        cudrv.moe_backward(grad_y, saved, out=gradients, **options)

    weight_pairs = experts.zip_cycles(*(experts.make_weights(model, name, stream) for name in WEIGHT_NAMES))
    return [functools.partial(run_training_step, *each) for each in experts.zip_cycles(operand_sets, weight_pairs)]


def make_operand_sets(case: Case, stream: Stream, is_quantized: bool = True) -> list[tuple[Any, ...]]:
    """The five positional arguments of each call."""
    model = MODELS[case.model]
    router_outputs = experts.make_router_outputs(model, case.tokens)
    inputs = timing.make_normal_array((len(router_outputs), case.tokens, model.hidden_size), BF16, stream=stream)
    weights = (
        experts.quantize_weights(model, name, stream, DEFAULT_SCALE_LAYOUT)
        if is_quantized
        else experts.make_weights(model, name, stream)
        for name in WEIGHT_NAMES
    )
    return experts.zip_cycles(
        [inputs[index] for index in range(len(inputs))],
        [cudrv.to_device(output.expert_ids, stream=stream) for output in router_outputs],
        [cudrv.to_device(output.weights, stream=stream) for output in router_outputs],
        *weights,
    )


def run_separate_ops(operands: tuple[Any, ...], grad_y: Any, stream: Stream) -> list[cudrv.DeviceArray]:
    """The output and, with `grad_y`, the gradients of `x` and the weights. A host reference would take minutes."""
    x, expert_ids, routing_weights, gate_up, down = operands
    quantize = functools.partial(cudrv.group_quantize, columnwise=grad_y is not None, stream=stream)
    routing = cudrv.route(expert_ids, gate_up.layout.num_groups, weights=routing_weights, stream=stream)
    rows = quantize(x, routing)
    preactivation = cudrv.group_gemm(rows, gate_up, stream=stream)
    output_rows = cudrv.group_gemm(quantize(preactivation, rows.groups, activation="swiglu"), down, stream=stream)
    y = cudrv.combine_rows(output_rows, routing, routing_weights, stream=stream)
    if grad_y is None:
        return [y]
    quantize_weighted = functools.partial(quantize, preactivation, rows.groups, row_weights=routing.row_weights)
    grad_rows = quantize(grad_y, routing)
    grad_activated = cudrv.group_gemm_dgrad(grad_rows, down, stream=stream)
    grad_preactivation = quantize_weighted(activation="swiglu_backward", grad=grad_activated)
    return [
        y,
        cudrv.combine_rows(cudrv.group_gemm_dgrad(grad_preactivation, gate_up, stream=stream), routing, stream=stream),
        cudrv.group_gemm_wgrad(grad_preactivation, rows, stream=stream),
        cudrv.group_gemm_wgrad(grad_rows, quantize_weighted(activation="swiglu"), stream=stream),
    ]


def measure_eager_case(case: Case, context: BenchmarkContext) -> Row:
    """Wall-clock time per call with no graph, and with results that each call allocates."""
    stream = context.stream
    calls = [functools.partial(cudrv.moe_forward, *each, stream=stream) for each in make_operand_sets(case, stream)]
    row = case._asdict() | {"us": _time_eager_us(calls, lambda: cudrv.synchronize(stream))}
    if not context.has_peer("torch"):
        return row
    import torch

    from cudrv import torch as cudrv_torch
    from tools.bench import torch_layer

    operand_sets = make_operand_sets(case, stream, is_quantized=False)
    tensor_sets = [tuple(map(torch.from_dlpack, operands)) for operands in operand_sets]
    weight_pairs = [
        [cudrv_torch.group_quantize(weight, block="2d") for weight in tensors[3:]]
        for tensors in tensor_sets[: MODELS[case.model].copy_count]
    ]
    tensor_calls = [
        functools.partial(cudrv_torch.moe_forward, *tensors[:3], *weights)
        for tensors, weights in experts.zip_cycles(tensor_sets, weight_pairs)
    ]
    row["cudrv_torch_us"] = _time_eager_us(tensor_calls, torch.cuda.synchronize)
    torch_calls = [functools.partial(torch_layer.run_forward, *tensors) for tensors in tensor_sets]
    return row | {"torch_eager_us": _time_eager_us(torch_calls, torch.cuda.synchronize)}


def measure_saved_bytes(case: Case, context: BenchmarkContext) -> Row:
    """The memory that the forward pass retains for the backward pass: its inputs too, but not the weights."""
    stream = context.stream
    _, saved = cudrv.moe_forward_train(*make_operand_sets(case, stream)[0], stream=stream)
    arrays = saved.x, saved.routing_weights, saved.preactivation, *vars(saved.routing).values()
    row = case._asdict() | {"bytes": sum(array.nbytes for array in arrays if isinstance(array, cudrv.DeviceArray))}
    if context.has_peer("torch"):
        import torch

        from tools.bench import torch_layer

        tensors = map(torch.from_dlpack, make_operand_sets(case, stream, is_quantized=False)[0])
        row["torch_bytes"] = torch_layer.count_saved_bytes(*tensors)
    return row


def _check_samples(case: Case, results: list[Any], expected_results: list[Any], stream: Stream) -> None:
    names = "the output", "the gradient of x", "the gradient of gate_up", "the gradient of down"
    for name, *pair in zip(names, results, expected_results, strict=False):
        actual, expected = (each.reshape(-1, each.shape[-1])[-SAMPLE_ROWS:].numpy(stream=stream) for each in pair)
        check_result(experts.is_within_l2_limit(actual, expected, L2_LIMIT), case, name)


def _time_eager_us(calls: list[Any], synchronize: Callable[[], object]) -> float:
    times = []
    for _ in range(EAGER_ROUND_COUNT):
        start = time.perf_counter()
        for call in itertools.islice(itertools.cycle(calls), EAGER_CALLS_PER_ROUND):
            call()
        synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times) / EAGER_CALLS_PER_ROUND


def _time_torch_us(case: Case, stream: Stream, is_compiled: bool) -> float:
    import torch

    from tools.bench import pytorch, torch_layer

    function = torch.compile(torch_layer.run_forward, dynamic=False) if is_compiled else torch_layer.run_forward
    operand_sets = make_operand_sets(case, stream, is_quantized=False)
    if case.op != FORWARD:
        function = functools.partial(torch_layer.compute_gradients, function)
        grad_y = timing.make_normal_array(operand_sets[0][0].shape, BF16, stream=stream)
        operand_sets = [(grad_y, *operands) for operands in operand_sets]
    return pytorch.time_us(function, operand_sets, stream, has_long_calls=True)


SUITES = {
    "moe_layer": run_layer_suite,
    "moe_layer-compiled": functools.partial(run_layer_suite, compiles_torch=True),
    "moe_layer-extra": run_extra_suite,
}
