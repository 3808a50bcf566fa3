"""Seeded random cases of each family, from tiny to gigabytes, to find shapes that are far from the limit."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tools.bench import attention, embedding, fp8, gguf
from tools.bench.common import DTYPES, BenchmarkContext, Row

CASES_PER_FAMILY = 50
MIN_HUMMING_BYTES = 32 << 20
DTYPE_NAMES = "bf16", "f16", "f32"
REPORTED_COLUMNS = "bytes", "us", "limit_us", "humming_us"

# A case's fields, and the function that measures it.
type SampledCase = tuple[tuple[Any, ...], Callable[[], Row]]


class Sampler:
    """Reordering a case's draws changes the case that each seed gives."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def draw_choice(self, *choices: Any) -> Any:
        return choices[self._rng.integers(len(choices))]

    def draw_size(self, minimum: float, maximum: float) -> int:
        """Log-uniform."""
        return round(math.exp(self._rng.uniform(math.log(minimum), math.log(maximum))))


def benchmark_random_cases(context: BenchmarkContext) -> Iterator[Row]:
    case_samplers = {
        "fp8": _sample_fp8_case,
        "projection": _sample_projection_case,
        "repeat_kv": _sample_repeat_kv_case,
        "embedding": _sample_embedding_case,
    }
    for op, sample_case in case_samplers.items():
        for seed in range(CASES_PER_FAMILY):
            fields, measure_case = sample_case(Sampler(seed), context)
            if context.is_selected((op, *fields)):
                row = measure_case()
                results = {column: row[column] for column in REPORTED_COLUMNS if column in row}
                yield {"op": op, "case": " ".join(map(str, fields)), **results}


def _sample_fp8_case(sampler: Sampler, context: BenchmarkContext) -> SampledCase:
    op = sampler.draw_choice("quantize", "quantize", "quantize_dbias", "dequantize")
    expert_count = sampler.draw_size(1, 1024)
    directions = ("rw", "cw") if op == "dequantize" else ("rw", "cw", "both")
    direction = sampler.draw_choice(*directions)
    column_count = sampler.draw_choice(16, 128, 128) * sampler.draw_size(4, 64)
    extra_columns = sampler.draw_choice(0, 0, 64)
    mean_rows = min(max(sampler.draw_size(2e5, 8e8) // (expert_count * column_count), 8), 1 << 20)
    block = sampler.draw_choice("1d", "2d")
    dtype = sampler.draw_choice(*DTYPE_NAMES)
    case = fp8.Case(op, block, direction, dtype, expert_count, mean_rows, column_count, "ragged")
    return (*case, extra_columns), lambda: fp8.measure_case(case, context.stream, extra_columns)


def _sample_projection_case(sampler: Sampler, context: BenchmarkContext) -> SampledCase:
    head_count = sampler.draw_size(6, 96)
    head_dim = sampler.draw_choice(64, 96, 128, 128)
    feature_count = sampler.draw_choice(1, 64, 64, 64) * sampler.draw_size(12, 200)
    quant = sampler.draw_choice("q5_0", "q8_0")
    token_count = sampler.draw_size(1, 6000)
    dtype = sampler.draw_choice(*DTYPE_NAMES, "bf16")
    token_major = sampler.draw_choice(False, True)
    case = gguf.Case(quant, head_count, head_dim, feature_count, token_count)
    # Humming compiles for each shape, and supports neither float32 nor unaligned shapes.
    humming_supports_case = dtype != "f32" and all(length % 64 == 0 for length in case.layout.shape)
    is_large = sum(case.count_traffic_bytes(DTYPES[dtype])) > MIN_HUMMING_BYTES
    context = context._replace(with_peers=context.with_peers and humming_supports_case and is_large)
    return (*case, dtype, token_major), lambda: gguf.measure_case(case, context, DTYPES[dtype], token_major)


def _sample_repeat_kv_case(sampler: Sampler, context: BenchmarkContext) -> SampledCase:
    batch_size = sampler.draw_size(1, 64)
    kv_head_count = sampler.draw_size(1, 16)
    head_dim = sampler.draw_choice(46, 64, 80, 96, 128, 128, 256)
    head_count = kv_head_count * sampler.draw_size(1, 16)
    extra_tokens = sampler.draw_choice(0, 37)
    token_count = max(sampler.draw_size(1e5, 8e8) // (batch_size * head_count * head_dim), 1)
    op = sampler.draw_choice("forward", "backward")
    dtype = sampler.draw_choice(*DTYPE_NAMES)
    case = attention.Case(op, dtype, batch_size, head_count, kv_head_count, token_count, head_dim)
    context = context._replace(with_peers=False)
    return (*case, extra_tokens), lambda: attention.measure_case(case, context, extra_tokens)


def _sample_embedding_case(sampler: Sampler, context: BenchmarkContext) -> SampledCase:
    batch_size = sampler.draw_size(1, 256)
    channel_count = sampler.draw_choice(4, 64, 64, 64) * sampler.draw_size(4, 100)
    token_count = min(sampler.draw_size(1e5, 6e8) // channel_count, 1 << 20)
    sequence_length = max(token_count // batch_size, 1)
    vocabulary_size = sampler.draw_size(5000, 150_000)
    op = sampler.draw_choice("forward", "backward")
    dtype = sampler.draw_choice(*DTYPE_NAMES)
    id_distribution = sampler.draw_choice("uniform", "zipf")
    case = embedding.Case(op, dtype, id_distribution, batch_size, sequence_length, channel_count, vocabulary_size)
    return case, lambda: embedding.measure_case(case, context._replace(with_peers=False))


SUITES = {"sweep": benchmark_random_cases}
