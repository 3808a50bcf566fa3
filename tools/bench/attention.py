"""The repeat_kv benchmark."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cuda.core import Stream

import cudrv
from cudrv import reference, timing
from tools.bench.common import DTYPES, BenchmarkContext, Row, check_result, measure_limit_us

SHAPES = (1, 14, 2, 512, 64), (1, 32, 8, 2048, 128), (8, 64, 8, 2048, 128)


class Case(NamedTuple):
    op: str
    dtype: str
    batch: int
    heads: int
    kv_heads: int
    seq: int
    head_dim: int


def run_suite(context: BenchmarkContext) -> Iterator[Row]:
    for dtype, shape, op in itertools.product(("f32", "bf16"), SHAPES, ("forward", "backward")):
        if context.is_selected(case := Case(op, dtype, *shape)):
            yield measure_case(case, context)


def measure_case(case: Case, context: BenchmarkContext, extra_tokens: int = 0) -> Row:
    calls, inputs, outputs = prepare_case(case, context.stream, extra_tokens)
    read_bytes, written_bytes = inputs[0].nbytes, outputs[0].nbytes
    row = case._asdict() | {"bytes": read_bytes + written_bytes, "us": timing.time_us(calls, stream=context.stream)}
    row["limit_us"] = measure_limit_us(read_bytes, written_bytes, context.stream)
    return row | _time_pytorch(case, inputs, context.stream) if context.has_peer("torch") else row


def prepare_case(
    case: Case, stream: Stream, extra_tokens: int = 0
) -> tuple[list[Callable[[], Any]], cudrv.DeviceArray, cudrv.DeviceArray]:
    """Returns checked calls, and their inputs and outputs. Each input is a slice of `extra_tokens` more tokens."""
    dtype = DTYPES[case.dtype]
    is_forward = case.op == "forward"
    name = "repeat_kv" if is_forward else "repeat_kv_backward"
    input_heads, output_heads = (case.kv_heads, case.heads) if is_forward else (case.heads, case.kv_heads)
    bytes_per_call = case.batch * (input_heads + output_heads) * case.seq * case.head_dim * dtype.itemsize
    set_count = timing.count_operand_sets(bytes_per_call)
    storage_shape = set_count, case.batch, input_heads, case.seq + extra_tokens, case.head_dim
    inputs = timing.make_normal_array(storage_shape, dtype, stream=stream)[..., : case.seq, :]
    outputs = cudrv.empty((set_count, case.batch, output_heads, case.seq, case.head_dim), dtype, stream=stream)
    calls: list[Callable[[], Any]] = [
        functools.partial(getattr(cudrv, name), inputs[i], output_heads, out=outputs[i], stream=stream)
        for i in range(set_count)
    ]
    expected = getattr(reference, name)(inputs[0, -1:, :, -9:].numpy(stream=stream), output_heads)
    check_result(calls[0]()[-1:, :, -9:].numpy(stream=stream).tobytes() == expected.tobytes(), case, "the output")
    return calls, inputs, outputs


def _time_pytorch(case: Case, inputs: cudrv.DeviceArray, stream: Stream) -> Row:
    from tools.bench import pytorch

    def forward(kv: Any) -> Any:
        return kv[:, :, None].expand(-1, -1, case.heads // case.kv_heads, -1, -1).flatten(1, 2)

    def backward(grad: Any) -> Any:
        return grad.unflatten(1, (case.kv_heads, -1)).sum(2)

    operand_sets = [(inputs[index],) for index in range(len(inputs))]
    function = pytorch.select_faster_form(forward if case.op == "forward" else backward, operand_sets, stream, case)
    return {"torch_us": pytorch.time_us(function, operand_sets, stream)}


SUITES = {"repeat_kv": run_suite}
