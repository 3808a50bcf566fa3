"""Converts between a block-FP8 checkpoint's tensors and a 2D quantized tensor's buffers, on the host or the device."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from cudrv.core.arithmetic import ceil_div, round_up
from cudrv.core.array_spec import Shape
from cudrv.core.dtypes import BF16, E4M3, F32, FP8_TYPES, I32, U8, DType, DTypeLike
from cudrv.core.validation import to_dtype
from cudrv.ops.common.rounding import HostArray
from cudrv.ops.fp8.group_spec import Grouping, get_default_sizes
from cudrv.ops.fp8.input_spec import make_layout
from cudrv.ops.fp8.spec import COLUMN_MULTIPLE, TILE, Fp8Layout

SCALE_TYPES = (F32, BF16)


class ArrayBackend(Protocol):
    """The operations that differ between NumPy arrays and DeviceArrays."""

    def import_array(self, name: str, value: Any) -> Any:
        """Returns the argument `name` as an array, without copying it."""

    def can_alias(self, array: Any) -> bool:
        """Whether an imported array of the right size and type can serve as a buffer."""

    def allocate_array(self, shape: Shape, dtype: DType, *, is_zeroed: bool = False) -> Any:
        """Returns a contiguous array."""

    def copy_array(self, source: Any, target: Any) -> None:
        """Copies a NumPy array or one of this backend, with any strides, rounding to the type of `target`."""


class HostBackend:
    """The ArrayBackend of the reference."""

    def import_array(self, name: str, value: Any) -> HostArray:
        if not isinstance(value, np.ndarray):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a NumPy array")
        return value

    def can_alias(self, array: HostArray) -> bool:
        return False

    def allocate_array(self, shape: Shape, dtype: DType, *, is_zeroed: bool = False) -> HostArray:
        return np.zeros(shape, dtype)

    def copy_array(self, source: HostArray, target: HostArray) -> None:
        target[...] = source


class _Segment(NamedTuple):
    """One checkpoint tensor and its scales. `expert_index` is a full slice if it spans the whole weight."""

    name: str
    codes: Any
    scales: Any
    expert_index: int | slice = slice(None)
    first_row: int = 0


def import_checkpoint(
    weight: Any, weight_scale_inv: Any, columnwise: bool, backend: ArrayBackend
) -> tuple[Fp8Layout, dict[str, Any]]:
    """Checks the arguments of `from_checkpoint`, and returns those of `GroupQuantized.of`."""
    if _is_sequence(weight):
        segments, shape = _import_experts(weight, weight_scale_inv, backend)
    else:
        segments = [_import_segment("", weight, weight_scale_inv, (2, 3), backend)]
        shape = tuple(segments[0].codes.shape)
    sizes = get_default_sizes(shape)
    dtype = segments[0].codes.dtype
    layout = make_layout(shape, F32, Grouping(len(sizes), sizes), "2d", True, columnwise, dtype, False, "deepgemm")

    buffers = _alias_segment(layout, segments[0], backend) if len(segments) == 1 else {}
    copied_names = layout.buffers.keys() - buffers.keys()
    has_padding = layout.padded_rows != layout.row_count
    for name in sorted(copied_names):
        spec = layout.buffers[name]
        buffers[name] = backend.allocate_array(spec.shape, spec.dtype, is_zeroed=name == "rowwise" and has_padding)
    backend.copy_array(np.array(sizes, I32), buffers["sizes"])
    backend.copy_array(np.arange(len(sizes) + 1, dtype=I32) * round_up(shape[-2], TILE), buffers["starts"])

    codes, scales = _make_expert_views(layout, buffers, "rowwise")
    for segment in segments:
        if "rowwise" in copied_names:
            _copy_rows(segment.codes, codes[segment.expert_index], segment.first_row, backend)
        if "rowwise_scale_inv" in copied_names:
            _copy_rows(segment.scales, scales[segment.expert_index], segment.first_row // TILE, backend)
    if columnwise:
        # A square block has the same elements, and so the same scale, in both directions.
        columnwise_codes, columnwise_scales = _make_expert_views(layout, buffers, "columnwise")
        backend.copy_array(codes, columnwise_codes)
        backend.copy_array(scales, columnwise_scales)
    return layout, buffers


def export_checkpoint(
    layout: Fp8Layout, buffers: Mapping[str, Any], scale_dtype: DTypeLike, backend: ArrayBackend
) -> tuple[Any, Any]:
    """The result of `to_checkpoint`. `buffers` have the shapes and types of `layout.buffers`."""
    scale_dtype = to_dtype("scale_dtype", scale_dtype, SCALE_TYPES)
    if layout.block != "2d":
        raise ValueError(f"layout.block is {layout.block!r}; a checkpoint has '2d' blocks")
    if len(layout.shape) == 2 and (layout.num_groups != 1 or layout.input_is_padded):
        raise ValueError(
            f"the tensor has shape {layout.shape} and {layout.num_groups} groups from group_sizes; "
            "for a checkpoint, quantize [N, K] or [experts, N, K] with group_sizes=None"
        )
    codes, scales = _make_expert_views(layout, buffers, layout.directions[0])
    codes = codes[:, : layout.shape[-2]]
    weight = backend.allocate_array(layout.shape, layout.dtype)
    weight_scale_inv = backend.allocate_array(_get_scale_shape(layout.shape), scale_dtype)
    backend.copy_array(codes, weight.reshape(codes.shape))
    backend.copy_array(scales, weight_scale_inv.reshape(scales.shape))
    return weight, weight_scale_inv


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple)


def _get_scale_shape(shape: Shape) -> Shape:
    return (*shape[:-2], ceil_div(shape[-2], TILE), ceil_div(shape[-1], TILE))


def _import_segment(
    subscript: str, weight: Any, weight_scale_inv: Any, axis_counts: tuple[int, ...], backend: ArrayBackend
) -> _Segment:
    name, scale_name = f"weight{subscript}", f"weight_scale_inv{subscript}"
    codes = backend.import_array(name, weight)
    scales = backend.import_array(scale_name, weight_scale_inv)
    if to_dtype(f"{name}.dtype", codes.dtype, (*FP8_TYPES, U8)) == U8:
        codes = codes.view(E4M3)
    to_dtype(f"{scale_name}.dtype", scales.dtype, SCALE_TYPES)
    if codes.ndim not in axis_counts or codes.shape[-1] % COLUMN_MULTIPLE:
        expected = "[N, K] or [experts, N, K]" if 3 in axis_counts else "[N, K]"
        raise ValueError(
            f"{name} has shape {codes.shape}; it must be {expected}, with K a multiple of {COLUMN_MULTIPLE}"
        )
    if scales.shape != _get_scale_shape(codes.shape):
        raise ValueError(
            f"{scale_name} has shape {scales.shape}; it must be {_get_scale_shape(codes.shape)}, "
            f"one scale per {TILE} x {TILE} block of {name}, which has shape {codes.shape}"
        )
    return _Segment(name, codes, scales)


def _check_sequences(subscript: str, weights: Any, scales: Any) -> None:
    if not weights:
        raise ValueError(f"weight{subscript} is empty; it must hold at least one matrix")
    if not _is_sequence(scales) or len(scales) != len(weights):
        actual = f"has length {len(scales)}" if _is_sequence(scales) else f"is a {type(scales).__name__}"
        raise ValueError(
            f"weight_scale_inv{subscript} {actual}; "
            f"like weight{subscript}, it must be a sequence of length {len(weights)}"
        )


def _import_experts(weights: Any, scales: Any, backend: ArrayBackend) -> tuple[list[_Segment], Shape]:
    """The segments of a sequence of experts, and the shape of their stack."""
    _check_sequences("", weights, scales)
    experts = [_import_expert(index, *pair, backend) for index, pair in enumerate(zip(weights, scales, strict=True))]
    segments = [segment for expert in experts for segment in expert]
    first = segments[0]
    for segment in segments:
        if segment.codes.dtype != first.codes.dtype:
            raise TypeError(
                f"{segment.name} is {segment.codes.dtype}; like {first.name}, it must be {first.codes.dtype}"
            )
        if segment.codes.shape[1] != first.codes.shape[1]:
            raise ValueError(
                f"{segment.name} has shape {segment.codes.shape}; "
                f"like {first.name}, it must have K = {first.codes.shape[1]}"
            )
    row_counts = [sum(len(segment.codes) for segment in expert) for expert in experts]
    for index, row_count in enumerate(row_counts):
        if row_count != row_counts[0]:
            raise ValueError(f"weight[{index}] has {row_count} rows; like weight[0], it must have {row_counts[0]}")
    return segments, (len(experts), row_counts[0], first.codes.shape[1])


def _import_expert(expert_index: int, weight: Any, scales: Any, backend: ArrayBackend) -> list[_Segment]:
    subscript = f"[{expert_index}]"
    if not _is_sequence(weight):
        return [_import_segment(subscript, weight, scales, (2,), backend)._replace(expert_index=expert_index)]
    _check_sequences(subscript, weight, scales)
    segments: list[_Segment] = []
    first_row = 0
    for index, (matrix, matrix_scales) in enumerate(zip(weight, scales, strict=True)):
        if first_row % TILE:
            raise ValueError(
                f"{segments[-1].name} has {len(segments[-1].codes)} rows; it must have a multiple of {TILE}, or one "
                "block of the concatenation would need two scales. Dequantize the matrices and quantize them together"
            )
        segment = _import_segment(f"{subscript}[{index}]", matrix, matrix_scales, (2,), backend)
        segments.append(segment._replace(expert_index=expert_index, first_row=first_row))
        first_row += len(segment.codes)
    return segments


def _alias_segment(layout: Fp8Layout, segment: _Segment, backend: ArrayBackend) -> dict[str, Any]:
    """The rowwise buffers that need no copy."""
    buffers = {}
    for name, array in (("rowwise", segment.codes), ("rowwise_scale_inv", segment.scales)):
        spec = layout.buffers[name]
        if (array.size, array.dtype) == (spec.size, spec.dtype) and backend.can_alias(array):
            buffers[name] = array.reshape(spec.shape)
    return buffers


def _copy_rows(source: Any, target: Any, first_row: int, backend: ArrayBackend) -> None:
    """`target` may have a leading axis of length 1 that `source` lacks."""
    rows = target[..., first_row : first_row + source.shape[-2], :]
    backend.copy_array(source, rows if rows.ndim == source.ndim else rows[0])


def _make_expert_views(layout: Fp8Layout, buffers: Mapping[str, Any], direction: str) -> tuple[Any, Any]:
    """Views of one direction's codes as [experts, padded N, K], and of its scales as [experts, N / 128, K / 128]."""
    expert_count = layout.num_groups
    padded_row_count = round_up(layout.shape[-2], TILE)
    stored_shape = (expert_count, *layout.get_scale_shape(direction, padded_row_count))
    scales = buffers[f"{direction}_scale_inv"][: math.prod(stored_shape)].reshape(stored_shape)
    if direction == "rowwise":
        codes = buffers[direction].reshape(expert_count, padded_row_count, layout.column_count)
    else:
        codes = buffers[direction].reshape(expert_count, layout.column_count, padded_row_count).transpose(0, 2, 1)
        scales = scales.transpose(0, 2, 1)
    return codes, scales[:, : padded_row_count // TILE, : layout.column_tile_count]
