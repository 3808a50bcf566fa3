"""GGUF weights and their products, in NumPy."""

from __future__ import annotations

import dataclasses
from collections.abc import Buffer
from typing import SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from cudrv.core.array_spec import Shape, ShapeLike
from cudrv.core.dtypes import F32, FLOAT_TYPES, U8, DTypeLike
from cudrv.core.validation import to_dtype
from cudrv.formats.gguf import GgufFile, GgufTensor, read_tensor
from cudrv.ops.common.indices import check_row_range
from cudrv.ops.common.rounding import HostArray, round_to
from cudrv.ops.gguf.block_decoding import dequantize_blocks
from cudrv.ops.gguf.block_encoding import check_encodable, quantize_blocks
from cudrv.ops.gguf.expert_axis import add_expert_axis, make_expert_axis_error, split_expert_axis, to_expert_index
from cudrv.ops.gguf.spec import WeightLayout, check_row_indices, infer_linear_shape, infer_projection_shape
from cudrv.ops.gguf.weight_formats import FORMATS


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix as GGUF stores it, or one per expert. `weight[expert]` is a view of one expert's matrix.

    Attributes:
        layout: The GGUF type and the shape of one matrix.
        blocks: uint8 [out_features, blocks per row, bytes per block], after the expert axis if there is one.
    """

    layout: WeightLayout
    blocks: HostArray

    @property
    def quant(self) -> str:
        """The GGUF type's name in lower case, such as "q4_k"."""
        return self.layout.quant

    @property
    def expert_count(self) -> int | None:
        """None for a single matrix."""
        return len(self.blocks) if self.blocks.ndim == 4 else None

    @property
    def shape(self) -> Shape:
        """(out_features, in_features) or (experts, out_features, in_features)."""
        return add_expert_axis(self.layout.shape, self.expert_count)

    def __getitem__(self, expert: SupportsIndex) -> QuantizedWeight:
        return QuantizedWeight(self.layout, self.blocks[to_expert_index(expert, self.shape)])

    @classmethod
    def from_blocks(cls, blocks: Buffer | HostArray, quant: str, shape: ShapeLike) -> QuantizedWeight:
        """Builds a weight from raw GGUF blocks.

        Args:
            blocks: The blocks in the file's order, as bytes or a host array. Contiguous ones are not copied.
            quant: The GGUF type's name, such as "q4_k".
            shape: [out_features, in_features] or [experts, out_features, in_features]. A row is whole blocks.

        Returns:
            The weight.

        Raises:
            TypeError: `blocks` is not bytes or an array.
            ValueError: `quant` or `shape` is unsupported, or `blocks` has the wrong size.
        """
        layout, expert_count = split_expert_axis(quant, shape)
        try:
            # A bfloat16 array does not support the buffer protocol.
            raw = np.ravel(blocks).view(U8) if isinstance(blocks, np.ndarray) else np.frombuffer(blocks, U8)
        except TypeError:
            raise TypeError(f"blocks is a {type(blocks).__name__}; it must be bytes or an array of them") from None
        layout.check_byte_count(raw.size, expert_count)
        return cls(layout, np.asarray(raw).reshape(add_expert_axis(layout.blocks_shape, expert_count)))

    @classmethod
    def from_gguf(cls, file: GgufFile, name: str) -> QuantizedWeight:
        """Maps a 2-D or 3-D tensor of a .gguf model, without copying it.

        Args:
            file: The path of the model or of any of its shards, or a `gguf.GGUFReader`, which is not parsed again.
            name: The tensor's name.

        Returns:
            The weight.

        Raises:
            FileNotFoundError: The file is missing, or it lacks the tensor and another shard is missing.
            ImportError: `file` is a path and the `gguf` package is not installed.
            ValueError: A file is invalid or big-endian, or the tensor is missing or has an unsupported type or shape.
        """
        return make_tensor_weight(name, read_tensor(file, name, FORMATS))

    @classmethod
    def from_float(cls, matrix: ArrayLike, quant: str) -> QuantizedWeight:
        """Quantizes a matrix on the host, to the same bytes as the `gguf` package.

        Args:
            matrix: [out_features, in_features] or [experts, out_features, in_features]. A row is whole blocks.
            quant: "q4_0", "q5_0" or "q8_0"; or "f16", "bf16" or "f32", which are casts.

        Returns:
            The weight.

        Raises:
            ValueError: `quant` or the shape is unsupported, or a block's scale is not finite in float16.
        """
        check_encodable(quant)
        values = np.asarray(matrix, F32)
        layout, _ = split_expert_axis(quant, values.shape)
        return cls.from_blocks(quantize_blocks(values, layout.format), quant, values.shape)


def make_tensor_weight(name: str, tensor: GgufTensor) -> QuantizedWeight:
    """Raises a ValueError that names the tensor if its shape is not that of a weight."""
    try:
        return QuantizedWeight.from_blocks(tensor.data, tensor.quant, tensor.shape)
    except ValueError as error:
        raise ValueError(f"{name!r} of shape {tensor.shape} cannot be loaded: {error}") from None


def dequantize_rows(weight: QuantizedWeight, rows: ArrayLike | None = None, *, dtype: DTypeLike = F32) -> HostArray:
    """`cudrv.dequantize_rows` on the host.

    Args:
        weight: The [out_features, in_features] matrix.
        rows: One-dimensional int32 or int64 row indices, or None for all rows.
        dtype: bfloat16, float16 or float32.

    Returns:
        [row count, in_features] values, computed in float32 as ggml does and then rounded to `dtype`.

    Raises:
        TypeError: `dtype` or the type of `rows` is unsupported.
        ValueError: `weight` has an expert axis, or `rows` is not one-dimensional or holds an index outside the weight.
    """
    dtype = to_dtype("dtype", dtype, FLOAT_TYPES)
    layout = _get_matrix_layout(weight)
    blocks = weight.blocks
    if rows is not None:
        rows = np.asarray(rows)
        check_row_indices(rows)
        blocks = blocks[check_row_range("rows", rows, "the weight", len(blocks))]
    return round_to(dequantize_blocks(blocks, layout.quant), dtype)


def linear(
    x: HostArray, weight: QuantizedWeight, bias: HostArray | None = None, residual: HostArray | None = None
) -> HostArray:
    """`cudrv.linear` on the host, computed in float64.

    Args:
        x: [..., in_features]; bfloat16, float16 or float32.
        weight: The [out_features, in_features] matrix.
        bias: [out_features], of `x`'s type or float32.
        residual: [..., out_features], of `x`'s type.

    Returns:
        [..., out_features], rounded once to `x`'s type.

    Raises:
        TypeError: An operand's type is unsupported.
        ValueError: The shapes do not match, or `weight` has an expert axis.
    """
    infer_linear_shape(x.shape, x.dtype, _get_matrix_layout(weight), bias, residual)
    return _multiply_rows(x, weight, bias, residual)


def project_heads(attn: HostArray, weight: QuantizedWeight, bias: HostArray | None = None) -> HostArray:
    """`cudrv.project_heads` on the host, computed in float64.

    Args:
        attn: [heads, tokens, head_dim] or [batch, heads, tokens, head_dim]; bfloat16, float16 or float32.
        weight: The [out_features, heads * head_dim] matrix.
        bias: [out_features], of `attn`'s type or float32.

    Returns:
        [tokens, out_features] or [batch, tokens, out_features], rounded to `attn`'s type.

    Raises:
        TypeError: An operand's type is unsupported.
        ValueError: The shapes do not match, head_dim is not a multiple of 8, or `weight` has an expert axis.
    """
    shape = infer_projection_shape(attn.shape, attn.dtype, _get_matrix_layout(weight), bias)
    token_rows = attn.swapaxes(-3, -2).reshape(*shape[:-1], weight.shape[1])
    return _multiply_rows(token_rows, weight, bias)


def _get_matrix_layout(weight: QuantizedWeight) -> WeightLayout:
    if weight.expert_count is not None:
        raise make_expert_axis_error(weight.shape)
    return weight.layout


def _multiply_rows(rows: HostArray, weight: QuantizedWeight, *addends: HostArray | None) -> HostArray:
    with np.errstate(all="ignore"):
        out = rows.astype(np.float64) @ dequantize_rows(weight).astype(np.float64).T
        for addend in addends:
            if addend is not None:
                out += addend.astype(np.float64)
    return round_to(out, rows.dtype)
