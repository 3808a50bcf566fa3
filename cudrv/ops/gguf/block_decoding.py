"""Dequantizes GGUF blocks in NumPy. Each decoder keeps ggml's order of float32 operations, and so its bits."""

from collections.abc import Callable
from functools import partial

import numpy as np

from cudrv.core.dtypes import BF16, F16, F32, U8
from cudrv.ops.common.rounding import HostArray

FLOAT_DTYPES = {"f16": F16, "bf16": BF16, "f32": F32}

IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], F32)
# Twice the E2M1 values. ggml decodes the negative zero as +0.
MXFP4_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], F32)
# Half of the E8M0 scale 2 ** (exponent - 127).
MXFP4_SCALES = np.ldexp(1.0, np.arange(256) - 128).astype(F32)


def dequantize_blocks(blocks: HostArray, quant: str) -> HostArray:
    """Converts uint8 [..., blocks per row, bytes per block] to float32 [..., columns]."""
    *outer_shape, block_count, block_bytes = blocks.shape
    flat_blocks = np.ascontiguousarray(blocks).reshape(-1, block_bytes)
    with np.errstate(all="ignore"):
        values = _DECODERS[quant](flat_blocks)
    return values.reshape(*outer_shape, block_count * values.shape[1])


def _read_half(blocks: HostArray, offset: int) -> HostArray:
    """The float16 at byte `offset` of each block, as a float32 column."""
    return blocks[:, offset : offset + 2].view("<f2").astype(F32)


def _unpack_fields(data: HostArray, field_bits: int, run_bytes: int) -> HostArray:
    """Splits bytes into fields. A run of `run_bytes` gives all of its lowest fields, then the next higher ones."""
    block_count, byte_count = data.shape
    runs = data.reshape(block_count, byte_count // run_bytes, 1, run_bytes)
    shifts = np.arange(0, 8, field_bits, dtype=U8)[:, None]
    fields: HostArray = runs >> shifts & (1 << field_bits) - 1
    return fields.reshape(block_count, byte_count * len(shifts))


def _center_codes(codes: HostArray, zero_code: int) -> HostArray:
    values: HostArray = codes.astype(F32) - np.float32(zero_code)
    return values


def _scale_groups(factor: HostArray, group_scales: HostArray, levels: HostArray) -> HostArray:
    """(factor * the group's scale) * level, for equal groups of a super-block's columns."""
    scales = factor * group_scales.astype(F32)
    values: HostArray = np.repeat(scales, levels.shape[1] // scales.shape[1], axis=1) * levels
    return values


def _scale_and_offset_groups(factors: HostArray, scales: HostArray, minimums: HostArray, codes: HostArray) -> HostArray:
    """`factors` starts with two float16 values: that of the groups' scales and that of their minimums."""
    scaled_codes = _scale_groups(_read_half(factors, 0), scales, codes)
    offsets = _read_half(factors, 2) * minimums.astype(F32)
    values: HostArray = scaled_codes - np.repeat(offsets, codes.shape[1] // offsets.shape[1], axis=1)
    return values


def _read_small_codes(blocks: HostArray, code_bits: int) -> HostArray:
    """A block of 32 ends with 16 bytes of nibbles. The 4 bytes before them hold the top bits of 5-bit codes."""
    nibbles = _unpack_fields(blocks[:, -16:], 4, 16)
    if code_bits == 4:
        return nibbles
    return nibbles | _unpack_fields(blocks[:, -20:-16], 1, 1) << 4


def _decode_symmetric(blocks: HostArray, code_bits: int) -> HostArray:
    levels = _center_codes(_read_small_codes(blocks, code_bits), 1 << code_bits - 1)
    return _read_half(blocks, 0) * levels


def _decode_affine(blocks: HostArray, code_bits: int) -> HostArray:
    scaled_codes = _read_half(blocks, 0) * _read_small_codes(blocks, code_bits)
    values: HostArray = scaled_codes + _read_half(blocks, 2)
    return values


def _decode_q8_0(blocks: HostArray) -> HostArray:
    return _read_half(blocks, 0) * blocks[:, 2:].view(np.int8)


def _decode_iq4_nl(blocks: HostArray) -> HostArray:
    return _read_half(blocks, 0) * IQ4_LEVELS.take(_read_small_codes(blocks, 4))


def _decode_mxfp4(blocks: HostArray) -> HostArray:
    values: HostArray = MXFP4_SCALES.take(blocks[:, :1]) * MXFP4_LEVELS.take(_read_small_codes(blocks, 4))
    return values


def _decode_q2_k(blocks: HostArray) -> HostArray:
    codes = _unpack_fields(blocks[:, 16:80], 2, 32)
    return _scale_and_offset_groups(blocks[:, 80:], blocks[:, :16] & 15, blocks[:, :16] >> 4, codes)


def _decode_q3_k(blocks: HostArray) -> HostArray:
    codes = _unpack_fields(blocks[:, 32:96], 2, 32) | _unpack_fields(blocks[:, :32], 1, 32) << 2
    scales = _unpack_fields(blocks[:, 96:104], 4, 8) | _unpack_fields(blocks[:, 104:108], 2, 4) << 4
    return _scale_groups(_read_half(blocks, 108), _center_codes(scales, 32), _center_codes(codes, 4))


def _decode_q4_k_or_q5_k(blocks: HostArray, code_bits: int) -> HostArray:
    codes = _unpack_fields(blocks[:, -128:], 4, 32)
    if code_bits == 5:
        codes |= _unpack_fields(blocks[:, 16:48], 1, 32) << 4
    # Bytes 4 to 11 hold the 6-bit scales and minimums of groups 0 to 3, under the top two bits of those of 4 to 7.
    first_fields = blocks[:, 4:12] & 63
    last_fields = _unpack_fields(blocks[:, 12:16], 4, 4) | blocks[:, 4:12] >> 6 << 4
    scales = np.hstack([first_fields[:, :4], last_fields[:, :4]])
    minimums = np.hstack([first_fields[:, 4:], last_fields[:, 4:]])
    return _scale_and_offset_groups(blocks, scales, minimums, codes)


def _decode_q6_k(blocks: HostArray) -> HostArray:
    codes = _unpack_fields(blocks[:, :128], 4, 64) | _unpack_fields(blocks[:, 128:192], 2, 32) << 4
    return _scale_groups(_read_half(blocks, 208), blocks[:, 192:208].view(np.int8), _center_codes(codes, 32))


def _decode_iq4_xs(blocks: HostArray) -> HostArray:
    levels = IQ4_LEVELS.take(_unpack_fields(blocks[:, 8:], 4, 16))
    scales = _unpack_fields(blocks[:, 4:8], 4, 1) | _unpack_fields(blocks[:, 2:4], 2, 1) << 4
    return _scale_groups(_read_half(blocks, 0), _center_codes(scales, 32), levels)


def _decode_floats(blocks: HostArray, quant: str) -> HostArray:
    return blocks.view(FLOAT_DTYPES[quant]).astype(F32)


# Each maps uint8 [block count, bytes per block] to float32 [block count, columns per block].
_DECODERS: dict[str, Callable[[HostArray], HostArray]] = {
    "q4_0": partial(_decode_symmetric, code_bits=4),
    "q4_1": partial(_decode_affine, code_bits=4),
    "q5_0": partial(_decode_symmetric, code_bits=5),
    "q5_1": partial(_decode_affine, code_bits=5),
    "q8_0": _decode_q8_0,
    "q2_k": _decode_q2_k,
    "q3_k": _decode_q3_k,
    "q4_k": partial(_decode_q4_k_or_q5_k, code_bits=4),
    "q5_k": partial(_decode_q4_k_or_q5_k, code_bits=5),
    "q6_k": _decode_q6_k,
    "iq4_nl": _decode_iq4_nl,
    "iq4_xs": _decode_iq4_xs,
    "mxfp4": _decode_mxfp4,
    **{quant: partial(_decode_floats, quant=quant) for quant in FLOAT_DTYPES},
}
