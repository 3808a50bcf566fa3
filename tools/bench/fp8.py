"""The FP8 benchmarks: Transformer Engine's table, and ragged groups."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from cuda.core import Stream
from numpy.typing import NDArray

import cudrv
from cudrv import reference, timing
from cudrv.core.dtypes import F32
from cudrv.ops.fp8.spec import TILE
from tools.bench.common import DTYPES, BenchmarkContext, Row, check_result, measure_limit_us

# Experts, mean rows and K.
RAGGED_SHAPES = (
    (8, 100, 1024),
    (16, 700, 1440),
    (32, 256, 2048),
    (256, 16, 7168),
    (256, 128, 2048),
    (1024, 90, 1536),
    (48, 1500, 5120),
)


class Case(NamedTuple):
    op: str
    block: str
    direction: str
    dtype: str
    experts: int
    mean_rows: int
    k: int
    split: str

    @property
    def options(self) -> dict[str, Any]:
        directions = {"rowwise": self.direction != "cw", "columnwise": self.direction != "rw"}
        return {"block": self.block, "dbias": self.op == "quantize_dbias", **directions}

    def make_sizes(self) -> NDArray[np.int64]:
        """Skewed groups end on whole tiles when jagged, and anywhere when ragged."""
        if self.split == "uniform":
            return np.full(self.experts, self.mean_rows)
        weights = 1 / (1 + (5 * np.arange(self.experts) + 3) % self.experts)
        step = TILE if self.split == "jagged" else 1
        ends = np.floor(weights.cumsum() / weights.sum() * (self.experts * self.mean_rows // step) + 0.5)
        return np.array(np.diff(ends * step, prepend=0), np.int64)


def run_transformer_engine_suite(context: BenchmarkContext) -> Iterator[Row]:
    for case, us in context.read_recorded_times("transformer_engine_fp8.csv", Case).items():
        if context.is_selected(case):
            yield measure_case(case, context.stream) | {"recorded_te_us": us}


def run_ragged_suite(context: BenchmarkContext) -> Iterator[Row]:
    modes = [("quantize", direction) for direction in ("rw", "cw", "both")] + [
        ("dequantize", "rw"),
        ("dequantize", "cw"),
    ]
    for shape, block, (op, direction) in itertools.product(RAGGED_SHAPES, ("1d", "2d"), modes):
        case = Case(op, block, direction, "bf16", *shape, "ragged")
        if context.is_selected(case):
            yield measure_case(case, context.stream)


def measure_case(case: Case, stream: Stream, extra_columns: int = 0) -> Row:
    calls, read_bytes, written_bytes = prepare_case(case, stream, extra_columns)
    us = timing.time_us(calls, stream=stream)
    return case._asdict() | {
        "bytes": read_bytes + written_bytes,
        "us": us,
        "limit_us": measure_limit_us(read_bytes, written_bytes, stream),
    }


def prepare_case(case: Case, stream: Stream, extra_columns: int = 0) -> tuple[list[Callable[[], object]], int, int]:
    """Checked calls on enough sets of operands, and the minimum bytes that one reads and writes.

    The input is a slice of rows that are `extra_columns` columns wider.
    """
    host_sizes, shape, dtype = case.make_sizes().tolist(), (case.experts * case.mean_rows, case.k), DTYPES[case.dtype]
    layout = cudrv.group_quantize_layout(shape, num_groups=case.experts, input_dtype=dtype, **case.options)
    read_bytes, written_bytes = layout.traffic(dtype, host_sizes)
    if case.op == "dequantize":
        # It need not read the codes of padding rows.
        read_bytes, written_bytes = written_bytes - (sum(-size % TILE for size in host_sizes) * case.k), read_bytes
    sizes = cudrv.to_device(case.make_sizes(), stream=stream)
    sets = timing.count_operand_sets(read_bytes + written_bytes)
    inputs = timing.make_normal_array((sets, shape[0], case.k + extra_columns), dtype, stream=stream)[..., : case.k]

    calls: list[Callable[[], object]] = []
    for index in range(len(inputs)):
        x = inputs[index]
        q = cudrv.group_quantize(x, sizes, **case.options, stream=stream)
        y = None
        if case.op == "dequantize":
            dequantize = functools.partial(
                cudrv.group_dequantize, q, dtype=dtype, direction=layout.directions[0], stream=stream
            )
            y = dequantize()
            calls.append(functools.partial(dequantize, out=y))
        else:
            calls.append(functools.partial(cudrv.group_quantize, x, sizes, **case.options, out=q, stream=stream))
    _check_against_reference(case, x, q, y, stream)
    return calls, read_bytes, written_bytes


def _check_against_reference(
    case: Case, x: cudrv.DeviceArray, q: cudrv.GroupQuantized, y: cudrv.DeviceArray | None, stream: Stream
) -> None:
    """Compares the first group, the last, and the two middle ones with the reference, on one column tile each."""
    groups = q.split(stream=stream)
    packed_starts = np.cumsum([0, *(group.size for group in groups)])
    nonempty_groups = [index for index, group in enumerate(groups) if group.size]
    middle = len(nonempty_groups) // 2
    for sample_index, index in enumerate(
        (nonempty_groups[0], nonempty_groups[middle - 1], nonempty_groups[middle], nonempty_groups[-1])
    ):
        tile = (q.layout.column_tile_count - 1) * sample_index // 3
        group, rows, columns = (
            groups[index],
            slice(*packed_starts[index : index + 2]),
            slice(tile * TILE, (tile + 1) * TILE),
        )
        expected_tile = reference.group_quantize(x[rows, columns].numpy(stream=stream), **case.options)
        (expected,) = expected_tile.split()
        is_1d = case.block == "1d"
        indices: dict[str, tuple[Any, Any]] = {
            "rowwise": (np.s_[:, columns], ...),
            "columnwise": (columns, ...),
            "rowwise_scale_inv": (tile, 0) if is_1d else (np.s_[:, tile], np.s_[:, 0]),
            "columnwise_scale_inv": (np.s_[:, columns], ...) if is_1d else (tile, 0),
        }
        for name, (actual_index, expected_index) in indices.items():
            if getattr(group, name) is not None:
                actual = getattr(group, name)[actual_index].numpy(stream=stream)
                check_result(
                    actual.tobytes() == getattr(expected, name)[expected_index].tobytes(),
                    case,
                    f"{name} of group {index}",
                )
        if group.dbias is not None and expected.dbias is not None:
            actual, expected_values = group.dbias[columns].numpy(stream=stream).astype(F32), expected.dbias.astype(F32)
            check_result(np.allclose(actual, expected_values, rtol=2**-7, atol=1e-2), case, f"dbias of group {index}")
        if y is not None:
            expected_values = reference.group_dequantize(expected_tile, dtype=y.dtype, direction=q.layout.directions[0])
            check_result(
                y[rows, columns].numpy(stream=stream).tobytes() == expected_values.tobytes(), case, f"group {index}"
            )


SUITES = {"fp8": run_transformer_engine_suite, "fp8-ragged": run_ragged_suite}
