"""Fp8Layout: the shapes and types of a grouped FP8 tensor's buffers. docs/fp8.md has a diagram."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import SupportsIndex

from cudrv.core.arithmetic import ceil_div, round_up
from cudrv.core.array_spec import ArraySpec, Shape
from cudrv.core.dtypes import F32, FLOAT_TYPES, I32, DType, DTypeLike
from cudrv.core.kernel_source import read_constant
from cudrv.core.symbolic import maximum, to_index
from cudrv.core.validation import to_dtype

TILE = read_constant("fp8/fp8_groups.cuh", "kTile")
COLUMN_MULTIPLE = 16
DIRECTIONS = ("rowwise", "columnwise")
DEFAULT_SCALE_LAYOUT = "transformer_engine"
SCALE_LAYOUTS = (DEFAULT_SCALE_LAYOUT, "deepgemm")
# Row indices are 32-bit in the kernels, with headroom for a grid's step. Element offsets are 64-bit.
MAX_ROWS = 2**30
MAX_COLUMNS = 65535 * TILE


@dataclasses.dataclass(frozen=True)
class Fp8Layout:
    """Everything about a quantized tensor except its data and its group sizes. `group_quantize_layout` returns one.

    Attributes:
        shape: The shape that is quantized, after any gather and activation: [rows, K] or [groups, rows, K].
        dtype: The type of the codes.
        block: "1d" or "2d".
        directions: "rowwise", "columnwise" or both, in that order.
        dbias_dtype: The type of `dbias`, or None without it.
        num_groups: The number of groups.
        padded_rows: The buffers' capacity in rows, padding included.
        input_is_padded: Whether the unquantized tensor is in padded order.
        alignment: The multiple of rows to which each group is padded.
        scale_layout: "transformer_engine" or "deepgemm".
    """

    shape: Shape
    dtype: DType
    block: str
    directions: tuple[str, ...]
    dbias_dtype: DType | None
    num_groups: int
    padded_rows: int
    input_is_padded: bool
    alignment: int
    scale_layout: str

    def __hash__(self) -> int:
        """Omits most fields for speed, since every call with `out=` hashes its layout."""
        return hash((self.shape, self.padded_rows))

    @property
    def has_independent_rows(self) -> bool:
        """Whether no output depends on more than one row."""
        return (self.block, self.directions, self.dbias_dtype) == ("1d", ("rowwise",), None)

    @property
    def has_one_scale_matrix(self) -> bool:
        """Whether the rowwise scales of all groups form one matrix, and not one per group."""
        return (self.scale_layout, self.block, self.directions[0]) == ("deepgemm", "1d", "rowwise")

    @property
    def row_count(self) -> int:
        """The rows of the unquantized tensor, over all groups."""
        return math.prod(self.shape[:-1])

    @property
    def column_count(self) -> int:
        """K."""
        return self.shape[-1]

    @property
    def row_tile_count(self) -> int:
        """The capacity in tiles. A tile's height is the alignment."""
        return self.padded_rows // self.alignment

    @property
    def column_tile_count(self) -> int:
        """K / 128, rounded up."""
        return ceil_div(self.column_count, TILE)

    @functools.cached_property
    def buffers(self) -> Mapping[str, ArraySpec]:
        """The shape and type of each buffer, by its name in a quantized tensor or in that tensor's `groups`."""
        buffers = {}
        for direction in self.directions:
            code_shape: Shape = self.padded_rows, self.column_count
            if direction == "columnwise":
                code_shape = (math.prod(code_shape),)
            scale_count = math.prod(self.get_scale_shape(direction, self.padded_rows))
            if (self.scale_layout, self.block, direction) == (DEFAULT_SCALE_LAYOUT, "2d", "columnwise"):
                # Each group rounds its own tile count up to 4. This bound holds for any group sizes.
                scale_count += self.column_tile_count * 4 * max(self.num_groups - 1, 0)
            buffers[direction] = ArraySpec.dense(code_shape, self.dtype)
            buffers[f"{direction}_scale_inv"] = ArraySpec.dense((scale_count,), F32)
        if self.has_one_scale_matrix:
            buffers["rowwise_scale_inv"] = ArraySpec.dense(self.get_scale_shape("rowwise", self.padded_rows), F32)
            buffers["row_groups"] = ArraySpec.dense((self.padded_rows,), I32)
        if self.dbias_dtype is not None:
            buffers["dbias"] = ArraySpec.dense((self.num_groups, self.column_count), self.dbias_dtype)
        buffers["sizes"] = ArraySpec.dense((self.num_groups,), I32)
        buffers["starts"] = ArraySpec.dense((self.num_groups + 1,), I32)
        return buffers

    @property
    def workspace_bytes(self) -> int:
        """The workspace that dbias needs: one float32 per column of each row tile. 0 without dbias."""
        return 0 if self.dbias_dtype is None else self.row_tile_count * self.column_count * F32.itemsize

    def routed_workspace_bytes(self, tokens: SupportsIndex) -> int:
        """Computes the workspace that suffices when `group_sizes` is a Routing.

        Args:
            tokens: The number of tokens, which is that of the rows of `x`.

        Returns:
            A size in bytes, at least `workspace_bytes`.
        """
        token_scale_bytes = to_index(tokens) * round_up(self.column_tile_count, 4) * F32.itemsize
        return maximum(self.workspace_bytes, token_scale_bytes)

    def traffic(self, input_dtype: DTypeLike, sizes: Iterable[SupportsIndex]) -> tuple[int, int]:
        """Computes the minimum memory traffic of a quantization.

        Args:
            input_dtype: The type of `x`.
            sizes: Each group's real row count.

        Returns:
            The bytes read and the bytes written.

        Raises:
            TypeError: `input_dtype` is not bfloat16, float16 or float32.
        """
        itemsize = to_dtype("input_dtype", input_dtype, FLOAT_TYPES).itemsize
        row_counts = list(map(operator.index, sizes))
        padded_row_count = count_padded_rows(row_counts, self.alignment)
        written_bytes = 0 if self.dbias_dtype is None else self.buffers["dbias"].nbytes
        for direction in self.directions:
            if self.block == "2d":
                scale_count = padded_row_count // TILE * self.column_tile_count
            else:
                scale_count = math.prod(self.get_scale_shape(direction, padded_row_count))
            written_bytes += padded_row_count * self.column_count + scale_count * F32.itemsize
        return sum(row_counts) * self.column_count * itemsize, written_bytes

    def get_scale_shape(self, direction: str, padded_row_count: int) -> tuple[int, int]:
        """Returns the shape of the `direction` scales of one group of `padded_row_count` rows."""
        row_tile_count = padded_row_count // TILE
        if self.block == "1d" and direction == "rowwise":
            return self.column_tile_count, padded_row_count
        if self.block == "1d":
            return row_tile_count, self.column_count
        height, width = row_tile_count, self.column_tile_count
        if direction == "columnwise":
            height, width = width, height
        return height, width if self.scale_layout == "deepgemm" else round_up(width, 4)

    def check_sizes(self, sizes: Sequence[int], name: str = "group_sizes") -> None:
        """Raises ValueError, naming the argument `name`, unless groups of these sizes fit the buffers."""
        if len(sizes) != self.num_groups:
            raise ValueError(f"{name} has {len(sizes)} entries; the tensor has {self.num_groups} groups")
        if min(sizes, default=0) < 0:
            raise ValueError(f"{name} holds {min(sizes)}; sizes must not be negative")
        padded_row_count = count_padded_rows(sizes, self.alignment)
        if sum(sizes) > self.row_count or padded_row_count > self.padded_rows:
            raise ValueError(
                f"{name} adds up to {sum(sizes)} rows, {padded_row_count} with padding; "
                f"the capacity is {self.row_count}, {self.padded_rows} with padding"
            )

    def check_direction(self, direction: str) -> None:
        """Raises ValueError unless the tensor has codes in this direction."""
        if direction not in self.directions:
            raise ValueError(f"direction is {direction!r}; q holds {' and '.join(map(repr, self.directions))}")


def count_padded_rows(sizes: Iterable[int], alignment: int) -> int:
    return sum(round_up(size, alignment) for size in sizes)
