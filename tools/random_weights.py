"""Seeded random GGUF matrices of every type, for the tests and the benchmarks. No quantizer is needed."""

import math
from typing import NamedTuple

import numpy as np

from cudrv import reference
from cudrv.core.array_spec import ShapeLike
from cudrv.core.dtypes import F16, F32
from cudrv.ops.common.rounding import HostArray
from cudrv.ops.gguf.spec import WeightLayout

# An MXFP4 block's exponent byte minus this is the power of two that multiplies its integer values.
MXFP4_BIAS = 128
MXFP4_EXPONENT_COUNT = 4


class ScaleField(NamedTuple):
    """A block's float16 scale. In a type with an offset, the offset's float16 factor follows it."""

    byte_offset: int = 0
    max_group_scale: int = 1  # the largest integer that multiplies it


SUPER_BLOCK_SCALES = {
    "q2_k": ScaleField(80, 15),
    "q3_k": ScaleField(108, 32),
    "q4_k": ScaleField(0, 63),
    "q5_k": ScaleField(0, 63),
    "q6_k": ScaleField(208, 128),
    "iq4_xs": ScaleField(0, 32),
}


def make_random_weight(quant: str, shape: ShapeLike, seed: int = 0, scale: float = 0.01) -> reference.QuantizedWeight:
    """Random bytes with finite scales of both signs, such that the step between two codes is at most `scale`.

    A float type has normal values with `scale` as their standard deviation.
    """
    rng = np.random.default_rng(seed)
    layout = WeightLayout.from_shape(quant, shape)
    if layout.format.is_float:
        values = scale * rng.standard_normal(layout.shape, F32)
        return reference.QuantizedWeight.from_float(values, quant)

    weight = reference.QuantizedWeight(layout, rng.integers(0, 256, layout.blocks_shape, np.uint8))
    if layout.quant == "mxfp4":
        exponents = weight.blocks[..., 0]
        exponents[...] = (
            MXFP4_BIAS + math.floor(math.log2(scale)) - rng.integers(0, MXFP4_EXPONENT_COUNT, exponents.shape)
        )
        return weight
    max_factor = scale / _get_scale_field(layout).max_group_scale
    factors = get_block_factors(weight)
    factors[...] = rng.uniform(-max_factor, max_factor, factors.shape)
    return weight


def make_centered_weight(quant: str, shape: ShapeLike, seed: int = 0, scale: float = 0.01) -> reference.QuantizedWeight:
    """`make_random_weight`, but as a quantizer writes them: scales are positive and offsets cancel the codes' mean.

    A type without an offset is unchanged.
    """
    weight = make_random_weight(quant, shape, seed, scale)
    weight_format = weight.layout.format
    if not weight_format.has_offset:
        return weight
    mean_code = (2**weight_format.code_bits - 1) / 2
    is_super_block = weight.quant in SUPER_BLOCK_SCALES
    factors = get_block_factors(weight)
    factors[..., 0] = np.abs(factors[..., 0])
    # A K-quant subtracts its offset, and the other types add it.
    factors[..., 1] = factors[..., 0] * (mean_code if is_super_block else -mean_code)
    if is_super_block:
        _copy_group_scales_to_offsets(weight)
    return weight


def get_block_factors(weight: reference.QuantizedWeight) -> HostArray:
    """A float16 view of each block's scale and, if the type has one, its offset's factor. Not for MXFP4 or floats."""
    start = _get_scale_field(weight.layout).byte_offset
    factor_count = 1 + weight.layout.format.has_offset
    return weight.blocks[..., start : start + factor_count * F16.itemsize].view(F16)


def _get_scale_field(layout: WeightLayout) -> ScaleField:
    return SUPER_BLOCK_SCALES.get(layout.quant, ScaleField())


def _copy_group_scales_to_offsets(weight: reference.QuantizedWeight) -> None:
    """Where a byte holds bits of both, the scale's are its low nibble."""
    blocks = weight.blocks
    if weight.quant == "q2_k":
        shared_bytes = blocks[..., :16]
    else:
        blocks[..., 8:12] = blocks[..., 4:8]
        shared_bytes = blocks[..., 12:16]
    shared_bytes[...] = (shared_bytes & 0x0F) * 0x11
