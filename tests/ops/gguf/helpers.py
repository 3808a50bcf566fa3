"""Accuracy checks, placeholder weights and forced kernel configs for the products with a GGUF weight."""

import contextlib
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F16, F32, FLOAT_TYPES, U8
from cudrv.ops.common.family import make_placeholder
from cudrv.ops.gguf import heuristics
from cudrv.ops.gguf.kernel_config import MAX_DECODE_TOKENS
from cudrv.ops.gguf.spec import COLUMN_MULTIPLE, WeightLayout
from cudrv.ops.gguf.weight_formats import FORMATS
from cudrv.runtime.dispatch import clear_plan_cache

L2_LIMITS = {F32: 5e-5, F16: 8e-4, BF16: 4e-3}
TILE_CLASSES = "decode", "batch", "prefill"
MAX_BATCH_TILE_TOKENS = 128
each_format = pytest.mark.parametrize("quant", FORMATS)
each_dtype = pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)


def get_column_multiple(quant):
    return max(FORMATS[quant].block_columns, COLUMN_MULTIPLE)


def upload_weight(host_weight, stream):
    return cudrv.QuantizedWeight.from_blocks(host_weight.blocks, *host_weight.layout, stream=stream)


def make_placeholder_weight(stream, quant, shape):
    blocks = make_placeholder(stream, (WeightLayout.from_shape(quant, shape).file_bytes,), U8)
    return cudrv.QuantizedWeight.from_blocks(blocks, quant, shape, stream=stream)


def assert_close_product(actual, x, host_weight, *addends):
    """The whole result is within its type's limit, and each element within a few roundings of its terms' size."""
    assert (actual.shape, actual.dtype) == ((*x.shape[:-1], host_weight.shape[0]), x.dtype)
    x = x.astype(np.float64)
    w = reference.dequantize_rows(host_weight).astype(np.float64)
    exact = x @ w.T + sum(addend.astype(np.float64) for addend in addends if addend is not None)
    error = actual.astype(np.float64) - exact
    limit = L2_LIMITS[actual.dtype]
    absolute_tolerance = float(ml_dtypes.finfo(actual.dtype).smallest_subnormal)
    tolerance = limit * (np.abs(exact) + 3 * np.sqrt(x**2 @ (w**2).T)) + absolute_tolerance
    invalid = ~(np.abs(error) <= tolerance)
    assert not invalid.any(), (
        f"{invalid.sum()} of {invalid.shape} elements are wrong, from {np.argwhere(invalid)[0]} to "
        f"{np.argwhere(invalid)[-1]}: {actual[invalid][:4]} for {exact[invalid][:4]}"
    )
    if error.size >= 64:
        assert np.linalg.norm(error) <= limit * np.linalg.norm(exact)


def select_sample_tile(problem, tile_class):
    """One tile of the class. It depends only on the types, so tests share its cubin, and the types cover the tiles."""
    token_count = 1 if tile_class == "decode" else MAX_BATCH_TILE_TOKENS
    tiles = heuristics.list_tiles(problem._replace(batch_size=1, token_count=token_count))
    wide_tiles = [tile for tile in tiles if tile.token_count > MAX_DECODE_TOKENS]
    batch_tiles = [tile for tile in wide_tiles if tile.token_count <= MAX_BATCH_TILE_TOKENS]
    candidates = {
        "decode": [tile for tile in tiles if tile not in wide_tiles],
        "batch": batch_tiles,
        "prefill": [tile for tile in wide_tiles if tile not in batch_tiles] or batch_tiles,
    }[tile_class]
    index = list(FORMATS).index(problem.weight.quant) + FLOAT_TYPES.index(problem.dtype)
    return candidates[index % len(candidates)]


@contextlib.contextmanager
def force_sample_tile(tile_class, split_k=1):
    """Plans use `select_sample_tile`, with the nearest split-K that it allows."""
    selected_configs = []

    def select_config(problem, *_):
        configs = heuristics.list_kernel_configs(problem, select_sample_tile(problem, tile_class))
        selected_configs.append(min(configs, key=lambda config: abs(config.split_k - split_k)))
        return selected_configs[-1]

    clear_plan_cache()
    try:
        with mock.patch.object(heuristics, "select_kernel_config", select_config):
            yield
        assert selected_configs
    finally:
        clear_plan_cache()
