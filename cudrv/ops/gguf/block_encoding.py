"""Quantizes floats to GGUF blocks in NumPy. kernels_cu/gguf/gguf_quantize.cu writes the same bytes."""

import numpy as np

from cudrv.core.dtypes import U8
from cudrv.ops.common.rounding import HostArray, round_to
from cudrv.ops.gguf.block_decoding import FLOAT_DTYPES
from cudrv.ops.gguf.weight_formats import WeightFormat

QUANTIZER_TYPES = "q4_0", "q5_0", "q8_0"
ENCODABLE_TYPES = *QUANTIZER_TYPES, *FLOAT_DTYPES


def check_encodable(quant: str) -> None:
    """Raises ValueError unless `from_float` can produce the type."""
    if not isinstance(quant, str) or quant.lower() not in ENCODABLE_TYPES:
        raise ValueError(f"quant is {quant!r}; the types that from_float produces are {', '.join(ENCODABLE_TYPES)}")


def make_scale_error(magnitude: np.floating) -> ValueError:
    """`magnitude` is the largest in the blocks whose scale is not finite."""
    return ValueError(f"matrix holds a magnitude of {magnitude}; a block's scale must be finite in float16")


def quantize_blocks(matrix: HostArray, weight_format: WeightFormat) -> HostArray:
    """Converts a float32 array to uint8 [block count, bytes per block]."""
    values = matrix.reshape(-1, weight_format.block_columns)
    if weight_format.is_float:
        return round_to(values, FLOAT_DTYPES[weight_format.name]).view(U8)
    code_bits = weight_format.code_bits
    with np.errstate(all="ignore"):
        scales, codes = _quantize_to_bytes(values) if code_bits == 8 else _quantize_to_nibbles(values, code_bits)
        half_scales = scales.astype("<f2")
    is_invalid = ~np.isfinite(half_scales[:, 0])
    if is_invalid.any():
        raise make_scale_error(np.abs(values[is_invalid]).max())
    return np.hstack([half_scales.view(U8), codes])


def _divide_by_scales(values: HostArray, scales: HostArray) -> HostArray:
    """ggml multiplies by the reciprocal, which rounds differently from a division."""
    quotients: HostArray = values * np.where(scales == 0, np.float32(0), 1 / scales)
    return quotients


def _truncate_codes(values: HostArray) -> HostArray:
    """The reciprocal of a subnormal scale can overflow. ggml's casts then give 0 on x86-64."""
    return np.where(np.isfinite(values), values, 0).astype(np.int8).view(U8)


def _quantize_to_bytes(values: HostArray) -> tuple[HostArray, HostArray]:
    scales = np.abs(values).max(axis=1, keepdims=True) / np.float32(127)
    quotients = _divide_by_scales(values, scales).astype(np.float64)
    return scales, _truncate_codes(quotients + np.copysign(0.5, quotients))


def _quantize_to_nibbles(values: HostArray, code_bits: int) -> tuple[HostArray, HostArray]:
    """The first value of the largest magnitude gets the code 0."""
    zero_code = 1 << code_bits - 1
    peaks = np.take_along_axis(values, np.abs(values).argmax(axis=1, keepdims=True), axis=1)
    scales = peaks / np.float32(-zero_code)
    codes = _truncate_codes(_divide_by_scales(values, scales) + np.float32(zero_code + 0.5))
    codes = np.minimum(codes, 2 * zero_code - 1)
    nibbles = codes[:, :16] & 15 | codes[:, 16:] << 4
    if code_bits == 4:
        return scales, nibbles
    top_bits = np.packbits(codes >= 16, axis=1, bitorder="little")
    return scales, np.hstack([top_bits, nibbles])
