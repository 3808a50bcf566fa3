"""Plans for copy_array and DeviceArray.copy_from."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cudrv.core.arithmetic import ceil_div
from cudrv.core.array_spec import VECTOR_BYTES, ArraySpec
from cudrv.core.dtypes import BF16, F16, F32, DType, DTypeLike
from cudrv.core.kernel_source import read_constant
from cudrv.core.parameters import build_parameters
from cudrv.core.plan import Launch, Pointer, Variant
from cudrv.core.plan_builder import PlanBuilder
from cudrv.core.symbolic import minimum
from cudrv.ops.copy.axes import UNIT_AXIS, CopyAxis, CopyLayout, merge_axes
from cudrv.ops.copy.spec import infer_out_dtype, is_lossless_cast

HEADER = "copy/copy_elements.cuh"
THREADS = read_constant(HEADER, "kThreads")
TILE_SIZE = read_constant("copy/copy_transpose.cu", "kTileSize")
MAX_OUTER_AXES = 8
MAX_ELEMENT_BYTES = 8
# A thread of copy_rows moves this much on the wider side, so a block reads and writes at least 8 KB.
BYTES_PER_THREAD = 32
MAX_ITEMS = 16
# With a shorter axis, most of a tile's threads would be idle.
MIN_TRANSPOSE_LENGTH = 16
# The element sizes that have vector and transpose variants: those of plain copies and of floating-point casts.
FAST_SIZE_PAIRS = (1, 1), (2, 2), (4, 4), (8, 8), (2, 4), (4, 2)


class _Copy(NamedTuple):
    """`source_bytes` and `out_bytes` are the sizes of the elements that `layout` counts."""

    source: ArraySpec
    out: ArraySpec
    source_bytes: int
    out_bytes: int
    layout: CopyLayout

    @property
    def vector_size(self) -> int:
        return VECTOR_BYTES // max(self.source_bytes, self.out_bytes)

    @property
    def has_fast_variants(self) -> bool:
        return (self.source_bytes, self.out_bytes) in FAST_SIZE_PAIRS


def plan_copy_array(builder: PlanBuilder, dtype: DTypeLike | None) -> list[Launch]:
    source = builder.get_strided_input("source")
    if dtype is None and builder.has_operand("out"):
        out_dtype = infer_out_dtype(source.dtype, "out.dtype", builder.get_strided_input("out").dtype)
    else:
        out_dtype = infer_out_dtype(source.dtype, "dtype", dtype)
    out = builder.declare_strided_output("out", source.shape, out_dtype)
    if out.size == 0:
        return []
    copy = _describe_copy(source, out)
    row_axis = _find_transposed_axis(copy)
    return [_make_rows_launch(copy) if row_axis is None else _make_transpose_launch(copy, row_axis)]


def plan_copy_from(builder: PlanBuilder) -> list[Launch]:
    source, out = builder.get_strided_input("source"), builder.get_strided_input("out")
    if source.shape != out.shape:
        raise ValueError(f"source has shape {source.shape}; it must have the array's shape {out.shape}")
    if not is_lossless_cast(source.dtype, out.dtype):
        raise TypeError(
            f"source is {source.dtype}, which does not fit the array's {out.dtype}; cast it with cudrv.copy_array"
        )
    return plan_copy_array(builder, None)


def _describe_copy(source: ArraySpec, out: ArraySpec) -> _Copy:
    """A wider type than MAX_ELEMENT_BYTES, which is never cast, gets an innermost axis of its parts."""
    part_count = ceil_div(source.dtype.itemsize, MAX_ELEMENT_BYTES)
    axes = [
        CopyAxis(length, source_stride * part_count, out_stride * part_count)
        for length, source_stride, out_stride in zip(source.shape, source.strides, out.strides, strict=True)
    ]
    layout = merge_axes([*axes, CopyAxis(part_count, 1, 1)])
    if len(layout.axes) > 1 + MAX_OUTER_AXES:
        raise ValueError(
            f"source and out have shape {source.shape} and strides {source.strides} and {out.strides}, which merge to "
            f"{len(layout.axes)} axes; a copy supports at most {1 + MAX_OUTER_AXES}"
        )
    return _Copy(source, out, source.dtype.itemsize // part_count, out.dtype.itemsize // part_count, layout)


def _find_transposed_axis(copy: _Copy) -> int | None:
    """The index of the source's innermost axis, if it is not the output's and a tile pays off."""
    axes = copy.layout.axes
    if not copy.has_fast_variants or axes[0].source_stride in (0, 1):
        return None
    candidates = [index for index, axis in enumerate(axes) if axis.source_stride != 0]
    index = min(candidates, key=lambda index: abs(axes[index].source_stride))
    return index if index > 0 and minimum(axes[0].length, axes[index].length) >= MIN_TRANSPOSE_LENGTH else None


def _make_rows_launch(copy: _Copy) -> Launch:
    columns, *row_axes = copy.layout.axes
    is_vectorized = copy.has_fast_variants and _is_source_vectorized(copy, 0) and _is_out_vectorized(copy)
    vector_size = copy.vector_size if is_vectorized else 1
    item_count = min(BYTES_PER_THREAD // (vector_size * max(copy.source_bytes, copy.out_bytes)), MAX_ITEMS)
    vector_count = ceil_div(columns.length, vector_size)
    threads_per_row = minimum(vector_count, THREADS)
    rows_per_block = THREADS // threads_per_row
    tile_columns = THREADS * vector_size
    if vector_count >= THREADS * item_count:
        items = _make_item_fields(columns, tile_columns, column_step=tile_columns, full_count=item_count)
        tile_columns *= item_count
    else:
        row_axes, items = _split_longest_axis(row_axes or [UNIT_AXIS], item_count)
    row_count = math.prod(axis.length for axis in row_axes)
    row_tile_count = ceil_div(row_count, rows_per_block)
    parameters = build_parameters(
        "copy_rows",
        **_make_operand_fields(copy),
        row_tile_count=row_tile_count,
        tile_columns=tile_columns,
        row_count=row_count,
        items=items,
        columns=columns._asdict(),
        rows=_make_outer_fields(row_axes),
    )
    return Launch(
        _make_variant("copy_rows", copy, VECTOR_SIZE=vector_size, ITEMS=item_count),
        grid=(row_tile_count * ceil_div(columns.length, tile_columns),),
        block=(threads_per_row, rows_per_block),
        arguments=(parameters,),
    )


def _split_longest_axis(axes: list[CopyAxis], segment_count: int) -> tuple[list[CopyAxis], dict[str, Any]]:
    """The axes of the first segment, and the ItemLayout that steps through all segments."""
    index = max(range(len(axes)), key=lambda index: axes[index].length)
    axis = axes[index]
    segment_length = ceil_div(axis.length, segment_count)
    full_count, remainder = divmod(axis.length, segment_length)
    items = _make_item_fields(axis, segment_length, split_axis=index, full_count=full_count, remainder=remainder)
    return [*axes[:index], axis._replace(length=segment_length), *axes[index + 1 :]], items


def _make_item_fields(
    axis: CopyAxis, index_step: int, *, column_step: int = 0, split_axis: int = 0, full_count: int, remainder: int = 0
) -> dict[str, Any]:
    return {
        "column_step": column_step,
        "split_axis": split_axis,
        "full_count": full_count,
        "remainder": remainder,
        "step": {"source": index_step * axis.source_stride, "out": index_step * axis.out_stride},
    }


def _make_transpose_launch(copy: _Copy, row_axis: int) -> Launch:
    axes = copy.layout.axes
    batch_axes = axes[1:row_axis] + axes[row_axis + 1 :]
    column_tile_count = ceil_div(axes[0].length, TILE_SIZE)
    row_tile_count = ceil_div(axes[row_axis].length, TILE_SIZE)
    parameters = build_parameters(
        "copy_transpose",
        **_make_operand_fields(copy),
        is_source_vectorized=_is_source_vectorized(copy, row_axis),
        is_out_vectorized=_is_out_vectorized(copy),
        column_tile_count=column_tile_count,
        row_tile_count=row_tile_count,
        columns=axes[0]._asdict(),
        rows=axes[row_axis]._asdict(),
        batches=_make_outer_fields(batch_axes),
    )
    block_count = column_tile_count * row_tile_count * math.prod(axis.length for axis in batch_axes)
    return Launch(_make_variant("copy_transpose", copy), (block_count,), (THREADS,), (parameters,))


def _is_source_vectorized(copy: _Copy, inner_axis: int) -> bool:
    strides = [axis.source_stride for axis in copy.layout.axes]
    inner_stride = strides.pop(inner_axis)
    return copy.source.aligned and inner_stride == 1 and _are_whole_vectors(copy, [copy.layout.source_offset, *strides])


def _is_out_vectorized(copy: _Copy) -> bool:
    inner_stride, *strides = (axis.out_stride for axis in copy.layout.axes)
    return copy.out.aligned and inner_stride == 1 and _are_whole_vectors(copy, [copy.layout.out_offset, *strides])


def _are_whole_vectors(copy: _Copy, element_counts: Sequence[int]) -> bool:
    return all(count % copy.vector_size == 0 for count in element_counts)


def _make_variant(kernel: str, copy: _Copy, **defines: int) -> Variant:
    return Variant.from_defines(kernel, SOURCE_BYTES=copy.source_bytes, OUT_BYTES=copy.out_bytes, **defines)


def _make_operand_fields(copy: _Copy) -> dict[str, Any]:
    return {
        "source": Pointer("source", copy.layout.source_offset * copy.source_bytes),
        "out": Pointer("out", copy.layout.out_offset * copy.out_bytes),
        "conversion": read_constant(HEADER, _select_conversion(copy.source.dtype, copy.out.dtype)),
    }


def _make_outer_fields(axes: Sequence[CopyAxis]) -> dict[str, Any]:
    padded = [*axes, *[UNIT_AXIS] * (MAX_OUTER_AXES - len(axes))]
    return {"count": max(len(axes), 1), "axes": [axis._asdict() for axis in padded]}


def _select_conversion(source_dtype: DType, out_dtype: DType) -> str:
    """The name of a constant in HEADER."""
    if source_dtype == out_dtype:
        return "kConversionPlain"
    if source_dtype == F32:
        return "kConversionF32ToBf16" if out_dtype == BF16 else "kConversionF32ToF16"
    if source_dtype in (BF16, F16):
        return "kConversionFromBf16" if source_dtype == BF16 else "kConversionFromF16"
    return "kConversionSignExtend" if source_dtype.kind == "i" else "kConversionPlain"
