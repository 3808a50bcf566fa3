"""The fused mixture-of-experts steps, beside PyTorch's gather or SwiGLU followed by a plain quantize."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from cuda.core import Stream

import cudrv
from cudrv import reference, timing
from cudrv.core.dtypes import BF16, F32, I32
from cudrv.ops.fp8.spec import TILE
from tools.bench.common import BenchmarkContext, Row, check_result, measure_limit_us

TOP_K = 8
# "routed" passes the Routing, and "gather" only its sizes and source rows.
OPS = "routed", "gather", "swiglu", "swiglu_backward"
DECODE_ALIGNMENT = 8


class Case(NamedTuple):
    op: str
    direction: str
    tokens: int
    experts: int
    k: int
    alignment: int = TILE

    @property
    def is_gather(self) -> bool:
        return self.op in ("routed", "gather")


class PreparedCase(NamedTuple):
    """Checked calls, each one's input and result, the routing, and a call's minimum traffic."""

    calls: list[Callable[[], object]]
    operand_sets: list[tuple[cudrv.DeviceArray, cudrv.GroupQuantized]]
    routing: cudrv.Routing[Any]
    read_bytes: int
    written_bytes: int


def run_batch_suite(context: BenchmarkContext) -> Iterator[Row]:
    for op, tokens, experts, k, direction in itertools.product(
        OPS, (4096, 16384), (32, 256), (2048, 7168), ("rw", "both")
    ):
        # With both directions a Routing is only a gather.
        if (op, direction) != ("routed", "both") and context.is_selected(
            case := Case(op, direction, tokens, experts, k)
        ):
            yield measure_case(case, context)


def run_decode_suite(context: BenchmarkContext) -> Iterator[Row]:
    for op, experts, k, alignment in itertools.product(
        ("routed", "swiglu"), (32, 256), (2048, 7168), (DECODE_ALIGNMENT, TILE)
    ):
        if context.is_selected(case := Case(op, "rw", 64, experts, k, alignment)):
            yield measure_case(case, context)


def run_route_suite(context: BenchmarkContext) -> Iterator[Row]:
    for tokens, experts in itertools.product((64, 4096, 16384, 131072), (32, 256)):
        if context.is_selected((tokens, experts)):
            ids, weights = (
                cudrv.to_device(host, stream=context.stream) for host in _make_router_output(tokens, experts)
            )
            call = functools.partial(cudrv.route, ids, experts, weights=weights, stream=context.stream)
            yield {
                "op": "route",
                "tokens": tokens,
                "experts": experts,
                "us": timing.time_us([call], stream=context.stream),
            }


def measure_case(case: Case, context: BenchmarkContext) -> Row:
    prepared = prepare_case(case, context.stream)
    row = case._asdict() | {"op": f"{case.op} {case.direction}", "bytes": prepared.read_bytes + prepared.written_bytes}
    row["us"] = timing.time_us(prepared.calls, stream=context.stream)
    row["limit_us"] = measure_limit_us(prepared.read_bytes, prepared.written_bytes, context.stream)
    if context.has_peer("torch") and case.op != "swiglu_backward":
        row["unfused_us"] = _time_unfused_us(case, prepared, context.stream)
    return row


def prepare_case(case: Case, stream: Stream) -> PreparedCase:
    ids, weights = (cudrv.to_device(host, stream=stream) for host in _make_router_output(case.tokens, case.experts))
    routed = cudrv.route(ids, case.experts, weights=weights, alignment=case.alignment, stream=stream)
    groups, sizes = (
        cudrv.Groups(routed.sizes, routed.starts, case.alignment),
        routed.sizes.numpy(stream=stream).tolist(),
    )
    options: dict[str, Any] = {"columnwise": case.direction == "both", "alignment": case.alignment}
    columns, row_count = case.k * (2 if case.op == "swiglu_backward" else 1), case.tokens * TOP_K
    layout = cudrv.group_quantize_layout((row_count, columns), num_groups=case.experts, **options)
    written_bytes = layout.traffic(BF16, sizes)[1]
    if case.is_gather:
        shape, read_bytes = (case.tokens, case.k), case.tokens * case.k * BF16.itemsize + row_count * I32.itemsize
        options |= (
            {"group_sizes": routed}
            if case.op == "routed"
            else {"group_sizes": routed.sizes, "gather": routed.source_rows}
        )
    else:
        shape, read_bytes = (
            (layout.padded_rows, 2 * case.k),
            row_count * ((case.k + columns) * BF16.itemsize + F32.itemsize),
        )
        options |= {"group_sizes": groups, "activation": case.op, "row_weights": routed.row_weights}

    calls: list[Callable[[], object]] = []
    operand_sets = []
    for _ in range(timing.count_operand_sets(read_bytes + written_bytes)):
        x = timing.make_normal_array(shape, BF16, stream=stream)
        if case.op == "swiglu_backward":
            options["grad"] = timing.make_normal_array((shape[0], case.k), BF16, stream=stream)
        q = cudrv.group_quantize(x, **options, stream=stream)
        calls.append(functools.partial(cudrv.group_quantize, x, **options, out=q, stream=stream))
        operand_sets.append((x, q))
    _check_against_reference(case, x, q, routed, options.get("grad"), stream)
    return PreparedCase(calls, operand_sets, routed, read_bytes, written_bytes)


@functools.cache
def _make_router_output(tokens: int, experts: int) -> tuple[Any, Any]:
    """The top experts under random scores, where some are about twice as popular as others."""
    rng = np.random.default_rng(0)
    scores = rng.random((tokens, experts), F32) * np.linspace(1, 2, experts, dtype=F32)
    return np.argpartition(scores, TOP_K)[:, :TOP_K].astype(I32), rng.random((tokens, TOP_K), F32)


def _check_against_reference(
    case: Case, x: Any, q: cudrv.GroupQuantized, routed: Any, grad: Any, stream: Stream
) -> None:
    """Compares the rowwise codes of each copy of the first token and the last."""
    for token in (0, case.tokens - 1):
        for row in routed.destinations[token].numpy(stream=stream).tolist():

            def read_row(array: Any, index: int = row) -> Any:
                return None if array is None else array[index : index + 1].numpy(stream=stream)

            stage = {"activation": case.op, "row_weights": read_row(routed.row_weights), "grad": read_row(grad)}
            expected = (
                reference.group_quantize(read_row(x, token))
                if case.is_gather
                else reference.group_quantize(read_row(x), **stage)
            )
            equal_fraction = np.mean(read_row(q.rowwise) == expected.get_buffer("rowwise")[0])
            check_result(equal_fraction >= (1 if case.is_gather else 0.99), case, f"row {row}")


def _time_unfused_us(case: Case, prepared: PreparedCase, stream: Stream) -> float:
    """PyTorch gets the real rows only, and so does less than it would on a GEMM's padded output."""
    import torch

    from tools.bench import pytorch

    def gather(x: Any, rows: Any) -> Any:
        return x.index_select(0, rows)

    def swiglu(x: Any, weights: Any) -> Any:
        return torch.nn.functional.silu(x[:, : case.k]) * x[:, case.k :] * weights

    routed, row_count = prepared.routing, case.tokens * TOP_K
    other = routed.source_rows if case.is_gather else timing.make_normal_array((row_count, 1), BF16, stream=stream)
    sets = [(x if case.is_gather else x[:row_count], other) for x, _ in prepared.operand_sets]
    first_step = pytorch.select_faster_form(
        gather if case.is_gather else swiglu, sets, stream, (case.is_gather, case.tokens, case.k)
    )
    options: dict[str, Any] = {"columnwise": case.direction == "both", "alignment": case.alignment}
    layout = cudrv.group_quantize_layout((row_count, case.k), num_groups=case.experts, **options)

    def run_chain(x: Any, other: Any, out: cudrv.GroupQuantized) -> None:
        cudrv.group_quantize(first_step(x, other), routed.sizes, **options, out=out, stream=stream)

    return pytorch.time_us(
        run_chain, [(*operands, cudrv.GroupQuantized.empty(layout, stream=stream)) for operands in sets], stream
    )


SUITES = {"moe": run_batch_suite, "moe-decode": run_decode_suite, "moe-route": run_route_suite}
