"""The copy_array benchmark."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cudrv
from cudrv import reference, timing
from tools.bench.common import DTYPES, BenchmarkContext, Row, check_result, measure_limit_us

# The shape of the source's storage, and the view of it that is copied to a contiguous array.
LAYOUTS: dict[str, tuple[tuple[int, ...], Callable[[cudrv.DeviceArray], cudrv.DeviceArray]]] = {
    "contiguous": ((4096, 4096), lambda storage: storage),
    "small": ((64, 4096), lambda storage: storage),
    "column_slice": ((4096, 6144), lambda storage: storage[:, :4096]),
    "unaligned": ((4096, 4099), lambda storage: storage[:, 1:4098]),
    "head_major": ((4096, 32, 128), lambda storage: storage.transpose(1, 0, 2)),
    "transpose": ((4096, 4096), lambda storage: storage.transpose()),
    "odd_transpose": ((4097, 4099), lambda storage: storage.transpose()),
}


class Case(NamedTuple):
    op: str
    layout: str
    source_dtype: str
    out_dtype: str


CASES = [
    *(Case("copy_array", layout, "bf16", "bf16") for layout in LAYOUTS),
    Case("copy_array", "contiguous", "f32", "bf16"),
    Case("copy_array", "contiguous", "bf16", "f32"),
    Case("copy_array", "transpose", "f32", "f32"),
    Case("copy_array", "transpose", "f32", "bf16"),
]


def run_suite(context: BenchmarkContext) -> Iterator[Row]:
    return (measure_case(case, context) for case in CASES if context.is_selected(case))


def measure_case(case: Case, context: BenchmarkContext) -> Row:
    stream = context.stream
    shape, make_view = LAYOUTS[case.layout]
    source_dtype, out_dtype = DTYPES[case.source_dtype], DTYPES[case.out_dtype]
    set_count = timing.count_operand_sets(math.prod(shape) * (source_dtype.itemsize + out_dtype.itemsize))
    sources = [make_view(timing.make_normal_array(shape, source_dtype, stream=stream)) for _ in range(set_count)]
    operand_sets = [(source, cudrv.empty(source.shape, out_dtype, stream=stream)) for source in sources]
    calls: list[Callable[[], Any]] = [
        functools.partial(cudrv.copy_array, source, out=out, stream=stream) for source, out in operand_sets
    ]
    expected = reference.copy_array(sources[0][-9:].numpy(stream=stream), dtype=out_dtype)
    check_result(calls[0]()[-9:].numpy(stream=stream).tobytes() == expected.tobytes(), case, "the output")

    read_bytes, written_bytes = (array.nbytes for array in operand_sets[0])
    row = case._asdict() | {"bytes": read_bytes + written_bytes, "us": timing.time_us(calls, stream=stream)}
    row["limit_us"] = measure_limit_us(read_bytes, written_bytes, stream)
    if context.has_peer("torch"):
        from tools.bench import pytorch

        row["torch_us"] = pytorch.time_us(lambda source, out: out.copy_(source), operand_sets, stream)
    return row


SUITES = {"copy": run_suite}
