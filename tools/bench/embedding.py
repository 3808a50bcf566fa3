"""The embedding benchmarks. The ids and activations rotate; the tables do not."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from cuda.core import Stream

import cudrv
from cudrv import reference, timing
from cudrv.core.dtypes import F32, I32
from tools.bench.common import DTYPES, BenchmarkContext, Row, check_result, measure_limit_us

SHAPES = (4, 64, 768, 50257), (32, 1024, 768, 50257), (8, 4096, 4096, 128256)
SKEW_SHAPES = *SHAPES, (2, 1024, 768, 50257), (8, 1024, 768, 50257), (32, 1024, 64, 50257), (1, 512, 4096, 128256)
CHECKED_CHANNELS = np.s_[..., -8:]


class Case(NamedTuple):
    op: str
    dtype: str
    ids: str
    batch: int
    seq: int
    channels: int
    vocab: int


class PreparedCase(NamedTuple):
    """Checked calls, their operands (ids, activations, token table, position table), and their minimum traffic."""

    calls: list[Callable[[], object]]
    operand_sets: list[tuple[cudrv.DeviceArray, ...]]
    read_bytes: int
    written_bytes: int


def run_suite(context: BenchmarkContext) -> Iterator[Row]:
    cases = itertools.product(("f32", "bf16"), SHAPES, ("uniform", "zipf"), ("forward", "backward"))
    for dtype, shape, ids, op in cases:
        if context.is_selected(case := Case(op, dtype, ids, *shape)):
            yield measure_case(case, context)


def measure_case(case: Case, context: BenchmarkContext) -> Row:
    calls, operand_sets, read_bytes, written_bytes = prepare_case(case, context.stream)
    row = case._asdict() | {"bytes": read_bytes + written_bytes, "us": timing.time_us(calls, stream=context.stream)}
    row["limit_us"] = measure_limit_us(read_bytes, written_bytes, context.stream)
    return row | {"torch_us": _time_pytorch(case, operand_sets, context.stream)} if context.has_peer("torch") else row


def run_skew_suite(context: BenchmarkContext) -> Iterator[Row]:
    """The backward pass when all ids are equal."""
    for shape in SKEW_SHAPES:
        if context.is_selected(case := Case("backward", "bf16", "equal", *shape)):
            stream = context.stream
            equal_us = timing.time_us(prepare_case(case, stream).calls, stream=stream)
            uniform_us = timing.time_us(prepare_case(case._replace(ids="uniform"), stream).calls, stream=stream)
            yield case._asdict() | {"us": equal_us, "uniform_us": uniform_us}


def prepare_case(case: Case, stream: Stream) -> PreparedCase:
    dtype = DTYPES[case.dtype]
    activation_bytes = case.batch * case.seq * case.channels * dtype.itemsize
    ranks = np.arange(case.vocab)
    weights = {"uniform": np.ones(case.vocab), "zipf": 1 / (ranks + 1), "equal": 1.0 * (ranks == 7)}[case.ids]
    ids_shape = timing.count_operand_sets(activation_bytes), case.batch, case.seq
    host_ids = np.random.default_rng(0).choice(case.vocab, ids_shape, p=weights / weights.sum())
    ids = cudrv.to_device(host_ids.astype(I32), stream=stream)
    activations = timing.make_normal_array((*ids.shape, case.channels), dtype, stream=stream)
    wte, wpe = (
        timing.make_normal_array((rows, case.channels), dtype, stream=stream) for rows in (case.vocab, case.seq)
    )
    operand_sets: list[tuple[cudrv.DeviceArray, ...]] = [(ids[i], activations[i], wte, wpe) for i in range(len(ids))]
    workspace = cudrv.empty(cudrv.embed_backward_workspace_bytes(activations.shape[1:]), np.uint8, stream=stream)

    def call_op(ids: Any, activation: Any, wte: Any, wpe: Any) -> None:
        if case.op == "forward":
            cudrv.embed(ids, wte, wpe, out=activation, stream=stream)
        else:
            cudrv.embed_backward(activation, ids, wte, wpe, workspace=workspace, stream=stream)

    calls: list[Callable[[], object]] = [functools.partial(call_op, *operands) for operands in operand_sets]
    _check_call(case, calls[0], operand_sets[0], stream)
    table_bytes = (len(np.unique(host_ids[0])) + case.seq) * case.channels * dtype.itemsize
    if case.op == "forward":
        return PreparedCase(calls, operand_sets, ids[0].nbytes + table_bytes, activation_bytes)
    return PreparedCase(calls, operand_sets, ids[0].nbytes + table_bytes + activation_bytes, table_bytes)


def _check_call(
    case: Case, call: Callable[[], object], operands: tuple[cudrv.DeviceArray, ...], stream: Stream
) -> None:
    def read_columns(array: cudrv.DeviceArray) -> Any:
        # Made contiguous on the device first, since a copy to the host transfers the view's whole extent.
        columns = array.reshape(1, 1, -1, case.channels)[CHECKED_CHANNELS]
        return cudrv.repeat_kv(columns, 1, stream=stream).numpy(stream=stream).reshape(*array.shape[:-1], -1)

    ids = operands[0].numpy(stream=stream)
    activation, wte, wpe = map(read_columns, operands[1:])
    call()
    if case.op == "forward":
        check_result(
            read_columns(operands[1]).tobytes() == reference.embed(ids, wte, wpe).tobytes(), case, "the output"
        )
        return
    reference.embed_backward(activation, ids, wte, wpe)
    for actual, expected in zip(operands[2:], (wte, wpe), strict=True):
        is_close = np.allclose(read_columns(actual).astype(F32), expected.astype(F32), rtol=2**-7, atol=1e-3)
        check_result(is_close, case, "a table")


def _time_pytorch(case: Case, operand_sets: list[tuple[cudrv.DeviceArray, ...]], stream: Stream) -> float:
    """Forward: the faster of eager and compiled. Backward: `index_add_`, which is not deterministic, and a sum."""
    from tools.bench import pytorch

    def forward(ids: Any, _: Any, wte: Any, wpe: Any) -> Any:
        return wte[ids] + wpe

    def backward(ids: Any, grad: Any, dwte: Any, dwpe: Any) -> None:
        dwte.index_add_(0, ids.flatten(), grad.flatten(0, 1))
        dwpe.add_(grad.sum(0))

    if case.op == "forward":
        function = pytorch.select_faster_form(forward, operand_sets, stream, case._replace(ids=""))
        return pytorch.time_us(function, operand_sets, stream)
    return pytorch.time_us(backward, operand_sets, stream)


SUITES = {"embedding": run_suite, "embedding-skew": run_skew_suite}
