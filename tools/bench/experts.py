"""The models, routings and weights that the grouped GEMM and expert layer benchmarks share."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from cuda.core import Stream
from numpy.typing import NDArray

import cudrv
from cudrv import timing
from cudrv.core.dtypes import BF16, F32, I32
from cudrv.ops.fp8.spec import TILE
from tools.bench.common import measure_limit_us

# The arithmetic limit: dense FP8 at its peak on these cards, plus the minimum duration of a launch.
PEAK_FLOPS_PER_US = 1500e6
LAUNCH_US = 1.5
# Both cards stream large arrays faster than this.
MIN_BYTES_PER_US = 2.5e6
# A code and its part of a float32 scale.
BYTES_PER_1D_ELEMENT = 1 + F32.itemsize / TILE
BYTES_PER_2D_ELEMENT = 1 + F32.itemsize / TILE**2
WEIGHT_NAMES = "gate_up", "down"


class Model(NamedTuple):
    """Calls rotate over `copy_count` copies of the weights. With `is_skewed`, half the tokens select expert 0."""

    hidden_size: int
    intermediate_size: int
    expert_count: int
    top_k: int
    copy_count: int = 2
    is_skewed: bool = False

    def get_weight_shape(self, name: str) -> tuple[int, int, int]:
        if name == "gate_up":
            return self.expert_count, 2 * self.intermediate_size, self.hidden_size
        return self.expert_count, self.hidden_size, self.intermediate_size


MODELS = {
    "qwen3-30b": Model(2048, 768, 128, 8, copy_count=4),
    "deepseek-v3": Model(7168, 2048, 32, 8),
    "mixtral": Model(4096, 14336, 8, 2),
    "hidden-2880": Model(2880, 2880, 32, 4),
    "384-experts": Model(2048, 768, 384, 8),
    "skewed": Model(2048, 768, 128, 8, copy_count=4, is_skewed=True),
}


class Case(NamedTuple):
    """The fields are the columns of the recorded times. `model` is a key of MODELS."""

    model: str
    op: str
    tokens: int


class RouterOutput(NamedTuple):
    expert_ids: NDArray[Any]
    weights: NDArray[Any]
    sizes: NDArray[Any]


@functools.cache
def make_router_outputs(model: Model, token_count: int) -> list[RouterOutput]:
    """The routings over which the calls rotate. Small batches have more, since their cost depends more on the draw."""
    seed_count = 20 if token_count <= 16 else 4 if token_count <= 1024 else 2
    return [_make_router_output(model, token_count, seed) for seed in range(seed_count)]


def count_active_experts(model: Model, token_count: int) -> float:
    """The mean number of experts that have a token."""
    return float(np.mean([np.count_nonzero(output.sizes) for output in make_router_outputs(model, token_count)]))


def zip_cycles(*sequences: list[Any]) -> list[tuple[Any, ...]]:
    """One period of the tuples in which each sequence repeats."""
    period = math.lcm(*map(len, sequences))
    return [tuple(sequence[index % len(sequence)] for sequence in sequences) for index in range(period)]


@functools.lru_cache(maxsize=len(WEIGHT_NAMES))
def make_weights(model: Model, name: str, stream: Stream) -> list[cudrv.DeviceArray]:
    """The copies of a bfloat16 weight, with a variance of 1 / K."""
    shape = model.get_weight_shape(name)
    element_count = math.prod(shape)
    filled = min(element_count, timing.RANDOM_ELEMENTS)
    sample = timing.make_normal_array(filled, F32, stream=stream).numpy(stream=stream) / math.sqrt(shape[-1])
    copies = cudrv.empty((model.copy_count, *shape), BF16, stream=stream)
    elements = copies.reshape(-1)
    elements[:filled].copy_from(sample.astype(BF16), stream=stream)
    while filled < elements.size:
        target = elements[filled : 2 * filled]
        target.copy_from(elements[: target.size], stream=stream)
        filled *= 2
    return [copies[index] for index in range(model.copy_count)]


@functools.lru_cache(maxsize=2 * len(WEIGHT_NAMES))
def quantize_weights(model: Model, name: str, stream: Stream, scale_layout: str) -> list[cudrv.GroupQuantized]:
    """`make_weights` in both directions."""
    return [
        cudrv.group_quantize(weight, block="2d", columnwise=True, scale_layout=scale_layout, stream=stream)
        for weight in make_weights(model, name, stream)
    ]


def measure_fp8_limit_us(read_bytes: int, written_bytes: int, flop_count: int, stream: Stream) -> float:
    """The larger of the arithmetic limit and the streaming limit, which is measured only if it can be the larger."""
    arithmetic_us = LAUNCH_US + flop_count / PEAK_FLOPS_PER_US
    if LAUNCH_US + (read_bytes + written_bytes) / MIN_BYTES_PER_US < arithmetic_us:
        return arithmetic_us
    return max(measure_limit_us(read_bytes, written_bytes, stream), arithmetic_us)


def is_within_l2_limit(actual: NDArray[Any], expected: NDArray[Any], limit: float) -> bool:
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return bool(np.linalg.norm(actual - expected) < limit * np.linalg.norm(expected))


def _make_router_output(model: Model, token_count: int, seed: int) -> RouterOutput:
    logits = np.random.default_rng(seed).standard_normal((token_count, model.expert_count), F32)
    if model.is_skewed:
        logits[::2, 0] = logits[::2].max(axis=1)
        logits[1::2, 0] = -np.inf
    expert_ids = np.argsort(-logits, axis=1, kind="stable")[:, : model.top_k]
    exponentials = np.exp(np.take_along_axis(logits, expert_ids, axis=1))
    sizes = np.bincount(expert_ids.ravel(), minlength=model.expert_count)
    return RouterOutput(
        expert_ids.astype(I32), exponentials / exponentials.sum(axis=1, keepdims=True), sizes.astype(I32)
    )
