"""The benchmarks of `linear`: ggml's table, and every GGUF type at one token."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cuda.core import Stream

import cudrv
from cudrv.core.dtypes import BF16
from cudrv.ops.gguf.weight_formats import FORMATS
from tools.bench import gguf
from tools.bench.common import BenchmarkContext, Row

BASELINE_QUANT = "q4_k"
SINGLE_TOKEN_SHAPES = (14336, 4096), (4096, 4096)


class Case(NamedTuple):
    """The fields are the columns of tools/recorded/ggml_linear.csv."""

    quant: str
    out_features: int
    in_features: int
    tokens: int

    def to_projection(self) -> gguf.Case:
        """The same product, as the projection of a single head."""
        return gguf.Case(self.quant, 1, self.in_features, self.out_features, self.tokens)


def benchmark_ggml_cases(context: BenchmarkContext) -> Iterator[Row]:
    for case, us in context.read_recorded_times("ggml_linear.csv", Case).items():
        if context.is_selected(case):
            yield measure_case(case, context) | {"recorded_ggml_us": us}


def benchmark_types(context: BenchmarkContext) -> Iterator[Row]:
    """`per_weight` and `per_byte` are a type's time per weight and per byte of the file, relative to Q4_K's."""
    # Humming has no counterpart of most types.
    measure_alone = functools.cache(lambda case: measure_case(case, context._replace(with_peers=False)))
    for shape in SINGLE_TOKEN_SHAPES:
        baseline = Case(BASELINE_QUANT, *shape, tokens=1)
        for quant in FORMATS:
            case = baseline._replace(quant=quant)
            if context.is_selected(case):
                row = measure_alone(case)
                time_ratio = row["us"] / measure_alone(baseline)["us"]
                byte_ratio = case.to_projection().layout.file_bytes / baseline.to_projection().layout.file_bytes
                yield row | {"per_weight": time_ratio, "per_byte": time_ratio / byte_ratio}


def measure_case(case: Case, context: BenchmarkContext) -> Row:
    projection = case.to_projection()
    calls = prepare_calls(projection, context.stream)
    return {"op": projection.op, **case._asdict(), **gguf.measure_calls(calls, projection, BF16, context)}


def prepare_calls(projection: gguf.Case, stream: Stream) -> list[Callable[[], Any]]:
    """A call for each operand set, with no bias, as the peers have none. The first call's result is checked."""
    operand_sets = gguf.make_operand_sets(projection, BF16, stream)
    calls: list[Callable[[], Any]] = [
        functools.partial(cudrv.linear, attn[0], weight, out=out, stream=stream)
        for attn, weight, _, out in operand_sets
    ]
    gguf.check_product(calls[0](), projection, operand_sets[0].attn, None, stream)
    return calls


SUITES = {"linear": benchmark_ggml_cases, "linear-types": benchmark_types}
