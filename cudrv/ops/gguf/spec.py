"""The shape of a GGUF matrix, the size of its packed layout, and the shapes of its products."""

from __future__ import annotations

import math
from typing import NamedTuple

from cudrv.core.arithmetic import ceil_div
from cudrv.core.array_spec import ArraySpec, Shape, ShapeLike
from cudrv.core.dtypes import F32, FLOAT_TYPES, INDEX_TYPES, DType
from cudrv.core.kernel_source import read_constant
from cudrv.core.validation import to_dtype, to_shape
from cudrv.ops.attention.spec import MAX_HEAD_DIM
from cudrv.ops.common.rounding import HostArray
from cudrv.ops.gguf.weight_formats import FORMATS, WeightFormat, get_format

ROW_TILE_ROWS = read_constant("gguf/gguf_packed.cuh", "kRowTileRows")
CHUNK_COLUMNS = read_constant("gguf/gguf_packed.cuh", "kChunkColumns")
# A row or a head of this many 16-bit activations is one 16-byte vector.
COLUMN_MULTIPLE = 8
# Row, column and token indices are 32-bit in the kernels. Element offsets are 64-bit.
MAX_LENGTH = 2**30


class WeightLayout(NamedTuple):
    """An [out_features, in_features] matrix of a GGUF type, without its data."""

    quant: str
    shape: Shape

    @classmethod
    def from_shape(cls, quant: str, shape: ShapeLike) -> WeightLayout:
        """Validates and normalizes the arguments. Raises ValueError for an unsupported `quant` or `shape`."""
        weight_format = get_format(quant)
        multiple = max(weight_format.block_columns, COLUMN_MULTIPLE)
        shape = to_shape(shape)
        if len(shape) != 2 or shape[1] % multiple or not 0 < shape[1] <= MAX_LENGTH or shape[0] > MAX_LENGTH:
            raise ValueError(
                f"the weight has shape {shape}; it must be [out_features, in_features], each at most {MAX_LENGTH}, "
                f"with in_features a positive multiple of {multiple} for {weight_format.name}"
            )
        return cls(weight_format.name, shape)

    @property
    def format(self) -> WeightFormat:
        return FORMATS[self.quant]

    @property
    def blocks_shape(self) -> tuple[int, int, int]:
        """In a file: rows, blocks per row, and bytes per block. A float is a block of one weight."""
        return self.shape[0], self.shape[1] // self.format.block_columns, self.format.block_bytes

    @property
    def file_bytes(self) -> int:
        return math.prod(self.blocks_shape)

    @property
    def chunk_bytes(self) -> int:
        code_bytes = CHUNK_COLUMNS * self.format.code_bits // 8
        scale_bytes = CHUNK_COLUMNS // self.format.group_columns * self.format.group_bytes
        return ROW_TILE_ROWS * (code_bytes + scale_bytes)

    @property
    def header_bytes(self) -> int:
        return ROW_TILE_ROWS * self.format.header_bytes

    @property
    def chunks_per_record(self) -> int:
        """A record is the chunks of a super-block and their header, or one chunk."""
        return ceil_div(self.format.block_columns, CHUNK_COLUMNS)

    @property
    def chunks_per_row_tile(self) -> int:
        return ceil_div(self.shape[1], CHUNK_COLUMNS)

    @property
    def packed_shape(self) -> tuple[int, int, int]:
        """Row tiles, records per row tile, and bytes per record."""
        record_count = self.chunks_per_row_tile // self.chunks_per_record
        record_bytes = self.chunks_per_record * self.chunk_bytes + self.header_bytes
        return ceil_div(self.shape[0], ROW_TILE_ROWS), record_count, record_bytes

    def check_byte_count(self, byte_count: int, expert_count: int | None = None) -> None:
        """Raises ValueError unless `byte_count` is the size of the GGUF blocks of one matrix, or of one per expert."""
        expert_shape = () if expert_count is None else (expert_count,)
        expected_bytes = math.prod(expert_shape) * self.file_bytes
        if byte_count != expected_bytes:
            raise ValueError(
                f"blocks has {byte_count} bytes; a {self.quant} matrix of shape {expert_shape + self.shape} has "
                f"{expected_bytes}, {self.format.block_bytes} for every {self.format.block_columns} weights"
            )


def check_row_indices(rows: ArraySpec | HostArray) -> None:
    """Raises ValueError or TypeError unless `rows` is a one-dimensional int32 or int64 array."""
    if len(rows.shape) != 1 or rows.size > MAX_LENGTH:
        raise ValueError(f"rows has shape {rows.shape}; it must be one axis of at most {MAX_LENGTH}")
    to_dtype("rows.dtype", rows.dtype, INDEX_TYPES)


def infer_projection_shape(
    attn_shape: Shape, attn_dtype: DType, weight: WeightLayout, bias: ArraySpec | HostArray | None
) -> Shape:
    """Returns the shape of a projection's result. Raises ValueError or TypeError for invalid operands."""
    to_dtype("attn.dtype", attn_dtype, FLOAT_TYPES)
    if len(attn_shape) not in (3, 4):
        raise ValueError(f"attn has shape {attn_shape}; it must be [heads, tokens, head_dim], or a batch of those")
    *batch_shape, head_count, token_count, head_dim = attn_shape
    feature_count, column_count = weight.shape
    if head_dim % COLUMN_MULTIPLE or head_dim > MAX_HEAD_DIM:
        raise ValueError(
            f"attn has shape {attn_shape}; head_dim must be a multiple of {COLUMN_MULTIPLE}, at most {MAX_HEAD_DIM}"
        )
    if head_count * head_dim != column_count:
        raise ValueError(f"attn has shape {attn_shape}; heads * head_dim must be the weight's {column_count} columns")
    if math.prod(batch_shape) * token_count > MAX_LENGTH:
        raise ValueError(f"attn has shape {attn_shape}; it may hold at most {MAX_LENGTH} tokens")
    _check_bias(bias, attn_dtype, feature_count)
    return (*batch_shape, token_count, feature_count)


def infer_linear_shape(
    x_shape: Shape,
    x_dtype: DType,
    weight: WeightLayout,
    bias: ArraySpec | HostArray | None,
    residual: ArraySpec | HostArray | None,
) -> Shape:
    """Returns the shape of `linear`'s result. Raises ValueError or TypeError for invalid operands."""
    to_dtype("x.dtype", x_dtype, FLOAT_TYPES)
    feature_count, column_count = weight.shape
    if not x_shape or x_shape[-1] != column_count:
        raise ValueError(f"x has shape {x_shape}; its last axis must have the weight's {column_count} columns")
    if column_count > MAX_HEAD_DIM:
        raise ValueError(f"x has shape {x_shape}; its last axis may have at most {MAX_HEAD_DIM} columns")
    if math.prod(x_shape[:-1]) > MAX_LENGTH:
        raise ValueError(f"x has shape {x_shape}; it may hold at most {MAX_LENGTH} tokens")
    _check_bias(bias, x_dtype, feature_count)
    shape = (*x_shape[:-1], feature_count)
    if residual is not None:
        to_dtype("residual.dtype", residual.dtype, [x_dtype])
        if residual.shape != shape:
            raise ValueError(f"residual has shape {residual.shape}; it must be {shape}")
    return shape


def _check_bias(bias: ArraySpec | HostArray | None, input_dtype: DType, feature_count: int) -> None:
    if bias is None:
        return
    to_dtype("bias.dtype", bias.dtype, list(dict.fromkeys([input_dtype, F32])))
    if bias.shape != (feature_count,):
        raise ValueError(f"bias has shape {bias.shape}; it must be {(feature_count,)}")
