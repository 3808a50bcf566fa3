"""Grouped FP8 block-scaling quantization in NumPy."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from cudrv.core.arithmetic import round_up
from cudrv.core.array_spec import Shape
from cudrv.core.dtypes import BF16, E4M3, F32, FLOAT_TYPES, U8, DType, DTypeLike
from cudrv.core.validation import to_dtype
from cudrv.ops.common.indices import check_row_range
from cudrv.ops.common.rounding import HostArray, round_to
from cudrv.ops.fp8.activation import Activation, ActivationLike
from cudrv.ops.fp8.activation_reference import gated_activation, gated_activation_backward
from cudrv.ops.fp8.buffer_spec import Fp8Buffers, GroupView, make_group_views
from cudrv.ops.fp8.checkpoint import HostBackend, export_checkpoint, import_checkpoint
from cudrv.ops.fp8.group_spec import (
    Grouping,
    Groups,
    Routing,
    check_gather_allowed,
    check_routed_tokens,
    get_default_sizes,
    resolve_alignment,
    to_host_sizes,
)
from cudrv.ops.fp8.input_spec import check_scalar_options, infer_quantized_shape, make_layout, resolve_activation
from cudrv.ops.fp8.spec import DEFAULT_SCALE_LAYOUT, TILE, Fp8Layout

NAN_CODE = 0x7F
MANTISSA_BITS = 23

type CheckpointTensor = HostArray | Sequence[CheckpointTensor]
type GroupSizes = ArrayLike | DeviceSizes | Groups[HostArray] | Routing[HostArray]


@dataclasses.dataclass(frozen=True)
class DeviceSizes:
    """Group sizes to treat as a device array: they may add up to less than the rows, and buffers are worst-case.

    Attributes:
        sizes: Each group's row count.
    """

    sizes: ArrayLike


@dataclasses.dataclass(frozen=True, eq=False)
class GroupQuantized(Fp8Buffers[HostArray]):
    """A quantized tensor in NumPy arrays, with the attributes of `cudrv.GroupQuantized`."""

    @classmethod
    def from_checkpoint(
        cls, weight: CheckpointTensor, weight_scale_inv: CheckpointTensor, *, columnwise: bool = False
    ) -> GroupQuantized:
        """`cudrv.GroupQuantized.from_checkpoint` on NumPy arrays, which are always copied."""
        return cls.of(*import_checkpoint(weight, weight_scale_inv, columnwise, HostBackend()))

    def to_checkpoint(self, *, scale_dtype: DTypeLike = F32) -> tuple[HostArray, HostArray]:
        """`cudrv.GroupQuantized.to_checkpoint`, with NumPy arrays as the result."""
        buffers = {name: self.get_buffer(name) for name in self.layout.buffers}
        return export_checkpoint(self.layout, buffers, scale_dtype, HostBackend())

    def split(self) -> list[GroupView[HostArray]]:
        """Makes views of each group's codes and scales.

        Returns:
            One GroupView per group.

        Raises:
            ValueError: `groups.sizes` does not fit the layout.
        """
        buffers = {name: self.get_buffer(name) for name in self.layout.buffers}
        return list(make_group_views(self.layout, buffers, self.groups.sizes.tolist()))

    def same_bits(self, other: GroupQuantized) -> bool:
        """Compares two tensors bit for bit, except for their unused capacity and dbias.

        Args:
            other: Another host tensor.

        Returns:
            Whether the layouts, the group sizes and every group's codes and scales are equal.
        """
        names = [name for direction in self.layout.directions for name in (direction, f"{direction}_scale_inv")]
        return (
            self.layout == other.layout
            and np.array_equal(self.groups.sizes, other.groups.sizes)
            and all(
                getattr(group, name).tobytes() == getattr(other_group, name).tobytes()
                for group, other_group in zip(self.split(), other.split(), strict=True)
                for name in names
            )
        )


def group_quantize(
    x: HostArray,
    group_sizes: GroupSizes | None = None,
    *,
    block: str = "1d",
    rowwise: bool = True,
    columnwise: bool = False,
    dtype: DTypeLike = E4M3,
    pow2_scales: bool = False,
    epsilon: float = 0.0,
    dbias: bool = False,
    noop: ArrayLike | None = None,
    gather: HostArray | None = None,
    activation: ActivationLike | None = None,
    row_weights: HostArray | None = None,
    grad: HostArray | None = None,
    alignment: int | None = None,
    scale_layout: str = DEFAULT_SCALE_LAYOUT,
) -> GroupQuantized:
    """`cudrv.group_quantize` on NumPy arrays, with the same shapes and options.

    Args:
        x: [rows, K] or [groups, rows, K].
        group_sizes: As in the op, with `DeviceSizes(sizes)` instead of a device array.

    Returns:
        The quantized tensor. Elements that the kernel leaves unwritten are zero.

    Raises:
        TypeError: As in the op.
        ValueError: As in the op, and for input that the op reports as a device-side error.
    """
    if gather is not None:
        check_gather_allowed(group_sizes)
    if isinstance(group_sizes, Routing):
        check_routed_tokens(x.shape, group_sizes.destinations.shape)
        gather = group_sizes.source_rows
    activation = resolve_activation(activation, grad is not None)
    shape = infer_quantized_shape(x, block, activation, gather, row_weights, grad)
    sizes, grouping = _resolve_groups(shape, group_sizes, alignment)
    layout = make_layout(shape, x.dtype, grouping, block, rowwise, columnwise, dtype, dbias, scale_layout)
    layout.check_sizes(sizes)
    check_scalar_options(pow2_scales, epsilon, dbias, noop is not None)

    q = GroupQuantized.of(layout, {name: np.zeros(spec.shape, spec.dtype) for name, spec in layout.buffers.items()})
    if noop is not None and np.asarray(noop).item() == 1:
        return q
    q.groups.sizes[:] = sizes
    q.groups.starts[1:] = np.cumsum([round_up(size, layout.alignment) for size in sizes])
    if q.row_groups is not None:
        q.row_groups[:] = -1

    matrix = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    for index, (group, first_row) in enumerate(zip(q.split(), _get_input_starts(q), strict=True)):
        if q.row_groups is not None:
            q.row_groups[group.start : group.start + group.size] = index
        rows = slice(first_row, first_row + group.size)
        with np.errstate(all="ignore"):
            values = _apply_input_stages(matrix, rows, gather, activation, row_weights, grad)
            _quantize_group(values, group, layout, epsilon, pow2_scales)
    return q


def group_dequantize(q: GroupQuantized, *, dtype: DTypeLike = BF16, direction: str = "rowwise") -> HostArray:
    """`cudrv.group_dequantize` on NumPy arrays.

    Args:
        q: A host tensor.
        dtype: The result's type: bfloat16, float16 or float32.
        direction: The codes to read, "rowwise" or "columnwise".

    Returns:
        An array of `q.layout.shape`. Rows that belong to no group are zeros.

    Raises:
        TypeError: `dtype` is unsupported.
        ValueError: `q` lacks the direction, or its group sizes are invalid.
    """
    layout = q.layout
    layout.check_direction(direction)
    y = np.zeros((layout.row_count, layout.column_count), to_dtype("dtype", dtype, FLOAT_TYPES))
    height, width = _get_block_shape(layout.block, direction)
    for group, first_row in zip(q.split(), _get_input_starts(q), strict=True):
        block_counts = round_up(group.size, layout.alignment) // height, round_up(layout.column_count, TILE) // width
        codes, scale_inv = _get_row_major_views(group, layout.block, direction, block_counts)
        element_scales = scale_inv.repeat(height, axis=0).repeat(width, axis=1)[:, : layout.column_count]
        with np.errstate(all="ignore"):
            y[first_row : first_row + group.size] = round_to(codes.astype(F32) * element_scales, y.dtype)[: group.size]
    return y.reshape(layout.shape)


def _resolve_groups(
    shape: Shape, group_sizes: GroupSizes | None, alignment: int | None
) -> tuple[tuple[int, ...], Grouping]:
    """The sizes, and the Grouping that the op has for the same argument."""
    if isinstance(group_sizes, DeviceSizes | Groups | Routing):
        sizes = to_host_sizes(group_sizes.sizes)
        alignment = resolve_alignment(alignment, getattr(group_sizes, "alignment", None))
        return sizes, Grouping(len(sizes), None, isinstance(group_sizes, Groups), alignment)
    sizes = get_default_sizes(shape) if group_sizes is None else to_host_sizes(group_sizes)
    return sizes, Grouping(len(sizes), sizes, False, resolve_alignment(alignment, None))


def _apply_input_stages(
    x: HostArray,
    rows: slice,
    gather: HostArray | None,
    activation: Activation | None,
    row_weights: HostArray | None,
    grad: HostArray | None,
) -> HostArray:
    """These rows of the values to quantize. An activation is rounded once, to float32."""
    inputs = x[rows if gather is None else check_row_range("gather", gather[rows], "x", len(x))]
    if activation is None:
        return inputs
    weights = None if row_weights is None else row_weights[rows]
    if grad is None:
        return gated_activation(inputs, activation, weights).astype(F32)
    return gated_activation_backward(inputs, grad[rows], activation, weights).astype(F32)


def _quantize_group(
    values: HostArray, group: GroupView[HostArray], layout: Fp8Layout, epsilon: float, pow2_scales: bool
) -> None:
    column_count = layout.column_count
    padded = np.zeros((round_up(group.size, layout.alignment), round_up(column_count, TILE)), F32)
    padded[: group.size, :column_count] = values
    for direction in layout.directions:
        blocks = _view_as_blocks(padded, layout.block, direction)
        scales = _compute_scales(blocks, layout.dtype, values.dtype, epsilon, pow2_scales)
        codes, scale_inv = _get_row_major_views(group, layout.block, direction, scales.shape[::2])
        codes[...] = _encode_blocks(blocks, scales, layout.dtype).reshape(padded.shape)[:, :column_count]
        scale_inv[...] = (1 / scales)[:, 0, :, 0][:, : scale_inv.shape[1]]
    if group.dbias is not None:
        group.dbias[:] = round_to(_sum_columns(padded)[:column_count], group.dbias.dtype)


def _get_input_starts(q: GroupQuantized) -> list[int]:
    """Each group's first row in the unquantized tensor."""
    sizes = q.groups.sizes
    starts: list[int] = (q.groups.starts[:-1] if q.layout.input_is_padded else np.cumsum(sizes) - sizes).tolist()
    return starts


def _get_block_shape(block: str, direction: str) -> tuple[int, int]:
    if block == "2d":
        return TILE, TILE
    return (1, TILE) if direction == "rowwise" else (TILE, 1)


def _view_as_blocks(padded: HostArray, block: str, direction: str) -> HostArray:
    """A view in which axes 1 and 3 index the elements of a block."""
    height, width = _get_block_shape(block, direction)
    return padded.reshape(padded.shape[0] // height, height, padded.shape[1] // width, width)


def _get_row_major_views(
    group: GroupView[HostArray], block: str, direction: str, block_counts: tuple[int, ...]
) -> tuple[HostArray, HostArray]:
    """Views of a group's codes as [row, column] and of its scales as [block row, block column]."""
    codes, scales = getattr(group, direction), getattr(group, f"{direction}_scale_inv")
    if direction == "columnwise":
        codes = codes.T
    if (block, direction) in (("1d", "rowwise"), ("2d", "columnwise")):
        scales = scales.T
    return codes, scales[: block_counts[0], : block_counts[1]]


def _compute_scales(
    blocks: HostArray, fp8_dtype: DType, input_dtype: DType, epsilon: float, pow2_scales: bool
) -> HostArray:
    magnitudes = np.where(np.isnan(blocks), 0, np.abs(blocks))
    amax = magnitudes.max(axis=(1, 3), keepdims=True, initial=np.float32(epsilon))
    scales = np.float32(ml_dtypes.finfo(fp8_dtype).max) / amax
    scales[np.isinf(scales)] = ml_dtypes.finfo(input_dtype).max
    if pow2_scales:
        scales = (scales.view(np.uint32) >> MANTISSA_BITS << MANTISSA_BITS).view(F32)
    return np.where((amax == 0) | np.isinf(amax), np.float32(1), scales)


def _encode_blocks(blocks: HostArray, scales: HostArray, fp8_dtype: DType) -> HostArray:
    maximum = np.float32(ml_dtypes.finfo(fp8_dtype).max)
    # The GPU saturates; ml_dtypes would overflow to NaN or infinity.
    codes: HostArray = np.clip(blocks * scales, -maximum, maximum).astype(fp8_dtype)
    codes.view(U8)[~np.isfinite(blocks)] = NAN_CODE
    return codes


def _sum_columns(padded: HostArray) -> HostArray:
    """Adds in Transformer Engine's order: the rows of each half tile, the two halves, then the tiles."""
    halves = padded.reshape(padded.shape[0] // TILE, 2, TILE // 2, padded.shape[1])
    half_sums = np.zeros_like(halves[:, :, 0])
    for row in range(TILE // 2):
        half_sums += halves[:, :, row]
    total = np.zeros(padded.shape[1], F32)
    for upper, lower in half_sums:
        total += upper + lower
    return total
